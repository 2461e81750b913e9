"""The saga that is measured, its rate, and the processes that work on it."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from benchmarks.contender import Stopwatch, check_results, running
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


def rate(
    app: Orchestrator, start: Callable[[], list[Run]], saga: str = "three_steps", steps: int = 3
) -> float:
    """Sagas a second, from the first start to the last end."""
    with Stopwatch() as watch:
        wait_for_all(app, runs := start(), saga)
    check_results([run.result(timeout=0) for run in runs], steps)
    return watch.rate(len(runs))


def wait_for_all(app: Orchestrator, runs: list[Run], saga: str) -> None:
    runs[-1].wait()
    for status in ("running", "compensating"):
        # Older runs may be waiting for good, and the newest that is open comes first.
        while (still_open := app.runs(status=status, limit=1)) and still_open[0].saga == saga:
            app.get(still_open[0].id).wait()


def fleet(app: Orchestrator, workers: int, *command: str) -> AbstractContextManager[None]:
    """Runs `python -m` with the command, from when that many workers have joined."""
    return running(command, lambda: len(app.workers()) >= workers)
