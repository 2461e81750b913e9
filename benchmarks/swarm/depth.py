"""What a claim costs beside 1,000,000 ready tasks, against 1,000, in a real `orchestrator worker` process."""

import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import psutil

from benchmarks.swarm import floods, page
from benchmarks.swarm.crew import Databases
from benchmarks.swarm.floods import apart, beside, flood
from orchestrator import Orchestrator, Queue, Saga

FEW, MANY = 1_000, 1_000_000
CLAIMS, ROUNDS_EACH = 200, 3
TARGET, MOST_MB = 1.5, 120

# What becomes of the flood: the worker's name, the queue's settings, and the saga that is measured.
CASES = {
    "pinned to another worker": ("stranger", Queue("bulk"), beside),
    "throttled": ("owner", Queue("bulk", rate="1/d"), apart),
    "waiting for this worker": ("owner", Queue("bulk"), flood),
}


def measure(databases: Databases, rounds: int) -> bool:
    rows, ratios, peaks = [], [], []
    for database, empty in databases.items():
        urls = [_flooded(empty(), count) for count in (MANY, FEW)]
        for case, how in CASES.items():
            costs, megabytes = _compare(urls, *how, rounds * ROUNDS_EACH)
            each = [many / few for many, few in costs]
            ratios.append(median(each))
            peaks.append(megabytes)
            many, few = (f"{median(column) * 1000:.2f}" for column in zip(*costs, strict=True))
            spread = f"{median(each):.2f} ({min(each):.2f} to {max(each):.2f})"
            rows.append([database, case, many, few, spread, f"{megabytes:.0f}"])
    headers = [
        "database",
        "the tasks are",
        f"ms beside {MANY:,}",
        f"beside {FEW:,}",
        "ratio (range)",
        "peak MB",
    ]
    page.table("depth", headers, rows)
    return page.verdict(
        "depth-target", "The worst ratio of the two claim times", max(ratios), TARGET
    ) & page.verdict("memory-target", "A worker's highest peak memory, in MB,", max(peaks), MOST_MB)


def _flooded(url: str, count: int) -> str:
    with Orchestrator(url) as app:
        for done in range(0, count, 10_000):
            app.start_many(flood, range(min(count - done, 10_000)))
    return url


def _compare(
    urls: list[str], name: str, queue: Queue, saga: Saga, rounds: int
) -> tuple[list[list[float]], float]:
    """Each round's cost in each database, and the peak megabytes of the first one's worker."""
    with ExitStack() as stack:
        apps, workers = (
            [stack.enter_context(Orchestrator(url, queues=[queue, Queue("other")])) for url in urls],
            [],
        )
        for app, url in zip(apps, urls, strict=True):
            app.resume("bulk")
            app.pause("other" if saga is apart else "bulk")
            command = [
                "orchestrator",
                "worker",
                floods.__name__,
                "--db",
                url,
                "--name",
                name,
                "--concurrency",
                "1",
            ]
            workers.append(psutil.Popen([sys.executable, "-m", *command], stderr=subprocess.DEVNULL))
            stack.callback(workers[-1].wait)
            stack.callback(workers[-1].terminate)
        costs, peak = [], 0
        for _ in range(rounds + 1):
            costs.append([_cost(app, saga) for app in apps])
            peak = max(peak, _peak_bytes(workers[0]))
    return costs[1:], peak / 1e6


def _cost(app: Orchestrator, saga: Saga) -> float:
    """Seconds from one claim to the next, by the log. That covers a whole task, which does nothing."""
    queue = "other" if saga is apart else "bulk"
    position = app.start_many(saga, range(CLAIMS))[-1].events()[-1].position
    app.resume(queue)
    times = []
    while len(times) < CLAIMS:
        time.sleep(0.1)
        events = app.events(after=position, limit=10_000)
        position = events[-1].position if events else position
        times += [
            event.at for event in events if event.type == "TaskClaimed" and event.data["queue"] == queue
        ]
    app.pause(queue)
    if saga is flood:
        # It has gone on until the pause, and the flood must keep its size.
        app.start_many(
            flood,
            range(
                sum(each.type == "TaskClaimed" for each in app.events(after=position, limit=10_000))
                + len(times)
                - CLAIMS
            ),
        )
    return (times[CLAIMS - 1] - times[0]).total_seconds() / (CLAIMS - 1)


def _peak_bytes(worker: psutil.Popen) -> int:
    """Linux remembers the peak. Elsewhere this is a sample."""
    status = Path(f"/proc/{worker.pid}/status")
    if not status.exists():
        return worker.memory_info().rss
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
