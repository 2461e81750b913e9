"""The saga that is measured, and its rate."""

from collections.abc import Callable
from time import perf_counter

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


def rate(app: Orchestrator, start: Callable[[], list[Run]]) -> float:
    """Sagas a second, from the first start to the last end."""
    began = perf_counter()
    runs = start()
    runs[-1].wait()
    while app.runs(status="running", limit=1):
        pass
    elapsed = perf_counter() - began
    check_results([run.result(timeout=0) for run in runs])
    return len(runs) / elapsed
