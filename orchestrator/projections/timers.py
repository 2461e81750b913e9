"""Finds the delays, waits, schedules and decisions that are due, and the leases that seem overdue."""

from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Select, bindparam, func, or_, select

from orchestrator.projections.decisions import queries
from orchestrator.rules.commands import Expire, Wake
from orchestrator.store import heartbeats, reminders
from orchestrator.store.connection import Connection, Row
from orchestrator.store.leases import RENEWAL_OF_TASK
from orchestrator.store.statements import Statement, among, in_phase, indexed
from orchestrator.store.tables import DECISIONS, LEASES, REGISTERS, TASKS, WORKERS

_BATCH = 1_000
# Each of these has round trips of its own.
_FEW = 50

_NOW = bindparam("now_us", type_=BigInteger)
_PASSED = (TASKS.c.due_us <= _NOW, ~among(TASKS.c.stream, "avoid"))
_WITH_RENEWAL = TASKS.outerjoin(LEASES, RENEWAL_OF_TASK)


def _next(column: ColumnElement[Any]) -> Select[Any]:
    return select(column).where(column > _NOW).order_by(column).limit(1)


_delays, _waits = (
    in_phase(select(TASKS.c.stream, TASKS.c.task), phase).where(*_PASSED).order_by(TASKS.c.due_us)
    for phase in ("delayed", "waiting")
)
_claims = (
    in_phase(select(TASKS.c.stream, TASKS.c.task, TASKS.c.fence, LEASES.c.deadline_us), "running")
    .select_from(_WITH_RENEWAL)
    .where(*_PASSED, or_(TASKS.c.revoke_us <= _NOW, func.coalesce(LEASES.c.deadline_us, 0) <= _NOW))
)
_schedules = select(REGISTERS.c.stream).where(REGISTERS.c.due_us <= _NOW).order_by(REGISTERS.c.due_us)
_QUERIES = (
    *(query.limit(_BATCH) for query in (_claims, _delays, _waits)),
    *(query.limit(_FEW) for query in (queries.DUE, reminders.PENDING)),
    _schedules,
    heartbeats.LAPSED,
)
_DUE = list(map(Statement, _QUERIES))
_next_times = (
    *(in_phase(_next(TASKS.c.due_us), phase) for phase in ("delayed", "waiting", "running")),
    _next(REGISTERS.c.due_us),
    indexed(_next(DECISIONS.c.due_us), DECISIONS, "due"),
    heartbeats.present(_next(WORKERS.c.deadline_us)),
    in_phase(select(func.min(TASKS.c.revoke_us)), "running").where(*_PASSED, TASKS.c.revoke_us > _NOW),
    select(func.min(LEASES.c.deadline_us)).where(LEASES.c.deadline_us > _NOW),
)
# Mostly nothing is due, and this is the only statement: which of `_DUE` have rows, and the next times.
_OUTLOOK = Statement(
    select(
        *(query.order_by(None).limit(None).exists() for query in _QUERIES),
        *(query.scalar_subquery() for query in _next_times),
    )
)

_HELD = Statement(
    in_phase(select(TASKS.c.stream, TASKS.c.task, TASKS.c.fence), "running").where(
        TASKS.c.owner == bindparam("worker")
    )
)


class Due(NamedTuple):
    """Commands by stream. `more`: the batch was full, so ask again. No other falls due before `next_us`.

    `topics` are the decisions that are due and the streams that have reminders, each with those tokens.
    """

    commands: list[tuple[str, Wake | Expire]]
    topics: dict[str, list[str]]
    schedules: list[Row]
    silent_workers: list[Row]
    more: bool
    next_us: int | None


def due(connection: Connection, now_us: int, avoid: set[str]) -> Due:
    [outlook] = connection.rows(_OUTLOOK, now_us=now_us, avoid=list(avoid))
    claims, delays, waits, decisions, reminded, schedules, silent = [
        connection.send(statement, now_us=now_us, avoid=list(avoid)) if has_rows else []
        for statement, has_rows in zip(_DUE, outlook, strict=False)
    ]
    if any(outlook[: len(_DUE)]):
        connection.wait()
    commands: list[tuple[str, Wake | Expire]] = [(stream, Expire(*claim)) for stream, *claim in claims]
    commands += [(stream, Wake(task)) for stream, task in (*delays, *waits)]
    more = _BATCH in (len(claims), len(delays), len(waits)) or _FEW in (len(decisions), len(reminded))
    topics = {stream: list[str]() for (stream,) in decisions} | reminders.by_stream(reminded)
    next_us = min(filter(None, outlook[len(_DUE) :]), default=None)
    return Due(commands, topics, schedules, silent, more, next_us)


def held_by(connection: Connection, worker: str) -> list[Row]:
    """The stream, task and fence of each of its claims."""
    return connection.rows(_HELD, worker=worker)
