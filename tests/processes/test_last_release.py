"""A worker of the last release, commit 941cd11, shares a database with this release during an upgrade."""

import os
import subprocess
from datetime import datetime
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from sqlalchemy.exc import DBAPIError

from tests.helpers import PATIENCE_S, ROOT, eventually, types, write

SAGAS = """
    import sys
    import time
    from datetime import datetime

    from orchestrator import Orchestrator, Saga

    count, meet = Saga("count", input=int), Saga("meet", input=datetime)
    count.step(lambda ctx: time.sleep(0.005) or ctx.input + 1, name="a")
    count.step(lambda ctx: ctx.result("a") + 1, name="b")
    meet.step(lambda ctx: str(ctx.input.tzinfo), name="zone")

    if __name__ == "__main__":
        Orchestrator(sys.argv[1], sagas=[count, meet]).work(name="old", concurrency=4)
"""


@pytest.fixture(params=["sqlite", "postgres"])
def backend(request):
    return request.param


@pytest.fixture
def release(tmp_path):
    command = ["git", "archive", "--output", tmp_path / "old.tar", "941cd11", "orchestrator", "migrations"]
    if not (ROOT / ".git").exists() or subprocess.run(command, cwd=ROOT, capture_output=True).returncode:
        pytest.skip("needs a checkout with the project's history")
    (folder := tmp_path / "old").mkdir()
    subprocess.run(["tar", "-xf", tmp_path / "old.tar", "-C", folder], check=True)
    # Today's package is installed, and makes Alembic import this module.
    (folder / "orchestrator/store/alembic_plugin.py").write_text("def setup(plugin): pass\n")
    return folder


def test_an_old_worker_goes_on_working_and_leaves_alone_what_it_would_misread(
    release, url, make_app, spawn, sql
):
    spec = spec_from_file_location("shop", write("shop.py", SAGAS))
    spec.loader.exec_module(shop := module_from_spec(spec))
    with Path("old.log").open("w") as log:
        spawn("shop.py", url, env=os.environ | {"PYTHONPATH": str(release)}, stderr=log)

    def has_joined():
        try:
            return sql("SELECT name FROM orchestrator_workers")
        except DBAPIError:
            return False

    eventually(has_joined)
    assert sql("SELECT version_num FROM orchestrator_alembic_version") == [("0001",)]
    app = make_app(shop.count, shop.meet)
    zoned = app.start(shop.meet, datetime(2030, 1, 1, tzinfo=ZoneInfo("Europe/Berlin")))
    assert app.start(shop.count, 1).result(PATIENCE_S) == 3
    eventually(lambda: "from a newer release" in Path("old.log").read_text())
    assert types(zoned) == ["RunStarted", "TaskEnqueued"]

    with app.worker(name="new", concurrency=4):
        runs = app.start_many(shop.count, range(300))
        assert [run.result(PATIENCE_S) for run in runs] == [number + 2 for number in range(300)]
        assert zoned.result(PATIENCE_S) == "Europe/Berlin"

    claims = [event.data["worker"] for event in app.events(type="TaskClaimed")]
    assert (len(claims), set(claims[3:])) == (603, {"old", "new"})
    assert app.verify().faults == []
