"""This module reads the ranges of positions that the log skipped after PostgreSQL may have lost commits.

After a failover, a crash or a restore, a reader may have saved a position that PostgreSQL no longer knows.
If that position were issued again, the reader would miss new events. So a trigger notices the first append
after such a failure, jumps to a position that is derived from the time, and records the gap. Migration 0002
creates that trigger.
"""

from typing import NamedTuple

from sqlalchemy import bindparam, func, select

from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Query, Statement
from orchestrator.store.tables import EVENTS, GAPS


class Gap(NamedTuple):
    """A gap is a range of log positions that was skipped after a PostgreSQL crash, failover or restore.

    Any events that had been written at those positions are lost.
    """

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
    """Returns the gaps (ranges of skipped log positions) that end at or after this position, in order."""
    return connection.fetch(_SINCE, position=position)


def around(connection: Connection, position: int) -> Gap | None:
    """Returns the range of skipped log positions that contains this position, if there is such a range."""
    return next((gap for gap in since(connection, position) if gap.after < position), None)


def distance(connection: Connection, start: int, end: int) -> int:
    """Counts the log positions after `start` and up to `end`, except any skipped after a database failure."""
    skipped = (min(gap.until, end) - max(gap.after, start) for gap in since(connection, start))
    return max(end - start - sum(each for each in skipped if each > 0), 0)


def kept_version(connection: Connection, stream: str, version: int, position: int) -> int:
    """Returns the version from which a stream's reader can safely go on, if a failover may have lost events.

    The reader saw the stream at `version` when the log had reached at least `position`. If the database has
    lost commits since then, new events may have reused the lost versions. The result is then the last version
    that survived, and it is never above `version`.
    """
    for gap in since(connection, position)[:1]:
        [(kept,)] = connection.rows(_VERSION_AT, stream=stream, position=gap.after)
        return min(version, int(kept or 0))
    return version
