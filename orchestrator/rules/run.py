"""Decides a run's life: its start, a cancel, and what its graph allows next."""

from orchestrator.errors import Conflict, Refused
from orchestrator.events import types as events
from orchestrator.events.types import Payload
from orchestrator.rules.commands import Cancel, Start
from orchestrator.rules.keys import same_value
from orchestrator.rules.state import RunState
from orchestrator.rules.task import about, cancel_waiting


def start(state: RunState, command: Start, now_us: int) -> list[Payload]:
    if state.version == 0:
        return [
            events.RunStarted(
                saga=state.graph.plan.saga,
                plan=state.graph.digest,
                seed=command.seed,
                input=command.input,
                labels=command.labels,
                priority=command.priority,
                delay=command.delay,
            )
        ]
    if command.saga != state.graph.plan.saga:
        raise Conflict(f"Run {state.id!r} exists, and is of saga {state.graph.plan.saga!r}. Use another id.")
    if not same_value(state.input, command.input):
        raise Conflict(f"Run {state.id!r} exists with another input. Use another id.")
    return []


def cancel(state: RunState, command: Cancel, now_us: int) -> list[Payload]:
    if command.expected_version not in (None, state.version):
        raise Conflict(
            f"Run {state.id!r} is at version {state.version}, not {command.expected_version}. "
            "Read it again before you cancel."
        )
    if state.undoing and (state.ended_us is None or state.outcome == "cancelled"):
        return []
    if state.ended_us is not None:
        raise Refused(f"Run {state.id!r} has ended as {state.status}, so it cannot be cancelled.")
    return [events.UndoStarted(outcome="cancelled", reason=command.reason), *cancel_waiting(state)]


def follow_up(state: RunState) -> list[Payload]:
    """What the state calls for by itself. Apply these and ask again, until there is nothing."""
    if state.startable:
        delay = 0 if state.tasks else state.delay
        return [
            events.TaskEnqueued(task=task, step=step, compensation=False, delay=delay)
            for task, step in enumerate(state.startable, len(state.tasks) + 1)
        ]
    if state.undoable:
        if state.ended_us is not None:
            return [events.RunReopened()]
        return [
            events.TaskEnqueued(task=task, step=step, compensation=True, undoes=state.debts[step].owed[0])
            for task, step in enumerate(state.undoable, len(state.tasks) + 1)
        ]
    if state.skippable:
        return [about(state.forward[step], events.StepSkipped) for step in state.skippable]
    if state.open:
        return []
    if state.disputable and not state.undoing:
        return [
            about(state.forward[step], events.ResultDisputed, fence=fence)
            for fence, step in state.disputable.items()
        ]
    return [events.RunEnded(status=state.outcome)] if state.ended_us is None else []
