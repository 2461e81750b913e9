"""What a model records under its claim, with the SDK's own client."""

import asyncio
import json

import httpx2
import pytest
from mcp.client.streamable_http import streamable_http_client

from tests.conformance.test_external_agents import remote, streamed
from tests.http.conftest import both
from tests.mcp.test_mcp import model, play  # noqa: F401


@pytest.fixture
def play_over_http(http, app):
    """Runs a model's part against a real server, with a `work` token."""

    def run(part, name="writer", **restriction):
        headers = {"Authorization": f"Bearer {app.tokens.create(name, ['work'], **restriction)}"}

        async def whole():
            async with (
                httpx2.AsyncClient(headers=headers, trust_env=False, timeout=60) as client,
                model(streamable_http_client(f"{http.root}/mcp", http_client=client)) as agent,
            ):
                await part(agent)

        asyncio.run(whole())

    return run


async def claimed(agent, **arguments):
    task = await agent.do("claim_task", **arguments)
    return task, {"claim_id": task["claim_id"]}


@both
def test_a_model_checkpoints_streams_spends_and_asks(play_over_http, app):
    run = app.start(remote(attempts=1), budget={"tokens": 100})

    async def part(agent):
        _, own = await claimed(agent)
        for _ in range(2):
            assert (await agent.do("write_chunks", **own, values=["[1]", 2], offset=0))["next_offset"] == 2
            assert (await agent.do("checkpoint_task", **own, name="draft", value="[1]"))["value"] == "[1]"
            await agent.do("spend_budget", **own, name="tokens", amount=60, id="call-1")
        for _ in range(2):
            asked = await agent.do("ask_question", **own, question="Title?", answer_schema={"type": "string"})
        assert "call claim_task" in asked["note"]
        assert "call claim_task" in await agent.refused("write_chunks", **own, values=["late"])
        app.question(asked["question_id"]).answer("Tides", by="ana")

        _, own = await claimed(agent)
        await agent.do("write_chunks", **own, values=["lost"])
        await agent.do("retry_task_after", **own, seconds=0)
        task, own = await claimed(agent)
        assert (task["checkpoints"], task["answers"][0]["value"]) == ({"draft": "[1]"}, "Tides")
        for upfront, advice in (True, "was not counted"), (False, "was counted"):
            text = await agent.refused("spend_budget", **own, name="tokens", amount=60, upfront=upfront)
            assert advice in text and "budget of 100 tokens" in text and "complete_task" in text
        await agent.do("complete_task", **own, result="short")

    play_over_http(part)
    assert (run.result(), streamed(run), run.status().spent) == ("short", ["[1]", 2], {"tokens": 120})


@both
def test_a_model_uses_markers_and_opens_decisions_for_its_task(play_over_http, app):
    app.start(remote())
    app.markers.claim("taken", "rival", ttl=600)
    app.claim("other", worker="rival", tags=["gpu"])

    async def part(agent):
        _, own = await claimed(agent)
        assert [each["name"] for each in (await agent.do("list_peers", tags=["gpu"]))["peers"]] == ["rival"]
        won = [(await agent.do("claim_marker", key=key, **own))["won"] for key in ("free", "taken")]
        assert won == [True, False]
        assert (await agent.do("release_marker", key="taken", **own))["claims"] == 1
        assert (await agent.do("claim_marker", key="mine"))["agent"] == "writer"
        await agent.do("open_vote", decision_id="v", voters={"writer": 2}, default="no", timeout=600, **own)
        assert (await agent.do("vote", decision_id="v", choice="yes"))["choice"] == "yes"
        await agent.do(
            "open_consensus", decision_id="c", members=["writer"], proposal="a", timeout=600, **own
        )
        await agent.do("propose", decision_id="c", proposal="b")
        assert (await agent.do("vote", decision_id="c", choice=True, proposal="b"))["choice"] == "b"
        await agent.do("open_auction", decision_id="owned", timeout=600, **own)
        await agent.do("open_auction", decision_id="free", timeout=600, bidders=["writer"], default=None)
        assert (await agent.do("bid", decision_id="free", cost=1))["choice"] == "writer"
        assert (await agent.do("decline_award", decision_id="free"))["choice"] is None
        assert "Use another id" in await agent.refused("open_auction", decision_id="v", timeout=600, **own)

        await agent.do("fail_task", **own, message="no", permanent=True)
        assert (await agent.do("read_decision", decision_id="owned"))["state"] == "withdrawn"
        assert (await agent.do("read_marker", key="free"))["winner"] is None
        assert [each["key"] for each in (await agent.do("list_markers"))["markers"]] == ["mine", "taken"]
        assert "call claim_task" in await agent.refused("claim_marker", key="late", **own)

    play_over_http(part)


