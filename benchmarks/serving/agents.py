"""Agents that claim and complete standalone tasks: over HTTP, and by `app.claim`."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from time import perf_counter

from benchmarks.races import compared
from benchmarks.serving.server import Client, Served, served
from orchestrator import Orchestrator

TASKS = 800


def measure(empty: Callable[[], str], rounds: int) -> list[bool]:
    url = empty()
    with served(url) as server, Orchestrator(url) as behind, Orchestrator(empty()) as direct:
        sides = (behind, partial(_over_http, server)), (direct, partial(_in_process, direct))
        return [
            compared(
                f"Tasks a second of {count} HTTP agent{'s' * (count > 1)}; by `app.claim`",
                [tuple(_rate(*side, count) for side in sides) for _ in range(rounds + 1)][1:],
                "at least 0.25",
                lambda ratio: ratio >= 0.25,
            )
            for count in (1, 8)
        ]


def _rate(app: Orchestrator, agent: Callable[[str], None], count: int) -> float:
    runs = [app.enqueue("add", index) for index in range(TASKS)]
    began = perf_counter()
    with ThreadPoolExecutor(count) as threads:
        list(threads.map(agent, (f"agent-{number}" for number in range(count))))
    seconds = perf_counter() - began
    if [run.result(timeout=0) for run in runs] != list(range(1, TASKS + 1)):
        raise SystemExit("The results are wrong, so the work was not really done.")
    return TASKS / seconds


def _in_process(app: Orchestrator, name: str) -> None:
    while claim := app.claim(worker=name):
        claim.complete(claim.input + 1)


def _over_http(server: Served, name: str) -> None:
    with closing(Client(server)) as client:
        while text := client.call("/api/v1/claims", {"worker": name}):
            claim = json.loads(text)
            client.call(f"/api/v1/claims/{claim['id']}/complete", {"result": claim["input"] + 1})
