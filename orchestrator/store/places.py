"""Where files have been written, so that someone with only the database can find them."""

from typing import Literal

from sqlalchemy import bindparam, select

from orchestrator.store.connection import Connection
from orchestrator.store.statements import Insert, Statement
from orchestrator.store.tables import PLACES

Kind = Literal["archive", "artifacts"]

_OF_KIND = Statement(
    select(PLACES.c.url, PLACES.c.chosen_us)
    .where(PLACES.c.kind == bindparam("kind"))
    .order_by(PLACES.c.chosen_us.desc())
)
_NOTE = Insert(PLACES, replace=("chosen_us",))


def read(connection: Connection, kind: Kind) -> dict[str, bool]:
    """Each with whether new files may go there, the latest choice first."""
    return {url: bool(chosen_us) for url, chosen_us in connection.rows(_OF_KIND, kind=kind)}


def confirmed(connection: Connection, kind: Kind) -> set[str]:
    """Those that have a default folder's name, and that somebody did choose."""
    return {url for url, _ in connection.rows(_OF_KIND, kind=f"confirmed {kind}")}


def note(connection: Connection, kind: Kind, url: str, *, chosen: bool, confirms: bool) -> None:
    kinds = [kind, f"confirmed {kind}"] if confirms else [kind]
    connection.insert(_NOTE, [(each, url, connection.now_us() if chosen else 0) for each in kinds])
