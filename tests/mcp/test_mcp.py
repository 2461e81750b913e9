"""The SDK's own client, over stdio and HTTP."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from pydantic import BaseModel

from orchestrator import LeaseLost
from orchestrator.mcp import create_server
from orchestrator.mcp.replies import MAX_REPLY_CHARS
from tests.helpers import PATIENCE_S, eventually, one_step, write
from tests.http.servers import for_agents, waiters

SOURCE = """
from orchestrator import Saga

print("loading")
review = Saga("review")
review.remote("draft")

@review.step
def publish(ctx):
    print("publishing")
    return ctx.result("draft").upper()
"""


class Model:
    def __init__(self, client):
        self.client = client

    async def ask(self, tool, **arguments):
        answer = await self.client.call_tool(tool, arguments)
        [content] = answer.content
        assert len(content.text) <= MAX_REPLY_CHARS
        return answer.is_error, content.text

    async def do(self, tool, **arguments):
        is_error, text = await self.ask(tool, **arguments)
        assert not is_error, text
        return json.loads(text)

    async def refused(self, tool, **arguments):
        is_error, text = await self.ask(tool, **arguments)
        assert is_error, text
        return text


@asynccontextmanager
async def model(server, **options):
    async with Client(server, **options) as client:
        yield Model(client)


@pytest.fixture
def play(app):
    """Runs a model's part against the application."""

    def run(part, own=app):
        async def whole():
            async with model(create_server(own)) as agent:
                await part(agent)

        asyncio.run(whole())

    return run


async def write_a_draft(agent):
    assert await agent.do("list_sagas") == {"sagas": ["review"]}
    await agent.do("start_run", saga="review", input={"topic": "tides"}, id="r")
    task = await agent.do("claim_task", wait=30)
    assert (task["step"], task["input"]) == ("draft", {"topic": "tides"})
    assert await agent.do("heartbeat_task", claim_id=task["claim_id"]) == {"cancelled": False}
    await agent.do("complete_task", claim_id=task["claim_id"], result="the moon")
    while (brief := await agent.do("read_brief", run_id="r"))["status"] == "running":
        await asyncio.sleep(0.02)
    assert (brief["status"], "the moon" in brief["brief"]) == ("completed", True)


def test_a_client_finishes_a_saga_over_stdio(app, url):
    arguments = ["-m", "orchestrator", "mcp", write("flow.py", SOURCE), "--work", "--db", url]

    async def part():
        async with model(StdioServerParameters(command=sys.executable, args=arguments)) as agent:
            await write_a_draft(agent)

    asyncio.run(part())
    assert app.get("r").result() == "THE MOON"


@pytest.mark.parametrize(("backend", "mode"), [("sqlite", "legacy"), ("postgres", "auto")])
def test_a_client_finishes_a_saga_over_http(serve, make_app, mode):
    http = serve(app := make_app(for_agents("draft")), mount="/sagas")
    headers = {"Authorization": f"Bearer {app.tokens.create('writer', ['work'])}"}

    async def part():
        async with httpx2.AsyncClient(headers=headers, trust_env=False, timeout=60) as client:
            transport = streamable_http_client(f"{http.root}/mcp", http_client=client)
            async with model(transport, mode=mode) as agent:
                await write_a_draft(agent)

    asyncio.run(part())
    assert {each.actor for each in app.get("r").events()} == {"writer"}
    assert app.get("r").status().steps["draft"].owner == "writer"


def test_a_signal_can_depend_on_the_version_that_was_read(play, app):
    run = app.enqueue("quote", id="r")
    signal = {"run_id": "r", "name": "go", "expected_version": run.status().version}
    app.claim(worker="other")

    async def part(agent):
        assert "read_brief with run_id 'r'" in await agent.refused("signal_run", **signal)
        await agent.do("signal_run", **signal, despite_progress=True)
        await agent.refused("signal_run", **signal, despite_progress=True)

    play(part)
    assert len(run.events(type="SignalReceived")) == 1


def test_a_conflict_says_what_to_read_again(play, app):
    async def part(agent):
        await agent.do("write_fact", key="price", value=5, expected_version=0)
        stale = await agent.refused("write_fact", key="price", value=6, expected_version=0)
        assert "Call read_fact with key 'price'" in stale
        await agent.do("enqueue_task", name="quote", id="r")
        assert "read_brief with run_id 'r'" in await agent.refused(
            "enqueue_task", name="quote", id="r", input=1
        )
        held = {"claim_id": (await agent.do("claim_task"))["claim_id"]}
        assert "'price' (now version 1)" in await agent.refused("complete_task", expect={"price": 0}, **held)
        await agent.do("release_task", **held)
        assert "call claim_task" in await agent.refused("heartbeat_task", **held)
        held = {"claim_id": (await agent.do("claim_task"))["claim_id"]}
        failed = await agent.do("fail_task", message="no stock", permanent=True, **held)
        assert (failed["status"], (await agent.do("claim_task"))["claimed"]) == ("compensated", False)

    play(part)


def test_text_stays_text_and_a_misspelt_argument_does_nothing(play, app):
    run = app.enqueue("t")

    async def part(agent):
        for number, value in enumerate(["null", '{"a": 1}', "[1]", "true", {"a": 1}, None, 2**70]):
            await agent.do("write_fact", key=f"k{number}", value=value, expected_version=0)
            assert app.facts.get(f"k{number}").value == value
        claim_id = (await agent.do("claim_task"))["claim_id"]
        assert "'result'" in await agent.refused("complete_task", claim_id=claim_id, results="lost")
        assert (await agent.refused("complete_task")).endswith("claim_id: Field required.")
        await agent.do("complete_task", claim_id=claim_id, result="[]")

    play(part)
    assert run.result() == "[]"


