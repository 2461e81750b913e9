"""Works inside a caller's PostgreSQL transaction, and changes none of its settings.

It asks as little as it can of our own connections. Behind a pooler, callers may hold all that there are.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import sqlalchemy
from sqlalchemy.exc import DBAPIError

from orchestrator.store import caller_session
from orchestrator.store import schema as migrations
from orchestrator.store.connection import Connection, Row
from orchestrator.store.database import Busy, Outdated
from orchestrator.store.postgres import errors, sql
from orchestrator.store.postgres.connection import CallersConnection
from orchestrator.store.postgres.server_check import ServerCheck

T = TypeVar("T")

_NO_TRANSACTION = "25P01"
_UNSERIALIZABLE = "40001"
_TRIES = 3
_LENT = "orchestrator.lent"
_SCHEMA = "orchestrator.schema"


class CallerSessions:
    """`read` runs a query on a connection of our own, and so sees that the tables exist."""

    def __init__(
        self, server: ServerCheck, name: str, read: Callable[[Callable[[Connection], list[Row]]], list[Row]]
    ) -> None:
        self._server = server
        self._name = name
        self._read = read
        self._identity: list[Row] | None = None

    def join(self, caller: sqlalchemy.Connection, work: Callable[[Connection], T]) -> T:
        if caller.dialect.name != "postgresql":
            raise caller_session.elsewhere(self._name)
        tries = 0
        while True:
            try:
                with caller_session.savepoint(caller):
                    return work(CallersConnection(caller, self._schema_for(caller)))
            except DBAPIError as error:
                cause, tries = error.orig or error, tries + 1
                if errors.code_of(cause) == _NO_TRANSACTION:
                    raise caller_session.in_autocommit() from None
                if errors.code_of(cause) in (errors.EXISTS, _UNSERIALIZABLE) and _has_snapshot(caller):
                    raise self._outdated(errors.cause(cause)) from error
                # Another transaction has just started the same run, and the next try sees it.
                if errors.code_of(cause) != errors.EXISTS or tries == _TRIES:
                    raise errors.explain(cause, self._name) from error
            except Busy as error:
                # What the run's holder commits, this transaction would never see. Nor may it keep the
                # rows that it has locked from a holder that waits for them.
                if (_LENT, self._name) in caller.info and _has_snapshot(caller):
                    raise self._outdated("another transaction holds the run") from error
                raise

    def vouch_for(self, caller: sqlalchemy.Connection, schema: str) -> None:
        """It is a connection of our own making, and needs no check."""
        caller.info[_SCHEMA, self._name] = schema
        caller.info[_LENT, self._name] = True

    def _outdated(self, cause: str) -> Outdated:
        return Outdated(
            f"Your transaction's isolation level hides what another has done in the database {self._name}: "
            f"{cause}. Roll it back, and run it again."
        )

    def _schema_for(self, caller: sqlalchemy.Connection) -> str:
        """Each of the caller's pooled connections is checked once."""
        key = _SCHEMA, self._name
        if key not in caller.info:
            caller.info[key] = self._find_by_address(caller) or self._find_by_identity(caller)
        return str(caller.info[key])

    def _find_by_address(self, caller: sqlalchemy.Connection) -> str | None:
        if not self._server.dialer.is_at(caller):
            return None
        if self._server.facts is not None:
            return self._server.facts.schema
        [(schema,)] = CallersConnection(caller, "").rows(sql.HOME, schema=self._server.schema)
        return (
            None if migrations.is_behind(CallersConnection(caller, schema), self._name, "create") else schema
        )

    def _find_by_identity(self, caller: sqlalchemy.Connection) -> str:
        theirs = CallersConnection(caller, "").rows(sql.IDENTITY)
        # Ours changes when the server restarts.
        if theirs != self._identity:
            self._identity = caller_session.aside(
                caller, partial(self._read, lambda own: own.rows(sql.IDENTITY))
            )
        if theirs != self._identity:
            raise caller_session.elsewhere(self._name)
        assert self._server.facts is not None
        return self._server.facts.schema


def _has_snapshot(caller: sqlalchemy.Connection) -> bool:
    """Whether all of the transaction's statements see the database as its first did."""
    return caller.exec_driver_sql("SHOW transaction_isolation").scalar() in (
        "repeatable read",
        "serializable",
    )
