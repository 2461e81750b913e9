"""How long after SIGKILL a worker's task is running in another process."""

import os
import signal
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.contender import running
from orchestrator import Context, Orchestrator, Saga

LEASE_S = 3
stalls = Saga("stalls", input=str)


@stalls.step
def stall(ctx: Context[str]) -> float:
    if ctx.attempt == 1:
        Path(ctx.input).write_text(f"{os.getpid()}\n")
        time.sleep(600)
    return time.time()


def seconds(url: str, *, supervised: bool) -> float:
    """The kill follows the claim at once, so nearly all of the lease is still to run."""
    worker = ["orchestrator", "worker", __name__, "--db", url]
    commands = [[*worker, "--processes", "2"]] if supervised else [[*worker, "--lease", f"{LEASE_S}s"]] * 2
    with Orchestrator(url) as app, TemporaryDirectory() as folder, ExitStack() as stack:
        for command in commands:
            stack.enter_context(running(command, lambda: True))
        while len(app.workers()) < 2:
            time.sleep(0.05)
        run = app.start(stalls, str(note := Path(folder, "pid")))
        while not (note.exists() and note.read_text().endswith("\n")):
            time.sleep(0.001)
        killed = time.time()
        os.kill(int(note.read_text()), signal.SIGKILL)
        return run.result(timeout=60) - killed
