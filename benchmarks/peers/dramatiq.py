"""Plain Dramatiq at its fastest: two processes of four threads, and 10 ms polling. A saga is a pipeline.

Its Redis syncs each write, as the others' databases do. Its workers run only during its own turns.
"""

import os
import sys
from contextlib import AbstractContextManager
from time import sleep

import dramatiq
from dramatiq.brokers.redis import RedisBroker

from benchmarks.contender import Stopwatch, check_results, p50_ms, running, serve

if __name__ == "__main__":
    os.environ.update(BENCHMARK_BROKER=sys.argv[2], dramatiq_worker_timeout="10")
broker = RedisBroker(url=os.environ["BENCHMARK_BROKER"])
dramatiq.set_broker(broker)


@dramatiq.actor
def add_one(value: int) -> int:
    return value + 1


@dramatiq.actor
def add_last(value: int) -> None:
    broker.client.rpush("results", value + 1)


def start(value: int) -> None:
    (add_one.message(value) | add_one.message() | add_last.message()).run()


def next_result() -> int:
    return int(broker.client.blpop("results")[1])


def workers() -> AbstractContextManager[None]:
    start(0)
    command = ["dramatiq", "benchmarks.peers.dramatiq", "--processes", "2", "--threads", "4"]
    return running(command, lambda: broker.client.lpop("results"))


def one_by_one(count: int) -> float:
    with workers(), Stopwatch() as watch:
        for index in range(count):
            start(index)
        while broker.client.llen("results") < count:
            sleep(0.01)
    check_results(sorted(map(int, broker.client.lpop("results", count))))
    return watch.rate(count)


def latency(count: int) -> float:
    with workers():
        return p50_ms(count, lambda index: start(index) or next_result())


if __name__ == "__main__":
    broker.client.config_set("appendfsync", "always", "appendonly", "yes")
    serve(one_by_one, latency)
