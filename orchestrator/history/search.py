"""Follows one run's events by version, and goes back where a failover has issued versions again.

MERGED: Finds events by type, worker, step, time and label.

The database narrows them down by their text, a bounded stretch of the log at a time, and `matches` decides.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from pydantic_core import to_json
from sqlalchemy import ColumnElement, bindparam, or_, select

from orchestrator.coordination.decisions import queries as decision_queries
from orchestrator.events.catalog import decode
from orchestrator.events.envelope import WORKER_PREFIX, Event, Record, present
from orchestrator.events.types import Emitted, Payload
from orchestrator.history.sources import Sources
from orchestrator.limits import MAX_POSITION
from orchestrator.queries import runs
from orchestrator.queries.token_scope import TokenScope, within
from orchestrator.store import archive, gaps, log, log_scans
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement
from orchestrator.store.tables import EVENTS, LABELS

logger = logging.getLogger("orchestrator")

_LOST = (
    "The database %s has lost the event at position %d, as in a failover. What a reader saw after position "
    "%d is gone, and it goes on from there."
)
_STRETCH = 100_000
_IN_SPAN = (
    log_scans.LIGHT.where(EVENTS.c.position > bindparam("after"), EVENTS.c.position <= bindparam("end"))
    .order_by(EVENTS.c.position)
    .limit(bindparam("limit"))
)
_ALL = Statement(_IN_SPAN)


@dataclass(frozen=True, slots=True)
class EventFilter:
    types: list[str] | None = None
    worker: str | None = None
    step: str | None = None
    since_us: int | None = None
    until_us: int | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    reach: TokenScope | None = None

    def matches(self, record: Record, payload: Payload) -> bool:
        """Apart from the labels and the reach, which are its run's."""
        kind, fields = payload.type if type(payload) is Emitted else record.type, payload.__dict__
        own = record.stream.removeprefix(WORKER_PREFIX) if record.stream.startswith(WORKER_PREFIX) else None
        return (
            (self.types is None or kind in self.types)
            and self.worker
            in (None, record.actor, own or record.actor, fields.get("worker"), fields.get("victim"))
            and self.step in (None, fields.get("step"))
            and (self.since_us is None or record.at_us >= self.since_us)
            and (self.until_us is None or record.at_us <= self.until_us)
        )

    def events(self, records: Iterable[Record]) -> Iterator[Event]:
        for record in records:
            if self.matches(record, payload := decode(record)):
                yield present(record, payload)


class SearchPage(NamedTuple):
    """A page of a search. `end` is how far it has looked. A sealed event reads otherwise later."""

    events: Iterable[Event]
    end: int
    has_sealed: bool


