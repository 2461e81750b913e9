"""Whether an event can follow a run's state. `evolve` takes that on trust, since `decide` made the event."""

from typing import Any

from orchestrator.events import types as events
from orchestrator.events.snapshots import RunSnapshot
from orchestrator.rules import dropping, people, snapshots
from orchestrator.rules.basics import holds
from orchestrator.rules.sequel import follow_up
from orchestrator.rules.state import DEADLINE, FORWARD, OPEN_PHASES, RunState, Task

_BY_THE_HOLDER = {
    *(events.TaskReleased, events.TaskDeferred, events.LeaseExpired, events.Checkpointed),
    *(events.WaitStarted, events.ChildSpawned, events.AnswersStored, events.TimeoutMoved),
}
_OUTCOMES = {
    "sleep": ("elapsed",),
    "signal": ("signalled", "timed_out"),
    **dict.fromkeys(("gather", "first"), ("completed", "failed", "timed_out")),
    **dict.fromkeys(("fact", "decision"), ("met", "timed_out")),
}


def can_follow(state: RunState, event: Any) -> bool:
    """Any event but the first. What names a task, step or child that the run lacks raises `LookupError`."""
    if type(event) is events.TaskEnqueued:
        return _can_enqueue(state, event)
    if event.of_task:
        task = state.tasks[event.task]
        is_named = (event.step, event.role, event.index) == (task.node.name, task.role, task.index)
        return is_named and event.compensation == (task.role == "undo") and _can_befall(state, task, event)
    match event:
        case events.RunEnded():
            return (state.ended_us, len(state.open), state.outcome) == (None, state.open_hooks, event.status)
        case events.UndoStarted():
            return not state.undoing and state.ended_us is None
        case events.RunReleased():
            return state.gated
        case RunSnapshot():
            is_whole = event.through == state.version
            return event.fences <= event.through and (snapshots.is_at_rest(state) or not is_whole)
    return type(event) is not events.RunStarted


def is_settled(state: RunState, at_us: int) -> bool:
    """A commit holds all that follows from its command. How many items it enqueues is up to the release."""
    return all(task.phase in OPEN_PHASES for task in state.open.values()) and all(
        type(event) is events.TaskEnqueued and event.index is not None and state.steps[event.step].fresh
        for event in follow_up(state, at_us)
    )


def _can_enqueue(state: RunState, event: events.TaskEnqueued) -> bool:
    if event.task != state.last_task + 1 or event.compensation != (event.role == "undo"):
        return False
    if event.role == "hook":
        return event.index is None
    if state.ended_us is not None:
        return False
    if event.role in ("undo", "fallback"):
        of = state.tasks[event.of or DEADLINE]
        return (of.node.name, of.index) == (event.step, event.index)
    step = None if event.role == state.graph.nodes[event.step].first else state.steps[event.step]
    return event.of is None and event.index == (None if not step or step.items is None else len(step.tasks))


def _can_befall(state: RunState, task: Task, event: Any) -> bool:
    kind = type(event)
    if kind is events.TaskClaimed:
        attempt = task.attempts + (task.paused_after_us is None)
        return (task.phase, event.fence, event.attempt) == ("ready", state.fences + 1, attempt)
    if kind is events.TaskCompleted:
        return holds(task, event.fence) and (task.role != "prepare" or _counts(state, task, event.result))
    if kind in _BY_THE_HOLDER:
        return holds(task, event.fence) and (kind is not events.WaitStarted or _has_its_subject(event))
    match event:
        case events.TaskAssigned() | events.TaskStolen():
            return task.phase == "ready"
        case events.TaskDue():
            return task.phase == "delayed" and task.wait is None
        case events.ItemsListed() | events.RoutesListed():
            return (task.phase, task.role) == ("running", "prepare")
        case events.TaskFailed():
            # A lease's expiry has ended the claim already, and a breaker or a loop fails a task without one.
            phases = ("running", "ready") if event.fence else ("ready", "delayed")
            is_forward = task.role in FORWARD or event.then in ("retry", "escalate")
            return task.phase in phases and event.fence in (0, task.fence) and is_forward
        case events.TaskEscalated():
            return task.phase == "waiting" if task.id == DEADLINE else _has_just_failed(state, task)
        case events.EscalationResolved():
            is_open = state.escalations[event.escalation][0] is task
            return is_open and event.action in people.open_actions(state, task)
        case events.WaitEnded():
            return bool(
                task.wait and task.wait.name == event.name and event.outcome in _OUTCOMES[task.wait.kind]
            )
        case events.LateResult() | events.LateEnding():
            return event.fence in state.ended_claims
        case events.OwnershipTaken():
            return task.phase == "running"
        case events.ChildrenDropped():
            return [event] == dropping.drop(state, task)
        case events.ChildTold() | events.ChildEnded() | events.ChildReopened() | events.ChildPivoted():
            return state.children[event.child].task is task
    return True


def _has_just_failed(state: RunState, task: Task) -> bool:
    return task.phase == "failed" and task.id in state.open


def _counts(state: RunState, task: Task, result: object) -> bool:
    """A preparation gives whether to run the step, or how many items it has listed, each with any route."""
    step, is_fanned = state.steps[task.node.name], task.node.plan.each
    count = len(step.items or ()) if is_fanned else 1
    if result is False or not is_fanned:
        return type(result) is bool and step.items is None and len(step.routes or [None]) == 1
    return type(result) is int and result == count and (not step.routes or len(step.routes) == count)


def _has_its_subject(wait: events.WaitStarted) -> bool:
    wanted = wait.kind == "signal", wait.kind in ("gather", "first"), wait.kind in ("fact", "decision")
    found = wait.signal is not None, bool(wait.children), wait.topic is not None
    return wanted == found and (wait.kind != "sleep" or wait.seconds is not None)
