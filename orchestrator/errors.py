"""This module defines the package's public exceptions, and the functions that help to word their messages."""

from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from orchestrator.redaction import cut, masked, registered
from orchestrator.value_size import is_printable

if TYPE_CHECKING:
    from orchestrator.queries.run_status import ErrorInfo, RunStatus

# A task that raises an error with this attribute is not retried. Unlike `Permanent`, such an error does not
# promise that the task had no effect.
NOT_RETRYABLE = "_orchestrator_hopeless"
_MAX_MESSAGE_CHARS = 2_000
_MAX_SHOWN_CHARS = 200


class OrchestratorError(Exception):
    """This is the base class of the exceptions that the package defines."""

    def __init__(self, *args: object) -> None:
        # A message may quote a URL with a password, a driver's error, or a very long value from a caller.
        super().__init__(*(_safe_message(each) if isinstance(each, str) else each for each in args))


class DefinitionError(OrchestratorError):
    """A saga, step or policy is declared in a way that cannot run."""


class InvalidInput(OrchestratorError):
    """A value or an argument has the wrong type or form."""


class LimitExceeded(OrchestratorError):
    """A value, id or saga is larger than a stated limit."""


class NotFound(OrchestratorError):
    """The run, saga, step, database or other object that the caller named does not exist."""


class Conflict(OrchestratorError):
    """The object has changed since the version that the caller read, or its id is already in use.

    `current` may hold the object as it is now, such as a `RunStatus` or a `Fact`.
    """

    def __init__(self, message: str, current: Any = None) -> None:
        super().__init__(message)
        self.current = current


class Refused(OrchestratorError):
    """The command is not allowed in the current state of the run, or other object, that it acts on."""


class QueueFull(OrchestratorError):
    """A queue already has its limit of waiting tasks (`max_depth`), so no run was started.

    `queue` is the queue's name.
    """

    def __init__(self, message: str, queue: str = "") -> None:
        super().__init__(message)
        self.queue = queue


class LeaseLost(OrchestratorError):
    """The worker or agent no longer holds its claim on the task, usually because the lease expired."""


class RunFailed(OrchestratorError):
    """The caller asked for the result of a run that did not complete. `status` is the run's `RunStatus`."""

    status: "RunStatus"

    def __init__(self, message: str, status: Any = None) -> None:
        super().__init__(message)
        self.status = status


class StepFailed(OrchestratorError):
    """A called step has failed for good, and has been undone. `error` is its `ErrorInfo`."""

    error: "ErrorInfo"

    def __init__(self, message: str, error: Any = None) -> None:
        super().__init__(message)
        self.error = error


class BudgetExceeded(OrchestratorError):
    """A run and its descendants have spent more than their budget. The step that gets it is not retried.

    `name` says what has run out, such as "tokens". `spent` is the sum, and `budget` is the limit.
    """

    def __init__(self, message: str, name: str = "", spent: float = 0, budget: float = 0) -> None:
        super().__init__(message)
        self.name, self.spent, self.budget = name, spent, budget


class StoreError(OrchestratorError):
    """The database failed, or holds data that this release cannot read."""


class Unreachable(StoreError):
    """The database server was reachable earlier, and is not now. It may be restarting."""


class Permanent(OrchestratorError):
    """A step or a compensation raises this to fail at once, because another attempt would not help."""

    def __init__(self, *args: object) -> None:
        # Skip the base class's redaction. This text is the user's, and is redacted when it is recorded.
        super(OrchestratorError, self).__init__(*args)


class WaitTimeout(TimeoutError):
    """The timeout that a caller gave to a waiting method has run out.

    It has its own class so that the command line can tell it from a `TimeoutError` in a user's code.
    """


class Unanswered(Unreachable, WaitTimeout):
    """A caller's timeout ran out while the database was not answering."""


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """Returns " Did you mean ...?" with the known name that is closest to `name`, or else empty text."""
    # The comparison takes quadratic time, and no valid name is this long.
    matches = get_close_matches(str(name), list(known), n=1) if is_printable(name, 1_000) else []
    return f" Did you mean {matches[0]!r}?" if matches else ""


def short_repr(value: object) -> str:
    """Returns a short `repr` of a caller's value, for an error message."""
    if isinstance(value, str) or is_printable(value, 100_000):
        # Python refuses to print a number of thousands of digits.
        with suppress(ValueError):
            return _shortened(repr(value), _MAX_SHOWN_CHARS, _MAX_SHOWN_CHARS)
    return f"a very large {type(value).__name__}"


def _shortened(text: str, most: int, limit: int) -> str:
    """Masks the secrets in a text, and cuts it to `limit` characters if it has more than `most`.

    Users' `redact` functions normally run later, when an error is recorded. Before a cut they are applied
    here too, because they might not recognise a secret that has been cut in half.
    """
    if len(text) <= most:
        return masked(text, (), limit)
    text = masked(text, registered(), limit, is_own=True)
    return cut(text, limit) if len(text) > most else text


def _safe_message(message: str) -> str:
    """Returns a message that has no secrets, is of bounded length, and can be encoded as UTF-8."""
    # Allow half as much again, so that a message which quotes a cut message is not cut a second time.
    text = _shortened(message, _MAX_MESSAGE_CHARS * 3 // 2, _MAX_MESSAGE_CHARS)
    return text.encode(errors="backslashreplace").decode()


def missing_extra(what: str, package: str, extra: str) -> InvalidInput:
    """Returns the error for a feature whose optional dependency is not installed."""
    return InvalidInput(f"{what} needs the {package} package. Run: pip install 'saga-orchestrator[{extra}]'")