def test_a_restricted_token_works_on_its_task_and_nothing_shared(play_over_http, app):
    app.start(remote())
    app.claim("other", worker="rival")

    async def part(agent):
        _, own = await claimed(agent)
        await agent.do("checkpoint_task", **own, name="a", value=1)
        assert [each["name"] for each in (await agent.do("list_peers"))["peers"]] == ["writer"]
        for tool, arguments in {
            "claim_marker": own | {"key": "k"},
            "release_marker": own | {"key": "k"},
            "read_marker": {"key": "k"},
            "list_markers": {},
            "open_vote": own | {"decision_id": "d", "voters": ["a"], "default": 1, "timeout": 1},
            "open_consensus": own | {"decision_id": "d", "members": ["a"], "proposal": 1, "timeout": 1},
            "open_auction": own | {"decision_id": "d", "timeout": 1},
            "retry_task_after": own | {"seconds": 1, "scope": "queue"},
        }.items():
            assert "restricted" in await agent.refused(tool, **arguments), tool

    play_over_http(part, sagas=["review"])


def test_large_fields_are_cut_and_read_in_parts(play, app):  # noqa: F811
    app.start(remote())
    for number in range(30):
        app.claim("other", worker=f"peer-{number:02}", tags=["t" * 500])

    async def read(agent, own, field):
        text, offset = "", 0
        while offset is not None:
            part = await agent.do("read_task", **own, field=field, offset=offset)
            text, offset = text + part["json_part"], part["next_offset"]
        return json.loads(text)

    async def part(agent):
        _, own = await claimed(agent)
        assert "value" in (await agent.do("checkpoint_task", **own, name="a", value="x" * 9_000))["cut"]
        asked = await agent.do("ask_question", **own, question="Fine?", subject="y" * 9_000)
        app.question(asked["question_id"]).answer(True, by="ana")
        task, own = await claimed(agent)
        assert {*task["cut"]} == {"checkpoints", "answers"}
        assert await read(agent, own, "checkpoints") == {"a": "x" * 9_000}
        assert (await read(agent, own, "answers"))[0]["subject"] == "y" * 9_000

        names, page = [], {"next": ""}
        while page["next"] is not None:
            page = await agent.do("list_peers", queue="other", after=page["next"])
            names += [each["name"] for each in page["peers"]]
        assert names == [f"peer-{number:02}" for number in range(30)]

    play(part)


def test_bad_input_is_refused_and_the_claim_is_kept(play, app):  # noqa: F811
    run = app.start(remote())

    async def part(agent):
        _, own = await claimed(agent)
        for tool, arguments, advice in [
            ("write_chunks", {"values": "text"}, "values"),
            ("write_chunks", {"values": [1], "offset": 3}, "from offset 0 first"),
            ("ask_question", {"question": "Which?", "schema": {}}, "answer_schema"),
            ("ask_question", {"question": "Which?", "answer_schema": {"$ref": "#/a"}}, "#/$defs/name"),
            ("spend_budget", {"name": "tokens", "amount": True}, "amount"),
            ("spend_budget", {"name": "tokens", "amount": -1}, "from 0 to"),
            ("retry_task_after", {"seconds": -1}, "duration"),
            ("claim_marker", {"key": "k", "ttl": 0}, "ttl"),
            ("open_vote", {"decision_id": "d", "voters": [], "default": 1, "timeout": 1}, "voters"),
        ]:
            assert advice in await agent.refused(tool, **own, **arguments), tool

    play(part)
    assert run.events()[-1].type == "TaskClaimed"
