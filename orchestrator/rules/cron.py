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
_WORDS = "SUN MON TUE WED THU FRI SAT JAN FEB MAR APR MAY JUN JUL AUG SEP OCT NOV DEC".split()  # noqa: SIM905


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
    line = _ALIASES.get(cron.strip().lower(), cron)
    # The library takes `5-5/3` for `5/3`, which goes on to the field's end.
    line = re.sub(r"\b(\w+)-\1/0*[1-9][0-9]*\b", r"\1", line)
    try:
        # With six, programs disagree on which is the seconds.
        if len(line.split()) != 5:
            raise CronSimError(f"It has {len(line.split())} fields, not 5")
        return map(to_us, CronSim(line, to_datetime(moment_us).astimezone(_zone(timezone)), reverse))
    except (CronSimError, ValueError) as error:
        raise InvalidInput(
            f"The cron line {cron!r} is not valid: {error}. Its fields are {_FIELDS}.{_hint(cron)}"
        ) from None


def _hint(cron: str) -> str:
    if len(cron.split()) == 1:
        return nearest(f"@{cron.strip().lstrip('@').lower()}", _ALIASES)
    words = "".join(letter if letter.isalpha() else " " for letter in cron.upper()).split()
    return next((nearest(word, _WORDS) for word in words if len(word) > 2 and word not in _WORDS), "")


def _zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    # The name's folders are imported as packages of `tzdata`, which can fail in any of these ways.
    except (ZoneInfoNotFoundError, ValueError, OSError, TypeError, RecursionError):
        zones, wanted = sorted(available_timezones()), name.strip().lower().replace(" ", "_")
        alike = [zone for zone in zones if wanted in (zone.lower(), zone.rpartition("/")[2].lower())]
        hint = nearest(alike[0] if alike else name, zones) or " Name one such as 'Europe/Berlin'."
        raise InvalidInput(f"There is no time zone named {name!r}.{hint}") from None
