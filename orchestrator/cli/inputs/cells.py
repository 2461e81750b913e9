"""Reads one cell's text as its column's type. What could mean two things is refused."""

import re
from dataclasses import dataclass
from itertools import permutations
from typing import Any, Literal

from orchestrator.cli.inputs import documents
from orchestrator.cli.inputs.columns import Column
from orchestrator.errors import InvalidInput, LimitExceeded

DateOrder = Literal["dmy", "mdy"]
DecimalMark = Literal["point", "comma"]

_GROUP_SPACES = " '\u00a0\u202f\u2019"
_NUMBER = re.compile(rf"[-+]?[.,]*[0-9][0-9.,{_GROUP_SPACES}]*")
# 1.234 is a little over one, or a little over a thousand.
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")
_DATE = re.compile(r"([0-9]{1,4})([-/.])([0-9]{1,2})\2([0-9]{1,4})(?:[ T]++(.+))?")
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_NAMED_MONTH = [
    re.compile(rf"{first}[-. ]+{second}[-., ]+(?P<year>[0-9]{{4}})( .*)?")
    for first, second in permutations((r"(?P<day>[0-9]{1,2})", r"(?P<month>[a-z]{3,9})"))
]
_TIME = re.compile(r"([0-9]{1,2})(:[0-9:.]++) ?([AP]M)?(.*)", re.IGNORECASE)
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True, slots=True)
class Conventions:
    """What the user has said of the file. `semicolons` hints that it comes from a decimal-comma country."""

    dates: DateOrder | None = None
    decimal: DecimalMark | None = None
    semicolons: bool = False


def read(text: str, column: Column, conventions: Conventions) -> Any:
    """Raises `ValueError`. What is not understood here is passed on as text, for the type to judge."""
    kinds = column.kinds - {"null"}
    if kinds & {"date", "date-time"}:
        return _date(text, conventions.dates)
    if kinds == {"time"}:
        return _time(text)
    # A Decimal is a number or a string.
    if ("number" in kinds or kinds == {"integer"}) and _NUMBER.fullmatch(text):
        number = _number(text, conventions, whole=kinds == {"integer"})
        if "string" in kinds:
            return number
        if re.fullmatch("[-+]?[0-9]+", number):
            return int(number)
        return float(number) if "number" in kinds else number
    if kinds == {"boolean"}:
        return _BOOLEANS.get(text.lower(), text)
    if kinds and kinds <= {"array", "object"}:
        try:
            return documents.one(text, "The cell")
        except (InvalidInput, LimitExceeded) as error:
            why = str(error).removesuffix(documents.USE_EACH).removesuffix(".")
            raise ValueError(f"it holds a list or an object, so it must be written as JSON. {why}") from None
    return text


def _number(text: str, conventions: Conventions, *, whole: bool) -> str:
    decimal = conventions.decimal
    if decimal is None and "," in text and "." in text:
        decimal = "comma" if text.rindex(",") > text.rindex(".") else "point"
    if decimal is None:
        doubtful = _MAYBE_THOUSANDS.fullmatch(text) and (whole or conventions.semicolons)
        if "," in text or doubtful:
            raise ValueError(
                f"{text!r} is ambiguous: its mark may be a decimal one or separate thousands. "
                "Say which the file uses, with --decimal comma or --decimal point"
            )
    mark, group = (",", ".") if decimal == "comma" else (".", ",")
    separator = f"[{group}{_GROUP_SPACES}]"
    if not re.fullmatch(rf"[-+]?([1-9][0-9]{{0,2}}({separator}[0-9]{{3}})+|[0-9]*)([{mark}][0-9]*)?", text):
        raise ValueError(f"{text!r} is not a number with a decimal {decimal or 'point'}")
    return re.sub(separator, "", text).replace(mark, ".")


def _date(text: str, order: DateOrder | None) -> str:
    match = _DATE.fullmatch(_month_as_number(text))
    if match is None:
        # pydantic would take a spreadsheet's day number, or 20260301, for seconds since 1970.
        if re.fullmatch(r"[-+]?[0-9]*+([.,][0-9]*)?([eE][-+]?[0-9]+)?", text):
            raise ValueError(
                f"{text!r} is a bare number, which is ambiguous as a date. Write it as 2026-03-01"
            )
        return text
    first, _, second, third, time = match.groups()
    if len(first) == 4:
        year, month, day = int(first), int(second), int(third)
    elif len(third) != 4:
        raise ValueError(f"{text!r} is ambiguous without a four-digit year. Write it as 2026-03-01")
    else:
        year, day, month = int(third), int(first), int(second)
        if order is None and day != month and max(day, month) <= 12:
            raise ValueError(
                f"{text!r} is an ambiguous date: the day or the month may come first. "
                "Say which, with --dates dmy or --dates mdy"
            )
        if order == "mdy" or (order is None and month > 12):
            day, month = month, day
    return f"{year:04}-{month:02}-{day:02}" + (f"T{_time(time)}" if time else "")


def _month_as_number(text: str) -> str:
    """`1 Mar 2026`, `01-Mar-2026` and `March 1, 2026` become `2026-3-1`."""
    for pattern in _NAMED_MONTH:
        match = pattern.fullmatch(text.lower())
        if match is None:
            continue
        for number, month in enumerate(_MONTHS, 1):
            if month.startswith(match["month"]):
                return f"{match['year']}-{number}-{match['day']}{text[match.end('year') :]}"
    return text


def _time(text: str) -> str:
    match = _TIME.fullmatch(text)
    if match is None:
        return text
    hour, rest, half, zone = int(match[1]), match[2], (match[3] or "").upper(), match[4].strip()
    if half and 1 <= hour <= 12:
        hour = hour % 12 + (12 if half == "PM" else 0)
    elif half and (hour > 12) != (half == "PM"):
        raise ValueError(f"{text!r} is ambiguous: its hour is not in the {half} half of the day")
    return f"{hour:02}{rest}{'Z' if zone == 'UTC' else zone}"
