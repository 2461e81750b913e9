import asyncio
import json
import operator
import subprocess
import sys
import time
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.caches import InMemoryCache
from langchain_core.globals import set_llm_cache
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, RemoveMessage
from langchain_core.tools import tool as plain_tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.types import Command, RetryPolicy, Send, interrupt
from pydantic import BaseModel, field_validator

from orchestrator import DefinitionError, InvalidInput, Permanent, StepFailed, step, workflow
from orchestrator.app.doctor import examine
from orchestrator.integrations.langgraph import SagaCheckpointer, durable, mcp_tools, node, tool
from orchestrator.testing import advance, prove, stub
from tests.agents.effects import effects, note
from tests.servers.model_provider import API_KEY, Call, Failure, Hold, Reply, in_turn, rate_limited

HOUR = 3_600
ANA = {"configurable": {"thread_id": "ana"}}
both_modes = pytest.mark.parametrize("mode", ["sync", "async"])


@step(name="book_city")
def book(ctx, city: str, nights: int = 1) -> dict[str, str]:
    """Books a hotel."""
    if city == "Atlantis":
        raise Permanent("no such city")
    note("book", city)
    return {"booked": city}


@book.compensate
def cancel(ctx, result, city: str, nights: int = 1) -> None:
    if result is not None:
        note("cancel", city)


@plain_tool
def weather(city: str, runtime: ToolRuntime) -> str:
    """Gives the weather."""
    note("weather", city)
    return f"sun in {city} after {len(runtime.state['messages'])} messages"


class Notes(TypedDict, total=False):
    notes: Annotated[list, operator.add]
    city: str
    booked: str


def model(**options):
    return ChatOpenAI(model="gpt-test", max_retries=0, **options)


def chain(state, *nodes, **options):
    return StateGraph(state).add_sequence(nodes).add_edge(START, nodes[0][0]).compile(**options)


def calling(*calls):
    """Returns a script that makes these tool calls at once, and then repeats their results."""
    return lambda request: " | ".join(request.results) if request.results else Reply(calls=calls)


def text_of(state):
    return state["messages"][-1].text if "messages" in state else state


def invoking(graph, mode, config=None, shown=text_of):
    """Returns a workflow that invokes the graph, and is replayed after an hour, when it ends or fails."""

    def input_of(given):
        return {"messages": [{"role": "user", "content": given}]} if isinstance(given, str) else given

    def finish(given, state):
        if "fail" in given:
            raise Permanent("changed my mind")
        return shown(state)

    def sync_trip(ctx, given):
        state = graph.invoke(input_of(given), config)
        ctx.sleep(HOUR)
        return finish(given, state)

    async def async_trip(ctx, given):
        state = await graph.ainvoke(input_of(given), config)
        await ctx.asleep(HOUR)
        return finish(given, state)

    return workflow(name="trip")(sync_trip if mode == "sync" else async_trip)


@pytest.fixture
def started(make_app):
    """`started(workflow, input)` gives an application and a run that has gone as far as it can."""

    def start(saga, input="Go", **options):
        app = make_app(saga)
        run = app.start(saga, input, **options)
        app.drain()
        return app, run

    return start


def ended(app, run):
    advance(app, 2 * HOUR)
    return run.result(timeout=0)


def streamed(run, name="output"):
    kept = []
    for chunk in run.stream(name):
        kept[len(kept) - chunk.retracted :] = [] if chunk.value is None else [chunk.value]
    return kept


def answer_all(app, answers, **options):
    """Answers each question by its text and subject until none is left, and returns what was asked."""
    asked = []
    while questions := app.questions():
        asked.append((questions[0].question, questions[0].subject))
        questions[0].answer(answers(questions[0]), by="ana", **options)
        app.drain()
    return asked


@both_modes
@pytest.mark.parametrize("use_responses_api", [False, True])
def test_a_replay_repeats_no_call_and_a_failure_undoes_the_bookings(
    started, provider, mode, use_responses_api
):
    provider.script = calling(
        Call("book_city", {"city": "Oslo"}),
        Call("weather", {"city": "Oslo"}),
        Call("book_city", {"city": "Rome"}),
    )
    llm = model(use_responses_api=use_responses_api, include_response_headers=True)
    app, run = started(trip := invoking(durable(create_agent(llm, [tool(book), weather])), mode))
    text = '{"booked":"Oslo"} | sun in Oslo after 2 messages | {"booked":"Rome"}'
    assert ended(app, run) == text
    assert sorted(effects()) == ["book Oslo", "book Rome", "weather Oslo"] and len(provider.requests) == 2
    assert streamed(run) == [text]
    assert run.status().spent == {"tokens": 30, "input_tokens": 20, "output_tokens": 10, "requests": 2}
    offered = provider.requests[0].tools["book_city"]
    assert (offered["description"], offered["parameters"]["required"]) == ("Books a hotel.", ["city"])
    log = str([event.data for event in run.events()])
    assert text in log and API_KEY not in log and "BaseHTTP" not in log

    failing = app.start(trip, "Go and fail")
    advance(app, 2 * HOUR)
    assert failing.status().status == "compensated"
    assert sorted(effects()[6:]) == ["cancel Oslo", "cancel Rome"]


