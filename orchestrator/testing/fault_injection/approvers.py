"""This module plays the people who answer a saga's questions in a fault-injection test."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from orchestrator.app import questions
from orchestrator.app.questions import Question
from orchestrator.errors import InvalidInput, Refused, short_repr
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.limits import bounded
from orchestrator.rules.state import RunState, TaskState
from orchestrator.testing.fault_injection.faults import FaultInjector, FaultKind
from orchestrator.testing.fault_injection.sandbox import Sandbox
from orchestrator.worker.context.protocol import Answer

Answers = Mapping[str, Any] | Iterable[tuple[str, Any]] | Callable[[Question], Any]

# Who answers a question that names no approvers.
_ANYONE = "a person"
_NOT_GIVEN = object()


class GivenAnswers(NamedTuple):
    """`GivenAnswers` holds the answers that the caller of `prove` has supplied.

    Each of the `pairs` has some words of a question, and its answer. With `are_reused`, a pair answers every
    question that has its words, and otherwise only one. If there is a `function`, it gives all answers.
    """

    pairs: list[tuple[str, Any]]
    are_reused: bool
    function: Callable[[Question], Any] | None = None


def answers_of(answers: Answers | None) -> GivenAnswers:
    """Checks the form of the answers that a test supplies. Only its question can check an answer's value."""
    if callable(answers):
        return GivenAnswers([], True, answers)
    given: Any = () if answers is None else answers.items() if isinstance(answers, Mapping) else answers
    pairs: list[Any] = list(bounded(given, "answers")) if isinstance(given, Iterable) else [None]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 and type(pair[0]) is str for pair in pairs):
        raise InvalidInput(
            "answers must map some words of each question to its answer, or list (words, answer) pairs, or "
            f"be a function of a Question, not {short_repr(answers)}."
        )
    if are_reused := isinstance(answers, Mapping):
        # The longest words that a question has are the ones that count.
        pairs.sort(key=lambda pair: -len(pair[0]))
    return GivenAnswers([(words, value) for words, value in pairs], are_reused)


class Approvers:
    """`Approvers` answers the questions of one test run, or leaves one unanswered if a fault says so.

    A question that takes a yes or a no gets a yes, unless the test has supplied its answer.
    """

    def __init__(self, sandbox: Sandbox, given: GivenAnswers, injector: FaultInjector) -> None:
        # The words of the supplied answers that some question has had.
        self.used: set[str] = set()
        # Why a question cannot be answered, if one cannot.
        self.problem: str | None = None
        self._sandbox, self._given, self._injector = sandbox, given, injector
        self._unused = list(given.pairs)
        self._seen: set[tuple[str, int]] = set()

    def answer_next(self, runs: Iterable[RunState]) -> bool:
        """Answers one open question of these runs, and returns whether there was one to answer."""
        for state in runs:
            for task in state.open.values():
                wait = task.wait
                if wait and wait.question and (state.id, wait.version) not in self._seen:
                    self._seen.add((state.id, wait.version))
                    runtime = self._sandbox.app._runtime
                    if self._answer(questions.asked_at(runtime, RUN_PREFIX + state.id, wait.version), task):
                        return True
        return False

    def _answer(self, question: Question, task: TaskState) -> bool:
        if question.refusal is not None and self._given.are_reused:
            raise InvalidInput(
                f"The answer in answers= to {question.question!r} is refused. {question.refusal}"
            )
        given = self._supplied(question)
        if given is _NOT_GIVEN and question.schema.get("type") != "boolean":
            self.problem = self.problem or self._missing(question)
            return False
        if given is TimeoutError:
            if question.expires_at is None:
                self.problem = self.problem or (
                    f"The run never ends: nobody answers {question.question!r}, which has no timeout."
                )
            return False
        kinds: set[FaultKind] = {"denied"} if given is _NOT_GIVEN else set()
        kinds |= {"unanswered"} if question.expires_at else set()
        # A compensation or a hook may not fail for good, so it gets its answer.
        asker = task.of if task.role == "wait" and task.of else task
        fault = self._injector.fault_at_question(question, kinds if asker.purpose == "forward" else set())
        if fault == "unanswered":
            return False
        self._give(question, fault != "denied" if given is _NOT_GIVEN else given)
        return True

    def _supplied(self, question: Question) -> Any:
        if self._given.function is not None:
            return self._sandbox.call(self._given.function, question)
        for index, (words, value) in enumerate(self._unused):
            if words in question.question:
                self.used.add(words)
                if not self._given.are_reused:
                    del self._unused[index]
                return value
        return _NOT_GIVEN

    def _give(self, question: Question, given: Any) -> None:
        answer = (
            given if isinstance(given, Answer) else Answer(given, (question.approvers or [_ANYONE])[0], "")
        )
        try:
            question.answer(answer.value, by=answer.by, reason=answer.reason)
        except (InvalidInput, Refused) as error:
            raise InvalidInput(
                f"The answer in answers= to {question.question!r} is refused. {error}"
            ) from None

    def _missing(self, question: Question) -> str:
        asked = f"The run asks {question.question!r}"
        if any(words in question.question for words, _ in self._given.pairs):
            return f"{asked} more often than answers= lists it. Give a (words, answer) pair for each time."
        return f"{asked}, which a yes or a no does not answer. Give answers={{{question.question!r}: ...}}."
