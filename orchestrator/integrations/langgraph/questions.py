"""This module turns a graph's interrupts into questions, and the answers into the values that resume it."""

import asyncio
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from langgraph.types import Command
from pydantic import WithJsonSchema
from pydantic_core import to_jsonable_python

from orchestrator.integrations.langgraph.options import Options
from orchestrator.limits import storable
from orchestrator.worker.context.context import AttemptContext

_NO_ANSWER = "Nobody approved it in time."
_MAX_QUESTION_CHARS = 1_000


@dataclass(frozen=True, slots=True)
class Stop:
    """A `Stop` is an interrupt of the node whose task has the key `task`."""

    task: str
    node: str
    options: Options
    value: Any
    schema: Any = None
    # Why the node has refused the previous answer.
    problem: str = ""


@dataclass(frozen=True, slots=True)
class _Question:
    """A `_Question` is what to ask, and how to turn the answer's value and reason into LangGraph's terms."""

    text: str
    subject: Any
    type: Any
    options: Options
    convert: Callable[[Any, str], Any] = lambda value, reason: value
    # A timeout counts as the answer False.
    is_deniable: bool = False

    def ask(self, ctx: AttemptContext) -> Any:
        try:
            answer = ctx.ask(self.text, **self._keywords())
        except TimeoutError:
            if self.is_deniable:
                return self.convert(False, _NO_ANSWER)
            raise
        return self.convert(answer.value, answer.reason)

    async def aask(self, ctx: AttemptContext) -> Any:
        try:
            answer = await ctx.aask(self.text, **self._keywords())
        except TimeoutError:
            if self.is_deniable:
                return self.convert(False, _NO_ANSWER)
            raise
        return self.convert(answer.value, answer.reason)

    def _keywords(self) -> dict[str, Any]:
        who = {"approvers": self.options.approvers, "timeout": self.options.timeout}
        return {"subject": self.subject, "type": self.type, **who}


class Questions:
    """`Questions` asks about all that a graph has stopped for, in the same order in every pass.

    Without `stops`, the graph has stopped at a breakpoint, and the question is whether to go on.
    """

    def __init__(self, stops: dict[str, Stop], next_nodes: Sequence[str], options: Options) -> None:
        in_order = sorted(stops, key=lambda id: (stops[id].task, json.dumps(_as_json(stops[id].value))))
        self._stops = {id: stops[id] for id in in_order}
        self._questions = {id: _questions_for(stop) for id, stop in self._stops.items()}
        if not stops:
            names = ", ".join(sorted(set(next_nodes)))
            self._questions[""] = [
                _Question(f"Continue with {names}?", None, bool, options, is_deniable=True)
            ]

    def ask(self, ctx: AttemptContext) -> Command[Any] | bool:
        """Returns the command that resumes the graph, or for a breakpoint, whether to go on."""
        return self._resume(iter([question.ask(ctx) for question in self._all()]))

    async def aask(self, ctx: AttemptContext) -> Command[Any] | bool:
        """Does what `ask` does, with all the questions open at once."""
        if len(questions := self._all()) == 1:
            return self._resume(iter([await questions[0].aask(ctx)]))
        tasks = [asyncio.create_task(question.aask(ctx)) for question in questions]
        try:
            return self._resume(iter(await asyncio.gather(*tasks)))
        finally:
            for task in tasks:
                task.cancel()

    def _all(self) -> list[_Question]:
        return [question for questions in self._questions.values() for question in questions]

    def _resume(self, answers: Iterator[Any]) -> Command[Any] | bool:
        if not self._stops:
            return bool(next(answers))
        resume = {}
        for id, stop in self._stops.items():
            own = [next(answers) for _ in self._questions[id]]
            resume[id] = {"decisions": own} if _is_batch_of_approvals(stop.value) else own[0]
        return Command(resume=resume)


def _questions_for(stop: Stop) -> list[_Question]:
    value, options = _as_json(stop.value), stop.options
    more = f" (The last answer was not valid: {stop.problem}.)" if stop.problem else ""
    if _is_batch_of_approvals(value):
        pairs = zip(value["action_requests"], value["review_configs"], strict=True)
        return [_approval(action, review["allowed_decisions"], options, more) for action, review in pairs]
    if isinstance(value, dict) and value.get("type") == "tool_approval" and stop.schema:
        return [_approval(value, [*_decisions_in(stop.schema)], options, more)]
    text = value.get("question") if isinstance(value, dict) else value
    if not (isinstance(text, str) and text.strip() and len(text) <= _MAX_QUESTION_CHARS):
        text = f"What is the answer for {stop.node}?"
    kind = Annotated[Any, WithJsonSchema(stop.schema)] if stop.schema else Any
    return [_Question(storable(text + more), None if value == text else value, kind, options)]


def _is_batch_of_approvals(value: Any) -> bool:
    """Returns whether an interrupt is that of LangChain's `HumanInTheLoopMiddleware`."""
    return isinstance(value, dict) and value.keys() == {"action_requests", "review_configs"}


def _approval(action: dict[str, Any], allowed: Sequence[str], options: Options, more: str) -> _Question:
    """Returns the question about one tool call, given the decisions that the middleware allows for it."""
    name, arguments, description = action["name"], action["args"], action.get("description", "")
    # The middleware's default description only repeats the name and the arguments.
    if description and f"Tool: {name}\n" not in description:
        more = f" {storable(description, _MAX_QUESTION_CHARS)}{more}"

    def approve_or_deny(is_approved: bool, reason: str) -> dict[str, Any]:
        if is_approved:
            return {"type": "approve"}
        if "reject" in allowed:
            return {"type": "reject", "message": reason} if reason else {"type": "reject"}
        return {"type": "respond", "message": reason or "The call was denied."}

    def respond(text: str, reason: str) -> dict[str, Any]:
        return {"type": "respond", "message": text}

    def edit(edited: dict[str, Any], reason: str) -> dict[str, Any]:
        return {"type": "edit", "edited_action": {"name": name, "args": edited}}

    if "approve" not in allowed and "respond" in allowed:
        return _Question(f"What is the result of {name}?{more}", arguments, str, options, respond)
    if "approve" not in allowed and "edit" in allowed:
        text = f"With which arguments may the agent call {name}?{more}"
        return _Question(text, arguments, dict[str, Any], options, edit)
    is_deniable = "reject" in allowed or "respond" in allowed
    kind = Literal[False] if "approve" not in allowed else bool if is_deniable else Literal[True]
    return _Question(
        f"May the agent call {name}?{more}", arguments, kind, options, approve_or_deny, is_deniable
    )


def _decisions_in(schema: dict[str, Any]) -> Iterator[str]:
    """Yields the kinds of decision that the JSON schema of a single call's approval allows."""
    for each in (schema, *schema.get("$defs", {}).values()):
        if kind := each.get("properties", {}).get("type", {}).get("const"):
            yield kind


def _as_json(value: Any) -> Any:
    return to_jsonable_python(value, inf_nan_mode="strings", bytes_mode="base64", serialize_unknown=True)
