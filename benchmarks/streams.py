"""200 streams of 50 chunks a second, from a worker's process to readers in another."""

import asyncio
import gc
import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import nullcontext
from functools import partial
from statistics import median, quantiles

from benchmarks import races
from benchmarks.contender import running
from benchmarks.races import report
from benchmarks.serving.server import Served, served
from orchestrator import Context, Orchestrator, Run, Saga

STREAMS, PER_SECOND, SECONDS, TARGET_MS = 200, 50, 20, 100
CHUNKS = PER_SECOND * SECONDS
# The readers have this long to connect before the first chunk.
_LEAD_S = 4
ROUNDS = 3
# Each has a title, whether it reads over HTTP, and whether the reading process has called `gc.freeze()`.
_READERS = (
    ("server-sent events", True, False),
    ("`run.astream`", False, False),
    ("`run.astream`, after `gc.freeze()`", False, True),
)

speaker = Saga("speaker", input=float)


@speaker.step
async def speak(ctx: Context[float]) -> None:
    """Each chunk has the time at which it was due, so a writer that falls behind counts as late too."""
    out = ctx.stream()
    for number in range(CHUNKS):
        due = ctx.input + number / PER_SECOND
        await asyncio.sleep(due - time.time())
        out.write(f"{number} {due:.6f}")


def measure(database: str, empty: Callable[[], str]) -> list[bool]:
    races.heading(f"{STREAMS} streams of {PER_SECOND} chunks a second on {database}", "")
    met = []
    for title, over_http, is_frozen in _READERS:
        rounds = [_round(empty(), over_http, is_frozen) for _ in range(ROUNDS)]
        p99s = sorted(quantiles(delays_ms, n=100)[98] for delays_ms, _ in rounds)
        p99, typical = median(p99s), median(median(delays_ms) for delays_ms, _ in rounds)
        figures = f"p99 {p99:.0f} ({p99s[0]:.0f} to {p99s[-1]:.0f}), p50 {typical:.0f}"
        title, events = f"ms from a chunk's writing to a reader of {title}", max(each for _, each in rounds)
        met.append(report(title, figures, "", "", f"p99 under {TARGET_MS}", met=p99 < TARGET_MS))
    each = events / (STREAMS * CHUNKS)
    return [*met, report("Events for each chunk", f"{each:.2f}", "", "", "under 1", met=each < 1)]


def _round(url: str, over_http: bool, is_frozen: bool) -> tuple[list[float], int]:
    worker = ["orchestrator", "worker", "benchmarks.streams", "--db", url, "--concurrency", str(STREAMS)]
    with (
        Orchestrator(url) as app,
        running(worker, app.workers),
        served(url) if over_http else nullcontext() as server,
    ):
        # The streams' chunks are spread evenly over each interval, as those of real models would be.
        begin = time.time() + _LEAD_S
        runs = app.start_many(speaker, [begin + index / STREAMS / PER_SECOND for index in range(STREAMS)])
        read = partial(_over_http, server) if server else _in_python

        async def read_all() -> list[list[float]]:
            return await asyncio.gather(*(_delays_ms(read(run)) for run in runs))

        if is_frozen:
            gc.freeze()
        delays_ms = [each for of_run in asyncio.run(read_all()) for each in of_run]
        gc.unfreeze()
        return delays_ms, sum(run.status().version for run in runs)


async def _delays_ms(values: AsyncIterator[str]) -> list[float]:
    delays_ms = []
    async for value in values:
        number, due = value.split()
        if int(number) != len(delays_ms):
            raise SystemExit("A chunk was lost or repeated, so the work was not really done.")
        delays_ms.append((time.time() - float(due)) * 1000)
    if len(delays_ms) != CHUNKS:
        raise SystemExit("A stream ended early, so the work was not really done.")
    return delays_ms


async def _in_python(run: Run) -> AsyncIterator[str]:
    async for chunk in run.astream():
        yield chunk.value


async def _over_http(server: Served, run: Run) -> AsyncIterator[str]:
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    headers = "Host: 127.0.0.1\r\nAccept: text/event-stream"
    writer.write(f"GET {await run.astream_link()} HTTP/1.0\r\n{headers}\r\n\r\n".encode())
    async for line in reader:
        if line.startswith(b"data:"):
            for value in json.loads(line[5:])["chunks"]:
                yield value
    writer.close()
