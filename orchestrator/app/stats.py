"""How the whole system stands, and how it has moved in the last hour.

MERGED: How many runs began and ended in each slice of recent time.
"""

import threading
from collections import Counter, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import BigInteger, Integer, bindparam, func, literal_column, select, text, union_all

from orchestrator.app import doctor
from orchestrator.app.runtime import Runtime
from orchestrator.clock import steady
from orchestrator.durations import to_datetime
from orchestrator.errors import OrchestratorError
from orchestrator.queries import escalations, queues, registers, views, workers
from orchestrator.queries import run_counts as run_count_queries
from orchestrator.queries.escalations import EscalationFilter
from orchestrator.queries.queues import QueueStatus
from orchestrator.queries.registers import BreakerStatus
from orchestrator.queries.token_restriction import TokenScope, count_readable_runs
from orchestrator.queries.views import ViewStatus
from orchestrator.store import log
from orchestrator.store.connection import Connection
from orchestrator.store.database import Finding
from orchestrator.store.statements import Statement, constant, indexed
from orchestrator.store.tables import RUNS, UNCOMPACTED

SLICE_US = 5_000_000

_since = bindparam("since_us", type_=BigInteger)
_began, _ended = (
    column // literal_column(str(SLICE_US), Integer) for column in (RUNS.c.created_us, RUNS.c.ended_us)
)
_FLOW = Statement(
    union_all(
        indexed(select(_began, constant("started"), func.count()), RUNS, "by_time")
        .where(RUNS.c.created_us >= _since)
        .group_by(_began),
        indexed(select(_ended, RUNS.c.status, func.count()), RUNS, "uncompacted")
        .where(text(UNCOMPACTED), RUNS.c.ended_us >= _since)
        .group_by(_ended, RUNS.c.status),
    )
)


def since(connection: Connection, first_slice: int) -> dict[int, Counter[str]]:
    """By slice: the runs that `started`, and that ended in each way. Compacted ones' ends are left out."""
    found: dict[int, Counter[str]] = defaultdict(Counter)
    for number, kind, count in connection.rows(_FLOW, since_us=first_slice * SLICE_US):
        found[int(number)][kind] = count
    return found


MAX_ESCALATIONS = 10_000
_MINUTE_US = 60_000_000
_MINUTES = 60
_SAMPLE_S = 5.0
# If two readings in a row took long, as of very deep queues, one is used for this many times as long.
_SLOW_S = 0.05
_REUSE = 10
# A commit may come this many slices after the time in its events.
_SLACK = 2


@dataclass(frozen=True, slots=True)
class StatsSample:
    at: datetime
    position: int
    runs: Counter[str]
    escalations: int
    queues: list[QueueStatus]
    workers: Counter[str]
    breakers: list[BreakerStatus]
    views: list[ViewStatus]
    alerts: list[Finding]
    # By minute: the runs that started, and that ended in each way.
    flow: list[tuple[datetime, Counter[str]]]
    # Samples of the tasks that were ready, running and delayed.
    depth: list[tuple[datetime, int, int, int]]


class StatsSampler:
    """Depth is sampled, since only a replay of every run could tell what it was."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._database = runtime.database.twin()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._sampler: threading.Thread | None = None
        self._kept: tuple[StatsSample, float] | None = None
        self._slices: dict[int, Counter[str]] = {}
        self._settled = 0
        self._took_s = 0.0
        self._depth: deque[tuple[datetime, int, int, int]] = deque()

    def start(self) -> None:
        with self._lock:
            if self._sampler is None:
                self._sampler = threading.Thread(target=self._sample, name="orchestrator-gauges", daemon=True)
                self._sampler.start()

    def read(self) -> StatsSample:
        self.start()
        with self._lock:
            if self._kept is None or steady() >= self._kept[1]:
                self._runtime.declare()
                began = steady()
                reading, took_s = self._database.read(self._read), steady() - began
                usual_s, self._took_s = min(took_s, self._took_s), took_s
                self._kept = reading, steady() + (usual_s * _REUSE if usual_s > _SLOW_S else 0)
            return self._kept[0]

    def count(self, reach: TokenScope) -> tuple[Counter[str], int]:
        """Counts the runs within a token's reach by status, and their open escalations."""
        wanted = EscalationFilter(limit=MAX_ESCALATIONS, reach=reach)
        return self._database.read(
            lambda connection: (
                count_readable_runs(connection, reach),
                len(escalations.search(connection, wanted)),
            )
        )

    def close(self) -> None:
        self._closed.set()
        if self._sampler is not None:
            self._sampler.join(_SAMPLE_S)
        self._database.close()

    def _sample(self) -> None:
        while not self._closed.is_set():
            with suppress(OrchestratorError):
                self.read()
            self._closed.wait(_SAMPLE_S)

    def _read(self, connection: Connection) -> StatsSample:
        now_us, found = connection.now_us(), queues.queues(connection, self._runtime.registry.queues())
        return StatsSample(
            at=to_datetime(now_us),
            position=log.last_position(connection),
            runs=run_count_queries.counts(connection),
            escalations=len(escalations.search(connection, EscalationFilter(limit=MAX_ESCALATIONS))),
            queues=found,
            workers=Counter(each.state for each in workers.workers(connection)),
            breakers=registers.breakers(connection),
            views=views.statuses(connection, ()),
            alerts=[each for each in doctor.of_the_work(connection) if each.status != "ok"],
            flow=self._flow(connection, now_us),
            depth=self._note_depth(to_datetime(now_us), found),
        )

    def _flow(self, connection: Connection, now_us: int) -> list[tuple[datetime, Counter[str]]]:
        """Only the slices that can still change are counted again."""
        minutes = {now_us // _MINUTE_US - back: Counter[str]() for back in reversed(range(_MINUTES))}
        first, current = min(minutes) * _MINUTE_US // SLICE_US, now_us // SLICE_US
        fresh = max(first, min(self._settled, current))
        kept = {number: counts for number, counts in self._slices.items() if first <= number < fresh}
        self._slices, self._settled = kept | since(connection, fresh), current - _SLACK
        for number, counts in self._slices.items():
            minutes.get(number * SLICE_US // _MINUTE_US, Counter()).update(counts)
        return [(to_datetime(minute * _MINUTE_US), counts) for minute, counts in minutes.items()]

    def _note_depth(self, at: datetime, found: list[QueueStatus]) -> list[tuple[datetime, int, int, int]]:
        ready, running, delayed = (
            sum(getattr(each, name) for each in found) for name in ("ready", "running", "delayed")
        )
        samples, latest = self._depth, (at, ready, running, delayed)
        while samples and not 0 <= (at - samples[0][0]).total_seconds() <= 60 * _MINUTES:
            samples.popleft()
        if samples and (at - samples[-1][0]).total_seconds() < _SAMPLE_S - 1:
            return [*samples, latest]
        samples.append(latest)
        return list(samples)
