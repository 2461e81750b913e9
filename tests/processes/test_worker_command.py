import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from orchestrator.worker.supervisor import release_tasks
from tests.helpers import PATIENCE_S, eventually, types, write

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

APP = """
    import os, signal, time
    from pathlib import Path
    from orchestrator import Retry, Saga

    gated, killer = Saga("gated"), Saga("killer")

    @gated.step
    def wait(ctx):
        Path(f"began-{ctx.attempt}").touch()
        while not Path("go").exists():
            time.sleep(0.01)
        return os.getpid()

    @killer.step(retry=Retry(max_attempts=2))
    def die(ctx):
        os.kill(os.getpid(), signal.SIGKILL) if ctx.attempt == 1 else os._exit(0)

    @die.compensate
    def undo(ctx, result):
        Path("undone").touch()
"""


@pytest.fixture
def start(cli, app):
    write("app.py", APP)
    return lambda saga: app.get(cli("start", "app.py", saga).out.strip())


@pytest.fixture
def worker(spawn):
    yield lambda *flags: spawn("-m", "orchestrator", "worker", "app.py", *flags, stderr=subprocess.DEVNULL)
    Path("go").touch()


def states(app):
    return sorted(worker.state for worker in app.workers())


@pytest.mark.parametrize(
    ("backend", "flags"), [("postgres", ()), ("sqlite", ()), ("sqlite", ("--processes", 1))]
)
def test_sigterm_stops_claiming_and_renews_to_the_end(start, worker, app, flags):
    held, waiting = start("gated"), start("gated")
    process = worker("--lease", "1s", "--concurrency", 1, *flags)
    eventually(Path("began-1").exists)
    process.terminate()
    eventually(lambda: states(app) == ["draining"])
    # It has none of the code, but would expire the lease.
    with app.worker(name="sweeper"):
        time.sleep(2)
    Path("go").touch()

    assert process.wait(PATIENCE_S) == 0
    assert (held.status().status, types(held).count("TaskClaimed")) == ("completed", 1)
    assert waiting.status().steps["wait"].attempts == 0


def test_a_second_ctrl_c_does_not_wait(start, worker, app):
    start("gated")
    default = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = worker()
    signal.signal(signal.SIGINT, default)
    eventually(Path("began-1").exists)
    process.send_signal(signal.SIGINT)
    eventually(lambda: states(app) == ["draining"])
    process.send_signal(signal.SIGINT)

    assert process.wait(PATIENCE_S) == 130


def test_a_killed_workers_task_is_taken_over(start, worker, app):
    run = start("gated")
    first = worker("--lease", "1s", "--name", "first")
    eventually(Path("began-1").exists)
    first.kill()
    first.wait()
    Path("go").touch()
    second = worker("--until-idle", "--name", "second")

    assert (second.wait(PATIENCE_S), run.result(0)) == (0, second.pid)
    assert [event.data["worker"] for event in run.events() if event.type == "LeaseExpired"] == ["first"]
    assert states(app) == ["dead", "stopped"]


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_a_killed_childs_task_does_not_wait_for_its_lease(start, worker, app):
    worker("--processes", 2, "--concurrency", 1, "--lease", "1h", "--name", "crew")
    runs = [start("gated"), start("gated")]
    eventually(lambda: states(app) == ["busy", "busy"])
    victim = min(app.workers(), key=lambda each: each.name)
    os.kill(victim.pid, signal.SIGKILL)
    eventually(Path("began-2").exists)
    Path("go").touch()

    assert victim.pid not in [run.result(PATIENCE_S) for run in runs]
    expired = [event for run in runs for event in run.events() if event.type == "LeaseExpired"]
    assert [(event.data["worker"], event.actor) for event in expired] == [("crew-1", "crew")]
    assert "WorkerDied" in [event.type for event in app.events() if event.stream == "worker:crew-1"]


def test_the_end_of_a_namesake_frees_nothing(start, worker, app):
    run, process = start("gated"), worker("--lease", "1h", "--name", "twin")
    eventually(Path("began-1").exists)
    release_tasks(app._runtime.database.clone(), "twin", process.pid + 1, "parent")
    Path("go").touch()

    assert run.result(PATIENCE_S) == process.pid
    assert "LeaseExpired" not in types(run)


def test_a_step_that_kills_its_process_fails_and_children_are_replaced(start, worker):
    run = start("killer")

    assert worker("--processes", 1, "--lease", "1h", "--until-idle").wait(PATIENCE_S) == 0
    status = run.status()
    assert (status.status, status.error.type, status.steps["die"].attempts) == (
        "compensated",
        "LeaseExpired",
        2,
    )
    assert "TaskFailed" in types(run)
    assert Path("undone").exists()


def test_children_stop_when_their_parent_is_killed(start, worker, app):
    parent = worker("--processes", 2)
    eventually(lambda: states(app) == ["idle", "idle"])
    parent.kill()

    eventually(lambda: states(app) == ["stopped", "stopped"])
