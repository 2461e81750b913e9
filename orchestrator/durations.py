"""This module parses, checks and converts durations, rates and points in time."""

import re
from datetime import UTC, datetime, timedelta
from typing import TypeAlias

from orchestrator.errors import InvalidInput, OrchestratorError, did_you_mean, short_repr

Duration: TypeAlias = float | timedelta

MAX_SECONDS = 100 * 365 * 86_400
# The shortest interval that a rate may have. Dividing by a smaller one could overflow.
_LEAST_GAP_S = 1e-12
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_UNITS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3_600, "d": 86_400}
_TEXT = re.compile(r"(\d+(?:\.\d*)?|\.\d+) *([a-zA-Z]*)", re.ASCII)
_WORD = re.compile("(?<![a-z])[a-z]{2,}$")
_PER = {"sec": "s", "second": "s", "min": "m", "minute": "m", "hr": "h", "hour": "h", "day": "d"}
_SPELT_OUT = {"milliseconds": "ms", "seconds": "s", "minutes": "m", "hours": "h", "days": "d"}


def seconds(
    value: object, what: str, error: type[OrchestratorError] = InvalidInput, *, zero: bool = True
) -> float:
    """Returns a caller's duration in seconds, or raises `error`. With `zero=False`, 0 is refused too."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise error(f"{what} must be a number of seconds or a timedelta, not {short_repr(value)}.")
    if not 0 <= value <= MAX_SECONDS or (value == 0 and not zero):
        least = "0 or more" if zero else "more than 0"
        raise error(f"{what} must be {least} seconds, and at most 100 years, not {short_repr(value)}.")
    return float(value)


def timeout_or_none(timeout: Duration | None) -> float | None:
    return None if timeout is None else seconds(timeout, "timeout")


def parse(text: str, what: str) -> float:
    """Returns the seconds in a text such as `500ms` or `2h`. `what` names the setting in an error."""
    match = _TEXT.fullmatch(text.strip())
    if match is None or match[2] not in _UNITS:
        hint = _nearest_unit(match[1], match[2].lower()) if match else ""
        raise InvalidInput(
            f"{what} {text!r} is not a duration. Write 500ms, 30s, 5m, 2h, 7d or seconds.{hint}"
        )
    return seconds(float(match[1]) * _UNITS[match[2]], what)


def spacing(rate: object, what: str, error: type[OrchestratorError] = InvalidInput) -> float:
    """Returns the interval in seconds for a rate such as `100/s` or `20/5m`. A bare number is per second."""
    count, slash, period = (part.strip() for part in str(rate).partition("/"))
    try:
        if slash and not period:
            raise ValueError(rate)
        period = _WORD.sub(lambda unit: _PER.get(unit[0].removesuffix("s"), unit[0]), period)
        gap_s = parse(f"1{period}" if period.isalpha() or not period else period, what) / float(count)
        return max(seconds(gap_s, what, zero=False), _LEAST_GAP_S)
    except (InvalidInput, ValueError, ZeroDivisionError):
        raise error(f"{what} {rate!r} is not a rate above 0. Write 100/s, 20/m or 5/h.") from None


def in_words(duration_s: float) -> str:
    """Formats a duration to about three digits, in a form that `parse` can read, such as `2.5h`."""
    unit = next((unit for unit in "dhm" if duration_s >= 2 * _UNITS[unit]), "s" if duration_s >= 1 else "ms")
    count = duration_s / _UNITS[unit]
    return f"{round(count, 0 if count >= 100 else 1 if count >= 1 else 3):g}{unit}"


def micros(duration_s: float) -> int:
    return round(duration_s * 1_000_000)


def to_us(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND


def to_datetime(moment_us: int) -> datetime:
    return _EPOCH + timedelta(microseconds=moment_us)


def _nearest_unit(number: str, unit: str) -> str:
    """Returns a suggestion for a misspelt unit, to end an error message, or empty text."""
    begun = [short for word, short in _SPELT_OUT.items() if word.startswith(unit[:3])]
    if begun and unit not in _UNITS:
        return f" Did you mean '{number}{begun[0]}'?"
    return did_you_mean(number + unit, [number + each for each in _SPELT_OUT.values()])
