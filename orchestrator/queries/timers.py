"""Finds the delays, waits, schedules and decisions that are due, and the leases that seem overdue."""

from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Select, bindparam, func, literal_column, or_, select

from orchestrator.coordination.decisions import queries as decision_queries
from orchestrator.queries.index_floors import IndexFloors
from orchestrator.rules.commands import ExpireClaim, WakeTask
from orchestrator.store import heartbeats, outbox
from orchestrator.store.connection import Connection, Row
from orchestrator.store.leases import RENEWAL_OF_TASK
from orchestrator.store.statements import S, Statement, among, in_phase, indexed
from orchestrator.store.tables import DECISIONS, LEASES, REGISTERS, TASKS, WORKERS

_BATCH = 1_000
# Each of these has round trips of its own.
_FEW = 50
# Where this many claims have been renewed, all are checked only when the first may end, or after this long.
_MANY_RENEWED = 32
_RECHECK_US = 1_000_000

_NOW = bindparam("now_us", type_=BigInteger)
_PASSED = (TASKS.c.due_us <= _NOW, ~among(TASKS.c.stream, "avoid"))
_CHECKED = bindparam("checked_us", type_=BigInteger)
_UNCHECKED = TASKS.c.due_us > _CHECKED
_RENEWED = (
    indexed(select(LEASES.c.deadline_us), LEASES, "by_deadline")
    .where(literal_column("0") == _CHECKED, LEASES.c.deadline_us > _NOW)
    .order_by(LEASES.c.deadline_us)
)
_WITH_RENEWAL = TASKS.outerjoin(LEASES, RENEWAL_OF_TASK)


def _next(column: ColumnElement[Any]) -> Select[Any]:
    return select(column).where(column > _NOW).order_by(column).limit(1)


def _statements(**bounds: ColumnElement[bool]) -> tuple[Statement, list[Statement]]:
    """The outlook, and a search for each kind of timer. `bounds` narrow the workers, and each phase.

    Mostly nothing is due, and the outlook is the only one sent: which searches have rows, the next times,
    and whether many claims have been renewed.
    """

    def of(phase: str, query: S) -> S:
        return in_phase(query.where(bounds[phase]) if bounds else query, phase)

    delays, waits = (
        of(phase, select(TASKS.c.stream, TASKS.c.task)).where(*_PASSED).order_by(TASKS.c.due_us)
        for phase in ("delayed", "waiting")
    )
    claims = (
        of("running", select(TASKS.c.stream, TASKS.c.task, TASKS.c.fence, LEASES.c.deadline_us))
        .select_from(_WITH_RENEWAL)
        .where(*_PASSED, _UNCHECKED)
        .where(or_(TASKS.c.revoke_us <= _NOW, func.coalesce(LEASES.c.deadline_us, 0) <= _NOW))
    )
    searches = (
        *(query.limit(_BATCH) for query in (claims, delays, waits)),
        *(query.limit(_FEW) for query in (decision_queries.DUE, outbox.PENDING)),
        select(REGISTERS.c.stream).where(REGISTERS.c.due_us <= _NOW).order_by(REGISTERS.c.due_us),
        heartbeats.LAPSED.where(bounds["workers"]) if bounds else heartbeats.LAPSED,
    )
    next_times = (
        *(of(phase, _next(TASKS.c.due_us)) for phase in ("delayed", "waiting", "running")),
        _next(REGISTERS.c.due_us),
        indexed(_next(DECISIONS.c.due_us), DECISIONS, "due"),
        heartbeats.present(_next(WORKERS.c.deadline_us)),
        of("running", select(func.min(TASKS.c.revoke_us))).where(
            *_PASSED, _UNCHECKED, TASKS.c.revoke_us > _NOW
        ),
        _RENEWED.limit(1),
    )
    outlook = select(
        *(query.order_by(None).limit(None).exists() for query in searches),
        *(query.scalar_subquery() for query in next_times),
        _RENEWED.limit(1).offset(_MANY_RENEWED - 1).scalar_subquery(),
    )
    return Statement(outlook), list(map(Statement, searches))


_FROM_FRONT = _statements()
_FROM_FLOORS = _statements(
    delayed=TASKS.c.due_us >= bindparam("delayed_us", type_=BigInteger),
    waiting=TASKS.c.due_us >= bindparam("waiting_us", type_=BigInteger),
    running=among(TASKS.c.due_us, "running_us"),
    workers=WORKERS.c.deadline_us >= bindparam("workers_us", type_=BigInteger),
)
_HELD = Statement(
    in_phase(select(TASKS.c.stream, TASKS.c.task, TASKS.c.fence), "running").where(
        TASKS.c.owner == bindparam("worker")
    )
)


class LeaseCheck(NamedTuple):
    """At `at_us`, the claims past their first lease were all renewed. None ends before `next_us`."""

    at_us: int
    next_us: int


class DueTimers(NamedTuple):
    """Commands by stream. `more`: the batch was full, so ask again. No other falls due before `next_us`.

    `topics` are the decisions that are due and the streams that have reminders, each with those tokens.
    Given `checked`, the next call can pass over the renewed claims.
    """

    commands: list[tuple[str, WakeTask | ExpireClaim]]
    topics: dict[str, list[str]]
    schedules: list[Row]
    silent_workers: list[Row]
    more: bool
    next_us: int | None
    checked: LeaseCheck | None


def due(
    connection: Connection,
    now_us: int,
    avoid: set[str],
    floors: IndexFloors | None = None,
    checked: LeaseCheck | None = None,
) -> DueTimers:
    if checked and not checked.at_us <= now_us < min(checked.next_us, checked.at_us + _RECHECK_US):
        checked = None
    glance, searches = _FROM_FLOORS if floors else _FROM_FRONT
    given = {"now_us": now_us, "avoid": list(avoid), "checked_us": checked.at_us if checked else 0}
    given |= floors.parameters() if floors else {}
    [(*outlook, many_renewed)] = connection.rows(glance, **given)
    claims, delays, waits, decisions, reminded, schedules, silent = [
        connection.send(statement, **given) if has_rows else []
        for statement, has_rows in zip(searches, outlook, strict=False)
    ]
    if any(outlook[: len(searches)]):
        connection.wait()
    commands: list[tuple[str, WakeTask | ExpireClaim]] = [
        (stream, ExpireClaim(*claim)) for stream, *claim in claims
    ]
    commands += [(stream, WakeTask(task)) for stream, task in (*delays, *waits)]
    more = _BATCH in (len(claims), len(delays), len(waits)) or _FEW in (len(decisions), len(reminded))
    topics = {stream: list[str]() for (stream,) in decisions} | outbox.by_stream(reminded)
    if floors and not silent:
        floors.workers_us = now_us
    # What this call has passed over may have changed, so it must be looked at soon.
    recheck_us = checked and min(checked.next_us, checked.at_us + _RECHECK_US)
    if many_renewed and not claims:
        checked = LeaseCheck(now_us, min(filter(None, outlook[-2:])))
    next_us = min(filter(None, [*outlook[len(searches) :], recheck_us]), default=None)
    return DueTimers(commands, topics, schedules, silent, more, next_us, checked)


def held_by(connection: Connection, worker: str) -> list[Row]:
    """The stream, task and fence of each of its claims."""
    return connection.rows(_HELD, worker=worker)
