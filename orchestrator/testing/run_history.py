"""A run's history in plain words, for the message of a test that has failed."""

import json
from collections.abc import Iterator
from typing import Any

from orchestrator.app.run import Run
from orchestrator.durations import in_words
from orchestrator.events.envelope import RUN_PREFIX, Event
from orchestrator.rules.common import task_name
from orchestrator.text import safe

_MAX_LINES = 80
_MAX_CHILDREN = 20
_MAX_VALUE_CHARS = 100
# Events that are not here are the engine's book-keeping.
_WORDS = {
    "RunStarted": "saga {saga!r} starts with {input}",
    "TaskCompleted": "{task} completes{result}",
    "TaskFailed": "{task} fails on attempt {attempt}: {error}",
    "TaskDeferred": "{task} asks to be tried later",
    "LeaseExpired": "{task} loses its claim: its worker is dead or stalled",
    "LateResult": "{task} completes{result} under a lost claim, too late",
    "LateEnding": "{task} ends under a lost claim, with no result",
    "ChildrenDropped": "{task} ends without some children, which are undone",
    "TaskCancelled": "{task} is stopped",
    "StepSkipped": "{task} is skipped",
    "Checkpointed": "{task} stores {name!r}: {value}",
    "WaitStarted": "{task} waits: {kind} {name!r}",
    "WaitEnded": "{task} ends its wait {name!r}: {outcome}",
    "SignalReceived": "signal {name!r} comes with {payload}",
    "ChildSpawned": "{task} starts child {name!r}",
    "TaskEscalated": "{task} waits for a person",
    "EscalationResolved": "{task} gets {action!r} from {by}",
    "UndoStarted": "the run turns back, to be {outcome}",
    "RunReopened": "the run is reopened",
    "RunEnded": "the run ends {status}",
}


def history(run: Run) -> str:
    """A line for each thing that happened to the run and its children, with its time since the start."""
    names = {run.id: ""}
    events = sorted(_family(run, names), key=lambda event: event.position)
    claims = {(each.stream, each.data["task"]): each for each in events if _is_of_task(each)}
    lines = []
    for event in events:
        # A claim is worth a line only if nothing came of it.
        is_open = event.type == "TaskClaimed" and claims.get((event.stream, event.data.get("task"))) is event
        if words := "{task} is running on {worker}" if is_open else _WORDS.get(event.type):
            since_s = (event.at - events[0].at).total_seconds()
            where = names[event.stream.removeprefix(RUN_PREFIX)]
            lines.append(
                safe(f"{'+' + in_words(max(since_s, 0)):>7}  {where}{words.format_map(_fields(event))}")
            )
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES // 4 : -_MAX_LINES * 3 // 4] = [
            f"{'':7}  ({len(lines) - _MAX_LINES:,} lines left out)"
        ]
    return "\n".join(lines)


def _family(run: Run, names: dict[str, str]) -> Iterator[Event]:
    for event in run.events():
        yield event
        if event.type == "ChildSpawned" and len(names) <= _MAX_CHILDREN:
            names[child := event.data["child"]] = f"{names[run.id]}{event.data['name']}: "
            yield from _family(Run(run._runtime, child), names)


def _is_of_task(event: Event) -> bool:
    return not event.emitted and "role" in event.data


def _fields(event: Event) -> dict[str, Any]:
    data = event.data
    fields = data | {name: short(data[name]) for name in ("input", "value", "payload") if name in data}
    fields["result"] = "" if data.get("result") is None else f" with {short(data['result'])}"
    if _is_of_task(event):
        fields["task"] = task_name(data["step"], data["role"], data["index"])
    if error := data.get("error"):
        fields["error"] = _cut(f"{error['type']}: {error['message']}")
    return fields


def short(value: Any) -> str:
    return _cut(json.dumps(value, ensure_ascii=False))


def _cut(text: str) -> str:
    return text if len(text) <= _MAX_VALUE_CHARS else f"{text[: _MAX_VALUE_CHARS - 3]}..."
