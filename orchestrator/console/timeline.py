"""This module lays out a run's attempts for the console's timeline, which has one track for each worker.

A track shows each attempt as a bar. A track with too many attempts shows a histogram over time instead.
"""

from collections import defaultdict
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from orchestrator.events.plan import Plan
from orchestrator.history.task_names import name_of
from orchestrator.history.time_breakdown import TaskInterval
from orchestrator.rules.state import RunState
from orchestrator.text import name_with_actor

_MAX_WORKERS = 16
_MAX_BARS = 100
_MAX_ROWS = 8
_HISTOGRAM_BUCKETS = 120


class _Extent(NamedTuple):
    """An extent is where a task attempt's bar lies on the timeline, in fractions of the whole width."""

    left: float
    width: float


def timeline_data(
    attempts: list[TaskInterval], state: RunState, began_us: int, now_us: int
) -> dict[str, Any]:
    """Returns the JSON for the console's timeline of a run's task attempts.

    The timeline begins when the run's first task was claimed, and its length is in the field `seconds`.
    `began_us` is when the run started, or last continued as new.
    """
    first_us = min((each.start_us for each in attempts), default=began_us)
    last_us = max((each.end_us for each in attempts), default=first_us)
    length_us = max(max(last_us, now_us if state.ended_us is None else state.ended_us) - first_us, 1)
    tracks: dict[str | None, list[TaskInterval]] = defaultdict(list)
    for each in attempts:
        worker = each.worker and name_with_actor(each.worker, each.via)
        has_room = worker in tracks or len(tracks) < _MAX_WORKERS
        tracks[worker if has_room else None].append(each)
    return {
        "waited": (first_us - began_us) / 1e6,
        "seconds": length_us / 1e6,
        "tracks": [
            _track(state.graph.plan, worker, own, first_us, length_us) for worker, own in tracks.items()
        ],
    }


def _track(
    plan: Plan, worker: str | None, attempts: list[TaskInterval], start_us: int, length_us: int
) -> dict[str, Any]:
    """Returns the JSON for one worker's track on a run's timeline.

    Only a limited number of workers get a track of their own. `worker` is None for the track of all the rest.
    """
    extents = [
        _Extent(min(max((each.start_us - start_us) / length_us, 0), 1), each.length_us / length_us)
        for each in attempts
    ]
    # A function that waits, or calls a step, is claimed several times in one attempt.
    count = len({(each.task.id, each.attempt) for each in attempts})
    track = {"worker": worker, "count": count, "failed": sum(each.has_failed for each in attempts)}
    if len(attempts) <= _MAX_BARS and (rows := _assign_rows(attempts)):
        return track | {"attempts": list(map(partial(_bar, plan), attempts, extents, rows))}
    return track | {"histogram": _histogram(attempts, extents)}


def _assign_rows(attempts: list[TaskInterval]) -> list[int] | None:
    """Returns a row number for each attempt so that no bars overlap, or None if that takes too many rows."""
    row_ends: list[int] = []
    rows = []
    for each in attempts:
        row = next((row for row, end_us in enumerate(row_ends) if end_us <= each.start_us), len(row_ends))
        rows.append(row)
        row_ends[row : row + 1] = [each.end_us]
    return rows if len(row_ends) <= _MAX_ROWS else None


def _bar(plan: Plan, attempt: TaskInterval, extent: _Extent, row: int) -> dict[str, Any]:
    task = attempt.task
    return {
        "step": task.node.name,
        "what": name_of(plan, task),
        "attempt": attempt.attempt,
        "outcome": attempt.outcome,
        "tone": _tone(attempt),
        "seconds": attempt.length_us / 1e6,
        "left": extent.left,
        "width": extent.width,
        "row": row,
    }


def _tone(attempt: TaskInterval) -> str:
    """Returns the CSS class that gives an attempt its colour."""
    if attempt.has_failed:
        return "failed"
    if attempt.task.role == "undo":
        return "compensated" if attempt.outcome else "compensating"
    return {None: "running", "completed": "completed"}.get(attempt.outcome, "waiting")


def _histogram(attempts: list[TaskInterval], extents: list[_Extent]) -> dict[str, list[int]]:
    """Counts the task attempts that overlap each time bucket of the timeline, separately for each colour."""
    buckets = _HISTOGRAM_BUCKETS
    changes: dict[str, list[int]] = defaultdict(lambda: [0] * (buckets + 1))
    for attempt, extent in zip(attempts, extents, strict=True):
        deltas = changes[_tone(attempt)]
        deltas[min(int(extent.left * buckets), buckets - 1)] += 1
        deltas[min(int((extent.left + extent.width) * buckets) + 1, buckets)] -= 1
    return {tone: list(accumulate(deltas))[:-1] for tone, deltas in changes.items()}
