"""This module defines `Retry`, a step's retry policy, and `RetryAfter`, which asks for a later retry."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import wraps
from typing import Any, TypeVar, get_args

from orchestrator.durations import Duration, seconds
from orchestrator.errors import DefinitionError, InvalidInput, OrchestratorError, short_repr
from orchestrator.events.plan import BackoffKind, RetryPlan
from orchestrator.events.types import DeferralScope
from orchestrator.limits import MAX_COUNT, check_choice, check_int

T = TypeVar("T")


def remembers_arguments(cls: type[T]) -> type[T]:
    """Makes a dataclass store the names of the arguments that it was given, in its field `_given`.

    A policy file's general settings override a default, but not an explicit argument, even if that argument
    equals the default.
    """
    init: Callable[..., None] = cls.__init__

    @wraps(init)
    def remembering(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        object.__setattr__(self, "_given", frozenset({*self.__match_args__[: len(args)], *kwargs}))

    cls.__init__ = remembering  # type: ignore[method-assign]
    return cls


@remembers_arguments
@dataclass(frozen=True, slots=True)
class Retry:
    """A retry policy says how many attempts a task gets, and how long to wait between them.

    The first try counts as an attempt. Delays double up to `max_delay`, and jitter shortens each by up to
    half.
    """

    max_attempts: int = 3
    initial_delay: Duration = 1
    max_delay: Duration = 10
    backoff: BackoffKind = "exponential"
    jitter: bool = True
    _given: frozenset[str] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        plan_of(self)


class RetryAfter(OrchestratorError):
    """A step or compensation raises this to be retried after `duration`, without using up an attempt.

    Raise it only if the attempt has had no effect. `duration` may be the text of an HTTP `Retry-After`
    header, in seconds or as a date. With the scope `"queue"`, every worker also delays the queue's other
    tasks. With `"key"`, they delay the queue's tasks that have the same `key=`, such as a tenant.
    """

    def __init__(self, duration: Duration | str, scope: DeferralScope = "task") -> None:
        if isinstance(duration, str):
            duration = _from_header(duration)
        self.duration = seconds(duration, "The duration of RetryAfter")
        self.scope = check_choice(scope, "The scope of RetryAfter", get_args(DeferralScope))
        super().__init__(self.duration, scope)


def _from_header(text: str) -> float:
    # This module is slow to import, and seldom needed.
    from email.utils import parsedate_to_datetime

    with suppress(ValueError):
        return float(text)
    try:
        due = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        raise InvalidInput(
            f"RetryAfter takes text only as seconds or an HTTP date, not {short_repr(text)}."
        ) from None
    return max((due.replace(tzinfo=due.tzinfo or UTC) - datetime.now(UTC)).total_seconds(), 0)


def plan_of(retry: object) -> RetryPlan:
    """Checks a user's `Retry`, and returns the retry policy as stored in a saga's definition."""
    if not isinstance(retry, Retry):
        raise DefinitionError(
            f"retry must be a Retry, such as Retry(max_attempts=5), not {short_repr(retry)}."
        )
    initial_delay = seconds(retry.initial_delay, "initial_delay", DefinitionError)
    return RetryPlan(
        max_attempts=check_int(retry.max_attempts, "max_attempts", 1, MAX_COUNT, DefinitionError),
        initial_delay=initial_delay,
        # A long `initial_delay` raises the cap, so that the default `max_delay` does not shorten it.
        max_delay=max(initial_delay, seconds(retry.max_delay, "max_delay", DefinitionError)),
        backoff=check_choice(retry.backoff, "backoff", get_args(BackoffKind), DefinitionError),
        jitter=bool(retry.jitter),
    )


STEP_RETRY = Retry()
COMPENSATION_RETRY = Retry(max_attempts=10, max_delay=300)
