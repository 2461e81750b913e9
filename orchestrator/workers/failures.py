"""Turns any exception into the plain data that the log keeps."""

from orchestrator.events.types import Failure
from orchestrator.limits import MAX_TRACEBACK_CHARS, storable
from orchestrator.observing.redaction import PROCESS, Redactor


def failure_of(error: BaseException, redactor: Redactor = PROCESS, *, trace: bool = True) -> Failure:
    """Texts are redacted before they are cut, since half of a URL would no longer be recognised."""
    # The first frame is the runner's own.
    frames = error.__traceback__ and error.__traceback__.tb_next
    return Failure(
        type=storable(type(error).__name__),
        message=storable(redactor.message(error)),
        traceback=storable(redactor.traceback(error, frames), MAX_TRACEBACK_CHARS) if trace else None,
    )
