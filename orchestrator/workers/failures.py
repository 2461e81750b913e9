"""Turns any exception into plain data. This must never fail itself."""

import traceback

from orchestrator.events.types import Failure
from orchestrator.limits import MAX_TRACEBACK_CHARS, storable


def failure_of(error: BaseException, *, trace: bool = True) -> Failure:
    kind = type(error)
    try:
        message = str(error)
    except Exception:
        message = f"(the {kind.__name__} could not be printed)"
    text = None
    if trace:
        # The first frame is the runner's own.
        frames = error.__traceback__ and error.__traceback__.tb_next
        try:
            text = storable("".join(traceback.format_exception(kind, error, frames)), MAX_TRACEBACK_CHARS)
        except Exception:
            text = "(the traceback could not be printed)"
    return Failure(type=storable(kind.__name__), message=storable(message), traceback=text)
