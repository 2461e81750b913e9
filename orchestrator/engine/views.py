"""Feeds a user's view one batch of events, in one commit with its checkpoint.

Each batch holds the view's lock and first checks that the checkpoint is where it was read, so no event counts
twice whoever runs it. The lease only keeps the other instances from trying.

MERGED: Calls a view's handlers for one batch of events, in a session that they share.
"""

import logging
from asyncio import CancelledError
from collections.abc import Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Literal

import sqlalchemy
from sqlalchemy.exc import DBAPIError
from sqlmodel import Session

from orchestrator.clock import steady
from orchestrator.durations import micros
from orchestrator.errors import StoreError
from orchestrator.events.catalog import EVENT_TYPES, Unreadable, decode
from orchestrator.events.envelope import Event, present
from orchestrator.limits import storable
from orchestrator.observability.error_text import Redactor
from orchestrator.saga.view import EVERY_TYPE, Handler, View
from orchestrator.store import log_scans, view_cursors
from orchestrator.store.archive import ArchiveReader, watermark
from orchestrator.store.connection import Connection
from orchestrator.store.database import Busy
from orchestrator.store.files import MissingFile
from orchestrator.store.leases import RENEWALS_PER_LEASE
from orchestrator.store.storage import Storage
from orchestrator.store.view_cursors import ViewCursor

# On SQLite a batch keeps every other writer out, so it ends after this long.
_BATCH_S = 0.05


class BatchRolledBack(Exception):
    """A handler's rollback has taken what earlier handlers wrote. The batch must be run again."""


class _HandlerSession(Session):
    # The savepoint that holds the earlier handlers' rows.
    earlier: object = None
    has_lost_rows = False

    def commit(self) -> None:
        self.look_for_loss()
        super().commit()
        self.earlier = None

    def look_for_loss(self) -> None:
        self.has_lost_rows |= self.earlier is not None and self.get_transaction() is not self.earlier


class ViewHandlers:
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
        with _HandlerSession(
            connection, join_transaction_mode="create_savepoint", expire_on_commit=False
        ) as session:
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

    def _handle(self, event: Event, session: _HandlerSession) -> None:
        for handler in self._by_type.get(event.type, self._of_others):
            copy_context().run(handler, event, session)
            if session.earlier is not None:
                session.look_for_loss()
            if session.has_lost_rows:
                self._is_careful = True
                raise BatchRolledBack
            if session.in_transaction():
                session.flush()
                session.earlier = session.get_transaction()
                if self._is_careful:
                    session.commit()


logger = logging.getLogger("orchestrator")

# `moved`: there may be more. `held`: another instance has the view.
Progress = Literal["moved", "current", "held", "stopped"]

# A server ends a batch that has been silent for a lease, or for this long if that is more.
_LEAST_SILENCE_S = 10.0


class _CursorMoved(Exception):
    """The checkpoint has moved since it was read."""


class _BatchFailed(Exception):
    """A batch was rolled back, for the error that is this one's cause."""


