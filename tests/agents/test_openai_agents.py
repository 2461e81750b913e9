"""Agents of the OpenAI Agents SDK inside workflows, with the real client against the local provider."""

import asyncio
import json
import sys
from dataclasses import dataclass, field
from datetime import date

import agents
import pytest
from agents import (
    Agent,
    CustomTool,
    GuardrailFunctionOutput,
    InputGuardrailTripwireTriggered,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    RunConfig,
    RunContextWrapper,
    SQLiteSession,
    function_tool,
    handoff,
    input_guardrail,
    output_guardrail,
)
from agents.mcp import MCPServerStdio
from openai import AsyncOpenAI
from pydantic import BaseModel

from orchestrator import (
    DefinitionError,
    InvalidInput,
    Permanent,
    Retry,
    RetryAfter,
    StepFailed,
    step,
    workflow,
)
from orchestrator.app.doctor import examine
from orchestrator.integrations.openai_agents import Runner, early_endings, tool
from orchestrator.testing import advance, prove, stub
from tests.agents.effects import effects, note
from tests.helpers import PATIENCE_S, eventually
from tests.servers.model_provider import API_KEY, Call, Failure, Hold, Reply, in_turn, rate_limited


@step(name="reserve_for_openai")
def reserve(ctx, what: str) -> str:
    """Reserves something.

    Args:
        what: The thing to reserve.
    """
    note("reserve", what)
    if what == "moon":
        raise Permanent("not for sale")
    return f"reserved {what}"


@reserve.compensate
def release(ctx, result, what):
    note("release", what)


class Price(BaseModel):
    cents: int
    until: date


def price(what: str) -> Price:
    note("price", what)
    return Price(cents=5, until=date(2030, 1, 1))


def reserving(*things):
    return [Call(reserve.name, {"what": each}) for each in things]


def calling(*calls):
    """A script that makes these calls, and then answers with their results."""
    return lambda request: (
        Reply(["Got ", "|".join(request.results)]) if request.results else Reply(calls=calls)
    )


def model_of(kind):
    return kind("m", AsyncOpenAI())


async def streamed(agent, input, **options):
    result = Runner.run_streamed(agent, input, **options)
    async for _ in result.stream_events():
        pass
    return result


@pytest.fixture(autouse=True)
def no_model_is_known(monkeypatch):
    monkeypatch.setattr(early_endings, "_sends_usage", {})


@pytest.fixture(params=[Runner.run, streamed], ids=["run", "run_streamed"])
def run_agent(request):
    return request.param


@pytest.fixture
def finish(make_app):
    """Runs a function as a workflow, and then replays it whole in another application.

    `answer` gets each question. The test fails unless the replay returns what the first pass did.
    """

    def run_and_replay(function, answer=None, **options):
        passes = []

        @workflow(name="agent")
        async def replayed(ctx):
            passes.append(await function(ctx))
            await ctx.await_for("again")
            return passes[-1]

        app = make_app(replayed)
        run = app.start(replayed, **options)
        while True:
            # The pause of a retry passes, and no function stays in memory.
            advance(app, 120)
            app.close()
            app = make_app(replayed)
            run = app.get(run.id)
            if not (questions := list(app.questions())):
                break
            for question in questions:
                answer(question)
        if passes:
            run.signal("again")
            app.drain()
            assert len(passes) > 1 and all(each == passes[0] for each in passes), run.status()
        return run

    return run_and_replay


def output_of(run_agent, agent, input="Hi", **options):
    async def function(ctx):
        return (await run_agent(agent, input, **options)).final_output

    return function


def chunks(run, name="output"):
    kept = []
    for chunk in run.stream(name, timeout=PATIENCE_S):
        kept[len(kept) - chunk.retracted :] = [chunk.value] if chunk.value else []
    return kept


def log_of(run):
    return json.dumps([event.data for event in run.events()], default=str)


def approve(question):
    question.answer(True, by="ana")


# Models and tools


@pytest.mark.parametrize("kind", [OpenAIResponsesModel, OpenAIChatCompletionsModel])
def test_a_replay_repeats_no_call_of_a_model_or_a_tool(provider, finish, run_agent, kind):
    provider.script = calling(*reserving("car", "room"), Call("price", {"what": "car"}))
    settings = ModelSettings(include_usage=True, extra_headers={"X-Secret": "hidden-header"})
    agent = Agent(
        "a", model=model_of(kind), tools=[tool(reserve), function_tool(price)], model_settings=settings
    )

    async def function(ctx):
        result = await run_agent(agent, "Hi")
        outputs = [item.output for item in result.new_items if item.type == "tool_call_output_item"]
        assert Price(cents=5, until=date(2030, 1, 1)) in outputs
        return [result.final_output, result.context_wrapper.usage.total_tokens, result.to_input_list()]

    run = finish(function)

    text = "Got reserved car|reserved room|cents=5 until=datetime.date(2030, 1, 1)"
    assert run.result(0)[:2] == [text, 30]
    assert (len(provider.requests), sorted(effects())) == (2, ["price car", "reserve car", "reserve room"])
    assert chunks(run) == ([text] if run_agent is not streamed else ["Got ", text[4:]])
    assert run.status().spent == {"tokens": 30, "input_tokens": 20, "output_tokens": 10, "requests": 2}
    assert API_KEY not in log_of(run) and "hidden-header" not in log_of(run)


