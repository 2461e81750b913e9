"""One libpq connection in pipeline mode: any number of statements share a round trip.

It is driven through psycopg's `pq` layer. A cursor would cost more than the server takes for most of ours.
"""

import itertools
import selectors
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import ConnStatus, ExecStatus, Format, TransactionStatus
from psycopg.pq.abc import PGresult

from orchestrator import deadlines
from orchestrator.store.connection import Row

# `poll` needs no descriptor of its own, and unlike `select` it takes any.
Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)

# libpq writes by itself once it holds 8 KiB. If we froze just then, the server would be left between two
# statements, where it never times out. So each write ends in a sync, and a larger statement goes alone.
_BURST_BYTES = 7_000
_ENVELOPE_BYTES = 150

# How long the server may be silent while we wait for it. It gets a second more for each megabyte sent.
ANSWER_S = 5.0
_BYTES_A_SECOND = 1_000_000


class Silent(psycopg.OperationalError):
    """The server has neither answered in time, nor closed the connection."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"it has not answered for {seconds:.0f} s")


class QueryResult(list[Row]):
    """A statement's rows. `done` once it, and all before it, have succeeded."""

    done = False


class Pipeline:
    def __init__(self, raw: psycopg.Connection[Any]) -> None:
        self.raw = raw
        # Prepared statements belong to a server's session, which a pooler may change under us.
        self.prepares = False
        self.answer_s = ANSWER_S
        # When the caller's own time runs out, by the steady clock.
        self.deadline: float | None = None
        self._unanswered_bytes = 0
        self._pgconn = raw.pgconn
        self._decoder = Transformer()
        self._names: dict[bytes, bytes] = {}
        self._serial = itertools.count()
        self._queued: list[tuple[bytes, list[bytes | None], bool, QueryResult]] = []
        self._queued_bytes = 0
        # What each result on its way is for: a `QueryResult`, a statement to prepare, or None for a sync.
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
        """Whether no transaction is open, and none is on its way."""
        return not self._expected and self._pgconn.transaction_status == TransactionStatus.IDLE

    def send(self, sql: bytes, values: Sequence[bytes | None] = (), *, once: bool = False) -> QueryResult:
        """A small statement waits for the next. The server begins on a large one while we prepare more."""
        size = _ENVELOPE_BYTES + len(sql) + sum(map(len, filter(None, values)))
        if self._queued_bytes + size > _BURST_BYTES:
            self._push()
        answer = QueryResult()
        self._queued.append((sql, list(values), once, answer))
        self._queued_bytes += size
        self._unanswered_bytes += size
        if size > _BURST_BYTES:
            self._push()
        return answer

    def ask(self, sql: bytes, *values: str) -> QueryResult:
        answer = self.send(sql, [value.encode() for value in values], once=True)
        self.sync()
        return answer

    def sync(self) -> None:
        """Wait for all answers. The first failure is raised."""
        self._push()
        try:
            failure = self._receive()
        except BaseException:
            # Halfway through an exchange, so nothing more can be said on this connection.
            self.close()
            raise
        self._unanswered_bytes = 0
        if failure is not None:
            raise failure

    def discard(self) -> None:
        self._queued, self._queued_bytes = [], 0

    def close(self) -> None:
        self.raw.close()

    def _push(self) -> None:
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
                name = self._names.get(sql)
                if name is None:
                    name = self._names[sql] = b"orchestrator_%d" % next(self._serial)
                    pgconn.send_prepare(name, sql)
                    self._expected.append(sql)
                pgconn.send_query_prepared(name, values, result_format=Format.BINARY)
            self._expected.append(answer)
        pgconn.pipeline_sync()
        self._expected.append(None)
        if pgconn.flush():
            # The server may need us to read before it takes more.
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
                    # The server, or libpq itself, has ended the session.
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
                del self._names[purpose]
        return failure

    def _next_result(self) -> PGresult:
        pgconn = self._pgconn
        # A None stands between one statement's result and the next's. Two mean that none will come.
        for _ in range(2):
            while pgconn.is_busy():
                self._read()
            if (result := pgconn.get_result()) is not None:
                return result
        raise psycopg.OperationalError("the connection was lost")

    def _read(self) -> None:
        wait_s = deadlines.shortened(self.answer_s + self._unanswered_bytes / _BYTES_A_SECOND, self.deadline)
        # Asked twice, since this process may have been the one that was frozen.
        if not (self._selector.select(wait_s) or self._selector.select(0)):
            raise Silent(wait_s)
        self._pgconn.consume_input()
