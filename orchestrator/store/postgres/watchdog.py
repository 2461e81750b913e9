"""This module detects a lost connection in a transaction that runs through SQLAlchemy, and aborts the wait.

SQLAlchemy's drivers wait for PostgreSQL with no timeout, and a user's statement may rightly take any time. So
when a statement is slow, the watchdog asks on another connection whether PostgreSQL is really working on it.
"""

import logging
import math
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, Literal

import psycopg
from psycopg.pq import TransactionStatus

from orchestrator.clock import steady
from orchestrator.errors import OrchestratorError
from orchestrator.store.connection_pool import PrivatePool
from orchestrator.store.postgres import backend_processes, errors
from orchestrator.store.postgres.pipeline import ANSWER_S, Pipeline

logger = logging.getLogger("orchestrator")

_TICK_S = 0.25
_CHECK_EVERY_S = 2.5
# The connection is lost if we wait for PostgreSQL while its backend has been in this state for this long.
_LOST_AFTER_S = {"idle": 2.0, "transferring": 600.0}
# The connection is also lost if, for this long, PostgreSQL accepts new connections and answers on none.
_UNKNOWN_S = 60.0

ConnectionState = Literal["connecting", "connected", "lost"]
Activity = Literal[
    # The user's code is running. It may be reading a COPY slowly, which libpq reports as a wait for
    # PostgreSQL.
    "user code",
    # A statement or the commit is running, and may take any time.
    "statement",
    # One of the orchestrator's own statements is running. If it takes long, the backend is frozen.
    "brief statement",
]


class DriverControl:
    """This class lets the watchdog thread inspect and abort a database connection that another thread uses.

    Subclasses do so for particular drivers. This base class does nothing, and is used for pg8000 and while
    there is no connection.
    """

    can_ping = False

    def is_waiting(self) -> bool:
        """Returns whether the driver is waiting for PostgreSQL."""
        return False

    def ping(self) -> None:
        """Sends a trivial statement, so that PostgreSQL does not end the transaction for being idle."""

    def abort(self) -> None:
        """Breaks the connection, so that the call which waits on it raises."""

    def close(self) -> None:
        """Releases this object's resources. The connection itself stays open."""


