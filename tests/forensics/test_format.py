"""What format 1 stored opens in this release, and its runs finish. See `events/README.md`."""

import shutil

import pytest

from orchestrator import Orchestrator
from tests.forensics import world
from tests.helpers import ROOT

STORED = ROOT / "events" / "format-1"


def check(app):
    assert app.verify((STORED / "digest.txt").read_text()).faults == []
    assert app.rebuild().faults == []
    assert {run.id: run.status for run in app.runs() if run.parent is None} == {
        **dict.fromkeys(["old", "large", "family", "done", "restock:stock/ink:1"], "completed"),
        **dict.fromkeys(["open", "lone", "signal", "fact", "decision"], "running"),
        "declined": "compensated",
        "stuck": "escalated",
    }
    assert app.get("declined").replay(at=4).steps["reserve"].result == "reserved declined"
    assert "card declined" in str(app.get("declined").explain())
    world.finish(app)


@pytest.mark.parametrize("backend", ["sqlite"])
def test_the_stored_database(backend):
    with Orchestrator(shutil.copytree(STORED, "copy") + "/stored.db", sagas=world.SAGAS) as app:
        check(app)


def test_the_stored_export(make_app):
    app = make_app(*world.SAGAS)
    app.import_(STORED / "export.jsonl")
    check(app)
