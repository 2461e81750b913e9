"""Ends the waits for a fact or a decision.

A wait begins under its topic's lock, so a writer sees every wait that did not see its write. What the writer
cannot end at once, it leaves a reminder of.
"""

from orchestrator.engine.cache import Stream
from orchestrator.engine.transaction import Transaction
from orchestrator.events.envelope import DECISION_PREFIX
from orchestrator.queries import waiting_tasks
from orchestrator.rules.commands import NotifyWaiter
from orchestrator.store import log, outbox

# So that no write grows with the number of waits.
_BATCH = 250


def wake(transaction: Transaction, topic: str, version: int, actor: str) -> bool:
    """Those whose wait this version of the stream `topic` meets. False if others hold all that are left."""
    if transaction.changed:
        transaction.flush()
    rows = waiting_tasks.behind(transaction.connection, topic, version, _BATCH)
    runs = {stream_id for stream_id, *_ in rows}
    transaction.load(runs)
    woken, held = 0, False
    for stream_id, task, *_ in rows:
        if stream := transaction.find(stream_id):
            woken += 1
            tell(transaction, stream, task, topic, version, actor)
        held |= transaction.is_busy(stream_id)
    for stream_id in runs & transaction.memory.unreadable:
        # A later release may be able to read it.
        if not outbox.any_for(transaction.connection, stream_id):
            transaction.remind(stream_id)
    if held or (woken and len(rows) == _BATCH):
        transaction.remind(topic)
    return woken > 0 or not held


def tell(
    transaction: Transaction, stream: Stream, task_id: int, topic: str, version: int, actor: str
) -> None:
    """A task's row may be out of date, so its wait is checked again."""
    transaction.catch_up(stream, actor)
    task = stream.state.tasks[task_id]
    wait, since_us = task.wait, transaction.now_us
    if wait is None or waiting_tasks.stream_of(wait) != topic or wait.after_version >= version:
        return
    if wait.kind == "decision":
        since_us = transaction.decisions[topic.removeprefix(DECISION_PREFIX)].rightly_since_us
    elif task.due_us is not None and task.due_us <= since_us:
        transaction.flush()
        since_us = log.of_stream(transaction.connection, topic, wait.after_version, 1)[0].at_us
    transaction.execute(stream, NotifyWaiter(task_id, version, since_us), actor)
