"""The wait before another attempt."""

from orchestrator.events.plan import RetryPlan
from orchestrator.rules.keys import derive

# By then any delay has passed its `max_delay`, and a float would soon overflow.
_MAX_DOUBLINGS = 100


def delay_after(attempt: int, plan: RetryPlan, seed: str, task: int) -> float:
    """Seconds. Jitter takes off up to half, so that a delay never exceeds what the policy states."""
    doublings = min(attempt - 1, _MAX_DOUBLINGS) if plan.backoff == "exponential" else 0
    delay = min(plan.initial_delay * 2.0**doublings, plan.max_delay)
    if plan.jitter:
        delay *= 1 - int.from_bytes(derive(seed, f"jitter:{task}:{attempt}")[:4]) / 2**33
    return round(delay, 6)
