"""Takes the worker's signal handlers away from the processes that its user code forks.

`multiprocessing.Pool` ends its processes with SIGTERM. One that inherited a handler would stay, and the
step would wait for it for ever.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator import running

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
    if _workers and not (is_programs and running.current.get() is None):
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
