"""Huey on SQLite at its fastest, with fsync on: one consumer thread, and 2 ms polling. A saga is a pipeline.

Its consumer runs only during its own turns.
"""

import os
import sys
import time
from contextlib import AbstractContextManager

from huey import SqliteHuey
from huey.api import Result

from benchmarks.contender import Stopwatch, check_durable, check_results, p50_ms, running, serve

if __name__ == "__main__":
    os.environ["BENCHMARK_FILE"] = sys.argv[1].removeprefix("sqlite:///")
huey = SqliteHuey(filename=os.environ["BENCHMARK_FILE"], fsync=True)


@huey.task()
def add_one(value: int) -> int:
    return value + 1


def start(value: int) -> Result:
    return [*huey.enqueue(add_one.s(value).then(add_one).then(add_one))][-1]


def result(handle: Result) -> int:
    while (found := handle.get(preserve=True)) is None:
        time.sleep(0.001)
    return found


def consumer() -> AbstractContextManager[None]:
    flags = "--workers=1", "--delay=0.002", "--max-delay=0.002", "--quiet", "--no-periodic"
    return running(["huey.bin.huey_consumer", "benchmarks.peers.huey.huey", *flags], start(0).get)


def one_by_one(count: int) -> float:
    with consumer():
        with Stopwatch() as watch:
            handles = [start(index) for index in range(count)]
            result(handles[-1])
        check_results([result(handle) for handle in handles])
    return watch.rate(count)


def latency(count: int) -> float:
    with consumer():
        return p50_ms(count, lambda index: result(start(index)))


if __name__ == "__main__":
    # A task is known by its module's name, which the consumer must share.
    from benchmarks.peers import huey as imported

    check_durable(sys.argv[1], lambda sql: imported.huey.storage.conn.execute(sql).fetchone()[0])
    serve(imported.one_by_one, imported.latency)
