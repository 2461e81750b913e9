"""This module finds the ready tasks that should be claimed next, at a cost that does not grow with a queue.

Tasks are ordered by rank, which combines priority and age (see `rules.tasks.set_rank`), then by the age of
their root run, then by their number. Every search follows an index and has a limit.

A lane is a group of a queue's tasks that the same workers can claim.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    CTE,
    BigInteger,
    Column,
    Integer,
    bindparam,
    case,
    false,
    func,
    literal_column,
    select,
    tuple_,
    union_all,
)

from orchestrator.queries.index_scan_bounds import FRONT, IndexFloors, IndexPosition
from orchestrator.rules.state import TaskState
from orchestrator.rules.tasks import lane_and_key_of
from orchestrator.store.assumptions import Assumptions
from orchestrator.store.connection import Connection, QueryResult, Row
from orchestrator.store.statement_builders import (
    Query,
    Statement,
    among,
    constant,
    in_phase,
    leads_with,
    unindexed,
)
from orchestrator.store.tables import EVENTS, TASKS

# Says whether a worker or an agent can take the tasks of a lane.
LaneFilter = Callable[[str], bool]


class ReadyTask(NamedTuple):
    """A `ReadyTask` is the row of a task that can be claimed. The task that should go next sorts first."""

    rank: int
    # The position of the first event of the task's root run.
    origin: int
    task: int
    stream: str
    lane: str
    key: str | None
    urgency: int
    since_us: int

    def order(self) -> tuple[int, int, int]:
        """Returns the fields that decide which of two tasks goes first."""
        return self.rank, self.origin, self.task


ORDER = TASKS.c.rank, TASKS.c.origin, TASKS.c.task
TASK_ROWS = select(*(TASKS.c[name] for name in ReadyTask._fields)).limit(bindparam("limit"))
NOT_AVOIDED = ~among(TASKS.c.stream, "avoid")
# Lanes and keys are matched by a range and not by equality. Only the intended index then gives the order
# that the query asks for, so the planner chooses that index whatever its statistics say.
ONLY_LANE = TASKS.c.lane >= bindparam("lane"), TASKS.c.lane <= bindparam("lane")
_RANK, _ORIGIN = bindparam("rank", type_=BigInteger), bindparam("origin", type_=BigInteger)

# The front of all lanes together, and the front, the back and the length of one lane.
_front_of_all = in_phase(
    TASK_ROWS.where(tuple_(TASKS.c.rank, TASKS.c.origin) > tuple_(_RANK, _ORIGIN)).order_by(*ORDER), "ready"
)
_FRONT_OF_ALL = Query(ReadyTask, _front_of_all)
_front_of_lane = TASK_ROWS.where(
    tuple_(TASKS.c.lane, TASKS.c.rank, TASKS.c.origin) > tuple_(bindparam("lane"), _RANK, _ORIGIN),
    TASKS.c.lane <= bindparam("lane"),
    NOT_AVOIDED,
).order_by(TASKS.c.lane, *ORDER)
_FRONT_OF_LANE = Query(ReadyTask, in_phase(_front_of_lane, "ready", "ready_by_lane"))
_UNLOCKED_IN_LANE = Query(
    ReadyTask,
    in_phase(_front_of_lane, "ready")
    .join_from(TASKS, EVENTS, EVENTS.c.position == TASKS.c.origin)
    .with_for_update(of=EVENTS, key_share=True, skip_locked=True),
)
_BACK_OF_LANE = Query(
    ReadyTask,
    in_phase(TASK_ROWS.where(*ONLY_LANE, NOT_AVOIDED), "ready", "ready_by_lane").order_by(
        *(column.desc() for column in (TASKS.c.lane, *ORDER))
    ),
)
_in_lane = in_phase(select(TASKS.c.lane).where(*ONLY_LANE), "ready", "ready_by_lane").order_by(TASKS.c.lane)
_LENGTH_OF_LANE = Statement(select(func.count()).select_from(_in_lane.limit(bindparam("limit")).subquery()))


def _distinct(column: Column[Any], index: str) -> CTE:
    """Returns a loose index scan for a column's values, which reads one entry per value and not per task."""
    least = in_phase(select(column).order_by(column).limit(1), "ready", index)
    first = select(least.scalar_subquery().label("value")).cte(f"{column.name}s", recursive=True)
    following = least.where(column > first.c.value).correlate(first).scalar_subquery()
    return first.union_all(select(following).where(first.c.value.is_not(None)))


_lanes, _ranks = _distinct(TASKS.c.lane, "ready_by_lane"), _distinct(TASKS.c.rank, "ready")
LANES = Statement(select(_lanes.c.value).where(_lanes.c.value.is_not(None)))

