"""This module keeps a few PostgreSQL connections, so that one slow call does not delay all the others."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from orchestrator import read_timeouts
from orchestrator.clock import steady
from orchestrator.errors import OrchestratorError, Unanswered
from orchestrator.store.postgres.connect import ConnectionFactory
from orchestrator.store.postgres.connection import PipelinedConnection
from orchestrator.store.postgres.reconnect import ReconnectingConnection

T = TypeVar("T")

# Another connection is opened once a call has waited this long for a free one.
_GROW_AFTER_S = 0.005
# After a failure to open another connection, the pool makes do with those that it has for this long.
_GROW_AGAIN_S = 30.0
# A further connection is closed once the pool has had no use for it for this long.
LINGER_S = 10.0


class ConnectionPool:
    """A `ConnectionPool` begins with one connection, and opens more only when calls compete for it.

    A thread opens each further connection. So if PostgreSQL has none to spare, no caller waits or fails. The
    same thread closes a connection again once the calls no longer overlap.
    """

    def __init__(self, factory: ConnectionFactory, name: str, max_size: int) -> None:
        self._factory = factory
        self._name = name
        self._max_size = max_size
        # The lock guards the fields below. It is reentrant so that a call can grow the pool while it waits.
        self._lock = threading.RLock()
        self._freed = threading.Condition(self._lock)
        self._all = [ReconnectingConnection(factory, name)]
        self._free = self._all[:]
        self._grow_after = 0.0
        # When a call last took the pool's only free connection.
        self._exhausted_at = 0.0
        self._closed = threading.Event()
        self._made_by_removed = 0

    @property
    def size(self) -> int:
        return len(self._all)

    @property
    def connections_made(self) -> int:
        """How many times the pool has connected to PostgreSQL, including each reconnection."""
        with self._lock:
            return self._made_by_removed + sum(each.connections_made for each in self._all)

    def run(
        self,
        attempt: Callable[[ReconnectingConnection, PipelinedConnection], T],
        deadline: float | None = None,
    ) -> T:
        """Calls `attempt` with a free connection. If that is lost, reconnects and calls `attempt` again."""
        began = steady()
        borrowed = self._borrow(deadline)
        try:
            return borrowed.run(lambda connection: attempt(borrowed, connection), deadline, began)
        finally:
            self._give_back(borrowed)

    def grow(self) -> None:
        """Begins to open one more connection, unless the pool is full or has lately failed to open one."""
        with self._lock:
            if self.size < self._max_size and steady() >= self._grow_after and self._factory.info:
                self._grow_after = steady() + _GROW_AGAIN_S
                thread = threading.Thread(
                    target=self._provide_another, args=(self._closed,), name="orchestrator-pool", daemon=True
                )
                # No thread can start while Python exits, or when the process has too many.
                with suppress(RuntimeError):
                    thread.start()

    def close(self) -> None:
        """Closes the connections, after any calls that are using them."""
        with self._lock:
            self._closed.set()
            self._closed = threading.Event()
        for connection in self._all:
            connection.close()

    def _borrow(self, deadline: float | None) -> ReconnectingConnection:
        with self._lock:
            if not (self._free or self._freed.wait_for(lambda: self._free, _GROW_AFTER_S)):
                self.grow()
                while not self._freed.wait_for(
                    lambda: self._free, read_timeouts.limit_wait(_GROW_AGAIN_S, deadline)
                ):
                    if read_timeouts.has_passed(deadline):
                        raise Unanswered(f"The database {self._name} has not answered in time.")
                    self.grow()
            if len(self._free) == 1:
                self._exhausted_at = steady()
            return self._free.pop()

    def _give_back(self, connection: ReconnectingConnection) -> None:
        with self._lock:
            self._free.append(connection)
            self._freed.notify()

    def _provide_another(self, closed: threading.Event) -> None:
        """Adds a connection to the pool, and removes one again when it is no longer needed."""
        connection = ReconnectingConnection(self._factory, self._name)
        try:
            connection.open()
        except OrchestratorError:
            connection.close()
            return
        with self._lock:
            self._all, self._grow_after, self._exhausted_at = [*self._all, connection], 0.0, steady()
        self._give_back(connection)
        while not closed.wait(LINGER_S / 2) and steady() - self._exhausted_at < LINGER_S:
            pass
        while not self._remove_if_free(connection):
            time.sleep(_GROW_AFTER_S)
        connection.close()

    def _remove_if_free(self, connection: ReconnectingConnection) -> bool:
        with self._lock:
            if connection not in self._free:
                return False
            self._free.remove(connection)
            self._all = [each for each in self._all if each is not connection]
            self._made_by_removed += connection.connections_made
            return True
