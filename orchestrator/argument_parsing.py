"""This module parses the NAME=VALUE pairs, versions and times that users write in a flag or in a URL.

Each function takes `what`, the name of the flag or parameter, to use in its error messages.
"""

import re
from datetime import datetime

from orchestrator import durations
from orchestrator.errors import InvalidInput


def pairs(given: list[str] | None, what: str, *, last: bool = False) -> dict[str, str]:
    """Parses `NAME=VALUE` strings. With `last`, each is split at its last `=`, so a name may contain `=`."""
    found: dict[str, str] = {}
    for pair in given or ():
        name, equals, value = pair.rpartition("=") if last else pair.partition("=")
        if not equals:
            raise InvalidInput(f"{what} {pair!r} is not of the form NAME=VALUE.")
        if found.setdefault(name, value) != value:
            raise InvalidInput(f"{what} {name!r} is given two values.")
    return found


def point(text: str | None, what: str) -> int | datetime | None:
    """Parses a point in a run's history, which is either a version number or a time."""
    if text is None:
        return None
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else time(text, what, "a version, or ")


def age_or_time(text: str | None, what: str, span: str = "an age such as 2h") -> float | datetime | None:
    """Parses a text that is either a duration, which is returned in seconds, or a point in time.

    `span` is the wording for the expected duration in an error message.
    """
    if text is None:
        return None
    try:
        return durations.parse(text, what)
    except InvalidInput:
        return time(text, what, f"{span}, or ")


def time(text: str, what: str, other: str = "") -> datetime:
    """Parses an ISO 8601 time.

    `other` is the wording for any other form that the caller accepts, to be listed in the error message.
    """
    # In a URL, the plus sign of a time zone's offset is decoded as a space.
    written = re.sub(r"(T[0-9:.]+) (?=[0-9:]+$)", r"\1+", text.strip().replace(" UTC", "Z"))
    try:
        return datetime.fromisoformat(written)
    except ValueError:
        raise InvalidInput(f"{what} {text!r} is not {other}a time such as 2026-03-01T09:30:00Z.") from None
