"""This module converts the exception that has ended a user's function to the data that the log stores."""

from orchestrator.events.types import Failure
from orchestrator.limits import MAX_TRACEBACK_CHARS, storable
from orchestrator.observability.error_text import PROCESS, Redactor

# The attribute of a `StepFailed` that holds the called step's stored failure.
STORED_FAILURE = "_orchestrator_failure"


def failure_of(error: BaseException, redactor: Redactor = PROCESS, *, trace: bool = True) -> Failure:
    """Converts an exception to the data that the log stores, with a traceback if `trace` is true.

    A function that only lets a called step's failure through fails with that step's own error. Texts are
    redacted before they are shortened, because half of a URL would no longer be recognised.
    """
    stored = [vars(each).get(STORED_FAILURE) for each in ungrouped(error)]
    if stored and all(isinstance(each, Failure) for each in stored):
        first: Failure = stored[0]  # type: ignore[assignment]
        return first
    # The first frame is the one that called the user's code.
    frames = error.__traceback__ and error.__traceback__.tb_next
    return Failure(
        type=storable(type(error).__name__),
        message=storable(redactor.message(error)),
        traceback=storable(redactor.traceback(error, frames), MAX_TRACEBACK_CHARS) if trace else None,
    )


def ungrouped(error: BaseException) -> list[BaseException]:
    """Returns the exceptions inside an exception group, such as a task group raises, or else `[error]`."""
    leaves, pending, seen = [], [error], set()
    while pending:
        if id(each := pending.pop()) not in seen:
            seen.add(id(each))
            if isinstance(each, BaseExceptionGroup):
                pending += reversed(each.exceptions)
            else:
                leaves.append(each)
    return leaves
