"""Why an open run is not moving, or who is moving it."""

from collections import defaultdict
from collections.abc import Iterator

from orchestrator.durations import in_words
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.projections import runs
from orchestrator.projections.hindrances import Hindrances
from orchestrator.projections.projector import task_row
from orchestrator.projections.rows import TaskFields
from orchestrator.projections.survey import Recorded
from orchestrator.projections.waiting import moment
from orchestrator.projections.workers import Roster
from orchestrator.rules import order
from orchestrator.rules.lanes import brief, read_lane
from orchestrator.rules.naming import task_name
from orchestrator.rules.people import open_actions
from orchestrator.rules.state import RunState, Task, Wait
from orchestrator.store.connection import Connection
from orchestrator.wording import capital, counted

_MAX_LINES = 20
_MAX_CHILDREN = 3
# Any worker fires a timer well within this.
_OVERDUE_US = 2_000_000


def reasons(state: RunState, connection: Connection) -> list[str]:
    """One line for a step's tasks that stand alike, those that need a person first."""
    alike: dict[object, list[Task]] = defaultdict(list)
    for task in [
        *(task for task, _ in state.escalations.values()),
        *(t for t in state.open.values() if not t.escalation),
    ]:
        alike[task.node.name, task.role, task.phase].append(task)
    looking, lines = _Looking(connection, state), []
    for first, *others in list(alike.values())[:_MAX_LINES]:
        more = f" So it is with {len(others):,} more of its items." if others else ""
        lines.append(
            f"{capital(task_name(first.node.name, first.role, first.index))} {looking.at(first)}.{more}"
        )
    if len(alike) > _MAX_LINES:
        lines.append(f"{len(alike) - _MAX_LINES:,} more steps are open.")
    return [*lines, *looking.beyond_tasks()]


class _Looking:
    def __init__(self, connection: Connection, state: RunState) -> None:
        self._connection = connection
        self._state = state
        self._now_us = connection.now_us()
        self._roster = Roster(connection)
        self._hindrances = Hindrances(connection)

    def at(self, task: Task) -> str:
        age = in_words(max(self._now_us - task.since_us, 0) / 1e6)
        if task.phase == "escalated":
            actions = ", ".join(open_actions(self._state, task))
            escalation = f"{self._state.id}@{task.escalation}"
            return f"has waited {age} for a person to resolve escalation {escalation} ({actions})"
        if task.phase == "running":
            return self._held(task)
        if task.phase == "ready":
            return f"has been ready for {age}, and waits for {self._hindrance(task)}"
        what = (
            self._awaited(task.wait)
            if task.wait
            else "its next attempt"
            if task.attempts
            else "the end of its delay"
        )
        if task.due_us is None:
            return f"has waited {age} for {what}, with no timeout"
        late = ". That is past, so no worker is running" if self._now_us - task.due_us > _OVERDUE_US else ""
        return f"waits for {what}, until {moment(task.due_us)}{late}"

    def beyond_tasks(self) -> Iterator[str]:
        state = self._state
        if state.ended_us is None and state.gated:
            yield (
                "It waits for its turn in its parent's undo."
                if state.undoing
                else "It waits for the runs that it comes after."
            )
        elif state.ended_us is None and state.awaited and len(state.open) == state.open_hooks:
            yield f"It waits for {self._children([child.id for child in state.awaited])}."

    def _held(self, task: Task) -> str:
        holder, said = (
            self._roster.owner(brief(task.owner or "")),
            f"is held by worker {task.owner!r}, in attempt {task.attempts}",
        )
        if holder is not None and holder.state not in ("dead", "stopped"):
            return f"{said}. That worker is alive"
        return f"{said}. That worker is gone, so the next one that runs will expire its lease and go on"

    def _hindrance(self, task: Task) -> str:
        row = TaskFields._make(task_row(RUN_PREFIX + self._state.id, 0, self._state, task))
        lane, found = read_lane(order.lane_of(task)), list(self._hindrances.of([row]))
        settings, able = Recorded(self._connection)[lane.queue].settings, self._roster.able(lane)
        if not (found or able):
            found.append(f"an agent to claim from queue {lane.queue!r}")
        if settings.concurrency:
            found.append(f"one of the {settings.concurrency:,} slots of queue {lane.queue!r}")
        if settings.per_key and task.key is not None:
            found.append(f"one of the {settings.per_key:,} slots of key {task.key!r}")
        return (
            " and ".join(found)
            or f"its turn on queue {lane.queue!r}, with {counted(len(able), 'worker')} able to take it"
        )

    def _awaited(self, wait: Wait) -> str:
        if wait.children:
            return self._children([child.id for child in wait.children if child in wait.pending])
        if wait.kind == "fact":
            return f"fact {wait.topic!r} to pass version {wait.after_version}"
        if wait.kind == "decision":
            return f"the outcome of decision {wait.topic!r}"
        return f"signal {wait.signal!r}" if wait.signal else f"the end of sleep {wait.name!r}"

    def _children(self, ids: list[str]) -> str:
        standings = runs.standings(self._connection, [RUN_PREFIX + each for each in ids])
        worst = sorted(standings.items(), key=lambda each: (each[1][0] != "escalated", each[0]))[
            :_MAX_CHILDREN
        ]
        named = ", ".join(f"{stream.removeprefix(RUN_PREFIX)!r} ({status})" for stream, (status, _) in worst)
        return f"child run {named}" if len(ids) == 1 else f"{len(ids):,} child runs, such as {named}"
