"""Searches within one lane: by key for fairness, and from the back for a thief. Each is bounded.

MERGED: Finds the best ready tasks, at a cost that does not grow with how many wait.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sqlalchemy import (
    CTE,
    BigInteger,
    Column,
    Integer,
    bindparam,
    func,
    literal_column,
    select,
    tuple_,
    union_all,
)

from orchestrator.queries.index_floors import FRONT, IndexFloors, Place
from orchestrator.rules import priority
from orchestrator.rules.state import TaskState
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, among, in_phase
from orchestrator.store.tables import EVENTS, TASKS

Wants = Callable[[str], bool]
# The fields of `ReadyTask`, as a plain tuple, which is quicker to make.
Candidate = tuple[int, int, int, str, str, str | None, int, int]


class ReadyTask(NamedTuple):
    """A ready task. The best sorts first."""

    rank: int
    origin: int
    task: int
    stream: str
    lane: str
    key: str | None
    urgency: int
    since_us: int

    def in_line(self) -> tuple[int, ...]:
        return self[:3]


ORDER = TASKS.c.rank, TASKS.c.origin, TASKS.c.task
_AFTER = bindparam("rank", type_=BigInteger), bindparam("origin", type_=BigInteger)
TASK_ROWS = select(*(TASKS.c[name] for name in ReadyTask._fields)).limit(bindparam("limit"))
ALLOWED = ~among(TASKS.c.stream, "avoid")
_OVERALL = Statement(
    in_phase(TASK_ROWS.where(tuple_(*ORDER[:2]) > tuple_(*_AFTER)).order_by(*ORDER), "ready")
)
# The lane as a range, not an equality: only its own index then gives this order, whatever the statistics say.
_in_lane = TASK_ROWS.where(
    tuple_(TASKS.c.lane, *ORDER[:2]) > tuple_(bindparam("lane"), *_AFTER),
    TASKS.c.lane <= bindparam("lane"),
    ALLOWED,
).order_by(TASKS.c.lane, *ORDER)
_IN_LANE = Statement(in_phase(_in_lane, "ready", "ready_by_lane"))
_NOT_HELD = Statement(
    in_phase(_in_lane, "ready")
    .join_from(TASKS, EVENTS, EVENTS.c.position == TASKS.c.origin)
    .with_for_update(of=EVENTS, key_share=True, skip_locked=True)
)


def _distinct(column: Column[Any], index: str) -> CTE:
    """A loose index scan of the ready tasks: one search for each value, not one row for each task."""
    least = in_phase(select(column).order_by(column).limit(1), "ready", index)
    first = select(least.scalar_subquery().label("value")).cte(f"{column.name}s", recursive=True)
    following = least.where(column > first.c.value).correlate(first).scalar_subquery()
    return first.union_all(select(following).where(first.c.value.is_not(None)))


_lanes, _ranks = _distinct(TASKS.c.lane, "ready_by_lane"), _distinct(TASKS.c.rank, "ready")
LANES = Statement(select(_lanes.c.value).where(_lanes.c.value.is_not(None)))

_in_family = TASKS.c.origin == _AFTER[1]
_has_family = in_phase(select(1).where(TASKS.c.rank == _ranks.c.value, _in_family), "ready")
_FAMILY_RANKS = Statement(select(_ranks.c.value).where(_has_family.exists()))
_OF_FAMILY = Statement(
    in_phase(TASK_ROWS.where(TASKS.c.rank == _AFTER[0], _in_family), "ready")
    .where(ALLOWED, ~among(TASKS.c.lane, "unwanted"))
    .order_by(TASKS.c.task)
)

_open = select(TASKS.c.lane).where(ALLOWED, ~among(TASKS.c.lane, "unwanted"))
_has_allowed = in_phase(select(1).where(TASKS.c.lane == _lanes.c.value, ALLOWED), "ready", "ready_by_lane")
# One statement, or a task could move from one phase to another between two of them, and be seen by neither.
_SOME_OPEN = Statement(
    union_all(
        *(in_phase(_open, phase) for phase in ("running", "delayed")),
        select(_lanes.c.value).where(~among(_lanes.c.value, "unwanted"), _has_allowed.exists()),
    ).limit(100)
)
_SOME_DELAYED = Statement(
    in_phase(_open, "delayed")
    .where(TASKS.c.due_us >= bindparam("floor", type_=BigInteger))
    .order_by(TASKS.c.due_us)
    .limit(100)
)
_SOME_OF_FAMILY = Statement(
    union_all(
        in_phase(_open.where(_in_family), "running"),
        in_phase(_open.where(_in_family, TASKS.c.rank.in_(select(_ranks.c.value))), "ready"),
        in_phase(_open.where(_in_family), "delayed"),
    ).limit(100)
)


def candidate(stream: str, place: int, task: TaskState) -> Candidate:
    """As its row would give it."""
    lane, key = priority.lane_of(task), priority.key_of(task)
    return task.rank, place, task.id, stream, lane, key, task.urgency, task.since_us


def best(
    connection: Connection,
    wants: Wants,
    limit: int,
    avoid: set[str],
    floors: IndexFloors | None,
    after: Place = FRONT,
) -> list[Candidate]:
    """At least the `limit` best tasks in the wanted lanes, in no order, apart from the streams to `avoid`."""
    if floors is None:
        head = connection.rows(_OVERALL, limit=limit, rank=after[0], origin=after[1])
        found = [row for row in head if wants(row[4]) and row[3] not in avoid]
        if len(head) < limit or len(found) == limit:
            return found
    # Others' work stands at the front, or dead entries do, and there may be any amount of either.
    limits = dict.fromkeys(filter(wants, lanes(connection, floors)), limit)
    return fronts(connection, limits, avoid, floors, after)


def fronts(
    connection: Connection,
    limits: Mapping[str, int],
    avoid: set[str],
    floors: IndexFloors | None,
    after: Place = FRONT,
) -> list[Candidate]:
    """So many of the best tasks of each lane."""
    return by_lane(connection, _IN_LANE, limits, avoid, floors, after)


def lock_instead(
    connection: Connection, picks: list[Candidate], avoid: set[str], after: Place
) -> list[Candidate]:
    """As many tasks from the same lanes, in streams that nobody holds, however many rivals are ahead."""
    return by_lane(connection, _NOT_HELD, Counter(pick[4] for pick in picks), avoid, None, after)


def best_of_family(
    connection: Connection, wants: Wants, limit: int, avoid: set[str], root: int
) -> list[Candidate]:
    """The same, among the tasks of the run whose origin is `root`, and of its descendants."""
    found: list[Candidate] = []
    unwanted: set[str] = set()
    for (rank,) in sorted(connection.rows(_FAMILY_RANKS, origin=root)):
        while len(found) < limit:
            rows = connection.rows(
                _OF_FAMILY, rank=rank, origin=root, limit=limit, avoid=list(avoid), unwanted=list(unwanted)
            )
            if others := {row[4] for row in rows if not wants(row[4])}:
                unwanted |= others
            else:
                found += rows
                break
    return found


def any_open(connection: Connection, wants: Wants, avoid: set[str], root: int | None = None) -> bool:
    """Whether a task in the wanted lanes is ready, running or delayed: anywhere, or in one family."""
    statement = _SOME_OPEN if root is None else _SOME_OF_FAMILY
    return _any_wanted(connection, statement, wants, avoid=list(avoid), origin=root)


def any_open_above(connection: Connection, wants: Wants, avoid: set[str], floors: IndexFloors) -> bool:
    """The same for anywhere, but it may miss a task that has changed since the floors were found."""
    if any(wants(entry.lane) and entry.stream not in avoid for entry in floors.running()):
        return True
    if fronts(connection, dict.fromkeys(filter(wants, floors.lanes), 1), avoid, floors):
        return True
    return _any_wanted(connection, _SOME_DELAYED, wants, avoid=list(avoid), floor=floors.due_us["delayed"])


def _any_wanted(connection: Connection, statement: Statement, wants: Wants, **parameters: object) -> bool:
    unwanted: set[str] = set()
    while rows := connection.rows(statement, unwanted=list(unwanted), **parameters):
        if any(wants(lane) for (lane,) in rows):
            return True
        unwanted.update(lane for (lane,) in rows)
    return False


def lanes(connection: Connection, floors: IndexFloors | None = None) -> list[str]:
    """Those that have a ready task."""
    return list(floors.lanes) if floors else [lane for (lane,) in connection.rows(LANES)]


def by_lane(
    connection: Connection,
    statement: Statement,
    limits: Mapping[str, int],
    avoid: set[str],
    floors: IndexFloors | None = None,
    after: Place = FRONT,
) -> list[Candidate]:
    answers = []
    for lane, limit in limits.items():
        # A lane without a floor has no ready task.
        if floor := floors.lanes.get(lane) if floors else FRONT:
            rank, origin = max(after, floor)
            answers.append(
                connection.send(
                    statement, lane=lane, limit=limit, avoid=list(avoid), rank=rank, origin=origin
                )
            )
    connection.wait()
    return [row for answer in answers for row in answer]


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
