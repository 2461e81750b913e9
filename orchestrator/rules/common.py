"""What a task is called in a sentence.

MERGED: The questions and the phrases that every rule of a run uses.
"""

from typing import Any, TypeVar

from orchestrator.errors import Conflict, LeaseLost
from orchestrator.events.types import Payload, Role, TaskCancelled, TaskEvent, UndoStarted
from orchestrator.rules.state import FORWARD, RunState, TaskState

E = TypeVar("E", bound=TaskEvent)

LOST = ("lost", "late", "ended_late")


def task_event(task: TaskState, kind: type[E], /, **fields: Any) -> E:
    fields["task"], fields["step"], fields["compensation"] = task.id, task.node.name, task.role == "undo"
    fields["role"], fields["index"] = task.role, task.index
    # Quicker than calling the class, and most events are made here.
    return kind.__pydantic_validator__.validate_python(fields)  # type: ignore[no-any-return]


def holds(task: TaskState, fence: int) -> bool:
    return task.phase == "running" and task.fence == fence


def in_time(task: TaskState, now_us: int) -> bool:
    """No sweep may have seen a timeout yet. Who looks first must not decide the outcome."""
    return task.timeout_us is None or now_us < task.timeout_us


def must_stop(state: RunState, task: TaskState) -> bool:
    """An undo stops forward work only: nothing interrupts a compensation."""
    return state.stop_us is not None and task.role in FORWARD


def lease_lost(state: RunState, task: TaskState, fence: int) -> LeaseLost:
    end = state.ended_claims.get(fence, "lost")
    how = "was lost to a lease expiry, a timeout or an undo" if end in LOST else f"already {end}"
    return LeaseLost(
        f"The claim on step {task.node.name!r} of run {state.id!r} {how}. Stop, and claim other work."
    )


def require_claim(state: RunState, task: TaskState, fence: int, now_us: int) -> None:
    if not (holds(task, fence) and in_time(task, now_us)):
        raise lease_lost(state, task, fence)


def require_leave(state: RunState, task: TaskState, fence: int, now_us: int) -> None:
    """Before anything new begins."""
    require_claim(state, task, fence, now_us)
    if must_stop(state, task):
        raise LeaseLost(f"Run {state.id!r} is being undone, so step {task.node.name!r} begins nothing new.")


def may_write(state: RunState, task: TaskState, name: str, fence: int, now_us: int) -> bool:
    """For what a step stores under a name. False for a repeat; a lost claim is raised."""
    memo = task.memos.get(name) if task.memos else None
    if memo is not None and memo.fence == fence:
        return False
    require_claim(state, task, fence, now_us)
    return memo is None


def check_version(state: RunState, expected: int | None, verb: str) -> None:
    if expected not in (None, state.version):
        raise Conflict(
            f"Run {state.id!r} is at version {state.version}, not {expected}. "
            f"Read it again before you {verb}."
        )


def turn_back(state: RunState, start: UndoStarted, ended: TaskState | None = None) -> list[Payload]:
    """Forward tasks that nobody holds end at once, waits too. Held ones get the grace period."""
    idle = (task for task in state.open.values() if task.role in FORWARD and task.phase != "running")
    return [start, *(task_event(task, TaskCancelled) for task in idle if task is not ended)]


def undo_for(task: TaskState) -> UndoStarted:
    """The undo that this task's failure calls for."""
    return UndoStarted(outcome="compensated", step=task.node.name or None, task=task.id)


NOUNS: dict[Role, str] = {
    "do": "step",
    "undo": "compensation",
    "prepare": "preparation",
    "fallback": "fallback",
    "hook": "hook",
    "deadline": "run",
}


def task_name(step: str, role: Role, index: int | None) -> str:
    if role == "deadline":
        return "the run's timeout"
    item = "" if index is None else f" (item {index})"
    return (
        f"{NOUNS[role]} {step!r}{item}"
        if role in ("do", "hook")
        else f"the {NOUNS[role]} of step {step!r}{item}"
    )


def name_of(event: TaskEvent) -> str:
    return task_name(event.step, event.role, event.index)
