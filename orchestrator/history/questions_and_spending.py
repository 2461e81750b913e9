"""This module puts a run's questions, answers and spending into words, for the accounts of its history."""

from collections.abc import Mapping

from orchestrator.events.descriptions import Description, list_amounts, list_names
from orchestrator.events.envelope import Record
from orchestrator.events.types import AskedQuestion, Payload, WaitEnded, WaitStarted
from orchestrator.limits import storable
from orchestrator.text import via

# A run may have thousands of these events, and none of them changes what any of its tasks is doing.
OUTPUT_EVENTS = frozenset({"ChunksWritten", "ChunksRetracted", "Spent", "DescendantSpent"})

_MAX_QUESTION_CHARS = 200


class QuestionTracker:
    """A `QuestionTracker` remembers what each task has asked, since the event of an answer does not say."""

    def __init__(self) -> None:
        self._open: dict[int, AskedQuestion] = {}

    def ending(self, record: Record, event: Payload) -> Description | None:
        """Notes a run's next event. If that is a question's answer or timeout, returns its description."""
        if isinstance(event, WaitStarted) and event.question is not None:
            self._open[event.task] = event.question
        elif isinstance(event, WaitEnded) and (question := self._open.pop(event.task, None)):
            if (answer := event.answer) is None:
                return Description(f"nobody answered the question {quoted(question)} in time")
            # Any other answer may be large or personal, like an input or a result.
            how = f" with {'yes' if answer.value else 'no'}" if isinstance(answer.value, bool) else ""
            what = f"answered the question {quoted(question)}{how}"
            return Description(what, answer.reason, answer.by, via(answer.by, record.actor))
        return None


def quoted(question: AskedQuestion) -> str:
    """Returns a question's text in quotes, cut short if it is long."""
    return repr(storable(question.text, _MAX_QUESTION_CHARS))


def who_may_answer(question: AskedQuestion) -> str:
    """Returns the subject of a sentence about the people whom a question is waiting for."""
    if question.approvers is None:
        return "a person"
    return ("one of " if len(question.approvers) > 1 else "") + list_names(question.approvers)


def spending_in_words(spent: Mapping[str, float], budget: Mapping[str, float] | None) -> str:
    """Returns what a run has spent, with what is limited first, as in "40 of 100 tokens, 2 requests"."""
    limited = [
        f"{spent.get(name, 0):,} of {list_amounts({name: most})}" for name, most in (budget or {}).items()
    ]
    others = {name: amount for name, amount in spent.items() if name not in (budget or ())}
    return ", ".join(limited + [list_amounts(others)] * bool(others))
