"""Reads the values of flags that have a form of their own."""

import re
from datetime import datetime

from orchestrator import durations
from orchestrator.errors import InvalidInput


def labels(pairs: list[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise InvalidInput(f"--label {pair!r} is not of the form NAME=VALUE.")
        if found.setdefault(name, value) != value:
            raise InvalidInput(f"--label {name!r} is given two values.")
    return found


def version_or_time(text: str) -> int | datetime:
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else _time(text, "--at", "a version")


def age_or_time(text: str) -> float | datetime:
    try:
        return durations.parse(text, "--since")
    except InvalidInput:
        return _time(text, "--since", "an age such as 2h")


def _time(text: str, flag: str, other: str) -> datetime:
    try:
        return datetime.fromisoformat(text.strip().replace(" UTC", "Z"))
    except ValueError:
        raise InvalidInput(
            f"{flag} {text!r} is not {other}, or a time such as 2026-03-01T09:30:00Z."
        ) from None
