"""This module lists the questions that runs have asked, and commits their answers."""

from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from typing import Any

from orchestrator.app.argument_checks import name_or_none
from orchestrator.app.runtime import Runtime
from orchestrator.async_wrappers import awaitable
from orchestrator.durations import micros, to_datetime
from orchestrator.errors import NotFound, Refused
from orchestrator.events.decoding import decode
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.types import GivenAnswer, RunStarted, WaitEnded, WaitStarted
from orchestrator.limits import MAX_PAGE, check_int, check_labels, check_name, check_text
from orchestrator.queries import questions
from orchestrator.queries.questions import QuestionFilter, StoredQuestion
from orchestrator.rules.questions import AnswerQuestion, QuestionClosed, question_id, require_approver
from orchestrator.saga.answers import check_answer
from orchestrator.saga.codec import encode_plain_json


@dataclass(frozen=True, slots=True)
class Question:
    """A `Question` is what a run has asked a person with `ctx.ask`, about `subject`.

    `schema` is the JSON Schema of the answer. `approvers` names those who may answer, and is None if anyone
    may. The question times out at `expires_at`. If the run has refused an earlier answer, and so asks again,
    `refusal` says why.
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
    _runtime: Runtime = field(repr=False, compare=False)

    def answer(self, value: Any, *, by: str, reason: str = "") -> None:
        """Answers the question in the name of `by`, and lets its run go on.

        Raises `InvalidInput` for a value of the wrong type, and the question then stays open. Raises
        `Refused` if `by` is not an approver, or if the question has been answered or is no longer asked.
        """
        answer(self._runtime, self.id, value, by, reason)

    aanswer = awaitable(answer)


def question_filter(
    runtime: Runtime, saga: object, run: object, labels: object, approver: object, after: object
) -> QuestionFilter:
    """Checks the arguments of a search for open questions, and returns them as a filter."""
    last = None if after is None else read_stored(runtime, *questions.parse_id(after)).record
    return QuestionFilter(
        saga=name_or_none(saga, "saga"),
        run=name_or_none(run, "run"),
        labels=check_labels(labels),
        approver=name_or_none(approver, "approver"),
        after=last and (last.at_us, last.stream, last.version),
    )


def list_open(runtime: Runtime, wanted: QuestionFilter, limit: int) -> list[Question]:
    """Returns the first open questions that match the filter, oldest first."""
    limit = check_int(limit, "limit", 1, MAX_PAGE)
    found = runtime.read(lambda connection, _: list(islice(questions.search(connection, wanted), limit)))
    return [to_question(runtime, each) for each in found]


def asked_at(runtime: Runtime, stream: str, version: int) -> Question:
    """Returns the question that one event of a run has asked, whether or not it is still open."""
    return to_question(runtime, read_stored(runtime, stream, version))


def answer(runtime: Runtime, id: str, value: Any, by: str, reason: str) -> None:
    """Checks an answer to the question with this id, and commits it."""
    stream, version = questions.parse_id(id)
    stored, what = read_stored(runtime, stream, version), f"The answer to question {id!r}"
    given = GivenAnswer(
        value=encode_plain_json(value, what, runtime.max_value_bytes),
        by=check_name(by, "by"),
        reason=check_text(reason, "reason"),
    )
    require_approver(id, stored.question, given.by)
    check_answer(stored.question, given.value, what)
    command, actor = AnswerQuestion(version, given), runtime.requester.actor_for(given.by)
    try:
        runtime.engine.commit(
            lambda transaction: transaction.execute(transaction.get(stream), command, actor)
        )
    except QuestionClosed:
        raise Refused(f"Question {id!r} {_how_it_ended(runtime, stored)}.") from None


def read_stored(runtime: Runtime, stream: str, version: int) -> StoredQuestion:
    """Returns the question that one event of a run has asked, as it is stored, or raises `NotFound`."""
    reader = runtime.log_reader
    for first, record in zip(reader.page(stream, 0, 1), reader.page(stream, version - 1, 1), strict=False):
        started = decode(first)
        if isinstance(started, RunStarted) and (found := questions.from_record(record, started.saga)):
            return found
    raise NotFound(f"There is no question {question_id(stream.removeprefix(RUN_PREFIX), version)!r}.")


def find_ending(runtime: Runtime, stored: StoredQuestion) -> tuple[WaitEnded, int] | None:
    """Returns the event that answered a question or timed it out, with its time, or None if none has."""
    wait = stored.event.task, stored.event.name
    for record in runtime.log_reader.since(stored.record.stream, stored.record.version):
        event = decode(record) if record.type in (WaitStarted.__name__, WaitEnded.__name__) else None
        if isinstance(event, WaitStarted | WaitEnded) and (event.task, event.name) == wait:
            # A new wait with the same name is another question, so this one has been withdrawn.
            return (event, record.at_us) if isinstance(event, WaitEnded) else None
    return None


def _how_it_ended(runtime: Runtime, stored: StoredQuestion) -> str:
    if (ending := find_ending(runtime, stored)) is None:
        return "is no longer asked, because its step was cancelled or undone"
    given = ending[0].answer
    return f"has already been answered by {given.by!r}" if given else "has timed out"


def to_question(runtime: Runtime, stored: StoredQuestion) -> Question:
    """Returns the `Question` that users get for a stored question."""
    record, event, question, saga = stored
    run_id = record.stream.removeprefix(RUN_PREFIX)
    return Question(
        id=question_id(run_id, record.version),
        run_id=run_id,
        saga=saga,
        step=event.step,
        question=question.text,
        subject=question.subject,
        schema=question.answer_schema,
        approvers=question.approvers,
        asked_at=to_datetime(record.at_us),
        expires_at=None if event.seconds is None else to_datetime(record.at_us + micros(event.seconds)),
        refusal=question.refusal,
        _runtime=runtime,
    )
