"""This module builds the JSON for the output streams on a run's page.

A stream may be far longer than a page can show, so the console gets only its end. All of a run's streams come
in one response, because a browser opens only a few connections to a server.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from orchestrator.app.run import Run
from orchestrator.events.envelope import Event
from orchestrator.queries.chunks import RETRACTED, WRITTEN
from orchestrator.text import json_text

_MAX_STREAM_CHARS = 30_000
# All the streams share this many characters.
_TOTAL_CHARS = 150_000
_MAX_PARTS = 200
_MAX_VALUE_CHARS = 4_000
# A value with more JSON than this is shown on several lines.
_MAX_LINE_CHARS = 200


@dataclass(slots=True)
class _Tail:
    """A `_Tail` collects the end of one stream, from its last chunk backwards, until it has no more `room`.

    Each part is either consecutive chunks of text, or one other value. `is_cut` says that more came before.
    """

    room: int
    parts: list[tuple[str, list[str]]] = field(default_factory=list)
    is_cut: bool = False

    def prepend(self, value: Any) -> None:
        kind = "text" if isinstance(value, str) else "json"
        joins = kind == "text" and bool(self.parts) and self.parts[-1][0] == kind
        if self.room <= 0 or (not joins and len(self.parts) == _MAX_PARTS):
            self.is_cut = True
            return
        if not joins:
            self.parts.append((kind, []))
        text = value[-self.room :] if kind == "text" else _json(value)
        self.is_cut = kind == "text" and len(text) < len(value)
        self.parts[-1][1].append(text)
        self.room -= len(text)


def output_at(run: Run, version: int) -> dict[str, Any]:
    """Returns the end of each of a run's streams, as it stood at this version."""
    events = [each for each in run.events(type=[WRITTEN, RETRACTED]) if each.version <= version]
    return {"version": version, "is_whole": True, **_tails(events)}


def output_after(run: Run, seen: int) -> dict[str, Any]:
    """Returns what has been added to a run's streams after the version `seen`.

    If any chunk has been retracted since, this returns the streams anew, and sets `is_whole`.
    """
    events = run.events(after=seen)
    version = events[-1].version if events else seen
    if any(each.type == RETRACTED and not each.emitted for each in events):
        return output_at(run, version)
    return {"version": version, "is_whole": False, **_tails(events)}


def _tails(events: Iterable[Event]) -> dict[str, Any]:
    streams = defaultdict[str, list[Event]](list)
    for each in events:
        # A step may emit an event of its own under any name.
        if each.type in (WRITTEN, RETRACTED) and not each.emitted:
            streams[each.data["name"]].append(each)
    max_chars = min(_TOTAL_CHARS // max(len(streams), 1), _MAX_STREAM_CHARS)
    return {
        "max_chars": max_chars,
        "max_parts": _MAX_PARTS,
        "streams": [{"name": name, **_tail(own, max_chars)} for name, own in streams.items()],
    }


def _tail(events: list[Event], max_chars: int) -> dict[str, Any]:
    tail = _Tail(max_chars)
    for value in _latest_first(events):
        tail.prepend(value)
        if tail.is_cut:
            break
    parts = [{"kind": kind, "text": "".join(reversed(texts))} for kind, texts in reversed(tail.parts)]
    return {"parts": parts, "is_cut": tail.is_cut}


def _latest_first(events: list[Event]) -> Iterator[Any]:
    """Yields the chunks that these events leave in a stream, from the last to the first."""
    # For each function or checkpoint, this is the version and the index of its first chunk that is retracted.
    retracted_from: dict[tuple[int, str], tuple[int, int]] = {}
    for event in reversed(events):
        data, writer = event.data, (event.data["task"], event.data["within"])
        end = retracted_from.get(writer, (event.version + 1, 0))
        if event.type == RETRACTED:
            retracted_from[writer] = min(end, (data["since"], data["offset"]))
        elif event.version <= end[0]:
            yield from reversed(data["values"][: end[1] if event.version == end[0] else None])


def _json(value: Any) -> str:
    line = json_text(value, _MAX_VALUE_CHARS, indent=None)
    return line if len(line) <= _MAX_LINE_CHARS else json_text(value, _MAX_VALUE_CHARS)
