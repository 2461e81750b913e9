"""This module tells the engine whether, and when, to retry a function whose agent has raised an error."""

from pydantic_ai import exceptions
from pydantic_ai.durable_exec import is_non_retryable
from pydantic_ai.exceptions import (
    FallbackExceptionGroup,
    ModelAPIError,
    ModelHTTPError,
    ModelQuotaExceededError,
    ModelRateLimitError,
    ModelRequestRejectedError,
    UnexpectedModelBehavior,
)

from orchestrator.integrations import recording
from orchestrator.saga.retry import RetryAfter


def cannot_succeed(error: BaseException) -> bool:
    """Returns whether a retry would only raise the same error again."""
    if isinstance(error, FallbackExceptionGroup):
        return all(map(cannot_succeed, error.exceptions))
    if isinstance(error, ModelQuotaExceededError | ModelRequestRejectedError):
        return True
    if isinstance(error, ModelHTTPError):
        return recording.is_refusal(error.status_code)
    # A model that is asked again may give a better answer.
    return is_non_retryable(error) and not isinstance(error, ModelAPIError | UnexpectedModelBehavior)


def as_retry_after(error: BaseException) -> RetryAfter | None:
    """Returns the `RetryAfter` for a provider's rate limit, or None for any other error.

    If several models have failed in turn, it is the shortest pause that one of them has asked for.
    """
    if isinstance(error, FallbackExceptionGroup):
        pauses = filter(None, map(as_retry_after, error.exceptions))
        return min(pauses, key=lambda each: each.duration, default=None)
    if not isinstance(error, ModelAPIError) or cannot_succeed(error):
        return None
    if not (isinstance(error, ModelRateLimitError) or getattr(error, "status_code", None) == 429):
        return None
    if error.retry_after is not None:
        return recording.retry_after({"retry-after": str(error.retry_after)})
    return recording.retry_after(getattr(error, "headers", None))


def restore_http_class(error: ModelAPIError) -> None:
    """Makes a replayed error a `ModelHTTPError` again, if it was one when it was first raised.

    Such an error's class has the name of its category, such as `ModelRateLimitError`, and the engine finds a
    stored error's class by name. An `except ModelHTTPError` would then catch it only in the first pass.
    """
    status, category = getattr(error, "status_code", None), getattr(exceptions, type(error).__name__, None)
    if isinstance(status, int) and category is not None and not isinstance(error, ModelHTTPError):
        error.__class__ = type(ModelHTTPError.for_category(category, status_code=status, model_name=""))
        vars(error).setdefault("headers", None)