def test_outside_a_run_the_agent_is_unchanged_and_keeps_its_cache(started, provider):
    provider.script = calling(Call("weather", {"city": "Oslo"}))
    agent = durable(create_agent(model(), [weather]))
    set_llm_cache(InMemoryCache())
    try:
        assert text_of(agent.invoke({"messages": ["Go"]})) == "sun in Oslo after 2 messages"
        app, run = started(invoking(agent, "sync"), "Hi")
        asked = len(provider.requests)
        assert model().invoke("Once").tool_calls == model().invoke("Once").tool_calls
        assert len(provider.requests) == asked + 1
    finally:
        set_llm_cache(None)
    assert ended(app, run) == "sun in Oslo after 2 messages"
    with pytest.raises(DefinitionError, match="only inside a run"):
        tool(book).invoke({"city": "Oslo"})


@both_modes
def test_branches_sends_and_subgraphs_are_recorded(started, provider, mode):
    provider.script = lambda request: request.prompt.upper()

    def describe(state):
        note("describe", state["city"])
        return {"notes": [model().invoke(state["city"]).text]}

    class Out(TypedDict):
        notes: Annotated[list, operator.add]

    visit = StateGraph(Notes, output_schema=Out).add_sequence([("describe", describe), ("book", node(book))])
    builder = StateGraph(Notes).add_node("visit", visit.add_edge(START, "describe").compile())
    builder.add_node("pack", lambda state: note("pack") or {"notes": ["packed"]}).add_edge(START, "pack")
    builder.add_conditional_edges(START, lambda state: [Send("visit", {"city": each}) for each in "abca"])
    app, run = started(invoking(durable(builder.compile()), mode), {"notes": []})
    assert ended(app, run) == {"notes": ["packed", "A", "B", "C", "A"]}
    assert sorted(effects()) == [f"{verb} {city}" for verb in ("book", "describe") for city in "aabc"] + [
        "pack"
    ]
    assert len(provider.requests) == 4


@both_modes
def test_an_interrupt_is_a_question_and_the_node_repeats_no_call(started, provider, mode):
    provider.script = lambda request: f"draft {len(provider.requests)}"
    llm, booking = model(), tool(book)

    def review(state):
        draft = llm.invoke("Write").text
        booked = booking.invoke({"city": "Oslo"})
        title = interrupt({"question": "Which title?", "draft": draft})
        second = llm.invoke("Write").text
        return {"notes": [draft, booked, title, second, interrupt("How many?", response_schema=int)]}

    app, run = started(invoking(durable(chain(Notes, ("review", review)), approvers=["ana"]), mode), {})
    [first] = app.questions()
    assert (first.question, first.subject["draft"], list(first.approvers)) == (
        "Which title?",
        "draft 1",
        ["ana"],
    )
    first.answer("Fjords", by="ana")
    app.drain()
    [second] = app.questions()
    with pytest.raises(InvalidInput):
        second.answer("many", by="ana")
    second.answer(3, by="ana")
    assert ended(app, run) == {"notes": ["draft 1", '{"booked":"Oslo"}', "Fjords", "draft 2", 3]}
    assert effects() == ["book Oslo"] and len(provider.requests) == 2


def test_an_answer_that_the_node_refuses_is_asked_for_again(started):
    class Even(BaseModel):
        number: int

        @field_validator("number")
        @classmethod
        def check(cls, number):
            assert number % 2 == 0, "it is odd"
            return number

    def ask(state):
        return {"notes": [interrupt("Name?"), interrupt("Even?", response_schema=Even).number]}

    app, run = started(invoking(durable(chain(Notes, ("ask", ask))), "sync"), {})
    answers = iter(["Ana", {"number": 1}, {"number": 2}])
    assert "it is odd" in answer_all(app, lambda question: next(answers))[2][0]
    assert ended(app, run) == {"notes": ["Ana", 2]}


@both_modes
@pytest.mark.parametrize("interrupt_mode", ["batched", "per_call"])
def test_the_middlewares_approvals_are_questions(started, provider, mode, interrupt_mode):
    provider.script = calling(Call("book_city", {"city": "Oslo"}), Call("book_city", {"city": "Rome"}))
    approvals = HumanInTheLoopMiddleware({"book_city": True}, interrupt_mode=interrupt_mode)
    app, run = started(invoking(durable(create_agent(model(), [tool(book)], middleware=[approvals])), mode))
    assert effects() == [] and len(app.questions()) == (2 if mode == "async" else 1)
    asked = answer_all(app, lambda question: question.subject["city"] == "Oslo", reason="too far")
    assert sorted(asked, key=str) == [
        ("May the agent call book_city?", {"city": c}) for c in ("Oslo", "Rome")
    ]
    assert "with reason: too far" in ended(app, run)
    assert effects() == ["book Oslo"] and len(provider.requests) == 2


