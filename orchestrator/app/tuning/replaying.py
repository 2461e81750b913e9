"""Plays recorded tasks again on the same workers, with and without stealing."""

import heapq
from collections import Counter
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

from orchestrator.app.tuning.history import Stint


class Outcome(NamedTuple):
    """In seconds: a task's mean time from ready to done, and that from the first ready to the last done."""

    mean: float
    makespan: float


def slots_of(stints: list[Stint]) -> Counter[str]:
    """For each worker, the most that it held at once."""
    changes: dict[str, list[tuple[float, int]]] = {}
    for stint in stints:
        changes.setdefault(stint.claim.worker, []).extend([(stint.began, 1), (stint.ended or 0, -1)])
    return Counter(
        {name: max(1, *accumulate(step for _, step in sorted(each))) for name, each in changes.items()}
    )


def replay(stints: list[Stint], slots: Counter[str], *, stealing: bool) -> Outcome:
    """Each task takes as long as it did. With stealing, it goes to whichever slot is free first."""
    everyone = [0.0] * slots.total()
    own = {name: [0.0] * count for name, count in slots.items()}
    spans = []
    for stint in sorted(stints, key=lambda each: each.ready):
        # An owner that never claimed was gone, so its tasks would have moved in any case.
        free = everyone if stealing else own.get(stint.home or "") or own[stint.claim.worker]
        done = max(free[0], stint.ready) + (stint.ended or stint.began) - stint.began
        heapq.heapreplace(free, done)
        spans.append((stint.ready, done))
    return Outcome(fmean(done - ready for ready, done in spans), max(done for _, done in spans) - spans[0][0])
