"""This module decides when a circuit breaker opens and closes.

A breaker's latest event is its whole state, and a breaker with no events is closed.
"""

from typing import Literal, NamedTuple

from orchestrator.durations import micros
from orchestrator.events import types as events
from orchestrator.events.plan import BreakerPlan
from orchestrator.events.types import Payload

State = Literal["closed", "open", "half_open"]


class ClaimOutcome(NamedTuple):
    """A claim outcome tells a circuit breaker whether one attempt at a step that it guards has succeeded."""

    breaker: BreakerPlan
    run: str
    fence: int
    succeeded: bool


def claim_outcome_of(breaker: BreakerPlan, run: str, event: Payload) -> ClaimOutcome | None:
    """Returns what a task's event tells the task's circuit breaker, if anything.

    Only results, errors and timeouts count. `Permanent`, `RetryAfter` and a dead worker say nothing about
    the health of the service.
    """
    if type(event) is events.TaskCompleted:
        return ClaimOutcome(breaker, run, event.fence, succeeded=True)
    if type(event) is events.TaskFailed and event.fault == "error":
        return ClaimOutcome(breaker, run, event.fence, succeeded=False)
    return None


def state_of(latest: Payload | None) -> State:
    """Returns the state of the circuit breaker whose latest event is `latest`."""
    if type(latest) is events.BreakerOpened:
        return "open"
    return "half_open" if type(latest) is events.BreakerHalfOpened else "closed"


def failures_of(latest: Payload | None) -> int:
    """Returns how many failures in a row a closed circuit breaker has counted."""
    return latest.failures if type(latest) is events.BreakerCounted else 0


def probe_at(latest: Payload | None, at_us: int) -> int | None:
    """Returns when a breaker that opened at `at_us` lets one attempt through, or None if it is not open."""
    return at_us + micros(latest.recovery_timeout) if type(latest) is events.BreakerOpened else None


def record_outcome(latest: Payload | None, outcome: ClaimOutcome) -> Payload | None:
    """Returns a circuit breaker's next event after an attempt has ended, or None if nothing changes.

    Once a breaker has opened, only the one trial attempt that it lets through counts. Any other attempt that
    ends then began before the breaker opened.
    """
    opened = events.BreakerOpened(recovery_timeout=outcome.breaker.recovery_timeout)
    if type(latest) is events.BreakerHalfOpened and (latest.run, latest.fence) == (
        outcome.run,
        outcome.fence,
    ):
        return events.BreakerClosed() if outcome.succeeded else opened
    if state_of(latest) != "closed":
        return None
    failures = failures_of(latest)
    if outcome.succeeded:
        return events.BreakerCounted(failures=0) if failures else None
    if failures + 1 >= outcome.breaker.failure_threshold:
        return opened
    return events.BreakerCounted(failures=failures + 1)