# Locks the runs of the first tasks in some lanes, and passes over the runs that are locked already. It looks
# at a limited number of tasks, since a locked run or another lane may have any number. Locking the task's own
# row makes PostgreSQL check that the task is still ready.
_first = _front_of_all.limit(bindparam("depth")).subquery("first")
_same_task = TASKS.alias("same")
_run_lock, _task_lock = (
    query.with_for_update(key_share=True, skip_locked=True).correlate(_first).exists()
    for query in (
        select(EVENTS.c.position).where(EVENTS.c.position == _first.c.origin),
        select(_same_task.c.task).where(
            _same_task.c.stream == _first.c.stream,
            _same_task.c.task == _first.c.task,
            unindexed(_same_task.c.phase) == constant("ready"),
        ),
    )
)
_LOCK_FIRST = Query(
    ReadyTask,
    select(_first)
    .where(case((~among(_first.c.lane, "lanes"), false()), (_run_lock, _task_lock), else_=false()))
    .limit(bindparam("limit")),
)
_LOCK_DEPTH = 2_048
_BEYOND_DEPTH = Statement(_front_of_all.offset(bindparam("depth")).limit(1))

# These find a row if a ready task comes before a given point: any task, or one outside some lanes.
_is_before = select(
    tuple_(TASKS.c.rank, TASKS.c.origin)
    < tuple_(bindparam("before_rank", type_=BigInteger), bindparam("before_origin", type_=BigInteger))
).limit(literal_column("1"))
_any_before = in_phase(_is_before.order_by(*ORDER), "ready").scalar_subquery()
_first_of_lane_is_before = (
    in_phase(_is_before.where(leads_with(TASKS.c.lane, _lanes.c.value)), "ready", "ready_by_lane")
    .order_by(TASKS.c.lane, *ORDER)
    .correlate(_lanes)
    .scalar_subquery()
)
_ANY_BEFORE = Statement(select(constant("")).where(_any_before))
_ANY_BEFORE_IN_OTHER_LANES = Statement(
    select(_lanes.c.value).where(_any_before, ~among(_lanes.c.value, "ignored"), _first_of_lane_is_before)
)

# The keys of one lane, and the front of one key.
_keyed = TASKS.c.lane == bindparam("lane"), TASKS.c.key.is_not(None)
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
_FRONT_OF_KEY = Query(
    ReadyTask,
    in_phase(TASK_ROWS.where(*_keyed, NOT_AVOIDED), "ready", "ready_by_key")
    .where(TASKS.c.key >= bindparam("key"), TASKS.c.key <= bindparam("key"))
    .order_by(TASKS.c.key, *ORDER),
)

# The ready tasks of one run tree, a rank at a time.
_in_tree = TASKS.c.origin == _ORIGIN
_tree_has_rank = in_phase(select(1).where(TASKS.c.rank == _ranks.c.value, _in_tree), "ready")
_RANKS_OF_TREE = Statement(select(_ranks.c.value).where(_tree_has_rank.exists()))
_FRONT_OF_TREE = Query(
    ReadyTask,
    in_phase(TASK_ROWS.where(TASKS.c.rank == _RANK, _in_tree), "ready")
    .where(NOT_AVOIDED, ~among(TASKS.c.lane, "unwanted"))
    .order_by(TASKS.c.task),
)

# The lanes of some tasks that are ready, running or delayed. Each query covers its phases in one statement,
# because a task could change its phase between two statements and be seen by neither.
_open = select(TASKS.c.lane).where(NOT_AVOIDED, ~among(TASKS.c.lane, "unwanted"))
_has_allowed = in_phase(
    select(1).where(TASKS.c.lane == _lanes.c.value, NOT_AVOIDED), "ready", "ready_by_lane"
)
_SOME_OPEN = Statement(
    union_all(
        *(in_phase(_open, phase) for phase in ("running", "delayed")),
        select(_lanes.c.value).where(~among(_lanes.c.value, "unwanted"), _has_allowed.exists()),
    ).limit(100)
)
_SOME_OPEN_IN_TREE = Statement(
    union_all(
        in_phase(_open.where(_in_tree), "running"),
        in_phase(_open.where(_in_tree, TASKS.c.rank.in_(select(_ranks.c.value))), "ready"),
        in_phase(_open.where(_in_tree), "delayed"),
    ).limit(100)
)
_SOME_DELAYED = Statement(
    in_phase(_open, "delayed")
    .where(TASKS.c.due_us >= bindparam("floor", type_=BigInteger))
    .order_by(TASKS.c.due_us)
    .limit(100)
)


