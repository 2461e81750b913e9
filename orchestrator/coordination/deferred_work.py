"""This module does the follow-up work that a write left in the outbox, and closes overdue group decisions.

A write to a shared fact (a versioned value) or a group decision (a vote, consensus or auction) leaves an
outbox entry when it cannot wake all the waiting tasks. So does a run that cannot end the auctions or marker
claims that its steps own, or cannot pass its entity's turn on. Workers process those entries along with
their timers.
"""

from orchestrator.coordination import owned_resources, wake_ups
from orchestrator.coordination.decisions import escalation_hooks
from orchestrator.coordination.decisions import queries as decision_queries
from orchestrator.coordination.decisions import writes as decision_writes
from orchestrator.coordination.entities import writes as entity_writes
from orchestrator.engine.loaded_runs import UnreadableRelative
from orchestrator.engine.projector import awaited_stream
from orchestrator.engine.run_stream import Stream
from orchestrator.engine.transaction import Transaction
from orchestrator.events.decoding import Unreadable
from orchestrator.events.envelope import DECISION_PREFIX, ENTITY_PREFIX, RUN_PREFIX
from orchestrator.limits import MAX_COUNT
from orchestrator.queries.ready_tasks import LaneFilter
from orchestrator.rules.state import TaskState
from orchestrator.store import outbox
from orchestrator.store.database import Busy

# A worker that would stop for lack of work stays if a decision is due within this time.
_SOON_US = 3_000_000
# The most decisions, and the most waiting tasks for each, that are checked for that.
_MAX_CHECKED = 100


def settle_or_defer(transaction: Transaction, stream: Stream, tasks: list[TaskState], actor: str) -> None:
    """Ends the auctions and marker claims that these tasks may no longer keep, or else updates the entity.

    If any of those is locked or unreadable, it leaves an outbox entry so that a worker tries later.
    """
    try:
        if tasks:
            owned_resources.settle(transaction, stream, tasks, actor)
        else:
            entity_writes.settle(transaction, stream, actor)
    except UnreadableRelative:
        raise
    except (Busy, Unreadable):
        transaction.defer_to_outbox(stream.id)


def process(transaction: Transaction, stream_id: str, entries: list[str], actor: str) -> bool:
    """Does a stream's follow-up work, such as waking the tasks that wait for it, and clears its outbox.

    The stream is a run, an entity, a shared fact or a group decision, and `entries` are its outbox entries.
    Returns False if another transaction's locks prevented any progress.
    """
    made_progress = True
    try:
        if stream_id.startswith(RUN_PREFIX):
            stream = transaction.get(stream_id)
            for task in list(stream.state.open.values()):
                _end_wait_if_met(transaction, stream, task, actor, lock=False)
            if stream.state.has_owned:
                owned_resources.settle(transaction, stream, list(stream.state.tasks.values()), actor)
            entity_writes.settle(transaction, stream, actor)
        elif stream_id.startswith(ENTITY_PREFIX):
            entity_writes.advance(transaction, stream_id, actor)
        elif version := current_version(transaction, stream_id):
            # Any new outbox entry that this leaves goes to the back, so it delays no other entry.
            made_progress = wake_ups.wake(transaction, stream_id, version, actor)
        elif stream_id.startswith(DECISION_PREFIX) and (
            decision := transaction.decisions.get(stream_id.removeprefix(DECISION_PREFIX))
        ):
            escalation_hooks.report(transaction, decision, actor)
    except Busy:
        return False
    except Unreadable as error:
        log_unreadable(transaction, error, "It is left alone.")
        transaction.cache.unreadable.add(stream_id)
        return True
    outbox.remove(transaction.connection, entries)
    return made_progress


def check_wait_before_timeout(transaction: Transaction, stream: Stream, task: TaskState, actor: str) -> bool:
    """Wakes a task if the shared value or group decision that it waits for has already changed.

    The wake-up may still be in the outbox, and the wait must not time out for that reason. Returns False if
    another transaction has locked the value or decision.
    """
    try:
        _end_wait_if_met(transaction, stream, task, actor)
    except Busy:
        return False
    except Unreadable as error:
        log_unreadable(transaction, error, "Waits for it time out.")
    return True


def may_wake_a_task_soon(transaction: Transaction, wants: LaneFilter, tree_origin: int | None) -> bool:
    """Returns whether a task may soon be woken, so that an idle worker should not stop yet.

    That is so if the outbox has work, or if a task that `wants` accepts is waiting for a vote, consensus or
    auction whose deadline is near.
    """
    connection, avoid = transaction.connection, transaction.cache.unreadable
    return outbox.any_pending(connection, avoid) or any(
        wants(task.lane) and tree_origin in (None, task.origin) and task.stream not in avoid
        for decision in decision_queries.due(connection, transaction.now_us + _SOON_US, avoid, _MAX_CHECKED)
        for task in wake_ups.waiting_tasks(connection, decision, 1, _MAX_CHECKED)
    )


def current_version(transaction: Transaction, stream_id: str, after_version: int = MAX_COUNT) -> int:
    """Locks a shared fact (a versioned value) or a group decision, such as a vote, and returns its version.

    A decision that is still open or escalated counts as version 0. A fact that is already past
    `after_version` is not locked. The run of an entity's handler counts as version 1 once it has ended.
    """
    if stream_id.startswith(RUN_PREFIX):
        return int(transaction.get(stream_id).state.ended_us is not None)
    if stream_id.startswith(DECISION_PREFIX):
        state = decision_writes.lock_and_catch_up(transaction, stream_id.removeprefix(DECISION_PREFIX))
        return state.version if state and state.ends_waits else 0
    version = transaction.registers.read(stream_id).version
    return version if version > after_version else transaction.registers.lock_and_read(stream_id).version


def log_unreadable(transaction: Transaction, error: Unreadable, consequence: str) -> None:
    """Logs once that a stream cannot be read.

    If `error` is an `UnreadableRelative`, it is raised again instead, because it needs a rollback.
    """
    if isinstance(error, UnreadableRelative):
        raise error
    transaction.cache.log_once(f"{error} {consequence}")


def _end_wait_if_met(
    transaction: Transaction, stream: Stream, task: TaskState, actor: str, *, lock: bool = True
) -> None:
    if task.wait is not None and task.wait.topic is not None:
        awaited = awaited_stream(task.wait)
        version = current_version(transaction, awaited, task.wait.after_version if lock else -1)
        wake_ups.wake_task(transaction, stream, task.id, awaited, version, actor)
