"""This module is the entry point to the state machine of a run.

The engine calls `decide` to turn a command into events, and `evolve` to apply each event. It then calls
`follow_up`, and applies those events too, until there are no more. Replaying a run needs only `evolve`.
"""

from orchestrator.events import types as events
from orchestrator.events.types import Payload

# Importing a module registers its rules, so every module with rules of a run must be listed here.
from orchestrator.rules import (  # noqa: F401
    budgets,
    calls,
    checkpoints,
    children,
    chunks,
    claims,
    continuation,
    entity_turns,
    escalations,
    failures,
    late_results,
    owned_resources,
    progress,
    questions,
    run,
    signals,
    snapshots,
    tasks,
    unneeded_work,
    waits,
)
from orchestrator.rules.handler_registry import DECIDE, EVOLVE, IMPORT_CHECKS, OPERATOR_ACTIONS, Command
from orchestrator.rules.state import OPEN_PHASES, RunState

# The names of the event types that concern a whole run, and not one of its tasks.
WHOLE_RUN_EVENTS = frozenset(kind.__name__ for kind in EVOLVE if not issubclass(kind, events.TaskEvent))
# The commands with which the holder of a claim reports on its attempt.
TaskReport = (
    claims.CompleteTask
    | failures.FailTask
    | claims.ReleaseTask
    | claims.DeferTask
    | waits.BeginWait
    | claims.MoveTimeout
)
# The commands with which a running step records a call, and keeps its claim.
CallCommand = (
    checkpoints.StoreCheckpoint
    | children.SpawnChild
    | progress.SetLabels
    | progress.PublishValue
    | progress.CommitWork
)


def decide(state: RunState, command: Command, now_us: int) -> list[Payload]:
    """Returns the events that a command leads to, or raises the command's refusal. The state is not changed.

    An empty list means that the command is a repeat, or is out of date.
    """
    return DECIDE[type(command)](state, command, now_us)


def evolve(state: RunState, event: Payload, at_us: int) -> RunState:
    """Applies an event to a run's state in place, and returns that state. The event is not validated."""
    state.version += 1
    task = EVOLVE[type(event)](state, event, at_us)
    if task is not None:
        task.version, task.since_us = state.version, at_us
    return state


def follow_up(state: RunState, now_us: int) -> list[Payload]:
    """Returns the next events that follow from a run's state with no command, such as enqueuing a step.

    Apply the events and call this function again, until it returns an empty list.
    """
    if state.tasks_to_retract:
        return chunks.retract_unsettled(state)
    if state.steps_to_start:
        if not state.gated:
            return tasks.start_steps(state)
        if state.delay and not state.last_task:
            return tasks.delay_turn(state)
    if state.tasks_to_stop:
        return tasks.stop_tasks(state)
    if state.orders_to_send:
        return children.send_orders(state)
    if state.waits_to_end:
        return [waits.end_next_wait(state, now_us)]
    if state.hooks_to_call and (found := tasks.enqueue_hook(state)):
        return found
    if state.abandoned:
        return run.end_abandoned(state) or _undo_or_bypass(state)
    if state.blocked_by_pivot and not state.pivots:
        failed = next(iter(state.blocked_by_pivot))
        return run.start_undo(state, run.undo_caused_by(failed, failed.error, failed.failed_wait))
    if state.steps_to_fill and (found := tasks.enqueue_items(state)):
        return found
    if state.ended_us is not None and (state.awaited_children or _has_more_to_undo(state)):
        return [events.RunReopened()]
    if (state.tasks_to_compensate or state.tasks_to_bypass) and (found := _undo_or_bypass(state)):
        return found
    if len(state.open) > state.open_hooks or state.awaited_children or state.gated:
        return []
    if state.results_to_dispute and not state.undoing:
        return late_results.dispute(state)
    if state.continues and not state.undoing:
        return [] if state.open else continuation.continue_as_new(state)
    return [run.end(state)] if state.ended_us is None else []


def _undo_or_bypass(state: RunState) -> list[Payload]:
    if found := tasks.enqueue_compensations(state):
        return found
    return [tasks.next_bypass_event(state)] if state.tasks_to_bypass else []


def _has_more_to_undo(state: RunState) -> bool:
    """Returns whether a compensation is due, apart from those of the steps that a hook has called."""
    return any(task.purpose != "hook" for due in state.tasks_to_compensate.values() for task in due)


def allowed_actions(state: RunState) -> list[str]:
    """Returns the sorted names of the operator's actions that would now be accepted and change the run.

    Each action registers its name with `operator_action`. A rerun is not listed, because it starts another
    run.
    """
    return sorted(name for name, is_allowed in OPERATOR_ACTIONS.items() if is_allowed(state))


def can_follow(state: RunState, event: Payload) -> bool:
    """Returns whether an imported event can be the next event of a run that has started.

    Raises `LookupError` if the event is not a run's, or names a task, step or child that the run lacks.
    """
    is_of_existing_task = isinstance(event, events.TaskEvent) and not isinstance(event, events.TaskEnqueued)
    if is_of_existing_task and not tasks.describes_its_task(state, event):  # type: ignore[arg-type]
        return False
    return IMPORT_CHECKS[type(event)](state, event)


def is_at_commit_boundary(state: RunState, at_us: int) -> bool:
    """Returns whether a run's state is one that a whole transaction can have left, with no event missing.

    A transaction also appends the events that follow automatically, such as enqueuing the next step. Only the
    items of a fan-out step may be left to enqueue, because another release of the library may enqueue fewer
    items at a time than this one.
    """
    return all(task.phase in OPEN_PHASES for task in state.open.values()) and all(
        type(event) is events.TaskEnqueued and event.index is not None and state.steps[event.step].unclaimed
        for event in follow_up(state, at_us)
    )
