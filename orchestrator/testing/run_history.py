"""This module writes a run's history in plain words, for the message of a test that has failed."""

from collections.abc import Iterator

from orchestrator.app.run import Run
from orchestrator.durations import in_words
from orchestrator.events.descriptions import describe_event
from orchestrator.events.envelope import RUN_PREFIX, Event
from orchestrator.text import printable

_MAX_LINES = 80
_MAX_CHILDREN = 20
_MAX_VALUE_CHARS = 100
# These events are the engine's own bookkeeping. Every other type gets a line.
_BOOKKEEPING = {
    *("TaskEnqueued", "TaskDue", "TaskAssigned", "TaskStolen", "TaskClaimed", "TaskReleased", "TimeoutMoved"),
    *("ItemsListed", "RoutesListed", "AnswersStored", "OwnershipTaken", "RunReleased", "RunSnapshot"),
    *("ChildTold", "ChildEnded", "ChildReopened", "ChildPivoted"),
}


def history(run: Run) -> str:
    """Returns a line for each thing that happened to the run and its children, with its time since the start.

    The middle of a long history is left out.
    """
    prefixes = {run.id: ""}
    events = sorted(_events_of_run_tree(run, prefixes), key=lambda event: event.position)
    latest_of_task = {(event.stream, event.data["task"]): event for event in events if "role" in event.data}
    lines = []
    for event in events:
        # A claim is worth a line only if nothing has come of it.
        is_open_claim = (
            event.type == "TaskClaimed" and latest_of_task[event.stream, event.data["task"]] is event
        )
        if is_open_claim or event.type not in _BOOKKEEPING:
            elapsed = "+" + in_words(max((event.at - events[0].at).total_seconds(), 0))
            prefix = prefixes[event.stream.removeprefix(RUN_PREFIX)]
            sentence = describe_event(event, max_value_chars=_MAX_VALUE_CHARS).sentence(_MAX_VALUE_CHARS)
            lines.append(printable(f"{elapsed:>7}  {prefix}{sentence}"))
    if len(lines) > _MAX_LINES:
        gap = f"{'':7}  ({len(lines) - _MAX_LINES:,} lines left out)"
        lines[_MAX_LINES // 4 : -_MAX_LINES * 3 // 4] = [gap]
    return "\n".join(lines)


def _events_of_run_tree(run: Run, prefixes: dict[str, str]) -> Iterator[Event]:
    """Yields the events of a run and its descendants, except those that the user's steps emitted.

    It also fills in `prefixes`, which maps each child run's id to the label for its lines in the history.
    """
    for event in run.events():
        if not event.emitted:
            yield event
        if event.type == "ChildSpawned" and len(prefixes) <= _MAX_CHILDREN:
            child = event.data["child"]
            prefixes[child] = f"{prefixes[run.id]}{event.data['name']}: "
            yield from _events_of_run_tree(Run(run._runtime, child), prefixes)
