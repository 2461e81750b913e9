"""Works inside a caller's PostgreSQL transaction, and changes none of its settings."""

from collections.abc import Callable
from typing import Any, TypeVar

import sqlalchemy
from sqlalchemy.exc import DBAPIError

from orchestrator.store import sessions
from orchestrator.store.connection import Connection
from orchestrator.store.postgres import failures, sql
from orchestrator.store.postgres.connection import CallersConnection

T = TypeVar("T")

_NO_TRANSACTION = "25P01"
_EXISTS = "23505"
_TRIES = 3

# The schema of our tables, and the row of `sql.IDENTITY`.
Identify = Callable[[], tuple[str, tuple[Any, ...]]]


def join(caller: sqlalchemy.Connection, name: str, identify: Identify, work: Callable[[Connection], T]) -> T:
    if caller.dialect.name != "postgresql":
        raise sessions.elsewhere(name)
    tries = 0
    while True:
        try:
            with sessions.savepoint(caller):
                return work(CallersConnection(caller, _schema_for(caller, name, identify)))
        except DBAPIError as error:
            cause, tries = error.orig or error, tries + 1
            if failures.code_of(cause) == _NO_TRANSACTION:
                raise sessions.in_autocommit() from None
            # Another transaction has just started the same run. The next try sees it, unless the caller's
            # isolation level hides it.
            if failures.code_of(cause) != _EXISTS or tries == _TRIES:
                raise failures.explain(cause, name) from error


def _schema_for(caller: sqlalchemy.Connection, name: str, identify: Identify) -> str:
    """Each of the caller's pooled connections is checked once to be on our database."""
    key = "orchestrator.schema", name
    if key not in caller.info:
        schema, identity = sessions.aside(caller, identify)
        if CallersConnection(caller, schema).rows(sql.IDENTITY) != [identity]:
            raise sessions.elsewhere(name)
        caller.info[key] = schema
    return str(caller.info[key])
