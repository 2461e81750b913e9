"""A Pydantic AI agent with `SagaDurability`, whose real OpenAI client talks to the local provider."""

import asyncio
import gc
import json
import subprocess
import sys
import threading
import weakref
from datetime import timedelta

import pytest
from fastmcp.client.transports import StdioTransport
from openai import AsyncOpenAI
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    ModelMessagesTypeAdapter,
    ModelResponse,
    ModelRetry,
    PromptedOutput,
    RunContext,
    TextPart,
    Tool,
    UserError,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls, Hooks, ModelFallback, RetryOnModelErrors
from pydantic_ai.exceptions import ModelHTTPError, UnexpectedModelBehavior
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.models.test import TestModel as ScriptlessModel
from pydantic_ai.providers.openai import OpenAIProvider

from orchestrator import Context, DefinitionError, InvalidInput, Permanent, Retry, RetryAfter, step, workflow
from orchestrator.app.doctor import examine
from orchestrator.integrations.pydantic_ai import (
    SagaDurability,
    fail_external_event,
    resolve_external_event,
    tool,
)
from orchestrator.testing import advance, prove, stub
from tests.agents.effects import effects, note
from tests.helpers import PATIENCE_S, types
from tests.servers.model_provider import API_KEY, Call, Failure, Hold, Reply, in_turn, rate_limited

HOUR = 3_600


@step(name="book for pydantic-ai", retry=Retry(max_attempts=2, initial_delay=0))
def booking(ctx: Context, what: str, nights: int = 1) -> str:
    """Books something.

    Args:
        what: The thing to book.
    """
    if what == "moon":
        raise Permanent("sold out")
    if what == "it":
        raise ModelRetry("say what")
    note("book", what)
    return f"booked {what}"


@booking.compensate
def cancel(ctx: Context, result: str | None, what: str, nights: int = 1) -> None:
    note("cancel", what)


def book(**options):
    return tool(booking, name="book", **options)


def weather(city: str) -> str:
    note("weather", city)
    return f"sunny in {city}"


class Refund(BaseModel):
    cents: int


@pytest.fixture
def make_model(provider):
    def make(name="gpt-test", kind=OpenAIChatModel):
        client = AsyncOpenAI(base_url=provider.url, api_key=API_KEY, max_retries=0)
        return kind(name, provider=OpenAIProvider(openai_client=client))

    return make


@pytest.fixture
def make_agent(make_model):
    def make(*tools, durability=None, capabilities=(), model=None, **options):
        own = [*capabilities, SagaDurability(**(durability or {}))]
        return Agent(model or make_model(), tools=tools, capabilities=own, **options)

    return make


@pytest.fixture
def replayed(make_app):
    """Runs `body(ctx)` up to a wait, replays it in another application, and returns the run at its end."""

    def run_twice(body, **options):
        @workflow
        async def chat(ctx):
            output = await body(ctx)
            await keep.acall(ctx, output)
            await ctx.await_for("go on")
            return output

        first = make_app(chat)
        run = first.start(chat, **options)
        advance(first, HOUR)
        if run.status().status in ("running", "waiting"):
            run.signal("go on")
            make_app(chat).drain()
        return run

    return run_twice


@step(name="keep for pydantic-ai")
def keep(ctx: Context, value: object) -> None:
    """A replay that computes another value than the first pass did diverges at this call."""


def asking(agent, prompt="Hi", **options):
    async def body(ctx):
        return (await agent.run(prompt, **options)).output

    return body


def chat_with(agent):
    return workflow(asking(agent), name="chat")


def calling(*calls):
    """Returns a script that makes these calls at once, and then answers with their results."""
    return lambda request: " + ".join(request.results) if request.results else Reply(calls=calls)


def streamed(run, name="output"):
    values = []
    for chunk in run.stream(name, timeout=PATIENCE_S):
        values[len(values) - chunk.retracted :] = [chunk.value]
    return [each for each in values if each is not None]


def log_of(run):
    return json.dumps([event.data for event in run.events()], default=str)