@pytest.mark.parametrize(
    ("model", "config", "used"),
    [("named", None, "named"), ("named", {"model": "other"}, "other"), (None, "instance", "m")],
)
def test_a_model_is_recorded_however_it_is_chosen(provider, finish, model, config, used):
    config = RunConfig(model=model_of(OpenAIResponsesModel)) if config == "instance" else config
    run = finish(output_of(Runner.run, Agent("a", model=model), run_config=config))

    assert (run.result(0), [each.model for each in provider.requests]) == ("Hello.", [used])


def test_a_request_is_the_same_inside_and_outside_a_run(provider, finish):
    agent = Agent("a", instructions="Be brief.", tools=[function_tool(price)])
    asyncio.run(agents.Runner.run(agent, "Hi"))
    finish(output_of(Runner.run, agent))
    asyncio.run(Runner.run(agent, "Hi", stream=None))

    before, inside, after = (each.body for each in provider.requests)
    assert before == inside == after
    assert agent.tools[0].__wrapped__ is price


def test_run_sync_works_in_a_sync_workflow_through_waits_and_failures(provider, make_app):
    provider.script = in_turn(Reply(calls=reserving("car", "room")), Failure(500), "Done.", "Bye.")
    agent = Agent("a", tools=[tool(reserve, needs_approval=True)])

    @workflow
    def trip(ctx):
        first = Runner.run_sync(agent, "Hi").final_output
        reserve(ctx, "taxi")
        ctx.sleep(3600)
        return [first, Runner.run_sync(agent, "Hi").final_output]

    app = make_app(trip)
    run = app.run(trip)
    for question in app.questions():
        approve(question)
    advance(make_app(trip), 7200)

    assert (run.result(0), len(provider.requests)) == (["Done.", "Bye."], 4)
    assert sorted(effects()) == ["reserve car", "reserve room", "reserve taxi"]


def test_an_agent_in_a_step_repeats_nothing_when_the_step_is_retried(provider, make_app):
    provider.script = calling(*reserving("car"))
    agent = Agent("a", tools=[reserve])

    @step
    async def ask_agent(ctx):
        result = await Runner.run(agent, "Hi")
        if ctx.attempt == 1:
            raise OSError("the disk is full")
        return result.final_output

    @workflow
    def trip(ctx):
        return ask_agent(ctx)

    app = make_app(trip)
    run = app.start(trip)
    advance(app, 60)

    assert (run.result(0), len(provider.requests), effects()) == ("Got reserved car", 2, ["reserve car"])


def test_one_agent_runs_twice_at_once_with_the_same_input(provider, finish, run_agent):
    things = ["car", "room"]
    provider.script = lambda request: "".join(request.results) or Reply(calls=reserving(things.pop()))
    agent = Agent("a", tools=[tool(reserve)])

    async def function(ctx):
        return [each.final_output for each in await asyncio.gather(*(run_agent(agent, "Hi") for _ in "ab"))]

    assert sorted(finish(function).result(0)) == ["reserved car", "reserved room"]
    assert len(provider.requests) == 4


def test_a_step_is_offered_with_its_docstring_and_without_ctx():
    made = tool(reserve, name_override="book")

    assert (made.name, made.description) == ("book", "Reserves something.")
    assert made.params_json_schema["properties"] == {
        "what": {"description": "The thing to reserve.", "title": "What", "type": "string"}
    }


def test_the_model_is_told_of_a_step_that_has_failed_and_been_undone(provider, finish):
    provider.script = calling(*reserving("moon"))
    told = tool(reserve, failure_error_function=lambda _, failed: failed.error.message)

    assert finish(output_of(Runner.run, Agent("a", tools=[told]))).result(0) == "Got not for sale"
    assert effects() == ["reserve moon", "release moon"]


def test_without_an_error_function_a_failed_step_raises_step_failed(provider, finish, run_agent):
    provider.script = calling(*reserving("moon"))
    agent = Agent("a", tools=[tool(reserve, failure_error_function=None)])

    async def function(ctx):
        try:
            await run_agent(agent, "Hi")
        except StepFailed as failed:
            return failed.error.message

    assert finish(function).result(0) == "not for sale"


@dataclass
class Basket:
    items: list[str] = field(default_factory=list)
    prices: dict[str, Price] = field(default_factory=dict)
    coupon: str | None = "WELCOME"
    client: object = field(default_factory=object)


def test_a_replay_makes_the_changes_that_a_tool_made_to_the_context(provider, finish):
    @function_tool
    async def add(wrapper: RunContextWrapper[Basket], what: str) -> None:
        wrapper.context.items.append(what)
        wrapper.context.prices = {what: price(what)}
        wrapper.context.coupon = None

    provider.script = in_turn(
        *(Reply(calls=[Call("add", {"what": each})]) for each in ("tea", "jam")), "Done."
    )

    async def function(ctx):
        await Runner.run(Agent("a", tools=[add]), "Hi", context=(basket := Basket()))
        return [basket.items, basket.prices["jam"].cents, list(basket.prices), basket.coupon]

    assert finish(function).result(0) == [["tea", "jam"], 5, ["jam"], None]
    assert effects() == ["price tea", "price jam"]


