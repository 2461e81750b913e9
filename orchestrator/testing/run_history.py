"""This module writes a run's history in plain words, for the message of a test that has failed."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from orchestrator.app.run import Run
from orchestrator.durations import in_words
from orchestrator.events.decoding import EVENT_TYPES
from orchestrator.events.descriptions import EventDetails, describe
from orchestrator.events.envelope import RUN_PREFIX, Event
from orchestrator.queries.saga_plans import Plans
from orchestrator.store.connection import Connection
from orchestrator.text import printable

_MAX_LINES = 80
_MAX_CHILDREN = 20
_MAX_VALUE_CHARS = 100
# These events are the engine's own bookkeeping. Every other type gets a line.
_BOOKKEEPING = {
    *("TaskEnqueued", "TaskDue", "TaskAssigned", "TaskStolen", "TaskClaimed", "TaskReleased", "TimeoutMoved"),
    *("ItemsListed", "RoutesListed", "AnswersStored", "OwnershipTaken", "RunReleased", "RunSnapshot"),
    *("ChildTold", "ChildEnded", "ChildReopened", "ChildPivoted", "DescendantSpent", "DescendantAsked"),
}


@dataclass(slots=True)
class _ShownRun:
    """A `_ShownRun` has the label for a run's lines in a history, and the run's workflow, if any."""

    prefix: str
    workflow: str | None


def history(run: Run[Any]) -> str:
    """Returns a line for each thing that happened to the run, with its time since the start.

    That includes its calls of steps, its children, and the calls of entities that it waited for. The middle
    of a long history is left out.
    """
    return history_with(run, ())


def history_with(run: Run[Any], entity_calls: Iterable[str]) -> str:
    """Returns the history of a run as `history` does, together with those of some calls of entities."""
    shown: dict[str, _ShownRun] = {}
    events = [*_events_of_run_tree(run, "", shown)]
    for run_id in entity_calls:
        events += _events_of_run_tree(Run(run._runtime, run_id), None, shown)
    events = _with_output_merged(sorted(events, key=lambda event: event.position))
    latest_of_task = {(event.stream, event.data["task"]): event for event in events if "role" in event.data}
    lines = []
    for event in events:
        # A claim is worth a line only if nothing has come of it.
        is_open_claim = (
            event.type == "TaskClaimed" and latest_of_task[event.stream, event.data["task"]] is event
        )
        if is_open_claim or event.type not in _BOOKKEEPING:
            elapsed = "+" + in_words(max((event.at - events[0].at).total_seconds(), 0))
            own = shown[event.stream.removeprefix(RUN_PREFIX)]
            lines.append(printable(f"{elapsed:>7}  {own.prefix}{_sentence(event, own.workflow)}"))
    if len(lines) > _MAX_LINES:
        gap = f"{'':7}  ({len(lines) - _MAX_LINES:,} lines left out)"
        lines[_MAX_LINES // 4 : -_MAX_LINES * 3 // 4] = [gap]
    return "\n".join(lines)


def _with_output_merged(events: Iterable[Event]) -> list[Event]:
    """Merges what a task has written to one stream, and what it has spent, between its other events."""
    merged: list[Event] = []
    # By run and task: the data of the events that take in later ones, by the output stream, or None.
    growing: dict[tuple[str, object], dict[str | None, dict[str, Any]]] = {}
    for event in events:
        data, task = event.data, (event.stream, event.data.get("task"))
        if event.type != "ChunksWritten" and (event.type != "Spent" or data.get("overrun")):
            growing.pop(task, None)
            merged.append(event)
        elif (first := growing.setdefault(task, {}).get(data.get("name"))) is None:
            growing[task][data.get("name")] = own = deepcopy(data)
            merged.append(replace(event, data=own))
        elif event.type == "ChunksWritten":
            first["values"] += data["values"]
        else:
            for name, amount in data["amounts"].items():
                first["amounts"][name] = round(first["amounts"].get(name, 0) + amount, 9)
    return merged


def _sentence(event: Event, workflow: str | None) -> str:
    details = EventDetails(event.stream, event.actor, _MAX_VALUE_CHARS, workflow=workflow)
    return describe(EVENT_TYPES[event.type](**event.data), details).sentence(_MAX_VALUE_CHARS)


def _events_of_run_tree(run: Run[Any], prefix: str | None, shown: dict[str, _ShownRun]) -> Iterator[Event]:
    """Yields the events of a run and of the runs that it has started or waited for, and adds them to `shown`.

    The run's lines are labelled with `prefix`, or else with its saga's name. It leaves out the events that
    the user's steps emitted, and the waits for called steps, since the calls have lines of their own.
    """
    if run.id in shown or len(shown) > _MAX_CHILDREN:
        return
    own, waits_for_calls = _ShownRun(prefix or "", None), set[int]()
    shown[run.id] = own
    for event in filter(lambda event: not event.emitted, run.events()):
        data = event.data
        if event.type == "RunStarted":
            own.prefix = f"{data['saga']}: " if prefix is None else prefix
            own.workflow = run._runtime.read(partial(_workflow_name, digest=data["plan"]))
        elif event.type == "WaitStarted" and data["kind"] == "outcomes":
            waits_for_calls.add(data["task"])
            continue
        elif event.type == "WaitEnded" and data["task"] in waits_for_calls:
            waits_for_calls.remove(data["task"])
            continue
        yield event
        if event.type == "ChildSpawned":
            label = f"{own.prefix}{data['name']}: "
            yield from _events_of_run_tree(Run(run._runtime, data["child"]), label, shown)
        elif event.type == "WaitStarted" and data["kind"] == "entity":
            yield from _events_of_run_tree(Run(run._runtime, data["topic"]), None, shown)


def _workflow_name(connection: Connection, plans: Plans, digest: str) -> str | None:
    plan = plans.graph(connection, digest).plan
    return plan.saga if plan.workflow else None
