"""Makes connections from a URL, or with the settings of a user's engine."""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import psycopg
import sqlalchemy
from sqlalchemy import URL, Dialect, Engine
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.util import await_

from orchestrator.errors import InvalidInput
from orchestrator.store.hosts import hosts_of
from orchestrator.store.postgres import options
from orchestrator.store.private_pool import PrivatePool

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
        options.note_answer(raw.info.host, raw.info.port)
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
        except options.Untranslatable as what:
            raise InvalidInput(
                f"The log's own connections to {self._name} are made with psycopg, which cannot be given "
                f"{what}, and so might be less safe than yours. Give Orchestrator a URL with libpq's "
                "options, such as ?sslmode=verify-full&sslrootcert=ca.pem, or a sync engine on psycopg."
            ) from None
        with options.with_files(options.best_host_first(given) | options.missing_defaults(given)) as settled:
            return psycopg.connect(**settled, client_encoding="utf8", prepare_threshold=None)

    def _options_of(self, engine: Engine) -> dict[str, Any]:
        """Asks anew for each connection, since a hook may supply a password that expires."""
        try:
            with _wanting("arguments"), closing(PrivatePool(engine)) as pool:
                pool.connect().close()
        except _Arguments as stopped:
            given = options.for_libpq(stopped.given)
        except Exception as error:
            raise psycopg.OperationalError(f"its engine could not connect: {error}") from error
        else:
            raise options.Untranslatable("the function that makes your engine's connections")
        # Of the search paths, only that in the URL says where our tables are, as it does for a command.
        if given.get("options") not in (None, engine.url.query.get("options")):
            given["options"] = options.without_search_path(given["options"])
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
        defaults = options.missing_defaults(given, is_libpq=dialect.driver.startswith("psycopg"))
        return dialect.connect(*positional, **options.best_host_first(named), **defaults)
    if callable(given.get("password")):
        password = given["password"]()
        given["password"] = await_(password) if inspect.isawaitable(password) else password
    raise _Arguments(given)


def _options_in(url: URL) -> dict[str, Any]:
    _, given = PGDialect_psycopg().create_connect_args(url)  # type: ignore[no-untyped-call]
    return options.for_libpq(given)


def _address(url: URL) -> tuple[object, ...]:
    return frozenset(hosts_of(url)), url.query.get("dbname", url.database)
