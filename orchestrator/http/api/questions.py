"""This module has the routes that list the questions that runs have asked, and that answer them."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from fastapi import Query
from starlette.responses import Response

from orchestrator import argument_parsing
from orchestrator.app import question_reports
from orchestrator.app.authorization import QuestionCriteria
from orchestrator.app.question_reports import AnswerReport, QuestionReport
from orchestrator.http.openapi_schema_names import schema_name
from orchestrator.http.parameters import After, Labels, Limit, PathName, RequestBody
from orchestrator.http.permissions import (
    READ,
    SIGNAL_OR_OPERATE,
    can_answer_question,
    can_read_question,
    checked_in_route,
)
from orchestrator.http.responses import json_response, page_response, read_in_batches
from orchestrator.http.routing import Call, RouteGroup

routes = RouteGroup("questions")

schema_name("Question")(QuestionReport)
schema_name("GivenAnswer")(AnswerReport)

_TOTAL = {"description": "How many open questions match, on all pages.", "schema": {"type": "integer"}}


@schema_name("Answer")
class AnswerBody(RequestBody):
    """This body answers a question. `value` must fit the question's `schema`.

    `by` names who answers. It defaults to the access token's name, and may be one in its `acts_as`.
    """

    value: Any
    reason: str = ""
    by: str | None = None


@schema_name("Answered")
@dataclass(frozen=True, slots=True)
class AnsweredResponse:
    """This response has the id of the question that was answered, and the name that the answer is under."""

    id: str
    by: str


@routes(
    "GET /questions",
    READ,
    checked_in_route,
    list[QuestionReport],
    responses={200: {"headers": {"X-Total-Count": _TOTAL}}},
)
def list_questions(
    call: Call,
    saga: str | None = None,
    run: Annotated[str | None, Query(description="Only those of this run and of its descendants.")] = None,
    label: Labels = None,
    approver: Annotated[str | None, Query(description="Only those that this person may answer.")] = None,
    after: After = None,
    limit: Limit = 100,
) -> Response:
    """Lists the open questions, oldest first. The header `X-Total-Count` says how many match."""
    criteria = QuestionCriteria(saga, run, argument_parsing.pairs(label, "label"), approver)
    found = read_in_batches(partial(call.access.questions, criteria), "id", after, limit)
    response = page_response(call.request, found, limit)
    response.headers["X-Total-Count"] = str(call.access.count_questions(criteria))
    return response


@routes("GET /questions/{id}", READ, can_read_question, QuestionReport)
def get_question(call: Call, id: PathName) -> Response:
    """Returns one question, even if it is no longer open, with its `state` and any `answer`."""
    return json_response(question_reports.current_report(call.app, id))


@routes("POST /questions/{id}/answer", SIGNAL_OR_OPERATE, can_answer_question, AnsweredResponse)
def answer_question(call: Call, id: PathName, body: AnswerBody) -> Response:
    """Answers a question, and lets its run go on.

    Returns 422 for a value of the wrong type, and 403 for a name that is not one of the approvers. The
    question then stays open. Returns 409 if the question is no longer open.
    """
    return json_response(AnsweredResponse(id, call.access.answer(id, body.value, body.by, body.reason)))
