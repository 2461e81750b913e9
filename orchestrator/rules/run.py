"""Decides what is asked of a run as a whole: its start, a cancel, and its timers."""

from orchestrator.errors import Conflict, Refused
from orchestrator.events import types as events
from orchestrator.events.types import Payload
from orchestrator.rules.basics import about, check_version, turn_back, undo_for
from orchestrator.rules.commands import Cancel, Start, Wake
from orchestrator.rules.keys import same_value
from orchestrator.rules.state import DEADLINE, RunState
from orchestrator.rules.waits import run_out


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
                lineage=command.lineage,
                gated=command.gated,
                rerun_of=command.rerun_of,
            )
        ]
    if command.saga != state.graph.plan.saga:
        raise Conflict(f"Run {state.id!r} exists, and is of saga {state.graph.plan.saga!r}. Use another id.")
    if not same_value(state.input, command.input):
        raise Conflict(f"Run {state.id!r} exists with another input. Use another id.")
    return []


def cancel(state: RunState, command: Cancel, now_us: int) -> list[Payload]:
    check_version(state, command.expected_version, "cancel")
    if state.undoing and (state.ended_us is None or state.outcome == "cancelled"):
        return []
    if state.ended_us is not None:
        raise Refused(f"Run {state.id!r} has ended as {state.status}, so it cannot be cancelled.")
    if state.pivots:
        raise Refused(f"Run {state.id!r} is past its pivot, so it goes only forward and cannot be cancelled.")
    return turn_back(state, events.UndoStarted(outcome="cancelled", reason=command.reason))


def wake(state: RunState, command: Wake, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    if task.phase not in ("delayed", "waiting") or task.due_us is None or task.due_us > now_us:
        return []
    if task.id != DEADLINE:
        return [about(task, events.TaskDue) if task.wait is None else run_out(task, task.wait)]
    if state.pivots:
        return [about(task, events.TaskEscalated, why="pivot")]
    return turn_back(state, undo_for(task))
