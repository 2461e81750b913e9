"""This module defines the exceptions that decide how an attempt ends, and flags such as "do not retry"."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from pydantic import ValidationError

from orchestrator.errors import (
    NOT_RETRYABLE,
    DefinitionError,
    InvalidInput,
    LimitExceeded,
    NotFound,
    Permanent,
)

E = TypeVar("E", bound=BaseException)

# The attribute that names the wait whose outcome caused an error.
_WAIT = "_orchestrator_wait"


class Suspended(BaseException):
    """This exception exits a step's function when the step begins to wait. The step runs again later.

    It is not an `Exception`, so that a step's `except Exception` does not swallow it.
    """


class Continued(BaseException):
    """This exception exits a workflow's function when it calls `ctx.continue_as_new`."""


class StoredDataMismatch(BaseException):
    """This exception says that a run's stored data no longer fits the code, so an operator must step in."""


def unretryable(error: E) -> E:
    """Flags an error so that the task is not retried. The step can still catch the error by its type."""
    setattr(error, NOT_RETRYABLE, True)
    return error


def is_unretryable(error: BaseException) -> bool:
    return hasattr(error, NOT_RETRYABLE)


def is_invalid_data(error: BaseException) -> bool:
    """Returns whether a function's value has failed the validation of its declared type.

    Such data often comes from outside, as a model's answer does, so another attempt may give a valid value.
    """
    return isinstance(error, InvalidInput) and isinstance(error.__cause__, ValidationError)


def misuse(message: str) -> DefinitionError:
    """Returns an unretryable error for a step that uses `ctx` wrongly."""
    return unretryable(DefinitionError(message))


@contextmanager
def validating() -> Iterator[None]:
    """Marks the validation errors raised in the block as unretryable: a retry would pass the same values."""
    try:
        yield
    except (DefinitionError, InvalidInput, LimitExceeded, NotFound) as error:
        unretryable(error)
        raise


@contextmanager
def caused_by_wait(name: str) -> Iterator[None]:
    """Flags an error raised in the block as caused by how the named wait ended, such as by a timeout.

    The error is also flagged as unretryable, because a retry would replay the same stored outcome.
    """
    try:
        yield
    except BaseException as error:
        blame_wait(error, name)
        raise


def blame_wait(error: E, name: str) -> E:
    """Does to one error what `caused_by_wait` does to the errors of a block, and returns the error."""
    setattr(unretryable(error), _WAIT, name)
    return error


def causing_wait(error: BaseException | None) -> str | None:
    """Returns the name of the step's wait whose outcome, such as a timeout, caused `error`, or None.

    It also finds the wait if the step caught the wait's error, and gave up with `Permanent` or `raise from`.
    """
    seen = set()
    while error is not None and id(error) not in seen and not hasattr(error, _WAIT):
        seen.add(id(error))
        error = error.__cause__ or (error.__context__ if isinstance(error, Permanent) else None)
    return getattr(error, _WAIT, None)


def causes_of(error: BaseException) -> list[BaseException]:
    """Returns `error` and every exception that is chained to it or grouped in it, at any depth."""
    found, pending = {}, [error]
    while pending:
        if id(each := pending.pop()) not in found:
            found[id(each)] = each
            pending += [inner for inner in (each.__cause__, each.__context__) if inner is not None]
            pending += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
    return list(found.values())


def decode_stored(decoder: Callable[[Any, str], Any], stored: Any, what: str) -> Any:
    """Decodes a stored value, or raises `StoredDataMismatch` if it no longer fits the declared type.

    `what` describes the value in the error's message.
    """
    try:
        return decoder(stored, what)
    except Exception as error:
        raise_undecodable(error, what)


def raise_undecodable(error: Exception, what: str) -> NoReturn:
    """Raises `StoredDataMismatch` in place of the error that decoding a stored value has raised."""
    if isinstance(error, InvalidInput):
        raise StoredDataMismatch(str(error)) from None
    raise StoredDataMismatch(f"{what} could not be decoded: {error!r}.") from error