class ViewFollower:
    """One instance of a view. With a lease of 0 it holds the view for the length of a batch alone."""

    def __init__(self, storage: Storage, view: View, owner: str, lease_s: float, redactor: Redactor) -> None:
        # As last read or written.
        self.position = 0
        self._database = storage.database
        self._lookback = ArchiveReader(storage.database, storage.archive)
        self._view = view
        self._owner = owner
        self._lease_s = lease_s
        self._redactor = redactor
        self._said: str | None = None
        # The position from which a batch last lost its connection.
        self._lost_at: int | None = None
        self._handlers = ViewHandlers(view)

    def turn(self) -> Progress:
        try:
            return self._turn()
        except (Busy, _CursorMoved):
            return "held"

    def leave(self) -> None:
        """So that another instance need not wait for the lease."""

        def release(connection: Connection) -> None:
            found = view_cursors.hold(connection, self._view.name)
            if found is not None and found.owner == self._owner:
                view_cursors.save(connection, found._replace(owner=None, until_us=0))

        if self._lease_s:
            # Then another instance has it already.
            with suppress(Busy):
                self._database.write(release)

    def _turn(self) -> Progress:
        seen, page, mark, now_us = self._database.read(self._read, following=True)
        if seen.fresh:
            return self._deliver(seen, [], 0)
        try:
            page = self._lookback.filled(page, seen.position, mark)
        except (MissingFile, Unreadable) as fault:
            return self._stop(seen, seen.position, str(fault), fault)
        events, end, types = [], page.end, self._handlers.types
        try:
            for record in page.records:
                if types is None or record.type in types:
                    events.append(present(record, decode(record)))
        except Unreadable as fault:
            end = record.position - 1
            if not events:
                return self._stop(seen, end, str(fault), fault)
        if self._handlers.want_any(events):
            return self._deliver(seen, events, end)
        left_s = (seen.until_us - now_us) / 1e6 if seen.owner == self._owner else 0
        if end > seen.position or seen.error or left_s < self._lease_s * (1 - 1 / RENEWALS_PER_LEASE):
            self._database.write(partial(self._move, seen, end))
        return "moved" if end > seen.position else "current"

    def _read(self, connection: Connection) -> tuple[ViewCursor, log_scans.LogPage, tuple[int, int], int]:
        seen = view_cursors.read(connection, self._view.name) or ViewCursor(self._view.name)
        self.position, now_us = seen.position, connection.now_us()
        if seen.holder(now_us) not in (None, self._owner):
            raise _CursorMoved
        return (
            seen,
            log_scans.after(connection, seen.position, self._handlers.types),
            watermark(connection),
            now_us,
        )

    def _deliver(self, seen: ViewCursor, events: Sequence[Event], end: int) -> Progress:
        """After a failure, what came before it is delivered alone, so the view stops right at its cause."""
        while True:
            try:
                self._commit(seen, events, end)
            except BatchRolledBack:
                continue
            except _BatchFailed as failed:
                if not (sound := self._handlers.sound):
                    return self._stop_for(seen, events[:1], failed.__cause__ or failed)
                events, end = events[:sound], events[sound].position - 1
            else:
                return "moved"

    def _commit(self, seen: ViewCursor, events: Sequence[Event], end: int) -> None:
        database, has_begun = self._database, False
        try:
            with database.lend(max(self._lease_s, _LEAST_SILENCE_S)) as caller:
                database.join(caller, partial(self._hold, seen))
                has_begun = True
                done = self._handlers.run(caller, events, reset=seen.fresh)
                position = end if done == len(events) else events[done - 1].position
                database.join(caller, partial(self._save, seen, position, None))
        except (Busy, _CursorMoved, BatchRolledBack):
            raise
        except (Exception, SystemExit, GeneratorExit, CancelledError, BaseExceptionGroup) as error:
            if has_begun and _has_lost_connection(error) and self._lost_at != seen.position:
                # The handlers are blamed only if it happens again.
                self._lost_at = seen.position
                raise StoreError(f"View {seen.name!r} lost its connection during a batch.") from error
            if has_begun:
                raise _BatchFailed from error
            raise StoreError(
                f"View {seen.name!r} could not begin a batch: {getattr(error, 'orig', error)}"
            ) from error

    def _stop_for(self, seen: ViewCursor, events: Sequence[Event], error: BaseException) -> Progress:
        cause = f"{type(error).__name__}: {self._redactor.message(error)}"
        if not events:
            return self._stop(seen, 0, f"Its reset failed: {cause}", error)
        [event] = events
        what = f"{event.type} at position {event.position} ({event.stream}, version {event.version})"
        return self._stop(seen, event.position - 1, f"It failed on {what}: {cause}", error)

    def _stop(self, seen: ViewCursor, position: int, why: str, error: BaseException | None) -> Progress:
        why = storable(why).replace("\0", "\\0")
        self._database.write(partial(self._move, seen, position, error=why))
        if why != self._said:
            logger.error("View %r has stopped, and will try again. %s", seen.name, why, exc_info=error)
        self._said = why
        return "stopped"

    def _hold(self, seen: ViewCursor, connection: Connection) -> None:
        found = view_cursors.hold(connection, seen.name) or ViewCursor(seen.name)
        is_free = found.holder(connection.now_us()) in (None, self._owner)
        if not is_free or (found.position, found.fresh) != (seen.position, seen.fresh):
            raise _CursorMoved

    def _move(
        self, seen: ViewCursor, position: int, connection: Connection, error: str | None = None
    ) -> None:
        self._hold(seen, connection)
        self._save(seen, position, error, connection)

    def _save(self, seen: ViewCursor, position: int, error: str | None, connection: Connection) -> None:
        """One that has stopped gives up its lease, since another instance may have newer code."""
        until_us = connection.now_us() + micros(self._lease_s) if self._lease_s and error is None else 0
        fresh, can_reset = seen.fresh and error is not None, self._view._reset is not None
        owner, self.position = self._owner if until_us else None, position
        view_cursors.save(
            connection, ViewCursor(seen.name, position, fresh, can_reset, owner, until_us, error)
        )


def _has_lost_connection(error: BaseException) -> bool:
    return any(
        isinstance(each, DBAPIError) and each.connection_invalidated for each in (error, error.__cause__)
    )
