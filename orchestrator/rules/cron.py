"""When a schedule fires. Around a change of the clocks, it does as Debian's cron does."""

import re
from collections.abc import Iterator
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError

from orchestrator.durations import to_datetime, to_us
from orchestrator.errors import InvalidInput, nearest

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
# For each field, the values of one cycle and their names.
_CYCLES = range(60), range(24), range(1, 32), range(1, 13), range(7)
_NAMES: list[list[str]] = [[], [], [], _MONTHS, _DAYS]
_RANGE = re.compile(r"([0-9]{1,2})-([0-9]{1,2})(?:/0*([1-9][0-9]?))?")


def next_after(cron: str, timezone: str, moment_us: int) -> int:
    """Anything wrong with the line or the zone is raised."""
    # In the hour that happens twice, the library's first answer can be from the first time round.
    found = next((time for time in _times(cron, timezone, moment_us) if time > moment_us), None)
    if found is None:
        raise InvalidInput(f"The cron line {cron!r} names no time in the next 50 years.")
    return found


def latest_until(cron: str, timezone: str, first_us: int, now_us: int) -> int:
    """The last of its times from `first_us`, which is one of them, until now."""
    earlier = _times(cron, timezone, now_us + 1, reverse=True)
    return max(first_us, next((time for time in earlier if time <= now_us), first_us))


def _times(cron: str, timezone: str, moment_us: int, *, reverse: bool = False) -> Iterator[int]:
    fields = re.sub(r"\s*,\s*", ",", _ALIASES.get(cron.strip().lower(), cron)).upper().split()
    try:
        # With six, programs disagree on which is the seconds.
        if len(fields) != 5:
            raise CronSimError(f"It has {len(fields)} fields, not 5")
        line = " ".join(map(_standard, fields, _CYCLES, _NAMES))
        # The library takes `5-5/3` for `5/3`, which goes on to the field's end.
        line = re.sub(r"\b(\w+)-\1/0*[1-9][0-9]*\b", r"\1", line)
        return map(to_us, CronSim(line, to_datetime(moment_us).astimezone(_zone(timezone)), reverse))
    except (CronSimError, ValueError) as error:
        raise InvalidInput(
            f"The cron line {cron!r} is not valid: {error}. Its fields are {_FIELDS}.{_hint(cron)}"
        ) from None


def _standard(field: str, cycle: range, names: list[str]) -> str:
    """The library takes no `?`, no full names, and no range past the field's end, such as `FRI-MON`."""
    if field == "?":
        return "*"
    numbers = {form: str(cycle[index]) for index, name in enumerate(names) for form in (name, name[:3])}
    if names is _DAYS:
        numbers |= {"TUES": "2", "THUR": "4", "THURS": "4"}
        numbers |= {f"{name}L": f"{number}L" for name, number in numbers.items()}
    elif names:
        numbers["SEPT"] = "9"
    terms = re.sub("(?<![0-9/#A-Z])[A-Z]+(?![0-9A-Z])", lambda word: numbers.get(word[0], word[0]), field)
    return ",".join(_unwrapped(term, cycle) for term in terms.split(","))


def _unwrapped(term: str, cycle: range) -> str:
    if (match := _RANGE.fullmatch(term)) is None:
        return term
    first, last = int(match[1]), int(match[2])
    # Sunday is both 0 and 7.
    start = 0 if first == len(cycle) == 7 else first
    if first <= last or start not in cycle or last not in cycle:
        return term
    values = [*range(start, cycle.stop), *range(cycle.start, last + 1)] if start > last else range(last + 1)
    return ",".join(map(str, values[:: int(match[3] or 1)]))


def _hint(cron: str) -> str:
    if len(cron.split()) == 1:
        return nearest(f"@{cron.strip().lstrip('@').lower()}", _ALIASES)
    words = "".join(letter if letter.isalpha() else " " for letter in cron.upper()).split()
    known = {*_WORDS, *_DAYS, *_MONTHS}
    return next((nearest(word, _WORDS) for word in words if len(word) > 2 and word not in known), "")


def _zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    # The name's folders are imported as packages of `tzdata`, which can fail in any of these ways.
    except (ZoneInfoNotFoundError, ValueError, OSError, TypeError, RecursionError):
        zones, wanted = sorted(available_timezones()), name.strip().lower().replace(" ", "_")
        alike = [zone for zone in zones if wanted in (zone.lower(), zone.rpartition("/")[2].lower())]
        hint = nearest(alike[0] if alike else name, zones) or " Name one such as 'Europe/Berlin'."
        raise InvalidInput(f"There is no time zone named {name!r}.{hint}") from None
