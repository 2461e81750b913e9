"""Reads the pairs, points and times that are written as text, in a flag or in a URL."""

import re
from datetime import datetime

from orchestrator import durations
from orchestrator.errors import InvalidInput


def pairs(given: list[str] | None, what: str, *, last: bool = False) -> dict[str, str]:
    """With `last`, a value follows the last `=`, so that a name may have one."""
    found: dict[str, str] = {}
    for pair in given or ():
        name, equals, value = pair.rpartition("=") if last else pair.partition("=")
        if not equals:
            raise InvalidInput(f"{what} {pair!r} is not of the form NAME=VALUE.")
        if found.setdefault(name, value) != value:
            raise InvalidInput(f"{what} {name!r} is given two values.")
    return found


def point(text: str | None, what: str) -> int | datetime | None:
    if text is None:
        return None
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else time(text, what, "a version, or ")


def age_or_time(text: str | None, what: str, span: str = "an age such as 2h") -> float | datetime | None:
    if text is None:
        return None
    try:
        return durations.parse(text, what)
    except InvalidInput:
        return time(text, what, f"{span}, or ")


def time(text: str, what: str, other: str = "") -> datetime:
    # In a URL, the plus sign of a zone reads as a space.
    written = re.sub(r"(T[0-9:.]+) (?=[0-9:]+$)", r"\1+", text.strip().replace(" UTC", "Z"))
    try:
        return datetime.fromisoformat(written)
    except ValueError:
        raise InvalidInput(f"{what} {text!r} is not {other}a time such as 2026-03-01T09:30:00Z.") from None