# Recording


@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel])
def test_a_replay_repeats_no_call(provider, make_agent, make_model, replayed, kind):
    provider.script = calling(
        Call("weather", {"city": "Oslo"}), Call("book", {"what": "car"}), Call("weather", {"city": "Rome"})
    )
    run = replayed(asking(make_agent(weather, book(), model=make_model(kind=kind))))
    assert run.result() == "sunny in Oslo + booked car + sunny in Rome"
    assert sorted(effects()) == ["book car", "weather Oslo", "weather Rome"]
    assert len(provider.requests) == 2
    assert run.status().spent == {"tokens": 30, "input_tokens": 20, "output_tokens": 10, "requests": 2}
    assert streamed(run) == [run.result()]
    assert API_KEY not in log_of(run)


@pytest.mark.parametrize("place", ["sync workflow", "sync step", "async step"])
def test_an_agent_is_durable_wherever_it_runs(provider, make_agent, make_app, place):
    provider.script = calling(
        Call("weather", {"city": "Oslo"}), Call("book", {"what": "car"}), Call("book", {"what": "bed"})
    )
    agent = make_agent(weather, book(requires_approval=True))

    def talk(ctx):
        output = agent.run_sync("Hi").output
        ctx.wait_for("go on")
        return output

    async def atalk(ctx):
        output = (await agent.run("Hi")).output
        await ctx.await_for("go on")
        return output

    inner = step(atalk if place == "async step" else talk)
    chat = workflow(talk if place == "sync workflow" else lambda ctx: inner(ctx), name="chat")
    run = make_app(chat).run(chat)
    questions = make_app().questions()
    assert len(questions) == 2
    for question in questions:
        question.answer(True, by="ana")
        make_app(chat).drain()
    run.signal("go on")
    make_app(chat).drain()
    assert run.result(0) == "sunny in Oslo + booked car + booked bed"
    assert (len(provider.requests), sorted(effects())) == (2, ["book bed", "book car", "weather Oslo"])


def test_outside_a_run_the_agent_is_an_ordinary_one(provider, make_agent):
    provider.script = calling(Call("weather", {"city": "Oslo"}))
    assert asyncio.run(make_agent(weather).run("Hi")).output == "sunny in Oslo"
    assert not any(request.is_streamed for request in provider.requests)


def test_concurrent_runs_of_one_agent_keep_their_own_answers(provider, make_agent, replayed):
    last_has_come = threading.Event()

    def script(request):
        if request.prompt == "slow" and not request.results:
            assert last_has_come.wait(PATIENCE_S)
        elif request.results:
            last_has_come.set()
        return calling(Call("weather", {"city": f"{request.prompt} {len(provider.requests)}"}, "same id"))(
            request
        )

    provider.script, agent = script, make_agent(weather)

    async def body(ctx):
        results = await asyncio.gather(*(agent.run(prompt) for prompt in ("slow", "fast", "fast")))
        return [each.output for each in results]

    outputs = replayed(body).result()
    assert [output.split()[2] for output in outputs] == ["slow", "fast", "fast"]
    assert (len(provider.requests), len(effects())) == (6, 3)


def test_a_named_model_is_built_once_for_a_run_of_the_agent(provider, make_agent, app, monkeypatch):
    provider.script, built, build = calling(Call("weather", {"city": "Oslo"})), [], OpenAIProvider.__init__
    monkeypatch.setattr(
        OpenAIProvider, "__init__", lambda *args, **kwargs: built.append(build(*args, **kwargs))
    )
    run = app.run(chat_with(make_agent(weather, model="openai-chat:gpt-test")))
    assert (run.result(0), len(provider.requests), len(built)) == ("sunny in Oslo", 2, 1)


