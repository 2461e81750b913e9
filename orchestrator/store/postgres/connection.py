"""A transaction on PostgreSQL: on a connection of our own, or on a caller's."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import psycopg
import sqlalchemy
from pydantic_core import to_json

from orchestrator.clock import steady
from orchestrator.events.envelope import Record, Sealed
from orchestrator.store.connection import Connection, Row, Topic
from orchestrator.store.postgres import backends, horizon, sql, standbys
from orchestrator.store.postgres.begin import Step
from orchestrator.store.postgres.listener import NOTIFY, channel
from orchestrator.store.postgres.pipeline import Pipeline, QueryResult
from orchestrator.store.statements import APPEND, Insert, Statement, as_text

# A reading of the server's clock serves for this long.
_FRESH_S = 0.005
_SHARDS = 1_024


class PostgresConnection(Connection):
    exclusive = False

    def __init__(self, schema: str) -> None:
        self.schema = schema
        self.shard = _any_shard()
        # The server's time at this transaction's latest reading, and the steady clock's.
        self.clock: tuple[int, float] | None = None
        # The latest event of this transaction, by which it can be recognised in the log.
        self.last_event: Sealed | None = None

    def insert(self, statement: Insert, rows: Sequence[Row]) -> None:
        for lists in sql.batches(statement, rows):
            self.send(sql.inserting(statement), **lists)

    def append(self, events: Sequence[Sealed], *, placed: bool) -> Sequence[int]:
        if not placed:
            self.insert(APPEND, events)
            return ()
        statement = sql.inserting(APPEND, returning=True)
        return [row[0] for lists in sql.batches(APPEND, events) for row in self.rows(statement, **lists)]

    def tails(self, heads: dict[str, int], *, lock: Collection[str]) -> tuple[list[Row], Collection[str]]:
        # Two statements, since one would read from a snapshot that is older than its locks.
        locked = self.send(sql.LOCK, streams=list(lock)) if lock else []
        events = self.send(sql.TAILS, heads=heads)
        self._read_clock()
        return events, {stream for (stream,) in locked}

    def try_lock(self, name: str) -> bool:
        locked = self.send(sql.TRY_LOCK, name=f"{self.schema}.{name}")
        self._read_clock()
        return bool(locked[0][0])

    def end_transactions_of(self, claims: Collection[tuple[str, int]]) -> None:
        backends.end_of_claims(self, self.schema, claims)

    def entries_read(self, index: str) -> list[Row]:
        return self.send(sql.ENTRIES_READ, index=f"{sql.quote(self.schema)}.{index}")

    def hold_log(self) -> None:
        self.rows(sql.holding_log(self.schema))

    def place(self, records: Sequence[Record]) -> None:
        super().place(records)
        self.send(sql.DRAW_PAST, sequence=sql.sequence(self.schema), last=max(records).position)
        self.last_event = records[-1][1:]
        self.wait()

    def now_us(self) -> int:
        if self.clock is None or steady() - self.clock[1] > _FRESH_S:
            return self._read_clock()
        return self.clock[0]

    def forget_clock(self) -> None:
        self.clock = None

    def horizon(self) -> int:
        return horizon.horizon(self, self.schema)

    def has_tables(self) -> bool:
        return bool(self.rows(sql.HAS_TABLES, schema=self.schema))

    def _read_clock(self) -> int:
        [(now_us,)] = self.rows(sql.CLOCK)
        self.clock = now_us, steady()
        return int(now_us)


class CallersConnection(PostgresConnection):
    """Through SQLAlchemy, so that the caller's driver may be any."""

    def __init__(self, caller: sqlalchemy.Connection, schema: str) -> None:
        super().__init__(schema)
        self._caller = caller

    def rows(self, statement: Statement, **parameters: Any) -> list[Row]:
        values = {
            name: value.decode() if type(value) is bytes else value for name, value in parameters.items()
        }
        options = {"schema_translate_map": {None: self.schema}}
        result = self._caller.execute(statement.clause, as_text(values), execution_options=options)
        return list(map(tuple, result)) if result.returns_rows else []


class PipelinedConnection(PostgresConnection):
    """`BEGIN` goes with the first query, and all writes go with `COMMIT`."""

    def __init__(self, wire: Pipeline, schema: str) -> None:
        super().__init__(schema)
        self.wire = wire
        # Its transactions hold a lock on this, by which another connection finds them.
        self.key = backends.new_key()
        # Whether the server may have a transaction open.
        self.is_open = False
        self._standbys = standbys.Confirmation()
        wire.raw.add_notice_handler(self._standbys.hear)
        self._opening: list[Step] = []
        self._topics: set[Topic] = set()
        # What `ahead` was asked for, with its answer once it is sent.
        self._ahead: dict[Statement, QueryResult | None] = {}

    def begin(self, *opening: Step) -> None:
        self._opening, self._topics, self._ahead = list(opening), set(), {}
        self.last_event = self.clock = None
        # An update walks all the versions of its row that some open transaction keeps, so they are spread.
        self.shard = _any_shard()

    def commit(self, sender: bytes = b"") -> None:
        if self._opening:
            return
        committed = self.wire.send(b"COMMIT")
        # In a transaction of their own: a notifying commit holds a server-wide lock while it flushes.
        for topic in self._topics:
            self.wire.send(NOTIFY, [channel(self.schema, topic).encode(), sender])
        try:
            self.wire.sync()
        except psycopg.Error:
            if not committed.done:
                raise
        if self._standbys.was_cancelled:
            # It is then looked up, like a commit whose answer was lost.
            self.wire.close()
            raise standbys.Unconfirmed
        self.is_open = False

    def rollback(self) -> None:
        self.wire.discard()
        if not (self.wire.is_broken or self.wire.is_idle):
            with suppress(psycopg.Error):
                self.wire.ask(b"ROLLBACK")
        self.is_open &= self.wire.is_broken

    def send(self, statement: Statement, **parameters: Any) -> QueryResult:
        if self._opening:
            self.is_open = True
            for step in self._opening:
                self.wire.send(*step)
            self._opening = []
            self._ahead = {early: self.send(early) for early in self._ahead}
        text, bound = sql.compiled(statement, self.schema)
        values = [_encode(parameters.get(name, default)) for name, default in bound.items()]
        return self.wire.send(text, values, once=statement.once)

    def ahead(self, statement: Statement) -> Callable[[], list[Row]]:
        def rows() -> list[Row]:
            answer = self._ahead[statement]
            return answer if answer is not None and answer.done else self.rows(statement)

        self._ahead[statement] = None
        return rows

    def wait(self) -> None:
        self.wire.sync()

    def rows(self, statement: Statement, **parameters: Any) -> list[Row]:
        answer = self.send(statement, **parameters)
        self.wire.sync()
        return answer

    def append(self, events: Sequence[Sealed], *, placed: bool) -> Sequence[int]:
        self.last_event = events[-1]
        return super().append(events, placed=placed)

    def confirm(self) -> None:
        self.send(sql.CONFIRM)

    def announce(self, topic: Topic) -> None:
        self._topics.add(topic)


def _any_shard() -> int:
    return int.from_bytes(os.urandom(2)) % _SHARDS


def _encode(value: Any) -> bytes | None:
    if value is None or type(value) is bytes:
        return value
    return value.encode() if isinstance(value, str) else to_json(value)
