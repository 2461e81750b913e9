"""Watches a transaction that runs through SQLAlchemy, whose drivers wait for the server without a deadline.

Its statements may take any time. So when one is slow, the server is asked on another connection whether it is
really working on it.
"""

import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from orchestrator.clock import steady
from orchestrator.errors import OrchestratorError
from orchestrator.store.postgres import failures, transactions
from orchestrator.store.postgres.wire import Wire
from orchestrator.store.private_pool import PrivatePool

logger = logging.getLogger("orchestrator")

_TICK_S = 0.25
_ASK_EVERY_S = 2.5
# The connection is lost if the server has been in this state for so long, while we wait for it.
_LOST_AFTER_S = {"over": 0.0, "idle": 2.0, "transferring": 600.0}


class Driver:
    """What another thread can do with a connection. This one, for pg8000, allows nothing."""

    can_ping = False

    def is_waiting(self) -> bool:
        return False

    def ping(self) -> None:
        """Shows the server that the transaction's process is alive."""

    def cut(self) -> None:
        """Makes the call that is waiting raise."""

    def close(self) -> None:
        """Leaves the connection itself open."""


class Libpq(Driver):
    """Both psycopg and psycopg2 let threads share a connection, unless it is async."""

    def __init__(self, raw: Any, *, is_async: bool = False) -> None:
        self.can_ping = not is_async
        self._raw = raw
        # A copy, whose number cannot come to mean another socket once the driver has closed its own.
        self._socket = socket.fromfd(raw.fileno(), socket.AF_INET, socket.SOCK_STREAM)

    def is_waiting(self) -> bool:
        return bool(self._raw.info.transaction_status == TransactionStatus.ACTIVE)

    def ping(self) -> None:
        # In a failed transaction this raises, and the server has still heard from us.
        with suppress(Exception):
            if self._raw.info.transaction_status != TransactionStatus.IDLE:
                with self._raw.cursor() as cursor:
                    cursor.execute("SELECT 1")

    def cut(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()


class Asyncpg(Driver):
    def __init__(self, raw: Any, pool: PrivatePool) -> None:
        self._raw = raw
        self._pool = pool

    def is_waiting(self) -> bool:
        return self._pool.is_waiting

    def cut(self) -> None:
        self._pool.call_soon(self._raw.terminate)


class Watchdog:
    def __init__(self, connect: Callable[[], Wire], name: str) -> None:
        self._connect = connect
        self._name = name
        # So that it adds one connection at most.
        self._asking = threading.Lock()

    @contextmanager
    def watching(self, driver: Driver, key: int, ping_s: float | None = None) -> Iterator[Callable[[], None]]:
        """Watches the transaction with this key. Gives a function that stops its pings, before it ends."""
        watch = _Watch(driver, ping_s)
        threading.Thread(
            target=self._watch, args=(watch, key), name="orchestrator-watchdog", daemon=True
        ).start()
        try:
            yield watch.stop_pings
        finally:
            watch.stop_pings()
            watch.over.set()
            driver.close()

    def _watch(self, watch: "_Watch", key: int) -> None:
        ask_at, doubts = steady() + _ASK_EVERY_S, 0
        while not watch.over.wait(_TICK_S):
            if not watch.driver.is_waiting():
                ask_at, doubts = steady() + _ASK_EVERY_S, 0
                watch.ping_if_due()
            elif steady() >= ask_at:
                # Asked twice, since the answer may have been on its way.
                doubts = doubts + 1 if self._seems_lost(key, ending=doubts > 0) else 0
                ask_at = steady() + (_TICK_S if doubts else _ASK_EVERY_S)
                if doubts > 1 and not watch.over.is_set():
                    logger.warning(
                        "A transaction in the database %s gets no answer, and is given up.", self._name
                    )
                    watch.driver.cut()
                    return

    def _seems_lost(self, key: int, *, ending: bool) -> bool:
        try:
            with self._asking, closing(self._connect()) as wire:
                found = transactions.find(wire, key)
                is_lost = found.seconds >= _LOST_AFTER_S.get(found.state, float("inf"))
                if is_lost and ending:
                    transactions.end(wire, key)
                return is_lost
        except (psycopg.Error, OrchestratorError) as error:
            return failures.is_silence(error)


class _Watch:
    def __init__(self, driver: Driver, ping_s: float | None) -> None:
        self.driver = driver
        self.over = threading.Event()
        self._ping_s = ping_s
        self._pinged_at = steady()
        self._pinging = threading.Lock()

    def ping_if_due(self) -> None:
        """In a thread of its own, since a ping too may get no answer."""
        if (every_s := self._ping_s) is not None and steady() - self._pinged_at >= every_s:
            self._pinged_at = steady()
            threading.Thread(target=self._ping, name="orchestrator-ping", daemon=True).start()

    def stop_pings(self) -> None:
        """One that came after the commit would open a new transaction."""
        with self._pinging:
            self._ping_s = None

    def _ping(self) -> None:
        with self._pinging:
            if self._ping_s is not None:
                self.driver.ping()