def test_a_result_that_json_cannot_hold_is_replayed_as_the_text_that_the_model_saw(provider, finish):
    provider.script = calling(Call("odd"))
    agent = Agent("a", tools=[function_tool(lambda: object(), name_override="odd")])

    async def function(ctx):
        return (await Runner.run(agent, "Hi")).to_input_list()

    assert finish(function).result(0)[2]["output"].startswith("<object object at")


def test_the_log_grows_in_step_with_the_conversation(provider, finish):
    provider.script = lambda request: f"answer {len(request.messages)} " + "x" * 1_000

    def size(turns):
        async def function(ctx):
            session = SQLiteSession("ana")
            for turn in range(turns):
                await Runner.run(Agent("a"), f"question {turn}", session=session, stream=None)

        return len(log_of(finish(function)))

    assert size(12) < 3.3 * size(4)


# Failures and budgets


def test_a_429_waits_as_long_as_the_provider_asks_and_uses_no_attempt(provider, make_app, run_agent):
    provider.script = in_turn(Reply(calls=reserving("car")), *[rate_limited(600)] * 5, "Done.")
    trip = workflow(output_of(run_agent, Agent("a", tools=[tool(reserve)])), name="trip")
    app = make_app(trip)
    run = app.start(trip)

    advance(app, 590)
    assert len(provider.requests) == 2
    advance(app, 6_000)
    assert (run.result(0), effects(), run.status().spent["requests"]) == ("Done.", ["reserve car"], 2)


@pytest.mark.parametrize("failure", [Failure(400), Failure(401), Failure(429, code="insufficient_quota")])
def test_a_request_that_cannot_succeed_is_not_retried_and_the_run_is_undone(provider, finish, failure):
    provider.script = in_turn(Reply(calls=reserving("car")), failure)
    run = finish(output_of(Runner.run, Agent("a", tools=[tool(reserve)])))

    assert (run.status().status, len(provider.requests)) == ("compensated", 2)
    assert effects() == ["reserve car", "release car"]
    assert "the provider says no" in run.status().error.message


def test_the_text_of_a_stream_that_was_cut_is_retracted(provider, finish):
    provider.script = in_turn(Reply(["Yes", "!"], cut=True), Reply(["No", "."]))
    run = finish(output_of(streamed, Agent("a")))

    assert (run.result(0), chunks(run)) == ("No.", ["No", "."])


@pytest.mark.parametrize("kind", [OpenAIResponsesModel, OpenAIChatCompletionsModel])
def test_a_stream_that_ends_early_is_retracted_spent_and_retried(provider, finish, kind):
    early = Reply(["Yes, and", " more"], ends_early=True)
    provider.script = in_turn(early, Reply("Wait.", reserving("car")), early, early, Reply(["No", "."]))
    run = finish(output_of(streamed, Agent("a", model=model_of(kind), tools=[reserve])))

    assert (run.result(0), chunks(run)) == ("No.", ["Wait.", "\n\nNo", "."])
    assert (run.status().spent["requests"], run.status().spent["output_tokens"]) == (5, 2 * 5 + 3 * 2)


def test_a_provider_whose_streams_never_have_usage_is_asked_again_once_and_uses_no_attempt(
    provider, make_app
):
    provider.script = lambda request: Reply("Done.", has_usage=False)
    agent = Agent("a", model=model_of(OpenAIChatCompletionsModel))
    chat = workflow(output_of(streamed, agent), name="chat", retry=Retry(max_attempts=1))
    app = make_app(chat)
    runs = [app.run(chat) for _ in range(2)]

    assert [(each.result(0), chunks(each)) for each in runs] == [("Done.", ["Done."])] * 2
    assert [each.status().spent["requests"] for each in runs] == [2, 1]


@pytest.mark.parametrize(
    ("settings", "sent", "tokens"),
    [
        ({}, {"include_usage": True}, 15),
        ({"include_usage": False}, {"include_usage": False}, 3),
        ({"extra_args": {"stream_options": None}}, None, 3),
    ],
)
def test_a_stream_is_asked_for_its_usage_unless_the_program_has_chosen(
    provider, finish, settings, sent, tokens
):
    agent = Agent("a", model=model_of(OpenAIChatCompletionsModel), model_settings=ModelSettings(**settings))
    run = finish(output_of(streamed, agent))

    assert [each.body["stream_options"] for each in provider.requests] == [sent]
    assert run.status().spent["tokens"] == tokens


def test_usage_that_is_not_reported_is_estimated_from_the_text(provider, finish, run_agent):
    provider.script = in_turn(Failure(500), Reply("x" * 40, has_usage=False))
    image = {"type": "input_image", "image_url": "data:image/png;base64," + "A" * 4_000}
    input = [{"role": "user", "content": [{"type": "input_text", "text": "y" * 60}, image]}]
    run = finish(output_of(run_agent, Agent("a", instructions="z" * 20), input))

    assert run.status().spent == {"tokens": 30, "input_tokens": 20, "output_tokens": 10, "requests": 1}