def from_state(stream: str, tree_origin: int, task: TaskState) -> ReadyTask:
    """Returns the row that a ready task in memory will have once it is written to the database."""
    lane, key = lane_and_key_of(task)
    return _FRONT_OF_ALL.make_row(
        (task.rank, tree_origin, task.id, stream, lane, key, task.urgency, task.since_us)
    )


def lanes(connection: Connection, floors: IndexFloors | None = None) -> list[str]:
    """Returns the lanes (groups of tasks that the same workers can claim) that have a ready task."""
    return list(floors.lanes) if floors else [lane for (lane,) in connection.rows(LANES)]


def best(
    connection: Connection,
    wants: LaneFilter,
    limit: int,
    avoid: set[str],
    floors: IndexFloors | None,
    after: IndexPosition = FRONT,
) -> list[ReadyTask]:
    """Returns the `limit` tasks that should be claimed next among those that `wants` accepts.

    It may return more, and returns them in no particular order. It skips the runs whose streams are in
    `avoid`.
    """
    if floors is None:
        front = connection.fetch(_FRONT_OF_ALL, limit=limit, rank=after.rank, origin=after.origin)
        found = [row for row in front if wants(row.lane) and row.stream not in avoid]
        if len(front) < limit or len(found) == limit:
            return found
    # Any number of unwanted tasks or dead index entries may be at the front, so search each lane by itself.
    limits = dict.fromkeys(filter(wants, lanes(connection, floors)), limit)
    return first_in_lanes(connection, limits, avoid, floors, after)


def lock_best(
    connection: Connection, wants: LaneFilter, limit: int, lanes: Sequence[str], after: IndexPosition
) -> tuple[list[ReadyTask], bool] | None:
    """Finds the next `limit` tasks from `after` on, and locks their runs, while other workers do the same.

    This takes one round trip if those tasks are in `lanes`, and otherwise two. Returns the tasks, and whether
    others that `wants` accepts were locked elsewhere. Returns None if `best` must decide, as when the queue
    begins with many tasks that are not wanted.
    """
    depth, shown, start = limit + _LOCK_DEPTH, limit + 16, after._asdict()
    for _ in range(2):
        locked = connection.lock_rows(
            _LOCK_FIRST, lanes=list(lanes), limit=limit, depth=depth if lanes else 0, **start
        )
        if locked is None:
            return None
        # This shows what the other query has passed over, and is long enough to show the end of a short
        # queue.
        front = connection.fetch(_FRONT_OF_ALL, limit=shown, **start)
        found, wanted = locked(), [task for task in front if wants(task.lane)]
        if not (other_lanes := {task.lane for task in wanted}.difference(lanes)):
            break
        lanes = [*lanes, *other_lanes]
    else:
        return None
    # Too few tasks were free. Unless the search has seen them all, more may lie behind.
    if (
        len(found) < limit
        and len(front) == shown
        and (len(wanted) < shown or connection.rows(_BEYOND_DEPTH, depth=depth, **start))
    ):
        return None
    return found, len(found) < min(limit, len(wanted))


def assume_none_before(assumptions: Assumptions, position: IndexPosition, ignored_lanes: list[str]) -> None:
    """Assumes that no ready task comes before `position`, except in `ignored_lanes`."""
    assumptions.add_empty_query(
        _ANY_BEFORE_IN_OTHER_LANES if ignored_lanes else _ANY_BEFORE,
        before_rank=position.rank,
        before_origin=position.origin,
        ignored=ignored_lanes,
    )


def first_in_lane_after_commit(connection: Connection, lane: str, limit: int) -> QueryResult:
    """Reads the first ready tasks of a lane, as `Connection.read_after_commit` reads."""
    return connection.read_after_commit(
        _FRONT_OF_LANE, lane=lane, limit=limit, avoid=[], rank=FRONT.rank, origin=FRONT.origin
    )


def best_in_tree(
    connection: Connection, wants: LaneFilter, limit: int, avoid: set[str], tree_origin: int
) -> list[ReadyTask]:
    """Returns, in order, the next `limit` or more tasks to claim in one root run and its descendants.

    Only the tasks that `wants` accepts count.
    """
    found: list[ReadyTask] = []
    unwanted: set[str] = set()
    for (rank,) in sorted(connection.rows(_RANKS_OF_TREE, origin=tree_origin)):
        while len(found) < limit:
            rows = connection.fetch(
                _FRONT_OF_TREE,
                rank=rank,
                origin=tree_origin,
                limit=limit,
                avoid=list(avoid),
                unwanted=list(unwanted),
            )
            if others := {row.lane for row in rows if not wants(row.lane)}:
                unwanted |= others
            else:
                found += rows
                break
    return found


