"""Calls a view's handlers for one batch of events, in a session that they share."""

from collections.abc import Sequence
from contextvars import copy_context

import sqlalchemy
from sqlmodel import Session

from orchestrator.clock import steady
from orchestrator.events.catalog import EVENT_TYPES
from orchestrator.events.envelope import Event
from orchestrator.saga.view import EVERY_TYPE, Handler, View

# On SQLite a batch keeps every other writer out, so it ends after this long.
_BATCH_S = 0.05


class Undone(Exception):
    """A handler's rollback has taken what earlier handlers wrote. The batch must be run again."""


class _Shared(Session):
    # The savepoint that holds the earlier handlers' rows.
    earlier: object = None
    has_lost_rows = False

    def commit(self) -> None:
        self.look_for_loss()
        super().commit()
        self.earlier = None

    def look_for_loss(self) -> None:
        self.has_lost_rows |= self.earlier is not None and self.get_transaction() is not self.earlier


class Handlers:
    def __init__(self, view: View) -> None:
        def of(name: str) -> list[Handler]:
            return [handler for names, handler in view._handlers if names & {name, EVERY_TYPE}]

        self._reset = view._reset
        self._by_type = {name: of(name) for names, _ in view._handlers for name in names}
        self._of_others = of(EVERY_TYPE)
        # As the log has them. None stands for all.
        self.types = (
            None if self._of_others else {n if n in EVENT_TYPES else "Emitted" for n in self._by_type}
        )
        # How many events of the latest batch may go through without the rest, if it has failed.
        self.sound = 0
        # Each call gets a savepoint of its own, once a handler is seen to roll back.
        self._is_careful = False

    def want_any(self, events: Sequence[Event]) -> bool:
        return any(self._by_type.get(event.type, self._of_others) for event in events)

    def run(self, connection: sqlalchemy.Connection, events: Sequence[Event], *, reset: bool) -> int:
        """Gives how many of the events there was time for."""
        self.sound = 0
        with _Shared(connection, join_transaction_mode="create_savepoint", expire_on_commit=False) as session:
            if reset and self._reset is not None:
                copy_context().run(self._reset, session)
            until = steady() + _BATCH_S
            for event in events:
                self._handle(event, session)
                self.sound += 1
                if steady() > until:
                    break
            # No one event is to blame for a failure from here on, so halving finds it.
            done, self.sound = self.sound, self.sound // 2
            session.commit()
        return done

    def _handle(self, event: Event, session: _Shared) -> None:
        for handler in self._by_type.get(event.type, self._of_others):
            copy_context().run(handler, event, session)
            if session.earlier is not None:
                session.look_for_loss()
            if session.has_lost_rows:
                self._is_careful = True
                raise Undone
            if session.in_transaction():
                session.flush()
                session.earlier = session.get_transaction()
                if self._is_careful:
                    session.commit()
