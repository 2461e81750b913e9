"""This module stops a worker's process: gracefully on a signal, and by force if it takes too long."""

import atexit
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

from orchestrator import current_attempt
from orchestrator.worker import thread_leaks

logger = logging.getLogger("orchestrator")

# At exit, leaked threads get this long to end, and then the `atexit` handlers get this long.
_THREADS_S = 3.0
_HANDLERS_S = 10.0
_POLL_S = 0.25

# The ids of the threads that run this process's workers.
_worker_thread_ids: list[int] = []
# For each thread that is forking, its signal mask from before the fork.
_masks: dict[int, set[int | signal.Signals]] = {}


@contextmanager
def exiting_if_stuck(
    stop: Callable[[], None], why_stuck: Callable[[], str | None], code: int
) -> Iterator[None]:
    """Exits the process with `code` as soon as `why_stuck` returns a reason. Use it in the main thread.

    It also calls `stop` on SIGTERM from a background thread, because Python runs no signal handler while the
    main thread is inside a C library.
    """
    reader, writer = socket.socketpair()
    reader.settimeout(_POLL_S)
    writer.setblocking(False)
    done = threading.Event()

    def watch() -> None:
        with reader, writer:
            while not done.is_set():
                with suppress(TimeoutError):
                    if signal.SIGTERM in reader.recv(64):
                        stop()
                if (why := why_stuck()) and not done.is_set():
                    logger.error("%s Its process ends now.", why)
                    exit_now(code)

    previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    threading.Thread(target=watch, name="orchestrator-stop", daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        done.set()


def limit_exit_time(code: int, *, runs_handlers: bool = True) -> None:
    """Forces an exiting process to end with `code` if leaked threads or child processes hold it up.

    Call it as the process begins to exit, since Python would wait for them without limit. `runs_handlers`
    says whether a normal exit of this process would run the `atexit` handlers.
    """
    if not _exit_blockers():
        return
    handlers_started = threading.Event()
    # The handler that is registered last is called first, once the threads have ended.
    atexit.register(handlers_started.set)

    def watch() -> None:
        time.sleep(_THREADS_S)
        if names := _exit_blockers():
            logger.warning("The process ends without waiting for: %s.", ", ".join(names))
        _kill_children()
        if handlers_started.is_set():
            time.sleep(_HANDLERS_S)
        elif runs_handlers:
            # Python 3.12 starts no thread during its exit, so the handlers' thread was started earlier.
            handlers_due.set()
            handlers.join(_HANDLERS_S)
        exit_now(code)

    def run_handlers() -> None:
        handlers_due.wait()
        # `atexit` has no public way to run its handlers while the main thread is stuck.
        atexit._run_exitfuncs()

    handlers_due = threading.Event()
    handlers = threading.Thread(target=run_handlers, name="orchestrator-exit", daemon=True)
    handlers.start()
    threading.Thread(target=watch, name="orchestrator-exit", daemon=True).start()


def exit_now(code: int) -> NoReturn:
    """Ends the process at once. A normal exit would wait for any thread pool that a hung step has used."""
    clean_up_before_exit()
    os._exit(code)


def clean_up_before_exit() -> None:
    """Kills the child processes and flushes the output, which `os._exit` and `os.execv` would not do."""
    _kill_children()
    logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


def _kill_children() -> None:
    for child in multiprocessing.active_children():
        child.kill()


def _exit_blockers() -> list[str]:
    """Returns the names of the threads and child processes that Python may wait for at exit.

    Daemon threads that a step started are included, because Python joins those of a `ThreadPoolExecutor`.
    """
    threads = (each for each in threading.enumerate() if each is not threading.main_thread())
    names = [each.name for each in threads if not each.daemon or thread_leaks.was_started_by_a_step(each)]
    return names + [child.name for child in multiprocessing.active_children()]


@contextmanager
def stopping_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Calls `stop` on SIGTERM or Ctrl-C. Ctrl-C is raised after the block, or at once if it is repeated.

    Only the main thread can handle signals, so in any other thread this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    interrupted = False

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal interrupted
        if number == signal.SIGINT:
            if interrupted:
                raise KeyboardInterrupt
            interrupted = True
        stop()
        earlier = previous.get(number)
        if number == signal.SIGTERM and callable(earlier):
            earlier(number, frame)

    # An ignored signal stays ignored, as for a job that a shell has put in the background.
    previous = {int(number): signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    previous = {number: each for number, each in previous.items() if each not in (signal.SIG_IGN, None)}
    for number in previous:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
    if interrupted:
        raise KeyboardInterrupt


@contextmanager
def resetting_signals_in_forks() -> Iterator[None]:
    """Removes the worker's signal handlers from any process that user code forks during the block.

    `multiprocessing.Pool` ends its processes with SIGTERM. A process that inherited the worker's handler
    would keep running, and the step would wait for it for ever. The worker's own thread enters this block.
    """
    _worker_thread_ids.append(thread := threading.get_ident())
    try:
        yield
    finally:
        if thread in _worker_thread_ids:
            _worker_thread_ids.remove(thread)


def _before_fork() -> None:
    """Blocks SIGTERM and SIGHUP before a fork, until the child has reset its signal handlers.

    Python would drop a signal that reached the child before then.
    """
    thread = threading.get_ident()
    # A program that has a worker in the background may fork for reasons of its own.
    is_program_thread = thread == threading.main_thread().ident and thread not in _worker_thread_ids
    if _worker_thread_ids and not (is_program_thread and current_attempt.current.get() is None):
        _masks[thread] = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGHUP))


def _after_fork_in_parent() -> None:
    if (mask := _masks.pop(threading.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _after_fork_in_child() -> None:
    mask = _masks.get(threading.get_ident())
    _masks.clear()
    _worker_thread_ids.clear()
    if mask is not None:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        # Otherwise the parent would receive the child's signals as its own.
        signal.set_wakeup_fd(-1)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
    )
