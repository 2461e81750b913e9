"""Takes the worker's signal handlers away from the processes that its user code forks.

`multiprocessing.Pool` ends its processes with SIGTERM. One that inherited a handler would stay, and the
step would wait for it for ever.

MERGED: Turns SIGTERM and Ctrl-C into a graceful stop.

MERGED: Bounds the time that a worker's process takes to end, whatever its steps or its database do.
"""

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
from orchestrator.worker import threads as worker_threads

logger = logging.getLogger("orchestrator")

# Leaked threads get this long to end, and then exit handlers this long.
_THREADS_S = 3.0
_HANDLERS_S = 10.0
_POLL_S = 0.25


@contextmanager
def bounded_stop(stop: Callable[[], None], why_stuck: Callable[[], str | None], code: int) -> Iterator[None]:
    """Ends the process with `code` as soon as `why_stuck` gives a reason. It is for the main thread.

    It calls `stop` on SIGTERM too, since Python runs no handler while the main thread is in a C library.
    """
    hearing, telling = socket.socketpair()
    hearing.settimeout(_POLL_S)
    telling.setblocking(False)
    over = threading.Event()

    def watch() -> None:
        with hearing, telling:
            while not over.is_set():
                with suppress(TimeoutError):
                    if signal.SIGTERM in hearing.recv(64):
                        stop()
                if (why := why_stuck()) and not over.is_set():
                    logger.error("%s Its process ends now.", why)
                    exit_at_once(code)

    previous = signal.set_wakeup_fd(telling.fileno(), warn_on_full_buffer=False)
    threading.Thread(target=watch, name="orchestrator-stop", daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        over.set()


def bound_exit(code: int, *, runs_handlers: bool = True) -> None:
    """Called as a process of ours begins to exit, where Python waits for threads and children without limit.

    `runs_handlers`: a normal exit of this process would call those of `atexit`.
    """
    if not _in_the_way():
        return
    handling = threading.Event()
    # The last that is registered is the first to be called, once the threads have ended.
    atexit.register(handling.set)

    def watch() -> None:
        time.sleep(_THREADS_S)
        if names := _in_the_way():
            logger.warning("The process ends without waiting for: %s.", ", ".join(names))
        _kill_children()
        if handling.is_set():
            time.sleep(_HANDLERS_S)
        elif runs_handlers:
            # Python 3.12 starts no thread during its exit, so the other one is waiting already.
            due.set()
            handlers.join(_HANDLERS_S)
        exit_at_once(code)

    def run_handlers() -> None:
        due.wait()
        atexit._run_exitfuncs()

    due = threading.Event()
    handlers = threading.Thread(target=run_handlers, name="orchestrator-exit", daemon=True)
    handlers.start()
    threading.Thread(target=watch, name="orchestrator-exit", daemon=True).start()


def exit_at_once(code: int) -> NoReturn:
    """An orderly exit would wait for any thread pool that a hung step has used."""
    prepare_to_vanish()
    os._exit(code)


def prepare_to_vanish() -> None:
    """Does what cannot be left out before an `_exit` or an `exec`."""
    _kill_children()
    logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


def _kill_children() -> None:
    for child in multiprocessing.active_children():
        child.kill()


def _in_the_way() -> list[str]:
    """Names what Python may wait for. It joins a `ThreadPoolExecutor`'s threads even if they are daemons."""
    threads = (each for each in threading.enumerate() if each is not threading.main_thread())
    names = [each.name for each in threads if not each.daemon or worker_threads.was_started_by_a_step(each)]
    return names + [child.name for child in multiprocessing.active_children()]


@contextmanager
def stopping_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """SIGTERM calls `stop`. So does Ctrl-C, which is raised afterwards, or at once if it comes again.

    Only the main thread can have signals; in any other this does nothing.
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
        own = previous.get(number)
        if number == signal.SIGTERM and callable(own):
            own(number, frame)

    # An ignored signal stays ignored, as for a job that a shell has put in the background.
    previous = {int(number): signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    previous = {number: own for number, own in previous.items() if own not in (signal.SIG_IGN, None)}
    for number in previous:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, own in previous.items():
            signal.signal(number, own)
    if interrupted:
        raise KeyboardInterrupt


# The thread of each worker in this process.
_workers: list[int] = []
# By thread: its signal mask from before the fork that it is making.
_masks: dict[int, set[int | signal.Signals]] = {}


@contextmanager
def resetting_signals() -> Iterator[None]:
    """Entered by a worker's own thread, for as long as it works."""
    _workers.append(thread := threading.get_ident())
    try:
        yield
    finally:
        if thread in _workers:
            _workers.remove(thread)


def _before_fork() -> None:
    """Holds the signals back, since Python drops one that reaches the child before its handlers are reset."""
    thread = threading.get_ident()
    # A program that has a worker in the background may fork for reasons of its own.
    is_programs = thread == threading.main_thread().ident and thread not in _workers
    if _workers and not (is_programs and current_attempt.current.get() is None):
        _masks[thread] = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGHUP))


def _in_parent() -> None:
    if (mask := _masks.pop(threading.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    mask = _masks.get(threading.get_ident())
    _masks.clear()
    _workers.clear()
    if mask is not None:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        # Or the parent would hear of the child's signals as its own.
        signal.set_wakeup_fd(-1)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