def test_an_approval_that_times_out_is_a_denial(started, provider):
    provider.script = calling(Call("book_city", {"city": "Oslo"}))
    agent = create_agent(model(), [tool(book)], middleware=[HumanInTheLoopMiddleware({"book_city": True})])
    assert "Nobody approved it in time." in ended(
        *started(invoking(durable(agent, approval_timeout=60), "async"))
    )
    assert effects() == []


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_breakpoint_asks_whether_to_go_on(started, goes_on):
    graph = chain(Notes, ("plan", lambda state: {"city": "Oslo"}), ("book", book), interrupt_before=["book"])
    app, run = started(invoking(durable(graph), "sync"), {})
    assert answer_all(app, lambda question: goes_on) == [("Continue with book?", None)]
    assert ended(app, run).get("booked") == ("Oslo" if goes_on else None)


@both_modes
@pytest.mark.parametrize("is_durable", [True, False])
def test_a_sub_agent_in_a_tool_is_recorded_and_may_ask(started, provider, mode, is_durable):
    def script(request):
        if "delegate" in request.tools:
            return calling(Call("delegate", {"task": "Book"}))(request)
        turns = [
            Reply(calls=[Call("weather", {"city": "Oslo"})]),
            Reply(calls=[Call("book_city", {"city": "Oslo"})]),
        ]
        return [*turns, "Booked."][len(request.results)]

    provider.script = script
    approvals = HumanInTheLoopMiddleware({"book_city": True})
    inner = create_agent(
        model(), [tool(book), weather if is_durable else tool(weather)], middleware=[approvals]
    )
    inner = durable(inner, stream=None) if is_durable else inner

    def delegate(task: str) -> str:
        """Hands over a task."""
        return text_of(inner.invoke({"messages": [task]}))

    async def adelegate(task: str) -> str:
        return text_of(await inner.ainvoke({"messages": [task]}))

    outer = create_agent(model(), [plain_tool(delegate).model_copy(update={"coroutine": adelegate})])
    app, run = started(invoking(durable(outer), mode))
    assert len(answer_all(app, lambda question: True)) == 1
    assert ended(app, run) == "Booked."
    assert effects() == ["weather Oslo", "book Oslo"] and len(provider.requests) == 5
    assert streamed(run) == ["Booked."]


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_handoff_reaches_the_parent_graph(started, provider, is_wrapped):
    provider.script = calling(Call("transfer"))

    @plain_tool
    def transfer() -> Command:
        """Hands over to billing."""
        note("transfer")
        return Command(goto="billing", graph=Command.PARENT, update={"messages": [("ai", "Over to billing")]})

    triage = create_agent(model(), [transfer])
    builder = StateGraph(MessagesState).add_node("billing", lambda state: {"messages": [("ai", "Paid")]})
    builder.add_node("triage", (lambda state: triage.invoke(state)) if is_wrapped else triage)
    graph = durable(builder.add_edge(START, "triage").compile())
    trip = invoking(graph, "sync", shown=lambda state: [each.text for each in state["messages"]])
    assert ended(*started(trip)) == ["Go", "Over to billing", "Paid"]
    assert effects() == ["transfer"] and len(provider.requests) == 1


@both_modes
def test_tokens_are_streamed_and_those_of_a_failed_attempt_retracted(started, provider, mode):
    provider.script = in_turn(Reply(["Yes, ", "it is"], cut=True), Reply(["No, ", "it is not"]))
    agent = durable(create_agent(model(stream_usage=True)))
    given = {"messages": ["Refund?"]}

    def sync_chat(ctx, _):
        return [chunk.text for chunk, _ in agent.stream(given, stream_mode="messages") if chunk.text]

    async def async_chat(ctx, _):
        return [chunk.text async for chunk, _ in agent.astream(given, stream_mode="messages") if chunk.text]

    app, run = started(workflow(sync_chat if mode == "sync" else async_chat))
    assert ended(app, run) == streamed(run) == ["No, ", "it is not"]
    # The tokens of the broken request are estimated from "Refund?" and "Yes, ".
    assert (run.status().spent["requests"], run.status().spent["tokens"]) == (2, 2 + 2 + 15)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_stream_of_updates_goes_on_after_a_question(started, version):
    builder = StateGraph(Notes).add_node("ask", lambda state: {"city": interrupt("Where?")})
    builder.add_node("pack", lambda state: {"notes": ["bag"]}).add_edge(START, "ask").add_edge(START, "pack")
    graph = durable(builder.compile())

    @workflow
    async def trip(ctx, _):
        chunks = [each async for each in graph.astream({}, stream_mode="updates", version=version)]
        await ctx.asleep(HOUR)
        return [each["data"] if version == "v2" else each for each in chunks]

    app, run = started(trip)
    answer_all(app, lambda question: "Oslo")
    assert ended(app, run) == [{"pack": {"notes": ["bag"]}}, {"ask": {"city": "Oslo"}}]


