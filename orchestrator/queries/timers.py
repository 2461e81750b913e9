"""This module finds what is due: delays, waits, expired leases, schedules, voting deadlines, outbox work."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Select, bindparam, func, literal_column, or_, select

from orchestrator.queries.index_scan_bounds import IndexFloors
from orchestrator.rules.claims import ExpireClaim
from orchestrator.rules.waits import WakeTask
from orchestrator.store import heartbeats, outbox
from orchestrator.store.connection import Connection, Row
from orchestrator.store.heartbeats import RENEWAL_OF_TASK
from orchestrator.store.statement_builders import S, Statement, among, in_phase, indexed
from orchestrator.store.tables import DECISIONS, LEASES, REGISTERS, TASKS, WORKERS

# Decisions and outbox entries come in smaller batches, because each takes round trips of its own.
_BATCH_SIZES = {"claims": 1_000, "delays": 1_000, "waits": 1_000, "decisions": 50, "outbox": 50}
# Once this many claims have been renewed, they are checked only when the first of them may expire, or
# after `_RECHECK_US`.
_MANY_RENEWED = 32
_RECHECK_US = 1_000_000

_NOW = bindparam("now_us", type_=BigInteger)
_IS_DUE = (TASKS.c.due_us <= _NOW, ~among(TASKS.c.stream, "avoid"))
_CHECKED = bindparam("checked_us", type_=BigInteger)
_UNCHECKED = TASKS.c.due_us > _CHECKED
_RENEWED = (
    indexed(select(LEASES.c.deadline_us), LEASES, "by_deadline")
    .where(literal_column("0") == _CHECKED, LEASES.c.deadline_us > _NOW)
    .order_by(LEASES.c.deadline_us)
)
_WITH_RENEWAL = TASKS.outerjoin(LEASES, RENEWAL_OF_TASK)
DUE_DECISIONS = (
    indexed(select(DECISIONS.c.stream), DECISIONS, "due")
    .where(DECISIONS.c.due_us <= _NOW, ~among(DECISIONS.c.stream, "avoid"))
    .order_by(DECISIONS.c.due_us)
)


def _next(column: ColumnElement[Any]) -> Select[Any]:
    return select(column).where(column > _NOW).order_by(column).limit(1)


def _statements(**bounds: ColumnElement[bool]) -> tuple[Statement, dict[str, Statement]]:
    """Returns a query that summarises the due timers, and a query that lists those of each kind.

    The summary's one row says which kinds have due timers, when the next timers are due, and whether many
    leases have been renewed. Usually nothing is due, so only the summary is sent. `bounds`, if given, are
    conditions that skip the dead entries at the front of each index.
    """

    def of(phase: str, query: S) -> S:
        return in_phase(query.where(bounds[phase]) if bounds else query, phase)

    delays, waits = (
        of(phase, select(TASKS.c.stream, TASKS.c.task)).where(*_IS_DUE).order_by(TASKS.c.due_us)
        for phase in ("delayed", "waiting")
    )
    claims = (
        of("running", select(TASKS.c.stream, TASKS.c.task, TASKS.c.fence, LEASES.c.deadline_us))
        .select_from(_WITH_RENEWAL)
        .where(*_IS_DUE, _UNCHECKED)
        .where(or_(TASKS.c.revoke_us <= _NOW, func.coalesce(LEASES.c.deadline_us, 0) <= _NOW))
    )
    searches: dict[str, Select[*tuple[Any, ...]]] = {
        "claims": claims,
        "delays": delays,
        "waits": waits,
        "decisions": DUE_DECISIONS,
        "outbox": outbox.PENDING,
        "schedules": select(REGISTERS.c.stream)
        .where(REGISTERS.c.due_us <= _NOW)
        .order_by(REGISTERS.c.due_us),
        "workers": heartbeats.LAPSED.where(bounds["workers"]) if bounds else heartbeats.LAPSED,
    }
    next_times = (
        *(of(phase, _next(TASKS.c.due_us)) for phase in ("delayed", "waiting", "running")),
        _next(REGISTERS.c.due_us),
        indexed(_next(DECISIONS.c.due_us), DECISIONS, "due"),
        heartbeats.only_present(_next(WORKERS.c.deadline_us)),
        of("running", select(func.min(TASKS.c.revoke_us))).where(
            *_IS_DUE, _UNCHECKED, TASKS.c.revoke_us > _NOW
        ),
        _RENEWED.limit(1),
    )
    summary = select(
        *(query.order_by(None).exists() for query in searches.values()),
        *(query.scalar_subquery() for query in next_times),
        _RENEWED.limit(1).offset(_MANY_RENEWED - 1).scalar_subquery(),
    )
    return Statement(summary), {
        kind: Statement(query.limit(_BATCH_SIZES.get(kind))) for kind, query in searches.items()
    }


_FROM_FRONT = _statements()
_FROM_FLOORS = _statements(
    delayed=TASKS.c.due_us >= bindparam("delayed_us", type_=BigInteger),
    waiting=TASKS.c.due_us >= bindparam("waiting_us", type_=BigInteger),
    running=among(TASKS.c.due_us, "running_us"),
    workers=WORKERS.c.deadline_us >= bindparam("workers_us", type_=BigInteger),
)
_CLAIMS_OF_WORKER = Statement(
    in_phase(select(TASKS.c.stream, TASKS.c.task, TASKS.c.fence), "running").where(
        TASKS.c.owner == bindparam("worker")
    )
)


class LeaseCheck(NamedTuple):
    """A `LeaseCheck` lets a search for expired leases skip those that an earlier search found renewed.

    At `at_us`, every claim that had outlived its first lease had been renewed, and none of those claims ends
    before `next_us`.
    """

    at_us: int
    next_us: int


class TimerCommand(NamedTuple):
    """A `TimerCommand` is the command that a due timer sends to the run with this stream."""

    stream: str
    command: WakeTask | ExpireClaim


class DueTimers(NamedTuple):
    """`DueTimers` lists one batch of everything that is due, and says when to search again."""

    # The expired claims come first, and then the delays and the waits.
    commands: list[TimerCommand]
    # The streams of the decisions that are due and of the outbox's work, each with its outbox entries.
    deferred_work: dict[str, list[str]]
    schedules: list[str]
    silent_workers: list[str]
    # Whether the batch was full, so that more may be due already.
    more: bool
    # Nothing outside this batch falls due before this time.
    next_us: int | None
    # Pass this to the next call of `due`.
    checked: LeaseCheck | None


def due(
    connection: Connection,
    now_us: int,
    avoid: set[str],
    floors: IndexFloors | None = None,
    checked: LeaseCheck | None = None,
) -> DueTimers:
    """Returns a batch of the timers that are due, except those of the streams in `avoid`."""
    summary, searches = _FROM_FLOORS if floors else _FROM_FRONT
    checked = _if_still_valid(checked, now_us)
    parameters = _parameters(now_us, avoid, checked) | (floors.parameters() if floors else {})
    [row] = connection.rows(summary, **parameters)
    found = {
        kind: connection.send(statement, **parameters) if is_needed else []
        for (kind, statement), is_needed in zip(searches.items(), row, strict=False)
    }
    if any(row[: len(searches)]):
        connection.wait()
    if floors and not found["workers"]:
        floors.workers_us = now_us
    return _due_timers(row, found, now_us, checked)


def due_after_commit(
    connection: Connection, now_us: int, avoid: set[str], checked: LeaseCheck | None
) -> Callable[[], DueTimers | None]:
    """Queues a check for due timers, and returns a function that gives its result after the commit.

    The result says when the next timer is due. It is None unless the check has shown that none is due now.
    """
    (summary, searches), checked = _FROM_FRONT, _if_still_valid(checked, now_us)
    rows = connection.read_after_commit(summary, **_parameters(now_us, avoid, checked))

    def result() -> DueTimers | None:
        if not rows.done or any(rows[0][: len(searches)]):
            return None
        return _due_timers(rows[0], {kind: [] for kind in searches}, now_us, checked)

    return result


def _if_still_valid(checked: LeaseCheck | None, now_us: int) -> LeaseCheck | None:
    is_valid = checked and checked.at_us <= now_us < min(checked.next_us, checked.at_us + _RECHECK_US)
    return checked if is_valid else None


def _parameters(now_us: int, avoid: set[str], checked: LeaseCheck | None) -> dict[str, object]:
    return {"now_us": now_us, "avoid": list(avoid), "checked_us": checked.at_us if checked else 0}


def _due_timers(
    summary: Row, found: dict[str, list[Row]], now_us: int, checked: LeaseCheck | None
) -> DueTimers:
    """Builds the result of a search for due timers, from its summary's row and the rows of each kind."""
    *next_times, next_revoke_us, next_renewed_us, many_renewed = summary[len(found) :]
    commands = [
        TimerCommand(stream, ExpireClaim(task, fence, renewed_us))
        for stream, task, fence, renewed_us in found["claims"]
    ]
    commands += [TimerCommand(stream, WakeTask(task)) for stream, task in (*found["delays"], *found["waits"])]
    # The claims that this call has skipped may have changed, so they must be checked again soon.
    recheck_us = checked and min(checked.next_us, checked.at_us + _RECHECK_US)
    if many_renewed and not found["claims"]:
        checked = LeaseCheck(now_us, min(filter(None, (next_revoke_us, next_renewed_us))))
    return DueTimers(
        commands=commands,
        deferred_work={stream: list[str]() for (stream,) in found["decisions"]}
        | outbox.by_stream(found["outbox"]),
        schedules=[stream for (stream,) in found["schedules"]],
        silent_workers=[name for (name,) in found["workers"]],
        more=any(len(found[kind]) == limit for kind, limit in _BATCH_SIZES.items()),
        next_us=min(filter(None, (*next_times, next_revoke_us, next_renewed_us, recheck_us)), default=None),
        checked=checked,
    )


def claims_of(connection: Connection, worker: str) -> list[Row]:
    """Returns the run's stream, the task's id and the fencing token of each claim that a worker holds."""
    return connection.rows(_CLAIMS_OF_WORKER, worker=worker)
