"""This module replaces a lost PostgreSQL connection, and finds out whether its last commit succeeded."""

import logging
import threading
from collections.abc import Callable
from typing import TypeVar

import psycopg
from sqlalchemy import Text, bindparam, func, select

from orchestrator import read_timeouts
from orchestrator.backoff import Backoff
from orchestrator.clock import steady
from orchestrator.errors import StoreError, Unanswered, Unreachable
from orchestrator.events.envelope import NewRecord, Record
from orchestrator.store.postgres import backend_processes, errors, pipeline
from orchestrator.store.postgres.backend_processes import Backend
from orchestrator.store.postgres.connect import BackgroundConnector, ConnectionFactory
from orchestrator.store.postgres.connection import PipelinedConnection
from orchestrator.store.postgres.errors import NoAnswer, StillCommitting
from orchestrator.store.statement_builders import Statement, constant
from orchestrator.store.tables import EVENTS

T = TypeVar("T")

logger = logging.getLogger("orchestrator")

# How long a call waits for PostgreSQL to accept a connection again, and how long it pauses between tries.
RECONNECT_S = 5.0
_RETRY_S = 0.1
# A call gives up after losing this many connections, even though PostgreSQL accepts new ones.
_MAX_LOSSES = 5
# After a timeout the next try may take twice as long, or this many times as long if PostgreSQL was working.
_SLOW_WORK_FACTOR = 12
_LONGEST_ANSWER_S = 3_600
# How long the lookup of a lost commit waits: for PostgreSQL to come back, for a commit that waits for the
# disk or a standby, and for a backend that was told to exit. All the writes of this process wait meanwhile.
_LOOKUP_OUTAGE_S = 60.0
_LOOKUP_COMMITTING_S = 10.0
_LOOKUP_TERMINATING_S = 2.0

_FIND_EVENT = Statement(
    select(EVENTS.c.position).where(
        EVENTS.c.stream == bindparam("stream"),
        EVENTS.c.version == bindparam("version"),
        func.encode(EVENTS.c.hash, constant("hex")) == bindparam("hash", type_=Text),
    )
)


def _reconnect_backoff(timeout_s: float) -> Backoff:
    return Backoff(timeout_s, shortest_s=_RETRY_S, longest_s=_RETRY_S)


class _CallRetries:
    """This class counts one database call's connection failures, and decides whether and when to retry."""

    def __init__(self, outage_began_at: float | None) -> None:
        self.are_exhausted = False
        # The first failure may be an idle connection that was closed long ago. The call then gets a new one
        # at once, even if its caller is out of time.
        self.is_stale_connection = False
        self._outage_began_at = outage_began_at
        self._backoff: Backoff | None = None
        self._connections_lost = 0
        self._answer_timeout_s = pipeline.ANSWER_S
        self._has_timed_out = False

    def record_failure(self, error: psycopg.Error, *, had_connection: bool) -> None:
        if had_connection:
            self._connections_lost += 1
            self._backoff, self._has_timed_out = _reconnect_backoff(RECONNECT_S), isinstance(error, NoAnswer)
            self.are_exhausted = self._connections_lost >= _MAX_LOSSES
        else:
            if self._backoff is None:
                # The time that earlier calls have spent on the same outage counts too.
                spent_s = steady() - self._outage_began_at if self._outage_began_at else 0
                self._backoff = _reconnect_backoff(RECONNECT_S - spent_s)
            self.are_exhausted = self._backoff.has_expired
        self.is_stale_connection = had_connection and self._connections_lost == 1 and not self._has_timed_out

    def pause(self) -> None:
        if self._backoff is not None and not self.is_stale_connection:
            self._backoff.pause()

    def next_answer_timeout_s(self, *, was_slow: bool) -> float:
        """Returns how long the next try waits for PostgreSQL, which grows after each timeout."""
        if self._has_timed_out:
            factor = _SLOW_WORK_FACTOR if was_slow else 2
            self._answer_timeout_s = min(self._answer_timeout_s * factor, _LONGEST_ANSWER_S)
        return self._answer_timeout_s