def test_each_run_of_an_agent_may_bring_its_own_model(provider, make_agent, make_model, replayed):
    provider.script, agent, given = lambda request: request.model, make_agent(), []

    async def ask(name):
        given.append(weakref.ref(model := make_model(name)))
        return (await agent.run("Hi", model=model)).output

    async def body(ctx):
        with agent.override(model=ScriptlessModel(custom_output_text="test")):
            first = (await agent.run("Hi")).output
        return [first, *await asyncio.gather(ask("ana"), ask("bo")), await ask("cy")]

    assert (replayed(body).result(0), len(provider.requests)) == (["test", "ana", "bo", "cy"], 3)
    gc.collect()
    assert [each() for each in given[-3:]] == [None] * 3


def test_messages_and_usage_are_the_same_in_a_replay(provider, make_agent, replayed):
    expert = make_agent(name="expert")

    async def consult(ctx: RunContext, question: str) -> str:
        return (await expert.run(question, usage=ctx.usage)).output

    front = calling(Call("consult", {"question": "why"}), Call("consult", {"question": "how"}))
    provider.script = lambda request: front(request) if request.tools else f"that is {request.prompt}"
    agent = make_agent(consult)

    async def body(ctx):
        result = await agent.run("Hi")
        return [
            result.usage.requests,
            ModelMessagesTypeAdapter.dump_python(result.all_messages(), mode="json"),
        ]

    run = replayed(body)
    assert run.result()[0] == run.status().spent["requests"] == len(provider.requests) == 4
    assert streamed(run) == ["that is why + that is how"]


def test_a_sub_agent_is_recorded_call_by_call_and_can_ask(provider, make_agent, make_app):
    clerk = make_agent(weather, book(requires_approval=True), name="clerk")

    async def delegate() -> str:
        return (await clerk.run("Book")).output

    inner = calling(Call("weather", {"city": "Oslo"}), Call("book", {"what": "car"}))
    provider.script = lambda request: (inner if request.prompt == "Book" else calling(Call("delegate")))(
        request
    )
    chat = chat_with(make_agent(delegate))
    run = make_app(chat).run(chat)
    make_app().questions()[0].answer(True, by="ana")
    make_app(chat).drain()
    assert run.result(0) == "sunny in Oslo + booked car"
    assert (len(provider.requests), effects()) == (4, ["weather Oslo", "book car"])


def test_mcp_tools_are_recorded_and_let_the_run_wait(provider, make_agent, replayed, mcp_command):
    provider.script = calling(Call("forecast", {"city": "Oslo"}))
    transport = StdioTransport(mcp_command[0], mcp_command[1:])
    run = replayed(asking(make_agent(toolsets=[MCPToolset(transport, id="weather")])))
    assert run.result() == "sunny in Oslo"
    assert (len(provider.requests), effects()) == (2, ["forecast Oslo"])
    assert "tools of weather" in log_of(run)


def test_the_log_grows_in_step_with_the_conversation(provider, make_agent, app):
    def size_of(turns):
        call = Reply(calls=[Call("weather", {"city": "x" * 2_000})])
        provider.script = lambda request: call if len(request.results) < turns else "Done."
        return len(log_of(app.run(workflow(asking(make_agent(weather)), name=f"chat {turns}"))))

    assert size_of(12) < 4.2 * size_of(3)


def test_a_killed_worker_repeats_no_finished_call_and_every_booking_is_undone(provider, program, app):
    loaded = program("""
        from pydantic_ai import Agent
        from pydantic_ai.models.openai import OpenAIChatModel

        from orchestrator import Permanent, step, workflow
        from orchestrator.integrations.pydantic_ai import SagaDurability, tool
        from tests.agents.effects import note

        @step
        def book(ctx, what: str) -> str:
            note("book", what)
            return "booked"

        @book.compensate
        def cancel(ctx, result, what):
            note("cancel", what)

        def weather() -> str:
            note("weather")
            return "sunny"

        model = OpenAIChatModel("gpt-test")
        agent = Agent(model, tools=[tool(book), weather], capabilities=[SagaDurability()])

        @workflow
        async def trip(ctx):
            async with agent.run_stream("Plan a trip") as result:
                raise Permanent(await result.get_output())
    """)
    hold = Hold()
    provider.script = in_turn(
        Reply(calls=[Call("book", {"what": "car"}), Call("weather"), Call("book", {"what": "bed"})]),
        Reply(["Yes ", "it is on"], hold=hold),
        Reply(["No ", "money"]),
    )
    run = app.start(loaded["trip"])
    loaded.kill_a_worker_at(hold)
    loaded.finish()
    assert (run.status().status, run.status().error.message) == ("compensated", "No money")
    assert sorted(effects()) == ["book bed", "book car", "cancel bed", "cancel car", "weather"]
    assert [len(request.results) for request in provider.requests] == [0, 3, 3]
    assert streamed(run) == ["No ", "money"]


