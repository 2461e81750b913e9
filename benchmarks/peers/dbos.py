"""DBOS at its fastest: no telemetry, and the workflow called directly, which is quicker than its queues.

On SQLite that is from one thread, in WAL mode. On PostgreSQL it is from a few. A fan-out is
`asyncio.gather` over async steps. A durable object is called directly from one thread, since its methods run
concurrently and would otherwise lose updates.
"""

import asyncio
import sqlite3
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from time import perf_counter

from dbos import DBOS, DurableObject
from dbos._dbos import _get_dbos_instance

from benchmarks.contender import (
    Stopwatch,
    Undone,
    check_counts,
    check_durable,
    check_results,
    check_sum,
    p50_ms,
    serve,
)

url, threads, undone = sys.argv[1], int(sys.argv[2]), Undone()
if url.startswith("sqlite"):
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
DBOS(config={"name": "benchmark", "system_database_url": url, "enable_otlp": False, "log_level": "ERROR"})


@DBOS.step()
def add_one(value: int) -> int:
    return value + 1


@DBOS.workflow()
def three_steps(value: int) -> int:
    return add_one(add_one(add_one(value)))


@DBOS.step()
def decline(value: int) -> int:
    raise ValueError("declined")


@DBOS.step()
def undo(step: int, value: int) -> None:
    undone.note(value, step)


@DBOS.workflow()
def doomed(value: int) -> None:
    try:
        decline(add_one(add_one(value)))
    except ValueError:
        for step in (3, 2, 1):
            undo(step, value)


@DBOS.step()
async def add_one_async(value: int) -> int:
    return value + 1


@DBOS.workflow()
async def fan_out(count: int) -> int:
    return sum(await asyncio.gather(*(add_one_async(item) for item in range(count))))


@DBOS.durable_object("counter")
class Counter(DurableObject):
    @DBOS.workflow()
    def increment(self) -> int:
        self.state.set("count", count := self.state.get("count", 0) + 1)
        return count


def object_calls(count: int) -> float:
    busy = Counter.ref("busy")
    before = busy.state.get("count", 0)
    with Stopwatch() as watch:
        counts = [busy.increment() for _ in range(count)]
    check_counts(counts, before)
    return watch.rate(count)


def items_a_second(count: int) -> float:
    began = perf_counter()
    total = loop.run_until_complete(fan_out(count))
    elapsed = perf_counter() - began
    check_sum(total, count)
    return count / elapsed


def timed(workflow: Callable[[int], object], count: int) -> tuple[float, list[int]]:
    with ThreadPoolExecutor(threads) as callers, Stopwatch() as watch:
        results = list((callers.map if threads > 1 else map)(workflow, range(count)))
    return watch.rate(count), results


def one_by_one(count: int) -> float:
    rate, results = timed(three_steps, count)
    check_results(results)
    return rate


def failing(count: int) -> float:
    rate, _ = timed(doomed, count)
    undone.check(count)
    return rate


def latency(count: int) -> float:
    return p50_ms(count, three_steps)


loop = asyncio.new_event_loop()
DBOS.launch()
with _get_dbos_instance()._sys_db.engine.connect() as own:
    check_durable(url, lambda sql: own.exec_driver_sql(sql).scalar())
serve(one_by_one, failing, latency, items_a_second, object_calls)
DBOS.destroy()