@pytest.mark.parametrize(
    "bad", ['{"cents": "many"}', Reply(calls=[Call("no_such_tool")])], ids=["json", "tool"]
)
def test_an_answer_that_cannot_be_used_is_paid_for_and_asked_for_again(provider, finish, run_agent, bad):
    provider.script = in_turn(bad, good := '{"cents": 5, "until": "2030-01-01"}')

    async def function(ctx):
        return (await run_agent(Agent("a", output_type=Price), "Hi")).final_output.cents

    run = finish(function)
    assert (run.result(0), run.status().spent["tokens"], chunks(run)) == (5, 30, [good])


def test_a_handler_for_an_invalid_output_still_gets_it(provider, finish):
    handlers = {"invalid_final_output": lambda _: 7}
    run = finish(output_of(Runner.run, Agent("a", output_type=int), error_handlers=handlers))

    assert (run.result(0), len(provider.requests)) == (7, 1)


def test_a_run_past_its_budget_is_undone(provider, finish, run_agent):
    provider.script = lambda request: Reply(calls=reserving(f"car {len(request.results)}"))
    run = finish(output_of(run_agent, Agent("a", tools=[tool(reserve)])), budget={"tokens": 20})

    assert (run.status().error.type, len(provider.requests)) == ("BudgetExceeded", 2)
    assert effects() == ["reserve car 0", "release car 0"]


def test_retry_after_from_a_plain_tool_reaches_the_engine_and_spares_the_other_calls(provider, finish):
    @function_tool
    def busy() -> str:
        note("busy")
        if effects().count("busy") == 1:
            raise RetryAfter(30)
        return "free"

    provider.script = calling(Call("busy"), *reserving("car"))
    run = finish(output_of(Runner.run, Agent("a", tools=[busy, tool(reserve)])))

    assert (run.result(0), sorted(effects())) == ("Got free|reserved car", ["busy", "busy", "reserve car"])


def test_timeouts_that_do_not_expire_change_nothing(provider, finish, run_agent):
    async def look() -> str:
        note("look")
        return "seen"

    provider.script = calling(Call("look"), *reserving("car"))
    tools = [function_tool(look, timeout=600), tool(reserve, timeout=600)]
    run = finish(output_of(run_agent, Agent("a", tools=tools, model_settings=ModelSettings(timeout=600))))

    assert (run.result(0), sorted(effects())) == ("Got seen|reserved car", ["look", "reserve car"])


def test_a_tool_that_has_timed_out_is_not_called_again(provider, finish):
    async def look() -> str:
        note("look")
        await asyncio.Event().wait()

    provider.script = calling(Call("look"))
    run = finish(output_of(Runner.run, Agent("a", tools=[function_tool(look, timeout=0.3)])))

    assert "timed out" in run.result(0) and len(effects()) <= 1


def test_a_model_that_times_out_is_asked_again(provider, finish, run_agent):
    passes = []

    async def function(ctx):
        passes.append(ctx)
        settings = ModelSettings(timeout=0.3 if len(passes) == 1 else PATIENCE_S)
        return (await run_agent(Agent("a", model_settings=settings), "Hi")).final_output

    provider.script = lambda request: Reply("Done.", hold=Hold() if len(passes) == 1 else None)
    assert finish(function).result(0) == "Done."


# Approvals


def test_each_approval_is_a_question_and_a_denial_reaches_the_model(provider, finish, run_agent):
    provider.script, asked = calling(*reserving("car", "yacht")), []

    def answer(question):
        asked.append((question.question, question.subject["what"], list(question.approvers)))
        question.answer(question.subject["what"] == "car", by="ana", reason="too dear")

    agent = Agent("a", tools=[tool(reserve, needs_approval=True)])
    run = finish(output_of(run_agent, agent, approvers=["ana"]), answer)

    assert (run.result(0), effects()) == ("Got reserved car|The call was denied: too dear", ["reserve car"])
    assert sorted(asked) == [
        (f"May the agent call {reserve.name}?", each, ["ana"]) for each in ("car", "yacht")
    ]


def test_a_call_that_nobody_approves_in_time_is_denied(provider, finish):
    provider.script = calling(*reserving("car"))
    run = finish(
        output_of(Runner.run, Agent("a", tools=[tool(reserve, needs_approval=True)]), approval_timeout=60)
    )

    assert "nobody approved it in time" in run.result(0) and effects() == []


def test_a_policy_decides_only_about_arguments_that_reach_the_tool_as_they_are(provider, finish):
    async def is_large(_, arguments, __):
        return arguments["cents"] == 500

    @function_tool(needs_approval=is_large)
    def pay(cents: int) -> str:
        return f"paid {cents}"

    provider.script, asked = calling(*(Call("pay", {"cents": each}) for each in (5, 500, "500"))), []
    finish(
        output_of(Runner.run, Agent("a", tools=[pay])), lambda one: (asked.append(one.subject), approve(one))
    )

    assert sorted(asked, key=str) == [{"cents": "500"}, {"cents": 500}]


