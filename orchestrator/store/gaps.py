"""The positions that the log has skipped, because its server may have lost the events that had them.

After a failover, a crash or a restore, a reader may hold a position that the server knows nothing of. If that
were issued again, the reader would pass over new events. So a trigger notices the first append after any of
those, and moves on to a position that is derived from the time. See the migration `0002`.
"""

from typing import NamedTuple

from sqlalchemy import bindparam, func, select

from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement
from orchestrator.store.tables import EVENTS, GAPS

_SINCE = Statement(select(GAPS).where(GAPS.c.until >= bindparam("position")).order_by(GAPS.c.until))
_VERSION_AT = Statement(
    select(func.max(EVENTS.c.version)).where(
        EVENTS.c.stream == bindparam("stream"), EVENTS.c.position + 0 <= bindparam("position")
    )
)


class Gap(NamedTuple):
    """`after` is the position of the last event that the server still had, and `until` the last skipped."""

    until: int
    after: int


def since(connection: Connection, position: int) -> list[Gap]:
    """Gives the gaps that have this position in them or lie beyond it, the earliest first."""
    return list(map(Gap._make, connection.rows(_SINCE, position=position)))


def around(connection: Connection, position: int) -> Gap | None:
    return next((gap for gap in since(connection, position) if gap.after < position), None)


def distance(connection: Connection, start: int, end: int) -> int:
    """Counts the positions after `start` and up to `end` that were not skipped."""
    skipped = (min(gap.until, end) - max(gap.after, start) for gap in since(connection, start))
    return max(end - start - sum(each for each in skipped if each > 0), 0)


def kept_version(connection: Connection, stream: str, version: int, position: int) -> int:
    """Gives the last version that is surely as a reader saw it, who read at this position or later."""
    for gap in since(connection, position)[:1]:
        [(kept,)] = connection.rows(_VERSION_AT, stream=stream, position=gap.after)
        return min(version, int(kept or 0))
    return version
