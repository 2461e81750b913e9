"""This module keeps a few PostgreSQL connections, so that one slow call does not delay all the others."""

import queue
import threading
from collections.abc import Callable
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


class ConnectionPool:
    """A `ConnectionPool` begins with one connection, and opens more only when calls compete for it.

    A thread opens each further connection. So if PostgreSQL has none to spare, no caller waits or fails.
    """

    def __init__(self, factory: ConnectionFactory, name: str, max_size: int) -> None:
        self._factory = factory
        self._name = name
        self._max_size = max_size
        self._lock = threading.Lock()
        self._all = [ReconnectingConnection(factory, name)]
        self._free: queue.LifoQueue[ReconnectingConnection] = queue.LifoQueue()
        self._free.put(self._all[0])
        self._grow_after = 0.0
        self._times_closed = 0

    @property
    def size(self) -> int:
        return len(self._all)

    @property
    def connections_made(self) -> int:
        """How many times the pool has connected to PostgreSQL, including each reconnection."""
        return sum(each.connections_made for each in self._all)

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
            self._free.put(borrowed)

    def grow(self) -> None:
        """Begins to open one more connection, unless the pool is full or has lately failed to open one."""
        with self._lock:
            if self.size < self._max_size and steady() >= self._grow_after and self._factory.info:
                self._grow_after = steady() + _GROW_AGAIN_S
                threading.Thread(
                    target=self._open_another,
                    args=(self._times_closed,),
                    name="orchestrator-connect",
                    daemon=True,
                ).start()

    def close(self) -> None:
        """Closes the connections, after any calls that are using them."""
        with self._lock:
            self._times_closed += 1
        for connection in self._all:
            connection.close()

    def _borrow(self, deadline: float | None) -> ReconnectingConnection:
        try:
            return self._free.get(timeout=_GROW_AFTER_S)
        except queue.Empty:
            self.grow()
        try:
            return self._free.get(timeout=read_timeouts.limit_wait(threading.TIMEOUT_MAX, deadline))
        except queue.Empty:
            raise Unanswered(f"The database {self._name} has not answered in time.") from None

    def _open_another(self, times_closed: int) -> None:
        connection = ReconnectingConnection(self._factory, self._name)
        try:
            connection.open()
        except OrchestratorError:
            connection.close()
            return
        with self._lock:
            self._grow_after = 0.0
            if self._times_closed != times_closed:
                connection.close()
                return
            self._all = [*self._all, connection]
        self._free.put(connection)
