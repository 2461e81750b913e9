"""What a server holds for long polls and streams that have nothing to hear."""

import json
import time
from contextlib import ExitStack, closing

import psutil
from sqlalchemy import make_url

from benchmarks.races import report
from benchmarks.serving.server import Client, served
from orchestrator import Orchestrator

EACH = 500
IDLE_S = 15


def measure(url: str) -> list[bool]:
    with served(url) as server, Orchestrator(url) as app, ExitStack() as stack:
        polls, streams = ([stack.enter_context(closing(Client(server))) for _ in range(EACH)] for _ in "ab")
        for number, (poll, stream) in enumerate(zip(polls, streams, strict=True)):
            poll.ask("/api/v1/claims", {"worker": f"agent-{number}", "wait": 120})
            stream.ask("/api/v1/events?type=RunStarted", Accept="text/event-stream")
        followed = [stream.getresponse() for stream in streams]
        while len(app.workers()) < EACH:
            time.sleep(0.1)
        seen, before, began = [], sum(server.process.cpu_times()[:2]), time.monotonic()
        while time.monotonic() < began + IDLE_S:
            seen.append(_held(server.process, url))
            time.sleep(0.2)
        busy = (sum(server.process.cpu_times()[:2]) - before) / (time.monotonic() - began)

        started = {app.enqueue("wake").id for _ in range(EACH)}
        claimed = {json.loads(poll.hear())["run_id"] for poll in polls}
        if claimed != started or not all(any(b"RunStarted" in line for line in each) for each in followed):
            raise SystemExit("Not all of them were really waiting.")
        seen.append(_held(server.process, url))
    connections, megabytes = map(max, zip(*seen, strict=True))
    title = f"Connections for {EACH} idle long polls and {EACH} streams"
    return [
        report(title, str(connections), "", "", "at most 8", met=connections <= 8),
        report(
            f"The server's MB with them (it takes {100 * busy:.0f}% of a core)",
            f"{megabytes:.0f}",
            "",
            "",
            "under 200",
            met=megabytes < 200,
        ),
    ]


def _held(process: psutil.Process, url: str) -> tuple[int, float]:
    address = make_url(url)
    if address.port is None:
        connections = sum(each.path == address.database for each in process.open_files())
    else:
        connections = sum(each.raddr[1:] == (address.port,) for each in process.net_connections("tcp"))
    return connections, process.memory_info().rss / 1e6
