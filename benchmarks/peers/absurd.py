"""Absurd at its fastest: a few worker processes of concurrency 1, batched claims, and quick polling.

Its workers run only during its own turns, so that their polling slows nobody else.
"""

import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import psycopg
from absurd_sdk import Absurd
from absurdctl import BUNDLED_SCHEMA_SQL

from benchmarks.contender import Stopwatch, Undone, check_durable, check_results, p50_ms, serve

BATCH = 32
POLL_S = 0.002


def three_steps(value: int, ctx) -> int:
    for name in ("first", "second", "third"):
        value = ctx.step(name, lambda value=value: value + 1)
    return value


def decline() -> None:
    raise ValueError("declined")


def doomed(value: int, ctx) -> list[int] | None:
    """Gives the steps that it has undone."""
    try:
        ctx.step("first", lambda: value + 1)
        ctx.step("second", lambda: value + 2)
        ctx.step("third", decline)
    except ValueError:
        return [ctx.step(f"undo {step}", lambda step=step: step) for step in (3, 2, 1)]
    return None


def client(connection: psycopg.Connection | str) -> Absurd:
    app = Absurd(connection)
    app.register_task("three_steps")(three_steps)
    app.register_task("doomed")(doomed)
    return app


def work(url: str, ready) -> None:
    app = client(url)
    ready.wait()
    app.start_worker(concurrency=1, batch_size=BATCH, poll_interval=POLL_S)


@contextmanager
def workers(count: int) -> Iterator[None]:
    context = multiprocessing.get_context("spawn")
    ready = context.Barrier(count + 1)
    processes = [context.Process(target=work, args=(url, ready), daemon=True) for _ in range(count)]
    for process in processes:
        process.start()
    try:
        ready.wait(60)
        time.sleep(0.1)
        yield
    finally:
        for process in processes:
            process.terminate()
            process.join()


def spawn(value: int, name: str = "three_steps") -> str:
    return app.spawn(name, value)["task_id"]


def result(task: str) -> int:
    while (found := app.fetch_task_result(task)).state != "completed":
        time.sleep(0.0005)
    return found.result


def rate(count: int, around: AbstractContextManager, name: str, check: Callable[[list], None]) -> float:
    with workers(processes), Stopwatch() as watch:
        with around:
            tasks = [spawn(index, name) for index in range(count)]
        unfinished = "SELECT FROM absurd.r_default WHERE state IN ('pending', 'running') LIMIT 1"
        while connection.execute(unfinished).rowcount:
            time.sleep(0.01)
    check([app.fetch_task_result(task).result for task in tasks])
    return watch.rate(count)


def one_by_one(count: int) -> float:
    return rate(count, nullcontext(), "three_steps", check_results)


def in_bulk(count: int) -> float:
    return rate(count, connection.transaction(), "three_steps", check_results)


def failing(count: int) -> float:
    def check(results: list[list[int]]) -> None:
        undone = Undone()
        for saga, steps in enumerate(results):
            for step in steps:
                undone.note(saga, step)
        undone.check(count)

    return rate(count, connection.transaction(), "doomed", check)


def latency(count: int) -> float:
    with workers(1):
        return p50_ms(count, lambda index: result(spawn(index)))


if __name__ == "__main__":
    url, processes = sys.argv[1], int(sys.argv[2])
    connection = psycopg.connect(url, autocommit=True)
    connection.execute(BUNDLED_SCHEMA_SQL)
    app = client(connection)
    app.create_queue()
    check_durable(url, lambda sql: connection.execute(sql).fetchone()[0])
    serve(one_by_one, in_bulk, failing, latency)
