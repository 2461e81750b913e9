"""This module rebuilds the projections from the event log, in place.

Each stream's rows change in one commit, under that stream's lock, so other processes can keep working.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from sqlalchemy import delete

from orchestrator.engine.projector import add_run_counts
from orchestrator.events.decoding import Unreadable
from orchestrator.events.envelope import Record
from orchestrator.events.hash_chain import checked
from orchestrator.history.log_reader import LogReader
from orchestrator.maintenance.projection_check import (
    LACKS_ROW,
    MAX_LISTED,
    STREAM_TABLES,
    CheckedBatch,
    ExpectedRows,
    Fault,
    FaultList,
    RowDeriver,
    compare_batch,
    fault_of,
)
from orchestrator.queries import run_counts
from orchestrator.queries.saga_plans import Plans
from orchestrator.store import log_scans, outbox
from orchestrator.store.connection import Connection
from orchestrator.store.database import Busy, Database, retry_while_locked
from orchestrator.store.statement_builders import Insert, Statement, among
from orchestrator.store.tables import RUN_COUNTS

_DELETE_ROWS = [Statement(delete(table).where(among(table.c.stream, "streams"))) for table in STREAM_TABLES]
# An insert replaces a row with the same primary key, because a stray row of another stream may have that key.
_INSERT_ROWS = {
    table: Insert(table, replace=tuple(column.name for column in table.c if not column.primary_key))
    for table in STREAM_TABLES
}


@dataclass(frozen=True, slots=True)
class Rebuild:
    """This is the result of `rebuild`, which recomputes the projection tables from the event log.

    `events` and `streams` count what was replayed. `repaired` counts the streams whose rows were wrong or
    missing, and `removed` those that had rows but no events.

    `changes` describes the first 20 streams that had a wrong or a stray row, which may be a sign of lost
    events. A stream whose events are damaged keeps its rows. `fault_count` counts those streams, and `faults`
    lists the first 20.
    """

    events: int
    streams: int
    repaired: int
    removed: int
    changes: list[str]
    fault_count: int
    faults: list[Fault]


def rebuild(log_reader: LogReader) -> Rebuild:
    """Replays every stream, repairs the rows that differ, and corrects the counts of ended runs."""
    database, faults = log_reader.database, FaultList()
    retry_while_locked(partial(database.recreate_tables, [*STREAM_TABLES, RUN_COUNTS]))
    events = streams = repaired = removed = 0
    changes: list[str] = []
    for batch in _repair_batches(log_reader):
        faults.add(*batch.damaged)
        changes += [
            f"{stream!r}: {what}." for stream, what in batch.wrong.items() if not what.endswith(LACKS_ROW)
        ]
        del changes[MAX_LISTED:]
        orphans = len(batch.wrong.keys() - batch.expected.keys())
        events, streams = events + batch.events, streams + batch.streams
        repaired, removed = repaired + len(batch.wrong) - orphans, removed + orphans
    _recount(database)
    return Rebuild(events, streams, repaired, removed, changes, faults.count, faults.listed)


def replace_rows(connection: Connection, by_stream: Mapping[str, ExpectedRows | None]) -> None:
    """Replaces all the projection rows of these streams, whose locks the caller must hold.

    The outbox of follow-up work cannot be derived from the log, so each stream that may have such work
    pending gets a new outbox entry.
    """
    for statement in _DELETE_ROWS:
        connection.send(statement, streams=list(by_stream))
    for table, insert in _INSERT_ROWS.items():
        connection.insert(
            insert, [row for each in by_stream.values() if each for row in each.rows.get(table, ())]
        )
    for stream, expected in by_stream.items():
        if expected and expected.needs_outbox_entry:
            outbox.add(connection, stream, connection.now_us())
    connection.notify("work")
    connection.notify("settled")


def _repair_batches(log_reader: LogReader) -> Iterator[CheckedBatch]:
    """Repairs the streams' projections in batches, and yields each batch once it is repaired.

    On PostgreSQL, one batch is written while the next is replayed. SQLite does one at a time, because writing
    without a break would keep other processes from getting its write lock.
    """
    database, writing = log_reader.database, deque[Future[CheckedBatch]]()
    after: str | None = ""
    with ThreadPoolExecutor(1, "orchestrator-rebuild") as writer:
        while after is not None:
            batch = database.read(partial(compare_batch, plans=log_reader.plans, after=after))
            writing.append(writer.submit(_repair_batch, log_reader, batch))
            after = batch.last
            left_running = 1 if database.has_many_writers and after is not None else 0
            while len(writing) > left_running:
                yield writing.popleft().result()


def _repair_batch(log_reader: LogReader, batch: CheckedBatch) -> CheckedBatch:
    """Rewrites the projection rows that a batch's comparison found to be wrong.

    A stream that another transaction has locked is retried afterwards, so it does not hold up the others.
    """
    remaining = {stream: batch.expected.get(stream) for stream in batch.wrong}

    def attempt() -> None:
        busy, damaged = log_reader.database.write(partial(_try_repair, log_reader.plans, remaining))
        batch.damaged += damaged
        for stream in remaining.keys() - busy:
            del remaining[stream]
        if remaining:
            raise Busy(f"The stream {min(remaining)!r} is held by another transaction.")

    if remaining:
        retry_while_locked(attempt)
    return batch


def _try_repair(
    plans: Plans, wrong: dict[str, ExpectedRows | None], connection: Connection
) -> tuple[set[str], list[Fault]]:
    """Rewrites the projection rows of each stream whose lock is free.

    Returns the streams that could not be locked, and a fault for each that could not be read. A stream that
    has changed since it was compared is replayed again.
    """
    roots = {stream: expected.root if expected else stream for stream, expected in wrong.items()}
    heads = {stream: expected.version if expected else 0 for stream, expected in wrong.items()}
    tails, locks = connection.lock_and_read(heads, lock=set(roots.values()))
    changed = {record.stream for record in map(Record._make, tails)}
    # A stream that has rows but no events has no lock to take.
    busy = {each for each, root in roots.items() if root not in locks and (heads[each] or each in changed)}
    by_stream, damaged = {stream: wrong[stream] for stream in wrong.keys() - busy}, []
    for stream in changed - busy:
        try:
            by_stream[stream] = RowDeriver(connection, plans).derive(
                stream, checked(log_scans.of_stream(connection, stream))
            )
        except Unreadable as error:
            damaged.append(fault_of(error, stream))
            del by_stream[stream]
    replace_rows(connection, dict(sorted(by_stream.items())))
    return busy, damaged


def _recount(database: Database) -> None:
    """Corrects the stored counts of ended runs.

    It adds the difference instead of setting the total, so runs that end meanwhile are not lost. A concurrent
    rebuild may add the same difference, so this repeats until the counts are right.
    """
    while shortfall := database.read(run_counts.shortfall):
        retry_while_locked(partial(database.write, partial(add_run_counts, changes=shortfall)))
