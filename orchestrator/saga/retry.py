"""The retry policy that users write, and how a step asks for a retry at a time of its own."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import get_args

from orchestrator.durations import Duration, seconds
from orchestrator.errors import DefinitionError, InvalidInput, OrchestratorError, shown
from orchestrator.events.plan import Backoff, RetryPlan
from orchestrator.events.types import Scope
from orchestrator.limits import MAX_COUNT, check_choice, check_int
from orchestrator.saga.codec_metadata import remembers_arguments


@remembers_arguments
@dataclass(frozen=True, slots=True)
class Retry:
    """How often a task is tried, and how far apart.

    The first try is an attempt. Delays double up to `max_delay`, and jitter takes off up to half.
    """

    max_attempts: int = 3
    initial_delay: Duration = 1
    max_delay: Duration = 10
    backoff: Backoff = "exponential"
    jitter: bool = True
    _given: frozenset[str] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        plan_of(self)


class RetryAfter(OrchestratorError):
    """Raised by a step or a compensation that has done nothing: try again then, and count no attempt.

    `duration` may be the text of an HTTP `Retry-After` header, in seconds or as a date.
    The scope `"key"` or `"queue"` holds back every worker from the rest of its key or its queue too.
    """

    def __init__(self, duration: Duration | str, scope: Scope = "task") -> None:
        if isinstance(duration, str):
            duration = _from_header(duration)
        self.duration = seconds(duration, "The duration of RetryAfter")
        self.scope = check_choice(scope, "The scope of RetryAfter", get_args(Scope))
        super().__init__(self.duration, scope)


def _from_header(text: str) -> float:
    # Slow to import, and seldom needed.
    from email.utils import parsedate_to_datetime

    with suppress(ValueError):
        return float(text)
    try:
        due = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        raise InvalidInput(
            f"RetryAfter takes text only as seconds or an HTTP date, not {shown(text)}."
        ) from None
    return max((due.replace(tzinfo=due.tzinfo or UTC) - datetime.now(UTC)).total_seconds(), 0)


def plan_of(retry: object) -> RetryPlan:
    if not isinstance(retry, Retry):
        raise DefinitionError(f"retry must be a Retry, such as Retry(max_attempts=5), not {shown(retry)}.")
    initial_delay = seconds(retry.initial_delay, "initial_delay", DefinitionError)
    return RetryPlan(
        max_attempts=check_int(retry.max_attempts, "max_attempts", 1, MAX_COUNT, DefinitionError),
        initial_delay=initial_delay,
        # Whoever asks for a first delay of a minute does not mean the default cap to cut it short.
        max_delay=max(initial_delay, seconds(retry.max_delay, "max_delay", DefinitionError)),
        backoff=check_choice(retry.backoff, "backoff", get_args(Backoff), DefinitionError),
        jitter=bool(retry.jitter),
    )


STEP_RETRY = Retry()
COMPENSATION_RETRY = Retry(max_attempts=10, max_delay=300)
