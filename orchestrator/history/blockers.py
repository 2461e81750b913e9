"""Why an open run is not moving, or who is moving it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from heapq import nsmallest

from orchestrator.durations import in_words
from orchestrator.engine.projector import task_row
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.queries import delegation, queues, runs
from orchestrator.queries.blockers import ExternalBlockers
from orchestrator.queries.plans import Plans
from orchestrator.queries.queue_snapshot import QueueSettings
from orchestrator.queries.rows import TaskFields
from orchestrator.queries.run_status import RunStatus, moment
from orchestrator.queries.workers import WorkerDirectory
from orchestrator.rules import priority
from orchestrator.rules.common import task_name
from orchestrator.rules.escalations import open_actions
from orchestrator.rules.lanes import brief, read_lane
from orchestrator.rules.state import RunState, TaskState, WaitState
from orchestrator.store.connection import Connection
from orchestrator.store.heartbeats import Heartbeat
from orchestrator.text import capital, counted

_MAX_LINES = 20
_MAX_CHILDREN = 3
# Any worker fires a timer well within this.
_OVERDUE_US = 2_000_000


def reasons(state: RunState, plans: Plans, connection: Connection, *, is_locked: bool = False) -> list[str]:
    """Gives one line for a step's tasks that stand alike, those that need a person first.

    `is_locked`: another transaction holds the run up, so no worker is to blame.
    """
    looking, lines = _BlockerSearch(connection, plans, state, is_locked), []
    alike: dict[object, list[TaskState]] = defaultdict(list)
    # The run's timeout can be escalated, and is never open.
    for task in dict.fromkeys([*(task for task, _ in state.escalations.values()), *state.open.values()]):
        alike[task.node.name, task.role, task.phase, looking.likeness(task)].append(task)
    for first, *others in list(alike.values())[:_MAX_LINES]:
        more = f" So it is with {len(others):,} more of its items." if others else ""
        lines.append(
            f"{capital(task_name(first.node.name, first.role, first.index))} {looking.at(first)}.{more}"
        )
    if len(alike) > _MAX_LINES:
        lines.append(f"{len(alike) - _MAX_LINES:,} more groups of tasks are open.")
    return [*lines, *looking.beyond_tasks()]


class _BlockerSearch:
    def __init__(self, connection: Connection, plans: Plans, state: RunState, is_locked: bool) -> None:
        self._is_locked = is_locked
        self._connection = connection
        self._plans = plans
        self._state = state
        self._now_us = connection.now_us()
        self._roster = WorkerDirectory(connection)
        self._hindrances = ExternalBlockers(connection)
        self._queues = QueueSettings(connection)
        # Those that hold a task that has been described, or could take it.
        self._workers: dict[str, Heartbeat] = {}
        # The slots that are taken: by queue, and by queue and key.
        self._taken = Counter[object]()
        for text, key, _, count in queues.running(connection):
            if (lane := read_lane(text)).has_effects:
                self._taken.update({lane.queue: count, (lane.queue, key): count})

    def likeness(self, task: TaskState) -> object:
        """What must be the same for two tasks of a step to wait for the same reason."""
        if task.phase == "running":
            return task.owner
        if task.phase == "ready":
            return priority.lane_of(task), self._is_key_full(task)
        return task.wait and (task.wait.kind, task.wait.signal, task.wait.topic)

    def at(self, task: TaskState) -> str:
        age = in_words(max(self._now_us - task.since_us, 0) / 1e6)
        if task.phase == "escalated":
            actions = ", ".join(open_actions(self._state, task))
            escalation = f"{self._state.id}@{task.escalation}"
            return f"has waited {age} for a person to resolve escalation {escalation} ({actions})"
        if task.phase == "running":
            return self._held(task)
        if task.phase == "ready":
            return f"has been ready for {age}, and waits for {self._hindrance(task)}"
        delay = "its next attempt" if task.attempts else "the end of its delay"
        what = self._awaited(task.wait) if task.wait else delay
        if task.due_us is None:
            return f"has waited {age} for {what}, with no timeout"
        why = "but that transaction is in the way" if self._is_locked else "so no worker is running"
        late = f". That is past, {why}" if self._now_us - task.due_us > _OVERDUE_US else ""
        return f"waits for {what}, until {moment(task.due_us)}{late}"

    def beyond_tasks(self) -> Iterator[str]:
        state = self._state
        yield from self._roster.blocked(self._workers.values())
        if state.ended_us is None and state.gated:
            yield (
                "It waits for its turn in its parent's undo."
                if state.undoing
                else "It waits for the runs that it comes after."
            )
        elif state.ended_us is None and state.awaited and len(state.open) == state.open_hooks:
            yield f"It waits for {self._children([child.id for child in state.awaited])}."

    def _held(self, task: TaskState) -> str:
        holder = self._roster.owner(brief(task.owner or ""))
        token = task.node.plan.remote and delegation.of_claim(
            self._connection, RUN_PREFIX + self._state.id, task.fence
        )
        through = f" via {token!r}" if token else ""
        self._workers |= {holder.name: holder} if holder else {}
        said = f"is held by worker {task.owner!r}{through}, in attempt {task.attempts}"
        if self._is_locked:
            return said
        if holder is not None and holder.state not in ("dead", "stopped"):
            return f"{said}. That worker is alive"
        return f"{said}. That worker is gone, so the next one that runs will expire its lease and go on"

    def _hindrance(self, task: TaskState) -> str:
        if self._is_locked:
            return "that transaction to end"
        row = TaskFields._make(task_row(RUN_PREFIX + self._state.id, 0, self._state, task))
        lane, found = read_lane(priority.lane_of(task)), list(self._hindrances.of([row]))
        settings, able = self._queues[lane.queue].settings, self._roster.able(lane)
        self._workers |= {beat.name: beat for beat in able}
        if not (found or able):
            found.append(f"an agent to claim from queue {lane.queue!r}")
        if settings.concurrency and self._taken[lane.queue] >= settings.concurrency:
            found.append(f"a slot of queue {lane.queue!r}, which is at its limit of {settings.concurrency:,}")
        if self._is_key_full(task):
            found.append(f"a slot of key {task.key!r}, which is at its limit of {settings.per_key:,}")
        return (
            " and ".join(found)
            or f"its turn on queue {lane.queue!r}, with {counted(len(able), 'worker')} able to take it"
        )

    def _is_key_full(self, task: TaskState) -> bool:
        most = self._queues[task.action.queue].settings.per_key
        return bool(most and task.key and self._taken[task.action.queue, priority.key_of(task)] >= most)

    def _awaited(self, wait: WaitState) -> str:
        if wait.children:
            return self._children([child.id for child in wait.children if child in wait.pending])
        if wait.kind == "fact":
            return f"fact {wait.topic!r} to pass version {wait.after_version}"
        if wait.kind == "decision":
            return f"the outcome of decision {wait.topic!r}"
        return f"signal {wait.signal!r}" if wait.signal else f"the end of sleep {wait.name!r}"

    def _children(self, ids: list[str]) -> str:
        standings = runs.standings(self._connection, [RUN_PREFIX + each for each in ids])
        worst = nsmallest(
            _MAX_CHILDREN, standings, key=lambda stream: (standings[stream][0] != "escalated", stream)
        )
        found = {status.id: status for status in runs.of_streams(self._connection, self._plans, worst)}
        named = ", ".join(_child(found[stream.removeprefix(RUN_PREFIX)]) for stream in worst)
        return f"child run {named}" if len(ids) == 1 else f"{len(ids):,} child runs, such as {named}"


def _child(status: RunStatus) -> str:
    if status.status == "escalated":
        return f"{status.id!r} (which waits for a person, after {status.error!s:.200})"
    return (
        f"{status.id!r} ({f'which waits for {status.waiting_for}' if status.waiting_for else status.status})"
    )