@both_modes
def test_a_429_pauses_the_run_and_wastes_no_other_branch(started, provider, mode):
    limited = in_turn(*[rate_limited(HOUR)] * 6, "late")
    provider.script = lambda request: limited(request) if request.prompt == "a" else "early"
    llm = model()

    def ask(state):
        return {"notes": [llm.invoke(state).text]}

    async def aask(state):
        return {"notes": [(await llm.ainvoke(state)).text]}

    builder = StateGraph(Notes).add_node("ask", ask if mode == "sync" else aask, retry_policy=RetryPolicy())
    builder.add_conditional_edges(START, lambda state: [Send("ask", each) for each in "ab"])
    app, run = started(invoking(durable(builder.compile()), mode), {})
    assert [request.prompt for request in provider.requests].count("a") == 1
    advance(app, 6 * HOUR)
    assert ended(app, run) == {"notes": ["late", "early"]}
    assert [request.prompt for request in provider.requests].count("b") == 1


def test_a_429_in_a_tool_is_not_shown_to_the_model(started, provider):
    limited = in_turn(rate_limited(60), "summary")
    provider.script = lambda request: (
        calling(Call("summarise"))(request) if request.tools else limited(request)
    )

    @plain_tool
    def summarise() -> str:
        """Summarises."""
        return model().invoke("Summarise").text

    retries = ToolRetryMiddleware(max_retries=0, on_failure="continue")
    assert (
        ended(*started(invoking(durable(create_agent(model(), [summarise], middleware=[retries])), "sync")))
        == "summary"
    )
    assert len(provider.requests) == 4


@both_modes
@pytest.mark.parametrize(("status", "requests"), [(400, 1), (500, 2)])
def test_only_a_request_that_may_succeed_is_retried(started, provider, mode, status, requests):
    provider.script = in_turn(Failure(status), "Hello.")
    app, run = started(invoking(durable(create_agent(model())), mode))
    advance(app, 2 * HOUR)
    assert run.status().status == ("completed" if status == 500 else "compensated")
    assert len(provider.requests) == requests
    assert run.status().spent.get("requests", 0) == requests - 1


@both_modes
def test_a_budget_stops_the_agent_and_undoes_its_bookings(started, provider, mode):
    provider.script = lambda request: Reply(calls=[Call("book_city", {"city": f"c{len(request.results)}"})])
    _, run = started(invoking(durable(create_agent(model(), [tool(book)])), mode), budget={"tokens": 40})
    assert (run.status().status, run.status().error.type) == ("compensated", "BudgetExceeded")
    assert effects() == ["book c0", "book c1", "cancel c1", "cancel c0"] and len(provider.requests) == 3


@both_modes
def test_an_answer_that_cannot_be_parsed_is_asked_for_again(started, provider, mode):
    class Plan(BaseModel):
        nights: int

    provider.script = in_turn(*(Reply(n, calls=[Call("Plan", {"nights": n})]) for n in ("some", "few", "2")))
    agent = durable(create_agent(model(), response_format=ToolStrategy(Plan, handle_errors=False)))
    app, run = started(invoking(agent, mode, shown=lambda state: state["structured_response"].nights))
    assert ended(app, run) == 2
    assert streamed(run) == ["2"] and run.status().spent["requests"] == 3


def test_answers_that_never_parse_end_the_run(started, provider):
    graph = durable(chain(Notes, ("parse", lambda state: json.loads(model().invoke("JSON").text))))
    app, run = started(invoking(graph, "sync"), {})
    advance(app, 2 * HOUR)
    assert run.status().status == "compensated" and 2 < len(provider.requests) < 8


@both_modes
def test_a_nodes_retry_policy_repeats_no_finished_call(started, provider, mode):
    def flaky(state):
        text = model().invoke("Hi").text
        tool(book).invoke({"city": "Oslo"})
        note("try")
        if effects().count("try") < 4:
            raise ConnectionError("down")
        return {"notes": [text]}

    policy = RetryPolicy(initial_interval=0.001, jitter=False, max_attempts=2)
    graph = StateGraph(Notes).add_node(flaky, retry_policy=policy).add_edge(START, "flaky").compile()
    assert ended(*started(invoking(durable(graph), mode), {})) == {"notes": ["Hello."]}
    assert effects().count("book Oslo") == len(provider.requests) == 1


