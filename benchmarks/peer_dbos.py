"""DBOS on SQLite at its fastest: WAL, no telemetry, and the workflow called directly from one thread."""

import sqlite3
import statistics
import sys
from contextlib import closing
from pathlib import Path
from time import perf_counter

from dbos import DBOS
from dbos._dbos import _get_dbos_instance

from benchmarks.contender import check_durable, check_results, serve

path = Path(sys.argv[1], "dbos.db")
with closing(sqlite3.connect(path)) as connection:
    connection.execute("PRAGMA journal_mode = WAL")
DBOS(
    config={
        "name": "benchmark",
        "system_database_url": f"sqlite:///{path}",
        "enable_otlp": False,
        "log_level": "ERROR",
    }
)


@DBOS.step()
def add_one(value: int) -> int:
    return value + 1


@DBOS.workflow()
def three_steps(value: int) -> int:
    return add_one(add_one(add_one(value)))


def timed(count: int) -> list[float]:
    times, results = [], []
    for index in range(count):
        began = perf_counter()
        results.append(three_steps(index))
        times.append(perf_counter() - began)
    check_results(results)
    return times


def rate(count: int) -> float:
    return count / sum(timed(count))


def latency(count: int) -> float:
    return statistics.median(timed(count)) * 1000


DBOS.launch()
with _get_dbos_instance()._sys_db.engine.connect() as own:
    check_durable(
        *(own.exec_driver_sql(f"PRAGMA {name}").scalar() for name in ("journal_mode", "synchronous"))
    )
serve(rate, latency)
DBOS.destroy()
