"""A lease's length against the time to recover from a kill, and the expiries of workers that only stall."""

import ctypes
import time
from contextlib import closing
from random import Random
from statistics import median

from benchmarks.swarm import page
from benchmarks.swarm.crew import Crew, Databases, ended
from orchestrator import Context, Orchestrator, Retry, Saga

LEASES_S = [0.1, 0.25, 0.5, 1, 2, 5]
WORKERS, STALLS = 8, 100

stalling, hanging = Saga("stalling"), Saga("hanging")


@stalling.step(retry=Retry(max_attempts=100))
def stall(ctx: Context[float]) -> None:
    """Holds the GIL, as a C extension or a long collection may, so that its worker cannot renew."""
    if ctx.attempt == 1:
        ctypes.PyDLL(None).usleep(round(ctx.input * 1e6))


@hanging.step(retry=Retry(max_attempts=100))
def hang(ctx: Context[str]) -> float:
    if ctx.attempt == 1:
        time.sleep(3_600)
    return time.time()


def measure(databases: Databases, rounds: int) -> bool:
    found = {
        name: [_with_lease(empty(), lease_s, rounds) for lease_s in LEASES_S]
        for name, empty in databases.items()
    }
    recovery, wrong = ({name: [pair[at] for pair in each] for name, each in found.items()} for at in (0, 1))
    page.lines(
        "leases",
        {"lease in s, after a kill": (LEASES_S, recovery), "lease in s, under stalls": (LEASES_S, wrong)},
        ["recovery, s", "false expiries, % of tasks"],
        log=True,
    )
    rows = [
        ["recovery, s", *page.pairs(recovery, "{:.2f}")],
        ["false expiries", *page.pairs(wrong, "{:.0f}%")],
    ]
    page.table("leases", ["lease", *(f"{each:g} s" for each in LEASES_S)], rows)
    return True


def _with_lease(url: str, lease_s: float, kills: int) -> tuple[float, float]:
    random = Random(0)
    with (
        Orchestrator(url) as app,
        closing(Crew(app, url, [stalling, hanging], concurrency=1, lease=lease_s)) as crew,
    ):
        crew.grow_to(WORKERS)
        runs = app.start_many(stalling, [0.1 * random.lognormvariate(0, 1) for _ in range(STALLS)])
        ended(app, runs)
        wrong = sum(run.status().steps["stall"].attempts > 1 for run in runs)
        recoveries = []
        for _ in range(min(kills, WORKERS - 1)):
            run = app.start(hanging)
            while (owner := run.status().steps["hang"].owner) is None:
                time.sleep(0.01)
            # At any moment between two renewals.
            time.sleep(lease_s / 3 * (1 + random.random()))
            killed_at = time.time()
            crew.processes[owner].kill()
            recoveries.append(run.result() - killed_at)
    return median(recoveries), 100 * wrong / STALLS
