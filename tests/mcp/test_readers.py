"""The tools that read streams and questions, and the budgets of the runs that a client starts."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator import workflow
from orchestrator.mcp.replies import MAX_REPLY_CHARS
from tests.helpers import eventually
from tests.http.servers import waiters
from tests.http.test_streams import FAIL, applied, speaking, spoken


@workflow
def asking(ctx, subject):
    ctx.spend("tokens", 7)
    return ctx.ask("May I? " * 500, subject=subject).value


@pytest.fixture
def app(make_app):
    return make_app(asking)


def reply(client, tool, **arguments):
    is_error, text = client.tool(tool, **arguments)
    assert not is_error and len(text) <= MAX_REPLY_CHARS, text
    return json.loads(text)


def whole(client, tool, **arguments):
    """Puts the parts of a large value together, and gives it with the last reply."""
    parts = [reply(client, tool, **arguments)]
    while parts[-1]["next_offset"]:
        parts.append(reply(client, tool, **arguments, offset=parts[-1]["next_offset"]))
    return json.loads("".join(each["json_part"] for each in parts)), parts[-1]


def test_read_stream_waits_for_chunks_and_retractions(http, app):
    with speaking(app) as say, ThreadPoolExecutor() as pool:
        update = reply(http, "read_stream", run_id="r")
        for order, expected in (("Yes", (0, ["Yes"])), (FAIL, (1, []))):
            poll = pool.submit(reply, http, "read_stream", run_id="r", after=update["cursor"], wait=60)
            eventually(lambda: waiters(http))
            say(order)
            update = poll.result()
            assert (update["retracted"], update["chunks"]) == expected
    assert "cursor" in http.tool("read_stream", run_id="r", after="7")[1]
    assert "no run" in http.tool("read_stream", run_id="nobody")[1]


def test_a_long_stream_and_a_large_chunk_come_in_parts(http, app):
    chunks = [*(f"word {each} " for each in range(1_000)), '"é' * 4_000, "last"]
    spoken(app, *chunks)
    updates = [reply(http, "read_stream", run_id="r")]
    while not updates[-1]["ended"]:
        arguments = {"run_id": "r", "after": updates[-1]["cursor"]}
        if "json_part" in (update := reply(http, "read_stream", **arguments)):
            value, update = whole(http, "read_stream", **arguments)
            update["chunks"] = [value]
        updates.append(update)
    assert applied(updates) == chunks


def test_questions_are_listed_in_pages_and_read_whole(http, app, holder):
    app.start_many(asking, ["x" * 9_000] * 21)
    app.drain()
    pages = [reply(http, "list_questions")]
    while pages[-1]["next_after"]:
        pages.append(reply(http, "list_questions", after=pages[-1]["next_after"]))

    assert [each["id"] for page in pages for each in page["questions"]] == [
        each.id for each in app.questions()
    ]
    assert len(pages) > 1 and {page["total"] for page in pages} == {21}
    model, first = holder("model", "work"), pages[0]["questions"][0]
    assert "needs the scope 'read'" in model.tool("list_questions")[1]
    assert reply(model, "list_questions", run_id=first["run_id"])["questions"] == [first]
    found, _ = whole(model, "read_question", question_id=first["id"])
    assert (found["subject"], found["question"], found["state"]) == ("x" * 9_000, "May I? " * 500, "open")
    assert reply(holder("other", "work", "read", sagas=["other"]), "list_questions")["total"] == 0


def test_a_run_gets_its_budget_and_its_brief_has_what_it_spent(http, app):
    reply(http, "start_run", saga="asking", id="r", budget={"tokens": 10})
    reply(http, "enqueue_task", name="t", id="t", budget={"usd": 0.5})
    app.drain()

    brief = reply(http, "read_brief", run_id="r")
    assert (brief["spent"], brief["budget"]) == ({"tokens": 7}, {"tokens": 10})
    assert app.get("t").status().budget == {"usd": 0.5}
    for budget in ({"tokens": -1}, {"tokens": "many"}, {"tokens": True}, 5):
        assert http.tool("start_run", saga="asking", budget=budget)[0], budget
