"""This module reads from the log what a failed attempt has spent, which the state of its run forgets."""

from sqlalchemy import bindparam, select

from orchestrator.events.decoding import decode
from orchestrator.events.envelope import Record
from orchestrator.events.types import Spent, TaskClaimed
from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Query, Statement, constant, has_text
from orchestrator.store.tables import EVENTS

_WITH_KEY = Statement(
    select(EVENTS.c.version)
    .where(
        EVENTS.c.stream == bindparam("run"),
        EVENTS.c.version > bindparam("after"),
        EVENTS.c.type == constant(Spent.__name__),
        has_text(EVENTS.c.data, bindparam("field", type_=EVENTS.c.data.type)),
    )
    .limit(1)
)
_LATEST_OF_TASK = Query(
    Record,
    select(EVENTS)
    .where(
        EVENTS.c.stream == bindparam("run"),
        EVENTS.c.version < bindparam("before"),
        EVENTS.c.type.in_([constant(Spent.__name__), constant(TaskClaimed.__name__)]),
        has_text(EVENTS.c.data, bindparam("field", type_=EVENTS.c.data.type)),
    )
    .order_by(EVENTS.c.version.desc())
    .limit(100),
)


def has_key(connection: Connection, stream: str, after: int, key: str) -> bool:
    """Returns whether a run has counted spending with this key since the version `after`.

    The key must have no character that JSON escapes.
    """
    return bool(connection.rows(_WITH_KEY, run=stream, after=after, field=f'"key":"{key}"'))


def of_previous_claim(connection: Connection, stream: str, task: int, before: int) -> list[Spent]:
    """Returns a task's last spendings between its claim of the version `before` and the claim before that.

    The latest comes first.
    """
    found = []
    for record in connection.fetch(_LATEST_OF_TASK, run=stream, before=before, field=f'"task":{task},'):
        if not isinstance(event := decode(record), Spent):
            break
        found.append(event)
    return found
