"""Counts the attempts that go on long after their claims were lost."""

from orchestrator.clock import steady
from orchestrator.engine.taking import Grant
from orchestrator.workers.runner import Attempt

# One that is merely slow gets this long, or a shorter lease, to bring its late result.
_SLOW_S = 5.0
# A coroutine that was cancelled ends at once, unless it resists.
_ENDING_S = 0.25


class Stragglers:
    def __init__(self, lease_s: float) -> None:
        self._slow_s = min(lease_s, _SLOW_S)
        self._lost: dict[Grant, tuple[Attempt, float]] = {}

    def add(self, grant: Grant, attempt: Attempt) -> None:
        if attempt.lingers():
            self._lost[grant] = attempt, steady()

    def forget(self, grant: Grant) -> None:
        self._lost.pop(grant, None)

    def attempts(self) -> list[Attempt]:
        return [attempt for attempt, _ in list(self._lost.values())]

    def any_ending(self) -> bool:
        """A compensation that began before such an attempt had ended would have to be made again."""
        lost = list(self._lost.values())
        return any(attempt.is_on_loop and steady() - since < _ENDING_S for attempt, since in lost)

    def hung(self) -> dict[Grant, Attempt]:
        self._lost = {grant: each for grant, each in self._lost.items() if each[0].lingers()}
        return {grant: each for grant, (each, since) in self._lost.items() if steady() - since > self._slow_s}
