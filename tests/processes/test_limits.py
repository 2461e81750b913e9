"""Limits that several processes share."""

import os
import subprocess
from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import pytest

from orchestrator import Queue, QueueFull
from tests.helpers import PATIENCE_S, eventually, one_step, write

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

APP = """
    import time
    from pathlib import Path
    from orchestrator import Saga

    def work(ctx):
        began = time.time()
        time.sleep(0.01)
        while ctx.input == "hang" and ctx.attempt == 1:
            time.sleep(1)
        return [began, time.time()]

    narrow, paced = Saga("narrow"), Saga("paced")
    narrow.step(work, name="step", queue="narrow", key=lambda ctx: ctx.input)
    paced.step(work, name="step", queue="paced")
"""
QUEUES = [
    Queue("narrow", concurrency=3, per_key=2),
    Queue("paced", rate="40/s"),
    Queue("bounded", max_depth=25),
]
NARROW = one_step(lambda ctx: None, name="narrow", queue="narrow", key=str)
PACED = one_step(lambda ctx: None, name="paced", queue="paced")


@pytest.fixture
def worker(spawn):
    write("app.py", APP)
    return lambda *flags: spawn("-m", "orchestrator", "worker", "app.py", *flags, stderr=subprocess.DEVNULL)


def peak(spans):
    changes = sorted(change for began, ended in spans for change in ((began, 1), (ended, -1)))
    return max(accumulate(step for _, step in changes))


@pytest.mark.parametrize("backend", ["sqlite", "pgbouncer"])
def test_no_limit_is_ever_exceeded_and_a_killed_workers_slots_come_back(make_app, worker):
    app = make_app(queues=QUEUES)
    victim = worker("--lease", "1s", "--name", "victim")
    hung = app.start_many(NARROW, ["hang"] * 2)
    eventually(lambda: all(run.status().steps["step"].status == "running" for run in hung))
    for _ in range(3):
        worker()
    eventually(lambda: len(app.workers()) == 4)
    victim.kill()
    assert all(run.result(PATIENCE_S) for run in hung)

    keys = ["flood"] * 60 + list("abc") * 15
    narrow, paced = app.start_many(NARROW, keys), app.start_many(PACED, range(30))
    spans = [run.result(PATIENCE_S) for run in narrow]
    times = sorted(run.result(PATIENCE_S) and run.events()[2].at.timestamp() for run in paced)

    assert (peak(spans), peak(spans[:60])) == (3, 2)
    assert max(bisect_left(times, each + 0.2499) - index for index, each in enumerate(times)) <= 10
    assert len({run.status().steps["step"].owner for run in narrow + paced}) > 1
    life = [event.type for event in app.events(limit=5_000) if event.stream == "worker:victim"]
    assert (life[0], life[-1]) == ("WorkerJoined", "WorkerDied")


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_rival_producers_fill_a_queue_exactly(make_app):
    make_app(queues=QUEUES).queues()

    def produce(app):
        count = 0
        with pytest.raises(QueueFull):
            while app.enqueue("task", queue="bounded"):
                count += 1
        return count

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(produce, [make_app() for _ in range(4)])) == 25
