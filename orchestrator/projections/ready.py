"""Finds the best ready tasks, at a cost that does not grow with how many wait."""

from collections import Counter
from collections.abc import Callable

from sqlalchemy import BigInteger, Integer, bindparam, select, tuple_, union_all

from orchestrator.limits import MAX_COUNT
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, among, in_phase
from orchestrator.store.tables import EVENTS, TASKS

Wants = Callable[[str], bool]
# (rank, origin, task, stream, lane), so the best sorts first.
Candidate = tuple[int, int, int, str, str]
# (rank, origin): a search that begins after this passes over a whole run at once.
Place = tuple[int, int]

_FRONT = (-MAX_COUNT, 0)

_ORDER = TASKS.c.rank, TASKS.c.origin, TASKS.c.task
_AFTER = bindparam("rank", type_=Integer), bindparam("origin", type_=BigInteger)
_BEST = select(*_ORDER, TASKS.c.stream, TASKS.c.lane).limit(bindparam("limit"))
_ALLOWED = ~among(TASKS.c.stream, "avoid")
_OVERALL = Statement(in_phase(_BEST.where(tuple_(*_ORDER[:2]) > tuple_(*_AFTER)).order_by(*_ORDER), "ready"))
# The lane as a range, not an equality: only its own index then gives this order, whatever the statistics say.
_in_lane = _BEST.where(
    tuple_(TASKS.c.lane, *_ORDER[:2]) > tuple_(bindparam("lane"), *_AFTER),
    TASKS.c.lane <= bindparam("lane"),
    _ALLOWED,
).order_by(TASKS.c.lane, *_ORDER)
_IN_LANE = Statement(in_phase(_in_lane, "ready", "ready_by_lane"))
_NOT_HELD = Statement(
    in_phase(_in_lane, "ready")
    .join_from(TASKS, EVENTS, EVENTS.c.position == TASKS.c.origin)
    .with_for_update(of=EVENTS, key_share=True, skip_locked=True)
)
# A loose index scan: one search for each lane, not one row for each task.
_least = in_phase(select(TASKS.c.lane).order_by(TASKS.c.lane).limit(1), "ready", "ready_by_lane")
_first = select(_least.scalar_subquery().label("lane")).cte("lanes", recursive=True)
_next = _least.where(TASKS.c.lane > _first.c.lane).correlate(_first).scalar_subquery()
_lanes = _first.union_all(select(_next).where(_first.c.lane.is_not(None)))
_LANES = Statement(select(_lanes.c.lane).where(_lanes.c.lane.is_not(None)))

_open = select(TASKS.c.lane).where(_ALLOWED, ~among(TASKS.c.lane, "unwanted"))
_has_allowed = in_phase(select(1).where(TASKS.c.lane == _lanes.c.lane, _ALLOWED), "ready", "ready_by_lane")
# One statement, or a task could move from one phase to another between two of them, and be seen by neither.
_SOME_OPEN = Statement(
    union_all(
        *(in_phase(_open, phase) for phase in ("running", "delayed")),
        select(_lanes.c.lane).where(~among(_lanes.c.lane, "unwanted"), _has_allowed.exists()),
    ).limit(100)
)


def best(
    connection: Connection, wants: Wants, limit: int, avoid: set[str], after: Place = _FRONT
) -> list[Candidate]:
    """At least the `limit` best tasks in the wanted lanes, in no order, apart from the streams to `avoid`."""
    head = connection.rows(_OVERALL, limit=limit, rank=after[0], origin=after[1])
    found = [row for row in head if wants(row[4]) and row[3] not in avoid]
    if len(head) < limit or len(found) == limit:
        return found
    # Others' work stands at the front, and there may be any amount of it.
    return _by_lane(
        connection, _IN_LANE, dict.fromkeys(filter(wants, lanes(connection)), limit), avoid, after
    )


def lock_instead(
    connection: Connection, picks: list[Candidate], avoid: set[str], after: Place
) -> list[Candidate]:
    """As many tasks from the same lanes, in streams that nobody holds, however many rivals are ahead."""
    return _by_lane(connection, _NOT_HELD, Counter(pick[4] for pick in picks), avoid, after)


def any_open(connection: Connection, wants: Wants, avoid: set[str]) -> bool:
    """Whether a task in the wanted lanes is ready, running or delayed."""
    unwanted: set[str] = set()
    while rows := connection.rows(_SOME_OPEN, avoid=list(avoid), unwanted=list(unwanted)):
        if any(wants(lane) for (lane,) in rows):
            return True
        unwanted.update(lane for (lane,) in rows)
    return False


def lanes(connection: Connection) -> list[str]:
    """Those that have a ready task."""
    return [lane for (lane,) in connection.rows(_LANES)]


def _by_lane(
    connection: Connection, statement: Statement, limits: dict[str, int], avoid: set[str], after: Place
) -> list[Candidate]:
    answers = [
        connection.send(statement, lane=lane, limit=limit, avoid=list(avoid), rank=after[0], origin=after[1])
        for lane, limit in limits.items()
    ]
    connection.wait()
    return [row for answer in answers for row in answer]
