"""Steps that kill their process, or hang in it."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from orchestrator import Queue, Retry
from orchestrator.scheduling.claim import Claimant, claim
from orchestrator.worker import crash_isolation
from tests.helpers import PATIENCE_S, eventually, one_step, write

APP = """
    import os, signal, threading, time
    from pathlib import Path
    from orchestrator import Orchestrator, Retry, Saga

    BORN = os.urandom(8).hex()
    healthy, killer, hanger, blocker, whoami = map(Saga, ["healthy", "killer", "hanger", "blocker", "whoami"])

    @healthy.step
    def work(ctx):
        # Long enough to be caught in each of the killer's crashes.
        time.sleep(0.02 if ctx.attempt == 3 else 30)

    @killer.step
    def die(ctx):
        os.kill(os.getpid(), signal.SIGKILL)

    @hanger.step(timeout=0.05, retry=Retry(max_attempts=1))
    def hang(ctx):
        threading.Event().wait()

    @blocker.step(timeout=0.05, retry=Retry(max_attempts=1))
    async def block(ctx):
        threading.Event().wait()

    @whoami.step
    def say(ctx):
        return [os.getpid(), BORN]

    sagas = [healthy, killer, hanger, blocker, whoami]
    app = Orchestrator(sagas=sagas, broker=os.environ.get("BROKER"))
    broker = os.environ.get("BROKER") and app.broker
