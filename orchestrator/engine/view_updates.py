"""This module keeps a user's view (tables derived from the event log) up to date.

It passes batches of events to the view's handlers. Each batch is committed together with the view cursor,
which is the view's position in the log. A batch first locks the view and checks that the cursor has not
moved, so no event is handled twice, whichever process runs the batch. The view's lease only saves other
processes from trying.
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
from orchestrator.events.decoding import EVENT_TYPES, Unreadable, decode
from orchestrator.events.envelope import Event, to_event
from orchestrator.limits import storable
from orchestrator.observability.error_text import Redactor
from orchestrator.saga.view import EVERY_TYPE, Handler, View
from orchestrator.store import log_scans, view_cursors
from orchestrator.store.archive import ArchiveReader, watermark
from orchestrator.store.archive_and_artifacts import Storage
from orchestrator.store.connection import Connection
from orchestrator.store.content_store import MissingFile
from orchestrator.store.database import Busy
from orchestrator.store.heartbeats import RENEWALS_PER_LEASE
from orchestrator.store.view_cursors import ViewCursor

logger = logging.getLogger("orchestrator")

# The result of one batch. `moved`: the cursor advanced, and more events may be waiting. `current`: there was
# nothing new. `held`: another process has the view. `stopped`: a handler failed or an event was unreadable.
Progress = Literal["moved", "current", "held", "stopped"]

# On SQLite a batch blocks every other writer, so it ends after this long.
_BATCH_S = 0.05
# PostgreSQL ends a batch's transaction once it has been idle for one lease, or for this long if that is more.
_MIN_IDLE_TIMEOUT_S = 10.0


class _CursorMoved(Exception):
    """Another process has taken over a user's view, or has changed its log position since that was read."""


class _BatchFailed(Exception):
    """A batch of events has been rolled back. The exception's `__cause__` says why."""


class _BatchRolledBack(Exception):
    """An event handler of a user's view has rolled back the writes of earlier handlers too.

    The batch of events must therefore run again.
    """


class _HandlerSession(Session):
    """A `_HandlerSession` is the SQLAlchemy session that the event handlers of a user's view share.

    It notices when one handler's rollback discards the rows that earlier handlers wrote.
    """

    # The savepoint that holds the rows which earlier handlers have written.
    earlier: object = None
    has_lost_rows = False

    def commit(self) -> None:
        self.check_for_lost_rows()
        super().commit()
        self.earlier = None

    def check_for_lost_rows(self) -> None:
        self.has_lost_rows |= self.earlier is not None and self.get_transaction() is not self.earlier


class ViewHandlers:
    """`ViewHandlers` calls the handlers of a user's view for a batch of events, in one shared session."""

    def __init__(self, view: View) -> None:
        def handlers_for(name: str) -> list[Handler]:
            return [handler for names, handler in view._handlers if names & {name, EVERY_TYPE}]

        self._reset = view._reset
        self._by_type = {name: handlers_for(name) for names, _ in view._handlers for name in names}
        self._for_every_type = handlers_for(EVERY_TYPE)
        # The event types to read, or None for all. The log stores every custom event as `Emitted`.
        self.types = (
            None if self._for_every_type else {n if n in EVENT_TYPES else "Emitted" for n in self._by_type}
        )
        # After a batch has failed, how many of its first events to try again without the rest.
        self.safe_count = 0
        # Once a handler has been seen to roll back, each call gets its own savepoint.
        self._uses_savepoints = False

    def handles_any(self, events: Sequence[Event]) -> bool:
        """Returns whether the view has a handler for any of these events."""
        return any(self._by_type.get(event.type, self._for_every_type) for event in events)

    def run(self, connection: sqlalchemy.Connection, events: Sequence[Event], *, reset: bool) -> int:
        """Passes events to the handlers of a user's view, and returns how many events were handled.

        That is fewer than all if the batch runs out of time. With `reset`, the view's reset function is
        called first.
        """
        self.safe_count = 0
        with _HandlerSession(
            connection, join_transaction_mode="create_savepoint", expire_on_commit=False
        ) as session:
            if reset and self._reset is not None:
                copy_context().run(self._reset, session)
            until = steady() + _BATCH_S
            for event in events:
                self._handle(event, session)
                self.safe_count += 1
                if steady() > until:
                    break
            # If the commit fails, the event at fault is unknown. Halving the batch narrows it down.
            done, self.safe_count = self.safe_count, self.safe_count // 2
            session.commit()
        return done

    def _handle(self, event: Event, session: _HandlerSession) -> None:
        for handler in self._by_type.get(event.type, self._for_every_type):
            copy_context().run(handler, event, session)
            if session.earlier is not None:
                session.check_for_lost_rows()
            if session.has_lost_rows:
                self._uses_savepoints = True
                raise _BatchRolledBack
            if session.in_transaction():
                session.flush()
                session.earlier = session.get_transaction()
                if self._uses_savepoints:
                    session.commit()


