"""The memory, idle CPU and connections of a real `orchestrator worker` process, and the size of a run."""

import subprocess
import sys
import time

import psutil
import psycopg

from benchmarks.contender import check_results
from benchmarks.three_steps import rate, three_steps
from orchestrator import Orchestrator

IDLE_S = 10
BATCHES, BATCH = 10, 1_000
_SIZES = (
    "SELECT sum(pg_total_relation_size(oid)), pg_total_relation_size('orchestrator_events') "
    "FROM pg_class WHERE relkind = 'r' AND relname LIKE 'orchestrator%'"
)


def bytes_a_saga(url: str) -> tuple[float, float]:
    """On PostgreSQL, with indexes: of all our tables, and of the log alone.

    The tables are vacuumed after each batch of runs, as autovacuum would do for a steady flow of them.
    """
    with (
        Orchestrator(url, sagas=[three_steps]) as app,
        app.worker(),
        psycopg.connect(url, autocommit=True) as own,
    ):
        before = own.execute(_SIZES).fetchone()
        for _ in range(BATCHES):
            rate(app, lambda: app.start_many(three_steps, range(BATCH)))
            own.execute("VACUUM")
        after = own.execute(_SIZES).fetchone()
    total, of_events = (
        float(end - start) / (BATCHES * BATCH) for start, end in zip(before, after, strict=True)
    )
    return total, of_events


def footprint(url: str, count: int) -> tuple[float, float, int]:
    """Peak resident megabytes through `count` runs, percentage of a core when idle, and most connections."""
    with Orchestrator(url, sagas=[three_steps]) as app:
        runs = app.start_many(three_steps, range(count))
        command = [sys.executable, "-m", "orchestrator", "worker", "benchmarks.three_steps", "--db", url]
        worker = psutil.Popen(command, stderr=subprocess.DEVNULL)
        try:
            peak = connections = 0
            while app.runs(status="running", limit=1):
                if worker.poll() is not None:
                    raise SystemExit("The worker ended before its work did.")
                peak = max(peak, worker.memory_info().rss)
                connections = max(connections, len(worker.net_connections("tcp")))
                time.sleep(0.05)
            time.sleep(1)
            before = sum(worker.cpu_times()[:2])
            time.sleep(IDLE_S)
            idle = (sum(worker.cpu_times()[:2]) - before) / IDLE_S
        finally:
            worker.terminate()
            worker.wait()
        check_results([run.result(timeout=0) for run in runs])
    return peak / 1e6, idle * 100, connections
