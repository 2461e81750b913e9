"""This module reads the ranges of positions that the log skipped after PostgreSQL may have lost commits.

After a failover, a crash or a restore, a reader may have saved a position that PostgreSQL no longer knows.
If that position were issued again, the reader would miss new events. So a trigger notices the first append
after such a failure, jumps to a position that is derived from the time, and records the gap. Migration 0002
creates that trigger.
"""

from typing import NamedTuple

from sqlalchemy import bindparam, func, select

from orchestrator.store.connection import Connection
from orchestrator.store.statements import Query, Statement
from orchestrator.store.tables import EVENTS, GAPS


class Gap(NamedTuple):
    """A gap is a range of log positions that were skipped, and whose events may have been lost."""

    # The last position that was skipped.
    until: int
    # The position of the last event that PostgreSQL still had.
    after: int


_SINCE = Query(Gap, select(GAPS).where(GAPS.c.until >= bindparam("position")).order_by(GAPS.c.until))
# `+ 0` keeps the planner from searching by position.
_VERSION_AT = Statement(
    select(func.max(EVENTS.c.version)).where(
        EVENTS.c.stream == bindparam("stream"), EVENTS.c.position + 0 <= bindparam("position")
    )
)


def since(connection: Connection, position: int) -> list[Gap]:
    """Returns the gaps that contain this position or lie beyond it, the earliest first."""
    return connection.fetch(_SINCE, position=position)


def around(connection: Connection, position: int) -> Gap | None:
    """Returns the gap that contains this position, if the position was skipped."""
    return next((gap for gap in since(connection, position) if gap.after < position), None)


def distance(connection: Connection, start: int, end: int) -> int:
    """Counts the positions after `start` and up to `end` that were not skipped."""
    skipped = (min(gap.until, end) - max(gap.after, start) for gap in since(connection, start))
    return max(end - start - sum(each for each in skipped if each > 0), 0)


def kept_version(connection: Connection, stream: str, version: int, position: int) -> int:
    """Returns the highest version of a stream, up to `version`, that no loss of commits can have replaced.

    The reader saw `version` when the log had reached at least `position`, so only later gaps matter.
    """
    for gap in since(connection, position)[:1]:
        [(kept,)] = connection.rows(_VERSION_AT, stream=stream, position=gap.after)
        return min(version, int(kept or 0))
    return version
