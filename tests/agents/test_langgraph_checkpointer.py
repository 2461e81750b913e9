import asyncio
import operator
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Overwrite, Send, interrupt
from pydantic import BaseModel

from orchestrator import InvalidInput, workflow
from orchestrator.integrations.langgraph import SagaCheckpointer, durable
from orchestrator.integrations.langgraph.values import decode, encode

ANA = {"configurable": {"thread_id": "ana"}}


@pytest.fixture(params=["sqlite", "postgres"])
def backend(request):
    return request.param


def one_node(state, function, **options):
    return StateGraph(state).add_node("only", function).add_edge(START, "only").compile(**options)


def test_it_passes_langgraphs_conformance_suite_with_every_capability(app):
    @checkpointer_test(name="SagaCheckpointer")
    async def checkpointer():
        yield SagaCheckpointer(app)

    results = asyncio.run(validate(checkpointer)).results
    assert {name: result.failures for name, result in results.items() if not result.passed} == {}
    assert len(results) == 8 and sum(result.tests_passed for result in results.values()) >= 80


def test_an_interrupted_thread_is_resumed_by_another_application(make_app):
    def ask(state):
        return {"messages": [AIMessage(interrupt("Name?"))]}

    first, second = (one_node(MessagesState, ask, checkpointer=SagaCheckpointer(make_app())) for _ in "ab")
    assert first.invoke({"messages": ["Hi"]}, ANA)["__interrupt__"][0].value == "Name?"
    assert [each.content for each in second.invoke(Command(resume="Ana"), ANA)["messages"]] == ["Hi", "Ana"]
    assert [len(each.values["messages"]) for each in first.get_state_history(ANA)] == [2, 1, 0]


def test_each_message_is_stored_a_fixed_number_of_times_and_a_key_in_the_config_never(app):
    graph = one_node(MessagesState, lambda state: {"messages": ["Yes"]}, checkpointer=SagaCheckpointer(app))
    for number in range(8):
        graph.invoke({"messages": [f"<{number}>"]}, {"configurable": {"thread_id": "ana", "api_key": "sk-1"}})
    stored = str([fact.value for fact in app.facts.history("langgraph/ana")])
    assert stored.count("<0>") == stored.count("<7>") <= 3
    assert "sk-1" not in stored


def test_a_delta_channel_survives_a_run_and_a_prune(make_app):
    class Notes(TypedDict):
        notes: Annotated[list, DeltaChannel(lambda notes, writes: [*notes, *sum(writes, [])])]  # noqa: RUF017

    @workflow
    def add(ctx, note):
        return graph.invoke({"notes": [note]}, ANA)["notes"]

    saver = SagaCheckpointer(app := make_app(add))
    graph = durable(one_node(Notes, lambda state: {"notes": ["ok"]}, checkpointer=saver))
    graph.invoke({"notes": ["a"]}, ANA)
    assert app.run(add, "b").result() == ["a", "ok", "b", "ok"]
    graph.invoke({"notes": ["c"]}, ANA)
    saver.prune(["ana"])
    assert graph.get_state(ANA).values["notes"] == ["a", "ok", "b", "ok", "c", "ok"]


def test_values_of_many_types_come_back_equal(app):
    class Seat(BaseModel):
        row: int
        day: date | None = None

    @dataclass(frozen=True)
    class Trip:
        seats: tuple[Seat, ...]

    values = [
        {"@": 1, 2: {3, 4}},
        Trip((Seat(row=1), Seat(row=2, day=date(2030, 1, 1)))),
        [Decimal("1.5"), b"\xff", float("inf"), "a\0b", True],
        Command(update={"a": Overwrite([1])}, goto=[Send("node", {"x": (1,)})]),
        [HumanMessage([]), ToolMessage("", tool_call_id="1", artifact={}, status="error")],
        AIMessage("", tool_calls=[{"name": "book", "args": {"city": "Oslo"}, "id": "1"}]),
    ]
    stored = app.facts.put("values", encode(values, "The values"), expected_version=0)
    assert decode(app.facts.get(stored.key).value) == values
    assert decode(stored.value)[1].seats[0].model_fields_set == {"row"}


def test_bad_input_is_named(app):
    class Sum(TypedDict):
        parts: Annotated[list, operator.add]

    graph = one_node(Sum, lambda state: {"parts": [object()]}, checkpointer=SagaCheckpointer(app))
    with pytest.raises(InvalidInput, match="cannot be stored"):
        graph.invoke({"parts": []}, ANA)
    with pytest.raises(InvalidInput, match="takes an Orchestrator"):
        SagaCheckpointer("shop.db")
    with pytest.raises(InvalidInput, match="strategy"):
        SagaCheckpointer(app).prune(["ana"], strategy="oldest")
