"""Searches within one lane: by key for fairness, and from the back for a thief. Each is bounded."""

from collections.abc import Mapping

from sqlalchemy import Integer, bindparam, func, literal_column, select

from orchestrator.projections.ready import ALLOWED, ORDER, TASK_ROWS, Candidate, by_lane
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, in_phase
from orchestrator.store.tables import TASKS

# Ranges, not equalities: only the right index then gives the order, whatever the statistics say.
ONLY_LANE = TASKS.c.lane >= bindparam("lane"), TASKS.c.lane <= bindparam("lane")
_BACK_OF_LANE = Statement(
    in_phase(TASK_ROWS.where(*ONLY_LANE, ALLOWED), "ready", "ready_by_lane").order_by(
        *(column.desc() for column in (TASKS.c.lane, *ORDER))
    )
)
_some = in_phase(select(TASKS.c.lane).where(*ONLY_LANE), "ready", "ready_by_lane").order_by(TASKS.c.lane)
_LENGTH = Statement(select(func.count()).select_from(_some.limit(bindparam("limit")).subquery()))

_keyed = TASKS.c.lane == bindparam("lane"), TASKS.c.key.is_not(None)
_OF_KEY = Statement(
    in_phase(TASK_ROWS.where(*_keyed, ALLOWED), "ready", "ready_by_key")
    .where(TASKS.c.key >= bindparam("key"), TASKS.c.key <= bindparam("key"))
    .order_by(TASKS.c.key, *ORDER)
)
_least_key = (
    in_phase(select(TASKS.c.key).where(*_keyed), "ready", "ready_by_key").order_by(TASKS.c.key).limit(1)
)
_keys = select(
    _least_key.where(TASKS.c.key > bindparam("after")).scalar_subquery().label("value"),
    literal_column("1", Integer).label("number"),
).cte("keys", recursive=True)
_keys = _keys.union_all(
    select(
        _least_key.where(TASKS.c.key > _keys.c.value).correlate(_keys).scalar_subquery(),
        _keys.c.number + literal_column("1"),
    ).where(_keys.c.value.is_not(None), _keys.c.number < bindparam("limit"))
)
_KEYS = Statement(select(_keys.c.value).where(_keys.c.value.is_not(None)))


def backs(connection: Connection, limits: Mapping[str, int], avoid: set[str]) -> list[Candidate]:
    return by_lane(connection, _BACK_OF_LANE, limits, avoid)


def lengths(connection: Connection, lanes: list[str], most: int) -> list[int]:
    """Of each lane, counted up to `most`."""
    return [row[0] for row in by_lane(connection, _LENGTH, dict.fromkeys(lanes, most), set())]


def keys(connection: Connection, lane: str, after: str, limit: int) -> list[str]:
    """The next keys that have a ready task in this lane."""
    return [key for (key,) in connection.rows(_KEYS, lane=lane, after=after, limit=limit)]


def of_keys(
    connection: Connection, lane: str, keys: list[str], limit: int, avoid: set[str]
) -> list[Candidate]:
    answers = [connection.send(_OF_KEY, lane=lane, key=key, limit=limit, avoid=list(avoid)) for key in keys]
    connection.wait()
    return [row for answer in answers for row in answer]
