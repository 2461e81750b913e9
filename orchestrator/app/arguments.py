"""Checks the arguments of queries."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import get_args

from orchestrator.durations import Duration, micros, seconds, to_us
from orchestrator.errors import InvalidInput, nearest
from orchestrator.limits import MAX_PAGE, check_int, check_labels, check_name, check_names
from orchestrator.projections.runs import RunFilter
from orchestrator.rules.state import Status
from orchestrator.saga.saga import Saga
from orchestrator.saga.step import Step


def moment_us(moment: datetime, what: str) -> int:
    if moment.utcoffset() is None:
        raise InvalidInput(
            f"{what} {moment.isoformat()} has no time zone, so it is ambiguous. Add one, such as UTC."
        )
    return to_us(moment)


def name_or_none(name: object, what: str) -> str | None:
    return None if name is None else check_name(name.name if isinstance(name, Saga | Step) else name, what)


def run_filter(
    status: str | Iterable[str] | None,
    saga: Saga | str | None,
    labels: Mapping[str, str] | None,
    since: datetime | Duration | None,
    after: str | None,
    limit: int,
    waiting_for: str | None = None,
    parent: str | None = None,
) -> RunFilter:
    statuses = None if status is None else check_names(status, "status")
    for name in statuses or ():
        if name not in get_args(Status):
            hint = nearest(name, get_args(Status)) or f" It is one of {', '.join(get_args(Status))}."
            raise InvalidInput(f"{name!r} is not a run's status.{hint}")
    if not isinstance(since, int | float | timedelta | datetime | None):
        raise InvalidInput(f"since must be a datetime or a duration, not {since!r}.")
    return RunFilter(
        statuses=statuses,
        saga=name_or_none(saga, "saga"),
        labels=check_labels(labels),
        since_us=moment_us(since, "since") if isinstance(since, datetime) else None,
        age_us=None if isinstance(since, datetime | None) else micros(seconds(since, "since")),
        after=name_or_none(after, "after"),
        limit=check_int(limit, "limit", 0, MAX_PAGE),
        signal=name_or_none(waiting_for, "waiting_for"),
        parent=name_or_none(parent, "parent"),
    )
