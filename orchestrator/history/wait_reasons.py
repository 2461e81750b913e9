"""This module says what each open task of a run is waiting for, or which worker is running it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from heapq import nsmallest

from orchestrator.coordination.entities.queries import queue_of
from orchestrator.coordination.entities.writes import entity_of
from orchestrator.durations import in_words
from orchestrator.engine.projector import task_row
from orchestrator.events.descriptions import list_names
from orchestrator.events.envelope import ENTITY_PREFIX, RUN_PREFIX
from orchestrator.history.questions_and_spending import quoted, who_may_answer
from orchestrator.history.task_names import name_of
from orchestrator.queries import delegated_claims, non_run_streams, queues, runs
from orchestrator.queries.claim_blockers import ExternalBlockers
from orchestrator.queries.projection_rows import TaskFields
from orchestrator.queries.queue_snapshot import QueueSettings
from orchestrator.queries.run_status import RunStatus, format_time
from orchestrator.queries.saga_plans import Plans
from orchestrator.queries.workers import WorkerDirectory
from orchestrator.rules.escalations import allowed_resolutions
from orchestrator.rules.lanes import read_lane, shorten
from orchestrator.rules.questions import question_id
from orchestrator.rules.state import CallState, ChildState, RunState, TaskState, WaitState
from orchestrator.rules.tasks import indexed_key_of, lane_of
from orchestrator.rules.undo import awaits_undo
from orchestrator.store.connection import Connection
from orchestrator.store.heartbeats import Heartbeat
from orchestrator.text import capitalize_first, counted

_MAX_LINES = 20
_MAX_CHILDREN = 3
_MAX_SIGNALS = 5
# A running worker fires a timer well within this time after it is due.
_OVERDUE_US = 2_000_000


def waiting_reasons(
    state: RunState, plans: Plans, connection: Connection, *, is_locked: bool = False
) -> list[str]:
    """Returns sentences that say what a run's unfinished tasks are waiting for, escalated tasks first.

    The tasks of one step that wait for the same reason share a sentence. `is_locked` means that another
    database transaction holds the run's lock, so a delay is not a worker's fault.
    """
    search, lines = _BlockerSearch(connection, plans, state, is_locked), []
    groups: dict[object, list[TaskState]] = defaultdict(list)
    # The task for the run's timeout can be escalated, but is never among the open tasks.
    for task in dict.fromkeys([*(task for task, _ in state.escalations.values()), *state.open.values()]):
        # A concurrent wait is described as its function's own, which need not be mentioned again.
        if not (task.wait and task.wait.kind == "outcomes" and not _open_calls(task, task.wait)):
            step = task.node.plan.name, task.step_call is None
            groups[step, task.role, task.phase, search.group_key(task)].append(task)
    for first, *others in list(groups.values())[:_MAX_LINES]:
        noun = "waits" if first.role == "wait" else "calls" if first.step_call else "items"
        more = f" The same goes for {len(others):,} more of its {noun}." if others else ""
        if first.role != "wait":
            name = name_of(state.graph.plan, first)
        else:
            name = name_of(state.graph.plan, first.of) if first.of else "the call of the entity"
        lines.append(f"{capitalize_first(name)} {search.describe_task(first)}.{more}")
    if len(groups) > _MAX_LINES:
        lines.append(f"{len(groups) - _MAX_LINES:,} more groups of tasks are open.")
    return [*lines, *search.run_level_reasons()]


class _BlockerSearch:
    """A `_BlockerSearch` finds what holds up a run's tasks, by looking at workers, queues and child runs."""

    def __init__(self, connection: Connection, plans: Plans, state: RunState, is_locked: bool) -> None:
        self._is_locked = is_locked
        self._connection = connection
        self._plans = plans
        self._state = state
        self._now_us = connection.now_us()
        self._directory = WorkerDirectory(connection)
        self._external = ExternalBlockers(connection)
        self._queues = QueueSettings(connection)
        # The workers that hold, or could claim, one of the tasks described so far.
        self._workers: dict[str, Heartbeat] = {}
        # The number of running tasks, by queue and by the pair of queue and key.
        self._taken = Counter[object]()
        for running in queues.running_counts(connection):
            if (lane := read_lane(running.lane)).has_effects:
                self._taken.update({lane.queue: running.tasks, (lane.queue, running.key): running.tasks})

    def group_key(self, task: TaskState) -> object:
        """Returns a value that is equal for two tasks of a step if they wait for the same reason."""
        if task.phase == "running":
            return task.owner
        if task.phase == "ready":
            return lane_of(task), self._is_key_full(task)
        if task.wait and (question := task.wait.question):
            return question.text, who_may_answer(question)
        return task.wait and (task.wait.kind, tuple(task.wait.signals), task.wait.topic)

    def describe_task(self, task: TaskState) -> str:
        """Returns what the task is waiting for, as the rest of a sentence that starts with its name."""
        age = in_words(max(self._now_us - task.since_us, 0) / 1e6)
        if task.phase == "escalated":
            actions = ", ".join(allowed_resolutions(self._state, task))
            escalation = f"{self._state.id}@{task.escalation}"
            return f"has waited {age} for an operator to resolve escalation {escalation} ({actions})"
        if task.phase == "running":
            return self._describe_claim(task)
        if task.phase == "ready":
            return f"has been ready for {age}, and waits for {self._why_not_claimed(task)}"
        delay = "its next attempt" if task.attempts else "the end of its delay"
        what = self._awaited(task, task.wait) if task.wait else delay
        if task.due_us is None:
            return f"has waited {age} for {what}, with no timeout"
        why = "but that transaction is in the way" if self._is_locked else "so no worker is running"
        late = f". That is past, {why}" if self._now_us - task.due_us > _OVERDUE_US else ""
        return f"waits for {what}, until {format_time(task.due_us)}{late}"

    def run_level_reasons(self) -> Iterator[str]:
        """Yields what holds up the run as a whole, such as a child run or a worker's blocked event loop.

        Call it after `describe_task`, which collects the workers to look at.
        """
        state = self._state
        yield from self._directory.describe_blocked_loops(self._workers.values())
        if state.ended_us is None and state.gated and (entity := entity_of(state)):
            if not state.open:
                yield self._describe_queue(entity)
        elif state.ended_us is None and state.gated:
            yield (
                "It waits for its turn in its parent's undo."
                if state.undoing
                else "It waits for the runs that it comes after."
            )
        elif state.ended_us is None and state.awaited_children and len(state.open) == state.open_hooks:
            yield f"It waits for {self._children([child.id for child in state.awaited_children])}."

    def _describe_queue(self, entity: str) -> str:
        """Says which call of its entity a run has to wait for."""
        queue = queue_of(non_run_streams.head(self._connection, entity))
        text = f"It waits for its turn at entity {entity.removeprefix(ENTITY_PREFIX)!r}"
        if queue.current in (None, self._state.id):
            return f"{text}, which the next worker that runs will give it."
        queued = counted(queue.waiting, "call")
        return f"{text}, which is busy with run {self._run(queue.current)} and has {queued} queued."

    def _describe_claim(self, task: TaskState) -> str:
        holder = self._directory.owner(shorten(task.owner or ""))
        token = task.node.plan.remote and delegated_claims.token_of_claim(
            self._connection, RUN_PREFIX + self._state.id, task.fence
        )
        through = f" via {token!r}" if token else ""
        self._workers |= {holder.name: holder} if holder else {}
        held = f"is held by worker {task.owner!r}{through}, in attempt {task.attempts}"
        if self._is_locked:
            return held
        if holder is not None and holder.state not in ("dead", "stopped"):
            return f"{held}. That worker is alive"
        return f"{held}. That worker is gone, so the next one that runs will expire its lease and go on"

    def _why_not_claimed(self, task: TaskState) -> str:
        if self._is_locked:
            return "that transaction to end"
        row = TaskFields._make(task_row(RUN_PREFIX + self._state.id, 0, self._state, task))
        lane, found = read_lane(lane_of(task)), list(self._external.of([row]))
        settings, able = self._queues[lane.queue].settings, self._directory.able_to_run(lane)
        self._workers |= {heartbeat.name: heartbeat for heartbeat in able}
        if not (found or able):
            found.append(f"an agent to claim from queue {lane.queue!r}")
        if lane.has_effects and settings.concurrency and self._taken[lane.queue] >= settings.concurrency:
            found.append(f"a slot of queue {lane.queue!r}, which is at its limit of {settings.concurrency:,}")
        if lane.has_effects and self._is_key_full(task):
            found.append(f"a slot of key {task.key!r}, which is at its limit of {settings.per_key:,}")
        return (
            " and ".join(found)
            or f"its turn on queue {lane.queue!r}, with {counted(len(able), 'worker')} able to take it"
        )

    def _is_key_full(self, task: TaskState) -> bool:
        most = self._queues[task.action.queue].settings.per_key
        return bool(most and task.key and self._taken[task.action.queue, indexed_key_of(task)] >= most)

    def _awaited(self, task: TaskState, wait: WaitState) -> str:
        if (question := wait.question) is not None:
            id = question_id(self._state.id, wait.version)
            return f"{who_may_answer(question)} to answer the question {quoted(question)} ({id})"
        if wait.kind == "sleep":
            return f"the end of sleep {wait.name!r}"
        if wait.kind == "fact":
            return f"fact {wait.topic!r} to pass version {wait.after_version}"
        if wait.kind == "decision":
            return f"the outcome of decision {wait.topic!r}"
        if wait.kind == "entity":
            return f"its call of an entity, run {self._run(wait.topic)}"
        if wait.kind == "undo":
            left = (each for each in wait.members if awaits_undo(each))
            names = [each.own.node.name if type(each) is CallState else each.name for each in left]
            return f"a scope to undo {list_names(names)}"
        sources = [f"signal {name!r}" for name in wait.signals[:_MAX_SIGNALS]]
        if (more := len(wait.signals) - _MAX_SIGNALS) > 0:
            sources.append(counted(more, "other signal"))
        if calls := _open_calls(task, wait):
            sources.append(f"{'step' if len(calls) == 1 else 'steps'} {list_names(calls)}")
        if children := [
            each.id for each in wait.members if type(each) is ChildState and each in wait.pending
        ]:
            sources.append(self._children(children))
        return (" and " if wait.kind == "gather" else " or ").join(sources)

    def _run(self, run_id: str | None) -> str:
        """Names another run, with what it is waiting for."""
        found = runs.of_streams(self._connection, self._plans, [f"{RUN_PREFIX}{run_id}"])
        return _child(found[0]) if found else repr(run_id)

    def _children(self, ids: list[str]) -> str:
        """Names a few of the child runs, escalated ones first, each with what it is waiting for."""
        statuses = runs.brief_statuses(self._connection, [RUN_PREFIX + each for each in ids])
        worst = nsmallest(
            _MAX_CHILDREN, statuses, key=lambda stream: (statuses[stream].status != "escalated", stream)
        )
        found = {status.id: status for status in runs.of_streams(self._connection, self._plans, worst)}
        named = ", ".join(_child(found[stream.removeprefix(RUN_PREFIX)]) for stream in worst)
        return f"child run {named}" if len(ids) == 1 else f"{len(ids):,} child runs, such as {named}"


def _open_calls(task: TaskState, wait: WaitState) -> list[str]:
    """Returns the names of the calls of steps that a task's wait is for, and that have not ended."""
    if wait.kind != "outcomes":
        return [
            each.own.node.name for each in wait.members if type(each) is CallState and each in wait.pending
        ]
    calls = (each.call for each in task.subtasks or () if each.call)
    return [call.own.node.name for call in calls if not wait.needs or call.name in wait.needs]


def _child(status: RunStatus) -> str:
    if status.status == "escalated":
        return f"{status.id!r} (which waits for an operator, after {status.error!s:.200})"
    return (
        f"{status.id!r} ({f'which waits for {status.waiting_for}' if status.waiting_for else status.status})"
    )
