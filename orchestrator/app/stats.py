"""This module samples the state of the whole system, for the metrics and the console's overview."""

import threading
from collections import Counter, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import BigInteger, Integer, bindparam, func, literal_column, select, text, union_all

from orchestrator.app import doctor
from orchestrator.app.runtime import Runtime
from orchestrator.clock import steady
from orchestrator.durations import to_datetime
from orchestrator.errors import OrchestratorError
from orchestrator.queries import escalations, non_run_streams, queues, view_status, workers
from orchestrator.queries import run_counts as run_count_queries
from orchestrator.queries.escalations import EscalationFilter
from orchestrator.queries.non_run_streams import BreakerStatus
from orchestrator.queries.queues import QueueStatus
from orchestrator.queries.token_restriction import TokenRestriction, count_readable_runs
from orchestrator.queries.view_status import ViewStatus
from orchestrator.store import log
from orchestrator.store.connection import Connection
from orchestrator.store.database import Finding
from orchestrator.store.statement_builders import Statement, constant, indexed
from orchestrator.store.tables import RUNS, UNCOMPACTED

MAX_ESCALATIONS = 10_000
_MINUTE_US = 60_000_000
_MINUTES = 60
# Runs are counted in time slices of this length, so that only the latest slices need counting again.
_SLICE_US = 5_000_000
# A commit may come this many slices after the time in its events.
_LATE_SLICES = 2
_SAMPLE_INTERVAL_S = 5.0
# If two samples in a row each took over `_SLOW_SAMPLE_S`, as happens with very deep queues, a sample is
# reused for `_REUSE_FACTOR` times the time that it took.
_SLOW_SAMPLE_S = 0.05
_REUSE_FACTOR = 10

_since = bindparam("since_us", type_=BigInteger)
_began, _ended = (
    column // literal_column(str(_SLICE_US), Integer) for column in (RUNS.c.created_us, RUNS.c.ended_us)
)
_RUNS_BY_SLICE = Statement(
    union_all(
        indexed(select(_began, constant("started"), func.count()), RUNS, "by_time")
        .where(RUNS.c.created_us >= _since)
        .group_by(_began),
        indexed(select(_ended, RUNS.c.status, func.count()), RUNS, "uncompacted")
        .where(text(UNCOMPACTED), RUNS.c.ended_us >= _since)
        .group_by(_ended, RUNS.c.status),
    )
)


class DepthSample(NamedTuple):
    """A depth sample counts the tasks in all queues at one time."""

    at: datetime
    ready: int
    running: int
    delayed: int


@dataclass(frozen=True, slots=True)
class StatsSample:
    """A stats sample describes the whole system at one time, with the history of the hour before."""

    at: datetime
    position: int
    runs: Counter[str]
    escalations: int
    queues: list[QueueStatus]
    workers: Counter[str]
    breakers: list[BreakerStatus]
    views: list[ViewStatus]
    alerts: list[Finding]
    # For each minute, this counts the runs that `started` and the runs that ended with each status.
    flow: list[tuple[datetime, Counter[str]]]
    depth: list[DepthSample]


