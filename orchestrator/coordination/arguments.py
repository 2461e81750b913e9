"""Checks what callers give to facts, markers and decisions."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sized
from decimal import Decimal
from enum import Enum
from typing import Any, TypedDict, TypeVar

from orchestrator.errors import InvalidInput, LimitExceeded, shown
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
from orchestrator.saga import function as saga_function
from orchestrator.saga.codec import ANY_JSON

F = TypeVar("F", bound=Callable[..., Any])

_LARGEST_WHOLE = 2**63 - 1
_LARGEST_FIGURE = 1e100


class PageRequest(TypedDict):
    prefix: str
    after: str | None
    limit: int


def key(given: object) -> str:
    return check_name(given, "A key")


def keys(given: object) -> list[str]:
    found = list(dict.fromkeys(check_names(given, "A key")))
    check_count(len(found), MAX_FACTS_TOGETHER, "facts in one call")
    return found


def versions(given: object) -> dict[str, int]:
    if not isinstance(given, Mapping):
        raise InvalidInput(
            f"expect must be a mapping of facts' keys to the versions read, not {shown(given)}."
        )
    return {
        key: check_int(version, f"The expected version of fact {key!r}", 0, MAX_COUNT)
        for key, version in zip(keys(given), given.values(), strict=True)
    }


def function(given: F) -> F:
    if not callable(given) or saga_function.is_async(given):
        raise InvalidInput(f"An update takes a plain function of the current value, not {shown(given)}.")
    return given


def prefix(given: object) -> str:
    return check_name(given, "The prefix", empty=True)


def limit(given: object) -> int:
    return check_int(given, "limit", 0, MAX_PAGE)


def page(begins: object, after: object, most: object) -> PageRequest:
    last = None if after is None else check_name(after, "after")
    return PageRequest(prefix=prefix(begins), after=last, limit=limit(most))


def parties(given: object, role: str, *, empty: bool = False) -> list[str]:
    names = check_names(given, f"A name among the {role}")
    check_count(len(names), MAX_PARTIES, role)
    if not (names or empty):
        raise InvalidInput(f"There are no {role}, so nobody could decide.")
    if len(set(names)) < len(names):
        twice = next(name for place, name in enumerate(names) if name in names[:place])
        raise InvalidInput(f"{twice!r} is named twice among the {role}.")
    return names


def weights(voters: object) -> dict[str, float]:
    names = parties(voters, "voters")
    given = list(voters.values()) if isinstance(voters, Mapping) else [1] * len(names)
    found = {
        name: figure(each, f"The weight of voter {name!r}") for name, each in zip(names, given, strict=True)
    }
    for name, weight in found.items():
        if weight <= 0:
            raise InvalidInput(f"The weight of voter {name!r} must be positive, not {shown(weight)}.")
    return found


def choice(given: Any, what: str) -> Any:
    """None is kept to mean that there is no choice."""
    if given is None:
        raise InvalidInput(f"{what} is required, and cannot be None.")
    try:
        plain = given.value if isinstance(given, Enum) and given == given.value else given
        return _whole(ANY_JSON.encode(plain, what, MAX_CHOICE_BYTES))
    except LimitExceeded as error:
        raise LimitExceeded(f"{what} is over {MAX_CHOICE_BYTES:,} bytes as JSON, or too deep.") from error


def choices(given: object) -> list[Any]:
    """In one order, so that peers who give a set open the same vote."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InvalidInput(f"choices must be a list of what a ballot may say, not {shown(given)}.")
    if isinstance(given, Sized):
        check_count(len(given), MAX_PARTIES, "choices")
    found = [choice(each, "Each of the choices") for each in bounded(given, "choices", MAX_PARTIES)]
    if not found:
        raise InvalidInput("There are no choices, so no ballot could be cast.")
    by_text = {json.dumps(each, sort_keys=True): each for each in found}
    return [by_text[text] for text in sorted(by_text)]


def _whole(stored: Any) -> Any:
    """So that 100 and 100.0 are one choice."""
    if isinstance(stored, list):
        return [_whole(each) for each in stored]
    if isinstance(stored, dict):
        return {name: _whole(each) for name, each in stored.items()}
    return (
        int(stored) if isinstance(stored, float) and stored.is_integer() and abs(stored) < 2**53 else stored
    )


def figure(given: object, what: str) -> int | float:
    """A `Decimal` passes if a float can hold its digits."""
    if isinstance(given, Decimal) and given.is_finite() and Decimal(repr(float(given))) == given:
        given = float(given)
    if isinstance(given, bool) or not isinstance(given, int | float):
        raise InvalidInput(f"{what} must be a finite number of at most 15 digits, not {shown(given)}.")
    if not abs(given) <= (_LARGEST_WHOLE if isinstance(given, int) else _LARGEST_FIGURE):
        size = "a finite number" if isinstance(given, float) and not math.isfinite(given) else "smaller"
        raise InvalidInput(f"{what} must be {size}, not {shown(given)}.")
    return int(given) if isinstance(given, int) else float(given)


def by_name(given: object, what: str, check: Callable[[object, str], Any]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise InvalidInput(f"{what} must be a mapping of offers' names to figures, not {shown(given)}.")
    check_count(len(given), MAX_OFFERS, f"entries in {what}")
    return {
        check_name(name, f"A name in {what}"): check(each, f"{name!r} in {what}")
        for name, each in given.items()
    }


def offer(given: object, what: str) -> Offer:
    if isinstance(given, str):
        return check_name(given, what, empty=True)
    if not isinstance(given, int | float | Decimal):
        raise InvalidInput(f"{what} must be a number, a flag or text, not {shown(given)}.")
    return given if isinstance(given, bool) else figure(given, what)
