"""This module stores the short-lived links to runs' output streams. A link is not an event."""

import secrets
from hashlib import sha256
from typing import NamedTuple

from sqlalchemy import BigInteger, bindparam, select

from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Insert, Query, Statement, delete_unless_locked
from orchestrator.store.tables import STREAM_LINKS


class StreamLink(NamedTuple):
    """A stream link lets whoever has its secret read one output stream of one run, until `until_us`."""

    hash: str
    run: str
    name: str
    until_us: int


_now = bindparam("now_us", type_=BigInteger)
_ADD = Insert(STREAM_LINKS)
_FIND = Query(
    StreamLink,
    select(STREAM_LINKS).where(STREAM_LINKS.c.hash == bindparam("wanted"), STREAM_LINKS.c.until_us > _now),
)
_DELETE_EXPIRED = Statement(delete_unless_locked(STREAM_LINKS, STREAM_LINKS.c.until_us <= _now))


def add(connection: Connection, run: str, name: str, lifetime_us: int) -> str:
    """Stores a new link and returns its secret. It also deletes the links that have expired."""
    secret, now_us = secrets.token_urlsafe(32), connection.now_us()
    connection.insert(_ADD, [StreamLink(_hash_of(secret), run, name, now_us + lifetime_us)])
    connection.send(_DELETE_EXPIRED, now_us=now_us)
    return secret


def find(connection: Connection, secret: str) -> StreamLink | None:
    """Returns the link that has this secret, unless the link has expired."""
    return connection.fetch_one(_FIND, wanted=_hash_of(secret), now_us=connection.now_us())


def _hash_of(secret: str) -> str:
    return sha256(secret.encode(errors="replace")).hexdigest()
