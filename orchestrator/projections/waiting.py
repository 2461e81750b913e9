"""What a run waits for, in words. A signal is given by its bare name, which programs can compare."""

from collections.abc import Iterable

from orchestrator.durations import to_datetime
from orchestrator.projections.rows import RunFields, TaskFields
from orchestrator.projections.waiters import topic_in

_FIXED = {
    "children": "its child runs",
    "siblings": "the runs that it comes after",
    "turn": "its turn in its parent's undo",
}
_TOPICS = {"fact": "a new version of fact {!r}", "decision": "the outcome of decision {!r}"}
_MAX_NAMED = 5


def in_words(run: RunFields, tasks: Iterable[TaskFields], others: Iterable[str] = ()) -> str | None:
    waits = [(task.awaits, task.due_us) for task in tasks if task.awaits]
    if run.awaits:
        waits.append((run.awaits, None))
    words = list(dict.fromkeys([*others, *(_word(*wait) for wait in waits)]))
    more = [f"{len(words) - _MAX_NAMED:,} more"] if len(words) > _MAX_NAMED else []
    return "; ".join(words[:_MAX_NAMED] + more) or None


def moment(at_us: int) -> str:
    return f"{to_datetime(at_us):%Y-%m-%dT%H:%M:%SZ}"


def _word(awaits: str, due_us: int | None) -> str:
    kind, _, name = awaits.partition(":")
    if kind == "sleep" and due_us is not None:
        return f"the end of sleep {name!r}, at {moment(due_us)}"
    if kind in _TOPICS:
        return _TOPICS[kind].format(topic_in(awaits))
    return _FIXED.get(kind, name)
