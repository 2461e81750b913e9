"""This module lets a workflow continue as new: the run goes on under its id, and forgets its tasks."""

from collections.abc import Mapping
from itertools import islice

from orchestrator.durations import micros
from orchestrator.events import types as events
from orchestrator.events.snapshots import ClaimEnd
from orchestrator.events.types import Payload
from orchestrator.limits import MAX_KEPT_CALL_AGE_S, MAX_KEPT_SIGNAL_IDS
from orchestrator.rules import run
from orchestrator.rules.escalations import MAX_KEPT_DECISIONS
from orchestrator.rules.handler_registry import evolves
from orchestrator.rules.state import DEADLINE_TASK, RemainingTasks, RunState, TaskState

_KEPT = "published", "signals", "buffered_signals", "signal_ids", "readable_from"
_EVENTS_PER_COPIED_ENTRY = 4


def continue_as_new(state: RunState) -> list[Payload]:
    """Returns the events that begin a workflow again, once all that its function had started has ended.

    What the run keeps is copied only once it is small beside the events since the last copy. So a long
    backlog of signals adds little to the log, and a worker still has few events to read.
    """
    continued = events.RunContinued(
        input=state.steps[state.graph.roots[0]].result(),
        through=state.version,
        fences=state.fences,
        tasks=state.last_task,
        deadline_us=state.deadline_us,
        spent=state.spent,
        reported_decisions=list(state.reported_decisions[-MAX_KEPT_DECISIONS:]),
    )
    to_copy = state.buffered_signals + min(len(state.signal_ids), MAX_KEPT_SIGNAL_IDS) + len(state.published)
    if to_copy * _EVENTS_PER_COPIED_ENTRY > state.version - state.readable_from or _tasks_to_keep(state):
        return [continued.model_copy(update={"stands_alone": False})]
    ids = islice(reversed(state.signal_ids.items()), MAX_KEPT_SIGNAL_IDS)
    copied = {
        "labels": state.labels,
        "signal_ids": [(name, id, payload) for (name, id), payload in ids][::-1],
        "published": list(state.published),
    }
    buffered = [(version, name, payload) for name, each in state.signals.items() for version, payload in each]
    kept = (events.SignalKept(name=name, payload=payload) for _, name, payload in sorted(buffered))
    return [continued.model_copy(update=copied), *kept]


def _tasks_to_keep(state: RunState) -> list[TaskState]:
    """Returns the undone calls that a late report would have to undo again, with their compensations.

    A worker that has died never reports, so a call is kept only for a limited time.
    """
    since_us = state.steps[state.graph.roots[0]].tasks[0].since_us - micros(MAX_KEPT_CALL_AGE_S)
    calls = {
        task
        for task in state.tasks.values()
        if task.lost_fences
        and task.call is not None
        and task.since_us > since_us
        and _awaits_report(state, task)
    }
    if not calls:
        return []
    return [
        task for task in state.tasks.values() if task in calls or (task.of in calls and task.role != "wait")
    ]


def _awaits_report(state: RunState, task: TaskState) -> bool:
    is_undone = (
        task.pending_undo is not None and not task.pending_undo.is_final and "undo" in task.node.actions
    )
    return is_undone and any(state.ended_claims[fence] == "lost" for fence in task.lost_fences)


def _keep(state: RunState, task: TaskState, ended_claims: Mapping[int, ClaimEnd]) -> None:
    """Puts a task back into the run, with no ties to the calls that the run has forgotten."""
    state.tasks[task.id], task.started, task.subtasks = task, None, None
    for fence in filter(None, (*task.lost_fences, task.fence)):
        state.ended_claims[fence] = ended_claims[fence]
    if (call := task.call) is not None:
        call.batch, call.has_turn, call.level = None, True, 0


def _can_continue(state: RunState, event: events.RunContinued) -> bool:
    return state.continues and not (state.open or state.undoing) and event == continue_as_new(state)[0]


@evolves(events.RunContinued, valid_if=_can_continue)
def _on_continued(state: RunState, event: events.RunContinued, at_us: int) -> None:
    """Begins the workflow again. If the event stands alone, the events before it may not have been read."""
    kept = [] if event.stands_alone else _tasks_to_keep(state)
    steps, ended_claims = state.steps, state.ended_claims
    state.reset(keep=("published",) if event.stands_alone else _KEPT)
    state.tasks = RemainingTasks()
    for task in kept:
        state.steps[task.node.name] = steps[task.node.name]
        _keep(state, task, ended_claims)
    state.version = state.continued_version = event.through + 1
    state.input, state.has_new_input, state.has_new_labels = event.input, True, True
    state.fences, state.last_task, state.aged_from_us = event.fences, event.tasks, at_us
    state.spent, state.reported_decisions = event.spent, event.reported_decisions
    if event.stands_alone:
        state.readable_from, state.labels = state.version, event.labels
        state.signal_ids = {(name, id): payload for name, id, payload in event.signal_ids}
        state.published = dict.fromkeys(event.published) | state.published
    state.steps_to_start = dict.fromkeys(state.graph.roots)
    if event.deadline_us is not None:
        run.start_timeout(state, at_us)
        state.tasks[DEADLINE_TASK].due_us = state.deadline_us = event.deadline_us
