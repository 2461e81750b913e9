"""This module checks the arguments that users pass to the `facts`, `markers` and `decisions` APIs.

Each function returns its argument in a normal form, or raises `InvalidInput` or `LimitExceeded`.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sized
from decimal import Decimal
from enum import Enum
from typing import Any, TypedDict, TypeVar

from orchestrator.errors import InvalidInput, LimitExceeded, short_repr
from orchestrator.events.decisions import Offer
from orchestrator.limits import (
    MAX_CHOICE_BYTES,
    MAX_COUNT,
    MAX_FACTS_TOGETHER,
    MAX_OFFERS,
    MAX_PAGE,
    MAX_PARTIES,
    bounded,
    check_count,
    check_int,
    check_name,
    check_names,
)
from orchestrator.saga import user_functions
from orchestrator.saga.codec import ANY_JSON

F = TypeVar("F", bound=Callable[..., Any])

_MAX_INT = 2**63 - 1
_MAX_FLOAT = 1e100


class PageRequest(TypedDict):
    """A `PageRequest` selects one page of the keys that begin with `prefix`."""

    prefix: str
    after: str | None
    limit: int


def key(given: object) -> str:
    """Checks the key of a shared fact (a versioned value) or of a marker (a key that agents compete for)."""
    return check_name(given, "A key")


def keys(given: object) -> list[str]:
    """Checks the keys of several shared facts (versioned values), and drops duplicates."""
    found = list(dict.fromkeys(check_names(given, "A key")))
    check_count(len(found), MAX_FACTS_TOGETHER, "facts in one call")
    return found


def versions(given: object) -> dict[str, int]:
    """Checks an `expect` argument, which maps the keys of shared values to the versions that were read."""
    if not isinstance(given, Mapping):
        raise InvalidInput(
            f"expect must be a mapping of facts' keys to the versions read, not {short_repr(given)}."
        )
    return {
        key: check_int(version, f"The expected version of fact {key!r}", 0, MAX_COUNT)
        for key, version in zip(keys(given), given.values(), strict=True)
    }


def function(given: F) -> F:
    """Checks that the user's function for updating a shared value is callable, and is not async."""
    if not callable(given) or user_functions.is_async(given):
        raise InvalidInput(f"An update takes a plain function of the current value, not {short_repr(given)}.")
    return given


def prefix(given: object) -> str:
    """Checks the prefix that selects keys or ids. It may be empty."""
    return check_name(given, "The prefix", empty=True)


def limit(given: object) -> int:
    """Checks the size of a page."""
    return check_int(given, "limit", 0, MAX_PAGE)


def page(key_prefix: object, after: object, page_size: object) -> PageRequest:
    """Checks the `prefix`, `after` and `limit` arguments of a method that returns a list."""
    last = None if after is None else check_name(after, "after")
    return PageRequest(prefix=prefix(key_prefix), after=last, limit=limit(page_size))


def parties(given: object, role: str, *, empty: bool = False) -> list[str]:
    """Checks a list of participants in a vote, consensus or auction.

    `role` says what they are: voters, members, bidders, or authorities who may override the outcome.
    """
    names = check_names(given, f"A name among the {role}")
    check_count(len(names), MAX_PARTIES, role)
    if not (names or empty):
        raise InvalidInput(f"There are no {role}, so nobody could decide.")
    if len(set(names)) < len(names):
        twice = next(name for index, name in enumerate(names) if name in names[:index])
        raise InvalidInput(f"{twice!r} is named twice among the {role}.")
    return names


def weights(voters: object) -> dict[str, float]:
    """Returns each voter's weight. If `voters` is a plain list of names, each has the weight 1."""
    names = parties(voters, "voters")
    given = list(voters.values()) if isinstance(voters, Mapping) else [1] * len(names)
    found = {
        name: number(each, f"The weight of voter {name!r}") for name, each in zip(names, given, strict=True)
    }
    for name, weight in found.items():
        if weight <= 0:
            raise InvalidInput(f"The weight of voter {name!r} must be positive, not {short_repr(weight)}.")
    return found


def choice(given: Any, what: str) -> Any:
    """Returns a ballot's choice or a proposal as JSON.

    None is refused, because it means that nothing was chosen.
    """
    if given is None:
        raise InvalidInput(f"{what} is required, and cannot be None.")
    try:
        plain = given.value if isinstance(given, Enum) and given == given.value else given
        return _with_whole_floats_as_ints(ANY_JSON.encode(plain, what, MAX_CHOICE_BYTES))
    except LimitExceeded as error:
        raise LimitExceeded(f"{what} is over {MAX_CHOICE_BYTES:,} bytes as JSON, or too deep.") from error


def choices(given: object) -> list[Any]:
    """Returns a vote's distinct choices in a fixed order.

    Sets iterate differently in each process, and all who open the same vote must give equal settings.
    """
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InvalidInput(f"choices must be a list of what a ballot may say, not {short_repr(given)}.")
    if isinstance(given, Sized):
        check_count(len(given), MAX_PARTIES, "choices")
    found = [choice(each, "Each of the choices") for each in bounded(given, "choices", MAX_PARTIES)]
    if not found:
        raise InvalidInput("There are no choices, so no ballot could be cast.")
    by_text = {json.dumps(each, sort_keys=True): each for each in found}
    return [by_text[text] for text in sorted(by_text)]


def _with_whole_floats_as_ints(stored: Any) -> Any:
    """Converts whole floats to integers throughout a value, so that 100 and 100.0 are the same choice."""
    if isinstance(stored, list):
        return [_with_whole_floats_as_ints(each) for each in stored]
    if isinstance(stored, dict):
        return {name: _with_whole_floats_as_ints(each) for name, each in stored.items()}
    return (
        int(stored) if isinstance(stored, float) and stored.is_integer() and abs(stored) < 2**53 else stored
    )


def number(given: object, what: str) -> int | float:
    """Checks a finite number, such as a cost. A `Decimal` is accepted if a float can hold all its digits."""
    if isinstance(given, Decimal) and given.is_finite() and Decimal(repr(float(given))) == given:
        given = float(given)
    if isinstance(given, bool) or not isinstance(given, int | float):
        raise InvalidInput(f"{what} must be a finite number of at most 15 digits, not {short_repr(given)}.")
    if not abs(given) <= (_MAX_INT if isinstance(given, int) else _MAX_FLOAT):
        size = "a finite number" if isinstance(given, float) and not math.isfinite(given) else "smaller"
        raise InvalidInput(f"{what} must be {size}, not {short_repr(given)}.")
    return int(given) if isinstance(given, int) else float(given)


def offers_by_name(given: object, what: str, check: Callable[[object, str], Any]) -> dict[str, Any]:
    """Checks a mapping from the names of a bid's attributes to values, and applies `check` to each value."""
    if not isinstance(given, Mapping):
        raise InvalidInput(f"{what} must be a mapping of offers' names to numbers, not {short_repr(given)}.")
    check_count(len(given), MAX_OFFERS, f"entries in {what}")
    return {
        check_name(name, f"A name in {what}"): check(each, f"{name!r} in {what}")
        for name, each in given.items()
    }


def offer(given: object, what: str) -> Offer:
    """Checks one attribute that a bid offers, which is a number, a boolean or a string."""
    if isinstance(given, str):
        return check_name(given, what, empty=True)
    if not isinstance(given, int | float | Decimal):
        raise InvalidInput(f"{what} must be a number, a flag or text, not {short_repr(given)}.")
    return given if isinstance(given, bool) else number(given, what)
