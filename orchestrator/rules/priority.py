"""A ready task's place in line.

A run gains a point of priority for each minute of its age. All runs age alike, so their order never changes,
and an index can hold it.
"""

from orchestrator.rules.lanes import brief, read_lane, write_lane
from orchestrator.rules.state import RunState, TaskState

# Ages are rounded, so that there are few ranks. Not to a whole point, or the next priority could tie.
_TICK_US = 15_000_000
_TICKS_PER_POINT = 4
# Beyond any priority and age.
_UNDO_FIRST = 2**30


def line_up(task: TaskState, aged_from_us: int) -> None:
    task.aged_from_us = aged_from_us
    task.urgency = task.priority + _UNDO_FIRST if task.role == "undo" else task.priority
    task.rank = aged_from_us // _TICK_US - task.urgency * _TICKS_PER_POINT


def lane_of(task: TaskState) -> str:
    if task.key is None and task.backlog is None:
        return task.action.lane
    keyed, backlog = task.key is not None, task.backlog and brief(task.backlog)
    return write_lane(read_lane(task.action.lane)._replace(keyed=keyed, backlog=backlog))


def key_of(task: TaskState) -> str | None:
    """As it is indexed. In a backlog it is never None, so one index holds all that needs a policy."""
    return brief(task.key) if task.key is not None else None if task.backlog is None else ""


def woke(state: RunState, task: TaskState, at_us: int) -> None:
    """A delay or a wait is over. That was no time spent in line, so the run has not aged in it."""
    line_up(task, min(task.aged_from_us + at_us - task.since_us, at_us))
    state.aged_from_us = max(state.aged_from_us, task.aged_from_us)
