"""saga-orchestrator with its default settings, on a long history of three-step sagas."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from time import perf_counter

from sqlalchemy import NullPool, create_engine

from benchmarks.contender import peak_megabytes, serve
from benchmarks.three_steps import rate, three_steps
from orchestrator import Orchestrator
from orchestrator.app import internal_api
from orchestrator.maintenance.projection_check import STREAM_TABLES
from orchestrator.store import log
from orchestrator.store.tables import RUN_COUNTS

CHUNK = 5_000

url, folder = sys.argv[1], Path(sys.argv[2])
app = Orchestrator(url, sagas=[three_steps], archive=folder / "archive")
own = create_engine(url, poolclass=NullPool, isolation_level="AUTOCOMMIT")
stop, background, compacting = threading.Event(), ThreadPoolExecutor(1), []


def worked(sagas: int) -> float:
    with app.worker():
        return median(
            rate(app, lambda done=done: app.start_many(three_steps, range(min(sagas - done, CHUNK))))
            for done in range(0, sagas, CHUNK)
        )


def verified(_: int) -> float:
    return _events_a_second(lambda: found.events if (found := app.verify()).ok else 0)


def rebuilt(_: int) -> float:
    """From nothing, which is the most work."""
    with own.connect() as connection:
        for table in (*STREAM_TABLES, RUN_COUNTS):
            connection.exec_driver_sql(f"DROP TABLE {table.name}")
    return _events_a_second(
        lambda: done.events if (done := app.rebuild()).repaired >= done.streams - 1 else 0
    )


def exported(_: int) -> float:
    return _events_a_second(lambda: app.export(folder / "export.jsonl").events)


def status_ms(calls: int) -> float:
    """What `orchestrator status` asks, and then `status RUN`."""
    run = app.get(app.runs(limit=1)[0].id)
    return _median_ms(
        calls, lambda: (internal_api.count_runs(app), app.queues(), app.workers(), run.status())
    )


def runs_ms(calls: int) -> float:
    return _median_ms(calls, lambda: (app.runs(), app.runs(status="escalated")))


def begin_compacting(_: int) -> None:
    stop.clear()
    compacting.append(background.submit(app._runtime.compact, 0, None, stop))


def end_compacting(_: int) -> int:
    """Gives how many runs it took."""
    if compacting[-1].done():
        raise SystemExit("The compaction ended before the live work did.")
    stop.set()
    return compacting.pop().result().runs


def compacted(_: int) -> float:
    """Runs a second."""
    began = perf_counter()
    runs = app.compact(0).runs
    elapsed = perf_counter() - began
    if not app.verify().ok:
        raise SystemExit("The compacted log is not whole.")
    return runs / elapsed


def bytes_a_saga(_: int) -> list[float]:
    """In the database with its indexes, and in the archive. Room that is free for reuse does not count."""
    with own.connect() as connection:

        def ask(sql: str) -> int:
            return int(connection.exec_driver_sql(sql).scalar_one())

        if own.dialect.name == "sqlite":
            size = (ask("PRAGMA page_count") - ask("PRAGMA freelist_count")) * ask("PRAGMA page_size")
        else:
            connection.exec_driver_sql("VACUUM FULL")
            size = ask("SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables")
    sagas = internal_api.count_runs(app).total()
    return [size / sagas, sum(file.stat().st_size for file in folder.glob("archive/*/*")) / sagas]


def _events_a_second(read: Callable[[], int]) -> float:
    began = perf_counter()
    events = read()
    elapsed = perf_counter() - began
    if events != app._runtime.database.read(log.last_position):
        raise SystemExit("Not every event was read and found sound.")
    return events / elapsed


def _median_ms(calls: int, call: Callable[[], object]) -> float:
    times = []
    for _ in range(calls):
        began = perf_counter()
        call()
        times.append(perf_counter() - began)
    return median(times) * 1000


serve(
    *(worked, verified, rebuilt, exported, status_ms, runs_ms),
    *(begin_compacting, end_compacting, compacted, bytes_a_saga, peak_megabytes),
)
app.close()