def test_answers_are_bounded_and_the_rest_can_be_read(play, app):
    large = {"text": 'a "quoted" é\n' * 1_500}
    app.enqueue("t", large, id="r", labels={f"{number}": "v" * 500 for number in range(60)})
    keys = [f"{number:02}" + "k" * 500 for number in range(30)]
    app.facts.put_many(dict.fromkeys(keys, large), expect=dict.fromkeys(keys, 0))

    async def part(agent):
        task = await agent.do("claim_task")
        assert task["cut"].keys() == {"input", "labels"}
        for tool, arguments in (
            ("read_value", {"run_id": "r", "what": "input"}),
            ("read_fact", {"key": keys[0]}),
        ):
            text, offset = "", 0
            while offset is not None:
                found = await agent.do(tool, offset=offset, **arguments)
                text, offset = text + found["json_part"], found["next_offset"]
            assert json.loads(text) == large
        listed, after = [], None
        while not listed or after:
            page = await agent.do("list_facts", after=after)
            listed, after = listed + [each["key"] for each in page["facts"]], page["next"]
        assert listed == keys
        await agent.do("read_brief", run_id="r", max_chars=10**6)
        await agent.refused("claim_task", tags=[1] * 5_000)
        await agent.refused("x" * 20_000)
        await agent.do("complete_task", claim_id=task["claim_id"])

    play(part)


def test_a_model_votes_and_bids(play, app):
    vote = app.decisions.vote(
        "v",
        voters={"ann": 2, "bob": 1},
        choices=["ship", "hold"],
        timeout=3600,
        default="hold",
        subject="Ship?",
    )
    auction = app.decisions.auction("a", timeout=3600, require={"tons": 5}, bidders=["ann"])

    async def part(agent):
        assert [each["decision_id"] for each in (await agent.do("list_decisions"))["decisions"]] == ["a", "v"]
        assert (await agent.do("read_decision", decision_id="v"))["subject"] == "Ship?"
        assert await agent.do("read_decision", decision_id="a", field="require") == {"value": {"tons": 5}}
        assert "ann" in await agent.refused("vote", decision_id="v", voter="anne", choice="ship")
        assert (await agent.do("read_decision", decision_id="v"))["choices"] == ["hold", "ship"]
        assert "mean 'ship'" in await agent.refused("vote", decision_id="v", voter="ann", choice="Ship")
        await agent.do("vote", decision_id="v", voter="ann", choice="ship", term=1)
        assert "carry on" in await agent.refused("vote", decision_id="v", voter="bob", choice="ship")
        await agent.do("bid", decision_id="a", bidder="ann", cost=9.5, offers={"tons": 6})

    play(part)
    assert (vote.status().choice, auction.status().choice) == ("ship", "ann")


def test_a_task_is_read_without_the_engines_metadata(play, app):
    class Order(BaseModel):
        item: str
        count: int = 1

    app.enqueue("pack", Order(item="piano"))

    async def part(agent):
        task = await agent.do("claim_task")
        found = await agent.do("read_task", claim_id=task["claim_id"], field="input")
        assert found["value"] == task["input"] == {"item": "piano", "count": 1}

    play(part)


def test_the_undo_of_a_late_result_reads_that_result(play, app):
    run = app.start(for_agents("draft"))
    late = app.claim(worker="slow", lease=0.01)
    eventually(lambda: app.claim(worker="quick")).fail("no", permanent=True)
    app.claim(worker="quick").complete()
    with pytest.raises(LeaseLost):
        late.complete("L" * 20_000)

    async def part(agent):
        task = await agent.do("claim_task")
        found = await agent.do("read_task", claim_id=task["claim_id"], field="result", offset=18_000)
        assert (list(task["cut"]), found["json_part"]) == (["result"], "L" * 2_001 + '"')
        await agent.do("complete_task", claim_id=task["claim_id"])

    play(part)
    assert run.status().status == "compensated"


def test_a_client_that_hangs_up_while_it_waits_is_given_nothing(http, app):
    asked = {"name": "claim_task", "arguments": {"wait": 100}}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": asked}).encode()
    kinds = "Content-Type: application/json", "Accept: application/json, text/event-stream"
    with http.raw("POST /mcp", *kinds, f"Content-Length: {len(body)}") as peer:
        peer.sendall(body)
        eventually(lambda: waiters(http))
    eventually(lambda: not waiters(http))
    app.enqueue("t")

    assert app.claim(worker="here").attempt == 1


def test_the_command_stops_on_sigterm_while_its_input_is_open(spawn, app, url):
    run = app.start(one_step(lambda ctx: None))
    source = """
        from orchestrator import Saga

        saga = Saga("saga")
        saga.step(lambda ctx: print("noise"), name="step")
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = spawn("-m", "orchestrator", "mcp", write("flow.py", source), "--work", "--db", url, **pipes)
    run.wait(PATIENCE_S)
    process.terminate()

    assert (process.wait(PATIENCE_S), process.stdout.read()) == (0, b"")
    assert b"noise" in process.stderr.read()


def test_a_cancelled_wait_takes_no_task(http, app):
    def send(**message):
        headers = {"Accept": "application/json, text/event-stream"}
        return http.post(f"{http.root}/mcp", json={"jsonrpc": "2.0", **message}, headers=headers)

    with ThreadPoolExecutor() as pool:
        poll = pool.submit(
            send, id=7, method="tools/call", params={"name": "claim_task", "arguments": {"wait": 100}}
        )
        eventually(lambda: waiters(http))
        send(method="notifications/cancelled", params={"requestId": 7})
        app.enqueue("t")
        assert "nothing was claimed" in poll.result().text
    assert app.claim(worker="here").attempt == 1
