"""How far each of the users' views has read, and who holds its lease."""

from typing import NamedTuple

from sqlalchemy import bindparam, delete, select

from orchestrator.store.connection import Connection
from orchestrator.store.database import Busy
from orchestrator.store.statements import Insert, Statement, columns_from
from orchestrator.store.tables import VIEWS

_named = VIEWS.c.name == bindparam("view")
_ALL = Statement(select(VIEWS).order_by(VIEWS.c.name))
_ONE = Statement(select(VIEWS).where(_named))
_SAVE = Insert(VIEWS, replace=columns_from(VIEWS, "position"))
_DELETE = Statement(delete(VIEWS).where(_named))


class ViewCursor(NamedTuple):
    """`fresh`: its reset is yet to run. `error` says why it cannot pass `position`."""

    name: str
    position: int = 0
    fresh: bool = True
    can_reset: bool = False
    owner: str | None = None
    until_us: int = 0
    error: str | None = None

    def holder(self, now_us: int) -> str | None:
        return self.owner if self.until_us > now_us else None


def read_all(connection: Connection) -> list[ViewCursor]:
    return list(map(ViewCursor._make, connection.rows(_ALL)))


def read(connection: Connection, name: str) -> ViewCursor | None:
    return next(map(ViewCursor._make, connection.rows(_ONE, view=name)), None)


def hold(connection: Connection, name: str) -> ViewCursor | None:
    """The lock is on the name, so it covers a view that has no row yet."""
    if not connection.try_lock(f"view:{name}"):
        raise Busy(f"View {name!r} is in the middle of a batch.")
    return read(connection, name)


def save(connection: Connection, checkpoint: ViewCursor) -> None:
    connection.insert(_SAVE, [checkpoint])


def forget(connection: Connection, name: str) -> None:
    connection.send(_DELETE, view=name)
