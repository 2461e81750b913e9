"""This module wakes the tasks that wait for a shared fact (a versioned value) or a group decision.

A wait begins under the lock of its fact or decision. So either the task sees a write before it waits, or the
writer sees the waiting task. If the writer cannot wake all the tasks at once, it leaves an outbox entry for
the rest.
"""

from typing import NamedTuple

from sqlalchemy import bindparam, select

from orchestrator.engine.projector import awaited_stream, awaits_entry
from orchestrator.engine.run_stream import Stream
from orchestrator.engine.transaction import Transaction
from orchestrator.events.envelope import DECISION_PREFIX
from orchestrator.rules.waits import NotifyWaiter
from orchestrator.store import log, outbox
from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Query, in_phase
from orchestrator.store.tables import TASKS

# One transaction wakes at most this many tasks, so that a write's cost does not grow with their number.
_BATCH = 250


class WaitingTask(NamedTuple):
    """A `WaitingTask` is the row of a task that waits for a shared value or a group decision to change."""

    stream: str
    task: int
    origin: int
    lane: str


_WAITING = Query(
    WaitingTask,
    in_phase(select(TASKS.c.stream, TASKS.c.task, TASKS.c.origin, TASKS.c.lane), "waiting", "waiting_for")
    .where(TASKS.c.awaits >= bindparam("low"), TASKS.c.awaits < bindparam("high"))
    .order_by(TASKS.c.awaits, TASKS.c.origin)
    .limit(bindparam("limit")),
)


def waiting_tasks(connection: Connection, awaited: str, version: int, limit: int) -> list[WaitingTask]:
    """Returns the tasks whose wait is met once the stream `awaited` has reached `version`."""
    return connection.fetch(
        _WAITING, low=awaits_entry(awaited, 0), high=awaits_entry(awaited, version), limit=limit
    )


def wake(transaction: Transaction, awaited: str, version: int, actor: str) -> bool:
    """Wakes the tasks whose wait is met now that the stream `awaited` has reached `version`.

    Returns False if other transactions hold the runs of all the tasks that are still waiting.
    """
    if transaction.changed:
        transaction.flush()
    tasks = waiting_tasks(transaction.connection, awaited, version, _BATCH)
    runs = {task.stream for task in tasks}
    transaction.load(runs)
    any_woken = any_busy = False
    for task in tasks:
        if stream := transaction.find(task.stream):
            any_woken = True
            wake_task(transaction, stream, task.task, awaited, version, actor)
        any_busy |= transaction.is_busy(task.stream)
    for stream_id in runs & transaction.cache.unreadable:
        # A later release may be able to read this run and wake its task.
        if not outbox.any_for(transaction.connection, stream_id):
            transaction.defer_to_outbox(stream_id)
    if any_busy or (any_woken and len(tasks) == _BATCH):
        transaction.defer_to_outbox(awaited)
    return any_woken or not any_busy


def wake_task(
    transaction: Transaction, stream: Stream, task_id: int, awaited: str, version: int, actor: str
) -> None:
    """Wakes one task of a locked run, if it is still waiting for the stream `awaited` to reach `version`."""
    transaction.apply_run_timeout(stream, actor)
    task, met_us = stream.state.tasks.get(task_id), transaction.now_us
    if task is None or (wait := task.wait) is None or wait.topic is None:
        return
    if awaited_stream(wait) != awaited or wait.after_version >= version:
        return
    if wait.kind == "decision":
        met_us = transaction.decisions[awaited.removeprefix(DECISION_PREFIX)].nominal_since_us
    elif wait.kind == "entity":
        met_us = transaction.get(awaited).state.ended_us or met_us
    elif task.due_us is not None and task.due_us <= met_us:
        # The wait's timeout has passed, so what matters is whether the fact was written before it.
        transaction.flush()
        met_us = log.of_stream(transaction.connection, awaited, wait.after_version, 1)[0].at_us
    transaction.execute(stream, NotifyWaiter(task_id, version, met_us), actor)
