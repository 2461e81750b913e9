"""Connects in a thread, so that the wait can end whatever a name server or an engine's hooks do."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import psycopg

from orchestrator import deadlines
from orchestrator.clock import steady
from orchestrator.store.postgres.wire import Silent

# For all of a URL's hosts together. Each has its own `connect_timeout`.
_CONNECT_S = 30.0


class Connecting:
    """Is for one thread at a time. A try that one caller could not wait for goes on for the next."""

    def __init__(self, dial: Callable[[], psycopg.Connection[Any]]) -> None:
        self._dial = dial
        self._pending: Future[psycopg.Connection[Any]] | None = None
        self._ends_at = 0.0

    def connect(self, deadline: float | None = None) -> psycopg.Connection[Any]:
        began, pending = steady(), self._pending
        if pending is None or began >= self._ends_at or (pending.done() and pending.exception()):
            self.close()
            self._pending = pending = Future()
            self._ends_at = began + _CONNECT_S
            run = contextvars.copy_context().run
            threading.Thread(
                target=run, args=(self._try, pending), name="orchestrator-connect", daemon=True
            ).start()
        if not wait([pending], deadlines.shortened(self._ends_at - began, deadline)).done:
            raise Silent(steady() - began)
        self._pending = None
        return pending.result()

    def close(self) -> None:
        if self._pending is not None:
            self._pending.add_done_callback(_discard)
        self._pending = None

    def _try(self, pending: Future[psycopg.Connection[Any]]) -> None:
        try:
            pending.set_result(self._dial())
        except BaseException as error:
            pending.set_exception(error)


def _discard(done: Future[psycopg.Connection[Any]]) -> None:
    if done.exception() is None:
        done.result().close()