def test_a_state_that_was_approved_outside_a_run_goes_on_inside_one(provider, finish):
    provider.script = calling(Call("price", {"what": "car"}))
    agent = Agent("a", tools=[function_tool(price, needs_approval=True)])
    saved = asyncio.run(Runner.run(agent, "Hi")).to_state().to_json()

    async def function(ctx):
        state = await agents.RunState.from_json(agent, saved)
        state.approve(*state.get_interruptions())
        return (await Runner.run(agent, state)).final_output

    assert finish(function).result(0).startswith("Got cents=5")
    assert (effects(), len(provider.requests)) == (["price car"], 2)


def test_outside_a_run_an_approval_is_still_an_interruption(provider, finish):
    provider.script = calling(Call("price", {"what": "car"}))
    agent = Agent("a", tools=[function_tool(price, needs_approval=True)])
    finish(output_of(Runner.run, agent), approve)

    assert [each.name for each in asyncio.run(Runner.run(agent, "Hi")).interruptions] == ["price"]
    assert effects() == ["price car"]


def test_a_custom_tool_is_approved_and_recorded(provider, finish, run_agent):
    def run_query(_, text):
        note(text)
        return "3 rows"

    item = {
        "type": "custom_tool_call",
        "id": "ctc_1",
        "call_id": "call_1",
        "name": "sql",
        "input": "SELECT 1",
    }
    provider.script, asked = in_turn(Reply(items=[item]), "Done."), []
    agent = Agent("a", tools=[CustomTool("sql", "Runs SQL.", run_query, needs_approval=True)])
    run = finish(output_of(run_agent, agent), lambda one: (asked.append(one.subject), approve(one)))

    assert (run.result(0), effects(), asked) == ("Done.", ["SELECT 1"], ["SELECT 1"])
    assert provider.requests[1].body["input"][-1]["output"] == "3 rows"


def test_shell_and_patch_tools_are_recorded(provider, finish):
    class Editor:
        def delete_file(self, operation):
            note("delete", operation.path)
            return agents.ApplyPatchResult(output="deleted")

    shell = {"type": "shell_call", "id": "sh_1", "call_id": "call_1", "action": {"commands": ["ls"]}}
    operation = {"type": "delete_file", "path": "old.txt"}
    patch = {"type": "apply_patch_call", "id": "ap_1", "call_id": "call_2", "operation": operation}
    provider.script = in_turn(Reply(items=[shell, patch]), "Done.")
    executor = agents.ShellTool(
        lambda request: note(*request.data.action.commands) or "a.txt", needs_approval=True
    )

    async def function(ctx):
        return (
            await Runner.run(Agent("a", tools=[executor, agents.ApplyPatchTool(Editor())]), "Hi")
        ).to_input_list()

    assert "a.txt" in str(finish(function, approve).result(0))
    assert effects() == ["delete old.txt", "ls"]


def test_the_verdict_of_a_tools_guardrail_is_recorded(provider, finish):
    @agents.tool_input_guardrail
    def refuse(data):
        note("checked")
        return agents.ToolGuardrailFunctionOutput.reject_content("not today", output_info=object())

    provider.script = calling(*reserving("car"))
    agent = Agent("a", tools=[tool(reserve, tool_input_guardrails=[refuse])])

    async def function(ctx):
        return (await Runner.run(agent, "Hi")).to_input_list()[2]["output"]

    assert (finish(function).result(0), effects()) == ("not today", ["checked"])


# Several agents


def test_handoffs_in_a_cycle_are_recorded_and_keep_the_agents_themselves(provider, finish, run_agent):
    triage = Agent("triage", model=model_of(OpenAIResponsesModel))
    sales = Agent("sales", model=model_of(OpenAIChatCompletionsModel), tools=[function_tool(price)])
    triage.handoffs, sales.handoffs = [sales], [handoff(triage)]
    calls = Call("transfer_to_sales"), Call("price", {"what": "car"}), Call("transfer_to_triage")
    provider.script = in_turn(*(Reply(calls=[each]) for each in calls), "Done.")

    async def function(ctx):
        return (await run_agent(triage, "Hi")).last_agent is triage

    assert (finish(function).result(0), effects()) == (True, ["price car"])
    assert [each.protocol for each in provider.requests] == ["responses", "chat", "chat", "responses"]


def test_a_handoff_with_malformed_input_is_asked_for_again(provider, finish):
    sales = handoff(Agent("sales"), input_type=Price, on_handoff=lambda _, __: None)
    calls = (Call(sales.tool_name, {"cents": each, "until": "2030-01-01"}) for each in ("many", 5))
    provider.script = in_turn(*(Reply(calls=[each]) for each in calls), "Done.")

    assert finish(output_of(Runner.run, Agent("a", handoffs=[sales]))).result(0) == "Done."


NO_RETRIES = RunConfig(model_settings=ModelSettings(retry=agents.ModelRetrySettings(max_retries=0)))


