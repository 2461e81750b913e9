"""Durations: seconds or a `timedelta` in Python, and `500ms`, `30s`, `5m`, `2h` or `7d` in text."""

import re
from datetime import timedelta
from typing import TypeAlias

from orchestrator.errors import InvalidInput, OrchestratorError

Duration: TypeAlias = float | timedelta

MAX_SECONDS = 100 * 365 * 86_400
_UNITS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3_600, "d": 86_400}
_TEXT = re.compile(r"(\d+\.?\d*|\.\d+) *(ms|s|m|h|d|)", re.ASCII)


def seconds(
    value: object, what: str, error: type[OrchestratorError] = InvalidInput, *, zero: bool = True
) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise error(f"{what} must be a number of seconds or a timedelta, not {value!r}.")
    if not 0 <= value <= MAX_SECONDS or (value == 0 and not zero):
        least = "0 or more" if zero else "more than 0"
        raise error(f"{what} must be {least} seconds, and at most 100 years, not {value!r}.")
    return float(value)


def parse(text: str, what: str) -> float:
    match = _TEXT.fullmatch(text.strip())
    if match is None:
        raise InvalidInput(f"{what} {text!r} is not a duration. Write 500ms, 30s, 5m, 2h, 7d or seconds.")
    return seconds(float(match[1]) * _UNITS[match[2]], what)


def micros(duration_s: float) -> int:
    return round(duration_s * 1_000_000)
