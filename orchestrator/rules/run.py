"""A run as a whole: its start, a cancel, its timers, its undo and its end.

MERGED: Decides whether a start with the id of an existing run repeats the start of that run, or conflicts
with it.

Only what the caller chose is compared. What the code or a policy file chose may have changed in a deploy.
"""

from typing import Any

from orchestrator.durations import micros
from orchestrator.errors import Conflict, Refused
from orchestrator.events import types
from orchestrator.events.types import Failure, Payload
from orchestrator.rules import run_timeout, undo
from orchestrator.rules.commands import CancelRun, StartRun, WakeTask
from orchestrator.rules.common import check_version, task_event, turn_back, undo_for
from orchestrator.rules.derived_keys import same_value
from orchestrator.rules.dispatch import operator_action
from orchestrator.rules.state import DEADLINE, RunState
from orchestrator.rules.waits import run_out

# A caller that computes a delay from a due time reads its own clock, some time before the start is stored.
_DELAY_TOLERANCE_S = 30


def check_repeat(state: RunState, command: StartRun, now_us: int) -> None:
    """Raises `Conflict`, with the first difference."""
    plan = state.graph.plan
    if command.saga != plan.saga:
        raise _conflict(state, f"exists, and is of saga {plan.saga!r}")
    if not same_value(state.input, command.input):
        raise _conflict(state, "exists with another input")
    if "queue" in command.options and not (len(plan.steps) == 1 and plan.steps[0].remote):
        raise _conflict(state, "exists, and is not a lone task")
    recorded = _options_of(state)
    for name, given in command.options.items():
        if name == "delay":
            is_same = _is_same_delay(state, given, now_us)
        elif name in ("labels", "priority"):
            # These do not change what runs or where, so a repeat may leave them out.
            is_same = not given or recorded[name] == given
        else:
            is_same = recorded[name] == given or name in plan.steps[0].do.set_for_step
        if not is_same:
            raise _conflict(state, f"exists with {name}={recorded[name]!r}, not {given!r}")


def _options_of(state: RunState) -> dict[str, Any]:
    """Those from `queue` on are given only for a lone task."""
    step = state.graph.plan.steps[0]
    return {
        "labels": state.labels,
        "priority": state.priority,
        "delay": state.delay,
        "key": state.key,
        "assign": state.assign,
        "queue": step.do.queue,
        "pin": step.do.pin,
        "requires": step.do.requires,
        "on_failure": step.on_failure,
        **dict(step.do.retry),
    }


def _is_same_delay(state: RunState, delay: float, now_us: int) -> bool:
    """A repeat gives the same length of time again, or what is left of it by now."""
    if delay and not state.delay:
        return False
    left = state.delay - (now_us - state.created_us) / 1e6
    return left - _DELAY_TOLERANCE_S <= delay <= state.delay + _DELAY_TOLERANCE_S


def _conflict(state: RunState, difference: str) -> Conflict:
    return Conflict(f"Run {state.id!r} {difference}. Use another id.")


def start(state: RunState, command: StartRun, now_us: int) -> list[Payload]:
    if state.version == 0:
        return [
            types.RunStarted(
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
    check_repeat(state, command, now_us)
    return []


def cancel(state: RunState, command: CancelRun, now_us: int) -> list[Payload]:
    check_version(state, command.expected_version, "cancel")
    if _is_cancel_redundant(state):
        return []
    if refusal := _cancel_refusal(state):
        raise refusal
    return turn_back(state, types.UndoStarted(outcome="cancelled", reason=command.reason))


@operator_action("cancel")
def _allows_cancel(state: RunState) -> bool:
    return not _is_cancel_redundant(state) and _cancel_refusal(state) is None


def _is_cancel_redundant(state: RunState) -> bool:
    return state.undoing and (state.ended_us is None or state.outcome == "cancelled")


def _cancel_refusal(state: RunState) -> Refused | None:
    # A late result may have reopened a run whose snapshot has kept nothing for undoing the rest.
    if state.ended_us is not None or state.summed_at:
        return Refused(f"Run {state.id!r} has ended as {state.outcome}, so it cannot be cancelled.")
    if state.pivots:
        return Refused(
            f"Run {state.id!r} is past its pivot, so it goes only forward and cannot be cancelled."
        )
    return None


def wake(state: RunState, command: WakeTask, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    if task.phase not in ("delayed", "waiting") or task.due_us is None or task.due_us > now_us:
        return []
    if task.id != DEADLINE:
        return [task_event(task, types.TaskDue) if task.wait is None else run_out(task, task.wait)]
    if state.pivots:
        return [task_event(task, types.TaskEscalated, why="pivot")]
    return turn_back(state, undo_for(task))


def on_started(state: RunState, event: types.RunStarted, at_us: int) -> None:
    state.seed, state.input, state.labels = event.seed, event.input, event.labels
    state.priority, state.delay, state.created_us = event.priority, event.delay, at_us
    state.lineage, state.gated, state.source = event.lineage, event.gated, event.source
    state.key, state.assign, state.aged_from_us = event.key, event.assign, at_us
    state.trace, state.startable = event.trace, dict.fromkeys(state.graph.roots)
    if state.graph.plan.timeout is not None and not event.gated:
        run_timeout.arm(state, at_us + micros(event.delay))


def on_released(state: RunState, event: types.RunReleased, at_us: int) -> None:
    state.gated = False
    if state.undoing:
        undo.unwind_if_stopped(state)
    else:
        run_timeout.arm(state, at_us)


def on_undo_started(state: RunState, event: types.UndoStarted, at_us: int) -> None:
    state.undone, state.stop_us = event.outcome, at_us + micros(state.graph.plan.grace)
    state.error_step, state.gated = event.step, event.gated
    if event.task is None:
        state.error = event.error or Failure(type="Cancelled", message=event.reason)
    else:
        state.error = (run_timeout.expire(state) if event.task == DEADLINE else state.tasks[event.task]).error
    run_timeout.disarm(state)
    undo.begin(state)


def on_ended(state: RunState, event: types.RunEnded, at_us: int) -> None:
    state.ended_us, state.unconsumed = at_us, event.unconsumed
    if DEADLINE in state.tasks:
        run_timeout.disarm(state)
    if "on_end" in state.graph.hooks and state.told_end != event.status:
        state.told_end, state.untold[None] = event.status, (None, state.version)


def on_reopened(state: RunState, event: types.RunReopened, at_us: int) -> None:
    state.ended_us = None
