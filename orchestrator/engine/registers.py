"""A transaction's view of the streams whose latest event is their whole state. They need no fold or cache."""

from collections.abc import Callable

from orchestrator.engine.holdings import Holdings
from orchestrator.events.envelope import Sealed, seal
from orchestrator.events.types import Payload
from orchestrator.projections.projector import project_register
from orchestrator.projections.registers import Head, head


class Registers:
    def __init__(self, holdings: Holdings, add: Callable[[Sealed], None]) -> None:
        self._holdings = holdings
        self._add = add
        self._heads: dict[str, Head] = {}
        self._held: set[str] = set()

    def read(self, stream: str) -> Head:
        if stream not in self._heads:
            self._heads[stream] = head(self._holdings.connection, stream)
        return self._heads[stream]

    def lock(self, stream: str) -> Head | None:
        """None if another transaction holds it. A new one has no lock: the log's unique key stops a rival."""
        connection = self._holdings.connection
        if not (connection.exclusive or stream in self._held):
            locked = connection.tails({}, lock=[stream])[1]
            self._heads.pop(stream, None)
            if not locked and self.read(stream).version:
                return None
            self._held.add(stream)
        return self.read(stream)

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

    def append(self, stream: str, event: Payload, actor: str, due_us: int | None = None) -> None:
        """After `lock`. A sweep looks at it again at `due_us`."""
        latest, now_us = self._heads[stream], self._holdings.now_us
        sealed = seal(event, stream, latest.version + 1, now_us, actor, None, latest.hash)
        self._add(sealed)
        self._heads[stream] = Head(event, latest.version + 1, now_us, sealed[8])
        project_register(self._holdings.connection, stream, latest.version + 1, due_us)
        self._holdings.connection.announce("work")