class ViewFollower:
    """A `ViewFollower` updates one user's view (tables derived from the log), a batch of events at a time.

    With `lease_s=0` it takes no lease on the view, and excludes other processes only during each batch.
    """

    def __init__(self, storage: Storage, view: View, owner: str, lease_s: float, redactor: Redactor) -> None:
        # The view cursor's position, as last read or written.
        self.position = 0
        self._database = storage.database
        self._archive = ArchiveReader(storage.database, storage.archive)
        self._view = view
        self._owner = owner
        self._lease_s = lease_s
        self._redactor = redactor
        self._logged_reason: str | None = None
        # The position from which a batch last lost its connection.
        self._lost_at: int | None = None
        self._handlers = ViewHandlers(view)

    def run_batch(self) -> Progress:
        """Passes the next batch of events to the view's handlers.

        Returns whether the view has advanced, is up to date, is held by another process, or has stopped.
        """
        try:
            return self._run_batch()
        except (Busy, _CursorMoved):
            return "held"

    def release_lease(self) -> None:
        """Gives up the view's lease, so that another process need not wait for it to expire."""

        def release(connection: Connection) -> None:
            found = view_cursors.lock(connection, self._view.name)
            if found is not None and found.owner == self._owner:
                view_cursors.save(connection, found._replace(owner=None, until_us=0))

        if self._lease_s:
            # `Busy` means that another process has the view already.
            with suppress(Busy):
                self._database.write(release)

    def _run_batch(self) -> Progress:
        cursor, page, archive_watermark, now_us = self._database.read(self._read, following=True)
        if cursor.fresh:
            return self._deliver(cursor, [], 0)
        try:
            page = self._archive.fill_page(page, cursor.position, archive_watermark)
        except (MissingFile, Unreadable) as unreadable:
            return self._stop(cursor, cursor.position, str(unreadable), unreadable)
        events, end, types = [], page.end, self._handlers.types
        try:
            for record in page.records:
                if types is None or record.type in types:
                    events.append(to_event(record, decode(record)))
        except Unreadable as unreadable:
            end = record.position - 1
            if not events:
                return self._stop(cursor, end, str(unreadable), unreadable)
        if self._handlers.handles_any(events):
            return self._deliver(cursor, events, end)
        left_s = (cursor.until_us - now_us) / 1e6 if cursor.owner == self._owner else 0
        if end > cursor.position or cursor.error or left_s < self._lease_s * (1 - 1 / RENEWALS_PER_LEASE):
            self._database.write(partial(self._move_cursor, cursor, end))
        return "moved" if end > cursor.position else "current"

    def _read(self, connection: Connection) -> tuple[ViewCursor, log_scans.LogPage, tuple[int, int], int]:
        cursor = view_cursors.read(connection, self._view.name) or ViewCursor(self._view.name)
        self.position, now_us = cursor.position, connection.now_us()
        if cursor.holder(now_us) not in (None, self._owner):
            raise _CursorMoved
        return (
            cursor,
            log_scans.page_after(connection, cursor.position, self._handlers.types),
            watermark(connection),
            now_us,
        )

    def _deliver(self, cursor: ViewCursor, events: Sequence[Event], end: int) -> Progress:
        """Passes a batch of events to the view's handlers, and commits what they write.

        If a handler fails on an event, the earlier events are committed, so the view stops just before it.
        """
        while True:
            try:
                self._commit(cursor, events, end)
            except _BatchRolledBack:
                continue
            except _BatchFailed as failed:
                if not (safe_count := self._handlers.safe_count):
                    return self._stop_at_failure(cursor, events[:1], failed.__cause__ or failed)
                events, end = events[:safe_count], events[safe_count].position - 1
            else:
                return "moved"

    def _commit(self, cursor: ViewCursor, events: Sequence[Event], end: int) -> None:
        database, has_begun = self._database, False
        try:
            with database.user_transaction(max(self._lease_s, _MIN_IDLE_TIMEOUT_S)) as caller:
                database.join(caller, partial(self._lock_cursor, cursor))
                has_begun = True
                done = self._handlers.run(caller, events, reset=cursor.fresh)
                position = end if done == len(events) else events[done - 1].position
                database.join(caller, partial(self._save_cursor, cursor, position, None))
        except (Busy, _CursorMoved, _BatchRolledBack):
            raise
        except (Exception, SystemExit, GeneratorExit, CancelledError, BaseExceptionGroup) as error:
            if has_begun and _has_lost_connection(error) and self._lost_at != cursor.position:
                # The handlers are blamed only if it happens again.
                self._lost_at = cursor.position
                raise StoreError(f"View {cursor.name!r} lost its connection during a batch.") from error
            if has_begun:
                raise _BatchFailed from error
            raise StoreError(
                f"View {cursor.name!r} could not begin a batch: {getattr(error, 'orig', error)}"
            ) from error

    def _stop_at_failure(self, cursor: ViewCursor, events: Sequence[Event], error: BaseException) -> Progress:
        cause = f"{type(error).__name__}: {self._redactor.message(error)}"
        if not events:
            return self._stop(cursor, 0, f"Its reset failed: {cause}", error)
        [event] = events
        what = f"{event.type} at position {event.position} ({event.stream}, version {event.version})"
        return self._stop(cursor, event.position - 1, f"It failed on {what}: {cause}", error)

    def _stop(self, cursor: ViewCursor, position: int, reason: str, error: BaseException | None) -> Progress:
        reason = storable(reason).replace("\0", "\\0")
        self._database.write(partial(self._move_cursor, cursor, position, error=reason))
        if reason != self._logged_reason:
            logger.error("View %r has stopped, and will try again. %s", cursor.name, reason, exc_info=error)
        self._logged_reason = reason
        return "stopped"

    def _lock_cursor(self, cursor: ViewCursor, connection: Connection) -> None:
        found = view_cursors.lock(connection, cursor.name) or ViewCursor(cursor.name)
        is_final = found.holder(connection.now_us()) in (None, self._owner)
        if not is_final or (found.position, found.fresh) != (cursor.position, cursor.fresh):
            raise _CursorMoved

    def _move_cursor(
        self, cursor: ViewCursor, position: int, connection: Connection, error: str | None = None
    ) -> None:
        self._lock_cursor(cursor, connection)
        self._save_cursor(cursor, position, error, connection)

    def _save_cursor(
        self, cursor: ViewCursor, position: int, error: str | None, connection: Connection
    ) -> None:
        """Stores how far a user's view has read the log, and renews the lease on the view.

        An `error` ends the lease instead, because another process may have newer code that does not fail.
        """
        until_us = connection.now_us() + micros(self._lease_s) if self._lease_s and error is None else 0
        fresh, can_reset = cursor.fresh and error is not None, self._view._reset is not None
        owner, self.position = self._owner if until_us else None, position
        view_cursors.save(
            connection, ViewCursor(cursor.name, position, fresh, can_reset, owner, until_us, error)
        )


def _has_lost_connection(error: BaseException) -> bool:
    return any(
        isinstance(each, DBAPIError) and each.connection_invalidated for each in (error, error.__cause__)
    )
