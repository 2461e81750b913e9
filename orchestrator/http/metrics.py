"""Prometheus metrics. No label holds a run's id or a worker's name, and the other names are capped."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import get_args

import prometheus_client
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from orchestrator.app.access import Access
from orchestrator.app.stats import StatsSample, StatsSampler
from orchestrator.queries.queues import QueueStatus
from orchestrator.queries.workers import State
from orchestrator.rules.state import Status

MAX_NAMES = 100
_OTHERS = "(others)"
_BUCKETS = 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = prometheus_client.CollectorRegistry()
        self._requests = prometheus_client.Counter(
            "orchestrator_http_requests",
            "Requests to this server.",
            ["method", "route", "status"],
            registry=registry,
        )
        self._seconds = prometheus_client.Histogram(
            "orchestrator_http_request_seconds",
            "Time to answer, long polls included.",
            ["method", "route"],
            registry=registry,
            buckets=_BUCKETS,
        )

    def note(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests.labels(method, route, str(status)).inc()
        self._seconds.labels(method, route).observe(seconds)

    def text(self, gauges: StatsSampler, access: Access) -> bytes:
        """A narrowed token gets the figures of its own runs and queues, and none of the whole system."""
        reading, reach = gauges.read(), access.caller.reach
        if reach is None:
            return generate_latest(_Families(_of_system(reading))) + generate_latest(self._registry)
        queues = [each for each in reading.queues if access.sees_queue(each.name)]
        return generate_latest(_Families(_of_work(*gauges.count(reach), queues)))


class _Families:
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def _of_system(now: StatsSample) -> Iterator[Metric]:
    """These are of the database, so every server on it gives the same."""
    yield CounterMetricFamily("orchestrator_log_position", "The log's last position.", now.position)
    yield from _of_work(now.runs, now.escalations, now.queues)
    yield _by(
        "workers", "Workers and agents.", "state", {each: now.workers[each] for each in get_args(State)}
    )
    faults = Counter(each.check for each in now.alerts)
    checks = "queues", "breakers", "schedules", "views"
    yield _by(
        "alerts", "Warnings, such as work with no worker.", "check", {each: faults[each] for each in checks}
    )
    breakers = ((each.name, each.state != "closed") for each in now.breakers)
    yield _by("breaker_open", "Breakers that are open or half open.", "breaker", _capped(breakers))
    lags = ((each.name, each.lag_seconds) for each in now.views)
    yield _by("view_lag_seconds", "The age of its oldest unread event.", "view", _capped(lags, is_sum=False))


def _of_work(runs: Counter[str], escalations: int, queues: list[QueueStatus]) -> Iterator[Metric]:
    yield GaugeMetricFamily("orchestrator_escalations", "Open escalations.", escalations)
    yield _by("runs", "Runs by status.", "status", {each: runs[each] for each in get_args(Status)})
    for field, what in (("ready", "Tasks"), ("running", "Tasks"), ("delayed", "Tasks"), ("paused", "Queues")):
        figures = ((each.name, getattr(each, field)) for each in queues)
        yield _by(f"queue_{field}", f"{what} that are {field}.", "queue", _capped(figures))
    waits = ((each.name, each.oldest_wait or 0) for each in queues)
    yield _by("queue_oldest_wait_seconds", "Of a ready task.", "queue", _capped(waits, is_sum=False))


def _by(name: str, about: str, label: str, figures: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"orchestrator_{name}", about, labels=[label])
    for value, figure in figures.items():
        family.add_metric([value], figure)
    return family


def _capped(figures: Iterable[tuple[str, float]], *, is_sum: bool = True) -> dict[str, float]:
    """The first by name keep their own series, so that the set stays the same from one scrape to the next."""
    found: dict[str, float] = {}
    for number, (name, figure) in enumerate(figures):
        earlier = found.get(label := name if number < MAX_NAMES else _OTHERS, 0)
        found[label] = earlier + figure if is_sum else max(earlier, figure)
    return found