# Steps as tools


def test_a_step_is_described_without_ctx(provider, make_agent, app):
    app.run(chat_with(make_agent(book())))
    offered = provider.requests[0].tools["book"]
    assert offered["description"] == "Books something."
    assert offered["parameters"]["required"] == ["what"]
    assert offered["parameters"]["properties"] == {
        "what": {"type": "string", "description": "The thing to book."},
        "nights": {"type": "integer", "default": 1},
    }


def test_a_step_that_fails_for_good_fails_the_run(provider, make_agent, app):
    provider.script = in_turn(*(Reply(calls=[Call("book", {"what": what})]) for what in ("car", "moon")))
    status = app.run(chat_with(make_agent(book()))).status()
    assert (status.status, status.error.message) == ("compensated", "sold out")
    assert effects() == ["book car", "cancel moon", "cancel car"]


@pytest.mark.parametrize(
    ("what", "options", "told"), [("moon", {"report_failure": True}, "sold out"), ("it", {}, "say what")]
)
def test_the_model_can_be_told_of_a_failure(provider, make_agent, replayed, what, options, told):
    provider.script = calling(Call("book", {"what": what}))
    assert told in replayed(asking(make_agent(book(**options)))).result()
    assert effects() == [f"cancel {what}"]


def test_a_step_needs_a_durable_agent_inside_a_run(app):
    with pytest.raises(DefinitionError, match="declared with @step"):
        tool(weather)
    with pytest.raises(UserError, match="inside a workflow or a step"):
        asyncio.run(Agent(ScriptlessModel(), tools=[book()], capabilities=[SagaDurability()]).run("Hi"))
    run = app.run(chat_with(Agent(ScriptlessModel(), tools=[book()])))
    assert "capabilities=[SagaDurability()]" in run.status().error.message
    assert effects() == []


def test_a_tool_that_raises_is_retried_without_the_calls_beside_it(provider, make_agent, replayed):
    has_failed = threading.Event()

    def flaky() -> str:
        if not has_failed.is_set():
            has_failed.set()
            raise ConnectionError("reset")
        return "fine"

    def slow_booking(ctx, what, nights):
        assert has_failed.wait(PATIENCE_S)
        return booking.fn(ctx, what)

    provider.script = calling(Call("flaky"), Call("book", {"what": "car"}), Call("weather", {"city": "Oslo"}))
    with stub(booking, slow_booking):
        run = replayed(asking(make_agent(flaky, book(), weather)))
    assert run.result() == "fine + booked car + sunny in Oslo"
    assert (len(provider.requests), sorted(effects())) == (2, ["book car", "weather Oslo"])


def test_a_result_that_is_not_json_fails_the_run_at_once(provider, make_agent, replayed):
    def lock():
        note("lock")
        return threading.Lock()

    provider.script = calling(Call("lock"))
    assert "cannot be stored as JSON" in replayed(asking(make_agent(lock))).status().error.message
    assert effects() == ["lock"]


# Streams


def test_text_reaches_a_reader_while_the_model_generates_it(provider, make_agent, make_app):
    provider.script = in_turn(Reply(["Yes ", "it is"], hold=(hold := Hold())))
    agent = make_agent(durability={"stream": "answer"})

    @workflow
    async def chat(ctx):
        async with agent.run_stream("Hi") as result:
            return [text async for text in result.stream_text(debounce_by=None)][-1]

    app = make_app(chat)
    with app.worker():
        run = app.start(chat)
        assert next(iter(run.stream("answer", timeout=PATIENCE_S))).value == "Yes "
        hold.release()
        assert run.result(PATIENCE_S) == "Yes it is"
    assert (streamed(run, "answer"), streamed(run)) == (["Yes ", "it is"], [])


