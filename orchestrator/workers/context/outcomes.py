"""The exceptions by which a context tells the runner how an attempt has ended."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from orchestrator.errors import DefinitionError, InvalidInput, LimitExceeded, NotFound

E = TypeVar("E", bound=BaseException)

_HOPELESS = "_orchestrator_hopeless"


class Suspended(BaseException):
    """The step waits, and is entered again later. Not an `Exception`, so that a step does not swallow it."""


class StoredDataMismatch(BaseException):
    """What is stored no longer fits the code."""


def hopeless(error: E) -> E:
    """Marks an error that any other attempt would meet too. The step may still catch it by its own type."""
    setattr(error, _HOPELESS, True)
    return error


def is_hopeless(error: BaseException) -> bool:
    return hasattr(error, _HOPELESS)


def misuse(message: str) -> DefinitionError:
    return hopeless(DefinitionError(message))


@contextmanager
def checking() -> Iterator[None]:
    """Around checks on what a step gives us."""
    try:
        yield
    except (DefinitionError, InvalidInput, LimitExceeded, NotFound) as error:
        hopeless(error)
        raise
