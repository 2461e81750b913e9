"""Plays a queue's recorded tasks again on the same workers, with and without stealing."""

import heapq
from collections import defaultdict
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

from orchestrator.app.tuning.history import Presence, Stint
from orchestrator.events.plan import QueuePlan
from orchestrator.rules.lanes import Lane


class Outcome(NamedTuple):
    """In seconds: a task's mean time from ready to done, and that from the first ready to the last done."""

    mean: float
    makespan: float


class Replay:
    """A worker can run what it did run, and what its queues and tags allow while it is present."""

    def __init__(self, stints: list[Stint], presences: list[Presence], settings: QueuePlan) -> None:
        self._stints = sorted(stints, key=lambda each: each.ready)
        self._settings = settings
        self._able: dict[Lane, dict[str, Presence | None]] = defaultdict(dict)
        self.slots = _most_held(stints)
        began, ended = self._stints[0].ready, max(each.ended for each in stints)
        about = [each for each in presences if each.began < ended and each.ended > began]
        for lane, outside in {(each.lane, each.claim.outside) for each in stints}:
            kind = "agent" if outside else "worker"
            for presence in about:
                joined = presence.joined
                if joined.kind == kind and lane.suits(presence.name, joined.queues, joined.tags):
                    self._able[lane][presence.name], self.slots[presence.name] = presence, joined.concurrency
        for stint in stints:
            self._able[stint.lane][stint.claim.worker] = None

    def play(self, *, stealing: bool) -> Outcome:
        """Each task takes as long as it did, within the queue's limits as they are now."""
        settings, most = self._settings, len(self._stints)
        # For each worker, each key and the whole queue: when each of its slots is free.
        free = {name: [0.0] * min(count, most) for name, count in self.slots.items()}
        by_key: dict[str, list[float]] = defaultdict(lambda: [0.0] * min(settings.per_key or 1, most))
        overall, next_start, spans = [0.0] * min(settings.concurrency or most, most), 0.0, []
        for stint in self._stints:
            able = self._able[stint.lane]
            # An owner that could not run it was passed over in any case.
            worker = stint.home if stint.home in able else stint.claim.worker
            if stealing:
                present = (
                    name
                    for name, each in able.items()
                    if each is None or (each.began <= stint.began and stint.ready < each.ended)
                )
                worker = min(present, key=lambda name: free[name][0])
            needed = [free[worker], overall]
            if settings.per_key and stint.claim.key:
                needed.append(by_key[stint.claim.key])
            began = max(stint.ready, next_start, *(slots[0] for slots in needed))
            next_start = began + settings.spacing if settings.spacing else 0
            spans.append((stint.ready, done := began + stint.ended - stint.began))
            for slots in needed:
                heapq.heapreplace(slots, done)
        return Outcome(
            fmean(done - ready for ready, done in spans), max(done for _, done in spans) - spans[0][0]
        )


def _most_held(stints: list[Stint]) -> dict[str, int]:
    changes: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for stint in stints:
        changes[stint.claim.worker] += [(stint.began, 1), (stint.ended, -1)]
    return {name: max(1, *accumulate(step for _, step in sorted(each))) for name, each in changes.items()}
