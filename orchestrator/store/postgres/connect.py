"""Makes connections from a URL, or with the settings of a user's engine.

MERGED: Connects in a thread, so that the wait can end whatever a name server or an engine's hooks do.
"""

import contextvars
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import psycopg
import sqlalchemy
from sqlalchemy import URL, Dialect, Engine
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.util import await_

from orchestrator import deadlines
from orchestrator.clock import steady
from orchestrator.errors import InvalidInput
from orchestrator.store.postgres import driver_options
from orchestrator.store.postgres.pipeline import Silent
from orchestrator.store.postgres_url import hosts_of
from orchestrator.store.private_pool import PrivatePool

# For all of a URL's hosts together. Each has its own `connect_timeout`.
_CONNECT_S = 30.0


class Connector:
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


# What we want of a user's engine while it connects: the connection, or only the arguments for it.
_wanted: ContextVar[Literal["connection", "arguments"] | None] = ContextVar("wanted", default=None)


class _Arguments(Exception):
    """Stops an engine just before it connects. Holds what it would have given its driver."""

    def __init__(self, given: dict[str, Any]) -> None:
        # Not in `args`, which a traceback would show with the password.
        super().__init__()
        self.given = given


class Dialer:
    """Our own connections are psycopg's, whatever the driver of the user's engine is."""

    def __init__(self, source: URL | Engine, name: str) -> None:
        self._source = source
        self._name = name
        self._pool: sqlalchemy.Pool | None = None
        self._lock = threading.Lock()
        self._has_connected = False
        _cooperate_with_gevent()
        if isinstance(source, Engine):
            self._lending = source
            if _intercept not in source.dialect.dispatch.do_connect:
                sqlalchemy.event.listen(source.dialect, "do_connect", _intercept)
        else:
            self._lending = self.engine()

    def is_at(self, caller: sqlalchemy.Connection) -> bool:
        """Whether its address plainly names this database too. An engine may leave all that to a hook."""
        own = self._source.url if isinstance(self._source, Engine) else self._source
        if not own.database:
            return False
        if caller.engine.url.database or not caller.dialect.driver.startswith("psycopg"):
            return _address(caller.engine.url) == _address(own)
        # A connection of Django's, or a driver's own, has no URL.
        raw: Any = caller.connection.dbapi_connection
        theirs = raw.info
        hosts = {(host, port or "5432") for host, port in hosts_of(own)}
        return (theirs.host, str(theirs.port)) in hosts and theirs.dbname == _address(own)[1]

    def dial(self) -> psycopg.Connection[Any]:
        try:
            raw = self._connect()
        except UnicodeError as error:
            raise psycopg.OperationalError("its host's name is not one that could be resolved") from error
        except DBAPIError as error:
            # SQLAlchemy asks a pool's first connection some questions, and wraps what those raise.
            raise error.orig or error from None
        driver_options.note_answer(raw.info.host, raw.info.port)
        raw.rollback()
        raw.autocommit, raw.prepare_threshold = True, None
        if raw.info.encoding != "utf-8":
            raw.execute("SET client_encoding = 'UTF8'")
        return raw

    def engine(self, **settings: Any) -> Engine:
        """Makes an engine on connections of our own, which have no `autocommit` there."""

        def connect() -> psycopg.Connection[Any]:
            raw = self.dial()
            raw.autocommit = False
            return raw

        return sqlalchemy.create_engine("postgresql+psycopg://", creator=connect, **settings)

    def new_pool(self) -> PrivatePool:
        """Makes a pool for the user's own queries, which `connect_in` takes."""
        return PrivatePool(self._lending)

    def connect_in(self, pool: PrivatePool) -> sqlalchemy.Connection:
        with _wanting("connection"):
            if not self._has_connected:
                # An engine learns about its server on its first connection, and no other may overtake that.
                with self._lock:
                    if not self._has_connected:
                        connection, self._has_connected = pool.connect(), True
                        return connection
            return pool.connect()

    def _connect(self) -> psycopg.Connection[Any]:
        source = self._source
        if isinstance(source, Engine) and source.dialect.driver == "psycopg" and not source.dialect.is_async:
            self._pool = self._pool or source.pool.recreate()
            with _wanting("connection"):
                pooled = self._pool.connect()
            raw: psycopg.Connection[Any] = pooled.driver_connection  # type: ignore[assignment]
            pooled.detach()
            return raw
        try:
            given = self._options_of(source) if isinstance(source, Engine) else _options_in(source)
        except (ArgumentError, ValueError) as error:
            raise InvalidInput(f"The options in the URL of {self._name} are wrong: {error}") from None
        except driver_options.Untranslatable as what:
            raise InvalidInput(
                f"The log's own connections to {self._name} are made with psycopg, which cannot be given "
                f"{what}, and so might be less safe than yours. Give Orchestrator a URL with libpq's "
                "options, such as ?sslmode=verify-full&sslrootcert=ca.pem, or a sync engine on psycopg."
            ) from None
        with driver_options.with_files(
            driver_options.best_host_first(given) | driver_options.missing_defaults(given)
        ) as settled:
            return psycopg.connect(**settled, client_encoding="utf8", prepare_threshold=None)

    def _options_of(self, engine: Engine) -> dict[str, Any]:
        """Asks anew for each connection, since a hook may supply a password that expires."""
        try:
            with _wanting("arguments"), closing(PrivatePool(engine)) as pool:
                pool.connect().close()
        except _Arguments as stopped:
            given = driver_options.for_libpq(stopped.given)
        except Exception as error:
            raise psycopg.OperationalError(f"its engine could not connect: {error}") from error
        else:
            raise driver_options.Untranslatable("the function that makes your engine's connections")
        # Of the search paths, only that in the URL says where our tables are, as it does for a command.
        if given.get("options") not in (None, engine.url.query.get("options")):
            given["options"] = driver_options.without_search_path(given["options"])
        return given