class LibpqControl(DriverControl):
    """This class lets the watchdog thread inspect, ping and abort a psycopg or psycopg2 connection.

    An async connection cannot be pinged, since threads may not share it.
    """

    def __init__(self, raw: Any, *, is_async: bool = False) -> None:
        self.can_ping = not is_async
        self._raw = raw
        # This is a duplicate descriptor, since the driver's own may be closed and reused for another socket.
        self._socket = socket.fromfd(raw.fileno(), socket.AF_INET, socket.SOCK_STREAM)

    def is_waiting(self) -> bool:
        return not self._raw.closed and self._raw.info.transaction_status == TransactionStatus.ACTIVE

    def ping(self) -> None:
        # In a failed transaction this raises, but still resets PostgreSQL's idle timer.
        with suppress(Exception):
            if self._raw.info.transaction_status != TransactionStatus.IDLE:
                with self._raw.cursor() as cursor:
                    cursor.execute("SELECT 1")

    def abort(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()


class AsyncpgControl(DriverControl):
    """This class lets the watchdog thread inspect and abort an asyncpg connection, through its event loop."""

    def __init__(self, raw: Any, pool: PrivatePool) -> None:
        self._raw = raw
        self._pool = pool

    def is_waiting(self) -> bool:
        return self._pool.is_waiting

    def abort(self) -> None:
        self._pool.call_soon(self._raw.terminate)


class WatchedTransaction:
    """This class holds the state that a transaction shares with the thread that watches its connection."""

    def __init__(self) -> None:
        # The key by which another connection finds the transaction. See `backend_processes.py`.
        self.key = backend_processes.new_key()
        self.control = DriverControl()
        self.connection_state: ConnectionState = "connecting"
        self.activity: Activity = "statement"
        self.ended = threading.Event()
        self.pinged_at = 0.0
        self._ping_interval_s: float | None = None
        self._ping_lock = threading.Lock()

    def set_control(self, control: DriverControl) -> None:
        earlier, self.control = self.control, control
        earlier.close()

    def has_lost_connection(self, error: BaseException) -> bool:
        """Returns whether a transaction that raised `error` lost its connection or found the server down."""
        if self.connection_state == "connecting":
            return errors.is_outage(error)
        return self.connection_state == "lost"

    def ping_every(self, seconds: float | None) -> None:
        """Sets how often to ping the idle transaction, which keeps PostgreSQL from ending it.

        Pass None to stop the pings before the commit, or a later ping would open a new transaction.
        """
        with self._ping_lock:
            self._ping_interval_s = seconds

    def ping_if_due(self) -> None:
        """Pings the idle transaction if a ping is due. It uses a new thread, since the ping may hang."""
        if (interval_s := self._ping_interval_s) is not None and steady() - self.pinged_at >= interval_s:
            self.pinged_at = steady()
            threading.Thread(target=self._ping, name="orchestrator-ping", daemon=True).start()

    def _ping(self) -> None:
        with self._ping_lock:
            if self._ping_interval_s is not None:
                self.control.ping()


class Watchdog:
    """The watchdog runs a thread for each watched transaction, and aborts a connection that has gone dead."""

    def __init__(self, connect: Callable[[], Pipeline], name: str) -> None:
        # When any connection of this process last stopped answering. Older connections are then suspect too.
        self.last_timeout_at = -math.inf
        self._connect = connect
        self._name = name
        # The checks take turns, so that the watchdog adds at most one connection.
        self._check_lock = threading.Lock()

    @contextmanager
    def watching(self, transaction: WatchedTransaction) -> Iterator[None]:
        """Watches a transaction until the block ends, and aborts its connection if that goes dead."""
        transaction.pinged_at = steady()
        threading.Thread(
            target=self._watch, args=(transaction,), name="orchestrator-watchdog", daemon=True
        ).start()
        try:
            yield
        finally:
            transaction.ended.set()
            transaction.set_control(DriverControl())

    def _watch(self, transaction: WatchedTransaction) -> None:
        checked_at = answered_at = steady()
        control, known_timeout_at = transaction.control, self.last_timeout_at
        # One check only makes the connection suspect, since the statement's answer may have been on its way.
        is_suspect = False
        while not transaction.ended.wait(_TICK_S):
            if control is not transaction.control or not control.is_waiting():
                checked_at = answered_at = steady()
                control, is_suspect = transaction.control, False
                transaction.ping_if_due()
            elif (
                is_suspect
                or known_timeout_at != self.last_timeout_at
                or steady() - checked_at >= _CHECK_EVERY_S
            ):
                known_timeout_at = self.last_timeout_at
                is_lost = self._is_lost(transaction, terminate_if_lost=is_suspect)
                checked_at = steady()
                if is_lost is None:
                    is_lost = checked_at - answered_at > _UNKNOWN_S
                else:
                    answered_at = checked_at
                if is_lost and is_suspect and control is transaction.control:
                    logger.warning("A transaction in %s gets no answer, and is given up.", self._name)
                    self.last_timeout_at = steady()
                    transaction.connection_state = "lost"
                    control.abort()
                    is_suspect = False
                else:
                    is_suspect = is_lost

    def _is_lost(self, transaction: WatchedTransaction, *, terminate_if_lost: bool) -> bool | None:
        """Asks PostgreSQL, on a new connection, whether a transaction's own connection has been lost.

        Returns None if the new connection gets no answer either.
        """
        try:
            with self._check_lock, closing(self._connect()) as pipeline:
                backend, activity = backend_processes.find(pipeline, transaction.key), transaction.activity
                limits = _LOST_AFTER_S | ({"working": ANSWER_S} if activity == "brief statement" else {})
                is_lost = backend.state == "ended" or (
                    activity != "user code" and backend.seconds >= limits.get(backend.state, math.inf)
                )
                if is_lost and terminate_if_lost:
                    backend_processes.terminate(pipeline, transaction.key)
                return is_lost
        except errors.NoAnswer:
            return None
        except (psycopg.Error, OrchestratorError) as error:
            return errors.is_unreachable(error)
