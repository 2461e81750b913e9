"""This module decides what an error in a graph means for the run: a retry, a pause or the end."""

from collections.abc import Iterator
from contextlib import contextmanager

from langchain_core.exceptions import ModelError, ModelRateLimitError

from orchestrator.errors import BudgetExceeded, LeaseLost, StoreError
from orchestrator.integrations.recording import is_refusal, retry_after
from orchestrator.saga.retry import RetryAfter
from orchestrator.worker.context.control_flow_exceptions import unretryable

# The attribute that marks an error which a model's client has raised. A replayed error has it too.
_FROM_MODEL = "raised_by_model"
_TOO_MANY_REQUESTS = 429


def ends_attempt(error: BaseException) -> bool:
    """Returns whether an error is meant for the engine, and not for a model or a retry policy."""
    return isinstance(error, RetryAfter | BudgetExceeded | LeaseLost | StoreError)


def mark_as_models(error: BaseException) -> None:
    vars(error)[_FROM_MODEL] = True


def is_rate_limit(error: BaseException) -> bool:
    is_refused = isinstance(error, ModelRateLimitError) or _status_of(error) == _TOO_MANY_REQUESTS
    # OpenAI also answers 429 when an account has no credit left, which no pause cures.
    return is_refused and getattr(error, "code", None) != "insufficient_quota"


def blames_answer(error: BaseException) -> bool:
    """Returns whether an error is one that code raises when it cannot parse or use a model's answer."""
    is_of_data = isinstance(error, ValueError | LookupError | TypeError | AssertionError)
    # LangChain's errors for structured output have the message.
    return not _is_models(error) and (is_of_data or hasattr(error, "ai_message"))


@contextmanager
def translating_model_errors() -> Iterator[None]:
    """Turns a provider's 429 into `RetryAfter`, and flags the requests that cannot succeed."""
    try:
        yield
    except Exception as error:
        if _is_models(error):
            if is_rate_limit(error):
                raise retry_after(getattr(getattr(error, "response", None), "headers", None)) from error
            if (status := _status_of(error)) == _TOO_MANY_REQUESTS or is_refusal(status):
                unretryable(error)
        raise


def _is_models(error: BaseException) -> bool:
    return isinstance(error, ModelError) or hasattr(error, _FROM_MODEL)


def _status_of(error: BaseException) -> int:
    status = getattr(error, "status_code", None)
    return status if isinstance(status, int) else 0
