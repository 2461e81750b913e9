"""Claims a second, from 1 to 64 worker processes, of tasks that do nothing."""

import multiprocessing
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from multiprocessing.sharedctypes import Synchronized
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

from benchmarks.swarm import page
from benchmarks.swarm.crew import Crew, Databases, ended
from orchestrator import Orchestrator, Saga
from orchestrator.scheduling.claim import ClaimBatch

COUNTS = [1, 2, 4, 8, 16, 32, 64]
# For each concurrency, how many tasks make a round.
TASKS = {1: 400, 32: 3_000}

nothing = Saga("nothing")
nothing.step(lambda ctx: None, name="nothing")


class Point(NamedTuple):
    rate: float
    # The share of the attempts to claim a task that another worker had won, or that were rolled back.
    lost: float


def measure(databases: Databases, rounds: int) -> bool:
    found = {
        slots: {name: _points(empty(), slots, rounds) for name, empty in databases.items()} for slots in TASKS
    }
    rates = {
        slots: {name: [point.rate for point in points] for name, points in each.items()}
        for slots, each in found.items()
    }
    panels = {f"workers of concurrency {slots}": (COUNTS, each) for slots, each in rates.items()}
    page.lines("claims", panels, ["claims a second"] * 2, log=True)
    rows = [[f"concurrency {slots}", *page.pairs(each, "{:,.0f}")] for slots, each in rates.items()]
    page.table("claims", ["workers", *map(str, COUNTS)], rows)
    verdicts = []
    for slots, each in found.items():
        for name, points in each.items():
            (rate, lost), where = points[COUNTS.index(32)], f"32 workers of concurrency {slots}, {name}"
            share = rate / max(point.rate for point in points)
            verdicts += [
                (f"{where}: rate over the best rate", f"{share:.2f}", "at least 0.7", share >= 0.7),
                (f"{where}: claims that lose a race", f"{lost:.1%}", "under 5%", lost < 0.05),
            ]
    return page.verdicts("claims-target", verdicts)


def _points(url: str, slots: int, rounds: int) -> list[Point]:
    points = []
    with (
        _counting_attempts() as attempts,
        Orchestrator(url) as app,
        closing(Crew(app, url, [nothing], concurrency=slots)) as crew,
    ):
        for count in COUNTS:
            crew.grow_to(count)
            # The first round only warms the new workers up.
            _rate(app, TASKS[slots])
            attempts.value = 0
            rate = median(_rate(app, TASKS[slots]) for _ in range(rounds))
            points.append(Point(rate, 1 - rounds * TASKS[slots] / attempts.value))
    return points


@contextmanager
def _counting_attempts() -> Iterator[Synchronized]:
    """Counts the tasks that workers try to claim. Workers that are forked meanwhile share the count."""
    attempts, take = multiprocessing.get_context("fork").Value("q"), ClaimBatch.take

    def counted(batch: ClaimBatch, picks: list[object]) -> None:
        if picks:
            with attempts.get_lock():
                attempts.value += len(picks)
        take(batch, picks)

    with patch.object(ClaimBatch, "take", counted):
        yield attempts


def _rate(app: Orchestrator, tasks: int) -> float:
    app.pause("default")
    runs = app.start_many(nothing, range(tasks))
    began = time.time()
    app.resume("default")
    return tasks / (ended(app, runs) - began)
