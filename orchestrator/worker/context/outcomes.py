"""The exceptions by which a context tells the runner how an attempt has ended."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from orchestrator.errors import HOPELESS, DefinitionError, InvalidInput, LimitExceeded, NotFound, Permanent

E = TypeVar("E", bound=BaseException)

_WAIT = "_orchestrator_wait"


class Suspended(BaseException):
    """The step waits, and is entered again later. Not an `Exception`, so that a step does not swallow it."""


class StoredDataMismatch(BaseException):
    """What is stored no longer fits the code."""


def hopeless(error: E) -> E:
    """Marks an error that any other attempt would meet too. The step may still catch it by its own type."""
    setattr(error, HOPELESS, True)
    return error


def is_hopeless(error: BaseException) -> bool:
    return hasattr(error, HOPELESS)


@contextmanager
def outcome_of(wait: str) -> Iterator[None]:
    """What is raised here follows from that wait's stored outcome."""
    try:
        yield
    except BaseException as error:
        setattr(hopeless(error), _WAIT, wait)
        raise


def wait_behind(error: BaseException | None) -> str | None:
    """Also where the step has caught the wait's error, and given up with `Permanent` or `raise from`."""
    seen = set()
    while error is not None and id(error) not in seen and not hasattr(error, _WAIT):
        seen.add(id(error))
        error = error.__cause__ or (error.__context__ if isinstance(error, Permanent) else None)
    return getattr(error, _WAIT, None)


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


def causes_of(error: BaseException) -> list[BaseException]:
    """It, and all that it wraps or was raised in the handling of."""
    found, pending = {}, [error]
    while pending:
        if id(each := pending.pop()) not in found:
            found[id(each)] = each
            pending += [inner for inner in (each.__cause__, each.__context__) if inner is not None]
            pending += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
    return list(found.values())
