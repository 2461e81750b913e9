"""This module lets a workflow continue as new: the run goes on under its id, and forgets its earlier tasks."""

from itertools import islice

from orchestrator.events import types as events
from orchestrator.events.types import Payload
from orchestrator.limits import MAX_KEPT_SIGNAL_IDS
from orchestrator.rules import run
from orchestrator.rules.handler_registry import evolves
from orchestrator.rules.state import DEADLINE_TASK, RunState


def continue_as_new(state: RunState) -> list[Payload]:
    """Returns the events that begin a workflow again, once all that its function had started has ended."""
    ids = islice(reversed(state.signal_ids.items()), MAX_KEPT_SIGNAL_IDS)
    continued = events.RunContinued(
        input=state.steps[state.graph.roots[0]].result(),
        through=state.version,
        fences=state.fences,
        tasks=state.last_task,
        labels=state.labels,
        signal_ids=[(name, id, payload) for (name, id), payload in ids][::-1],
        published=list(state.published),
        deadline_us=state.deadline_us,
    )
    buffered = [(version, name, payload) for name, each in state.signals.items() for version, payload in each]
    kept = (events.SignalKept(name=name, payload=payload) for _, name, payload in sorted(buffered))
    return [continued, *kept]


def _can_continue(state: RunState, event: events.RunContinued) -> bool:
    return state.continues and not (state.open or state.undoing) and event == continue_as_new(state)[0]


@evolves(events.RunContinued, valid_if=_can_continue)
def _on_continued(state: RunState, event: events.RunContinued, at_us: int) -> None:
    """Begins the workflow again, whether or not the events since the run's first were read."""
    state.reset(keep=("published",))
    state.version = state.continued_version = event.through + 1
    state.input, state.labels, state.has_new_input, state.has_new_labels = (
        event.input,
        event.labels,
        True,
        True,
    )
    state.fences, state.last_task, state.aged_from_us = event.fences, event.tasks, at_us
    state.signal_ids = {(name, id): payload for name, id, payload in event.signal_ids}
    state.published = dict.fromkeys(event.published) | state.published
    state.steps_to_start = dict.fromkeys(state.graph.roots)
    if event.deadline_us is not None:
        run.start_timeout(state, at_us)
        state.tasks[DEADLINE_TASK].due_us = state.deadline_us = event.deadline_us
