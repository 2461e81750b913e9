"""Every error that the package raises, and the one that a step raises to give up."""

from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from orchestrator.redaction import cut, masked, registered
from orchestrator.value_size import is_printable

if TYPE_CHECKING:
    from orchestrator.queries.run_status import RunStatus

# An error with this attribute is not retried. Unlike `Permanent`, it may have come after an effect.
HOPELESS = "_orchestrator_hopeless"
_MAX_MESSAGE_CHARS = 2_000
_MAX_SHOWN_CHARS = 200


class OrchestratorError(Exception):
    """The base of all errors below."""

    def __init__(self, *args: object) -> None:
        # A message may quote a URL, a driver's error, or a caller's value of any length.
        super().__init__(*(_fit_to_show(each) if isinstance(each, str) else each for each in args))


class DefinitionError(OrchestratorError):
    """A saga, step or policy is declared in a way that cannot run."""


class InvalidInput(OrchestratorError):
    """A value or an argument has the wrong shape."""


class LimitExceeded(OrchestratorError):
    """A value, id or saga is larger than a stated limit."""


class NotFound(OrchestratorError):
    """No such run, saga, step, decision, view or database."""


class Conflict(OrchestratorError):
    """The caller is out of date. `current` is what to plan from: a `RunStatus`, a `Fact`, and so on."""

    def __init__(self, message: str, current: Any = None) -> None:
        super().__init__(message)
        self.current = current


class Refused(OrchestratorError):
    """The command is not allowed as its run, fact or decision stands."""


class QueueFull(OrchestratorError):
    """A queue is at its `max_depth`, so nothing was started. `queue` is its name."""

    def __init__(self, message: str, queue: str = "") -> None:
        super().__init__(message)
        self.queue = queue


class LeaseLost(OrchestratorError):
    """The claim is no longer held."""


class RunFailed(OrchestratorError):
    """A result was asked of a run that did not complete. `status` is its `RunStatus`."""

    status: "RunStatus"

    def __init__(self, message: str, status: Any = None) -> None:
        super().__init__(message)
        self.status = status


class StoreError(OrchestratorError):
    """The database failed, or holds something that this release cannot read."""


class Unreachable(StoreError):
    """A server that has answered before does not now. It may be restarting."""


class Permanent(OrchestratorError):
    """Raised by a step or a compensation: another attempt would not help."""

    def __init__(self, *args: object) -> None:
        # Its text is the user's, and is redacted where it is recorded.
        super(OrchestratorError, self).__init__(*args)


class WaitTimeout(TimeoutError):
    """A caller's own timeout, which the command line tells from one in a user's code."""


class Unanswered(Unreachable, WaitTimeout):
    """A caller's timeout has run out while the database did not answer."""


def nearest(name: object, known: Iterable[str]) -> str:
    """The end of an error message about an unknown name: a suggestion, or nothing."""
    # Comparing takes time with the square of the length, and no name is this long.
    matches = get_close_matches(str(name), list(known), n=1) if is_printable(name, 1_000) else []
    return f" Did you mean {matches[0]!r}?" if matches else ""


def shown(value: object) -> str:
    """Returns a short `repr` of a caller's value, for an error message."""
    if isinstance(value, str) or is_printable(value, 100_000):
        # Python refuses to print a number of thousands of digits.
        with suppress(ValueError):
            return _shortened(repr(value), _MAX_SHOWN_CHARS, _MAX_SHOWN_CHARS)
    return f"a very large {type(value).__name__}"


def _shortened(text: str, most: int, limit: int) -> str:
    """Masks a text, and cuts one of over `most` characters, which no `redact` would see whole afterwards."""
    if len(text) <= most:
        return masked(text, (), limit)
    text = masked(text, registered(), limit, is_own=True)
    return cut(text, limit) if len(text) > most else text


def _fit_to_show(message: str) -> str:
    # The margin keeps a message that quotes a cut one from being cut again.
    text = _shortened(message, _MAX_MESSAGE_CHARS * 3 // 2, _MAX_MESSAGE_CHARS)
    return text.encode(errors="backslashreplace").decode()


def missing_extra(what: str, package: str, extra: str) -> InvalidInput:
    return InvalidInput(f"{what} needs the {package} package. Run: pip install 'saga-orchestrator[{extra}]'")
