"""What each format stored opens in this release, and its runs finish. See `events/README.md`."""

import shutil

import pytest

from orchestrator import Orchestrator
from tests.helpers import ROOT
from tests.maintenance import sample_agents, sample_database, sample_workflows

SAGAS = *sample_database.SAGAS, sample_database.holding, *sample_workflows.SAGAS, *sample_agents.SAGAS
ENTITIES = [sample_workflows.cart]


@pytest.fixture(params=["format-1", "format-2"])
def stored(request):
    return ROOT / "events" / request.param


def check(app, stored):
    assert app.verify((stored / "digest.txt").read_text()).faults == []
    assert app.rebuild().faults == []
    functions = "cart.add", *(saga.name for saga in (*sample_workflows.SAGAS, *sample_agents.SAGAS))
    roots = {run.id: run.status for run in app.runs() if run.parent is None and run.saga not in functions}
    if stored.name != "format-1":
        assert [roots.pop(name) for name in ("late", "holding", "spare")] == [
            "compensated",
            "running",
            "completed",
        ]
        sample_agents.finish(app)
        sample_database.finish_format_2(app)
        sample_workflows.finish(app)
    assert roots == {
        **dict.fromkeys(["old", "large", "family", "done", "restock:stock/ink:1"], "completed"),
        **dict.fromkeys(["open", "lone", "signal", "fact", "decision"], "running"),
        "declined": "compensated",
        "stuck": "escalated",
    }
    assert app.get("declined").replay(at=4).steps["reserve"].result == "reserved declined"
    assert "card declined" in str(app.get("declined").explain())
    sample_database.finish(app)


@pytest.mark.parametrize("backend", ["sqlite"])
def test_the_stored_database(backend, stored):
    with Orchestrator(shutil.copytree(stored, "copy") + "/stored.db", sagas=SAGAS, entities=ENTITIES) as app:
        check(app, stored)


def test_the_stored_export(make_app, stored):
    app = make_app(*SAGAS, entities=ENTITIES)
    app.import_(stored / "export.jsonl")
    check(app, stored)
