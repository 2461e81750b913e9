"""A PostgreSQL database, with one connection that writes, one that reads and one that listens.

A fourth is open for the length of a write that is kept apart from the group commit. Steps that use
`ctx.transaction` share a small pool.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

import psycopg
import sqlalchemy
from sqlalchemy import URL, Engine

from orchestrator import deadlines
from orchestrator.clock import now_us, steady
from orchestrator.errors import OrchestratorError
from orchestrator.store import schema
from orchestrator.store.connection import Connection, Topic
from orchestrator.store.database import BLOCKING_S, Blocker, Database, Finding
from orchestrator.store.postgres import begin, blockers, errors, health, sql
from orchestrator.store.postgres.caller_session import CallerSessions
from orchestrator.store.postgres.connection import PipelinedConnection
from orchestrator.store.postgres.listener import NOTIFY, Listener, channel
from orchestrator.store.postgres.lost_commits import was_stored
from orchestrator.store.postgres.pipeline import Pipeline
from orchestrator.store.postgres.reconnect import ReconnectingConnection
from orchestrator.store.postgres.server_check import ServerCheck, ServerInfo
from orchestrator.store.postgres.step_transaction import Lender, TransactionSettings

T = TypeVar("T")

# The server ends a transaction of ours that has been silent for a lease, within these bounds.
_SILENCE_S = 1.0, 10.0
# A step's own transaction may be silent for the longest lease of its process, or for this long.
_SHORTEST_LEASE_S = 3.0
# Notifications wake those who wait, so a poll reads only the steady clock.
_POLL_PAUSE_S = 0.015


class PostgresDatabase(Database):
    failures = psycopg.Error
    has_many_writers = True

    def __init__(self, source: URL | Engine, name: str, schema: str | None) -> None:
        self.name = name
        self._copy = partial(type(self), source, name, schema)
        self._server = ServerCheck(source, name, schema, lambda: self.access)
        self._writer = ReconnectingConnection(self._server, name)
        self._spare = ReconnectingConnection(self._server, name, kept=False)
        self._reader = ReconnectingConnection(self._server, name)
        self._listener = Listener(self._dial_listener)
        self._joiner = CallerSessions(self._server, name, self.read)
        self._lender = Lender(self._server, name)
        self._silence_s = _SILENCE_S[1]
        self._lease_s = _SHORTEST_LEASE_S
        self._clock: tuple[int, float] | None = None
        self._announcing = False

    @property
    def epoch(self) -> int:
        return self._listener.epoch

    @property
    def silent_at(self) -> float:
        return self._server.watchdog.silent_at

    def write(self, work: Callable[[Connection], T]) -> T:
        began = steady()

        def attempt(writer: PipelinedConnection) -> T:
            self.asked_at = min(began, self._writer.lost_at or began)
            return self._write(self._writer, work, writer)

        return self._writer.run(attempt)

    def write_apart(self, work: Callable[[Connection], T]) -> T:
        return self._spare.run(partial(self._write, self._spare, work))

    def read(self, work: Callable[[Connection], T], *, following: bool = False) -> T:
        def attempt(reader: PipelinedConnection) -> T:
            reader.begin(*begin.to_read(reader.key, following=following))
            try:
                result = work(reader)
                reader.commit()
            except BaseException:
                reader.rollback()
                raise
            return result

        return self._reader.run(attempt, deadlines.current.get())

    def join(self, caller: sqlalchemy.Connection, work: Callable[[Connection], T]) -> T:
        return self._joiner.join(caller, work)

    @contextmanager
    def lend(
        self, silence_s: float | None = None, claim: tuple[str, int] | None = None
    ) -> Iterator[sqlalchemy.Connection]:
        if self._server.facts is None:
            self.read(lambda _: None)
        terms = TransactionSettings(self._facts(), self._lease_s if claim else silence_s, claim)
        with self._lender.lend(terms) as connection:
            self._joiner.vouch_for(connection, self._facts().schema)
            yield connection

    def now_us(self) -> int:
        if self._clock is None:
            return now_us()
        return self._clock[0] + int((steady() - self._clock[1]) * 1_000_000)

    def poll(self) -> int:
        return self.epoch

    def poll_pause(self) -> float:
        return _POLL_PAUSE_S

    def listening(self, topics: Iterable[Topic], wake: Callable[[], None]) -> AbstractContextManager[None]:
        return self._listener.listening(topics, wake)

    def announce_work(self) -> None:
        if not self._announcing:
            self._announcing = True
            threading.Thread(target=self._announce, name="orchestrator-notify", daemon=True).start()

    def expect_lease(self, lease_s: float) -> None:
        self._silence_s = min(self._silence_s, max(lease_s, _SILENCE_S[0]))
        self._lease_s = max(self._lease_s, lease_s)

    def after_fork(self) -> Database:
        # The connections are the parent's. psycopg knows that, and leaves them open when it drops them.
        return self._copy()

    def twin(self) -> Database:
        twin = self._copy()
        twin.access = self.access
        return twin

    def folder_for(self, kind: str) -> str:
        return str(Path(f"orchestrator-{kind}").absolute())

    def restore(self, tables: Sequence[sqlalchemy.Table]) -> None:
        self.read(lambda _: None)
        try:
            self._server.alter(self._facts().schema, partial(schema.restore, tables=tables))
        except psycopg.Error as error:
            raise errors.explain(error, self.name) from error

    def examine(self) -> list[Finding]:
        return self.read(lambda connection: health.examine(connection, self._facts()), following=True)

    def blockers(self, streams: list[str] | None = None) -> list[Blocker]:
        def find(connection: Connection) -> list[Blocker]:
            return blockers.find(connection, self._facts().schema, streams)

        found = self.read(find, following=True)
        if all(each.seconds is not None for each in found):
            return found
        # The age of another role's transaction is hidden, so it counts if it is still there.
        time.sleep(BLOCKING_S)
        earlier = {each.id for each in found}
        return [each for each in self.read(find, following=True) if each.id in earlier]

    def check_health(self) -> None:
        self.read(partial(health.check, name=self.name))

    def close(self) -> None:
        self._listener.close()
        self._lender.close()
        self._writer.close()
        self._reader.close()

    def _facts(self) -> ServerInfo:
        assert self._server.facts is not None, "asked only with a connection in hand"
        return self._server.facts

    def _write(
        self, link: ReconnectingConnection, work: Callable[[Connection], T], writer: PipelinedConnection
    ) -> T:
        if self.generation not in (0, self._writer.made) and link is self._writer:
            self._append_nothing(writer)
        self.generation = self._writer.made
        self._begin(link, writer)
        try:
            result = work(writer)
        except BaseException:
            writer.rollback()
            raise
        self._clock = writer.clock or self._clock
        try:
            writer.commit(self._listener.sender)
        except psycopg.Error as error:
            writer.rollback()
            event, begin = writer.last_event, partial(self._begin, link)
            if not (event and writer.wire.is_broken and was_stored(link, begin, event, error, self.name)):
                raise
        return result

    def _append_nothing(self, writer: PipelinedConnection) -> None:
        """Makes positions jump now if the server has crashed or failed over. See `store/gaps.py`."""
        self._begin(self._writer, writer)
        try:
            writer.send(sql.APPEND_NOTHING)
            writer.commit()
        except psycopg.Error:
            writer.rollback()
            if writer.wire.is_broken:
                raise

    def _begin(self, link: ReconnectingConnection, writer: PipelinedConnection) -> None:
        # A transaction that was ended for its silence may only have been slow, so the next gets longer.
        silence_s, is_shared = self._silence_s * 2 ** min(link.losses, 6), link is self._writer
        writer.begin(
            *begin.to_write(writer.key, silence_s, self._facts().synchronous_commit, shared=is_shared)
        )

    def _announce(self) -> None:
        def notify(reader: PipelinedConnection) -> None:
            self._announcing = False
            reader.wire.ask(NOTIFY, channel(reader.schema, "work"), "")

        try:
            self._reader.run(notify)
        except OrchestratorError:
            self._announcing = False

    def _dial_listener(self) -> tuple[Pipeline, str] | None:
        if self._server.facts is None:
            self.read(lambda _: None)
        facts = self._facts()
        return None if facts.pooled else (self._server.plain_wire(), facts.schema)
