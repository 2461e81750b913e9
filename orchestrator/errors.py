"""Every error that the package raises, and the one that a step raises to give up."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.projections.status import RunStatus

# An error with this attribute is not retried. Unlike `Permanent`, it may have come after an effect.
HOPELESS = "_orchestrator_hopeless"


class OrchestratorError(Exception):
    """The base of all errors below."""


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


class WaitedInVain(TimeoutError):
    """A caller's own timeout, which the command line tells from one in a user's code."""


class Unanswered(Unreachable, WaitedInVain):
    """A caller's timeout has run out while the database did not answer."""


def nearest(name: object, known: Iterable[str]) -> str:
    """The end of an error message about an unknown name: a suggestion, or nothing."""
    # Comparing takes time with the square of the length, and no name is this long.
    matches = get_close_matches(str(name), list(known), n=1) if len(str(name)) < 1_000 else []
    return f" Did you mean {matches[0]!r}?" if matches else ""


def missing_extra(what: str, package: str, extra: str) -> InvalidInput:
    return InvalidInput(f"{what} needs the {package} package. Run: pip install 'saga-orchestrator[{extra}]'")
