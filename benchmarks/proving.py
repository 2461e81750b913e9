"""A proof of a five-step saga, beside a thousand plain runs of it."""

from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from time import perf_counter

from benchmarks import races
from orchestrator import Orchestrator, RunStatus, Saga
from orchestrator.testing import prove

RUNS = 1_000
SHAPES = {
    "in a row": [[], ["a"], ["b"], ["c"], ["d"]],
    "three of them side by side": [[], ["a"], ["a"], ["a"], ["b", "c", "d"]],
}


def measure(empty_database: Callable[[], str], rounds: int) -> list[bool]:
    races.heading("Seconds to prove five steps", f"{RUNS:,} plain runs")
    met = []
    for title, shape in SHAPES.items():
        held: set[str] = set()
        saga = _saga(shape, held)
        pairs = [(_proof_s(saga, held), _plain_s(saga, held, empty_database())) for _ in range(rounds)]
        met.append(races.compared(title, pairs, "at most 1", lambda ratio: ratio <= 1, digits=2))
    return met


def _saga(shape: list[list[str]], held: set[str]) -> Saga:
    saga = Saga("five_steps")
    for name, after in zip("abcde", shape, strict=True):
        step = saga.step(lambda ctx: held.add(ctx.idempotency_key), name=name, after=after)
        step.compensate(lambda ctx, _: held.discard(ctx.forward_key))
    return saga


def _proof_s(saga: Saga, held: set[str]) -> float:
    def check(status: RunStatus) -> bool:
        return len(held) == (5 if status.status == "completed" else 0)

    began = perf_counter()
    with redirect_stdout(StringIO()):
        prove(saga, None, check=check, reset=held.clear)
    return perf_counter() - began


def _plain_s(saga: Saga, held: set[str], url: str) -> float:
    with Orchestrator(url) as app:
        app.run(saga)
        held.clear()
        began = perf_counter()
        for _ in range(RUNS):
            app.run(saga)
        elapsed = perf_counter() - began
    if len(held) != 5 * RUNS:
        raise SystemExit("Not all of the plain runs completed.")
    return elapsed
