"""The status of the users' own views."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from orchestrator.errors import NotFound, nearest
from orchestrator.store import gaps, log, view_cursors
from orchestrator.store.connection import Connection
from orchestrator.store.view_cursors import ViewCursor


@dataclass(frozen=True, slots=True)
class ViewStatus:
    """How far a view has come.

    It has read the log up to `position`. A `running` one has an `owner`, and a `stopped` one an `error`.

    `lag` is how many positions it is behind, and `lag_seconds` the age of its first unread event.
    """

    name: str
    state: Literal["running", "idle", "stopped"]
    position: int
    lag: int
    lag_seconds: float
    owner: str | None
    error: str | None


def statuses(connection: Connection, declared: Iterable[str]) -> list[ViewStatus]:
    """Of those that have ever run, and of the `declared` ones that have yet to."""
    known = {name: ViewCursor(name) for name in declared}
    known |= {each.name: each for each in view_cursors.read_all(connection)}
    return [_status(connection, known[name]) for name in sorted(known)]


def one(connection: Connection, name: str, declared: Iterable[str]) -> ViewStatus:
    found = view_cursors.read(connection, name)
    if found is None and name not in declared:
        known = [*declared, *(each.name for each in view_cursors.read_all(connection))]
        raise NotFound(f"There is no view named {name!r}.{nearest(name, known)}")
    return _status(connection, found or ViewCursor(name))


def _status(connection: Connection, checkpoint: ViewCursor) -> ViewStatus:
    now_us, position = connection.now_us(), checkpoint.position
    owner, next_us = checkpoint.holder(now_us), log.time_after(connection, position)
    return ViewStatus(
        name=checkpoint.name,
        state="stopped" if checkpoint.error else "running" if owner else "idle",
        position=position,
        lag=gaps.distance(connection, position, log.last_position(connection)),
        lag_seconds=0 if next_us is None else max(now_us - next_us, 0) / 1e6,
        owner=owner,
        error=checkpoint.error,
    )