"""
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


@pytest.fixture
def shop(make_app):
    """An application with the sagas of `APP`, which only starts runs."""
    module = {}
    exec(Path(write("app.py", APP)).read_text(), module)
    return make_app(*module["sagas"])


@posix
@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_a_step_that_kills_its_process_takes_no_neighbour_down(cli, shop):
    before = shop.start_many("healthy", range(5))
    killer = shop.start("killer")
    after = shop.start_many("healthy", range(5))

    codes = [cli("worker", "app.py", "--lease", "1s", "--until-idle").code for _ in range(4)]

    assert codes == [-9, -9, -9, 0]
    assert [run.status().status for run in before + after] == ["completed"] * 10
    status = killer.status()
    assert (status.status, status.error.type, status.steps["die"].attempts) == (
        "compensated",
        "LeaseExpired",
        3,
    )


@pytest.mark.parametrize(
    ("backend", "attempts", "patience_s"),
    [("sqlite", 1, 0), ("sqlite", 2, 0), ("sqlite", 2, 600), ("postgres", 2, 600)],
)
def test_a_last_attempt_waits_for_every_worker_of_its_process(make_app, monkeypatch, attempts, patience_s):
    """Only when patience has run out, and the neighbour can spare an attempt, does it run beside that."""
    monkeypatch.setattr("orchestrator.worker.crash_isolation._MIN_WAIT_S", patience_s)
    running, go, inside = set(), threading.Event(), threading.Event()

    def neighbour(ctx):
        running.add(ctx.input)
        go.wait(PATIENCE_S)
        running.remove(ctx.input)

    def look(ctx):
        inside.set()
        time.sleep(0.2)
        return sorted(running)

    slow = one_step(neighbour, name="slow", retry=Retry(max_attempts=attempts))
    suspect = one_step(look, name="suspect", retry=Retry(max_attempts=2))
    first, second = make_app(slow), make_app(suspect)
    run = second.start(suspect)
    die_holding(second, lease_s=0.001)
    beside = patience_s == 0 and attempts == 2

    with first.worker():
        first.start(slow, "early")
        eventually(lambda: running)
        with second.worker(lease=0.9):
            eventually(lambda: crash_isolation.PROCESS.owner or inside.is_set() or patience_s == 0)
            assert inside.wait(PATIENCE_S if beside else 1.2) == beside
            late = first.start(slow, "late")
            if (attempts, patience_s) == (1, 0):
                eventually(lambda: "late" in running)
            if not beside:
                go.set()
            result = run.result(PATIENCE_S)
            go.set()
            late.result(PATIENCE_S)

    assert result == (["early"] if beside else [])


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
@pytest.mark.parametrize("queues", [[], [Queue("default", concurrency=9)]])
def test_other_work_goes_on_behind_a_last_attempt_that_cannot_be_alone(make_app, monkeypatch, queues):
    monkeypatch.setattr("orchestrator.worker.crash_isolation._MIN_WAIT_S", 0)
    go = threading.Event()
    long = one_step(lambda ctx: go.wait(PATIENCE_S), name="long", priority=9, retry=Retry(max_attempts=1))
    quick = one_step(lambda ctx: go.is_set(), name="quick", retry=Retry(max_attempts=2))
    app = make_app(long, quick, queues=queues)
    suspects = app.start_many(quick, range(2))
    for _ in suspects:
        die_holding(app, lease_s=0.001)
    app.start(long)

    with app.worker(concurrency=2, lease=0.9):
        behind = app.start(quick).result(PATIENCE_S)
        go.set()
        assert [behind, *(run.result(PATIENCE_S) for run in suspects)] == [False, True, True]


def test_a_last_attempt_that_comes_to_a_wait_is_a_suspect_no_more(make_app):
    inside, go = threading.Event(), threading.Event()
    saga = one_step(
        lambda ctx: ctx.input or [ctx.sleep("nap", 0), inside.set(), go.wait(PATIENCE_S)],
        retry=Retry(max_attempts=2),
    )
    app = make_app(saga)
    app.start(saga)
    die_holding(app, lease_s=0.001)

    with app.worker():
        assert inside.wait(PATIENCE_S)
        assert app.start(saga, "beside").result(PATIENCE_S / 2) == "beside"
        go.set()


def die_holding(app, lease_s):
    """As a worker that claims the next task, and is never heard from again."""
    claimant = Claimant("dead", lease_s, lambda lane: True)
    assert app._runtime.engine.commit(lambda transaction: claim(transaction, claimant, 1))


@posix
@pytest.mark.parametrize(
    ("saga", "command", "keeps_pid"),
    [
        ("hanger", "orchestrator worker app.py", True),
        ("blocker", "orchestrator worker app.py", True),
        ("hanger", "orchestrator worker app.py --processes 1", False),
        ("hanger", "dramatiq app:broker --processes 1", False),
    ],
)
def test_a_worker_with_too_many_hung_steps_replaces_itself(
    spawn, shop, request, monkeypatch, saga, command, keeps_pid
):
    monkeypatch.setenv("ORCHESTRATOR_LEASE", "1s")
    if "dramatiq" in command:
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        monkeypatch.setenv("BROKER", request.getfixturevalue("redis").url())
    slots = "--threads" if "dramatiq" in command else "--concurrency"
    process = spawn("-m", *command.split(), slots, 4, stderr=subprocess.PIPE, text=True)
    pid, born = shop.start("whoami").result(PATIENCE_S)

    hung = shop.start_many(saga, range(count := 9 if saga == "hanger" else 1))
    eventually(lambda: shop.start("whoami").result(PATIENCE_S)[1] != born)

    assert (shop.start("whoami").result(PATIENCE_S)[0] == pid) == keeps_pid
    assert {run.status().error.type for run in hung} == {"TimeoutError"}
    process.terminate()
    assert process.wait(PATIENCE_S) == 0
    assert (
        f"has {'9 attempts hung,' if count > 1 else '1 attempt hung on a blocked event loop'}"
        in process.stderr.read()
    )


@posix
def test_dramatiq_is_not_reloaded_where_it_would_not_come_back(spawn, shop, redis, monkeypatch):
    for name, value in {"ORCHESTRATOR_LEASE": "1s", "BROKER": redis.url(), "PATH": str(Path.cwd())}.items():
        monkeypatch.setenv(name, value)
    process = spawn("-m", "dramatiq", "app:broker", "--processes", 1, stderr=subprocess.PIPE, text=True)
    shop.start("blocker")

    assert "Only a restart" in next(line for line in process.stderr if "1 attempt hung" in line)
    assert shop.start("whoami").wait(PATIENCE_S).status == "completed"


def test_in_a_users_own_program_it_warns_and_goes_on(make_app, caplog):
    go = threading.Event()
    saga = one_step(lambda ctx: ctx.input or go.wait(), timeout=0.5, retry=Retry(max_attempts=1))
    app = make_app(saga)

    with app.worker(concurrency=8, lease=0.6):
        for run in app.start_many(saga, [None] * 9):
            run.wait(PATIENCE_S)
        eventually(lambda: "9 attempts hung, mostly in step 'step'. Only a restart" in caplog.text)
        assert app.start(saga, "well").result(PATIENCE_S) == "well"
        go.set()


def test_the_log_says_why_a_coroutine_was_cancelled(app, caplog):
    async def for_ever(ctx):
        await asyncio.Event().wait()

    with caplog.at_level("INFO", "orchestrator"), app.worker():
        app.start(one_step(for_ever, timeout=0.5, retry=Retry(max_attempts=1)))
        eventually(lambda: "it was cancelled, having lost its claim to a timeout" in caplog.text)
