"""This module checks the arguments that users pass to `Orchestrator` and `Run`, and builds search filters."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import get_args

from orchestrator.durations import Duration, micros, seconds, to_us
from orchestrator.errors import DefinitionError, InvalidInput, did_you_mean, short_repr
from orchestrator.history.replay import Point
from orchestrator.history.search import EventFilter
from orchestrator.limits import MAX_COUNT, MAX_PAGE, bounded, check_int, check_labels, check_name, check_names
from orchestrator.maintenance.compact import Retention
from orchestrator.queries.run_search import RunFilter
from orchestrator.rules.state import Status
from orchestrator.saga.saga import Saga
from orchestrator.saga.step import Step
from orchestrator.store.database import Database
from orchestrator.worker.middleware_and_lifespan import Lifespan, Middleware


def lifespan(given: Lifespan | None) -> Lifespan | None:
    """Checks the `lifespan=` argument of `Orchestrator`."""
    if given is not None and not callable(given):
        raise DefinitionError("lifespan must be a function that returns a context manager.")
    return given


def middleware(given: Iterable[Middleware]) -> tuple[Middleware, ...]:
    """Checks the `middleware=` argument of `Orchestrator`."""
    if isinstance(given, Iterable):
        layers = tuple(bounded(given, "middleware=", error=DefinitionError))
        if all(map(callable, layers)):
            return layers
    raise DefinitionError("middleware must be a list of functions that each return a context manager.")


def retention(given: Retention | None) -> Retention | None:
    """Checks the `retention=` argument of `Orchestrator`."""
    if not isinstance(given, Retention | None):
        raise DefinitionError(f"retention= takes a Retention, not {short_repr(given)}.")
    return given


def moment_us(moment: datetime, what: str) -> int:
    """Converts a datetime with a time zone to microseconds since the epoch. `what` names it in an error."""
    if moment.utcoffset() is None:
        raise InvalidInput(
            f"{what} {moment.isoformat()} has no time zone, so it is ambiguous. "
            "Add one, such as Z for UTC in 2027-06-01T09:00Z."
        )
    if not 1 < moment.year < 9999:
        raise InvalidInput(f"{what} {moment.isoformat()} is outside the years 2 to 9998.")
    return to_us(moment)


def name_or_none(name: object, what: str) -> str | None:
    """Validates and returns a name, which may be given as a string, a `Saga` or a `Step`. None stays None."""
    return None if name is None else check_name(name.name if isinstance(name, Saga | Step) else name, what)


def run_filter(
    database: Database,
    status: str | Iterable[str] | None,
    saga: Saga | str | None,
    labels: object,
    span: tuple[datetime | Duration | None, datetime | Duration | None],
    after: str | None,
    limit: int,
    waiting_for: str | None = None,
    parent: str | None = None,
) -> RunFilter:
    """Checks the arguments of a search for runs, and returns them as a filter. `span` is (since, until)."""
    statuses = None if status is None else check_names(status, "status")
    for name in statuses or ():
        if name not in get_args(Status):
            hint = did_you_mean(name, get_args(Status)) or f" It is one of {', '.join(get_args(Status))}."
            raise InvalidInput(f"{name!r} is not a run's status.{hint}")
    since_us, until_us = _time_range_us(database, *span)
    return RunFilter(
        statuses=statuses,
        saga=name_or_none(saga, "saga"),
        labels=check_labels(labels),
        since_us=since_us,
        until_us=until_us,
        after=name_or_none(after, "after"),
        limit=check_int(limit, "limit", 0, MAX_PAGE),
        signal=name_or_none(waiting_for, "waiting_for"),
        parent=name_or_none(parent, "parent"),
    )


def point(at: int | datetime | None) -> Point:
    """Converts a version, a time, or None for now, to a point in a run's history."""
    if isinstance(at, datetime):
        return Point(at_us=moment_us(at, "The time"))
    return Point(None if at is None else check_int(at, "A version", 1, MAX_COUNT))


def event_filter(
    database: Database,
    type: object,
    worker: object,
    step: object,
    since: object,
    until: object,
    labels: object,
) -> EventFilter:
    """Checks the arguments of a search for events, and returns them as a filter."""
    since_us, until_us = _time_range_us(database, since, until)
    return EventFilter(
        types=None if type is None else check_names(type, "An event's type"),
        worker=name_or_none(worker, "worker"),
        step=name_or_none(step, "step"),
        since_us=since_us,
        until_us=until_us,
        labels=check_labels(labels),
    )


def _time_range_us(database: Database, since: object, until: object) -> tuple[int | None, int | None]:
    """Converts `since` and `until` to timestamps. A duration means that long ago, by the database's clock."""

    def bound(given: object, what: str) -> int | None:
        at_us, age_us = _time_or_age(given, what)
        return at_us if age_us is None else database.read(lambda connection: connection.now_us()) - age_us

    since_us, until_us = bound(since, "since"), bound(until, "until")
    if since_us is not None and until_us is not None and since_us > until_us:
        raise InvalidInput("since is later than until, so nothing could match. An age counts back from now.")
    return since_us, until_us


def _time_or_age(given: object, what: str) -> tuple[int | None, int | None]:
    """Returns (timestamp, None) for a time and (None, age) for a duration, both in microseconds."""
    if isinstance(given, datetime):
        return moment_us(given, what), None
    if not isinstance(given, int | float | timedelta | None):
        raise InvalidInput(f"{what} must be a datetime or a duration, not {short_repr(given)}.")
    return None, None if given is None else micros(seconds(given, what))