@both_modes
def test_a_step_that_fails_ends_the_graph_or_is_told_to_the_model(started, provider, mode):
    provider.script = calling(Call("book_city", {"city": "Oslo"}), Call("book_city", {"city": "Atlantis"}))
    telling = durable(create_agent(model(), [tool(book, handle_tool_error=True)]))
    assert ended(*started(invoking(telling, mode))) == '{"booked":"Oslo"} | no such city'
    agent = durable(create_agent(model(), [tool(book)]))
    provider.script = in_turn(*(Reply(calls=[Call("book_city", {"city": c})]) for c in ("Rome", "Atlantis")))

    def sync_careful(ctx, _):
        try:
            with ctx.scope():
                agent.invoke({"messages": ["Go"]})
        except StepFailed as failed:
            ctx.sleep(HOUR)
            return failed.error.message

    async def async_careful(ctx, _):
        try:
            async with ctx.scope():
                await agent.ainvoke({"messages": ["Go"]})
        except StepFailed as failed:
            await ctx.asleep(HOUR)
            return failed.error.message

    assert ended(*started(workflow(sync_careful if mode == "sync" else async_careful))) == "no such city"
    assert effects() == ["book Oslo", "book Rome", "cancel Rome"]


@both_modes
def test_a_thread_carries_a_conversation_without_the_turns_that_were_undone(started, provider, mode):
    provider.script = lambda request: f"re {request.prompt}"
    agent = durable(create_agent(model()))
    app, first = started(trip := invoking(agent, mode, ANA), "one")
    runs = [first]
    # The third turn begins while the second is still open, so the model sees it.
    for prompt in ("fail", "three"):
        runs.append(app.start(trip, prompt))
        app.drain()
    assert len(provider.requests[-1].messages) == 5
    advance(app, 2 * HOUR)
    assert [run.status().status for run in runs] == ["completed", "compensated", "completed"]
    assert ended(app, app.start(trip, "four")) == "re four" and len(provider.requests) == 4
    expected = ["one", "re one", "three", "re three", "four", "re four"]
    assert [each.text for each in provider.requests[-1].messages] == expected[:-1]
    reader = create_agent(model(), checkpointer=SagaCheckpointer(app))
    assert [each.text for each in reader.get_state(ANA).values["messages"]] == expected


def test_two_runs_that_overlap_on_a_thread_both_add_their_turn(started):
    graph = durable(chain(MessagesState, ("ask", lambda state: {"messages": [("ai", interrupt("Well?"))]})))
    app, first = started(trip := invoking(graph, "sync", ANA), "one")
    app.run(trip, "two")
    answer_all(app, lambda question: "re one" if question.run_id == first.id else "re two")
    state = SagaCheckpointer(app).get(ANA)["channel_values"]
    assert sorted(each.text for each in state["messages"]) == ["one", "re one", "re two", "two"]


def test_a_workflow_reads_and_updates_a_thread_that_began_in_another_checkpointer(started):
    def shorten(state):
        return {"messages": [*(RemoveMessage(each.id) for each in state["messages"][:-2]), ("ai", "ok")]}

    graph = durable(chain(MessagesState, ("shorten", shorten), checkpointer=InMemorySaver()))
    graph.invoke({"messages": ["old"]}, ANA)

    @workflow
    def chat(ctx, _):
        def texts():
            return [each.text for each in graph.get_state(ANA).values["messages"]]

        before = texts()
        graph.invoke({"messages": ["a", "b", "c"]}, ANA)
        graph.update_state(ANA, {"messages": ["added"]})
        ctx.sleep(HOUR)
        return [before, texts()]

    assert ended(*started(chat)) == [["old", "ok"], ["b", "c", "ok", "added"]]


def test_one_agent_runs_twice_at_once_and_on_its_own_output(started, provider):
    provider.script = lambda request: calling(Call("book_city", {"city": request.prompt}))(request)
    agent = durable(create_agent(model(), [tool(book)]))

    @workflow
    async def trips(ctx, _):
        states = await asyncio.gather(*(agent.ainvoke({"messages": [city]}) for city in ("Oslo", "Rome")))
        again = await agent.ainvoke({"messages": [*states[0]["messages"], "And?"]})
        await ctx.asleep(HOUR)
        return [text_of(state) for state in (*states, again)]

    assert ended(*started(trips)) == [f'{{"booked":"{city}"}}' for city in ("Oslo", "Rome", "Oslo")]
    assert sorted(effects()) == ["book Oslo", "book Rome"] and len(provider.requests) == 5


def test_the_log_holds_a_message_once_even_if_each_node_returns_the_whole_list(started):
    class Plain(TypedDict):
        messages: list

    builder = StateGraph(Plain).add_edge(START, "talk")
    builder.add_node(
        "talk", lambda state: {"messages": [*state["messages"], AIMessage(f"<{len(state['messages'])}>")]}
    )
    builder.add_conditional_edges("talk", lambda state: "talk" if len(state["messages"]) < 12 else END)
    app, run = started(invoking(durable(builder.compile()), "sync"), {"messages": []})
    assert ended(app, run) == "<11>"
    assert str([event.data for event in run.events()]).count("<0>") == 1


