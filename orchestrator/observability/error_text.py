"""This module turns an exception into text that is safe to store, log or trace. It never raises itself."""

import traceback
from collections.abc import Callable, Iterator
from itertools import islice
from types import TracebackType

from pydantic import ValidationError

from orchestrator import redaction
from orchestrator.errors import DefinitionError, short_repr
from orchestrator.limits import MAX_MESSAGE_CHARS, MAX_TRACEBACK_CHARS
from orchestrator.value_size import has_huge_repr

_HEADING = "Traceback (most recent call last):\n"
_MAX_STACKS = 64
_MAX_VALIDATION_ERRORS = 100
_MAX_LINKED = 100_000
_MAX_CAUSES = 20
# Formatted stacks are cached. Formatting one checks each of its files on disk, and in an outage many steps
# fail at the same line.
_stacks: dict[tuple[object, ...], list[str]] = {}


class Redactor:
    """A `Redactor` removes secrets from error texts, by built-in rules and the user's `redact` function."""

    def __init__(self, own: Callable[[str], str] | None = None) -> None:
        if own is not None and not callable(own):
            raise DefinitionError(f"redact= takes a function from text to text, not {short_repr(own)}.")
        self._own = own
        if own is not None:
            redaction.register(self, own)

    def text(self, text: str, limit: int = MAX_MESSAGE_CHARS) -> str:
        """Returns the text without its secrets. A text too long to scan in full is also cut to `limit`."""
        return redaction.masked(text, self._functions(), limit)

    def message(self, error: BaseException) -> str:
        return self.text(message_of(error))

    def traceback(self, error: BaseException, frames: TracebackType | None) -> str:
        """Returns an error's traceback as text, without its secrets.

        The traceback starts at `frames`, and includes the error's causes, notes and grouped errors.
        """
        return self.text(traceback_of(error, frames), MAX_TRACEBACK_CHARS)

    def _functions(self) -> list[Callable[[str], str]]:
        return [] if self._own is None else [self._own]


class _ProcessRedactor(Redactor):
    """This redactor applies the `redact` function of every application in the process."""

    def _functions(self) -> list[Callable[[str], str]]:
        return redaction.registered()


# The redactor for outputs that all applications in a process share, such as the logger and the terminal.
PROCESS: Redactor = _ProcessRedactor()


def message_of(error: BaseException) -> str:
    """Returns the error's text, not yet redacted."""
    try:
        if _is_printable(error):
            return str(error)
        if isinstance(error, ValidationError):
            faults = error.errors(include_input=False)[:_MAX_VALIDATION_ERRORS]
            lines = [f"{'.'.join(map(str, each['loc']))}\n  {each['msg']}" for each in faults]
            return "\n".join([f"{error.error_count()} validation errors for {error.title}", *lines])
        return f"(the {type(error).__name__} holds a value that is too large to print)"
    except Exception:
        return f"(the {type(error).__name__} could not be printed)"


def traceback_of(error: BaseException, frames: TracebackType | None) -> str:
    """Returns the traceback as Python prints it, not yet redacted."""
    try:
        linked = list(islice(_linked(error), _MAX_LINKED))
        is_printed = len(linked) < _MAX_LINKED and all(map(_is_printable, linked))
        # For these errors, Python's own formatter uses the frames to suggest a correct name.
        is_plain = len(linked) == 1 and not isinstance(error, NameError | AttributeError | ImportError)
        if not is_printed:
            return _brief_traceback(error, frames)
        if frames is not None and is_plain:
            return "".join([_HEADING, *_stack(frames), *traceback.format_exception_only(error)])
        return "".join(traceback.format_exception(type(error), error, frames))
    except Exception:
        return "(the traceback could not be printed)"


def _brief_traceback(error: BaseException, frames: TracebackType | None) -> str:
    """Formats the traceback of an error that holds a value too large to print, and of the error's causes.

    Python's own formatter is avoided, since it would print that value.
    """
    parts: list[str] = []
    for _ in range(_MAX_CAUSES):
        parts.append("".join([_HEADING, *_stack(frames), f"{type(error).__name__}: {message_of(error)}\n"]))
        cause = error.__cause__ if error.__suppress_context__ else error.__context__
        if cause is None:
            break
        error, frames = cause, cause.__traceback__
    return "\nThe above exception led to the following exception:\n\n".join(reversed(parts))


def _linked(error: BaseException) -> Iterator[BaseException]:
    """Yields an error and the exceptions that its traceback would print.

    Each cause is yielded once. The members of an exception group are yielded each time the group appears.
    """
    pending, seen = [error], {id(error)}
    while pending:
        yield (each := pending.pop())
        for cause in (each.__cause__, each.__context__):
            if cause is not None and id(cause) not in seen:
                seen.add(id(cause))
                pending.append(cause)
        pending += each.exceptions if isinstance(each, BaseExceptionGroup) else ()


def _is_printable(error: BaseException) -> bool:
    """Returns whether an error is safe to turn into text.

    It is not if its values share so many references that the text would be far larger than they are in
    memory.
    """
    if isinstance(error, BaseExceptionGroup):
        return True
    if isinstance(error, ValidationError):
        inputs = {id(each["input"]): each["input"] for each in error.errors(include_url=False)}
        parts = [*inputs.values()]
    else:
        # A `__str__` that is written in Python may print any attribute.
        parts = [*error.args, *(vars(error).values() if hasattr(type(error).__str__, "__code__") else ())]
    return not has_huge_repr([part for part in parts if not isinstance(part, str | bytes)])


def _stack(frames: TracebackType | None) -> list[str]:
    places: list[object] = []
    each = frames
    while each is not None:
        code = each.tb_frame.f_code
        # The file name is part of the key, because code objects from two files can be equal.
        places += code, code.co_filename, each.tb_lasti
        each = each.tb_next
    if (lines := _stacks.get(key := tuple(places))) is None:
        if len(_stacks) >= _MAX_STACKS:
            _stacks.clear()
        lines = _stacks[key] = traceback.format_tb(frames)
    return lines
