"""How the rate grows with the number of workers, when steps wait and do not compute."""

import time

from benchmarks.three_steps import fleet, rate
from orchestrator import Context, Orchestrator, Saga

STEP_S = 0.05
SAGAS_A_WORKER = 60

slow = Saga("slow", input=int)


def add_one(ctx: Context[int], before: str | None) -> int:
    time.sleep(STEP_S)
    return (ctx.input if before is None else ctx.result(before)) + 1


for name, before in (("first", None), ("second", "first"), ("third", "second")):
    slow.step(lambda ctx, before=before: add_one(ctx, before), name=name)


def rate_with(workers: int, url: str) -> float:
    """Steps a second."""
    flags = ["--db", url, "--processes", str(workers), "--concurrency", "1"]
    with (
        Orchestrator(url) as app,
        fleet(app, workers, "orchestrator", "worker", "benchmarks.short.scaling", *flags),
    ):
        return 3 * rate(app, lambda: app.start_many(slow, range(SAGAS_A_WORKER * workers)))
