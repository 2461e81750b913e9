"""This module opens connections to PostgreSQL, from a URL or with the settings of a user's SQLAlchemy engine.

`Dialer` opens a connection, `BackgroundConnector` bounds the wait for that, and `ConnectionFactory` checks
the new connection and makes sure that the tables exist.
"""

import contextvars
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, NamedTuple

import psycopg
import sqlalchemy
from sqlalchemy import URL, Dialect, Engine, NullPool
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.util import await_

from orchestrator import read_timeouts
from orchestrator.clock import steady
from orchestrator.errors import InvalidInput, NotFound, StoreError
from orchestrator.store import schema as migrations
from orchestrator.store.connection_pool import PrivatePool
from orchestrator.store.database import LOCK_WAIT_S, OpenMode
from orchestrator.store.postgres import driver_options, transaction_sql
from orchestrator.store.postgres.connection import PipelinedConnection, SqlAlchemyConnection
from orchestrator.store.postgres.errors import NoAnswer
from orchestrator.store.postgres.pipeline import Pipeline
from orchestrator.store.postgres.server_clock import ServerClock
from orchestrator.store.postgres.url import DEFAULT_PORT, hosts_of
from orchestrator.store.postgres.watchdog import LibpqControl, Watchdog, WatchedTransaction
from orchestrator.store.tables import VERSION_TABLE

# The time for trying all of a URL's hosts. Each host also has its own `connect_timeout`.
_CONNECT_S = 30.0

_READ_INFO = (
    b"SELECT pg_backend_pid(), current_setting('server_encoding'), pg_is_in_recovery(), "
    b"current_setting('synchronous_commit')"
)
_SCHEMA_WITH_TABLES = (
    f"SELECT schemaname::text FROM pg_tables WHERE tablename = '{VERSION_TABLE}' LIMIT 1".encode()
)
# "orchestr" as a number: the advisory lock that migrations take.
_MIGRATION_LOCK = int.from_bytes(b"orchestr")
# A migration that waited long for a table's lock would block everyone behind it, so it fails and is retried.
_TABLE_LOCK_TIMEOUT = "500ms"
_MIGRATION_LOCK_TIMEOUT = "60s"

# While a user's engine connects for us, this says whether we want the connection or only its arguments.
_wanted: ContextVar[Literal["connection", "arguments"] | None] = ContextVar("wanted", default=None)


class PostgresInfo(NamedTuple):
    """This tuple holds what a new connection has learned about the PostgreSQL database."""

    # The schema that has our tables.
    schema: str
    # Whether the connection goes through a pooler such as PgBouncer.
    is_behind_pooler: bool
    # The value for our transactions: PostgreSQL's own setting, but never less than `on`.
    synchronous_commit: str


