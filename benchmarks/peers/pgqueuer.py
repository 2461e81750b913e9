"""PgQueuer at its fastest: uvloop, asyncpg, and batches of 100. A saga is a chain of three tasks."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager

from benchmarks.contender import Stopwatch, check_durable, check_results, p50_ms, serve

BATCH = 100
loop = uvloop.new_event_loop()
wait = loop.run_until_complete
results: dict[int, asyncio.Future[int]] = {}


def task(index: int, value: int, left: int) -> bytes:
    return b"%d %d %d" % (index, value, left)


async def add_one(job: Job) -> None:
    index, value, left = map(int, job.payload.split())
    if left > 1:
        await chainer.enqueue("add_one", task(index, value + 1, left - 1))
    else:
        results[index].set_result(value + 1)


@contextmanager
def working(count: int) -> Iterator[None]:
    """Leaving it waits until every task is recorded as done."""
    results.update({index: loop.create_future() for index in range(count)})
    connection = wait(asyncpg.connect(url))
    manager = QueueManager(Queries(AsyncpgDriver(connection)))
    manager.entrypoint("add_one")(add_one)
    running = loop.create_task(manager.run(batch_size=BATCH))
    wait(asyncio.sleep(0.1))
    yield
    manager.shutdown.set()
    wait(running)
    wait(connection.close())
    if wait(own.fetchval("SELECT count(*) FROM pgqueuer")):
        raise SystemExit("Tasks are left, so the work was not really done.")


def rate(count: int, steps: int, batch: int) -> float:
    async def everything() -> list[int]:
        for first in range(0, count, batch):
            tasks = [task(index, index, steps) for index in range(first, min(first + batch, count))]
            await caller.enqueue(["add_one"] * len(tasks), tasks, [0] * len(tasks))
        return [await results[index] for index in range(count)]

    with working(count), Stopwatch() as watch:
        found = wait(everything())
    check_results(found, steps)
    return watch.rate(count)


def one_by_one(count: int) -> float:
    return rate(count, 3, 1)


def in_bulk(count: int) -> float:
    return rate(count, 3, count)


def lone_tasks(count: int) -> float:
    return rate(count, 1, count)


def latency(count: int) -> float:
    async def one(index: int) -> int:
        await caller.enqueue("add_one", task(index, index, 3))
        return await results[index]

    with working(count):
        return p50_ms(count, lambda index: wait(one(index)))


url = sys.argv[1]
own = wait(asyncpg.connect(url))
caller, chainer = Queries(AsyncpgDriver(own)), Queries(AsyncpgDriver(wait(asyncpg.connect(url))))
wait(caller.install())
check_durable(url, lambda sql: wait(own.fetchval(sql)))
serve(one_by_one, in_bulk, lone_tasks, latency)
