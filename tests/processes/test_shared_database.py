"""Several processes on one database."""

import multiprocessing
import os
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.helpers import PATIENCE_S, eventually, saga_of, types, write
from tests.processes.together import together

pytestmark = pytest.mark.parametrize("backend", ["sqlite", "postgres"])


def test_eight_processes_open_one_empty_database_at_once(spawn, app):
    together(spawn, 8, "app.enqueue('task')")

    assert len(app.runs()) == 8


def test_six_processes_claim_and_complete_on_one_database(spawn, app):
    runs = [app.enqueue("task", number) for number in range(600)]
    together(
        spawn,
        6,
        """
    while claim := app.claim(worker=str(number)):
        claim.complete(claim.input * 2)
    """,
    )
    steps = [run.status().steps["task"] for run in runs]

    assert [(step.result, step.attempts) for step in steps] == [(number * 2, 1) for number in range(600)]
    assert len({step.owner for step in steps}) > 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_forked_child_may_use_the_application_after_its_parent_closed_it(app):
    saga = saga_of(lambda ctx: "done")
    app.run(saga)

    def child():
        app.run(saga, id="before")
        eventually(Path("closed").exists)
        app.run(saga, id="after")

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    eventually(lambda: len(app.runs(status="completed")) == 2)
    app.close()
    Path("closed").touch()
    process.join(PATIENCE_S)

    assert (process.exitcode, types(app.get("after"))[-1]) == (0, "RunEnded")


def test_the_package_can_be_first_imported_in_frozen_time(spawn, url, backend):
    script = """
        from freezegun import freeze_time
        with freeze_time("2090-01-01"):
            from orchestrator import Orchestrator
            run = Orchestrator().enqueue("task")
            print(run.status().created_at.year, run.events()[0].at.year)
    """
    year = 2090 if backend == "sqlite" else datetime.now(UTC).year

    assert (
        spawn(write("script.py", script), stdout=subprocess.PIPE).stdout.read().split() == [b"%d" % year] * 2
    )
