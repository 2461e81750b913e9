"""The wait before another attempt."""

from orchestrator.events.plan import RetryPlan
from orchestrator.rules.keys import derive

# By then any delay has passed its `max_delay`, and a float would soon overflow.
_MAX_DOUBLINGS = 100
_SHORTEST_DEFERRAL_S = 0.01
_FREE_DEFERRALS = 3


def delay_after(attempt: int, plan: RetryPlan, seed: str, task: int) -> float:
    """Seconds. Jitter takes off up to half, so that a delay never exceeds what the policy states."""
    doublings = min(attempt - 1, _MAX_DOUBLINGS) if plan.backoff == "exponential" else 0
    delay = min(plan.initial_delay * 2.0**doublings, plan.max_delay)
    if plan.jitter:
        delay *= 1 - int.from_bytes(derive(seed, f"jitter:{task}:{attempt}")[:4]) / 2**33
    return round(delay, 6)


def deferral(asked_s: float, earlier: int, plan: RetryPlan) -> float:
    """A step that keeps asking for no delay gets one that doubles, or it would call its service in a loop."""
    if asked_s >= _SHORTEST_DEFERRAL_S or earlier < _FREE_DEFERRALS:
        return asked_s
    return min(_SHORTEST_DEFERRAL_S * 2.0 ** min(earlier, _MAX_DOUBLINGS), max(plan.max_delay, 1))
