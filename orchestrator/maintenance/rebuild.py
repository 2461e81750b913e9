"""Makes the projections again, in place. Each stream's rows change in one commit, under its lock."""

from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from orchestrator.events.catalog import Unreadable
from orchestrator.events.envelope import Record
from orchestrator.events.hash_chain import checked
from orchestrator.history.sources import Sources
from orchestrator.maintenance.projection_check import (
    LACKS,
    MAX_LISTED,
    CheckedBatch,
    ExpectedRows,
    Fault,
    FaultList,
    RowDeriver,
    compare,
    fault_of,
)
from orchestrator.queries import rows, run_counts
from orchestrator.queries.plans import Plans
from orchestrator.store import log_scans, outbox
from orchestrator.store.connection import Connection
from orchestrator.store.database import Busy, Database, retry_while_locked
from orchestrator.store.tables import TALLIES


@dataclass(frozen=True, slots=True)
class Rebuild:
    """What `rebuild` did.

    `repaired` counts the streams whose rows were wrong or absent, and `removed` those that had only rows.

    `changes` tells of the first 20 that had a wrong or a stray row, which may be a sign of lost events.
    A stream whose events are damaged keeps its rows. `faults` are the first 20 of those `fault_count`.
    """

    events: int
    streams: int
    repaired: int
    removed: int
    changes: list[str]
    fault_count: int
    faults: list[Fault]


def rebuild(sources: Sources) -> Rebuild:
    database, faults = sources.database, FaultList()
    retry_while_locked(partial(database.restore, [*rows.BY_STREAM, TALLIES]))
    events = streams = repaired = removed = 0
    changes: list[str] = []
    for batch in _repaired(sources):
        faults.add(*batch.damaged)
        changes += [
            f"{stream!r}: {what}." for stream, what in batch.wrong.items() if not what.endswith(LACKS)
        ]
        del changes[MAX_LISTED:]
        orphans = len(batch.wrong.keys() - batch.derived.keys())
        events, streams = events + batch.events, streams + batch.streams
        repaired, removed = repaired + len(batch.wrong) - orphans, removed + orphans
    _recount(database)
    return Rebuild(events, streams, repaired, removed, changes, faults.count, faults.first)


def install(connection: Connection, found: Mapping[str, ExpectedRows | None]) -> None:
    """Reminders are not in the log, so whatever may be waiting for one gets a new one."""
    rows.replace(connection, list(found), (each.rows for each in found.values() if each))
    for stream, derived in found.items():
        if derived and derived.expects_news:
            outbox.leave(connection, stream, connection.now_us())
    connection.announce("work")
    connection.announce("settled")


def _repaired(sources: Sources) -> Iterator[CheckedBatch]:
    """A server writes one batch while we replay the next. On SQLite that would hog the write lock."""
    database, writing = sources.database, deque[Future[CheckedBatch]]()
    after: str | None = ""
    with ThreadPoolExecutor(1, "orchestrator-rebuild") as writer:
        while after is not None:
            batch = database.read(partial(compare, plans=sources.plans, after=after))
            writing.append(writer.submit(_repair_all, sources, batch))
            after = batch.last
            left_running = 1 if database.has_many_writers and after is not None else 0
            while len(writing) > left_running:
                yield writing.popleft().result()


def _repair_all(sources: Sources, batch: CheckedBatch) -> CheckedBatch:
    """Those that are done are not tried again, so that one busy stream holds up no other."""
    left = {stream: batch.derived.get(stream) for stream in batch.wrong}

    def attempt() -> None:
        held, damaged = sources.database.write(partial(_repair, sources.plans, left))
        batch.damaged += damaged
        for stream in left.keys() - held:
            del left[stream]
        if left:
            raise Busy(f"The stream {min(left)!r} is held by another transaction.")

    if left:
        retry_while_locked(attempt)
    return batch


def _repair(
    plans: Plans, wrong: dict[str, ExpectedRows | None], connection: Connection
) -> tuple[set[str], list[Fault]]:
    """Gives those that another transaction holds. One that has moved since it was read is replayed again."""
    roots = {stream: derived.root if derived else stream for stream, derived in wrong.items()}
    heads = {stream: derived.version if derived else 0 for stream, derived in wrong.items()}
    tails, locks = connection.tails(heads, lock=set(roots.values()))
    moved = {record.stream for record in map(Record._make, tails)}
    # A stream without events has no lock to take.
    held = {each for each, root in roots.items() if root not in locks and (heads[each] or each in moved)}
    found, damaged = {stream: wrong[stream] for stream in wrong.keys() - held}, []
    for stream in moved - held:
        try:
            found[stream] = RowDeriver(connection, plans).of(
                stream, checked(log_scans.of_stream(connection, stream))
            )
        except Unreadable as error:
            damaged.append(fault_of(error, stream))
            del found[stream]
    install(connection, dict(sorted(found.items())))
    return held, damaged


def _recount(database: Database) -> None:
    """By a difference, which stays right whatever ends meanwhile. A rival rebuild may call for a second."""
    while lack := database.read(run_counts.shortfall):
        retry_while_locked(partial(database.write, partial(run_counts.add, changes=lack)))
