"""Steps that block the event loop, start processes or leak threads, under real workers."""

import asyncio
import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from tests.helpers import PATIENCE_S, eventually, one_step, write

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

APP = """
    import asyncio, atexit, multiprocessing, os, subprocess, sys, threading, time
    from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
    from contextvars import ContextVar
    from pathlib import Path
    from orchestrator import Orchestrator, Retry, Saga

    sagas = [*map(Saga, ["pools", "leaker", "blocker", "quick", "binds"])]
    pools, leaker, blocker, quick, binds = sagas
    once, tenant = Retry(max_attempts=1), ContextVar("tenant", default=None)

    def square(number):
        return number * number

    @pools.step(retry=once)
    def compute(ctx):
        context = multiprocessing.get_context(ctx.input)
        with context.Pool(1) as pool:
            squares = pool.map(square, [2])
            pool.apply_async(time.sleep, [600])
            time.sleep(0.1)
        with ProcessPoolExecutor(1, context) as executor:
            squares += executor.map(square, [3])
        # Each is ended before it may have had a turn.
        (child := context.Process(target=time.sleep, args=[600])).start()
        child.terminate()
        child.join()
        (program := subprocess.Popen(["sleep", "600"])).terminate()
        return [*squares, child.exitcode, program.wait()]

    @leaker.step
    def leak(ctx):
        atexit.register(Path("handled").touch)
        threading.Thread(target=time.sleep, args=[600], name="poller", daemon=False).start()
        ThreadPoolExecutor(1, "uploader").submit(time.sleep, 600)
        multiprocessing.get_context("fork").Process(target=time.sleep, args=[600]).start()

    @leaker.step
    async def give_up(ctx):
        await asyncio.wait([asyncio.ensure_future(asyncio.to_thread(time.sleep, 600))], timeout=0.2)

    @leaker.step
    def tidy(ctx):
        with ThreadPoolExecutor(1) as executor:
            executor.submit(int)

    @blocker.step
    async def block(ctx):
        while not Path("go").exists():
            time.sleep(0.01)

    @quick.step(timeout=0.9, retry=once)
    async def answer(ctx):
        return ctx.attempt

    @binds.step
    def bind(ctx):
        return tenant.set("mine").old_value == "mine"

    app = Orchestrator(sagas=sagas, broker=os.environ.get("BROKER"))
    broker = os.environ.get("BROKER") and app.broker
"""
COMMANDS = [
    "orchestrator worker app.py",
    "orchestrator worker app.py --processes 1",
    "dramatiq app:broker --processes 1",
]


@pytest.fixture
def shop(make_app):
    """An application with the sagas of `APP`, which only starts runs."""
    module = {}
    exec(Path(write("app.py", APP)).read_text(), module)
    return make_app(*module["sagas"])


@pytest.fixture
def worker(spawn, request, monkeypatch, url):
    def start(command):
        monkeypatch.setenv("ORCHESTRATOR_DB", url)
        if "dramatiq" in command:
            monkeypatch.setenv("BROKER", request.getfixturevalue("redis").url())
        with Path("log").open("w") as log:
            return spawn("-m", *command.split(), stderr=log, stdout=subprocess.DEVNULL)

    return start


def logged():
    return Path("log").read_text()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_step_can_end_the_processes_that_it_starts(shop, worker, command):
    process = worker(command)

    for method in ("fork", "spawn", "forkserver"):
        assert shop.start("pools", method).result(PATIENCE_S) == [4, 9, -signal.SIGTERM, -signal.SIGTERM]

    assert [shop.start("binds").result(PATIENCE_S) for _ in range(5)] == [False] * 5
    process.terminate()
    assert process.wait(PATIENCE_S) == 0


@pytest.mark.parametrize("command", COMMANDS)
def test_leaked_threads_are_reported_and_do_not_keep_the_process(shop, worker, command):
    process = worker(command)
    shop.start("leaker", id="leaky").result(PATIENCE_S)
    eventually(lambda: "'give_up' of run 'leaky' has ended and left 1 thread running: asyncio.to" in logged())

    process.terminate()

    assert process.wait(PATIENCE_S) == 0
    assert "'leak' of run 'leaky' has ended and left 2 threads running: poller, uploader_0." in logged()
    assert "'tidy'" not in logged()
    assert Path("handled").exists() or "dramatiq" in command


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_a_lone_worker_moves_the_neighbours_of_a_blocking_step_to_a_new_loop(shop, worker):
    culprit = shop.start("blocker", id="culprit")
    neighbours = shop.start_many("quick", range(31))
    process = worker(COMMANDS[0])

    assert [run.result(PATIENCE_S) for run in neighbours] == [1] * 31

    assert "Step 'block' of run 'culprit' has blocked the event loop" in logged()
    Path("go").touch()
    assert culprit.wait(PATIENCE_S).steps["block"].attempts == 1
    process.terminate()
    assert process.wait(PATIENCE_S) == 0


STUCK = """
    import ctypes, threading
    from pathlib import Path
    from orchestrator import Orchestrator
    from orchestrator.worker import worker

    worker.DEFAULT_LEASE_S = worker._STUCK_S = 1
    app = Orchestrator()
    kind = type(app._runtime.database)
    write = kind.write

    def never_return(*arguments, **options):
        if Path("cut").exists() and threading.current_thread() is threading.main_thread():
            # Signals do not end this wait, so Python runs none of its handlers.
            libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
            libc.pthread_mutex_lock(mutex)
            Path("stuck").touch()
            libc.pthread_mutex_lock(mutex)
        return write(*arguments, **options)

    kind.write = never_return
"""


@pytest.mark.skipif(not Path("/proc").exists(), reason="needs Linux")
@pytest.mark.parametrize("flags", ["", "--processes 1"])
def test_sigterm_ends_a_worker_whose_database_call_never_returns(app, worker, flags):
    write("stuck.py", STUCK)
    process = worker(f"orchestrator worker stuck.py --lease 1s {flags}")
    eventually(lambda: "is working on" in logged())
    Path("cut").touch()
    eventually(Path("stuck").exists)

    process.terminate()

    assert process.wait(PATIENCE_S) == (0 if flags else 4)
    assert "was told to stop, and has had no answer from its database for 2 s" in logged()


def test_the_threads_of_the_callers_event_loop_are_no_leak(make_app, caplog):
    async def step(ctx):
        await asyncio.to_thread(int)

    app = make_app(saga := one_step(step))
    run = app.start(saga)
    asyncio.run(app.awork(until_idle=True))

    assert run.status().status == "completed" and "has ended and left" not in caplog.text


def test_run_reports_a_leaked_thread_before_it_returns(app, caplog):
    go = threading.Event()
    saga = one_step(lambda ctx: threading.Thread(target=go.wait, name="left").start())
    try:
        app.run(saga, id="r")
    finally:
        go.set()

    assert "Step 'step' of run 'r' has ended and left 1 thread running: left." in caplog.text
