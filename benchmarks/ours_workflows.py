"""Workflows with default settings. A measure of a late turn leaves the early turn's figure in `baseline`."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from itertools import pairwise
from queue import SimpleQueue
from statistics import median
from time import perf_counter, sleep

from benchmarks.contender import peak_megabytes, serve
from benchmarks.three_steps import rate, three_steps
from orchestrator import Context, Orchestrator, Retry, Saga, step, workflow

# A turn's cost is the median of this many turns around it.
AROUND = 20
LEASE_S = 2


@step
def add_one(ctx: Context, value: int) -> int:
    return value + 1


@workflow
def three_calls(ctx: Context, value: int) -> int:
    return add_one(ctx, add_one(ctx, add_one(ctx, value)))


@workflow
def sleeper(ctx: Context) -> None:
    ctx.sleep(86_400)


@workflow
def helper(ctx: Context, value: int) -> int:
    return reply(ctx, value)


@step
def reply(ctx: Context, turn: int) -> int:
    replies.put((turn, perf_counter()))
    return turn


def converse(ctx: Context) -> None:
    for _ in range(ctx.input):
        reply(ctx, ctx.wait_for("say"))


def delegate(ctx: Context) -> None:
    for turn in range(ctx.input):
        ctx.call(helper, turn)


@step(retry=Retry(initial_delay=0))
def die_once(ctx: Context) -> None:
    if ctx.attempt == 1:
        print(perf_counter() - began, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


@workflow
def long(ctx: Context, calls: int) -> int:
    value = 0
    for _ in range(calls):
        value = add_one(ctx, value)
    die_once(ctx)
    return reply(ctx, value)


def as_saga(kind: str, function: Callable[[Context], None], name: str) -> Saga:
    if kind == "workflow":
        return workflow(function, name=name)
    (saga := Saga(name)).step(function)
    return saga


def late_and_early(kind: str, name: str) -> Callable[[int], float]:
    saga = as_saga(kind, delegate if name == "child" else converse, f"{name} in {kind}")

    def measure(count: int) -> float:
        count += AROUND // 2
        run, ends = app.start(saga, count), []
        for turn in range(count if name == "signal" else 0):
            run.signal("say", turn)
        with app.worker():
            for turn in range(count):
                if name == "turn":
                    run.signal("say", turn)
                got, at = replies.get()
                if got != turn:
                    raise SystemExit("A turn was repeated or left out.")
                ends.append(at)
            run.result()
        costs = [1_000 * (end - before) for before, end in pairwise(ends)]
        baselines.append(median(costs[:AROUND]))
        return median(costs[-AROUND:])

    measure.__name__ = f"{name}_in_{kind}"
    return measure


def replay(count: int) -> float:
    """From a new worker's start, with nothing in memory and the lease over, to its first new call."""
    run = app.start(long, count)
    killed = subprocess.run([sys.executable, "-m", __spec__.name, url, "doomed"], stdout=subprocess.PIPE)
    baselines.append(1_000 * float(killed.stdout))
    sleep(LEASE_S + 0.5)
    with Orchestrator(url, sagas=[long]) as fresh:
        fresh.queues()
        began = perf_counter()
        with fresh.worker():
            result, at = replies.get()
            run.wait()
    elapsed = at - began
    if result != count:
        raise SystemExit("The replay has given a wrong result.")
    return 1_000 * elapsed


def baseline(_: int) -> float:
    return baselines.pop()


def in_bulk(count: int) -> float:
    with app.worker():
        return rate(app, lambda: app.start_many(name, range(count)), name)


def one_by_one(count: int) -> float:
    with app.worker():
        return rate(app, lambda: [app.start(name, index) for index in range(count)], name)


def start_sleepers(count: int) -> float:
    return len(app.start_many(sleeper, [None] * count))


def put_to_sleep(count: int) -> float:
    with app.worker():
        while sum(queue.delayed for queue in app.queues()) < count:
            sleep(1)
    return count


url, name = sys.argv[1], "".join(sys.argv[2:])
replies, baselines = SimpleQueue(), []
app = Orchestrator(url, sagas=[three_calls, three_steps, sleeper, helper, long])
if name == "doomed":
    app.queues()
    began = perf_counter()
    app.work(lease=LEASE_S)
turns = [late_and_early(kind, name) for kind in ("workflow", "graph") for name in ("turn", "signal", "child")]
serve(*turns, replay, baseline, in_bulk, one_by_one, start_sleepers, put_to_sleep, peak_megabytes)
app.close()
