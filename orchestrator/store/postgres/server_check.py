"""Learns what is at the other end of a new connection, and sees that our tables are there."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import psycopg
import sqlalchemy
from sqlalchemy import URL, Engine, NullPool
from sqlalchemy.exc import DBAPIError

from orchestrator.errors import NotFound, StoreError
from orchestrator.store import schema as migrations
from orchestrator.store.database import LOCK_WAIT_S, Access
from orchestrator.store.postgres import begin, sql
from orchestrator.store.postgres.connect import Connector, Dialer
from orchestrator.store.postgres.connection import CallersConnection, PipelinedConnection
from orchestrator.store.postgres.pipeline import Pipeline
from orchestrator.store.postgres.watchdog import Libpq, Watchdog
from orchestrator.store.tables import VERSION_TABLE

_FACTS = (
    b"SELECT pg_backend_pid(), current_setting('server_encoding'), pg_is_in_recovery(), "
    b"current_setting('synchronous_commit')"
)
_ELSEWHERE = f"SELECT schemaname::text FROM pg_tables WHERE tablename = '{VERSION_TABLE}' LIMIT 1".encode()
# "orchestr" as a number: the advisory lock that migrations take.
_MIGRATION_LOCK = int.from_bytes(b"orchestr")
# A migration that waited for a table would hold up everyone behind it, so it gives way and is tried again.
_MIGRATION_WAIT = "500ms"
_OTHER_MIGRATION_WAIT = "60s"


class ServerInfo(NamedTuple):
    """`pooled`: a pooler is between us. `synchronous_commit` is the server's, but never less than `on`."""

    schema: str
    pooled: bool
    synchronous_commit: str


class ServerCheck:
    def __init__(
        self, source: URL | Engine, name: str, schema: str | None, access: Callable[[], Access]
    ) -> None:
        self.facts: ServerInfo | None = None
        self.dialer = Dialer(source, name)
        self.watchdog = Watchdog(self.plain_wire, name)
        self._name = name
        self.schema = schema
        self._access = access

    def plain_wire(self) -> Pipeline:
        """Makes a connection for statements that need none of our tables."""
        with closing(Connector(self.dialer.dial)) as connecting:
            return Pipeline(connecting.connect())

    def meet(self, raw: psycopg.Connection[Any], deadline: float | None) -> PipelinedConnection:
        """Makes a new connection ready for use."""
        wire = Pipeline(raw)
        wire.deadline = deadline
        try:
            facts = self._facts_from(wire)
            wire.prepares = not facts.pooled
            connection = PipelinedConnection(wire, facts.schema)
            if self._is_behind(connection):
                self.alter(facts.schema, partial(self._upgrade, facts.schema))
        except BaseException:
            wire.close()
            raise
        self.facts, self.schema = facts, facts.schema
        return connection

    def _facts_from(self, wire: Pipeline) -> ServerInfo:
        [(pid, encoding, standby, synchronous)] = wire.ask(_FACTS)
        [(schema,)] = PipelinedConnection(wire, "").rows(sql.HOME, schema=self.schema)
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise StoreError(
                f"The database {self._name} is in {encoding}, which cannot hold all text. Use one in UTF8."
            )
        if standby:
            raise psycopg.errors.ReadOnlySqlTransaction("it is a standby, and only the primary will do")
        # A pooler makes up the process id that it greets a client with.
        pooled = pid != wire.raw.pgconn.backend_pid
        return ServerInfo(schema, pooled, "remote_apply" if synchronous == "remote_apply" else "on")

    def _is_behind(self, connection: PipelinedConnection) -> bool:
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
        engine = self.dialer.engine(poolclass=NullPool, isolation_level="READ COMMITTED")
        try:
            with self.watchdog.watching() as watch, closing(engine.connect()) as wrapped, wrapped.begin():
                raw: Any = wrapped.connection.driver_connection
                watch.use(Libpq(raw))
                wrapped.execute(begin.to_lend(watch.key, [], "on", LOCK_WAIT_S))
                raw.execute(f"SET LOCAL lock_timeout = '{_OTHER_MIGRATION_WAIT}'")
                raw.execute(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
                raw.execute(f"SET LOCAL lock_timeout = '{_MIGRATION_WAIT}'")
                # IF NOT EXISTS would need the right to create, even where there is nothing to do.
                if not raw.execute("SELECT 1 FROM pg_namespace WHERE nspname = %s", [schema]).fetchall():
                    raw.execute(f"CREATE SCHEMA {sql.quote(schema)}")
                raw.execute(f"SET LOCAL search_path = {sql.quote(schema)}")
                change(wrapped)
        except DBAPIError as error:
            raise error.orig or error from None
