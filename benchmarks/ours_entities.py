"""One entity with default settings, whose handler adds one to a count. It first leaves others idle."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from benchmarks.contender import Stopwatch, check_counts, serve
from benchmarks.three_steps import rate, three_steps
from orchestrator import Context, Entity, Orchestrator

CALLERS, ASYNC_CALLERS = 32, 256


@dataclass
class Counter:
    count: int = 0


counter = Entity("counter", state=Counter)


@counter.handler
def increment(ctx: Context, state: Counter) -> int:
    state.count += 1
    return state.count


def timed(count: int, threads: int) -> float:
    before = busy.state().count
    with app.worker(), ThreadPoolExecutor(threads) as callers, Stopwatch() as watch:
        counts = list((callers.map if threads > 1 else map)(lambda _: busy.call(increment), range(count)))
    check_counts(counts, before)
    return watch.rate(count)


def one_caller(count: int) -> float:
    return timed(count, 1)


def many_callers(count: int) -> float:
    return timed(count, CALLERS)


def sagas(count: int) -> float:
    with app.worker():
        return rate(app, lambda: app.start_many(three_steps, range(count)))


async def leave_idle(count: int) -> None:
    async def send(caller: int) -> None:
        for key in range(caller, count, ASYNC_CALLERS):
            await app.entity(counter, key).asend(increment)

    await asyncio.gather(*map(send, range(ASYNC_CALLERS)))


url, idle = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 0
app = Orchestrator(url, sagas=[three_steps], entities=[counter])
with app.worker():
    asyncio.run(leave_idle(idle))
app.work(until_idle=True)
if idle and app.entity(counter, idle - 1).state().count != 1:
    raise SystemExit("The idle entities have no state.")
busy = app.entity(counter, "busy")
serve(one_caller, many_callers, sagas)
app.close()
