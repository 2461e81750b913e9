"""Finds a transaction of ours from another connection, and ends it.

Each holds an advisory lock on a key. Its server process would not do as its name, since a pooler hides that.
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
from orchestrator.store.statements import Statement

# The first halves of the locks, which are "orch" and "orcc" as numbers. The second is that of the
# transactions that a step opens, and its key stands for the step's claim.
OURS = int.from_bytes(b"orch")
OF_CLAIM = int.from_bytes(b"orcc")
_MAX_KEY = 2**31 - 1

# `idle`: it waits for a statement. `transferring`: it waits for its client in the middle of one.
# `committing`: it waits for the disk, or for a synchronous standby.
State = Literal["over", "idle", "transferring", "working", "committing"]


class Backend(NamedTuple):
    """`seconds` is how long ago its latest statement began or ended."""

    state: State
    seconds: float = 0
    awaits_standby: bool = False


def holders(kind: int) -> str:
    """Gives the SQL that lists, as `l` and `a`, the locks of this kind and the processes that hold them."""
    return (
        "FROM pg_locks l JOIN pg_stat_activity a ON a.pid = l.pid WHERE l.locktype = 'advisory' "
        f"AND l.objsubid = 2 AND l.classid = {kind} AND a.datname = current_database()"
    )


_WITH_KEY = f"{holders(OURS)} AND l.objid = CAST($1 AS oid)"
_FIND = (
    "SELECT a.wait_event_type, a.wait_event, a.state, "
    f"CAST(extract(epoch FROM clock_timestamp() - a.state_change) AS float8) {_WITH_KEY}"
).encode()
# The server raises an error for a process that we may not signal, so those are passed over.
_END = (
    "SELECT pg_terminate_backend(a.pid) {} AND (current_setting('is_superuser') = 'on' OR "
    "(pg_has_role(a.usesysid, 'USAGE') OR pg_has_role('pg_signal_backend', 'USAGE')) "
    "AND NOT (SELECT rolsuper FROM pg_roles WHERE oid = a.usesysid))"
)
_END_ONE = _END.format(_WITH_KEY).encode()
_END_OF_CLAIMS = Statement(
    text(
        _END.format(
            f"{holders(OF_CLAIM)} AND CAST(l.objid AS text) IN "
            "(SELECT json_array_elements_text(CAST(:keys AS json)))"
        )
    )
)
# A role that an engine has set can neither see nor end the processes of the role that logged in.
_AS_LOGIN_ROLE = b"SELECT set_config('role', 'none', true)"
_SWAP_ROLE = Statement(text("SELECT current_setting('role'), set_config('role', :role, true)"))


@contextmanager
def as_login_role(connection: Connection) -> Iterator[None]:
    """After an error the transaction is rolled back, and its role with it."""
    [(role, _)] = connection.rows(_SWAP_ROLE, role="none")
    yield
    connection.send(_SWAP_ROLE, role=role)


def end_of_claims(connection: Connection, schema: str, claims: Iterable[tuple[str, int]]) -> None:
    with as_login_role(connection):
        connection.send(_END_OF_CLAIMS, keys=keys_of_claims(schema, claims))
    connection.wait()


def new_key() -> int:
    return int.from_bytes(os.urandom(4)) & _MAX_KEY


def keys_of_claims(schema: str, claims: Iterable[tuple[str, int]]) -> list[int]:
    """Takes each claim's stream and fence."""
    return [zlib.crc32(f"{schema}\0{stream}\0{fence}".encode()) & _MAX_KEY for stream, fence in claims]


def find(wire: Pipeline, key: int) -> Backend:
    wire.send(_AS_LOGIN_ROLE, once=True)
    for kind, event, state, seconds in wire.ask(_FIND, str(key)):
        if event == "SyncRep" or (kind in ("IO", "LWLock") and event.lower().startswith("wal")):
            return Backend("committing", seconds, awaits_standby=event == "SyncRep")
        # Of another role's process, the server shows none of these.
        if state not in ("active", None):
            return Backend("idle", seconds or 0)
        return Backend("transferring" if kind == "Client" else "working", seconds or 0)
    return Backend("over")


def end(wire: Pipeline, key: int) -> None:
    """Asks its server process to end. One that is frozen does so only when it runs again."""
    with suppress(psycopg.errors.InsufficientPrivilege):
        wire.send(_AS_LOGIN_ROLE, once=True)
        wire.ask(_END_ONE, str(key))
