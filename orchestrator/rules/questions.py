"""This module decides whether a person's answer ends a task's wait for the answer to its question.

A question is a wait, so `waits` has its beginning and its timeout. It is known by the version of the event
that began the wait. The `on_question` hook that is called for it is that of its own run, or else that of the
nearest run above which has one.
"""

from dataclasses import dataclass

from orchestrator.errors import Refused
from orchestrator.events import types as events
from orchestrator.events.types import AskedQuestion, GivenAnswer, Payload
from orchestrator.rules.handler_registry import Command, decides, evolves
from orchestrator.rules.state import RunState
from orchestrator.rules.tasks import task_event

_MAX_NAMED = 10


class QuestionClosed(Refused):
    """The question has been answered, has timed out, or is no longer asked."""


@dataclass(slots=True)
class AnswerQuestion(Command):
    """This command answers the question that the event of the version `asked` has put."""

    asked: int
    answer: GivenAnswer


def question_id(run_id: str, asked: int) -> str:
    """Returns the id that users see for a question, such as `order-7@q12`."""
    return f"{run_id}@q{asked}"


def require_approver(id: str, question: AskedQuestion, by: str) -> None:
    """Raises `Refused` unless this person may answer the question."""
    if question.approvers is not None and by not in question.approvers:
        names = ", ".join(map(repr, question.approvers[:_MAX_NAMED]))
        more = " and others" if len(question.approvers) > _MAX_NAMED else ""
        raise Refused(f"{by!r} may not answer question {id!r}. Its approvers are {names}{more}.")


@decides(AnswerQuestion)
def _answer(state: RunState, command: AnswerQuestion, now_us: int) -> list[Payload]:
    id = question_id(state.id, command.asked)
    for task in state.open.values():
        if (wait := task.wait) is not None and wait.version == command.asked and wait.question is not None:
            if task.due_us is not None and task.due_us <= now_us:
                raise Refused(f"Question {id!r} has timed out, and takes no answer.")
            require_approver(id, wait.question, command.answer.by)
            return [
                task_event(task, events.WaitEnded, name=wait.name, outcome="answered", answer=command.answer)
            ]
    raise QuestionClosed(f"Question {id!r} is no longer open.")


@dataclass(slots=True)
class ReportQuestion(Command):
    """This command comes from `child`, and tells of a question of `run` for which no hook has been called."""

    child: str
    run: str
    asked: int


def comes_from_hook(state: RunState, command: ReportQuestion) -> bool:
    """Returns whether one of this run's hooks led to the question. Nobody is told, or that might not end."""
    child = state.children.get(command.child)
    return child is not None and child.task.purpose == "hook"


@decides(ReportQuestion)
def _report(state: RunState, command: ReportQuestion, now_us: int) -> list[Payload]:
    if "on_question" not in state.graph.hooks or comes_from_hook(state, command):
        return []
    return [events.DescendantAsked(run=command.run, asked=command.asked)]


@evolves(events.DescendantAsked, valid_if=lambda state, event: "on_question" in state.graph.hooks)
def _on_descendant_asked(state: RunState, event: events.DescendantAsked, at_us: int) -> None:
    state.hooks_to_call["on_question", state.version] = None, state.version
