"""Where runs meet facts and decisions: a step's report that depends on one, and a sweep's look at one."""

from dataclasses import replace

from orchestrator.coordination import ownership, wake_ups
from orchestrator.coordination.decisions import queries as decision_queries
from orchestrator.coordination.decisions import writes as decision_writes
from orchestrator.coordination.facts import writes as fact_writes
from orchestrator.engine.cache import Stream
from orchestrator.engine.loaded_runs import UnreadableRelative
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Conflict
from orchestrator.events.catalog import Unreadable
from orchestrator.events.envelope import DECISION_PREFIX, RUN_PREFIX
from orchestrator.events.types import Failure
from orchestrator.limits import MAX_COUNT
from orchestrator.queries import waiting_tasks
from orchestrator.queries.ready_tasks import Wants
from orchestrator.rules.commands import BeginWait, CompleteTask, FailTask, Report
from orchestrator.rules.common import holds, in_time
from orchestrator.rules.state import TaskState
from orchestrator.store import outbox
from orchestrator.store.database import Busy

# A worker that would leave for want of work stays for a decision that is due as soon as this.
_SOON_US = 3_000_000
_MAX_SOON = 100


def check_expected(transaction: Transaction, stream: Stream, report: CompleteTask) -> None:
    """A repeat and a late result are what they are, whatever has become of the facts."""
    task = stream.state.tasks[report.task]
    if report.expect and holds(task, report.fence) and in_time(task, transaction.now_us):
        fact_writes.expect(transaction, report.expect, (stream.state.id, task.id))


def as_things_stand(transaction: Transaction, stream: Stream, report: Report) -> Report | None:
    """What to record of a worker's report. None: what it depends on is held, so it must wait a turn."""
    try:
        if type(report) is CompleteTask:
            check_expected(transaction, stream, report)
        elif type(report) is BeginWait and report.topic is not None:
            version = _version(transaction, waiting_tasks.stream_of(report), report.after_version)
            return replace(report, found=version if version > report.after_version else 0)
    except Busy:
        return None
    except Conflict as conflict:
        assert type(report) is CompleteTask
        return _out_of_date(stream.state.tasks[report.task], report, conflict)
    except Unreadable as fault:
        _report(transaction, fault, "A step that depends on it escalates.")
        return FailTask(
            report.task, report.fence, Failure(type="StoreError", message=str(fault)), escalate=True
        )
    return report


def attend(transaction: Transaction, stream_id: str, tokens: list[str], actor: str) -> bool:
    """To a decision that is due, or a stream with reminders. False if another transaction is in the way."""
    moved = True
    try:
        if stream_id.startswith(RUN_PREFIX):
            stream = transaction.get(stream_id)
            for task in list(stream.state.open.values()):
                _catch_up(transaction, stream, task, actor, lock=False)
            if stream.state.has_owned:
                ownership.settle(transaction, stream, list(stream.state.tasks.values()), actor)
        elif version := _version(transaction, stream_id):
            # If it leaves a new reminder, that goes to the back, and so holds up no others.
            moved = wake_ups.wake(transaction, stream_id, version, actor)
    except Busy:
        return False
    except Unreadable as fault:
        _report(transaction, fault, "It is left alone.")
        transaction.memory.unreadable.add(stream_id)
        return True
    outbox.drop(transaction.connection, tokens)
    return moved


def before_timeout(transaction: Transaction, stream: Stream, task: TaskState, actor: str) -> bool:
    """A wait must not time out on news that is only on its way. False if its topic is held."""
    try:
        _catch_up(transaction, stream, task, actor)
    except Busy:
        return False
    except Unreadable as fault:
        _report(transaction, fault, "Waits for it time out.")
    return True


def news_is_near(transaction: Transaction, wants: Wants, root: int | None) -> bool:
    """Whether a reminder is pending, or a decision is about to close that a wanted task waits for."""
    connection, avoid = transaction.connection, transaction.memory.unreadable
    return outbox.any_pending(connection, avoid) or any(
        wants(lane) and root in (None, origin) and stream_id not in avoid
        for topic in decision_queries.due(connection, transaction.now_us + _SOON_US, avoid, _MAX_SOON)
        for stream_id, _, origin, lane in waiting_tasks.behind(connection, topic, 1, _MAX_SOON)
    )


def _out_of_date(task: TaskState, report: CompleteTask, conflict: Conflict) -> FailTask:
    """A retry cannot help if it would be given the same old version."""
    old = [
        [key, version]
        for key, version in (report.expect or {}).items()
        if conflict.current[key].version != version
    ]
    reads = [answer.value for answer in (task.answers or {}).values() if isinstance(answer.value, list)]
    message = str(conflict)
    if is_final := any(each in read for each in old for read in reads):
        message = (
            f"Fact {old[0][0]!r} has moved on from version {old[0][1]}. The step has made a checkpoint, "
            "a write or a wait since it read that, so it cannot read again."
        )
    return FailTask(report.task, report.fence, Failure(type="Conflict", message=message), hopeless=is_final)


def _catch_up(
    transaction: Transaction, stream: Stream, task: TaskState, actor: str, *, lock: bool = True
) -> None:
    if task.wait is not None and task.wait.topic is not None:
        topic = waiting_tasks.stream_of(task.wait)
        version = _version(transaction, topic, task.wait.after_version if lock else -1)
        wake_ups.tell(transaction, stream, task.id, topic, version, actor)


def _version(transaction: Transaction, topic: str, after_version: int = MAX_COUNT) -> int:
    """Under its lock, unless it is a fact past `after_version`. A decision without an outcome counts as 0."""
    if topic.startswith(DECISION_PREFIX):
        state = decision_writes.settled(transaction, topic.removeprefix(DECISION_PREFIX))
        return state.version if state and state.ends_waits else 0
    version = transaction.registers.read(topic).version
    return version if version > after_version else transaction.registers.hold_latest(topic).version


def _report(transaction: Transaction, fault: Unreadable, consequence: str) -> None:
    if isinstance(fault, UnreadableRelative):
        # Its command is half done, and must be rolled back.
        raise fault
    transaction.memory.complain(f"{fault} {consequence}")
