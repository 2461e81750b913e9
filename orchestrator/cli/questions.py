"""This module holds `questions` and `answer`, the commands for what runs have asked people."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import Group, RenderableType
from rich.text import Text
from typer import Argument, Option

from orchestrator.cli import flags, terminal
from orchestrator.cli.app_loader import load_app, open_database
from orchestrator.cli.command_registration import CommandSet, Panel
from orchestrator.cli.formatting import field_list, short_json, table, timestamp
from orchestrator.cli.terminal import safe_lines, show, text
from orchestrator.errors import InvalidInput, NotFound

if TYPE_CHECKING:
    from orchestrator import Orchestrator
    from orchestrator.app.question_reports import QuestionReport

_YES_OR_NO = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}
_MAX_IDS_NAMED = 3

commands = CommandSet(Panel.CONTROL)


@commands.add("orchestrator questions --approver ana", "orchestrator questions order-7@q12")
def questions(
    id: Annotated[
        str | None,
        Argument(metavar="[ID]", help="The id of a question or of a run, to show its questions in full."),
    ] = None,
    saga: flags.SagaFilter = None,
    labels: flags.LabelFilter = None,
    approver: Annotated[
        str | None, Option(metavar="NAME", help="List only the questions that this person may answer.")
    ] = None,
    after: flags.AfterId = None,
    limit: flags.Limit = 100,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """List the questions that are waiting for an answer.

    A run asks a question with ctx.ask. The oldest open question is listed first. With a question's id, the
    command also shows one that has been answered.
    """
    from orchestrator.app.question_reports import report_of

    with open_database(db) as app:
        if id is not None and (named := _question_unless_run(app, id)) is not None:
            show([named], render_questions, as_json)
            return
        found = app.questions(
            saga=saga, run=id, labels=flags.labels(labels), approver=approver, after=after, limit=limit
        )
    page = list(map(report_of, found))
    show(page, render_questions if id is not None and page else _render_list, as_json)
    terminal.hint_next_page(page, limit, as_json)


@commands.add(
    "orchestrator answer order-7@q12 yes --by ana",
    """orchestrator answer order-8@q4 '{"cents": 500}' --reason 'Half of it'""",
    takes_negatives=True,
)
def answer(
    id: Annotated[str, Argument(metavar="QUESTION", help="The question's id, such as order-7@q12.")],
    value: Annotated[
        str, Argument(metavar="VALUE", help="The answer: yes or no, text, JSON, or @ and a JSON file's name.")
    ],
    by: Annotated[str | None, Option(metavar="NAME", help="Who answers. Default: your user name.")] = None,
    reason: Annotated[str, Option(metavar="TEXT", help="Why. The run gets this with the answer.")] = "",
    target: Annotated[
        str | None,
        Option(
            "--app", metavar="APP", help="Also run the validators of the answer's class in this application."
        ),
    ] = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Answer a question, so that a worker can go on with its run.

    An answer of the wrong type is refused, and the question stays open.
    """
    from orchestrator.app import internal_api
    from orchestrator.app.question_reports import current_report

    flags.reject_unknown(id, value)
    with load_app(target, db, must_exist=True) as app:
        if _question_unless_run(app, id) is None:
            # By the time of the answer, the run may be asking something other than what the user has read.
            ids = " or ".join(each.id for each in app.questions(run=id, limit=_MAX_IDS_NAMED))
            advice = f"Name the question, such as {ids}." if ids else "It has no open question."
            raise InvalidInput(f"{id!r} is a run, and an answer is for one question. {advice}")
        question = app.question(id)
        given = _parse_answer(value, question.schema, internal_api.max_value_bytes(app))
        question.answer(given, by=internal_api.default_actor(app) if by is None else by, reason=reason)
        show(current_report(app, id), _render_question, as_json)