class EventSearch:
    """`position` is how far it has looked. Iterating again goes on from there, to the log's new end."""

    def __init__(
        self, sources: Sources, wanted: EventFilter, after: int, page: int, *, archived: bool
    ) -> None:
        self.position = after
        self._database = sources.database
        self._wanted = wanted
        self._page = page
        self._lookback = (
            archive.ArchiveReader(sources.database, sources.storage.archive) if archived else None
        )
        conditions = list(_conditions(wanted))
        self._statement = Statement(_IN_SPAN.where(*conditions), once=True) if conditions else _ALL

    def __iter__(self) -> Iterator[Event]:
        while (page := self.page_after(self.position)).end > self.position:
            yield from page.events
            self.position = page.end

    def page_after(self, position: int, until: int = MAX_POSITION) -> SearchPage:
        """Gives the next page, which does not look beyond `until`."""
        page, mark = self._database.read(partial(self._read, position, until), following=True)
        if self._lookback is not None and page.end > position < mark[0]:
            page = self._lookback.filled(page, position, mark)
            page = page._replace(records=self._within_reach(self._with_labels(list(page.records))))
        return self._shown(list(page.records), max(page.end, position))

    def _shown(self, records: list[Record], end: int) -> SearchPage:
        events = self._wanted.events(records)
        if not (suspects := decision_queries.suspects(records)):
            return SearchPage(events, end, False)
        hidden = self._database.read(partial(decision_queries.sealed_positions, records=suspects))
        shown = (decision_queries.sealed(each) if each.position in hidden else each for each in events)
        return SearchPage(shown, end, bool(hidden))

    def _read(
        self, after: int, until: int, connection: Connection
    ) -> tuple[log_scans.LogPage, tuple[int, int]]:
        # From the next event, and not the next position, since an import can leave a wide gap.
        first, end = log.position_after(connection, after), log.last_settled_position(connection)
        if first and first > after + 1 and (gap := gaps.around(connection, after)):
            logger.warning(_LOST, self._database.name, after, gap.after)
        if first and end > first + _STRETCH:
            # At an event, since a cursor within a gap would be taken for one that was lost.
            end = log.last_position_until(connection, first + _STRETCH)
        end = min(end, until) if first else after
        rows = connection.rows(self._statement, after=after, end=end, limit=self._page)
        records = log_scans.first_of(log_scans.whole(connection, rows))
        if sum(len(record.data) for record in records) > log_scans.MAX_BYTES:
            end = records[-1].position
        elif len(rows) == self._page:
            end = rows[-1][0]
        return log_scans.LogPage(records, end), archive.watermark(connection) if self._lookback else (0, 0)

    def _with_labels(self, records: list[Record]) -> list[Record]:
        if not self._wanted.labels:
            return records
        streams = list({record.stream for record in records})
        labelled = self._database.read(partial(runs.labelled, streams=streams, labels=self._wanted.labels))
        return [record for record in records if record.stream in labelled]

    def _within_reach(self, records: list[Record]) -> list[Record]:
        if self._wanted.reach is None:
            return records
        streams = list({record.stream for record in records})
        reached = self._database.read(partial(within, reach=self._wanted.reach, streams=streams))
        return [record for record in records if record.stream in reached]


def _conditions(wanted: EventFilter) -> Iterator[ColumnElement[bool]]:
    if wanted.types is not None:
        yield or_(*(EVENTS.c.type == name for name in {*wanted.types, "Emitted"}))
    if wanted.worker is not None:
        yield or_(
            EVENTS.c.actor == wanted.worker,
            EVENTS.c.stream == WORKER_PREFIX + wanted.worker,
            _has(wanted.worker),
        )
    if wanted.step is not None:
        yield _has(wanted.step)
    if wanted.since_us is not None:
        yield EVENTS.c.at_us >= wanted.since_us
    if wanted.until_us is not None:
        yield EVENTS.c.at_us <= wanted.until_us
    if wanted.reach is not None:
        yield wanted.reach.of_run(EVENTS.c.stream)
    for key, value in wanted.labels.items():
        yield (
            select(1)
            .where(LABELS.c.stream == EVENTS.c.stream, LABELS.c.key == key, LABELS.c.value == value)
            .exists()
        )


def _has(name: str) -> ColumnElement[bool]:
    return EVENTS.c.data.contains(to_json(name).decode(), autoescape=True)


class RunFollower:
    """With `resumed`, the version was read at some unknown time. Otherwise it is one of today's."""

    def __init__(self, sources: Sources, stream: str, version: int, *, resumed: bool = False) -> None:
        self.version = version
        self._sources = sources
        self._stream = stream
        # The log had reached this position when that version was read.
        self._position = sources.database.read(self._first_position if resumed else log.last_position)

    def page(self, limit: int | None = None) -> list[Record]:
        """Gives the next events, or none if there are none yet."""
        self.version = self._sources.database.read(self._kept_version)
        place = self._stream, self.version
        if records := self._sources.since(*place) if limit is None else self._sources.page(*place, limit):
            self.version, self._position = records[-1].version, records[-1].position
        return records

    def _kept_version(self, connection: Connection) -> int:
        return gaps.kept_version(connection, self._stream, self.version, self._position)

    def _first_position(self, connection: Connection) -> int:
        return next((first.position for first in log.of_stream(connection, self._stream, limit=1)), 0)
