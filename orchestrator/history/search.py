"""This module finds events in the log by type, worker, step, time and label.

SQL narrows the events down by their stored text, in a bounded range of positions at a time.
`EventFilter.matches` then makes the exact check.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from pydantic_core import to_json
from sqlalchemy import ColumnElement, bindparam, or_, select

from orchestrator.coordination.decisions import queries as decision_queries
from orchestrator.events.decoding import decode
from orchestrator.events.envelope import WORKER_PREFIX, Event, Record, to_event
from orchestrator.events.types import Emitted, Payload
from orchestrator.history.log_reader import LogReader
from orchestrator.history.task_names import step_of
from orchestrator.limits import MAX_POSITION
from orchestrator.queries import runs
from orchestrator.queries.token_restriction import TokenRestriction, readable_streams
from orchestrator.store import archive, log, log_gaps, log_scans
from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Query
from orchestrator.store.tables import EVENTS, LABELS

logger = logging.getLogger("orchestrator")

_LOST_EVENTS_WARNING = (
    "The database %s has lost the event at position %d, as in a failover. What a reader saw after position "
    "%d is gone, and it goes on from there."
)
# One query scans at most this many positions of the log, however few of its events match.
_SCAN_POSITIONS = 100_000
_BETWEEN_POSITIONS = (
    log_scans.WITHOUT_LARGE_DATA.where(
        EVENTS.c.position > bindparam("after"), EVENTS.c.position <= bindparam("end")
    )
    .order_by(EVENTS.c.position)
    .limit(bindparam("limit"))
)
_ALL = Query(Record, _BETWEEN_POSITIONS)


@dataclass(frozen=True, slots=True)
class EventFilter:
    """An `EventFilter` says which events a search returns.

    A step's name also finds the events of all its calls, such as "charge#2". `restriction` limits the search
    to what the caller's access token may read.
    """

    types: list[str] | None = None
    worker: str | None = None
    step: str | None = None
    since_us: int | None = None
    until_us: int | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    restriction: TokenRestriction | None = None

    def matches(self, record: Record, payload: Payload) -> bool:
        """Returns whether the event has the type, worker, step and time that the filter asks for.

        The filter's labels and access restriction are not checked here, because they apply to the event's
        run.
        """
        kind, fields = payload.type if type(payload) is Emitted else record.type, payload.__dict__
        step = fields.get("step")
        stream_worker = (
            record.stream.removeprefix(WORKER_PREFIX) if record.stream.startswith(WORKER_PREFIX) else None
        )
        return (
            (self.types is None or kind in self.types)
            and self.worker
            in (None, record.actor, stream_worker or record.actor, fields.get("worker"), fields.get("victim"))
            and (self.step in (None, step) or (isinstance(step, str) and self.step == step_of(step)))
            and (self.since_us is None or record.at_us >= self.since_us)
            and (self.until_us is None or record.at_us <= self.until_us)
        )

    def events(self, records: Iterable[Record]) -> Iterator[Event]:
        """Decodes rows of the log, and yields those that pass the filter as `Event` objects."""
        for record in records:
            if self.matches(record, payload := decode(record)):
                yield to_event(record, payload)


class SearchPage(NamedTuple):
    """A `SearchPage` holds one page of the events that a search found, up to the log position `end`.

    `has_sealed` means that the page hides the terms of an auction's bid that is still secret. Such a page
    will read differently later, and must not be cached.
    """

    events: Iterable[Event]
    end: int
    has_sealed: bool


class EventSearch:
    """An `EventSearch` iterates over the events in the log that match a filter.

    `position` is how far it has searched. Iterating again continues from there to the log's new end.
    """

    def __init__(
        self, reader: LogReader, wanted: EventFilter, after: int, page: int, *, archived: bool
    ) -> None:
        self.position = after
        self._database = reader.database
        self._filter = wanted
        self._page_size = page
        self._archive = archive.ArchiveReader(reader.database, reader.storage.archive) if archived else None
        conditions = list(_conditions(wanted))
        self._statement = (
            Query(Record, _BETWEEN_POSITIONS.where(*conditions), once=True) if conditions else _ALL
        )

    def __iter__(self) -> Iterator[Event]:
        while (page := self.page_after(self.position)).end > self.position:
            yield from page.events
            self.position = page.end

    def page_after(self, position: int, until: int = MAX_POSITION) -> SearchPage:
        """Returns the page of matches after `position`, without searching beyond `until`."""
        page, watermark = self._database.read(partial(self._read, position, until), following=True)
        if self._archive is not None and page.end > position < watermark.position:
            page = self._archive.fill_page(page, position, watermark)
            page = page._replace(records=self._readable(self._with_labels(list(page.records))))
        return self._hide_sealed_bids(list(page.records), max(page.end, position))

    def _hide_sealed_bids(self, records: list[Record], end: int) -> SearchPage:
        events = self._filter.events(records)
        if not (bids := decision_queries.possibly_sealed(records)):
            return SearchPage(events, end, False)
        hidden = self._database.read(partial(decision_queries.sealed_positions, records=bids))
        shown = (
            decision_queries.without_bid_terms(each) if each.position in hidden else each for each in events
        )
        return SearchPage(shown, end, bool(hidden))

    def _read(
        self, after: int, until: int, connection: Connection
    ) -> tuple[log_scans.LogPage, archive.Watermark]:
        """Reads the next page of events that may match from the database, after the log position `after`.

        Also returns the archive's watermark: the position beyond which no event has been archived.
        """
        # The scan starts at the next event, not at the next position, since an import can leave a wide gap.
        first, end = log.position_after(connection, after), log.last_safe_position(connection)
        if first and first > after + 1 and (gap := log_gaps.around(connection, after)):
            logger.warning(_LOST_EVENTS_WARNING, self._database.name, after, gap.after)
        if first and end > first + _SCAN_POSITIONS:
            # The scan ends at an event, because a cursor inside a gap would look like a lost event.
            end = log.last_position_until(connection, first + _SCAN_POSITIONS)
        end = min(end, until) if first else after
        rows = connection.fetch(self._statement, after=after, end=end, limit=self._page_size)
        records = log_scans.limit_by_size(log_scans.with_large_data(connection, list(rows)))
        if sum(len(record.data) for record in records) > log_scans.MAX_BYTES:
            end = records[-1].position
        elif len(rows) == self._page_size:
            end = rows[-1].position
        watermark = archive.watermark(connection) if self._archive else archive.Watermark(0, 0)
        return log_scans.LogPage(records, end), watermark

    def _with_labels(self, records: list[Record]) -> list[Record]:
        if not self._filter.labels:
            return records
        streams = list({record.stream for record in records})
        labelled = self._database.read(partial(runs.labelled, streams=streams, labels=self._filter.labels))
        return [record for record in records if record.stream in labelled]

    def _readable(self, records: list[Record]) -> list[Record]:
        if (restriction := self._filter.restriction) is None:
            return records
        streams = list({record.stream for record in records})
        readable = self._database.read(lambda connection: readable_streams(connection, restriction, streams))
        return [record for record in records if record.stream in readable]


def _conditions(wanted: EventFilter) -> Iterator[ColumnElement[bool]]:
    """Yields SQL conditions that every matching event meets. Some events that do not match meet them too."""
    if wanted.types is not None:
        yield or_(*(EVENTS.c.type == name for name in {*wanted.types, "Emitted"}))
    if wanted.worker is not None:
        yield or_(
            EVENTS.c.actor == wanted.worker,
            EVENTS.c.stream == WORKER_PREFIX + wanted.worker,
            _data_contains(wanted.worker),
        )
    if wanted.step is not None:
        calls = to_json(f"{wanted.step}#").decode().removesuffix('"')
        yield _data_contains(wanted.step) | EVENTS.c.data.contains(calls, autoescape=True)
    if wanted.since_us is not None:
        yield EVENTS.c.at_us >= wanted.since_us
    if wanted.until_us is not None:
        yield EVENTS.c.at_us <= wanted.until_us
    if wanted.restriction is not None:
        yield wanted.restriction.condition_for_stream(EVENTS.c.stream)
    for key, value in wanted.labels.items():
        yield (
            select(1)
            .where(LABELS.c.stream == EVENTS.c.stream, LABELS.c.key == key, LABELS.c.value == value)
            .exists()
        )


def _data_contains(name: str) -> ColumnElement[bool]:
    return EVENTS.c.data.contains(to_json(name).decode(), autoescape=True)
