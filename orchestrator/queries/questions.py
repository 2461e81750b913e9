"""This module finds the open questions, which are the tasks that wait for a person's answer."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Select, func, select, tuple_

from orchestrator.errors import NotFound, short_repr
from orchestrator.events.decoding import decode
from orchestrator.events.envelope import RUN_PREFIX, Record
from orchestrator.events.types import AskedQuestion, WaitStarted
from orchestrator.limits import MAX_COUNT, check_name
from orchestrator.queries import runs
from orchestrator.queries.run_search import with_labels
from orchestrator.queries.run_status import QUESTION_PREFIX, asked_version, question_entry
from orchestrator.queries.token_restriction import TokenRestriction
from orchestrator.store import log
from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Statement, among, in_phase
from orchestrator.store.tables import RUNS, TASKS

_ID = re.compile(r"(.+)@q([1-9][0-9]{0,9})", re.DOTALL)
_PAGE = 200


@dataclass(frozen=True, slots=True)
class QuestionFilter:
    """A `QuestionFilter` holds the conditions of a search for open questions.

    `run` selects the questions of that run and of its descendants, and `approver` those that this person may
    answer. `after` is the time and the stream of the last question of the previous page, and its version.
    """

    saga: str | None = None
    run: str | None = None
    labels: dict[str, str] | None = None
    approver: str | None = None
    after: tuple[int, str, int] | None = None
    restriction: TokenRestriction | None = None


class StoredQuestion(NamedTuple):
    """A `StoredQuestion` is the event that asked a question, with its run's saga."""

    record: Record
    event: WaitStarted
    question: AskedQuestion
    saga: str


def parse_id(question_id: object) -> tuple[str, int]:
    """Returns the stream and the version in a question's id. Raises `NotFound` for a malformed id."""
    match = _ID.fullmatch(question_id) if isinstance(question_id, str) else None
    if match is None or int(match[2]) > MAX_COUNT:
        raise NotFound(f"{short_repr(question_id)} is not a question's id, which is like 'order-7@q12'.")
    return RUN_PREFIX + check_name(match[1], "The run in a question's id"), int(match[2])


def from_record(record: Record, saga: str) -> StoredQuestion | None:
    """Returns the question that an event has asked, or None if it is any other event."""
    event = decode(record)
    if isinstance(event, WaitStarted) and event.question is not None:
        return StoredQuestion(record, event, event.question, saga)
    return None


def search(connection: Connection, wanted: QuestionFilter) -> Iterator[StoredQuestion]:
    """Yields the open questions that match the filter, oldest first."""
    query, order = _open(wanted), (TASKS.c.awaits, TASKS.c.stream)
    after = wanted.after and (question_entry(wanted.after[0], wanted.after[2]), wanted.after[1])
    parameters = _parameters(connection, wanted)
    while True:
        page = (
            query
            if after is None
            else query.where(TASKS.c.awaits >= after[0], tuple_(*order) > tuple_(*after))
        )
        rows = connection.rows(Statement(page.order_by(*order).limit(_PAGE), once=True), **parameters)
        for awaits, stream, saga in rows:
            after = awaits, stream
            for record in log.of_stream(connection, stream, asked_version(awaits) - 1, 1):
                found = from_record(record, saga)
                if found and (
                    wanted.approver is None
                    or wanted.approver in (found.question.approvers or [wanted.approver])
                ):
                    yield found
        if len(rows) < _PAGE:
            return


def count(connection: Connection, wanted: QuestionFilter) -> int:
    """Returns how many open questions match the filter."""
    if wanted.approver is not None:
        return sum(1 for _ in search(connection, wanted))
    query = _open(wanted).with_only_columns(func.count(), maintain_column_froms=True)
    [(found,)] = connection.rows(Statement(query, once=True), **_parameters(connection, wanted))
    return int(found)


def _parameters(connection: Connection, wanted: QuestionFilter) -> dict[str, Any]:
    return {} if wanted.run is None else {"streams": list(runs.run_tree(connection, wanted.run))}


def _open(wanted: QuestionFilter) -> Select[*tuple[Any, ...]]:
    query = in_phase(select(TASKS.c.awaits, TASKS.c.stream, RUNS.c.saga), "waiting", "waiting_for").where(
        TASKS.c.awaits > QUESTION_PREFIX,
        TASKS.c.awaits < f"{QUESTION_PREFIX}~",
        RUNS.c.stream == TASKS.c.stream,
    )
    query = with_labels(query, wanted.labels or {})
    if wanted.saga is not None:
        query = query.where(RUNS.c.saga == wanted.saga)
    if wanted.run is not None:
        query = query.where(among(TASKS.c.stream, "streams"))
    if wanted.restriction is not None:
        query = query.where(wanted.restriction.condition_for_stream(TASKS.c.stream))
    return query
