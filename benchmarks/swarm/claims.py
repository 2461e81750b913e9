"""Claims a second, from 1 to 64 worker processes, of tasks that do nothing."""

import time
from contextlib import closing
from statistics import median

from benchmarks.swarm import page
from benchmarks.swarm.crew import Crew, Databases, ended
from orchestrator import Orchestrator, Saga

COUNTS = [1, 2, 4, 8, 16, 32, 64]
# For each concurrency, how many tasks make a round.
TASKS = {1: 400, 32: 3_000}

nothing = Saga("nothing")
nothing.step(lambda ctx: None, name="nothing")


def measure(databases: Databases, rounds: int) -> bool:
    found = {
        slots: {name: _rates(empty(), slots, rounds) for name, empty in databases.items()} for slots in TASKS
    }
    panels = {f"workers of concurrency {slots}": (COUNTS, rates) for slots, rates in found.items()}
    page.lines("claims", panels, ["claims a second"] * 2, log=True)
    rows = [[f"concurrency {slots}", *page.pairs(rates, "{:,.0f}")] for slots, rates in found.items()]
    page.table("claims", ["workers", *map(str, COUNTS)], rows)
    return True


def _rates(url: str, slots: int, rounds: int) -> list[float]:
    rates = []
    with Orchestrator(url) as app, closing(Crew(app, url, [nothing], concurrency=slots)) as crew:
        for count in COUNTS:
            crew.grow_to(count)
            # The first round only warms the new workers up.
            rates.append(median([_rate(app, TASKS[slots]) for _ in range(rounds + 1)][1:]))
    return rates


def _rate(app: Orchestrator, tasks: int) -> float:
    app.pause("default")
    runs = app.start_many(nothing, range(tasks))
    began = time.time()
    app.resume("default")
    return tasks / (ended(app, runs) - began)
