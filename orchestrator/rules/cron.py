"""This module computes when a cron schedule fires. It treats daylight saving time as Debian's cron does."""

import re
from collections.abc import Iterator
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError

from orchestrator.durations import to_datetime, to_us
from orchestrator.errors import InvalidInput, did_you_mean

_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FIELDS = "minute (0-59), hour (0-23), day of month (1-31), month (1-12 or JAN), day of week (0-7 or MON)"
_DAYS = "SUNDAY MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY".split()  # noqa: SIM905
_MONTHS = "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER".split()  # noqa: SIM905
_WORDS = [name[:3] for name in (*_DAYS, *_MONTHS)]
# These two give, for each of the five fields, its values and the names of those values.
_CYCLES = range(60), range(24), range(1, 32), range(1, 13), range(7)
_NAMES: list[list[str]] = [[], [], [], _MONTHS, _DAYS]
_RANGE = re.compile(r"([0-9]{1,2})-([0-9]{1,2})(?:/0*([1-9][0-9]?))?")


def next_after(cron: str, timezone: str, moment_us: int) -> int:
    """Returns the first time after `moment_us` at which a cron schedule fires.

    Raises `InvalidInput` for an invalid cron expression or time zone.
    """
    # In the hour that repeats when the clocks go back, cronsim's first answer can lie before `moment_us`.
    found = next((time for time in _times(cron, timezone, moment_us) if time > moment_us), None)
    if found is None:
        raise InvalidInput(f"The cron line {cron!r} names no time in the next 50 years.")
    return found


def latest_until(cron: str, timezone: str, first_us: int, now_us: int) -> int:
    """Returns the latest time up to `now_us` at which a cron schedule was due.

    `first_us` is a time at which the schedule is known to have been due, and the result is never earlier.
    """
    earlier = _times(cron, timezone, now_us + 1, reverse=True)
    return max(first_us, next((time for time in earlier if time <= now_us), first_us))


def _times(cron: str, timezone: str, moment_us: int, *, reverse: bool = False) -> Iterator[int]:
    fields = re.sub(r"\s*,\s*", ",", _ALIASES.get(cron.strip().lower(), cron)).upper().split()
    try:
        # Six fields are refused, because programs disagree on which of them holds the seconds.
        if len(fields) != 5:
            raise CronSimError(f"It has {len(fields)} fields, not 5")
        line = " ".join(map(_normalise_field, fields, _CYCLES, _NAMES))
        # cronsim reads `5-5/3` as `5/3`, which continues to the end of the field's range.
        line = re.sub(r"\b(\w+)-\1/0*[1-9][0-9]*\b", r"\1", line)
        return map(to_us, CronSim(line, to_datetime(moment_us).astimezone(_zone(timezone)), reverse))
    except (CronSimError, ValueError) as error:
        raise InvalidInput(
            f"The cron line {cron!r} is not valid: {error}. Its fields are {_FIELDS}.{_spelling_hint(cron)}"
        ) from None


def _normalise_field(field: str, cycle: range, names: list[str]) -> str:
    """Rewrites the cron syntax that the cronsim library refuses: `?`, full names, or `FRI-MON`."""
    if field == "?":
        return "*"
    numbers = {form: str(cycle[index]) for index, name in enumerate(names) for form in (name, name[:3])}
    if names is _DAYS:
        numbers |= {"TUES": "2", "THUR": "4", "THURS": "4"}
        numbers |= {f"{name}L": f"{number}L" for name, number in numbers.items()}
    elif names:
        numbers["SEPT"] = "9"
    terms = re.sub("(?<![0-9/#A-Z])[A-Z]+(?![0-9A-Z])", lambda word: numbers.get(word[0], word[0]), field)
    return ",".join(_expand_wrapping_range(term, cycle) for term in terms.split(","))


def _expand_wrapping_range(term: str, cycle: range) -> str:
    """Rewrites a range that wraps around, such as `22-2` for hours, as a list of its values."""
    if (match := _RANGE.fullmatch(term)) is None:
        return term
    first, last = int(match[1]), int(match[2])
    # Sunday is both 0 and 7.
    start = 0 if first == len(cycle) == 7 else first
    if first <= last or start not in cycle or last not in cycle:
        return term
    values = [*range(start, cycle.stop), *range(cycle.start, last + 1)] if start > last else range(last + 1)
    return ",".join(map(str, values[:: int(match[3] or 1)]))


def _spelling_hint(cron: str) -> str:
    """Returns a suggestion for a misspelt alias, day or month in a cron line, or an empty string."""
    if len(cron.split()) == 1:
        return did_you_mean(f"@{cron.strip().lstrip('@').lower()}", _ALIASES)
    words = "".join(letter if letter.isalpha() else " " for letter in cron.upper()).split()
    known = {*_WORDS, *_DAYS, *_MONTHS}
    return next((did_you_mean(word, _WORDS) for word in words if len(word) > 2 and word not in known), "")


def _zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    # `zoneinfo` imports the folders in a zone's name as packages, which can fail in any of these ways.
    except (ZoneInfoNotFoundError, ValueError, OSError, TypeError, RecursionError):
        zones, wanted = sorted(available_timezones()), name.strip().lower().replace(" ", "_")
        alike = [zone for zone in zones if wanted in (zone.lower(), zone.rpartition("/")[2].lower())]
        hint = did_you_mean(alike[0] if alike else name, zones) or " Name one such as 'Europe/Berlin'."
        raise InvalidInput(f"There is no time zone named {name!r}.{hint}") from None
