"""This module lists the events around the one that a run's page shows.

A run that streams or spends has many more events for that than for anything else. Consecutive events of those
kinds share one row, so that the others stay in view.
"""

from bisect import bisect_left
from collections import Counter
from itertools import groupby
from typing import Any

from orchestrator.console.spending import sum_spending
from orchestrator.durations import to_datetime
from orchestrator.events.decoding import decode
from orchestrator.events.descriptions import EventDetails, describe, list_amounts
from orchestrator.events.envelope import Record, to_event
from orchestrator.events.types import StepCalled
from orchestrator.text import counted, json_text

_ROWS_BEFORE, _ROWS_AFTER = 23, 8
_MAX_DATA_CHARS = 600
# The types whose events share a row, each with what it is about.
_FREQUENT = {"ChunksWritten": "output", "Spent": "spending", "DescendantSpent": "spending"}
# An event's description already names its task. The other fields serve only to check a claim or a replay.
_HIDDEN_FIELDS = {"task", "step", "compensation", "role", "index", "proof", "place", "required", "asked"}
# A call's settings would leave no room for its arguments.
_HIDDEN_CALL_FIELDS = {*_HIDDEN_FIELDS, "plan", "name", "function", "of", "trace"}


def history_data(records: list[Record], version: int, workflow: str | None) -> dict[str, Any]:
    """Returns the `event` of this version, and as `events` the rows around it.

    Each row has the events from its version `first` to its `version`. `last_change` is the version of the
    latest event that is neither output nor spending.
    """
    rows: list[list[Record]] = []
    for is_frequent, group in groupby(records, lambda each: each.type in _FREQUENT):
        members = list(group)
        rows += [members] if is_frequent else ([each] for each in members)
    current = bisect_left(rows, version, key=lambda row: row[-1].version)
    nearby = rows[max(current - _ROWS_BEFORE, 0) : current + 1 + _ROWS_AFTER]
    return {
        "event": _single(records[version - 1], workflow),
        "events": [_single(row[0], workflow) if len(row) == 1 else _shared(row) for row in nearby],
        "last_change": rows[-1][0].version - (records[-1].type in _FREQUENT),
    }


def _single(record: Record, workflow: str | None) -> dict[str, Any]:
    payload = decode(record)
    event = to_event(record, payload)
    hidden = _HIDDEN_CALL_FIELDS if isinstance(payload, StepCalled) else _HIDDEN_FIELDS
    data = event.data if event.emitted else payload.model_dump(exclude_defaults=True, exclude=hidden)
    return {
        **{name: getattr(event, name) for name in ("version", "at", "type", "actor")},
        "first": event.version,
        "description": str(describe(payload, EventDetails(record.stream, record.actor, workflow=workflow))),
        "data": json_text(data, _MAX_DATA_CHARS, indent=None) if data else "",
    }


def _shared(records: list[Record]) -> dict[str, Any]:
    kinds, actors = Counter(_FREQUENT[each.type] for each in records), {each.actor for each in records}
    sentences = [f"Output was written {counted(kinds['output'], 'time')}."] if "output" in kinds else []
    if "spending" in kinds:
        who = (
            "The run and its descendants"
            if any(each.type == "DescendantSpent" for each in records)
            else "The run"
        )
        sentences.append(f"{who} spent {list_amounts(sum_spending(records, 'Spent', 'DescendantSpent'))}.")
    return {
        "first": records[0].version,
        "version": records[-1].version,
        "at": to_datetime(records[-1].at_us),
        "type": " and ".join(sorted(kinds)).capitalize(),
        "actor": actors.pop() if len(actors) == 1 else counted(len(actors), "worker"),
        "description": " ".join(sentences),
        "data": "",
    }
