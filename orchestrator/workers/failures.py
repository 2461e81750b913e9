"""Turns any exception into plain data. This must never fail itself."""

import traceback
from types import TracebackType

from orchestrator.events.types import Failure
from orchestrator.limits import MAX_TRACEBACK_CHARS, storable

_MAX_STACKS = 64
# In an outage many steps fail in one place, and printing a stack reads the state of each of its files.
_stacks: dict[tuple[object, ...], list[str]] = {}


def failure_of(error: BaseException, *, trace: bool = True) -> Failure:
    kind = type(error)
    try:
        message = str(error)
    except Exception:
        message = f"(the {kind.__name__} could not be printed)"
    text = None
    if trace:
        try:
            text = storable("".join(_printed(error)), MAX_TRACEBACK_CHARS)
        except Exception:
            text = "(the traceback could not be printed)"
    return Failure(type=storable(kind.__name__), message=storable(message), traceback=text)


def _printed(error: BaseException) -> list[str]:
    # The first frame is the runner's own.
    frames = error.__traceback__ and error.__traceback__.tb_next
    is_lone = (
        error.__cause__ is None and error.__context__ is None and not isinstance(error, BaseExceptionGroup)
    )
    # Python suggests a correction for these from their frames.
    if frames is None or not is_lone or isinstance(error, NameError | AttributeError | ImportError):
        return traceback.format_exception(type(error), error, frames)
    return ["Traceback (most recent call last):\n", *_stack(frames), *traceback.format_exception_only(error)]


def _stack(frames: TracebackType) -> list[str]:
    places: list[object] = []
    each: TracebackType | None = frames
    while each is not None:
        code = each.tb_frame.f_code
        # Code from two files can be equal.
        places += code, code.co_filename, each.tb_lasti
        each = each.tb_next
    if (lines := _stacks.get(key := tuple(places))) is None:
        if len(_stacks) >= _MAX_STACKS:
            _stacks.clear()
        lines = _stacks[key] = traceback.format_tb(frames)
    return lines