def test_stream_text_with_its_default_pauses_can_be_replayed(provider, make_agent, replayed):
    provider.script, agent = in_turn(Reply(["Yes ", "it is"])), make_agent()

    async def body(ctx):
        async with agent.run_stream("Hi") as result:
            return [text async for text in result.stream_text()]

    assert replayed(body).result() == ["Yes it is"]


def streaming(agent):
    async def body(ctx):
        async with agent.run_stream_events("Hi") as events:
            return [event async for event in events][-1].result.output

    return body


@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel])
@pytest.mark.parametrize("fault", ["cut", "ends_early"])
def test_a_stream_that_breaks_is_retracted_and_counted(
    provider, make_agent, make_model, replayed, kind, fault
):
    provider.script = in_turn(Reply(["Yes ", "it is"], **{fault: True}), Reply(["No ", "it is not"]))
    run = replayed(streaming(make_agent(model=make_model(kind=kind))))
    assert (run.result(), streamed(run)) == ("No it is not", ["No ", "it is not"])
    # "Hi" and "Yes " are estimated at one token each.
    assert run.status().spent == {"tokens": 17, "input_tokens": 11, "output_tokens": 6, "requests": 2}


def test_a_stream_that_ends_early_is_noticed_behind_a_fallback(provider, make_agent, make_model, replayed):
    provider.script = in_turn(Reply(["Yes ", "it is"], ends_early=True), "No")
    model = FallbackModel(make_model(), make_model(kind=OpenAIResponsesModel))
    assert replayed(streaming(make_agent(model=model))).result() == "No"


def test_a_model_need_not_report_a_finish_reason(provider, make_agent, replayed):
    provider.script = in_turn(Reply(["Yes", "unsent"], ends_early=True))
    lenient = OpenAIChatModel("gpt-test", profile={"openai_chat_streaming_requires_finish_reason": False})

    async def body(ctx):
        models = lenient, ScriptlessModel(custom_output_text="No")
        return [await streaming(make_agent(model=model))(ctx) for model in models]

    assert (replayed(body).result(), len(provider.requests)) == (["Yes", "No"], 1)


@pytest.mark.parametrize("run_agent", [asking, streaming])
def test_a_blank_line_separates_answers_across_retries(provider, make_agent, replayed, run_agent):
    look = [Call("weather", {"city": "Oslo"})]
    provider.script = in_turn(
        Reply(calls=look),
        Reply("Looking.", calls=look),
        Reply(calls=look),
        Reply(["Rain", "y."], cut=True),
        "Wrong.",
        Reply(["Sun", "ny."]),
    )
    agent = make_agent(weather)

    @agent.output_validator
    def check(text: str) -> str:
        if text == "Wrong.":
            raise ModelRetry("look again")
        return text

    run = replayed(run_agent(agent))
    assert (run.result(), "".join(streamed(run))) == ("Sunny.", "Looking.\n\nSunny.")


def test_an_event_handler_gets_each_event_once(provider, make_agent, replayed):
    provider.script, seen = calling(Call("weather", {"city": "Oslo"})), []

    async def handler(ctx, events):
        seen.extend([event.event_kind async for event in events])

    run = replayed(asking(make_agent(weather, durability={"event_stream_handler": handler, "stream": None})))
    assert (run.result(), streamed(run)) == ("sunny in Oslo", [])
    assert [seen.count(kind) for kind in ("function_tool_call", "function_tool_result", "final_result")] == [
        1
    ] * 3


# Waits