def with_sub_agent(provider, inner_script, tools, **options):
    inner = Agent("inner", instructions="inner", model=model_of(OpenAIResponsesModel), tools=tools)
    outer_script = calling(Call("helper", {"input": "Go"}))
    provider.script = lambda request: (inner_script if request.instructions else outer_script)(request)
    return Agent("outer", tools=[inner.as_tool("helper", "Helps.", **options)])


@pytest.mark.parametrize(
    ("run_agent", "options"),
    [(Runner.run, {}), (streamed, {"on_stream": lambda _: None})],
    ids=["run", "streamed"],
)
def test_a_sub_agent_goes_on_after_an_approval_and_a_429(provider, finish, run_agent, options):
    script = in_turn(
        Reply(calls=[Call("price", {"what": "car"})]), Reply(calls=reserving("car")), rate_limited(9), "ok"
    )
    agent = with_sub_agent(
        provider, script, [function_tool(price), tool(reserve, needs_approval=True)], **options
    )

    async def function(ctx):
        result = await run_agent(agent, "Hi")
        return [result.final_output, result.context_wrapper.usage.total_tokens]

    run = finish(function, approve)
    assert (run.result(0), effects(), len(provider.requests)) == (
        ["Got ok", 75],
        ["price car", "reserve car"],
        6,
    )
    assert ("".join(chunks(run)), run.status().spent["tokens"]) == ("Got ok", 75)


def test_the_model_is_told_of_a_sub_agent_whose_request_cannot_succeed(provider, finish):
    agent = with_sub_agent(provider, in_turn(Failure(400)), [], failure_error_function=lambda *_: "no help")

    assert (finish(output_of(Runner.run, agent)).result(0), len(provider.requests)) == ("Got no help", 3)


def test_a_sub_agent_with_its_own_config_is_recorded_as_one_call(provider, finish):
    agent = with_sub_agent(provider, calling(*reserving("car")), [tool(reserve)], run_config=RunConfig())
    run = finish(output_of(Runner.run, agent))

    assert (run.result(0), len(provider.requests), run.status().spent["tokens"]) == (
        "Got Got reserved car",
        4,
        60,
    )


@pytest.mark.parametrize("options", [{}, {"failure_error_function": None}])
def test_a_429_in_a_sub_agent_with_its_own_config_is_waited_for(provider, finish, options):
    agent = with_sub_agent(provider, in_turn(rate_limited(9), "ok"), [], run_config=NO_RETRIES, **options)

    assert (finish(output_of(Runner.run, agent)).result(0), len(provider.requests)) == ("Got ok", 4)


def test_an_approval_that_cannot_be_asked_for_fails_the_run_with_advice(provider, finish):
    tools = [tool(reserve, needs_approval=True)]
    run = finish(
        output_of(Runner.run, with_sub_agent(provider, calling(*reserving("car")), tools, run_config={}))
    )

    assert "without run_config=" in run.status().error.message and effects() == []


@pytest.mark.parametrize("runner", [Runner, agents.Runner], ids=["ours", "the SDK's"])
def test_a_guardrail_asks_its_model_once_and_blocked_text_reaches_no_stream(provider, finish, runner):
    @input_guardrail
    async def is_rude(_, agent, input):
        verdict = await runner.run(Agent("judge", instructions="judge"), input)
        return GuardrailFunctionOutput(Price(cents=1, until=date.max), verdict.final_output == "rude")

    provider.script = lambda request: request.prompt if request.instructions else f"Re: {request.prompt}"
    agent = Agent("a", input_guardrails=[is_rude])

    async def function(ctx):
        first = await Runner.run(agent, "polite")
        try:
            await Runner.run(agent, "rude")
        except InputGuardrailTripwireTriggered as tripped:
            return [first.final_output, tripped.guardrail_result.output.output_info.cents]

    run = finish(function)
    assert (run.result(0), chunks(run)) == (["Re: polite", 1], ["Re: polite"])
    assert [each.prompt for each in provider.requests if each.instructions] == ["polite", "rude"]


def test_a_guardrail_stops_a_model_call_that_is_under_way(provider, finish):
    provider.script = in_turn(Reply(["Sec", "ret"], hold=(hold := Hold())), "Sorry.")

    @input_guardrail
    async def refuse(*_):
        await asyncio.to_thread(hold.wait_until_reached)
        return GuardrailFunctionOutput(None, tripwire_triggered=True)

    async def function(ctx):
        try:
            await Runner.run(Agent("a", input_guardrails=[refuse]), "Hi")
        except InputGuardrailTripwireTriggered:
            return (await Runner.run(Agent("b"), "Apologise")).final_output

    run = finish(function)
    assert (run.result(0), chunks(run), len(provider.requests)) == ("Sorry.", ["Sorry."], 2)


def test_a_429_in_a_guardrail_is_waited_for(provider, finish, run_agent):
    @output_guardrail
    async def check(_, agent, output):
        return GuardrailFunctionOutput((await Runner.run(Agent("judge"), output)).final_output, False)

    provider.script = in_turn("Done.", rate_limited(9), "fine")
    run = finish(output_of(run_agent, Agent("a", output_guardrails=[check])))

    assert (run.result(0), len(provider.requests), chunks(run)) == ("Done.", 3, ["Done."])


# Sessions, MCP and streams


