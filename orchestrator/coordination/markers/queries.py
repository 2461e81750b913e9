"""Queries on the claims on markers. Winners and counts are derived as they are read."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import BigInteger, bindparam, func, select

from orchestrator.coordination.markers.rules import ActiveMarkerClaim, in_line
from orchestrator.durations import to_datetime
from orchestrator.events.envelope import MARKER_PREFIX
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, among, begins_with, bounds
from orchestrator.store.tables import STAKES

_OF = Statement(select(STAKES).where(among(STAKES.c.stream, "streams")))
_standing = (
    begins_with(STAKES.c.stream),
    (STAKES.c.until_us > bindparam("now_us", type_=BigInteger)) | STAKES.c.run.is_not(None),
)
_CLAIMED = Statement(
    select(STAKES.c.stream).where(*_standing).distinct().order_by(STAKES.c.stream).limit(bindparam("limit"))
)
_COUNT = Statement(select(func.count(STAKES.c.stream.distinct())).where(*_standing))


@dataclass(frozen=True, slots=True)
class MarkerClaim:
    """One agent's place in line for a marker.

    `sequence` rises with each new claim on the marker, so the winner's can serve as a fence. While a step of
    the run `held_by` holds the claim, it lasts beyond `expires_at`. `via` is the token that claimed in
    the agent's name, if that is another.
    """

    agent: str
    sequence: int
    expires_at: datetime
    held_by: str | None = None
    via: str | None = None


@dataclass(frozen=True, slots=True)
class Marker:
    """Who is to deal with a key.

    `claims` are those that stand, in line. `winner` is the agent of the first.
    """

    key: str
    winner: str | None
    claims: list[MarkerClaim]


def marker(key: str, stakes: list[ActiveMarkerClaim]) -> Marker:
    claims = [
        MarkerClaim(each.agent, each.sequence, to_datetime(each.until_us), each.run)
        for each in in_line(stakes)
    ]
    return Marker(key, claims[0].agent if claims else None, claims)


def stakes(connection: Connection, keys: list[str]) -> dict[str, list[ActiveMarkerClaim]]:
    """Overdue ones too, until their expiry is recorded."""
    found = defaultdict[str, list[ActiveMarkerClaim]](list)
    for stream, *stake in connection.rows(_OF, streams=[MARKER_PREFIX + key for key in keys]):
        found[stream].append(ActiveMarkerClaim(*stake))
    return {key: found[MARKER_PREFIX + key] for key in keys}


def claimed(connection: Connection, prefix: str, after: str | None, limit: int) -> list[str]:
    between = bounds(MARKER_PREFIX, prefix, after)
    rows = connection.rows(_CLAIMED, **between, now_us=connection.now_us(), limit=limit)
    return [stream.removeprefix(MARKER_PREFIX) for (stream,) in rows]


def count(connection: Connection, prefix: str) -> int:
    return int(connection.rows(_COUNT, **bounds(MARKER_PREFIX, prefix), now_us=connection.now_us())[0][0])
