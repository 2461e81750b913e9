"""Checks the arguments of queries."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import get_args

from orchestrator.clock import to_us
from orchestrator.durations import Duration, micros, seconds
from orchestrator.errors import InvalidInput, nearest
from orchestrator.limits import MAX_PAGE, check_int, check_labels, check_name
from orchestrator.projections.runs import RunFilter
from orchestrator.rules.state import Status
from orchestrator.workers.settings import names


def moment_us(moment: datetime, what: str) -> int:
    if moment.utcoffset() is None:
        raise InvalidInput(
            f"{what} {moment.isoformat()} has no time zone, so it is ambiguous. Add one, such as UTC."
        )
    return to_us(moment)


def run_filter(
    status: str | Iterable[str] | None,
    saga: str | None,
    labels: Mapping[str, str] | None,
    since: datetime | Duration | None,
    after: str | None,
    limit: int,
) -> RunFilter:
    statuses = None if status is None else names(status, "status")
    for name in statuses or ():
        if name not in get_args(Status):
            hint = nearest(name, get_args(Status)) or f" It is one of {', '.join(get_args(Status))}."
            raise InvalidInput(f"{name!r} is not a run's status.{hint}")
    if not isinstance(since, int | float | timedelta | datetime | None):
        raise InvalidInput(f"since must be a datetime or a duration, not {since!r}.")
    return RunFilter(
        statuses=statuses,
        saga=None if saga is None else check_name(saga, "saga"),
        labels=check_labels(labels),
        since_us=moment_us(since, "since") if isinstance(since, datetime) else None,
        age_us=None if isinstance(since, datetime | None) else micros(seconds(since, "since")),
        after=None if after is None else check_name(after, "after"),
        limit=check_int(limit, "limit", 0, MAX_PAGE),
    )
