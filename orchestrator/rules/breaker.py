"""A circuit breaker. Its state is its latest event, and one that has none is closed."""

from typing import Literal, NamedTuple

from orchestrator.durations import micros
from orchestrator.events import types as events
from orchestrator.events.plan import BreakerPlan
from orchestrator.events.types import Payload

State = Literal["closed", "open", "half_open"]


class ClaimOutcome(NamedTuple):
    """How one claim on a step with this breaker ended: with a result, or with an error or a timeout."""

    breaker: BreakerPlan
    run: str
    fence: int
    succeeded: bool


def verdict_of(breaker: BreakerPlan, run: str, event: Payload) -> ClaimOutcome | None:
    """Permanent, RetryAfter and a dead worker say nothing of the service's health."""
    if type(event) is events.TaskCompleted:
        return ClaimOutcome(breaker, run, event.fence, succeeded=True)
    if type(event) is events.TaskFailed and event.fault == "error":
        return ClaimOutcome(breaker, run, event.fence, succeeded=False)
    return None


def state_of(latest: Payload | None) -> State:
    if type(latest) is events.BreakerOpened:
        return "open"
    return "half_open" if type(latest) is events.BreakerHalfOpened else "closed"


def failures_of(latest: Payload | None) -> int:
    return latest.failures if type(latest) is events.BreakerCounted else 0


def probe_at(latest: Payload | None, at_us: int) -> int | None:
    """When an open breaker lets one probe through."""
    return at_us + micros(latest.recovery_timeout) if type(latest) is events.BreakerOpened else None


def judge(latest: Payload | None, verdict: ClaimOutcome) -> Payload | None:
    """Once it is open only the probe counts, since older claims tell of an older time."""
    opened = events.BreakerOpened(recovery_timeout=verdict.breaker.recovery_timeout)
    if type(latest) is events.BreakerHalfOpened and (latest.run, latest.fence) == verdict[1:3]:
        return events.BreakerClosed() if verdict.succeeded else opened
    if state_of(latest) != "closed":
        return None
    failures = failures_of(latest)
    if verdict.succeeded:
        return events.BreakerCounted(failures=0) if failures else None
    if failures + 1 >= verdict.breaker.failure_threshold:
        return opened
    return events.BreakerCounted(failures=failures + 1)
