"""Fan-outs, waiting runs and escalations, with default settings. It first leaves so many runs waiting."""

import subprocess
import sys
import threading
from time import perf_counter, sleep

from benchmarks.contender import check_sum, peak_megabytes, serve
from benchmarks.three_steps import first, rate, second, third, three_steps
from orchestrator import Context, Orchestrator, Permanent, Saga

fan_out = Saga("fan_out", input=int)


@fan_out.step(each=lambda ctx: range(ctx.input))
def add_one(ctx: Context[int]) -> int:
    return ctx.item + 1


@fan_out.step
def join(ctx: Context[int]) -> int:
    return sum(ctx.result(add_one))


approval = Saga("approval")
approval.step(lambda ctx: ctx.wait_for("approve", timeout=86_400), name="wait")
reminder = Saga("reminder")
reminder.step(lambda ctx: ctx.sleep("a day", 86_400), name="wait")

fragile = Saga("fragile", input=int)
fragile.step(first)
fragile.step(second)


@fragile.step(name="third", on_failure="escalate")
def fails_once(ctx: Context[int]) -> int:
    if ctx.attempt == 1:
        raise Permanent("not yet")
    return third(ctx)


url, waiting = sys.argv[1], int(sys.argv[2])
app = Orchestrator(url, sagas=[fan_out, approval, reminder, fragile, three_steps])


def items_a_second(count: int) -> float:
    with app.worker():
        began = perf_counter()
        total = app.start(fan_out, count).result()
        elapsed = perf_counter() - began
    check_sum(total, count)
    return count / elapsed


def in_bulk(count: int) -> float:
    with app.worker():
        return rate(app, lambda: app.start_many(three_steps, range(count)))


def retried(count: int) -> float:
    """From the launch of the command, its Python's start included, until every run has completed."""
    runs = app.start_many(fragile, range(count))
    app.work(until_idle=True)
    command = [
        sys.executable,
        "-m",
        "orchestrator",
        "resolve",
        "retry",
        "--all",
        "--reason=fixed",
        f"--db={url}",
    ]

    def retry() -> list:
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return runs

    with app.worker():
        return rate(app, retry, saga="fragile")


def idle_threads(_: int) -> float:
    app.close()
    with app.worker():
        sleep(1)
        return threading.active_count()


for saga in (approval, reminder):
    app.start_many(saga, [None] * (waiting // 2))
with app.worker():
    while any(queue.ready or queue.running for queue in app.queues()):
        sleep(0.5)
if (
    sum(queue.delayed for queue in app.queues()) + len(app.runs(waiting_for="approve", limit=waiting))
    != waiting
):
    raise SystemExit("The runs are not all waiting.")
serve(items_a_second, in_bulk, retried, peak_megabytes, idle_threads)
app.close()
