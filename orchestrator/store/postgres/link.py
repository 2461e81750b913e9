"""One connection, for one thread at a time, that is made again when it is lost."""

import logging
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import psycopg

from orchestrator.clock import steady
from orchestrator.errors import StoreError
from orchestrator.store.database import Unreachable
from orchestrator.store.postgres import failures
from orchestrator.store.postgres.connection import OwnConnection
from orchestrator.store.postgres.server import Server

T = TypeVar("T")

logger = logging.getLogger("orchestrator")

# How long a call waits for a server that has gone away.
RECONNECT_S = 5.0
RETRY_S = 0.1


class Link:
    def __init__(self, server: Server, name: str) -> None:
        self.lock = threading.Lock()
        # How many connections were made, and how many were lost since the server last answered.
        self.made = 0
        self.losses = 0
        # When, by the steady clock, the first of those was lost.
        self.lost_at: float | None = None
        self._server = server
        self._name = name
        self._connection: OwnConnection | None = None

    def get(self) -> OwnConnection:
        if self._connection is None or self._connection.wire.is_broken:
            self.close()
            self._connection = self._server.connect()
            self.made += 1
        return self._connection

    def persist(self, attempt: Callable[[OwnConnection], T]) -> T:
        """With `lock` held. A server that has never answered is not waited for: its URL may be wrong."""
        while True:
            used, lost = None, False
            try:
                return attempt(used := self.get())
            except psycopg.Error as error:
                if self._server.facts is not None and not failures.is_contention(error):
                    lost = used is None or used.wire.is_broken or failures.is_loss(error)
                if not lost:
                    raise failures.explain(error, self._name) from error
                self._note_loss(error)
            finally:
                if not lost:
                    self.losses, self.lost_at = 0, None

    def close(self) -> None:
        if self._connection is not None:
            self._connection.wire.close()
        self._connection = None

    def _note_loss(self, error: psycopg.Error) -> None:
        self.losses += self._connection is not None
        self.close()
        if self.lost_at is None:
            self.lost_at = steady()
            logger.warning("Connecting to the database %s again: %s.", self._name, failures.cause(error))
            return
        time.sleep(RETRY_S)
        # All callers share one deadline, so that those who queue here do not each wait in turn.
        if steady() - self.lost_at > RECONNECT_S:
            raise failures.explain(error, self._name, Unreachable) from error


def in_doubt(name: str, error: psycopg.Error) -> StoreError:
    return Unreachable(
        f"The database {name} went away during a commit ({failures.cause(error)}), which may or may not have "
        "been stored. Send the same command again; a start needs the same id."
    )