def _cooperate_with_gevent() -> None:
    """psycopg chooses how to wait as it is imported, and under `gunicorn --preload` gevent comes later.

    A greenlet that waited for a row would then block the one that holds it, for ever.
    """
    if (monkey := sys.modules.get("gevent.monkey")) and monkey.is_module_patched("select"):
        psycopg.waiting.wait = psycopg.waiting.wait_poll


@contextmanager
def _wanting(what: Literal["connection", "arguments"]) -> Iterator[None]:
    token = _wanted.set(what)
    try:
        yield
    finally:
        _wanted.reset(token)


def _intercept(dialect: Dialect, record: Any, positional: list[Any], named: dict[str, Any]) -> Any:
    """Listens for `do_connect` on a user's engine, and does nothing unless the connection is for us."""
    if (wanted := _wanted.get()) is None:
        return None
    # Listeners that were added after this one have their turn first. One may use the engine itself.
    _wanted.set(None)
    listeners = list(dialect.dispatch.do_connect)
    for later in listeners[listeners.index(_intercept) + 1 :]:
        if (made := later(dialect, record, positional, named)) is not None:
            return made
    given = named | ({"dsn": positional[0]} if any(positional) else {})
    if wanted == "connection":
        defaults = driver_options.missing_defaults(given, is_libpq=dialect.driver.startswith("psycopg"))
        return dialect.connect(*positional, **driver_options.best_host_first(named), **defaults)
    if callable(given.get("password")):
        password = given["password"]()
        given["password"] = await_(password) if inspect.isawaitable(password) else password
    raise _Arguments(given)


def _options_in(url: URL) -> dict[str, Any]:
    _, given = PGDialect_psycopg().create_connect_args(url)  # type: ignore[no-untyped-call]
    return driver_options.for_libpq(given)


def _address(url: URL) -> tuple[object, ...]:
    return frozenset(hosts_of(url)), url.query.get("dbname", url.database)
