"""This module declares the keyword options of steps, compensations and hooks.

Some options change the type of a step's result: `when` and `on_failure="skip"` let it be None, and `each`
makes it a list. So there is a class for each combination that type checkers must tell apart. A fallback fits
only one of them, because mypy infers `Any` for a call that fits several.
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Generic, Literal, Required, TypedDict

from orchestrator.durations import Duration
from orchestrator.events.plan import OnFailure
from orchestrator.saga.circuit_breaker import Breaker
from orchestrator.saga.function_types import In, Key, NamedStep
from orchestrator.saga.retry import Retry

if TYPE_CHECKING:
    from orchestrator.saga.function_types import Each, Fallback, Route, When


class SharedOptions(TypedDict, total=False):
    """These are the keyword options that steps, compensations and hooks all accept."""

    queue: str
    retry: Retry | None
    timeout: Duration | None
    requires: Iterable[str]


class ActionOptions(SharedOptions, total=False):
    """These are the keyword options of a hook, which a compensation accepts too."""

    pin: str | None


class CompensationOptions(ActionOptions, total=False):
    """These are the keyword options of a compensation."""

    unfinished: bool


class _SharedStepOptions(SharedOptions, total=False):
    """These are the keyword options that every kind of step accepts."""

    priority: int
    pivot: bool
    breaker: Breaker | None


class _CallOptions(_SharedStepOptions, total=False):
    """These are the keyword options of `@step` that leave its result's type alone.

    The functions get `ctx` and the call's arguments, or only `ctx`.
    """

    key: Callable[..., Key | None] | None
    affinity: Callable[..., Key | None] | None
    pin: str | Callable[..., Key | None] | None


class UnskippedCallOptions(_CallOptions, total=False):
    """These are the keyword options of a `@step` that gives a result or fails."""

    on_failure: "Literal['compensate', 'escalate'] | Fallback"


class SkippableCallOptions(_CallOptions, total=False):
    """These are the keyword options of a `@step` that gives None if it fails."""

    on_failure: Required[Literal["skip"]]


class CalledStepOptions(_CallOptions, total=False):
    """These are all the keyword options of `@step`."""

    on_failure: "OnFailure | Fallback"


class _GraphOptions(_SharedStepOptions, Generic[In], total=False):
    """These are the keyword options of a graph's step that leave its result's type alone."""

    after: NamedStep | str | Iterable[NamedStep | str] | None
    key: "Route[In] | None"
    affinity: "Route[In] | None"
    pin: "str | Route[In] | None"


class UnskippedOptions(_GraphOptions[In], total=False):
    """These are the keyword options of a graph's step that is never skipped."""

    when: None
    on_failure: "Literal['compensate', 'escalate'] | Fallback[In]"


class ConditionalOptions(_GraphOptions[In], total=False):
    """These are the keyword options of a graph's step that only `when` can skip."""

    when: Required["When[In]"]
    on_failure: "Literal['compensate', 'escalate'] | Fallback[In]"


class SkippableOptions(_GraphOptions[In], total=False):
    """These are the keyword options of a graph's step that is skipped if it fails."""

    when: "When[In] | None"
    on_failure: Required[Literal["skip"]]


class OnlySkippableOptions(_GraphOptions[In], total=False):
    """These are the keyword options of a graph's step that is skipped only if it fails."""

    when: None
    on_failure: Required[Literal["skip"]]


class AllStepOptions(_GraphOptions[In], total=False):
    """These are all the keyword options of a graph's step."""

    when: "When[In] | None"
    on_failure: "OnFailure | Fallback[In]"
    each: "Each[In] | None"