def test_a_model_call_in_an_edge_is_recorded_and_a_tool_node_keeps_its_options(started, provider):
    provider.script = in_turn("tools", Reply(calls=[Call("book_city", {"city": "Atlantis"})]))
    builder = StateGraph(MessagesState).add_node("tools", ToolNode([tool(book)], handle_tool_errors="Sorry."))
    call = AIMessage("", tool_calls=[{"name": "book_city", "args": {"city": "Atlantis"}, "id": "1"}])
    builder.add_node("plan", lambda state: {"messages": [call]}).add_edge(START, "plan")
    builder.add_conditional_edges("plan", lambda state: model().invoke("Where to?").text)
    assert ended(*started(invoking(durable(builder.compile()), "sync"))) == "Sorry."
    assert len(provider.requests) == 1


def test_a_node_asks_after_its_subgraph_has_asked(started):
    inner = chain(Notes, ("where", lambda state: {"city": interrupt("Where?")}))
    graph = chain(Notes, ("plan", lambda state: {"notes": [inner.invoke({})["city"], interrupt("When?")]}))
    app, run = started(invoking(durable(graph), "sync"), {})
    assert answer_all(app, lambda question: question.question.upper()) == [("Where?", None), ("When?", None)]
    assert ended(app, run) == {"notes": ["WHERE?", "WHEN?"]}


def test_parallel_interrupts_each_get_their_own_answer(started):
    def ask(state):
        note("enter", state)
        return {"notes": [interrupt(f"{state} {number}?") for number in range(state)]}

    builder = StateGraph(Notes).add_node(ask)
    builder.add_conditional_edges(START, lambda state: [Send("ask", each) for each in (1, 2, 3)])
    app, run = started(invoking(durable(builder.compile()), "async"), {})
    assert len(answer_all(app, lambda question: question.question)) == 6
    assert ended(app, run) == {"notes": ["1 0?", "2 0?", "2 1?", "3 0?", "3 1?", "3 2?"]}
    assert len(effects()) == 2 + 3 + 4


@pytest.mark.filterwarnings("ignore:`langchain.mcp` is in beta")
def test_mcp_tools_are_listed_and_called_once(started, provider, mcp_command, monkeypatch):
    from fastmcp.client.transports import StdioTransport
    from langchain.mcp import MCPAdapter

    provider.script = calling(Call("forecast", {"city": "Oslo"}))
    commands = iter([mcp_command, ["no-such-program"]])

    @workflow
    async def trip(ctx, _):
        command, *arguments = next(commands)
        transport = StdioTransport(command, arguments)
        agent = durable(create_agent(model(), await mcp_tools(MCPAdapter(transport))))
        state = await agent.ainvoke({"messages": ["Go"]})
        await ctx.acheckpoint("close", transport.close)
        await ctx.asleep(HOUR)
        return text_of(state)

    assert "Oslo" in ended(*started(trip))
    assert len(effects()) == 1 and next(commands, None) is None


def test_a_graph_runs_in_a_step_with_a_stub(started, provider):
    provider.script = calling(Call("book_city", {"city": "Oslo"}))
    agent = durable(create_agent(model(), [tool(book)]))

    @step
    async def plan_trip(ctx) -> str:
        return text_of(await agent.ainvoke({"messages": ["Go"]}, ANA))

    @workflow
    def outer(ctx, _):
        return plan_trip(ctx)

    with stub(book, lambda ctx, city, nights=1: {"booked": "nothing"}):
        assert ended(*started(outer)) == '{"booked":"nothing"}'


def test_prove_injects_faults_into_an_agent_with_approvals_and_a_thread(provider):
    provider.script = calling(Call("book_city", {"city": "Oslo"}))
    approvals = HumanInTheLoopMiddleware({"book_city": True})
    agent = durable(create_agent(model(), [tool(book)], middleware=[approvals]))

    @workflow
    async def trip(ctx):
        return text_of(await agent.ainvoke({"messages": ["Go"]}, ANA))

    assert prove(trip, scenarios=10).scenarios > 1 and "book Oslo" in effects()


def test_doctor_replays_an_open_run_and_finds_a_changed_graph(started, make_app, provider):
    provider.script = calling(Call("weather", {"city": "Oslo"}), Call("book_city", {"city": "Oslo"}))
    started(trip := invoking(durable(create_agent(model(), [weather, tool(book)])), "sync", ANA))
    changed = invoking(durable(chain(MessagesState, ("other", lambda state: note("other")))), "sync", ANA)

    def verdicts(code):
        return [each.status for each in examine(make_app(code), with_code=True) if each.check == "runs"]

    assert (verdicts(trip), verdicts(changed)) == (["ok"], ["fault"])
    assert len(provider.requests) == len(effects()) == 2


@both_modes
@pytest.mark.parametrize("use_responses_api", [False, True])
def test_a_stream_that_ends_early_is_retracted_spent_and_retried(started, provider, mode, use_responses_api):
    provider.script = in_turn(Reply(["Yes, ", "it is"], ends_early=True), Reply(["No, ", "it is not"]))
    llm = model(streaming=True, base_url=provider.url, use_responses_api=use_responses_api)
    app, run = started(invoking(durable(create_agent(llm)), mode))
    assert ended(app, run) == "No, it is not" and streamed(run) == ["No, ", "it is not"]
    assert run.status().spent["requests"] == 2


