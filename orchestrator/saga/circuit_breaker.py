"""This module defines `Breaker`, with which users give a step a circuit breaker."""

from dataclasses import dataclass, field
from typing import get_args

from orchestrator.durations import Duration, seconds
from orchestrator.errors import DefinitionError, short_repr
from orchestrator.events.plan import BreakerPlan, WhenOpen
from orchestrator.limits import MAX_COUNT, check_choice, check_int, check_name
from orchestrator.saga.retry import remembers_arguments


@remembers_arguments
@dataclass(frozen=True, slots=True)
class Breaker:
    """A circuit breaker stops attempts at a service that keeps failing. Steps and workers share it by name.

    The breaker opens once `failure_threshold` attempts in a row have failed. While it is open, a step fails
    without an attempt and its `on_failure` applies, or with `when_open="wait"` the step waits. After
    `recovery_timeout`, one attempt tests the service. Its success closes the breaker, and its failure opens
    the breaker again.
    """

    name: str
    failure_threshold: int = 5
    recovery_timeout: Duration = 30
    when_open: WhenOpen = "fail"
    _given: frozenset[str] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        plan_of(self)


def plan_of(breaker: object) -> BreakerPlan:
    """Checks a user's circuit breaker settings, and returns them as stored in a saga's definition."""
    if not isinstance(breaker, Breaker):
        raise DefinitionError(
            f"breaker must be a Breaker, such as Breaker('payments'), not {short_repr(breaker)}."
        )
    return BreakerPlan(
        name=check_name(breaker.name, "A breaker's name", DefinitionError),
        failure_threshold=check_int(
            breaker.failure_threshold, "failure_threshold", 1, MAX_COUNT, DefinitionError
        ),
        recovery_timeout=seconds(breaker.recovery_timeout, "recovery_timeout", DefinitionError, zero=False),
        when_open=check_choice(breaker.when_open, "when_open", get_args(WhenOpen), DefinitionError),
    )
