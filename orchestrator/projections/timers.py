"""Finds the delays, waits and schedules that are due, and the claims that seem overdue."""

from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Select, bindparam, func, or_, select

from orchestrator.rules.commands import Expire, Wake
from orchestrator.store.connection import Connection, Row
from orchestrator.store.leases import RENEWAL_OF_TASK
from orchestrator.store.statements import Statement, among, in_phase
from orchestrator.store.tables import LEASES, REGISTERS, TASKS

_BATCH = 1_000

_NOW = bindparam("now_us", type_=BigInteger)
_PASSED = (TASKS.c.due_us <= _NOW, ~among(TASKS.c.stream, "avoid"))
_WITH_RENEWAL = TASKS.outerjoin(LEASES, RENEWAL_OF_TASK)


def _next(column: ColumnElement[Any]) -> Select[Any]:
    return select(column).where(column > _NOW).order_by(column).limit(1)


_WAKE, _END_WAIT = (
    Statement(
        in_phase(select(TASKS.c.stream, TASKS.c.task), phase)
        .where(*_PASSED)
        .order_by(TASKS.c.due_us)
        .limit(_BATCH)
    )
    for phase in ("delayed", "waiting")
)
_FIRE = Statement(select(REGISTERS).where(REGISTERS.c.due_us <= _NOW).order_by(REGISTERS.c.due_us))
_EXPIRE = Statement(
    in_phase(select(TASKS.c.stream, TASKS.c.task, TASKS.c.fence, LEASES.c.deadline_us), "running")
    .select_from(_WITH_RENEWAL)
    .where(*_PASSED, or_(TASKS.c.revoke_us <= _NOW, func.coalesce(LEASES.c.deadline_us, 0) <= _NOW))
    .limit(_BATCH)
)
_EARLIEST = Statement(
    select(
        *(
            query.scalar_subquery()
            for query in (
                in_phase(_next(TASKS.c.due_us), "delayed"),
                in_phase(_next(TASKS.c.due_us), "waiting"),
                in_phase(_next(TASKS.c.due_us), "running"),
                _next(REGISTERS.c.due_us),
                in_phase(select(func.min(TASKS.c.revoke_us)), "running").where(
                    *_PASSED, TASKS.c.revoke_us > _NOW
                ),
                select(func.min(LEASES.c.deadline_us)).where(LEASES.c.deadline_us > _NOW),
            )
        )
    )
)


class Due(NamedTuple):
    """Commands by stream. `more`: the batch was full, so ask again. No other falls due before `next_us`."""

    commands: list[tuple[str, Wake | Expire]]
    schedules: list[Row]
    more: bool
    next_us: int | None


def due(connection: Connection, now_us: int, avoid: set[str]) -> Due:
    wake, waits, expire, schedules, earliest = [
        connection.send(statement, now_us=now_us, avoid=list(avoid))
        for statement in (_WAKE, _END_WAIT, _EXPIRE, _FIRE, _EARLIEST)
    ]
    connection.wait()
    commands: list[tuple[str, Wake | Expire]] = [(stream, Expire(*claim)) for stream, *claim in expire]
    commands += [(stream, Wake(task)) for stream, task in (*wake, *waits)]
    more = _BATCH in (len(wake), len(waits), len(expire))
    return Due(commands, schedules, more, min(filter(None, earliest[0]), default=None))
