"""Temporal's development server at its fastest: no sandbox, 50 workflows in flight, local activities.

The server keeps its state in a SQLite file, whatever database the others use. It says nothing of a cluster.
"""

import asyncio
import logging
import shutil
import sys
import uuid
from datetime import timedelta
from pathlib import Path

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.exceptions import ActivityError, ApplicationError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.contender import Stopwatch, Undone, check_results, p50_ms, serve
from tests.servers.base import HOST, Server

IN_FLIGHT = 50
QUEUE = "benchmark"
undone = Undone()


class DevelopmentServer(Server):
    def command(self) -> list[object]:
        return [
            *(
                shutil.which("temporal"),
                "server",
                "start-dev",
                "--headless",
                "--ip",
                HOST,
                "--port",
                self.port,
            ),
            *("--db-filename", "temporal.db", "--log-level", "error"),
            *("--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=FULL"),
            *("--dynamic-config-value", "history.transferProcessorMaxPollRPS=1000"),
            *("--dynamic-config-value", "system.enableEagerWorkflowStart=true"),
            *("--dynamic-config-value", "system.enableActivityEagerExecution=true"),
        ]

    def greet(self) -> None:
        self.client = loop.run_until_complete(Client.connect(f"{HOST}:{self.port}"))
        loop.run_until_complete(self.client.count_workflows())


@activity.defn
async def add_one(value: int) -> int:
    return value + 1


@activity.defn
async def decline(value: int) -> int:
    raise ApplicationError("declined", non_retryable=True)


@activity.defn
async def undo(step: int, value: int) -> None:
    undone.note(value, step)


async def call(function, *arguments: int):
    return await workflow.execute_local_activity(
        function, args=arguments, start_to_close_timeout=timedelta(minutes=1)
    )


@workflow.defn
class ThreeSteps:
    @workflow.run
    async def run(self, value: int) -> int:
        return await call(add_one, await call(add_one, await call(add_one, value)))


@workflow.defn
class Failing:
    @workflow.run
    async def run(self, value: int) -> None:
        try:
            await call(decline, await call(add_one, await call(add_one, value)))
        except (ActivityError, ApplicationError):
            for step in (3, 2, 1):
                await call(undo, step, value)


async def execute(kind: type, value: int):
    return await server.client.execute_workflow(
        kind.run, value, id=uuid.uuid4().hex, task_queue=QUEUE, request_eager_start=True
    )


def timed(kind: type, count: int) -> tuple[float, list[int]]:
    room = asyncio.Semaphore(IN_FLIGHT)

    async def one(value: int):
        async with room:
            return await execute(kind, value)

    async def everything():
        return await asyncio.gather(*map(one, range(count)))

    with Stopwatch() as watch:
        results = loop.run_until_complete(everything())
    return watch.rate(count), results


def one_by_one(count: int) -> float:
    rate, results = timed(ThreeSteps, count)
    check_results(results)
    return rate


def failing(count: int) -> float:
    rate, _ = timed(Failing, count)
    undone.check(count)
    return rate


def latency(count: int) -> float:
    return p50_ms(count, lambda index: loop.run_until_complete(execute(ThreeSteps, index)))


async def start_worker() -> Worker:
    return await Worker(
        server.client,
        task_queue=QUEUE,
        workflows=[ThreeSteps, Failing],
        activities=[add_one, decline, undo],
        workflow_runner=UnsandboxedWorkflowRunner(),
    ).__aenter__()


if __name__ == "__main__":
    loop = asyncio.new_event_loop()
    # A warning for each failed activity would only slow it down.
    logging.getLogger("temporalio").setLevel("ERROR")
    with DevelopmentServer(Path(sys.argv[2])) as server:
        worker = loop.run_until_complete(start_worker())
        serve(one_by_one, failing, latency)
        loop.run_until_complete(worker.shutdown())