def render_questions(page: Sequence[QuestionReport], more_flags: str = "") -> RenderableType:
    """Formats questions in full, each with the command that answers it, which ends with `more_flags`."""
    return Group(*(_render_question(each, more_flags) for each in page))


def _question_unless_run(app: Orchestrator, id: str) -> QuestionReport | None:
    """Returns the question with this id, or None if it is a run's id. Raises `NotFound` if it is neither."""
    from orchestrator.app.question_reports import current_report

    try:
        return current_report(app, id)
    except NotFound:
        try:
            app.get(id)
        except NotFound:
            raise NotFound(f"There is no question or run {id!r}. See: orchestrator questions") from None
        return None


def _parse_answer(value: str, schema: dict[str, Any], max_value_bytes: int) -> Any:
    """Parses an answer. What a bare word or number means depends on the type that the question asks for."""
    if value.startswith("@"):
        return flags.json_value(value, max_value_bytes, "VALUE")
    kinds = {each.get("type") for each in _alternatives(schema) if isinstance(each.get("type"), str)}
    if kinds - {"null"} == {"boolean"} and value.lower() in _YES_OR_NO:
        return _YES_OR_NO[value.lower()]
    is_json = (len(value) > 1 and value[0] == value[-1] == '"') or (value == "null" and "null" in kinds)
    return value if kinds - {"null"} == {"string"} and not is_json else flags.json_or_text(value, "VALUE")


def _alternatives(schema: dict[str, Any]) -> list[dict[str, Any]]:
    return [each for each in schema.get("anyOf", [schema]) if isinstance(each, dict)]


def _placeholder(schema: dict[str, Any]) -> str:
    """Returns what stands for the answer in the command that gives it, such as `yes|no`."""
    choices, kind = schema.get("enum"), schema.get("type")
    if choices and all(isinstance(each, str) for each in choices):
        return "|".join(map(shlex.quote, choices))
    words = {"boolean": "yes|no", "string": "TEXT", "integer": "NUMBER", "number": "NUMBER"}
    return words.get(kind, "JSON") if isinstance(kind, str) else "JSON"


def _render_list(page: list[QuestionReport]) -> RenderableType:
    if not page:
        return text("No open questions.")
    rows = [
        (
            each.id,
            each.question,
            "" if each.subject is None else short_json(each.subject),
            ", ".join(each.approvers or ["anyone"]),
            timestamp(each.asked_at),
        )
        for each in page
    ]
    hint = text("Read one with: orchestrator questions ID", "dim")
    return Group(table(("id", "question", "about", "approvers", "since"), rows), hint)


def _render_question(question: QuestionReport, more_flags: str = "") -> RenderableType:
    """Formats one question. Its subject is never shortened, since that is what a person approves."""
    is_open, given, schema = question.state == "open", question.answer, question.schema
    is_plain = schema.keys() <= {"type", "enum", "title"} and _placeholder(schema) != "JSON"
    fields = [
        ("id", question.id),
        ("run", f"{question.run_id} of saga {question.saga}"),
        ("question", Text(safe_lines(question.question))),
        ("about", question.subject is not None and json.dumps(question.subject, ensure_ascii=False)),
        ("schema", is_open and not is_plain and json.dumps(schema, ensure_ascii=False)),
        ("approvers", ", ".join(question.approvers or ())),
        ("asked", timestamp(question.asked_at)),
        ("expires", is_open and question.expires_at and timestamp(question.expires_at)),
        ("asked again because", question.refusal),
        ("state", question.state.replace("_", " ")),
        ("answer", given and f"{json.dumps(given.value, ensure_ascii=False)} by {given.by}"),
        ("reason", given and given.reason),
    ]
    if not is_open:
        return field_list(fields)
    by = " --by NAME" if question.approvers else ""
    command = f"orchestrator answer {shlex.quote(question.id)} {_placeholder(schema)}{by}{more_flags}"
    return Group(field_list(fields), Text(), text(command, "bold"), Text())
