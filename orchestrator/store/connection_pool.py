"""This module opens database connections as a user's SQLAlchemy engine would, but outside its pool."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial
from typing import Any, TypeVar

import sqlalchemy
from sqlalchemy import Engine
from sqlalchemy.util import greenlet_spawn

T = TypeVar("T")

_CLOSE_S = 2.0


class PrivatePool:
    """This class is our own copy of the pool of a user's SQLAlchemy engine, for one thread at a time.

    The copy has the same settings and shares no connections, so the kind and the size of the user's pool do
    not matter. An async driver's connections belong to one event loop. For such a driver this class runs a
    loop in a thread, and offers blocking connections.
    """

    def __init__(self, engine: Engine) -> None:
        # Whether a call to an async driver is under way.
        self.is_waiting = False
        self._engine = engine
        self._pool = engine.pool.recreate()
        self._loop: asyncio.AbstractEventLoop | None = None
        if engine.dialect.is_async:
            # psycopg cannot use the kind of loop that is the default on Windows.
            self._loop = asyncio.SelectorEventLoop()
            self._stop = weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)
            self._stop.atexit = False
            threading.Thread(
                target=_run_loop, args=(self._loop,), name="orchestrator-driver", daemon=True
            ).start()

    def connect(self) -> sqlalchemy.Connection:
        """Returns a connection, or raises the driver's own error."""
        pooled: Any = self._call(self._pool.connect)
        if self._loop is not None:
            pooled = _BlockingProxy(pooled, self._call)
        try:
            return sqlalchemy.Connection(self._engine, pooled)
        except BaseException:
            pooled.invalidate()
            raise

    def close(self) -> None:
        if self._loop is None:
            self._pool.dispose()
            return
        # asyncpg waits for PostgreSQL to close the socket, which never happens if it has stopped answering.
        disposal = asyncio.wait_for(greenlet_spawn(self._pool.dispose), _CLOSE_S)
        (closed := asyncio.run_coroutine_threadsafe(disposal, self._loop)).add_done_callback(
            lambda _: self._stop()
        )
        wait([closed], _CLOSE_S / 10)

    def call_soon(self, function: Callable[[], object]) -> None:
        """Schedules a function on the event loop of the async database driver. Any thread may call this."""
        assert self._loop is not None
        self._loop.call_soon_threadsafe(function)

    def _call(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> T:
        if self._loop is None:
            return function(*arguments, **options)
        call = greenlet_spawn(partial(function, *arguments, **options))
        self.is_waiting = True
        try:
            return asyncio.run_coroutine_threadsafe(call, self._loop).result()
        finally:
            self.is_waiting = False


class _BlockingProxy:
    """This proxy gives an async driver's DBAPI connection or cursor a blocking interface.

    `call` runs each method on the driver's event loop, and waits for the result.
    """

    def __init__(self, target: Any, call: Callable[..., Any]) -> None:
        vars(self).update(_target=target, _call=call)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        if name == "dbapi_connection":
            return value and _BlockingProxy(value, self._call)
        if name == "cursor":
            return lambda *given, **options: _BlockingProxy(self._call(value, *given, **options), self._call)
        return partial(self._call, value) if callable(value) else value

    def __setattr__(self, name: str, value: Any) -> None:
        self._call(setattr, self._target, name, value)


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
