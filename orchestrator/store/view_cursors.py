"""This module stores how far each view has read the event log, and which worker is updating the view.

A view is a set of a user's own tables that handlers keep up to date from the log.
"""

from typing import NamedTuple

from sqlalchemy import bindparam, delete, select

from orchestrator.store.connection import Connection
from orchestrator.store.database import Busy
from orchestrator.store.statement_builders import Insert, Query, Statement, columns_from
from orchestrator.store.tables import VIEWS


class ViewCursor(NamedTuple):
    """A view cursor says how far a view (a user's tables kept up to date from the log) has read the log.

    `tables.ViewsTable` explains the fields.
    """

    name: str
    position: int = 0
    fresh: bool = True
    can_reset: bool = False
    owner: str | None = None
    until_us: int = 0
    error: str | None = None

    def holder(self, now_us: int) -> str | None:
        """Returns the worker that has the lease on updating this view's tables, or None if it has expired."""
        return self.owner if self.until_us > now_us else None


_named = VIEWS.c.name == bindparam("view")
_ALL = Query(ViewCursor, select(VIEWS).order_by(VIEWS.c.name))
_ONE = Query(ViewCursor, select(VIEWS).where(_named))
_SAVE = Insert(VIEWS, replace=columns_from(VIEWS, "position"))
_DELETE = Statement(delete(VIEWS).where(_named))


def read_all(connection: Connection) -> list[ViewCursor]:
    return connection.fetch(_ALL)


def read(connection: Connection, name: str) -> ViewCursor | None:
    return connection.fetch_one(_ONE, view=name)


def lock(connection: Connection, name: str) -> ViewCursor | None:
    """Locks a view (a user's tables kept up to date from the log), and returns its stored log position.

    Raises `Busy` if another transaction has the lock. A view with no stored cursor is locked too, and gives
    None.
    """
    if not connection.try_lock(f"view:{name}"):
        raise Busy(f"View {name!r} is in the middle of a batch.")
    return read(connection, name)


def save(connection: Connection, cursor: ViewCursor) -> None:
    connection.insert(_SAVE, [cursor])


def remove(connection: Connection, name: str) -> None:
    connection.send(_DELETE, view=name)