class ConnectionFactory:
    """This class prepares each new PostgreSQL connection: it checks the database, and migrates the tables."""

    def __init__(
        self, source: URL | Engine, name: str, schema: str | None, access: Callable[[], OpenMode]
    ) -> None:
        # This is None until a connection has succeeded.
        self.info: PostgresInfo | None = None
        self.clock = ServerClock()
        self.dialer = Dialer(source, name)
        self.watchdog = Watchdog(self.open_pipeline, name)
        self._name = name
        self.schema = schema
        self._access = access

    def open_pipeline(self) -> Pipeline:
        """Opens a connection for statements that need none of our tables."""
        with closing(BackgroundConnector(self.dialer.dial)) as connector:
            return Pipeline(connector.connect())

    def prepare(self, raw: psycopg.Connection[Any], deadline: float | None) -> PipelinedConnection:
        """Checks a new connection, brings the tables up to date, and returns the connection ready for use."""
        pipeline = Pipeline(raw)
        pipeline.deadline = deadline
        try:
            info = self._read_info(pipeline)
            pipeline.prepares = not info.is_behind_pooler
            connection = PipelinedConnection(pipeline, info.schema, self.clock)
            if self._needs_upgrade(connection):
                self.alter_schema(info.schema, partial(self._upgrade, info.schema))
        except BaseException:
            pipeline.close()
            raise
        self.info, self.schema = info, info.schema
        return connection

    def _read_info(self, pipeline: Pipeline) -> PostgresInfo:
        [(pid, encoding, is_standby, synchronous)] = pipeline.execute(_READ_INFO)
        schema = PipelinedConnection(pipeline, "", self.clock).resolve_schema(self.schema)
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise StoreError(
                f"The database {self._name} is in {encoding}, which cannot hold all text. Use one in UTF8."
            )
        if is_standby:
            raise psycopg.errors.ReadOnlySqlTransaction("it is a standby, and only the primary will do")
        # A pooler gives its client a made-up process id when the client connects.
        is_behind_pooler = pid != pipeline.raw.pgconn.backend_pid
        return PostgresInfo(
            schema, is_behind_pooler, "remote_apply" if synchronous == "remote_apply" else "on"
        )

    def _needs_upgrade(self, connection: PipelinedConnection) -> bool:
        try:
            return migrations.is_behind(connection, self._name, self._access())
        except NotFound as error:
            for (other,) in connection.pipeline.execute(_SCHEMA_WITH_TABLES):
                raise NotFound(
                    f"{error} Schema {other!r} has them: add ?schema={other} to the URL."
                ) from None
            raise

    def _upgrade(self, schema: str, connection: sqlalchemy.Connection) -> None:
        if migrations.is_behind(SqlAlchemyConnection(connection, schema), self._name, self._access()):
            migrations.upgrade(connection)

    def alter_schema(self, schema: str, change: Callable[[sqlalchemy.Connection], None]) -> None:
        """Calls `change` in one transaction that holds the migration lock, so that processes take turns."""
        engine = self.dialer.engine(poolclass=NullPool, isolation_level="READ COMMITTED")
        watched = WatchedTransaction()
        try:
            with self.watchdog.watching(watched), closing(engine.connect()) as wrapped, wrapped.begin():
                raw: Any = wrapped.connection.driver_connection
                watched.set_control(LibpqControl(raw))
                wrapped.execute(transaction_sql.set_up_user_transaction(watched.key, [], "on", LOCK_WAIT_S))
                raw.execute(f"SET LOCAL lock_timeout = '{_MIGRATION_LOCK_TIMEOUT}'")
                raw.execute(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
                raw.execute(f"SET LOCAL lock_timeout = '{_TABLE_LOCK_TIMEOUT}'")
                # IF NOT EXISTS would need the right to create, even where there is nothing to do.
                if not raw.execute("SELECT 1 FROM pg_namespace WHERE nspname = %s", [schema]).fetchall():
                    raw.execute(f"CREATE SCHEMA {transaction_sql.quote(schema)}")
                raw.execute(f"SET LOCAL search_path = {transaction_sql.quote(schema)}")
                change(wrapped)
        except DBAPIError as error:
            raise error.orig or error from None


class BackgroundConnector:
    """This class connects in a thread, so that a caller can time out even if DNS or a SQLAlchemy hook hangs.

    One caller uses it at a time. If a caller runs out of time, the thread goes on, and the next caller gets
    the connection that the thread makes.
    """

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
                target=run, args=(self._connect_into, pending), name="orchestrator-connect", daemon=True
            ).start()
        if not wait([pending], read_timeouts.limit_wait(self._ends_at - began, deadline)).done:
            raise NoAnswer(steady() - began)
        self._pending = None
        return pending.result()

    def close(self) -> None:
        if self._pending is not None:
            self._pending.add_done_callback(_close_unused)
        self._pending = None

    def _connect_into(self, pending: Future[psycopg.Connection[Any]]) -> None:
        try:
            pending.set_result(self._dial())
        except BaseException as error:
            pending.set_exception(error)


def _close_unused(done: Future[psycopg.Connection[Any]]) -> None:
    if done.exception() is None:
        done.result().close()


class _ConnectArguments(Exception):
    """This exception captures the arguments with which a user's SQLAlchemy engine is about to connect.

    Raising it from a hook also keeps the engine from connecting.
    """

    def __init__(self, given: dict[str, Any]) -> None:
        # They are kept out of `args`, which a traceback would show with the password.
        super().__init__()
        self.given = given


