"""A run as a whole: its start, a cancel, its timers, its undo and its end."""

from orchestrator.durations import micros
from orchestrator.errors import Refused
from orchestrator.events import types as events
from orchestrator.events.types import Failure, Payload
from orchestrator.rules import deadline, starts, undo
from orchestrator.rules.basics import about, check_version, turn_back, undo_for
from orchestrator.rules.commands import Cancel, Start, Wake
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
                key=command.key,
                assign=command.assign,
                source=command.source,
                trace=command.trace,
            )
        ]
    starts.check_repeat(state, command, now_us)
    return []


def cancel(state: RunState, command: Cancel, now_us: int) -> list[Payload]:
    check_version(state, command.expected_version, "cancel")
    if state.undoing and (state.ended_us is None or state.outcome == "cancelled"):
        return []
    # A late result may have reopened a run whose snapshot has kept nothing for undoing the rest.
    if state.ended_us is not None or state.summed_at:
        raise Refused(f"Run {state.id!r} has ended as {state.outcome}, so it cannot be cancelled.")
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


def on_started(state: RunState, event: events.RunStarted, at_us: int) -> None:
    state.seed, state.input, state.labels = event.seed, event.input, event.labels
    state.priority, state.delay, state.created_us = event.priority, event.delay, at_us
    state.lineage, state.gated, state.source = event.lineage, event.gated, event.source
    state.key, state.assign, state.aged_from_us = event.key, event.assign, at_us
    state.trace, state.startable = event.trace, dict.fromkeys(state.graph.roots)
    if state.graph.plan.timeout is not None and not event.gated:
        deadline.arm(state, at_us + micros(event.delay))


def on_released(state: RunState, event: events.RunReleased, at_us: int) -> None:
    state.gated = False
    if state.undoing:
        undo.unwind_if_stopped(state)
    else:
        deadline.arm(state, at_us)


def on_undo_started(state: RunState, event: events.UndoStarted, at_us: int) -> None:
    state.undone, state.stop_us = event.outcome, at_us + micros(state.graph.plan.grace)
    state.error_step, state.gated = event.step, event.gated
    if event.task is None:
        state.error = event.error or Failure(type="Cancelled", message=event.reason)
    else:
        state.error = (deadline.expire(state) if event.task == DEADLINE else state.tasks[event.task]).error
    deadline.disarm(state)
    undo.begin(state)


def on_ended(state: RunState, event: events.RunEnded, at_us: int) -> None:
    state.ended_us, state.unconsumed = at_us, event.unconsumed
    if DEADLINE in state.tasks:
        deadline.disarm(state)
    if "on_end" in state.graph.hooks and state.told_end != event.status:
        state.told_end, state.untold[None] = event.status, (None, state.version)


def on_reopened(state: RunState, event: events.RunReopened, at_us: int) -> None:
    state.ended_us = None
