"""Notes to the next sweep: this stream has news for another, which was held or could not take it all.

Each is a row of its own, so that leaving one needs no lock.
"""

import os
from collections import defaultdict

from sqlalchemy import bindparam, delete, select

from orchestrator.store.connection import Connection, Row
from orchestrator.store.statements import Insert, Statement, among
from orchestrator.store.tables import REMINDERS

PENDING = select(REMINDERS).where(~among(REMINDERS.c.stream, "avoid")).order_by(REMINDERS.c.token)

_ANY = Statement(PENDING.limit(1))
_LEAVE = Insert(REMINDERS)
_DROP = Statement(delete(REMINDERS).where(among(REMINDERS.c.token, "tokens")))
_ONE = Statement(select(REMINDERS.c.token).where(REMINDERS.c.stream == bindparam("stream")).limit(1))


def leave(connection: Connection, stream: str, now_us: int) -> None:
    connection.insert(_LEAVE, [(f"{now_us:016x}{os.urandom(8).hex()}", stream)])
    connection.announce("work")


def by_stream(rows: list[Row]) -> dict[str, list[str]]:
    """The tokens among the rows of `PENDING`."""
    tokens = defaultdict[str, list[str]](list)
    for token, stream in rows:
        tokens[stream].append(token)
    return tokens


def drop(connection: Connection, tokens: list[str]) -> None:
    """Only with their stream's lock, so that no two transactions wait for each other's rows."""
    if tokens:
        connection.send(_DROP, tokens=tokens)


def any_pending(connection: Connection, avoid: set[str]) -> bool:
    return bool(connection.rows(_ANY, avoid=list(avoid)))


def any_for(connection: Connection, stream: str) -> bool:
    return bool(connection.rows(_ONE, stream=stream))
