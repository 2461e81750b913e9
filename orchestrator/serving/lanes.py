"""A run's attempts by worker, for drawing: each of a few, and the density of many."""

from collections import defaultdict
from itertools import accumulate
from typing import Any

from orchestrator.forensics.explaining.timeline import Stretch
from orchestrator.rules.naming import task_name
from orchestrator.rules.state import RunState
from orchestrator.wording import signed

_MAX_WORKERS = 16
_MAX_ATTEMPTS = 100
_MAX_ROWS = 8
_BANDS = 120


def by_worker(attempts: list[Stretch], state: RunState, now_us: int) -> dict[str, Any]:
    """Places and widths are shares of `seconds`, which run from the first claim."""
    first_us = min((each.start_us for each in attempts), default=state.created_us)
    last_us = max((each.end_us for each in attempts), default=first_us)
    length_us = max(max(last_us, now_us if state.ended_us is None else state.ended_us) - first_us, 1)
    lanes: dict[str | None, list[Stretch]] = defaultdict(list)
    for each in attempts:
        worker = each.worker and signed(each.worker, each.via)
        has_room = worker in lanes or len(lanes) < _MAX_WORKERS
        lanes[worker if has_room else None].append(each)
    return {
        "waited": (first_us - state.created_us) / 1e6,
        "seconds": length_us / 1e6,
        "lanes": [_lane(worker, own, first_us, length_us) for worker, own in lanes.items()],
    }


def _lane(worker: str | None, attempts: list[Stretch], start_us: int, length_us: int) -> dict[str, Any]:
    """`worker` is None for all those who have no lane of their own."""
    shares = [
        (min(max((each.start_us - start_us) / length_us, 0), 1), each.length_us / length_us)
        for each in attempts
    ]
    lane = {
        "worker": worker,
        "count": len(attempts),
        "failed": sum(each.has_failed for each in attempts),
    }
    if len(attempts) <= _MAX_ATTEMPTS and (rows := _rows(attempts)):
        return lane | {"attempts": list(map(_attempt, attempts, shares, rows))}
    return lane | {"bands": _bands(attempts, shares)}


def _rows(attempts: list[Stretch]) -> list[int] | None:
    """A row for each, so that none overlap. None if that would take too many."""
    ends: list[int] = []
    rows = []
    for each in attempts:
        rows.append(
            row := next((row for row, end_us in enumerate(ends) if end_us <= each.start_us), len(ends))
        )
        ends[row : row + 1] = [each.end_us]
    return rows if len(ends) <= _MAX_ROWS else None


def _attempt(each: Stretch, share: tuple[float, float], row: int) -> dict[str, Any]:
    task = each.task
    return {
        "step": task.node.name,
        "what": task_name(task.node.name, task.role, task.index),
        "attempt": each.attempt,
        "outcome": each.outcome,
        "look": _look(each),
        "seconds": each.length_us / 1e6,
        "left": share[0],
        "width": share[1],
        "row": row,
    }


def _look(each: Stretch) -> str:
    if each.has_failed:
        return "failed"
    if each.task.role == "undo":
        return "compensated" if each.outcome else "compensating"
    return {None: "running", "completed": "completed"}.get(each.outcome, "waiting")


def _bands(attempts: list[Stretch], shares: list[tuple[float, float]]) -> dict[str, list[int]]:
    """By look: how many attempts touch each band of the time."""
    changes: dict[str, list[int]] = defaultdict(lambda: [0] * (_BANDS + 1))
    for each, (left, width) in zip(attempts, shares, strict=True):
        own = changes[_look(each)]
        own[min(int(left * _BANDS), _BANDS - 1)] += 1
        own[min(int((left + width) * _BANDS) + 1, _BANDS)] -= 1
    return {look: list(accumulate(own))[:-1] for look, own in changes.items()}