class ReconnectingConnection:
    """This class runs one call at a time on a connection, and retries on a new one if the connection is lost.

    Unless `keep_open` is true, the connection is closed after each call.
    """

    def __init__(self, factory: ConnectionFactory, name: str, *, keep_open: bool = True) -> None:
        self.connections_made = 0
        # How many connections were lost since PostgreSQL last answered, and when, by the steady clock, the
        # first of them was lost.
        self.losses = 0
        self.lost_at: float | None = None
        self._keep_open = keep_open
        self._lock = threading.Lock()
        self._factory = factory
        self._name = name
        self._connection: PipelinedConnection | None = None
        self._connector = BackgroundConnector(factory.dialer.dial)
        self._connected_at = 0.0
        # The key of a transaction whose connection was lost, and which PostgreSQL may still have open.
        self._abandoned_key: int | None = None
        # Whether PostgreSQL was still working on that transaction when we terminated it.
        self._was_slow = False
        # When a call last gave up, and the error that made it.
        self._gave_up_at = 0.0
        self._gave_up_for: psycopg.Error | None = None

    def open(self) -> None:
        """Makes one try at connecting, and raises `StoreError` if that fails."""
        try:
            self._connect_if_needed()
        except psycopg.Error as error:
            raise errors.explain(error, self._name) from error

    def run(
        self,
        attempt: Callable[[PipelinedConnection], T],
        deadline: float | None = None,
        began: float | None = None,
    ) -> T:
        """Calls `attempt` with the connection. If the connection is lost, reconnects and calls it again.

        `began` is when the caller began to wait for this connection, if that was earlier than now.
        """
        began = began or steady()
        wait_s = -1 if deadline is None else read_timeouts.limit_wait(threading.TIMEOUT_MAX, deadline)
        if not self._lock.acquire(timeout=wait_s):
            raise Unanswered(f"The database {self._name} has not answered in time.")
        try:
            if self._gave_up_for is not None and self._gave_up_at > began:
                # The calls that queued behind a call that gave up fail too, instead of each waiting in turn.
                raise errors.explain(self._gave_up_for, self._name, Unreachable)
            return self._run_with_retries(attempt, deadline)
        finally:
            if not self._keep_open:
                self._disconnect()
            self._lock.release()

    def was_committed(
        self, event: NewRecord | Record, error: psycopg.Error, begin: Callable[[PipelinedConnection], None]
    ) -> bool:
        """Returns whether a commit succeeded although its connection was lost. Call it from within `run`.

        This waits until the lost transaction has ended, and then looks in the log for `event`, the last event
        that the transaction appended. `begin` starts the transaction for that lookup. Raises `Unreachable` if
        the outcome cannot be learned in time.
        """
        backoff = _reconnect_backoff(_LOOKUP_OUTAGE_S)
        self._record_loss(error)
        while not backoff.has_expired:
            is_found = False
            try:
                backend = self._terminate_abandoned(connection := self._connect_if_needed())
                if backend.state == "ended":
                    begin(connection)
                    is_found = bool(
                        connection.rows(
                            _FIND_EVENT, stream=event.stream, version=event.version, hash=event.hash.hex()
                        )
                    )
                    if is_found:
                        connection.make_reads_durable()
                    connection.commit()
                    return is_found
                if backend.state == "committing":
                    error = StillCommitting(awaits_standby=backend.awaits_standby)
                    backoff.expire_within(_LOOKUP_COMMITTING_S)
                else:
                    backoff.expire_within(_LOOKUP_TERMINATING_S)
            except psycopg.Error as failure:
                self._record_loss(failure)
                if is_found and isinstance(failure, NoAnswer):
                    error = psycopg.OperationalError("no synchronous standby or disk has confirmed it")
                    break
            backoff.pause()
        raise Unreachable(
            f"The database {self._name} failed during a commit ({errors.cause(error)}), which may or may not "
            "have been stored. Send the same command again; a start needs the same id."
        ) from error

    def close(self) -> None:
        with self._lock:
            self._disconnect()
            self._connector.close()

    def _run_with_retries(self, attempt: Callable[[PipelinedConnection], T], deadline: float | None) -> T:
        """Calls `attempt`, and reconnects and retries whenever the connection is lost, within limits.

        There is no retry if no connection has ever succeeded, since the URL may be wrong.
        """
        retries = _CallRetries(self.lost_at)
        while True:
            connection, is_lost = None, False
            try:
                connection = self._ready_connection(deadline)
                connection.pipeline.answer_timeout_s = retries.next_answer_timeout_s(was_slow=self._was_slow)
                self._was_slow = False
                result = attempt(connection)
                if self.lost_at is not None:
                    logger.info("The database %s answers again.", self._name)
                return result
            except psycopg.Error as error:
                if self._factory.info is not None and not errors.is_contention(error):
                    is_lost = (
                        connection is None
                        or connection.pipeline.is_broken
                        or errors.is_connection_loss(error)
                    )
                if not is_lost:
                    kind = Unanswered if read_timeouts.has_passed(deadline) else StoreError
                    raise errors.explain(error, self._name, kind) from error
                # If the connection has been replaced, `was_committed` has already recorded its loss.
                if connection is None or connection is self._connection:
                    self._record_loss(error)
                retries.record_failure(error, had_connection=connection is not None)
                if read_timeouts.has_passed(deadline) and not retries.is_stale_connection:
                    raise errors.explain(error, self._name, Unanswered) from error
                retries.pause()
                if retries.are_exhausted:
                    self._gave_up_at, self._gave_up_for = steady(), error
                    raise errors.explain(error, self._name, Unreachable) from error
            finally:
                if not is_lost:
                    self.losses, self.lost_at = 0, None

    def _ready_connection(self, deadline: float | None) -> PipelinedConnection:
        """Returns the connection, after terminating any transaction that a lost connection has left open."""
        connection = self._connect_if_needed(deadline)
        if (backend := self._terminate_abandoned(connection)).state == "committing":
            raise StillCommitting(awaits_standby=backend.awaits_standby)
        self._abandoned_key = None
        return connection

    def _connect_if_needed(self, deadline: float | None = None) -> PipelinedConnection:
        """Returns the current connection, after replacing it if it is missing, broken or suspect.

        It is suspect if any connection of this process has timed out since this connection was opened.
        """
        current = self._connection
        last_timeout_at = self._factory.watchdog.last_timeout_at
        if current is None or current.pipeline.is_broken or self._connected_at < last_timeout_at:
            self._disconnect()
            self._connected_at = steady()
            self._connection = current = self._factory.prepare(self._connector.connect(deadline), deadline)
            self.connections_made += 1
        current.pipeline.answer_timeout_s, current.pipeline.deadline = pipeline.ANSWER_S, deadline
        return current

    def _terminate_abandoned(self, connection: PipelinedConnection) -> Backend:
        """Terminates the transaction that a lost connection has left open, unless it is committing.

        Returns the state in which the transaction's PostgreSQL backend was found.
        """
        if self._abandoned_key is None:
            return Backend("ended")
        backend = backend_processes.find(connection.pipeline, self._abandoned_key)
        if backend.state == "ended":
            self._abandoned_key = None
        elif backend.state != "committing":
            self._was_slow |= backend.state == "working"
            backend_processes.terminate(connection.pipeline, self._abandoned_key)
        return backend

    def _record_loss(self, error: psycopg.Error) -> None:
        if not isinstance(error, StillCommitting):
            self.losses += self._connection is not None
            if isinstance(error, NoAnswer):
                self._factory.watchdog.last_timeout_at = steady()
            self._disconnect()
        if self.lost_at is None:
            self.lost_at = steady()
            logger.warning("Connecting to the database %s again: %s.", self._name, errors.cause(error))

    def _disconnect(self) -> None:
        if (connection := self._connection) is not None:
            connection.pipeline.close()
            if connection.may_be_in_transaction:
                self._abandoned_key = connection.key
        self._connection = None
