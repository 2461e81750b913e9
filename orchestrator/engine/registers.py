"""A transaction's view of the streams that are not runs: their locks, and their latest events.

For most of them, the *registers*, that event is their whole state. So they need no fold or cache.
"""

from collections.abc import Callable, Collection

from orchestrator.engine.loaded_runs import LoadedRuns
from orchestrator.engine.projector import project_register
from orchestrator.events.envelope import Record, Sealed, seal
from orchestrator.events.types import Payload
from orchestrator.limits import MAX_FACTS_TOGETHER
from orchestrator.queries.registers import Head, head_of
from orchestrator.store import log
from orchestrator.store.database import Busy

# A server has room for only some thousands of locks on names.
_MAX_UNWRITTEN = 2 * MAX_FACTS_TOGETHER


class Registers:
    def __init__(self, holdings: LoadedRuns, add: Callable[[Sealed], None]) -> None:
        self._holdings = holdings
        self._add = add
        self._heads: dict[str, Head] = {}
        self._held: set[str] = set()
        self._unwritten = 0

    def read(self, stream: str) -> Head:
        return self._heads.get(stream) or self.read_all([stream])[0]

    def read_all(self, streams: Collection[str]) -> list[Head]:
        if unread := [stream for stream in streams if stream not in self._heads]:
            records = log.latest_of_each(self._holdings.connection, unread)
            self._heads.update(zip(unread, map(head_of, records), strict=True))
        return [self._heads[stream] for stream in streams]

    def lock(self, stream: str) -> Head | None:
        """None if another transaction holds it."""
        return self.read(stream) if self._first_busy([stream]) is None else None

    def hold(self, streams: Collection[str]) -> None:
        if (stream := self._first_busy(streams)) is not None:
            raise _busy(stream)

    def hold_latest(self, stream: str) -> Head:
        self.hold([stream])
        return self.read(stream)

    def hold_whole(self, stream: str) -> list[Record]:
        """Its events too, in the same round trip. It must have none pending."""
        rows, locked = self._holdings.connection.tails({stream: 0}, lock=[stream])
        if not self._holdings.connection.exclusive and self._note_locks([stream], locked):
            raise _busy(stream)
        records = list(map(Record._make, rows))
        self._heads[stream] = head_of(records[-1] if records else None)
        return records

    def apply(
        self, stream: str, rule: Callable[[Payload | None], list[Payload]], actor: str
    ) -> list[Payload] | None:
        """Append what the rule calls for. It is locked only if there is something, and None if that fails."""
        if not rule(self.read(stream).event):
            return []
        latest = self.lock(stream)
        if latest is None:
            return None
        events = rule(latest.event)
        for event in events:
            self.append(stream, event, actor)
        return events

    def insist(
        self, stream: str, rule: Callable[[Payload | None], list[Payload]], actor: str
    ) -> list[Payload]:
        """The same, but it raises `Busy`."""
        if (events := self.apply(stream, rule, actor)) is None:
            raise _busy(stream)
        if not events:
            self._holdings.connection.confirm()
        return events

    def append(self, stream: str, event: Payload, actor: str, *, quietly: bool = False) -> Head:
        """To a register, after its lock. `quietly`: wake no worker."""
        head = self.extend(stream, event, actor)
        project_register(self._holdings.connection, stream, head.version, event, head.at_us)
        if not quietly:
            self._holdings.connection.announce("work")
        return head

    def extend(self, stream: str, event: Payload, actor: str, cause: int | None = None) -> Head:
        """To any of these streams, after its lock. Projecting it is left to the caller."""
        latest, now_us = self.read(stream), self._holdings.now_us
        sealed = seal(event, stream, latest.version + 1, now_us, actor, cause, latest.hash)
        self._add(sealed)
        head = self._heads[stream] = Head(event, latest.version + 1, now_us, sealed[8])
        return head

    def _first_busy(self, streams: Collection[str]) -> str | None:
        connection = self._holdings.connection
        wanted = [] if connection.exclusive else [each for each in streams if each not in self._held]
        return self._note_locks(wanted, connection.tails({}, lock=wanted)[1]) if wanted else None

    def _note_locks(self, wanted: list[str], locked: Collection[str]) -> str | None:
        """Gives the first that another transaction holds.

        A stream that has no event yet is locked by its name, since a writer may depend on its absence.
        """
        self._holdings.read_clock()
        for stream in wanted:
            self._heads.pop(stream, None)
            if stream not in locked and not self._lock_unwritten(stream):
                return stream
            self._held.add(stream)
        return None

    def _lock_unwritten(self, stream: str) -> bool:
        self._unwritten += 1
        return (
            self._unwritten <= _MAX_UNWRITTEN
            and self._holdings.try_lock(stream)
            and not self.read(stream).version
        )


def _busy(stream: str) -> Busy:
    kind, _, name = stream.partition(":")
    return Busy(f"{kind.capitalize()} {name!r} is held by another transaction.")