def test_each_approval_is_a_question(provider, make_agent, make_app):
    provider.script = calling(
        Call("book", {"what": "car"}), Call("book", {"what": "yacht"}), Call("weather", {"city": "Oslo"})
    )
    tools = book(requires_approval=True), Tool(weather, requires_approval=True)
    chat = chat_with(make_agent(*tools, durability={"approvers": ["ana"], "approval_timeout": HOUR}))
    run = make_app(chat).run(chat)
    asked = {json.dumps(each.subject): each for each in make_app().questions()}
    car, yacht = asked['{"what": "car"}'], asked['{"what": "yacht"}']
    assert (len(asked), car.question, list(car.approvers)) == (3, "May the agent call book?", ["ana"])
    yacht.answer(False, by="ana", reason="Too dear.")
    car.answer(True, by="ana")
    advance(make_app(chat), HOUR + 1)
    assert run.result(0).split(" + ") == [
        "booked car",
        "The tool call was denied. Too dear.",
        "Nobody approved the tool call in time.",
    ]
    assert (len(provider.requests), effects()) == (2, ["book car"])


@pytest.mark.parametrize(
    ("ending", "told"), [("resolve", "booked car"), ("fail", "on leave"), ("wait", "Nobody")]
)
def test_a_handler_with_a_token_waits_for_an_external_event(provider, make_model, make_app, ending, told):
    provider.script, tokens = calling(Call("book", {"what": "car"}, "c1")), []
    handler = HandleDeferredToolCalls(
        lambda ctx, requests, token: tokens.append(token), timeout=timedelta(hours=1)
    )
    agent = Agent(
        make_model(), tools=[book(requires_approval=True)], capabilities=[SagaDurability(), handler]
    )
    chat = chat_with(agent)
    run = make_app(chat).run(chat, id="trip:7")
    app = make_app(chat)
    assert not app.questions()
    if ending == "resolve":
        resolve_external_event(app, tokens[0], {"approvals": {"c1": True}})
    elif ending == "fail":
        fail_external_event(app, tokens[0], "on leave")
    advance(app, HOUR + 1)
    assert told in run.result(0)
    assert len(tokens) == 1


def test_a_bad_token_or_payload_is_refused(app):
    with pytest.raises(InvalidInput, match="not a token"):
        resolve_external_event(app, "trip", True)
    with pytest.raises(InvalidInput, match="cannot be stored as JSON"):
        resolve_external_event(app, "trip:" + "0" * 32, object())


def test_the_rest_of_a_paused_answer_follows_without_a_blank_line(replayed):
    def answer(messages, info):
        if isinstance(messages[-1], ModelResponse):
            return ModelResponse([TextPart("ny.")])
        return ModelResponse([TextPart("Sun")], state="suspended")

    run = replayed(asking(Agent(FunctionModel(answer), capabilities=[SagaDurability()])))
    assert "".join(streamed(run)) == run.result() == "Sunny."


def test_the_agents_own_pauses_need_no_worker(provider, make_agent, make_app):
    provider.script = in_turn(rate_limited(30), "Hello.")
    chat = chat_with(make_agent(capabilities=[RetryOnModelErrors()]))
    run = (app := make_app(chat)).start(chat)
    app.drain()
    advance(make_app(chat), 20)
    assert len(provider.requests) == 1
    advance(make_app(chat), HOUR)
    assert (run.result(0), len(provider.requests)) == ("Hello.", 2)
    assert "TaskDeferred" not in types(run)


def test_a_providers_job_is_polled_with_durable_sleeps_and_never_cancelled(make_app):
    class Job(FunctionModel):
        def continuation_delay(self, response):
            return 600

        async def cancel_suspended_response(self, response):
            note("cancel")

    def poll(messages, info):
        note("poll")
        state = "complete" if len(effects()) == 3 else "suspended"
        return ModelResponse(
            [TextPart("Done.")] if state == "complete" else [], state=state, provider_response_id="job"
        )

    chat = chat_with(Agent(Job(poll), capabilities=[SagaDurability()]))
    run = (app := make_app(chat)).start(chat)
    app.drain()
    for polls in (1, 2):
        assert effects() == ["poll"] * polls
        advance(make_app(chat), 601)
    assert (run.result(0), effects()) == ("Done.", ["poll"] * 3)