@pytest.mark.parametrize("path", ["chat.db", ":memory:"])
def test_a_session_has_each_message_once_across_replays(provider, finish, run_agent, path):
    provider.script = lambda request: " ".join(each.text for each in request.messages if each.role == "user")

    async def function(ctx):
        session = SQLiteSession("ana", path)
        await run_agent(Agent("a"), "one", session=session)
        await ctx.aask("Go on?")
        result = await run_agent(Agent("a"), "two", session=session)
        return [result.final_output, len(await session.get_items())]

    assert (finish(function, approve).result(0), len(provider.requests)) == (["one two", 4], 2)


def test_an_mcp_server_is_listed_approved_and_called_once(provider, finish, mcp_command):
    provider.script = calling(*(Call("forecast", {"city": each}) for each in ("Oslo", "Atlantis", "Rome")))
    parameters = {"command": mcp_command[0], "args": mcp_command[1:]}

    async def needs_approval(*_):
        return True

    async def function(ctx):
        server = MCPServerStdio(parameters, client_session_timeout_seconds=PATIENCE_S)
        agent = Agent("a", mcp_servers=[server], mcp_config={"tool_needs_approval": needs_approval})
        if effects():
            # A replay of calls that have all been made needs no connection.
            return (await Runner.run(agent, "Hi")).final_output
        async with server:
            return (await Runner.run(agent, "Hi")).final_output

    run = finish(function, lambda one: one.answer(one.subject != {"city": "Rome"}, by="ana"))

    oslo, atlantis, rome = run.result(0).split("|")
    assert (oslo, rome) == ("Got sunny in Oslo", "The call was denied.") and "no such city" in atlantis
    assert sorted(effects()) == ["forecast Atlantis", "forecast Oslo"]
    assert log_of(run).count("Tells the weather") == 1


def test_text_reaches_a_reader_while_it_is_generated(provider, make_app):
    provider.script = in_turn(Reply(["Hel", "lo"], hold=(hold := Hold())))
    chat = workflow(output_of(streamed, Agent("a"), stream="reply"), name="chat")
    app = make_app(chat)
    run = app.start(chat)

    async def read_then_release():
        working = asyncio.create_task(asyncio.to_thread(app.drain))
        first = await asyncio.to_thread(next, run.stream("reply", timeout=PATIENCE_S))
        hold.release()
        await working
        return first.value

    assert (asyncio.run(read_then_release()), run.result(0), chunks(run)) == ("Hel", "Hello", [])


@pytest.mark.parametrize("is_guarded", [False, True])
def test_a_blank_line_sets_each_answer_apart_from_the_last(provider, finish, run_agent, is_guarded):
    replies = Reply(calls=reserving("car")), Reply("One.", reserving("room")), Failure(500), "Two."
    provider.script = in_turn(*replies)
    passing = output_guardrail(lambda *_: GuardrailFunctionOutput(None, False))
    run = finish(output_of(run_agent, Agent("a", tools=[reserve], output_guardrails=[passing] * is_guarded)))

    assert (run.result(0), chunks(run)) == ("Two.", ["One.", "\n\nTwo."])


def test_a_replay_yields_the_same_stream_events(provider, finish):
    provider.script = calling(*reserving("car"))

    async def function(ctx):
        result = Runner.run_streamed(Agent("a", tools=[tool(reserve)]), "Hi")
        raw = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
        return [[type(each).__name__, getattr(each, "delta", None)] for each in raw]

    assert ["ResponseTextDeltaEvent", "reserved car"] in finish(function).result(0)


# Mistakes, and the tools for tests


def test_a_step_as_a_tool_of_the_sdks_own_runner_is_refused_before_any_request(provider, finish):
    agent = Agent("a", tools=[tool(reserve)])
    with pytest.raises(DefinitionError, match="must run inside a workflow or a step"):
        asyncio.run(Runner.run(agent, "Hi"))

    assert (
        "with the Runner of orchestrator"
        in finish(output_of(agents.Runner.run, agent)).status().error.message
    )
    assert provider.requests == []


def test_what_cannot_be_replayed_is_refused_with_advice(provider, finish):
    config = RunConfig(input_queue=agents.run_config.RunInputQueue())

    assert (
        "ctx.wait_for" in finish(output_of(Runner.run, Agent("a"), run_config=config)).status().error.message
    )
    assert provider.requests == []


def test_a_bad_name_for_the_stream_is_refused_before_any_request(provider, finish):
    assert "stream" in finish(output_of(Runner.run, Agent("a"), stream="")).status().error.message
    assert provider.requests == []


def test_a_bad_approval_timeout_is_refused_by_name_before_any_request(provider, finish):
    run = finish(output_of(Runner.run, Agent("a"), approval_timeout="2d"))

    assert run.status().error.message.startswith("approval_timeout must be") and provider.requests == []


def test_another_frameworks_word_for_approval_is_corrected():
    with pytest.raises(DefinitionError, match="calls it needs_approval"):
        tool(reserve, requires_approval=True)


