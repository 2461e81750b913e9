"""The commands about queues and workers."""

import json
import os
import signal
import subprocess
import threading

import pytest

from orchestrator import LeaseLost, Queue
from tests.helpers import PATIENCE_S, eventually, one_step, served, taken, write

APP = """
    from orchestrator import Orchestrator, Queue, Saga

    saga = Saga("train")
    saga.step(lambda ctx: ctx.worker, name="fit", queue="models", requires=["gpu"])
    app = Orchestrator(sagas=[saga], queues=[Queue("models", max_depth=1, rate="20/m")])
"""


def advice(cli):
    return {each["topic"]: each for each in cli("tune", "--json").json()}


def test_an_operator_fills_pauses_and_works_a_queue(cli):
    write("app.py", APP)
    cli("start", "app.py", "train", "--id", "a")
    cli("start", "app.py", "train").refused(3, "Queue 'models' has no room")
    assert cli("pause", "models").out == "Queue models is paused, with 1 ready.\n"
    assert "paused" in (table := cli("queues").out) and "rate=20/m max_depth=1" in table
    cli("resume", "models", "--expected-version", 1).refused(3, "at version 2")
    assert cli("resume", "models", "--json").json()["paused"] is False
    assert (
        "Did you mean 'models'?"
        in cli("worker", "app.py", "--until-idle", "--queue", "modles", "--name", "lost").err
    )
    cli("worker", "app.py", "--until-idle", "--tag", "gpu", "--name", "[red]big")

    assert cli("status", "a", "--json").json()["steps"]["fit"]["result"] == "[red]big"
    assert cli("workers").out.splitlines()[1].split()[:6] == ["[red]big", "stopped", "0/32", "0", "0", "gpu"]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_watch_follows_depth_as_a_bar_or_as_json_lines(app, spawn):
    for _ in range(4):
        app.enqueue("task")
    command, pipe = (
        ["-m", "orchestrator", "queues", "--watch"],
        {"stdout": subprocess.PIPE, "encoding": "utf-8"},
    )
    bars, lines = spawn(*command, **pipe), spawn(*command, "--json", **pipe)
    assert next(line for line in bars.stdout if "default" in line).split()[2:4] == ["0%", "4"]
    assert json.loads(lines.stdout.readline())[0]["ready"] == 4
    served(app, 3)

    assert next(line for line in bars.stdout if "75%" in line).split()[1] == "\u2501" * 12 + "\u2500" * 4
    assert next(line for line in lines.stdout if json.loads(line)[0]["ready"] == 1)
    for process in (bars, lines):
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE_S) == 0


def test_tune_sizes_a_lease_by_the_tasks_that_outlived_theirs_too(app, cli, clock):
    for seconds in [2] * 30 + [25]:
        app.enqueue("task")
        claim = app.claim(worker="agent", lease=10)
        clock.tick(seconds)
        if seconds > 10:
            taken(app, "other", lease=10)
            with pytest.raises(LeaseLost):
                claim.complete()
        else:
            claim.complete()
    found = advice(cli)

    assert found["lease"]["evidence"] == {
        "tasks": 31,
        "median": 2,
        "p99": 25,
        "longest": 25,
        "lease_used": 10,
        "lease": 50,
        "expired": 1,
        "false_expiries": 1,
    }
    assert found["grain"]["advice"].startswith("Tasks are large enough")
    assert "workers pull" in found["stealing"]["advice"]
    assert "default, lease: Agents should claim with lease=50" in cli("tune").out


def test_tune_counts_idle_workers_but_only_those_that_tags_and_limits_allow(make_app, cli, clock):
    cases = {"free": ({}, []), "tagged": ({}, ["gpu"]), "narrow": ({"concurrency": 1}, [])}
    app = make_app(queues=[Queue(name, steal=False, **limits) for name, (limits, _) in cases.items()])
    for queue, (_, tags) in cases.items():
        for _ in range(4):
            app.enqueue("task", queue=queue, assign=f"busy on {queue}", requires=tags)
        while claim := app.claim(queue, worker=f"busy on {queue}", tags=tags):
            taken(app, f"idle on {queue}", queue)
            clock.tick(1)
            claim.complete()
    found = [each for each in cli("tune", "--json").json() if each["topic"] == "stealing"]

    assert {each["queue"]: each["evidence"]["makespan_with"] for each in found} == {
        "free": 2,
        "tagged": 4,
        "narrow": 4,
    }


def test_a_bulk_rerun_that_meets_a_full_queue_starts_nothing(make_app, cli):
    app = make_app(queues=[Queue("default", max_depth=2)])
    for _ in range(3):
        app.enqueue("task")
        served(app)

    cli("rerun", "--all").refused(3, "Nothing was started")
    assert len(app.runs()) == 3


def test_doctor_sees_a_task_whose_only_worker_has_died(app, cli, sql):
    go = threading.Event()
    run = app.start(one_step(lambda ctx: go.wait(PATIENCE_S)))
    with app.worker(lease=3_600):
        eventually(lambda: run.status().steps["step"].owner)
        sql("UPDATE orchestrator_workers SET state = 'dead'")
        found = cli("doctor")
        go.set()

    assert (found.code, "Queue 'default' has work but no worker" in found.out) == (1, True)


def test_tune_finds_tasks_that_are_too_small(app, cli):
    app.queues()
    assert (cli("tune", "--json").json(), "nothing to go by" in cli("tune").out) == ([], True)
    app.start_many(one_step(lambda ctx: None), range(50))
    app.drain()

    assert advice(cli)["grain"]["advice"].startswith("Tasks are too small")
    cli("tune", "--last", 0).refused(2, "--last")


@pytest.mark.parametrize(
    ("owners", "means", "verdict"),
    [("aaaaab", (16 / 6, 2), "would have paid"), ("ababab", (2, 2), "would not have paid")],
)
def test_tune_replays_backlogs_with_and_without_stealing(make_app, cli, clock, owners, means, verdict):
    app = make_app(queues=[Queue("default", steal=False)])
    for owner in owners:
        app.enqueue("task", assign=owner)
    while claims := [claim for name in "ab" if (claim := app.claim(worker=name))]:
        clock.tick(1)
        for claim in claims:
            claim.complete()
    found = advice(cli)["stealing"]

    assert (found["evidence"]["mean_without"], found["evidence"]["mean_with"]) == pytest.approx(means)
    assert verdict in found["advice"]
