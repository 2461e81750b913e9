"""This module drives a libpq connection in pipeline mode, so that many statements share one round trip.

It uses psycopg's `pq` layer, since a cursor would cost more time than most of our statements take to run.
"""

import itertools
import selectors
from collections.abc import Callable, Sequence
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import ConnStatus, ExecStatus, Format, TransactionStatus
from psycopg.pq.abc import PGresult

from orchestrator import read_timeouts
from orchestrator.store.connection import QueryResult
from orchestrator.store.postgres.errors import NoAnswer

# `poll` needs no descriptor of its own, and unlike `select` it accepts descriptors of any number.
Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)

# libpq writes to the socket by itself once it holds 8 KiB. If this process froze just then, PostgreSQL would
# be left between two statements, where no timeout applies. So we send less than that at a time, each time
# ending in a sync message, and a larger statement goes alone.
_BURST_BYTES = 7_000
# An estimate of what the protocol adds to each statement.
_ENVELOPE_BYTES = 150

# How long we wait for PostgreSQL to send anything. It gets a second more for each megabyte sent.
ANSWER_S = 5.0
_BYTES_PER_SECOND = 1_000_000


class Pipeline:
    """A pipeline queues statements on one connection, and waits for their results with a timeout."""

    def __init__(self, raw: psycopg.Connection[Any]) -> None:
        self.raw = raw
        # Whether to prepare statements. They belong to a session, which a pooler may swap at any time.
        self.prepares = False
        self.answer_timeout_s = ANSWER_S
        # When the caller's own time runs out, by the steady clock.
        self.deadline: float | None = None
        self._unanswered_bytes = 0
        self._pgconn = raw.pgconn
        self._decoder = Transformer()
        self._prepared_names: dict[bytes, bytes] = {}
        self._serial = itertools.count()
        self._queued: list[tuple[bytes, list[bytes | None], bool, QueryResult]] = []
        self._queued_bytes = 0
        # What each pending result is for: a `QueryResult`, a statement to prepare, or None for a sync.
        self._expected: list[QueryResult | bytes | None] = []
        self._selector = Selector()
        self._socket = self._pgconn.socket
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._pgconn.enter_pipeline_mode()

    @property
    def is_broken(self) -> bool:
        return self._pgconn.status != ConnStatus.OK

    @property
    def is_idle(self) -> bool:
        """Whether no transaction is open, and no result is pending."""
        return not self._expected and self._pgconn.transaction_status == TransactionStatus.IDLE

    def send(
        self,
        sql: bytes,
        values: Sequence[bytes | None] = (),
        *,
        once: bool = False,
        answer: QueryResult | None = None,
    ) -> QueryResult:
        """Queues a statement, and returns the list that `sync` will fill with its rows: `answer`, if given.

        A large statement is transmitted at once, so that PostgreSQL works on it while we build the next.
        """
        size = _ENVELOPE_BYTES + sum(map(len, filter(None, values))) if values else _ENVELOPE_BYTES
        if once or sql not in self._prepared_names:
            size += len(sql)
        if self._queued_bytes + size > _BURST_BYTES:
            self._flush()
        answer = QueryResult() if answer is None else answer
        # psycopg 3.2 accepts no other sequence than a list.
        self._queued.append((sql, list(values), once, answer))
        self._queued_bytes += size
        self._unanswered_bytes += size
        if size > _BURST_BYTES:
            self._flush()
        return answer

    def execute(self, sql: bytes, *values: str) -> QueryResult:
        """Runs a statement without preparing it, and waits for its rows."""
        answer = self.send(sql, [value.encode() for value in values], once=True)
        self.sync()
        return answer

    def sync(self, meanwhile: Callable[[], None] | None = None) -> None:
        """Transmits the queued statements, waits for all results, and raises the first error among them.

        `meanwhile` is called between the transmission and the wait.
        """
        self._flush()
        try:
            if meanwhile is not None:
                meanwhile()
            failure = self._receive()
        except BaseException:
            # The protocol was interrupted halfway, so the connection cannot be used again.
            self.close()
            raise
        self._unanswered_bytes = 0
        if failure is not None:
            raise failure

    def discard(self) -> None:
        """Drops the statements that are queued and not yet transmitted."""
        self._queued, self._queued_bytes = [], 0

    def close(self) -> None:
        self.raw.close()

    def _flush(self) -> None:
        """Transmits the queued statements, without waiting for their results."""
        if self._queued:
            try:
                self._transmit()
            except BaseException:
                self.close()
                raise

    def _transmit(self) -> None:
        pgconn, queued = self._pgconn, self._queued
        self.discard()
        for sql, values, once, answer in queued:
            if once or not self.prepares:
                pgconn.send_query_params(sql, values, result_format=Format.BINARY)
            else:
                name = self._prepared_names.get(sql)
                if name is None:
                    name = self._prepared_names[sql] = b"orchestrator_%d" % next(self._serial)
                    pgconn.send_prepare(name, sql)
                    self._expected.append(sql)
                pgconn.send_query_prepared(name, values, result_format=Format.BINARY)
            self._expected.append(answer)
        pgconn.pipeline_sync()
        self._expected.append(None)
        if pgconn.flush():
            # PostgreSQL may need us to read before it takes more.
            self._selector.modify(self._socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            while pgconn.flush():
                self._read()
            self._selector.modify(self._socket, selectors.EVENT_READ)

    def _receive(self) -> psycopg.Error | None:
        failure, expected, self._expected = None, self._expected, []
        for purpose in expected:
            result = self._next_result()
            while result.status == ExecStatus.FATAL_ERROR:
                error = psycopg.errors.error_from_result(result)
                if error.diag.severity_nonlocalized != "ERROR":
                    # PostgreSQL, or libpq itself, has ended the session.
                    raise error
                failure = failure or error
                if purpose is not None:
                    break
                # An implicit transaction has failed at its end, ahead of the sync's own result.
                result = self._next_result()
            if type(purpose) is QueryResult and failure is None:
                purpose.done = True
                if result.ntuples:
                    self._decoder.set_pgresult(result)
                    purpose += self._decoder.load_rows(0, result.ntuples, tuple)
            elif type(purpose) is bytes and failure is not None:
                del self._prepared_names[purpose]
        return failure

    def _next_result(self) -> PGresult:
        pgconn = self._pgconn
        # libpq returns None between the results of two statements. Two in a row mean that no more will come.
        for _ in range(2):
            while pgconn.is_busy():
                self._read()
            if (result := pgconn.get_result()) is not None:
                return result
        raise psycopg.OperationalError("the connection was lost")

    def _read(self) -> None:
        wait_s = read_timeouts.limit_wait(
            self.answer_timeout_s + self._unanswered_bytes / _BYTES_PER_SECOND, self.deadline
        )
        # The socket is checked twice, since it may have been this process that was frozen.
        if not (self._selector.select(wait_s) or self._selector.select(0)):
            raise NoAnswer(wait_s)
        self._pgconn.consume_input()
