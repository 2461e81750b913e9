"""DBOS at its fastest: no telemetry, and the workflow called directly.

On SQLite that is from one thread, in WAL mode. On PostgreSQL it is from a few. A fan-out is
`asyncio.gather` over async steps.
"""

import asyncio
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from time import perf_counter

from dbos import DBOS
from dbos._dbos import _get_dbos_instance

from benchmarks.contender import check_durable, check_results, check_sum, p50_ms, serve

url, threads = sys.argv[1], int(sys.argv[2])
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
async def add_one_async(value: int) -> int:
    return value + 1


@DBOS.workflow()
async def fan_out(count: int) -> int:
    return sum(await asyncio.gather(*(add_one_async(item) for item in range(count))))


def items_a_second(count: int) -> float:
    began = perf_counter()
    total = loop.run_until_complete(fan_out(count))
    elapsed = perf_counter() - began
    check_sum(total, count)
    return count / elapsed


def one_by_one(count: int) -> float:
    with ThreadPoolExecutor(threads) as callers:
        began = perf_counter()
        results = list((callers.map if threads > 1 else map)(three_steps, range(count)))
        elapsed = perf_counter() - began
    check_results(results)
    return count / elapsed


def in_bulk(count: int) -> float:
    """Its queues are slower than direct calls."""
    return one_by_one(count)


def latency(count: int) -> float:
    return p50_ms(count, three_steps)


loop = asyncio.new_event_loop()
DBOS.launch()
with _get_dbos_instance()._sys_db.engine.connect() as own:
    check_durable(url, lambda sql: own.exec_driver_sql(sql).scalar())
serve(one_by_one, in_bulk, latency, items_a_second)
DBOS.destroy()