# Errors and budgets


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_rate_limit_defers_the_run_without_using_an_attempt(provider, make_agent, make_app, is_streamed):
    provider.script = in_turn(Reply(calls=[Call("book", {"what": "car"})]), *[rate_limited(600)] * 4, "Done.")
    agent = make_agent(book())

    @workflow
    async def chat(ctx):
        if not is_streamed:
            return (await agent.run("Hi")).output
        async with agent.run_stream("Hi") as result:
            return await result.get_output()

    run = (app := make_app(chat)).start(chat)
    advance(app, 500)
    assert len(provider.requests) == 2
    advance(app, HOUR)
    assert (run.result(0), effects()) == ("Done.", ["book car"])
    assert "TaskFailed" not in types(run)


@pytest.mark.parametrize(
    ("failure", "requests"),
    [(Failure(400), 1), (Failure(401), 1), (Failure(429, code="insufficient_quota"), 1), (Failure(503), 3)],
)
def test_only_an_error_that_can_pass_is_retried(provider, make_agent, replayed, failure, requests):
    provider.script = in_turn(failure)
    # This model's client has its default retries.
    run = replayed(asking(make_agent(model="openai-chat:gpt-test")))
    assert not run.status().spent
    assert (run.status().status, len(provider.requests)) == ("compensated", requests)
    assert API_KEY not in log_of(run)


@pytest.mark.parametrize("place", ["agent", "model", "outside a run"])
def test_the_client_retries_if_asked_to_or_outside_a_run(provider, make_agent, app, place):
    provider.script = in_turn(Failure(503, headers={"retry-after-ms": "1"}), "Hello.")
    settings = {place: {"max_retries": 1}}
    model = OpenAIChatModel("gpt-test", settings=settings.get("model"))
    agent = make_agent(model=model, model_settings=settings.get("agent"))
    if place == "outside a run":
        asyncio.run(agent.run("Hi"))
    else:
        app.run(chat_with(agent))
    assert [request.headers["x-stainless-retry-count"] for request in provider.requests] == ["0", "1"]


@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel])
@pytest.mark.parametrize("run_agent", [asking, streaming])
def test_usage_that_is_not_reported_is_estimated(provider, make_agent, make_model, replayed, kind, run_agent):
    provider.script = in_turn(Reply("y" * 80, calls=[Call("weather", {"city": "x" * 400})], has_usage=False))
    agent = make_agent(weather, model=make_model(kind=kind), instructions="z" * 800)
    status = replayed(run_agent(agent), budget={"tokens": 500}).status()
    assert (status.error.type, status.spent["requests"]) == ("BudgetExceeded", 2)
    assert 240 < status.spent["output_tokens"] < 260
    assert 620 < status.spent["input_tokens"] < 750


def test_a_wrong_option_is_named():
    with pytest.raises(InvalidInput, match="approval_timeout must be a number of seconds"):
        SagaDurability(approval_timeout="2d")
    with pytest.raises(DefinitionError, match="requires_approval=True"):
        book(needs_approval=True)


def test_a_fallback_model_comes_before_a_pause(provider, make_agent, make_model, replayed):
    provider.script = lambda request: "Spare." if request.model == "spare" else rate_limited(10 * HOUR)
    run = replayed(
        asking(make_agent(capabilities=[ModelFallback(make_model("spare"), fallback_on=ModelHTTPError)]))
    )
    assert (run.result(0), len(provider.requests)) == ("Spare.", 2)


def test_no_hook_shows_the_model_an_error_that_is_for_the_engine(provider, make_agent, replayed):
    pauses = [RetryAfter(60)]

    def busy() -> str:
        if pauses:
            raise pauses.pop()
        return "free"

    provider.script, hooks = calling(Call("busy")), Hooks(tool_execute_error=lambda ctx, **_: "it broke")
    assert replayed(asking(make_agent(busy, capabilities=[hooks]))).result() == "free"
    assert len(provider.requests) == 2


