"""saga-orchestrator with its default settings: one process that starts sagas and has one worker."""

import statistics
import sys
from pathlib import Path
from time import perf_counter

from benchmarks.contender import check_durable, check_results, serve
from benchmarks.three_steps import three_steps
from orchestrator import Orchestrator

app = Orchestrator(Path(sys.argv[1], "ours.db"), sagas=[three_steps])


def rate(start, count: int) -> float:
    with app.worker():
        began = perf_counter()
        runs = start()
        runs[-1].wait()
        while app.runs(status="running", limit=1):
            pass
        elapsed = perf_counter() - began
    check_results([run.result(timeout=0) for run in runs])
    return count / elapsed


def one_by_one(count: int) -> float:
    return rate(lambda: [app.start(three_steps, index) for index in range(count)], count)


def in_bulk(count: int) -> float:
    return rate(lambda: app.start_many(three_steps, range(count)), count)


def latency(count: int) -> float:
    times, results = [], []
    with app.worker():
        for index in range(count):
            began = perf_counter()
            results.append(app.start(three_steps, index).result())
            times.append(perf_counter() - began)
    check_results(results)
    return statistics.median(times) * 1000


def pragma(name: str):
    return app._runtime.database.write(lambda writer: writer.raw.execute(f"PRAGMA {name}").fetchone()[0])


check_durable(pragma("journal_mode"), pragma("synchronous"))
serve(one_by_one, in_bulk, latency)
app.close()
