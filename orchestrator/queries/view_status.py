"""This module reports how far each user's view (tables kept up to date from the log) has read the log."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from orchestrator.errors import NotFound, did_you_mean
from orchestrator.store import log, log_gaps, view_cursors
from orchestrator.store.connection import Connection
from orchestrator.store.view_cursors import ViewCursor


@dataclass(frozen=True, slots=True)
class ViewStatus:
    """A `ViewStatus` says how far a view (your tables, kept up to date from events) has read the log.

    The view has read the log up to `position`. A `running` view has an `owner`, the process that updates it,
    and a `stopped` view has an `error`. `lag` is how many positions the view is behind, and `lag_seconds` is
    the age of its first unread event.
    """

    name: str
    state: Literal["running", "idle", "stopped"]
    position: int
    lag: int
    lag_seconds: float
    owner: str | None
    error: str | None


def statuses(connection: Connection, declared: Iterable[str]) -> list[ViewStatus]:
    """Returns the progress of each user's view (tables kept up to date from the log).

    It covers every view that has ever run, and the `declared` views that have not run yet.
    """
    known = {name: ViewCursor(name) for name in declared}
    known |= {each.name: each for each in view_cursors.read_all(connection)}
    return [_status_of(connection, known[name]) for name in sorted(known)]


def status(connection: Connection, name: str, declared: Iterable[str]) -> ViewStatus:
    """Returns the progress of one user's view (tables kept up to date from the log).

    Raises `NotFound` if the view has never run and is not among `declared`.
    """
    found = view_cursors.read(connection, name)
    if found is None and name not in declared:
        known = [*declared, *(each.name for each in view_cursors.read_all(connection))]
        raise NotFound(f"There is no view named {name!r}.{did_you_mean(name, known)}")
    return _status_of(connection, found or ViewCursor(name))


def _status_of(connection: Connection, cursor: ViewCursor) -> ViewStatus:
    now_us, position = connection.now_us(), cursor.position
    owner, next_us = cursor.holder(now_us), log.time_after(connection, position)
    return ViewStatus(
        name=cursor.name,
        state="stopped" if cursor.error else "running" if owner else "idle",
        position=position,
        lag=log_gaps.distance(connection, position, log.last_position(connection)),
        lag_seconds=0 if next_us is None else max(now_us - next_us, 0) / 1e6,
        owner=owner,
        error=cursor.error,
    )