def test_a_nodes_own_stream_that_ends_early_is_retried(started, provider):
    provider.script = in_turn(Reply(["Yes, ", "it is"], ends_early=True), Reply(["No, ", "it is not"]))

    def talk(state):
        return {"city": "".join(each.text for each in model(base_url=provider.url).stream("Well?"))}

    policy = RetryPolicy(initial_interval=0.001, jitter=False, retry_on=Exception)
    graph = StateGraph(Notes).add_node(talk, retry_policy=policy).add_edge(START, "talk").compile()
    app, run = started(invoking(durable(graph), "sync"), {})
    assert ended(app, run)["city"] == "".join(streamed(run)) == "No, it is not"
    assert run.status().spent["requests"] == 2


@pytest.mark.filterwarnings("ignore:.*(beta|experimental|deprecated)")
def test_a_stream_of_events_that_ends_early_is_retried(started, provider):
    provider.script = in_turn(Reply(["Yes, ", "it is"], ends_early=True), Reply(["No, ", "it is not"]))
    agent = durable(create_agent(model(base_url=provider.url)))

    @workflow
    def chat(ctx, _):
        return text_of(agent.stream_events({"messages": ["Go"]}, version="v3").output)

    app, run = started(chat)
    assert ended(app, run) == "".join(streamed(run)) == "No, it is not"


def test_a_model_that_reports_no_finish_reason_or_usage_is_accepted_and_estimated(started, provider):
    provider.script = in_turn(Reply(["Whole", "never sent"], ends_early=True))
    models = model(require_finish_signal=False), GenericFakeChatModel(messages=iter(["Also whole"]))

    def talk(state):
        return {"notes": [each.invoke("Well?", stream=True).text for each in models]}

    app, run = started(invoking(durable(chain(Notes, ("talk", talk))), "sync"), {})
    assert ended(app, run) == {"notes": ["Whole", "Also whole"]}
    assert run.status().spent == {"tokens": 9, "input_tokens": 4, "output_tokens": 5, "requests": 2}


def test_an_answer_that_the_client_cannot_parse_counts_as_a_request(started, provider):
    class Plan(BaseModel):
        nights: int

    provider.script = in_turn("some", '{"nights": 2}')
    llm = model().with_structured_output(Plan)
    graph = chain(Notes, ("plan", lambda state: {"notes": [llm.invoke("Plan").nights]}))
    app, run = started(invoking(durable(graph), "sync"), {})
    assert ended(app, run) == {"notes": [2]} and run.status().spent["requests"] == 2


@both_modes
def test_each_later_answer_begins_a_paragraph_also_in_a_later_pass(started, provider, mode):
    provider.script = in_turn(
        Reply(calls=[Call("weather", {"city": "Oslo"})]),
        Reply(["Let me ", "book."], calls=[Call("book_city", {"city": "Oslo"})]),
        rate_limited(60),
        Reply(["Lost ", "text"], cut=True),
        Reply(["All is ", "done."]),
    )
    app, run = started(invoking(durable(create_agent(model(streaming=True), [weather, tool(book)])), mode))
    assert ended(app, run) == "All is done."
    assert "".join(streamed(run)) == "Let me book.\n\nAll is done."


@both_modes
def test_what_a_tool_asks_a_model_reaches_only_a_stream_of_its_own(started, provider, mode):
    provider.script = lambda request: (
        (Reply("Done.") if request.results else Reply(calls=[Call("consult")]))
        if request.tools
        else request.prompt
    )
    inner = create_agent(model())

    @plain_tool
    def consult() -> str:
        """Asks colleagues."""
        for number, each in enumerate([inner, durable(inner), durable(inner, stream="notes")]):
            each.invoke({"messages": [f"note {number}"]})
        return model().invoke("note 3").text

    app, run = started(invoking(durable(create_agent(model(), [consult])), mode))
    assert ended(app, run) == "Done." and len(provider.requests) == 6
    assert (streamed(run), streamed(run, "notes")) == (["Done."], ["note 2"])


@both_modes
def test_a_step_in_a_graph_that_is_not_durable_is_refused(started, provider, mode):
    provider.script = calling(Call("book_city", {"city": "Oslo"}))
    graphs = (
        (create_agent(model(), [tool(book)]), "Go"),
        (chain(Notes, ("book", node(book))), {"city": "Oslo"}),
    )
    for graph, given in graphs:
        _, run = started(invoking(graph, mode), given)
        assert "Pass the graph or the agent to durable()" in run.status().error.message
    assert effects() == [] and len(provider.requests) == 1


def test_a_workflow_and_an_edge_may_call_a_steps_tool(started):
    builder = StateGraph(Notes).add_node("plan", lambda state: {}).add_edge(START, "plan")
    builder.add_conditional_edges("plan", lambda state: tool(book).invoke({"city": "Rome"}) and END)

    @workflow
    def trip(ctx, _):
        tool(book).invoke({"city": "Oslo"})
        durable(builder.compile()).invoke({})

    ended(*started(trip))
    assert effects() == ["book Oslo", "book Rome"]