def first_in_lanes(
    connection: Connection,
    limits: Mapping[str, int],
    avoid: set[str],
    floors: IndexFloors | None,
    after: IndexPosition = FRONT,
) -> list[ReadyTask]:
    """Returns the next tasks to claim in each lane (the tasks that the same workers can claim).

    `limits` names the lanes, and gives the most tasks to return from each.
    """
    rows = _search_lanes(connection, _FRONT_OF_LANE, limits, avoid, floors, after)
    return list(map(_FRONT_OF_LANE.make_row, rows))


def last_in_lanes(connection: Connection, limits: Mapping[str, int], avoid: set[str]) -> list[ReadyTask]:
    """Returns the tasks that would run last in each lane (the tasks that the same workers can claim).

    `limits` names the lanes, and gives the most tasks to return from each.
    """
    return list(map(_BACK_OF_LANE.make_row, _search_lanes(connection, _BACK_OF_LANE, limits, avoid)))


def lock_replacements(
    connection: Connection, tasks: list[ReadyTask], avoid: set[str], after: IndexPosition
) -> list[ReadyTask]:
    """Locks and returns ready tasks to claim instead of `tasks`, skipping runs that others have locked.

    Each replacement comes from the same lane (the tasks that the same workers can claim) as the task that it
    replaces.
    """
    limits = Counter(task.lane for task in tasks)
    rows = _search_lanes(connection, _UNLOCKED_IN_LANE, limits, avoid, None, after)
    return list(map(_UNLOCKED_IN_LANE.make_row, rows))


def lengths(connection: Connection, lanes: list[str], limit: int) -> list[int]:
    """Counts the ready tasks in each lane (the tasks that the same workers can claim), up to `limit`."""
    rows = _search_lanes(connection, _LENGTH_OF_LANE, dict.fromkeys(lanes, limit), set())
    return [length for (length,) in rows]


def keys(connection: Connection, lane: str, after: str, limit: int) -> list[str]:
    """Returns, in order, the fairness keys after `after` with a ready task in one part of a queue."""
    return [key for (key,) in connection.rows(_KEYS, lane=lane, after=after, limit=limit)]


def first_for_keys(
    connection: Connection, lane: str, keys: list[str], limit: int, avoid: set[str]
) -> list[ReadyTask]:
    """Returns the next `limit` tasks of each of these fairness keys, in one part of a queue (`lane`)."""
    results = [
        connection.fetch_later(_FRONT_OF_KEY, lane=lane, key=key, limit=limit, avoid=list(avoid))
        for key in keys
    ]
    connection.wait()
    return [row for rows in results for row in rows()]


def any_open(
    connection: Connection, wants: LaneFilter, avoid: set[str], tree_origin: int | None = None
) -> bool:
    """Returns whether any task that `wants` accepts is ready, running or delayed.

    With `tree_origin`, it searches only the root run that began at that log position, and its descendants.
    """
    statement = _SOME_OPEN if tree_origin is None else _SOME_OPEN_IN_TREE
    return _any_wanted(connection, statement, wants, avoid=list(avoid), origin=tree_origin)


def any_open_above_floors(
    connection: Connection, wants: LaneFilter, avoid: set[str], floors: IndexFloors
) -> bool:
    """Returns whether any task that `wants` accepts is ready, running or delayed.

    It skips dead index entries by starting at `floors`, so it can miss a task that has changed since `floors`
    was last updated.
    """
    if any(wants(entry.lane) and entry.stream not in avoid for entry in floors.running()):
        return True
    if first_in_lanes(connection, dict.fromkeys(filter(wants, floors.lanes), 1), avoid, floors):
        return True
    return _any_wanted(connection, _SOME_DELAYED, wants, avoid=list(avoid), floor=floors.due_us["delayed"])


def _any_wanted(
    connection: Connection, statement: Statement, wants: LaneFilter, **parameters: object
) -> bool:
    unwanted: set[str] = set()
    while rows := connection.rows(statement, unwanted=list(unwanted), **parameters):
        if any(wants(lane) for (lane,) in rows):
            return True
        unwanted.update(lane for (lane,) in rows)
    return False


def _search_lanes(
    connection: Connection,
    statement: Statement,
    limits: Mapping[str, int],
    avoid: set[str],
    floors: IndexFloors | None = None,
    after: IndexPosition = FRONT,
) -> list[Row]:
    """Runs `statement` once for each lane (the tasks that the same workers can claim), in one round trip."""
    results = []
    for lane, limit in limits.items():
        # A lane without a floor has no ready task.
        if floor := floors.lanes.get(lane) if floors else FRONT:
            rank, origin = max(after, floor)
            results.append(
                connection.send(
                    statement, lane=lane, limit=limit, avoid=list(avoid), rank=rank, origin=origin
                )
            )
    connection.wait()
    return [row for rows in results for row in rows]
