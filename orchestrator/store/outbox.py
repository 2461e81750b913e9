"""This module stores the outbox: the streams whose follow-up work a worker must do in a later transaction.

A transaction adds an entry when a change in one stream affects another stream that it could not lock, or
affects more than it can handle at once. Each entry is a row of its own, so adding one needs no lock.
"""

import os
from collections import defaultdict

from sqlalchemy import bindparam, delete, select

from orchestrator.store.connection import Connection, Row
from orchestrator.store.statement_builders import Insert, Statement, among
from orchestrator.store.tables import OUTBOX

# Selects the entries, oldest first, except those of the streams in the parameter `avoid`.
PENDING = select(OUTBOX).where(~among(OUTBOX.c.stream, "avoid")).order_by(OUTBOX.c.token)

_ANY = Statement(PENDING.limit(1))
_ANY_FOR_STREAM = Statement(select(OUTBOX.c.token).where(OUTBOX.c.stream == bindparam("stream")).limit(1))
_ADD = Insert(OUTBOX)
_REMOVE = Statement(delete(OUTBOX).where(among(OUTBOX.c.token, "tokens")))


def add(connection: Connection, stream: str, now_us: int) -> None:
    """Adds an outbox entry for a stream, and notifies the workers."""
    connection.insert(_ADD, [(f"{now_us:016x}{os.urandom(8).hex()}", stream)])
    connection.notify("work")


def by_stream(rows: list[Row]) -> dict[str, list[str]]:
    """Groups the outbox rows that the query `PENDING` returns, as the ids of each stream's entries."""
    tokens = defaultdict[str, list[str]](list)
    for token, stream in rows:
        tokens[stream].append(token)
    return tokens


def remove(connection: Connection, tokens: list[str]) -> None:
    """Deletes the outbox entries with these ids.

    The caller must hold the lock of the entries' stream, so that no other transaction deletes the same rows
    and makes this one wait.
    """
    if tokens:
        connection.send(_REMOVE, tokens=tokens)


def any_pending(connection: Connection, avoid: set[str]) -> bool:
    """Returns whether the outbox has an entry for any stream that is not in `avoid`."""
    return bool(connection.rows(_ANY, avoid=list(avoid)))


def any_for(connection: Connection, stream: str) -> bool:
    """Returns whether the outbox has an entry for this stream."""
    return bool(connection.rows(_ANY_FOR_STREAM, stream=stream))