def test_a_node_that_ends_beside_a_waiting_step_logs_no_error(started, caplog):
    def linger(name):
        """LangGraph calls this once a node's future is done, and before it saves the node's writes."""
        time.sleep(0.1 if name == "pack" else 0)

    builder = StateGraph(Notes).add_node("ask", lambda state: {"city": interrupt("Where?")})
    builder.add_node("book", node(book)).add_node("pack", lambda state: linger("pack") or {"notes": ["bag"]})
    graph = builder.add_edge(START, "ask").add_edge("ask", "book").add_edge("ask", "pack").compile()
    app, run = started(
        invoking(durable(graph), "sync", {"configurable": {"__pregel_node_finished": linger}}), {}
    )
    answer_all(app, lambda question: "Oslo")
    assert ended(app, run) == {"city": "Oslo", "booked": "Oslo", "notes": ["bag"]}
    assert [each.getMessage() for each in caplog.records if each.name == "concurrent.futures"] == []


def test_bad_input_is_named(started):
    with pytest.raises(DefinitionError, match="compile"):
        durable(StateGraph(Notes))
    with pytest.raises(DefinitionError, match="as a @workflow"):
        durable(entrypoint()(lambda given: given))
    with pytest.raises(DefinitionError, match="takes a @step"):
        node(print)
    for source, option in (book, "needs_approval"), (weather, "requires_approval"):
        with pytest.raises(DefinitionError, match=f"no option '{option}'.*HumanInTheLoopMiddleware"):
            tool(source, **{option: True})
    with pytest.raises(InvalidInput, match="approval_timeout"):
        durable(create_agent(model()), approval_timeout="2d")
    _, run = started(
        invoking(durable(chain(Notes, ("open", lambda state: {"notes": [object()]}))), "sync"), {}
    )
    assert "The update of node 'open' cannot be stored" in run.status().error.message
    hidden = "import sys; sys.modules['langgraph'] = None; import orchestrator.integrations.langgraph"
    assert (
        b"saga-orchestrator[langgraph]"
        in subprocess.run([sys.executable, "-c", hidden], capture_output=True, check=False).stderr
    )


PROGRAM = """
from langchain.agents import create_agent
from langchain_core.tools import tool as plain_tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph

from orchestrator import Permanent, step, workflow
from orchestrator.integrations.langgraph import durable, tool
from tests.agents.effects import note

llm = ChatOpenAI(model="gpt-test", max_retries=0)


@step
def reserve(ctx, city: str) -> str:
    note("book", city)
    return city


@reserve.compensate
def release(ctx, result, city: str) -> None:
    note("cancel", city)


@plain_tool
def weather(city: str) -> str:
    "Gives the weather."
    note("weather", city)
    return "sun"


def summarise(state):
    draft = llm.invoke("Draft")
    return {"messages": [llm.invoke([draft, ("user", "Polish")])]}


builder = StateGraph(MessagesState).add_node("agent", create_agent(llm, [tool(reserve), weather]))
graph = durable(builder.add_node(summarise).add_edge(START, "agent").add_edge("agent", "summarise").compile())


@workflow
ASYNC def trip(ctx):
    state = AWAITinvoke({"messages": ["Go"]}, {"configurable": {"thread_id": "ana"}})
    raise Permanent(state["messages"][-1].text)
"""


@both_modes
def test_after_a_sigkill_no_finished_call_is_repeated_and_all_is_undone(make_app, program, provider, mode):
    hold = Hold()
    polish = in_turn(Reply("lost", hold=hold), "Polished.")
    book_all = calling(
        *(Call("reserve", {"city": c}) for c in ("Oslo", "Rome")), Call("weather", {"city": "Oslo"})
    )
    provider.script = lambda request: {"Go": book_all, "Draft": lambda _: "Rough.", "Polish": polish}[
        request.prompt
    ](request)
    words = ("async ", "await graph.a") if mode == "async" else ("", "graph.")
    loaded = program(PROGRAM.replace("ASYNC ", words[0]).replace("AWAIT", words[1]))
    app = make_app(loaded["trip"])
    run = app.start(loaded["trip"])
    loaded.kill_a_worker_at(hold)
    loaded.finish()
    assert (run.status().status, run.status().error.message) == ("compensated", "Polished.")
    assert [request.prompt for request in provider.requests] == ["Go", "Go", "Draft", "Polish", "Polish"]
    assert sorted(effects()) == ["book Oslo", "book Rome", "cancel Oslo", "cancel Rome", "weather Oslo"]
    assert streamed(run) == ["Oslo | Rome | sun", "\n\nRough.", "\n\nPolished."]
    assert SagaCheckpointer(app).get(ANA) is None and app.facts.get("langgraph/ana").version == 3
