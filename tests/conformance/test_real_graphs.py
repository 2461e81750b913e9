"""Production workflow graphs, reduced from the WfCommons project's WfInstances (doi:10.5281/zenodo.12510982).

They are under the LGPL, so they are read from beside the checkout and are not part of it.
"""

import csv

import pytest

from tests.helpers import ROOT, recording

FOLDER = ROOT.parent / "shared" / "workflows"

pytestmark = [
    pytest.mark.skipif(not FOLDER.is_dir(), reason="the WfCommons graphs are not in ../shared/workflows"),
    pytest.mark.parametrize("name", ["1000genome", "montage", "rnaseq", "seismology"]),
]


def read(name):
    with (FOLDER / f"{name}.csv").open(newline="", encoding="utf-8") as file:
        return {row["task"]: row["after"].split() for row in csv.DictReader(file)}


def check_order(run, calls, after, *, undo):
    """Each step ran once, and was claimed only after those that it waits for had completed."""
    events = [event for event in run.events() if event.data.get("compensation") is undo]
    claimed, completed = (
        {event.data["step"]: event.version for event in events if event.type == kind}
        for kind in ("TaskClaimed", "TaskCompleted")
    )
    ran = [step for verb, step in calls if verb == ("undo" if undo else "do")]
    place = {step: index for index, step in enumerate(ran)}
    edges = [(step, earlier) if undo else (earlier, step) for step in after for earlier in after[step]]

    assert sorted(ran) == sorted(after)
    assert len(edges) > 100
    assert all(completed[first] < claimed[then] and place[first] < place[then] for first, then in edges)


def test_it_runs_in_dependency_order(app, name):
    calls, after = [], read(name)
    run = app.run(recording(calls, after))

    assert run.status().status == "completed"
    check_order(run, calls, after, undo=False)


def test_a_failing_last_step_undoes_every_step_once_in_reverse(make_app, name):
    calls, after = [], read(name)
    after["last"] = list(after.keys() - {earlier for each in after.values() for earlier in each})
    saga = recording(calls, after, fail=["last"])
    run = make_app().start(saga)
    with make_app(saga).worker(concurrency=8), make_app(saga).worker(concurrency=8):
        assert run.wait(120).status == "compensated"

    check_order(run, calls, after, undo=True)
