"""This module reads, locks and appends to the streams that are not runs, such as queues and schedules.

Most of these streams are registers: their latest event holds their whole state, so they need no replay and no
cache.
"""

from collections.abc import Callable, Collection

from orchestrator.engine.loaded_runs import LoadedRuns
from orchestrator.engine.projector import project_register
from orchestrator.events.envelope import NewRecord, Record, new_record
from orchestrator.events.types import Payload
from orchestrator.limits import MAX_FACTS_TOGETHER
from orchestrator.queries.non_run_streams import Head, head_of
from orchestrator.store import log
from orchestrator.store.database import Busy

# Takes a register's latest event, or None if it has none, and returns the events to append.
RegisterRule = Callable[[Payload | None], list[Payload]]

# A stream without events needs an advisory lock, and PostgreSQL has room for only a few thousand of those.
_MAX_EMPTY_STREAM_LOCKS = 2 * MAX_FACTS_TOGETHER


class Registers:
    """`Registers` holds one transaction's locks on streams other than runs, and their latest events."""

    def __init__(self, runs: LoadedRuns, add_record: Callable[[NewRecord], None]) -> None:
        self._runs = runs
        self._connection = runs.connection
        self._add_record = add_record
        self._heads: dict[str, Head] = {}
        self._locked: set[str] = set()
        self._empty_stream_locks = 0

    def read(self, stream: str) -> Head:
        """Returns a stream's latest event, without locking the stream."""
        return self._heads.get(stream) or self.read_all([stream])[0]

    def read_all(self, streams: Collection[str]) -> list[Head]:
        """Returns the latest event of each stream, without locking the streams."""
        if unread := [stream for stream in streams if stream not in self._heads]:
            records = log.latest_of_each(self._connection, unread)
            self._heads.update(zip(unread, map(head_of, records), strict=True))
        return [self._heads[stream] for stream in streams]

    def try_lock(self, stream: str) -> Head | None:
        """Locks a stream and returns its latest event, or returns None if another transaction holds it."""
        return self.read(stream) if self._try_lock_all([stream]) is None else None

    def lock_all(self, streams: Collection[str]) -> None:
        """Locks these streams, or raises `Busy`."""
        if (stream := self._try_lock_all(streams)) is not None:
            raise _busy(stream)

    def lock_and_read(self, stream: str) -> Head:
        """Locks a stream and returns its latest event, or raises `Busy`."""
        if stream not in self._locked:
            record, locked = log.lock_and_read_latest(self._connection, stream)
            if self._note_locks([stream], locked):
                raise _busy(stream)
            self._heads.setdefault(stream, head_of(record))
        return self.read(stream)

    def lock_and_read_history(self, stream: str) -> list[Record]:
        """Locks a stream and returns all its events, in one round trip, or raises `Busy`.

        This transaction must have no events for the stream that it has yet to write to the database.
        """
        rows, locked = self._connection.lock_and_read({stream: 0}, lock=[stream])
        if self._note_locks([stream], locked):
            raise _busy(stream)
        records = list(map(Record._make, rows))
        self._heads[stream] = head_of(records[-1] if records else None)
        return records

    def try_update(self, stream: str, rule: RegisterRule, actor: str) -> list[Payload] | None:
        """Passes a stream's latest event to `rule`, and appends and returns the events that `rule` gives.

        It locks the stream only if there is something to append, and returns None if another transaction has
        the lock.
        """
        if not rule(self.read(stream).event):
            return []
        latest = self.try_lock(stream)
        if latest is None:
            return None
        events = rule(latest.event)
        for event in events:
            self.append(stream, event, actor)
        return events

    def update(self, stream: str, rule: RegisterRule, actor: str) -> list[Payload]:
        """Passes a stream's latest event to `rule`, and appends and returns the events that `rule` gives.

        Raises `Busy` if another transaction has locked the stream.
        """
        if (events := self.try_update(stream, rule, actor)) is None:
            raise _busy(stream)
        if not events:
            self._connection.make_reads_durable()
        return events

    def append(self, stream: str, event: Payload, actor: str, *, quietly: bool = False) -> Head:
        """Appends an event to a locked stream and updates its row. Wakes the workers, unless `quietly`."""
        head = self.append_unprojected(stream, event, actor)
        project_register(self._connection, stream, head.version, event, head.at_us)
        if not quietly:
            self._connection.notify("work")
        return head

    def append_unprojected(self, stream: str, event: Payload, actor: str, cause: int | None = None) -> Head:
        """Appends an event to a locked stream, and leaves its projection to the caller."""
        latest, now_us = self.read(stream), self._runs.now_us
        record = new_record(event, stream, latest.version + 1, now_us, actor, cause, latest.hash)
        self._add_record(record)
        head = self._heads[stream] = Head(event, record.version, now_us, record.hash)
        return head

    def _try_lock_all(self, streams: Collection[str]) -> str | None:
        """Locks these streams. Returns the first stream that is locked elsewhere, or None on success."""
        wanted = [each for each in streams if each not in self._locked]
        if not wanted:
            return None
        _, locked = self._connection.lock_and_read({}, lock=wanted)
        return self._note_locks(wanted, locked)

    def _note_locks(self, wanted: list[str], locked: Collection[str]) -> str | None:
        """Records the locks that were granted, and returns the first wanted stream that cannot be locked.

        A stream without events has no row to lock. It is locked by name, because a writer may depend on the
        stream staying empty.
        """
        self._runs.refresh_clock()
        for stream in wanted:
            self._heads.pop(stream, None)
            if stream not in locked and not self._try_lock_empty(stream):
                return stream
            self._locked.add(stream)
        return None

    def _try_lock_empty(self, stream: str) -> bool:
        self._empty_stream_locks += 1
        return (
            self._empty_stream_locks <= _MAX_EMPTY_STREAM_LOCKS
            and self._runs.try_lock(stream)
            and not self.read(stream).version
        )


def _busy(stream: str) -> Busy:
    kind, _, name = stream.partition(":")
    return Busy(f"{kind.capitalize()} {name!r} is held by another transaction.")
