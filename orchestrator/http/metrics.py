"""This module produces the server's Prometheus metrics.

To keep the number of series bounded, no label holds a run's id or a worker's name. At most `MAX_NAMES`
queues, circuit breakers or views (users' own projections) have series of their own.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import get_args

import prometheus_client
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from orchestrator.app.authorization import Access, QuestionCriteria
from orchestrator.app.stats import StatsSample, StatsSampler
from orchestrator.queries.queues import QueueStatus
from orchestrator.queries.workers import State
from orchestrator.rules.state import Status

MAX_NAMES = 100
_OTHERS = "(others)"
_LATENCY_BUCKETS_S = 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60


class ServerMetrics:
    """The server metrics count one server's requests, and report them with the state of the system."""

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
            buckets=_LATENCY_BUCKETS_S,
        )

    def record_request(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests.labels(method, route, str(status)).inc()
        self._seconds.labels(method, route).observe(seconds)

    def render(self, stats: StatsSampler, access: Access) -> bytes:
        """Returns the metrics in the Prometheus text format.

        An access token restricted to certain sagas or queues gets only the counts of its own runs and queues.
        """
        sample, restriction = stats.read(), access.caller.restriction
        questions = GaugeMetricFamily(
            "orchestrator_questions", "Open questions.", access.count_questions(QuestionCriteria())
        )
        if restriction is None:
            system = _FixedCollector([*_system_metrics(sample), questions])
            return generate_latest(system) + generate_latest(self._registry)
        queues = [each for each in sample.queues if access.may_read_queue(each.name)]
        own = _work_metrics(*stats.count_readable(restriction), queues)
        return generate_latest(_FixedCollector([*own, questions]))


class _FixedCollector:
    """This collector hands metrics that are already computed to the Prometheus client library."""

    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def _system_metrics(now: StatsSample) -> Iterator[Metric]:
    """Yields the metrics that come from the database, and so are the same on every server."""
    yield CounterMetricFamily("orchestrator_log_position", "The log's last position.", now.position)
    yield from _work_metrics(now.runs, now.escalations, now.queues)
    yield _gauge(
        "workers", "Workers and agents.", "state", {each: now.workers[each] for each in get_args(State)}
    )
    alerts = Counter(each.check for each in now.alerts)
    checks = "queues", "breakers", "schedules", "views"
    yield _gauge(
        "alerts", "Warnings, such as work with no worker.", "check", {each: alerts[each] for each in checks}
    )
    breakers = ((each.name, each.state != "closed") for each in now.breakers)
    yield _gauge("breaker_open", "Breakers that are open or half open.", "breaker", _capped(breakers))
    lags = ((each.name, each.lag_seconds) for each in now.views)
    yield _gauge(
        "view_lag_seconds",
        "The age of the oldest event that a view has not processed.",
        "view",
        _capped(lags, is_sum=False),
    )


def _work_metrics(runs: Counter[str], escalations: int, queues: list[QueueStatus]) -> Iterator[Metric]:
    yield GaugeMetricFamily("orchestrator_escalations", "Open escalations.", escalations)
    yield _gauge("runs", "Runs by status.", "status", {each: runs[each] for each in get_args(Status)})
    for field, what in (("ready", "Tasks"), ("running", "Tasks"), ("delayed", "Tasks"), ("paused", "Queues")):
        values = ((each.name, getattr(each, field)) for each in queues)
        yield _gauge(f"queue_{field}", f"{what} that are {field}.", "queue", _capped(values))
    waits = ((each.name, each.oldest_wait or 0) for each in queues)
    yield _gauge(
        "queue_oldest_wait_seconds",
        "The longest time that a ready task has been waiting.",
        "queue",
        _capped(waits, is_sum=False),
    )


def _gauge(name: str, help_text: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"orchestrator_{name}", help_text, labels=[label])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family


def _capped(values: Iterable[tuple[str, float]], *, is_sum: bool = True) -> dict[str, float]:
    """Limits a metric's series: keeps the first `MAX_NAMES` labelled values, and merges the rest into one.

    The merged value is their sum, or their maximum if `is_sum` is false. The values must come sorted by name,
    so that the set of series stays the same from one scrape to the next.
    """
    found: dict[str, float] = {}
    for number, (name, value) in enumerate(values):
        earlier = found.get(label := name if number < MAX_NAMES else _OTHERS, 0)
        found[label] = earlier + value if is_sum else max(earlier, value)
    return found
