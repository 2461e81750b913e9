"""This module finds the PostgreSQL backend process that runs one of our transactions, and can terminate it.

Each of our transactions holds a shared advisory lock on a random key, which another connection looks up in
`pg_locks`. A process id would not do, since a connection pooler hides it.
"""

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

import psycopg
from sqlalchemy import text

from orchestrator.store.connection import Connection
from orchestrator.store.postgres.pipeline import Pipeline
from orchestrator.store.statement_builders import Statement

# These are the classes of the advisory locks. Every transaction takes a lock of the first class.
TRANSACTION_LOCKS = int.from_bytes(b"orch")
# A write on the engine's own connections also takes one of these. Only such a write can claim a task.
WRITE_LOCKS = int.from_bytes(b"orcw")
# A step's `ctx.transaction` also takes one of these, whose key is a hash of the step's claim.
CLAIM_LOCKS = int.from_bytes(b"orcc")
_MAX_KEY = 2**31 - 1

BackendState = Literal[
    "ended",  # No backend has the transaction open.
    "idle",  # The backend waits for the next statement.
    "transferring",  # The backend waits for its client in the middle of a statement.
    "working",
    "committing",  # The backend waits for the disk, or for a synchronous standby.
]


class Backend(NamedTuple):
    """A `Backend` says what the PostgreSQL process that runs one of our transactions is doing."""

    state: BackendState
    # How long ago its latest statement began or ended.
    seconds: float = 0
    awaits_standby: bool = False


def lock_holders_sql(lock_class: int) -> str:
    """Returns SQL FROM and WHERE clauses that join one class of advisory locks to their holders.

    The alias `l` is `pg_locks`, and `a` is `pg_stat_activity`.
    """
    return (
        "FROM pg_locks l JOIN pg_stat_activity a ON a.pid = l.pid WHERE l.locktype = 'advisory' "
        f"AND l.objsubid = 2 AND l.classid = {lock_class} AND a.datname = current_database()"
    )


_WITH_KEY = f"{lock_holders_sql(TRANSACTION_LOCKS)} AND l.objid = CAST($1 AS oid)"
_FIND = (
    "SELECT a.wait_event_type, a.wait_event, a.state, "
    f"CAST(extract(epoch FROM clock_timestamp() - a.state_change) AS float8) {_WITH_KEY}"
).encode()
_OPEN_WRITES = Statement(text(f"SELECT l.virtualtransaction {lock_holders_sql(WRITE_LOCKS)}"))
# PostgreSQL raises an error for a process that we may not signal, so such processes are skipped.
_TERMINATE = (
    "SELECT pg_terminate_backend(a.pid) {} AND (current_setting('is_superuser') = 'on' OR "
    "(pg_has_role(a.usesysid, 'USAGE') OR pg_has_role('pg_signal_backend', 'USAGE')) "
    "AND NOT (SELECT rolsuper FROM pg_roles WHERE oid = a.usesysid))"
)
_TERMINATE_ONE = _TERMINATE.format(_WITH_KEY).encode()
_TERMINATE_FOR_CLAIMS = Statement(
    text(
        _TERMINATE.format(
            f"{lock_holders_sql(CLAIM_LOCKS)} AND CAST(l.objid AS text) IN "
            "(SELECT json_array_elements_text(CAST(:keys AS json)))"
        )
    )
)
# A role that the user's engine has set can neither see nor terminate the backends of the role that logged in.
_AS_LOGIN_ROLE = b"SELECT set_config('role', 'none', true)"
_SWAP_ROLE = Statement(text("SELECT current_setting('role'), set_config('role', :role, true)"))


def new_key() -> int:
    """Returns a random key for the advisory lock that identifies a transaction."""
    return int.from_bytes(os.urandom(4)) & _MAX_KEY


def keys_of_claims(schema: str, claims: Iterable[tuple[str, int]]) -> list[int]:
    """Returns, for each task claim, the key of the advisory lock that marks the step's own transaction.

    A claim is given as its run's stream and its fencing token.
    """
    return [zlib.crc32(f"{schema}\0{stream}\0{fence}".encode()) & _MAX_KEY for stream, fence in claims]


def find(pipeline: Pipeline, key: int) -> Backend:
    """Returns what the PostgreSQL backend is doing whose transaction holds the advisory lock `key`."""
    pipeline.send(_AS_LOGIN_ROLE, once=True)
    for wait_type, wait_event, state, seconds in pipeline.execute(_FIND, str(key)):
        if wait_event == "SyncRep" or (
            wait_type in ("IO", "LWLock") and wait_event.lower().startswith("wal")
        ):
            return Backend("committing", seconds, awaits_standby=wait_event == "SyncRep")
        # For another role's backend, all these columns are NULL.
        if state not in ("active", None):
            return Backend("idle", seconds or 0)
        return Backend("transferring" if wait_type == "Client" else "working", seconds or 0)
    return Backend("ended")


def open_writes(connection: Connection) -> set[str]:
    """Returns an id for each write transaction that is open on the engine's connections, in any process."""
    return {name for (name,) in connection.rows(_OPEN_WRITES)}


def terminate(pipeline: Pipeline, key: int) -> None:
    """Terminates the PostgreSQL backend whose transaction holds the advisory lock `key`.

    This only sends a signal, so a frozen backend exits when it resumes.
    """
    with suppress(psycopg.errors.InsufficientPrivilege):
        pipeline.send(_AS_LOGIN_ROLE, once=True)
        pipeline.execute(_TERMINATE_ONE, str(key))


def terminate_for_claims(connection: Connection, schema: str, claims: Iterable[tuple[str, int]]) -> None:
    """Terminates the PostgreSQL backends on which a step has a transaction open under one of these claims."""
    with as_login_role(connection):
        connection.send(_TERMINATE_FOR_CLAIMS, keys=keys_of_claims(schema, claims))
    connection.wait()


@contextmanager
def as_login_role(connection: Connection) -> Iterator[None]:
    """Runs the block as the PostgreSQL role that logged in, whatever role has been set since.

    The earlier role is restored afterwards. After an error, the transaction's rollback restores it.
    """
    [(role, _)] = connection.rows(_SWAP_ROLE, role="none")
    yield
    connection.send(_SWAP_ROLE, role=role)
