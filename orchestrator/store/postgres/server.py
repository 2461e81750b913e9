"""Opens connections, learns what is at the other end, and sees that our tables are there."""

import threading
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import psycopg
import sqlalchemy
from sqlalchemy import URL, Engine, NullPool
from sqlalchemy.exc import ArgumentError, DBAPIError

from orchestrator.errors import InvalidInput, NotFound, StoreError
from orchestrator.store import schema as migrations
from orchestrator.store.database import LOCK_WAIT_S, Access
from orchestrator.store.postgres import sql
from orchestrator.store.postgres.connection import CallersConnection, OwnConnection
from orchestrator.store.postgres.wire import Wire
from orchestrator.store.tables import VERSION_TABLE

# Without these, a server that vanishes is waited for for hours. The URL's own options win.
_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
    "fallback_application_name": "orchestrator",
}
_FACTS = (
    b"SELECT pg_backend_pid(), current_setting('server_encoding'), pg_is_in_recovery(), "
    b"current_setting('synchronous_commit')"
)
_ELSEWHERE = f"SELECT schemaname::text FROM pg_tables WHERE tablename = '{VERSION_TABLE}' LIMIT 1".encode()
# "orchestr" as a number: the advisory lock that migrations take.
_MIGRATION_LOCK = int.from_bytes(b"orchestr")
# A migration that waited for a table would hold up everyone behind it, so it gives way and is tried again.
_MIGRATION_WAIT = "500ms"
_MAX_LENT = 8


class Facts(NamedTuple):
    """`pooled`: a pooler is between us. `synchronous_commit` is the server's, but never less than `on`."""

    schema: str
    pooled: bool
    synchronous_commit: str


class Server:
    def __init__(
        self, source: URL | Engine, name: str, schema: str | None, access: Callable[[], Access]
    ) -> None:
        self.facts: Facts | None = None
        self._source = source
        self._name = name
        self.schema = schema
        self._access = access
        self._pool: sqlalchemy.Pool | None = None
        self._lender: Engine | None = None
        self._lock = threading.Lock()

    def connect(self) -> OwnConnection:
        wire = Wire(self.dial())
        try:
            facts = self._meet(wire)
            wire.prepares = not facts.pooled
            connection = OwnConnection(wire, facts.schema)
            if self._is_behind(connection):
                self.alter(facts.schema, partial(self._upgrade, facts.schema))
        except BaseException:
            wire.close()
            raise
        self.facts, self.schema = facts, facts.schema
        return connection

    def is_at(self, url: URL) -> bool:
        """Whether that URL plainly names this database too. An engine's may leave all that to a hook."""
        own = self._source.url if isinstance(self._source, Engine) else self._source
        return bool(own.database) and _address(url) == _address(own)

    def dial(self) -> psycopg.Connection[Any]:
        if self._pool is None:
            try:
                self._pool = _pool_for(self._source)
            except ArgumentError as error:
                raise InvalidInput(f"The options in the URL of {self._name} are wrong: {error}") from None
        try:
            pooled = self._pool.connect()
        except UnicodeError as error:
            raise psycopg.OperationalError("its host's name is not one that could be resolved") from error
        except DBAPIError as error:
            # SQLAlchemy asks a pool's first connection some questions, and wraps what those raise.
            raise error.orig or error from None
        raw: psycopg.Connection[Any] = pooled.driver_connection  # type: ignore[assignment]
        pooled.detach()
        raw.rollback()
        raw.autocommit, raw.prepare_threshold = True, None
        if raw.info.encoding != "utf-8":
            raw.execute("SET client_encoding = 'UTF8'")
        return raw

    def lender(self) -> Engine:
        with self._lock:
            self._lender = self._lender or self._engine(
                pool_size=_MAX_LENT, max_overflow=0, pool_timeout=None, pool_pre_ping=True
            )
            return self._lender

    def close(self) -> None:
        if self._lender is not None:
            self._lender.dispose()

    def _engine(self, **pooling: Any) -> Engine:
        return sqlalchemy.create_engine(
            "postgresql+psycopg://", creator=self.dial, isolation_level="READ COMMITTED", **pooling
        )

    def _meet(self, wire: Wire) -> Facts:
        [(pid, encoding, standby, synchronous)] = wire.ask(_FACTS)
        [(schema,)] = OwnConnection(wire, "").rows(sql.HOME, schema=self.schema)
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise StoreError(
                f"The database {self._name} is in {encoding}, which cannot hold all text. Use one in UTF8."
            )
        if standby:
            raise psycopg.errors.ReadOnlySqlTransaction("it is a standby, and only the primary will do")
        # A pooler makes up the process id that it greets a client with.
        pooled = pid != wire.raw.pgconn.backend_pid
        return Facts(schema, pooled, "remote_apply" if synchronous == "remote_apply" else "on")

    def _is_behind(self, connection: OwnConnection) -> bool:
        try:
            return migrations.is_behind(connection, self._name, self._access())
        except NotFound as error:
            for (other,) in connection.wire.ask(_ELSEWHERE):
                raise NotFound(
                    f"{error} Schema {other!r} has them: add ?schema={other} to the URL."
                ) from None
            raise

    def _upgrade(self, schema: str, connection: sqlalchemy.Connection) -> None:
        if migrations.is_behind(CallersConnection(connection, schema), self._name, self._access()):
            migrations.upgrade(connection)

    def alter(self, schema: str, change: Callable[[sqlalchemy.Connection], None]) -> None:
        """All or nothing, and safe beside other processes that do the same."""
        engine = self._engine(poolclass=NullPool)
        try:
            with closing(engine.connect()) as wrapped, wrapped.begin():
                raw: Any = wrapped.connection.driver_connection
                raw.execute(f"SET LOCAL idle_in_transaction_session_timeout = '{LOCK_WAIT_S}s'")
                raw.execute(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
                raw.execute(f"SET LOCAL lock_timeout = '{_MIGRATION_WAIT}'")
                # IF NOT EXISTS would need the right to create, even where there is nothing to do.
                if not raw.execute("SELECT 1 FROM pg_namespace WHERE nspname = %s", [schema]).fetchall():
                    raw.execute(f"CREATE SCHEMA {sql.quote(schema)}")
                raw.execute(f"SET LOCAL search_path = {sql.quote(schema)}")
                change(wrapped)
        except DBAPIError as error:
            raise error.orig or error from None


def _address(url: URL) -> tuple[object, ...]:
    return url.host, url.port, url.database, *(url.query.get(name) for name in ("host", "port", "dbname"))


def _pool_for(source: URL | Engine) -> sqlalchemy.Pool:
    """We keep the connections that it makes, so a user's engine lends us its settings and not its pool."""
    if isinstance(source, Engine):
        if source.dialect.driver == "psycopg" and not source.dialect.is_async:
            return source.pool.recreate()
        source = source.url
    # asyncpg's name for it.
    options = {"sslmode" if name == "ssl" else name: value for name, value in source.query.items()}
    url = source.set(drivername="postgresql+psycopg", query=_DEFAULTS | options)
    connect_args = {"prepare_threshold": None, "client_encoding": "utf8"}
    return sqlalchemy.create_engine(
        url, poolclass=NullPool, connect_args=connect_args, use_native_hstore=False
    ).pool
