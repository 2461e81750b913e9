"""This module stores who is signed in to the web console. A session is not an event, and may be lost."""

from typing import NamedTuple

from sqlalchemy import BigInteger, bindparam, delete, select

from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Insert, Query, Statement, delete_unless_locked
from orchestrator.store.tables import CONSOLE_SESSIONS


class ConsoleSession(NamedTuple):
    """A console session ties a browser's cookie to the access token that was used to sign in."""

    # The hash of the cookie.
    hash: str
    # The name of the token.
    name: str
    # A hash of the cookie together with the token, so that replacing the token ends the session.
    bond: str
    until_us: int


_now = bindparam("now_us", type_=BigInteger)
_has_hash = CONSOLE_SESSIONS.c.hash == bindparam("wanted")
_ADD = Insert(CONSOLE_SESSIONS)
_FIND = Query(ConsoleSession, select(CONSOLE_SESSIONS).where(_has_hash, CONSOLE_SESSIONS.c.until_us > _now))
_DELETE = Statement(delete(CONSOLE_SESSIONS).where(_has_hash))
_DELETE_EXPIRED = Statement(delete_unless_locked(CONSOLE_SESSIONS, CONSOLE_SESSIONS.c.until_us <= _now))


def add(connection: Connection, session: ConsoleSession) -> None:
    """Stores a new session, and deletes the sessions that have expired."""
    connection.insert(_ADD, [session])
    connection.send(_DELETE_EXPIRED, now_us=connection.now_us())


def find(connection: Connection, hash: str) -> ConsoleSession | None:
    """Returns the session whose cookie has this hash, unless the session has expired."""
    return connection.fetch_one(_FIND, wanted=hash, now_us=connection.now_us())


def end(connection: Connection, hash: str) -> None:
    """Deletes the session whose cookie has this hash."""
    connection.send(_DELETE, wanted=hash)