class StatsSampler:
    """A stats sampler reads the system's counts every few seconds, and keeps the last hour in memory.

    Queue depth has to be sampled, because only a replay of every run could tell what it was in the past.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._database = runtime.database.clone()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self._cached: StatsSample | None = None
        self._cached_until = 0.0
        self._slices: dict[int, Counter[str]] = {}
        self._first_open_slice = 0
        self._last_took_s = 0.0
        self._depth: deque[DepthSample] = deque()

    def start(self) -> None:
        """Starts the sampling thread, unless it is already running."""
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._sample_periodically, name="orchestrator-stats", daemon=True
                )
                self._thread.start()

    def read(self) -> StatsSample:
        """Returns the system's current statistics, or recently cached ones if reading them is slow."""
        self.start()
        with self._lock:
            if self._cached is None or steady() >= self._cached_until:
                self._runtime.record_declarations()
                began = steady()
                sample, took_s = self._database.read(self._take_sample), steady() - began
                usual_s, self._last_took_s = min(took_s, self._last_took_s), took_s
                self._cached = sample
                self._cached_until = steady() + (usual_s * _REUSE_FACTOR if usual_s > _SLOW_SAMPLE_S else 0)
            return self._cached

    def count_readable(self, restriction: TokenRestriction) -> tuple[Counter[str], int]:
        """Counts the runs that an access token limited to certain sagas or queues may read, by status.

        Also returns how many problems in those runs are waiting for an operator.
        """
        wanted = EscalationFilter(limit=MAX_ESCALATIONS, restriction=restriction)
        return self._database.read(
            lambda connection: (
                count_readable_runs(connection, restriction),
                len(escalations.search(connection, wanted)),
            )
        )

    def close(self) -> None:
        self._closed.set()
        if self._thread is not None:
            self._thread.join(_SAMPLE_INTERVAL_S)
        self._database.close()

    def _sample_periodically(self) -> None:
        while not self._closed.is_set():
            with suppress(OrchestratorError):
                self.read()
            self._closed.wait(_SAMPLE_INTERVAL_S)

    def _take_sample(self, connection: Connection) -> StatsSample:
        now_us, found = connection.now_us(), queues.statuses(connection, self._runtime.registry.queues())
        return StatsSample(
            at=to_datetime(now_us),
            position=log.last_position(connection),
            runs=run_count_queries.counts(connection),
            escalations=len(escalations.search(connection, EscalationFilter(limit=MAX_ESCALATIONS))),
            queues=found,
            workers=Counter(each.state for each in workers.workers(connection)),
            breakers=non_run_streams.breakers(connection),
            views=view_status.statuses(connection, ()),
            alerts=[each for each in doctor.check_work(connection) if each.status != "ok"],
            flow=self._runs_by_minute(connection, now_us),
            depth=self._record_depth(to_datetime(now_us), found),
        )

    def _runs_by_minute(self, connection: Connection, now_us: int) -> list[tuple[datetime, Counter[str]]]:
        """Returns how many runs started and ended in each minute of the last hour.

        Counts are cached in slices of a few seconds, and only the slices that can still change are read
        again.
        """
        minutes = {now_us // _MINUTE_US - back: Counter[str]() for back in reversed(range(_MINUTES))}
        first, current = min(minutes) * _MINUTE_US // _SLICE_US, now_us // _SLICE_US
        fresh = max(first, min(self._first_open_slice, current))
        kept = {number: counts for number, counts in self._slices.items() if first <= number < fresh}
        self._slices, self._first_open_slice = (
            kept | _count_by_slice(connection, fresh),
            current - _LATE_SLICES,
        )
        for number, counts in self._slices.items():
            minutes.get(number * _SLICE_US // _MINUTE_US, Counter()).update(counts)
        return [(to_datetime(minute * _MINUTE_US), counts) for minute, counts in minutes.items()]

    def _record_depth(self, at: datetime, found: list[QueueStatus]) -> list[DepthSample]:
        ready, running, delayed = (
            sum(getattr(each, name) for each in found) for name in ("ready", "running", "delayed")
        )
        samples, latest = self._depth, DepthSample(at, ready, running, delayed)
        while samples and not 0 <= (at - samples[0].at).total_seconds() <= 60 * _MINUTES:
            samples.popleft()
        if samples and (at - samples[-1].at).total_seconds() < _SAMPLE_INTERVAL_S - 1:
            return [*samples, latest]
        samples.append(latest)
        return list(samples)


def _count_by_slice(connection: Connection, first_slice: int) -> dict[int, Counter[str]]:
    """Counts, for each slice of a few seconds, the runs that started and those that ended with each status.

    The end of a run is not counted once the run's events have been moved to the archive.
    """
    counts: dict[int, Counter[str]] = defaultdict(Counter)
    for number, kind, count in connection.rows(_RUNS_BY_SLICE, since_us=first_slice * _SLICE_US):
        counts[int(number)][kind] = count
    return counts
