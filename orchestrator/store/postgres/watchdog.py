"""Watches a transaction that runs through SQLAlchemy, whose drivers wait for the server without a deadline.

Its statements may take any time. So when one is slow, the server is asked on another connection whether it is
really working on it.
"""

import logging
import math
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from orchestrator.clock import steady
from orchestrator.errors import OrchestratorError
from orchestrator.store.postgres import backends, errors
from orchestrator.store.postgres.pipeline import ANSWER_S, Pipeline, Silent
from orchestrator.store.private_pool import PrivatePool

logger = logging.getLogger("orchestrator")

_TICK_S = 0.25
_ASK_EVERY_S = 2.5
# The connection is lost if the server has been in this state for so long, while we wait for it.
_LOST_AFTER_S = {"idle": 2.0, "transferring": 600.0}
# The same if the server takes connections, and answers on none.
_UNKNOWN_S = 60.0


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
        """Releases what watching needed. The connection itself stays open."""


class Libpq(Driver):
    """A connection of psycopg or psycopg2. Threads may share one, unless it is async."""

    def __init__(self, raw: Any, *, is_async: bool = False) -> None:
        self.can_ping = not is_async
        self._raw = raw
        # A copy, whose number cannot come to mean another socket once the driver has closed its own.
        self._socket = socket.fromfd(raw.fileno(), socket.AF_INET, socket.SOCK_STREAM)

    def is_waiting(self) -> bool:
        return not self._raw.closed and self._raw.info.transaction_status == TransactionStatus.ACTIVE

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


class WatchedTransaction:
    """What the watchdog knows of one transaction. The transaction's thread keeps the flags current."""

    def __init__(self) -> None:
        self.key = backends.new_key()
        self.driver = Driver()
        # While this is false the user may be reading a COPY at leisure, which looks like waiting to libpq.
        self.is_in_call = True
        # The statement is a brief one of ours, so a server that is long at work on it is taken to be frozen.
        self.is_brief = False
        self.was_cut = False
        self.over = threading.Event()
        self._ping_s: float | None = None
        self._pinged_at = steady()
        self._pinging = threading.Lock()

    def use(self, driver: Driver) -> None:
        earlier, self.driver = self.driver, driver
        earlier.close()

    def ping_every(self, seconds: float | None) -> None:
        """Sets how often to ping. Give None before the commit, or a later one opens a transaction."""
        with self._pinging:
            self._ping_s = seconds

    def ping_if_due(self) -> None:
        """Sends a ping that is due from a new thread, since a ping too may get no answer."""
        if (every_s := self._ping_s) is not None and steady() - self._pinged_at >= every_s:
            self._pinged_at = steady()
            threading.Thread(target=self._ping, name="orchestrator-ping", daemon=True).start()

    def _ping(self) -> None:
        with self._pinging:
            if self._ping_s is not None:
                self.driver.ping()


class Watchdog:
    def __init__(self, connect: Callable[[], Pipeline], name: str) -> None:
        # When a connection of this process last stopped answering. Older ones are then in doubt too.
        self.silent_at = -math.inf
        self._connect = connect
        self._name = name
        # So that it adds one connection at most.
        self._asking = threading.Lock()

    @contextmanager
    def watching(self) -> Iterator[WatchedTransaction]:
        watch = WatchedTransaction()
        threading.Thread(target=self._watch, args=(watch,), name="orchestrator-watchdog", daemon=True).start()
        try:
            yield watch
        finally:
            watch.over.set()
            watch.use(Driver())

    def _watch(self, watch: WatchedTransaction) -> None:
        asked_at = answered_at = steady()
        driver, doubts, silent_at = watch.driver, 0, self.silent_at
        while not watch.over.wait(_TICK_S):
            if driver is not watch.driver or not driver.is_waiting():
                asked_at = answered_at = steady()
                driver, doubts = watch.driver, 0
                watch.ping_if_due()
            elif doubts or silent_at != self.silent_at or steady() - asked_at >= _ASK_EVERY_S:
                silent_at, is_lost = self.silent_at, self._is_lost(watch, ending=doubts > 0)
                asked_at = steady()
                if is_lost is None:
                    is_lost = asked_at - answered_at > _UNKNOWN_S
                else:
                    answered_at = asked_at
                # It is asked twice, since the statement's answer may have been on its way.
                doubts = doubts + 1 if is_lost else 0
                if doubts > 1 and driver is watch.driver:
                    logger.warning("A transaction in %s gets no answer, and is given up.", self._name)
                    self.silent_at = steady()
                    watch.was_cut = True
                    driver.cut()
                    doubts = 0

    def _is_lost(self, watch: WatchedTransaction, *, ending: bool) -> bool | None:
        """Asks the server whether the connection is lost. Gives None if that gets no answer either."""
        try:
            with self._asking, closing(self._connect()) as wire:
                found = backends.find(wire, watch.key)
                limits = _LOST_AFTER_S | ({"working": ANSWER_S} if watch.is_brief else {})
                is_lost = found.state == "over" or (
                    watch.is_in_call and found.seconds >= limits.get(found.state, math.inf)
                )
                if is_lost and ending:
                    backends.end(wire, watch.key)
                return is_lost
        except Silent:
            return None
        except (psycopg.Error, OrchestratorError) as error:
            return errors.is_unreachable(error)
