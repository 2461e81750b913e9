"""This module runs workers for a command that owns its whole process.

Unlike `app.work`, these functions may replace or end the process, and they start child processes. They
handle SIGTERM and Ctrl-C, so call them from the main thread.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from orchestrator.app.background_worker import BackgroundWorker
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.worker.hung_steps import restart_process
from orchestrator.worker.settings import WorkerSettings, for_one_run, settings_from
from orchestrator.worker.shutdown import exit_now, exiting_if_stuck, limit_exit_time, stopping_on_signals
from orchestrator.worker.supervisor import Supervisor, release_tasks, stop_with_parent
from orchestrator.worker.worker import Worker

# An idle child does not exit with 0, because a step that ends its own process could give that code too.
_EXIT_CHILD_IDLE = 100
_EXIT_CHILD_NEEDS_REPLACING = 101
_EXIT_STORE_FAILED = 4
_PROGRESS_INTERVAL_S = 0.05


def worker_settings(**options: Any) -> WorkerSettings:
    """Validates the options that `app.work` takes. An option that is None gets its default."""
    return settings_from(**{name: value for name, value in options.items() if value is not None})


def run_worker(
    app: Orchestrator, settings: WorkerSettings, directory: Path, *, is_child: bool = False
) -> int:
    """Runs a worker until it stops, closes the application, and returns the process's exit code.

    A hung step cannot be killed. So if too many steps hang, or one hangs on the event loop, the process
    starts itself again in `directory`. A child of `supervise_workers` exits instead, and its parent replaces
    it.
    """
    restart = (
        partial(exit_now, _EXIT_CHILD_NEEDS_REPLACING) if is_child else partial(restart_process, directory)
    )
    # The time limit on stopping must also cover the closing of the application's connections.
    with ExitStack() as outer, app:
        worker = Worker(app._runtime.config, settings, replace=restart)
        if is_child:
            stop_with_parent(worker.stop)
        outer.enter_context(exiting_if_stuck(worker.stop, worker.why_stuck, _EXIT_STORE_FAILED))
        with stopping_on_signals(worker.stop):
            worker.run(worker.poll_and_log_start)
    return _EXIT_CHILD_IDLE if is_child and settings.until == "idle" else 0


def supervise_workers(
    app: Orchestrator,
    settings: WorkerSettings,
    count: int,
    command_for: Callable[[str], list[str]],
    environment: dict[str, str],
) -> int:
    """Keeps `count` child workers alive until they are told to stop, and returns an exit code.

    `command_for` takes a child's worker name, and returns a command that calls `run_worker` with `is_child`.
    """
    database, name = app._runtime.database, settings.name
    final_codes = {_EXIT_CHILD_IDLE: 0, _EXIT_STORE_FAILED: _EXIT_STORE_FAILED}
    supervisor = Supervisor(
        lambda number: command_for(f"{name}-{number}"),
        count,
        environment=environment,
        final=final_codes if settings.until == "idle" else {},
        ended=lambda number, pid: release_tasks(database, f"{name}-{number}", pid, name),
    )
    with stopping_on_signals(supervisor.stop):
        return supervisor.run()


def work_with_progress(app: Orchestrator, report: Callable[[], bool], run_id: str | None = None) -> None:
    """Runs a worker until it is idle, or until the callback `report` returns True.

    With `run_id`, the worker executes only that run and its child runs. `report` is called many times a
    second on the calling thread, and once more after the worker has stopped.
    """
    settings = settings_from(until_idle=True) if run_id is None else for_one_run(run_id)
    worker = BackgroundWorker(app._runtime.config, settings)
    # A `with` block would make a second Ctrl-C wait for the running steps.
    with stopping_on_signals(worker.stop):
        worker.__enter__()
        while not worker._ended_within(_PROGRESS_INTERVAL_S):
            if report():
                worker.stop()
        worker.__exit__()
        report()


@contextmanager
def stop_event() -> Iterator[threading.Event]:
    """Yields a `threading.Event` that SIGTERM or Ctrl-C sets."""
    stop = threading.Event()
    # The signal handler runs on this thread, which may hold the event's lock, so another thread sets it.
    with stopping_on_signals(lambda: threading.Thread(target=stop.set).start()):
        yield stop


def exit_promptly(code: int) -> NoReturn:
    """Exits the process, with a time limit on waiting for threads and processes that steps left running."""
    limit_exit_time(code)
    sys.exit(code)
