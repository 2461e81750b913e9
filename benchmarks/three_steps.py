"""The saga that is measured, its rate, and the processes that work on it."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter, sleep

from benchmarks.contender import check_results
from orchestrator import Context, Orchestrator, Run, Saga

three_steps = Saga("three_steps", input=int)


@three_steps.step
def first(ctx: Context[int]) -> int:
    return ctx.input + 1


@three_steps.step
def second(ctx: Context[int]) -> int:
    return ctx.result(first) + 1


@three_steps.step
def third(ctx: Context[int]) -> int:
    return ctx.result(second) + 1


def rate(app: Orchestrator, start: Callable[[], list[Run]], saga: str = "three_steps") -> float:
    """Sagas a second, from the first start to the last end."""
    began = perf_counter()
    runs = start()
    runs[-1].wait()
    # Older runs may be waiting for good, and the newest that is open comes first.
    while (still_open := app.runs(status="running", limit=1)) and still_open[0].saga == saga:
        pass
    elapsed = perf_counter() - began
    check_results([run.result(timeout=0) for run in runs])
    return len(runs) / elapsed


@contextmanager
def fleet(app: Orchestrator, workers: int, *command: str) -> Iterator[None]:
    """Runs `python -m` with the command, from when that many workers have joined."""
    with subprocess.Popen([sys.executable, "-m", *command], stderr=subprocess.DEVNULL) as parent:
        try:
            while len(app.workers()) < workers:
                if parent.poll() is not None:
                    raise SystemExit(f"The workers of `{command[0]}` did not start.")
                sleep(0.1)
            yield
        finally:
            parent.terminate()