class Dialer:
    """A dialer opens raw connections, from a URL or with the settings of a user's SQLAlchemy engine.

    The orchestrator's own connections use psycopg, whatever driver the user's engine has. The connections for
    user transactions come from the user's engine, if there is one.
    """

    def __init__(self, source: URL | Engine, name: str) -> None:
        self._source = source
        self._name = name
        self._pool: sqlalchemy.Pool | None = None
        self._lock = threading.Lock()
        self._has_connected = False
        _cooperate_with_gevent()
        if isinstance(source, Engine):
            self._user_engine = source
            if _intercept not in source.dialect.dispatch.do_connect:
                sqlalchemy.event.listen(source.dialect, "do_connect", _intercept)
        else:
            self._user_engine = self.engine()

    def has_same_address(self, caller: sqlalchemy.Connection) -> bool:
        """Returns whether a caller's connection has this database's host, port and name.

        False does not prove that the databases differ, since a SQLAlchemy engine may get its address from a
        hook instead of its URL.
        """
        own = self._source.url if isinstance(self._source, Engine) else self._source
        if not own.database:
            return False
        if caller.engine.url.database or not caller.dialect.driver.startswith("psycopg"):
            return _address(caller.engine.url) == _address(own)
        # A connection that was borrowed from Django or from a driver has no URL.
        raw: Any = caller.connection.dbapi_connection
        theirs = raw.info
        hosts = {(host, port or DEFAULT_PORT) for host, port in hosts_of(own)}
        return (theirs.host, str(theirs.port)) in hosts and theirs.dbname == _database_name(own)

    def dial(self) -> psycopg.Connection[Any]:
        """Opens a psycopg connection in autocommit mode, with UTF-8 as its encoding."""
        try:
            raw = self._connect()
        except UnicodeError as error:
            raise psycopg.OperationalError("its host's name is not one that could be resolved") from error
        except DBAPIError as error:
            # SQLAlchemy runs some queries on a pool's first connection, and wraps their errors.
            raise error.orig or error from None
        driver_options.record_answer(raw.info.host, raw.info.port)
        raw.rollback()
        raw.autocommit, raw.prepare_threshold = True, None
        if raw.info.encoding != "utf-8":
            raw.execute("SET client_encoding = 'UTF8'")
        return raw

    def engine(self, **settings: Any) -> Engine:
        """Creates a SQLAlchemy engine that opens its connections with `dial`, with autocommit off."""

        def connect() -> psycopg.Connection[Any]:
            raw = self.dial()
            raw.autocommit = False
            return raw

        return sqlalchemy.create_engine("postgresql+psycopg://", creator=connect, **settings)

    def new_pool(self) -> PrivatePool:
        """Creates a connection pool for the transactions that hold a user's own writes."""
        return PrivatePool(self._user_engine)

    def connect_in(self, pool: PrivatePool) -> sqlalchemy.Connection:
        """Takes a connection from a pool made by `new_pool`. New connections get our default timeouts."""
        with _wanting("connection"):
            if not self._has_connected:
                # An engine initialises its dialect on its first connection, so the others must wait.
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
        with driver_options.with_certificate_file(
            driver_options.best_host_first(given) | driver_options.missing_defaults(given)
        ) as options:
            return psycopg.connect(**options, client_encoding="utf8", prepare_threshold=None)

    def _options_of(self, engine: Engine) -> dict[str, Any]:
        """Returns the options with which a user's SQLAlchemy engine would connect now, translated for libpq.

        The options are not cached, since a hook may supply a password that expires.
        """
        try:
            with _wanting("arguments"), closing(PrivatePool(engine)) as pool:
                pool.connect().close()
        except _ConnectArguments as stopped:
            given = driver_options.for_libpq(stopped.given)
        except Exception as error:
            raise psycopg.OperationalError(f"its engine could not connect: {error}") from error
        else:
            raise driver_options.Untranslatable("the function that makes your engine's connections")
        # Only a search path in the URL may say where our tables are, since the command line sees no other.
        if given.get("options") not in (None, engine.url.query.get("options")):
            given["options"] = driver_options.without_search_path(given["options"])
        return given


def _cooperate_with_gevent() -> None:
    """Makes psycopg yield to other greenlets while it waits, if gevent is in use.

    psycopg chooses how to wait when it is imported, and under `gunicorn --preload` gevent patches Python only
    later. A greenlet that waited for a row lock would then block the greenlet that holds the lock, for ever.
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
    """Handles SQLAlchemy's `do_connect` event when the orchestrator connects through a user's engine.

    It either adds our default options, or captures the connection's arguments and stops the connect. It
    leaves the user's own connections alone.
    """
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
    raise _ConnectArguments(given)


def _options_in(url: URL) -> dict[str, Any]:
    _, given = PGDialect_psycopg().create_connect_args(url)  # type: ignore[no-untyped-call]
    return driver_options.for_libpq(given)


def _address(url: URL) -> tuple[object, ...]:
    return frozenset(hosts_of(url)), _database_name(url)


def _database_name(url: URL) -> object:
    return url.query.get("dbname", url.database)
