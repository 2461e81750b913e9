"""Lease renewals and progress figures. They are not events: losing one costs at most an early expiry."""

from sqlalchemy import and_, bindparam, exists

from orchestrator.store.connection import Connection
from orchestrator.store.statements import Insert, Statement, constant, delete_unless_held
from orchestrator.store.tables import LEASES, TASKS

RENEWALS_PER_LEASE = 3
RENEWAL_OF_TASK = and_(LEASES.c.stream == TASKS.c.stream, LEASES.c.fence == TASKS.c.fence)

_RENEW = Insert(LEASES, replace=("deadline_us", "progress"))
_TIDY = Statement(
    delete_unless_held(
        LEASES,
        LEASES.c.deadline_us < bindparam("now_us"),
        ~exists().where(RENEWAL_OF_TASK, TASKS.c.phase == constant("running")),
    )
)


def renew(connection: Connection, renewals: list[tuple[str, int, int, str | None]], now_us: int) -> None:
    """Takes (stream, fence, deadline, progress) rows, and drops those of claims that are over."""
    connection.insert(_RENEW, renewals)
    connection.send(_TIDY, now_us=now_us)
