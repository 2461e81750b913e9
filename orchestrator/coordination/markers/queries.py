"""This module reads the claims on markers (keys that agents compete for).

Winners and counts are derived from the claims at each read.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime

from sqlalchemy import BigInteger, bindparam, func, select

from orchestrator.coordination.markers.rules import ActiveMarkerClaim, in_order
from orchestrator.durations import to_datetime
from orchestrator.events.envelope import MARKER_PREFIX
from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Statement, among, begins_with, bounds
from orchestrator.store.tables import MARKER_CLAIMS
from orchestrator.text import via

_CLAIMS = Statement(select(MARKER_CLAIMS).where(among(MARKER_CLAIMS.c.stream, "streams")))
_is_in_force = (
    begins_with(MARKER_CLAIMS.c.stream),
    (MARKER_CLAIMS.c.until_us > bindparam("now_us", type_=BigInteger)) | MARKER_CLAIMS.c.run.is_not(None),
)
_CLAIMED = Statement(
    select(MARKER_CLAIMS.c.stream)
    .where(*_is_in_force)
    .distinct()
    .order_by(MARKER_CLAIMS.c.stream)
    .limit(bindparam("limit"))
)
_COUNT = Statement(select(func.count(MARKER_CLAIMS.c.stream.distinct())).where(*_is_in_force))


@dataclass(frozen=True, slots=True)
class MarkerClaim:
    """A `MarkerClaim` is one agent's claim on a marker (a key that agents compete for).

    `sequence` increases with each new claim on the marker, so the winner's number can serve as a fencing
    token. While a step of the run `held_by` holds the claim, the claim lasts beyond `expires_at`. `via` is
    the access token that made the claim in the agent's name, if the two differ.
    """

    agent: str
    sequence: int
    expires_at: datetime
    held_by: str | None = None
    via: str | None = None


@dataclass(frozen=True, slots=True)
class Marker:
    """A `Marker` says which agent has been chosen to handle a key.

    `claims` lists the active claims in order. `winner` is the agent of the first claim, or None if there is
    none.
    """

    key: str
    winner: str | None
    claims: list[MarkerClaim]


def marker_of(key: str, active: list[ActiveMarkerClaim]) -> Marker:
    """Builds the public `Marker`, which says who has won a contested key, from the key's active claims."""
    claims = [
        MarkerClaim(each.agent, each.sequence, to_datetime(each.until_us), each.run)
        for each in in_order(active)
    ]
    return Marker(key, claims[0].agent if claims else None, claims)


def active_claims(connection: Connection, keys: list[str]) -> dict[str, list[ActiveMarkerClaim]]:
    """Returns the competing agents' claims on each key.

    An overdue claim is included until its expiry has been recorded.
    """
    found = defaultdict[str, list[ActiveMarkerClaim]](list)
    for stream, *columns in connection.rows(_CLAIMS, streams=[MARKER_PREFIX + key for key in keys]):
        found[stream].append(ActiveMarkerClaim(*columns))
    return {key: found[MARKER_PREFIX + key] for key in keys}


def claimed_keys(connection: Connection, prefix: str, after: str | None, limit: int) -> list[str]:
    """Returns one page of the markers (keys that agents compete for) under `prefix` with an active claim."""
    between = bounds(MARKER_PREFIX, prefix, after)
    rows = connection.rows(_CLAIMED, **between, now_us=connection.now_us(), limit=limit)
    return [stream.removeprefix(MARKER_PREFIX) for (stream,) in rows]


def count(connection: Connection, prefix: str) -> int:
    """Counts the markers (keys that agents compete for) under `prefix` that have an active claim."""
    [(total,)] = connection.rows(_COUNT, **bounds(MARKER_PREFIX, prefix), now_us=connection.now_us())
    return int(total)


def with_via(marker: Marker, actors: Mapping[tuple[str, int], str]) -> Marker:
    """Returns a `Marker` whose claims each name, in `via`, the access token that acted for their agent.

    `actors` says who made each claim, by the marker's key and the claim's sequence number.
    """
    claims = [
        replace(each, via=via(each.agent, actors.get((marker.key, each.sequence)))) for each in marker.claims
    ]
    return replace(marker, claims=claims)
