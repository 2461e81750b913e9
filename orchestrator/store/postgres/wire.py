"""One libpq connection in pipeline mode: any number of statements share a round trip.

It is driven through psycopg's `pq` layer. A cursor would cost more than the server takes for most of ours.
"""

import selectors
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import ConnStatus, ExecStatus, Format
from psycopg.pq.abc import PGresult

from orchestrator.store.connection import Row

# `poll` needs no descriptor of its own, and unlike `select` it takes any.
Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Answer(list[Row]):
    """A statement's rows. `done` once it has succeeded."""

    done = False


class Wire:
    def __init__(self, raw: psycopg.Connection[Any]) -> None:
        self.raw = raw
        # Prepared statements belong to a server's session, which a pooler may change under us.
        self.prepares = False
        self._pgconn = raw.pgconn
        self._decoder = Transformer()
        self._names: dict[bytes, bytes] = {}
        self._queued: list[tuple[bytes, Sequence[bytes | None], bool, Answer]] = []
        self._selector = Selector()
        self._socket = self._pgconn.socket
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._pgconn.enter_pipeline_mode()

    @property
    def is_broken(self) -> bool:
        return self._pgconn.status != ConnStatus.OK

    def send(self, sql: bytes, values: Sequence[bytes | None] = (), *, once: bool = False) -> Answer:
        """Nothing leaves this process before `sync`."""
        answer = Answer()
        self._queued.append((sql, values, once, answer))
        return answer

    def ask(self, sql: bytes, *values: str | None) -> Answer:
        answer = self.send(sql, [None if value is None else value.encode() for value in values], once=True)
        self.sync()
        return answer

    def discard(self) -> None:
        self._queued = []

    def sync(self) -> None:
        """One round trip. The first failure is raised, and the server has skipped all that followed it."""
        queued, self._queued = self._queued, []
        try:
            failure = self._receive(self._transmit(queued))
        except BaseException:
            # Halfway through an exchange, so nothing more can be said on this connection.
            self.close()
            raise
        if failure is not None:
            raise failure

    def close(self) -> None:
        self.raw.close()

    def _transmit(self, queued: list[tuple[bytes, Sequence[bytes | None], bool, Answer]]) -> list[Any]:
        """Returns what each result is for: an `Answer`, or the SQL and name of a statement to prepare."""
        pgconn, fresh = self._pgconn, dict[bytes, bytes]()
        expected: list[Answer | tuple[bytes, bytes]] = []
        for sql, values, once, answer in queued:
            if once or not self.prepares:
                pgconn.send_query_params(sql, values, result_format=Format.BINARY)
            else:
                name = self._names.get(sql) or fresh.get(sql)
                if name is None:
                    name = fresh[sql] = b"orchestrator_%d" % (len(self._names) + len(fresh))
                    pgconn.send_prepare(name, sql)
                    expected.append((sql, name))
                pgconn.send_query_prepared(name, values, result_format=Format.BINARY)
            expected.append(answer)
        pgconn.pipeline_sync()
        if pgconn.flush():
            # The server may need us to read before it takes more.
            self._selector.modify(self._socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            while pgconn.flush():
                self._read()
            self._selector.modify(self._socket, selectors.EVENT_READ)
        return expected

    def _receive(self, expected: list[Any]) -> psycopg.Error | None:
        failure = None
        for purpose in expected:
            result = self._next_result()
            status = result.status
            if status == ExecStatus.FATAL_ERROR:
                failure = failure or psycopg.errors.error_from_result(result)
                if failure.diag.severity_nonlocalized != "ERROR":
                    # The server, or libpq itself, has ended the session.
                    raise failure
            elif status == ExecStatus.PIPELINE_ABORTED:
                continue
            elif type(purpose) is tuple:
                self._names[purpose[0]] = purpose[1]
            else:
                purpose.done = True
                if result.ntuples:
                    self._decoder.set_pgresult(result)
                    purpose += self._decoder.load_rows(0, result.ntuples, tuple)
        # The end of an implicit transaction can fail too, ahead of the sync's own result.
        while (result := self._next_result()).status != ExecStatus.PIPELINE_SYNC:
            failure = failure or psycopg.errors.error_from_result(result)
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
        self._selector.select()
        self._pgconn.consume_input()