def test_another_frameworks_tool_is_refused_with_advice(provider, finish):
    other = pytest.importorskip("orchestrator.integrations.pydantic_ai").tool(reserve)
    message = finish(output_of(Runner.run, Agent("a", tools=[other]))).status().error.message

    assert "pydantic_ai" in message and "the tool() of orchestrator.integrations.openai_agents" in message
    assert provider.requests == []


def test_a_streamed_agent_whose_events_are_never_read_fails_with_advice(provider, finish, caplog):
    async def function(ctx):
        return str(Runner.run_streamed(Agent("a", tools=[reserve]), "Hi").final_output)

    assert "result.stream_events()" in finish(function).status().error.message
    assert provider.requests == [] and "must run inside a workflow" not in caplog.text


def test_a_streamed_agent_does_not_outlive_its_workflow(provider, make_app, caplog):
    results = []

    @workflow
    async def careless(ctx):
        results.append(Runner.run_streamed(Agent("a", tools=[reserve]), "Hi"))

    run = make_app(careless).run(careless)
    eventually(lambda: results[0].run_loop_task.done())

    assert "were never read" in run.status().error.message
    assert len(provider.requests) <= 1 and results[0].run_loop_exception is None
    assert "must run inside a workflow" not in caplog.text


def test_tool_refuses_what_is_not_a_step():
    with pytest.raises(DefinitionError, match=r"use agents\.function_tool"):
        tool(price)


def test_the_import_names_the_extra_that_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "agents", None)
    monkeypatch.delitem(sys.modules, "orchestrator.integrations.openai_agents")
    with pytest.raises(InvalidInput, match=r"saga-orchestrator\[openai-agents\]"):
        __import__("orchestrator.integrations.openai_agents")


def test_stub_replaces_a_step_that_is_a_tool(provider, finish):
    provider.script = calling(*reserving("car"))
    with stub(reserve, lambda ctx, what: "pretended"):
        run = finish(output_of(Runner.run, Agent("a", tools=[tool(reserve)])))

    assert (run.result(0), effects()) == ("Got pretended", [])


def test_prove_finds_every_booking_undone(provider):
    held = set()

    @step(name="hold_for_openai")
    def hold(ctx, what: str) -> None:
        held.add(ctx.idempotency_key)

    @hold.compensate
    def let_go(ctx, result):
        held.discard(ctx.forward_key)

    def check(status):
        assert len(held) == (2 if status.status == "completed" else 0)

    provider.script = calling(*(Call(hold.name, {"what": each}) for each in ("car", "room")))
    agent = Agent("a", tools=[tool(hold, failure_error_function=None)])
    trip = workflow(output_of(Runner.run, agent), name="trip")

    assert prove(trip, check=check, reset=held.clear, scenarios=8).scenarios > 5


def test_doctor_replays_an_open_run_without_calling_the_model(provider, make_app):
    provider.script = in_turn(Reply(calls=[Call("price", {"what": "car"})]), Reply(calls=reserving("car")))

    def trip(wish, instructions):
        tools = [function_tool(price), tool(reserve, needs_approval=True)]
        return workflow(
            output_of(Runner.run, Agent("a", instructions=instructions, tools=tools), wish), name="trip"
        )

    def verdicts(code):
        return [each.status for each in examine(make_app(code), with_code=True) if each.check == "runs"]

    make_app(first := trip("Hi", "Be brief.")).run(first)

    assert verdicts(trip("Hi", "Be kind.")) == ["ok"]
    assert (len(provider.requests), effects()) == (2, ["price car"])


# Real processes

TRIP = """
    from agents import Agent, function_tool
    from orchestrator import step, workflow
    from orchestrator.integrations.openai_agents import Runner, tool
    from tests.agents.effects import note

    @step
    def book(ctx, what: str) -> str:
        note("book", what)
        return what

    @book.compensate
    def cancel(ctx, result, what):
        note("cancel", what)

    @function_tool
    def look() -> str:
        note("look")
        return "seen"

    agent = Agent("trip", tools=[tool(book), look])

    @workflow
    async def trip(ctx):
        async for _ in Runner.run_streamed(agent, "Plan a trip.").stream_events():
            pass
"""


@pytest.mark.parametrize("backend", ["postgres"])
def test_after_a_sigkill_no_finished_call_is_repeated_and_every_booking_is_undone(provider, program, app):
    first = Reply("Booking.", [Call("book", {"what": "car"}), Call("book", {"what": "room"}), Call("look")])
    killed = Reply(["All ", "done."], hold=(hold := Hold()))
    provider.script = in_turn(first, killed, Reply(calls=[Call("book", {"what": "show"})]), Failure(400))
    trip = program(TRIP)
    run = app.start(trip["trip"])

    trip.kill_a_worker_at(hold)
    trip.finish()

    assert (run.status().status, chunks(run)) == ("compensated", ["Booking."])
    assert [len(each.results) for each in provider.requests] == [0, 3, 3, 4]
    assert provider.requests[1].body["input"] == provider.requests[2].body["input"]
    assert sorted(effects()[:3]) == ["book car", "book room", "look"]
    assert (effects()[3:5], sorted(effects()[5:])) == (
        ["book show", "cancel show"],
        ["cancel car", "cancel room"],
    )
