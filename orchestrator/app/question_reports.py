"""This module describes questions for the servers and the command line, with how each one has ended."""

from dataclasses import dataclass, fields
from datetime import datetime
from itertools import takewhile
from typing import Any, Literal

from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.questions import Question, find_ending, read_stored, to_question
from orchestrator.durations import to_datetime
from orchestrator.queries import questions
from orchestrator.queries.questions import QuestionFilter, StoredQuestion
from orchestrator.store.connection import Connection

QuestionState = Literal["open", "answered", "timed_out", "withdrawn"]


@dataclass(frozen=True, slots=True)
class AnswerReport:
    """This is the answer that the person `by` has given to a question."""

    value: Any
    by: str
    reason: str
    at: datetime


@dataclass(frozen=True, slots=True)
class QuestionReport:
    """A question is what a run has asked a person, about `subject`.

    `schema` is the JSON Schema of the answer. `approvers` names those who may answer, and is null if anyone
    may. If the run has refused an earlier answer, and so asks again, `refusal` says why. A question is
    `withdrawn` if its step was cancelled or undone first.
    """

    id: str
    run_id: str
    saga: str
    step: str
    question: str
    subject: Any
    schema: dict[str, Any]
    approvers: list[str] | None
    asked_at: datetime
    expires_at: datetime | None
    refusal: str | None
    state: QuestionState
    answer: AnswerReport | None


_COPIED = [each.name for each in fields(QuestionReport) if each.name not in ("state", "answer")]


def report_of(
    question: Question, state: QuestionState = "open", answer: AnswerReport | None = None
) -> QuestionReport:
    """Returns a question as plain data."""
    return QuestionReport(**{name: getattr(question, name) for name in _COPIED}, state=state, answer=answer)


def current_report(app: Orchestrator, id: str) -> QuestionReport:
    """Returns the question with this id, and says whether it is open or how it has ended."""
    stored = stored_question(app, id)
    question = to_question(app._runtime, stored)
    stream, version, asked_us = stored.record.stream, stored.record.version, stored.record.at_us

    def is_open(connection: Connection) -> bool:
        wanted = QuestionFilter(run=question.run_id, after=(asked_us, stream, version - 1))
        found = takewhile(lambda each: each.record.at_us == asked_us, questions.search(connection, wanted))
        return any((each.record.stream, each.record.version) == (stream, version) for each in found)

    if app._runtime.database.read(is_open):
        return report_of(question)
    if (ending := find_ending(app._runtime, stored)) is None:
        return report_of(question, "withdrawn")
    ended, ended_us = ending
    if (given := ended.answer) is None:
        return report_of(question, "timed_out")
    return report_of(
        question, "answered", AnswerReport(given.value, given.by, given.reason, to_datetime(ended_us))
    )


def stored_question(app: Orchestrator, id: str) -> StoredQuestion:
    """Returns the event that has asked the question with this id. Raises `NotFound` if there is none."""
    return read_stored(app._runtime, *questions.parse_id(id))


def count_open(app: Orchestrator, wanted: QuestionFilter | None = None) -> int:
    """Returns how many open questions match the filter, or how many there are in all."""
    return app._runtime.read(lambda connection, _: questions.count(connection, wanted or QuestionFilter()))