def test_a_budget_stops_the_agent_and_undoes_its_bookings(provider, make_agent, replayed):
    provider.script = lambda request: Reply(
        calls=[Call("book", {"what": len(request.results) * "x" + "car"})]
    )
    run = replayed(asking(make_agent(book())), budget={"tokens": 20})
    assert (run.status().error.type, len(provider.requests)) == ("BudgetExceeded", 2)
    assert (effects(), run.status().spent["tokens"]) == (["book car", "cancel car"], 30)


def refunds(*keys):
    return in_turn(*(json.dumps({key: number}) for number, key in enumerate(keys, 1)))


def test_a_retry_replaces_an_answer_that_cannot_be_used(provider, make_agent, replayed):
    provider.script = refunds("cent", "cent", "cent", "cents")
    agent = make_agent(output_type=PromptedOutput(Refund))

    async def body(ctx):
        return (await agent.run("Hi")).output.cents

    run = replayed(body)
    assert (run.result(0), len(provider.requests), run.status().spent["requests"]) == (4, 4, 4)
    assert streamed(run) == ['{"cents": 4}']


def test_an_unusable_answer_that_the_workflow_has_handled_is_replayed(provider, make_agent, replayed):
    provider.script, agent = refunds("cent", "cent", "cents"), make_agent(output_type=PromptedOutput(Refund))

    async def body(ctx):
        try:
            return (await agent.run("Hi")).output.cents
        except UnexpectedModelBehavior:
            return 0

    assert (replayed(body).result(0), len(provider.requests)) == (0, 2)


# The engine's tools


def test_prove_finds_every_booking_undone():
    held = set()

    def check(run):
        assert bool(held) == (run.status == "completed" and "denied" not in run.steps["chat"].result)

    @step(name="hold for pydantic-ai")
    def hold(ctx: Context, what: str) -> None:
        held.add(ctx.idempotency_key)

    hold.compensate(lambda ctx, result: held.discard(ctx.forward_key))
    tools = [tool(hold, name="hold", requires_approval=True)]
    agent = Agent(ScriptlessModel(), tools=tools, capabilities=[SagaDurability()])

    @workflow
    async def chat(ctx):
        return (await agent.run("Hi")).output

    assert prove(chat, check=check, reset=held.clear, scenarios=15).scenarios > 5


def test_doctor_replays_an_open_run_without_calling_the_model(provider, make_agent, make_app):
    provider.script = in_turn(
        Reply(calls=[Call("weather", {"city": "Oslo"})]), Reply(calls=[Call("book", {"what": "car"})])
    )
    agent = make_agent(weather, book(requires_approval=True))
    make_app(chat := chat_with(agent)).run(chat)

    def verdicts(code):
        return [each.status for each in examine(make_app(code), with_code=True) if each.check == "runs"]

    assert (verdicts(chat), verdicts(workflow(lambda ctx: None, name="chat"))) == (["ok"], ["fault"])
    assert (len(provider.requests), effects()) == (2, ["weather Oslo"])


def test_a_changed_prompt_escalates_and_is_named_as_a_cause(make_app):
    agent, prompts = Agent(ScriptlessModel(), capabilities=[SagaDurability()]), ["first", "second"]

    @workflow
    async def chat(ctx):
        await agent.run(prompts.pop(0))
        await ctx.await_for("go")

    run = make_app(chat).run(chat)
    run.signal("go")
    make_app(chat).drain()

    assert run.status().status == "escalated" and "prompt has changed" in run.status().error.message


def test_a_step_that_is_given_without_tool_is_refused_with_advice():
    with pytest.raises(AttributeError, match=r"write tool\("):
        Agent(ScriptlessModel(), tools=[booking])


def test_without_the_extra_the_import_says_what_to_install():
    code = "import sys; sys.modules['pydantic_ai'] = None; import orchestrator.integrations.pydantic_ai"
    failed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "pip install 'saga-orchestrator[pydantic-ai]'" in failed.stderr
