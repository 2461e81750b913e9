"""This module implements `ctx.ask`, which waits for a person's answer."""

from collections.abc import Iterable
from itertools import count
from typing import Any

from orchestrator.current_attempt import CallArguments
from orchestrator.durations import Duration
from orchestrator.errors import InvalidInput
from orchestrator.events.types import AskedQuestion, GivenAnswer
from orchestrator.saga import answers
from orchestrator.saga.codec import Codec, codec_of
from orchestrator.worker.context.calls import StepCalls
from orchestrator.worker.context.control_flow_exceptions import caused_by_wait, raise_undecodable, validating
from orchestrator.worker.context.protocol import Answer
from orchestrator.worker.context.waits import StepWaits


def ask(
    calls: StepCalls,
    waits: StepWaits,
    text: str,
    subject: Any,
    answer_type: Any,
    approvers: Iterable[str] | None,
    timeout: Duration | None,
) -> Answer[Any]:
    """Asks a question and returns its answer. If the type's own validators refuse that, it asks again."""
    record, max_bytes = calls.record, calls.state.services.config.max_value_bytes
    with validating():
        question = answers.question_of(text, subject, approvers, max_bytes)
        codec = codec_of(answer_type, "The answer to a question")
    # An answer must never be used for another question than the one that the person saw.
    arguments = [question.text, question.subject]
    first = calls.names.for_question([*arguments, question.approvers])
    name, compared = first, CallArguments(arguments)
    repeats = count(2)
    while True:
        if name not in record.stored_calls:
            question = answers.with_type(question, codec)
        ended = waits.wait(name, "question", timeout, arguments=compared, question=question)
        if ended.outcome == "timed_out":
            with caused_by_wait(name):
                raise TimeoutError(f"Nobody answered in time: {question.text}")
        following = f"{first} asked {next(repeats)}"
        if following not in record.stored_calls:
            outcome = _decode(question, ended.value, codec, was_accepted=waits.was_accepted(name))
            if isinstance(outcome, Answer):
                waits.note_accepted(name, codec)
                return outcome
            question = outcome
        name = following


def _decode(
    question: AskedQuestion, given: GivenAnswer, codec: Codec, *, was_accepted: bool
) -> Answer[Any] | AskedQuestion:
    """Returns the decoded answer, or else the question to ask again."""
    what = f"The answer of {given.by}"
    try:
        return Answer(codec.decode_foreign(given.value, what, again=was_accepted), given.by, given.reason)
    except InvalidInput as error:
        if was_accepted:
            raise_undecodable(error, what)
        return question.model_copy(update={"refusal": str(error)})
