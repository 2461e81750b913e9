"""Capabilities of the package pydantic-ai-harness, in cases of our own, since its release has no cells.

That release pins an older Pydantic AI, so install it with `pip install --no-deps pydantic-ai-harness`.
"""

import re
import threading

import pytest
from pydantic_ai import Agent, CallDeferred, DeferredToolRequests, FunctionToolset, Tool
from pydantic_ai.capabilities import LocalWorkspace
from pydantic_ai.capabilities.conformance import Calls
from pydantic_ai.durable_exec import conformance
from pydantic_ai.models.test import TestModel as ScriptlessModel

from orchestrator import workflow
from orchestrator.integrations.pydantic_ai import SagaDurability
from tests.agents.effects import effects, note
from tests.agents.pydantic_ai_engine import Engine, recorded_calls
from tests.helpers import PATIENCE_S, eventually
from tests.servers.model_provider import Call, Reply, in_turn

harness = pytest.importorskip("pydantic_ai_harness", reason="pip install --no-deps pydantic-ai-harness")


def research(topic: str) -> str:
    note("research", topic)
    return f"all about {topic}"


def library(**options):
    return FunctionToolset([Tool(research, **options)], id="library")


def case(build, *made, **options):
    return Calls(made, build=build, **options)


def code_mode(folder):
    pytest.importorskip("pydantic_monty", reason="pip install pydantic-monty")
    return [harness.CodeMode(), library()]


def sub_agents(folder):
    expert = Agent(ScriptlessModel(), name="expert", description="Knows things.")
    return [harness.SubAgents(agents=[harness.SubAgent(expert)])]


@pytest.fixture
def anyio_backend():
    return "asyncio"


class TestOwnCases(conformance.DurableEngineSuite):
    scenarios = {}  # noqa: RUF012
    test_scenario = test_concurrent_units_keep_their_results = None
    cases = {  # noqa: RUF012
        "BackgroundTools": case(
            lambda folder: [harness.BackgroundTools(), library(metadata={"background": True})],
            ("research", {"topic": "tea"}),
            follow_ups=1,
        ),
        "CodeMode": case(code_mode, ("run_code", {"code": "await research(topic='tea')"})),
        "FileSystem": case(
            lambda folder: [LocalWorkspace(folder), harness.FileSystem()],
            ("write_file", {"path": "a.txt", "content": "tea"}),
            ("read_file", {"path": "a.txt"}),
        ),
        "Planning": case(
            lambda folder: [harness.Planning()], ("write_plan", {"items": [{"content": "Brew"}]})
        ),
        "Shell": case(
            lambda folder: [LocalWorkspace(folder), harness.Shell()], ("run_command", {"command": "echo tea"})
        ),
        "SubAgents": case(sub_agents, ("delegate_task", {"agent_name": "expert", "task": "Explain tea"})),
        "Timers": case(lambda folder: [harness.Timers()], ("list_timers", {})),
    }
    support = {  # noqa: RUF012
        "Timers": conformance.Support("refused", "it refuses every engine", match="does not support durable")
    }

    @pytest.fixture
    def engine(self, tmp_path):
        return Engine(tmp_path)


def test_background_calls_outlast_a_wait_for_approval(provider, make_app):
    is_asked = threading.Event()

    def slow(topic: str) -> str:
        assert is_asked.wait(PATIENCE_S)
        return research(topic)

    def pay() -> str:
        note("pay")
        return "paid"

    tools = [Tool(slow, metadata={"background": True}), Tool(pay, requires_approval=True)]
    agent = Agent(
        "openai-chat:gpt-test", tools=tools, capabilities=[harness.BackgroundTools(), SagaDurability()]
    )
    provider.script = in_turn(
        Reply(calls=[Call("slow", {"topic": "tea"}), Call("slow", {"topic": "jam"})]),
        Reply(calls=[Call("pay")]),
        "Done.",
    )

    @workflow
    async def chat(ctx):
        return (await agent.run("Hi")).output

    first = make_app(chat)
    run = first.start(chat)
    draining = threading.Thread(target=first.drain)
    draining.start()
    [question] = eventually(first.questions)
    assert effects() == []
    is_asked.set()
    draining.join(PATIENCE_S)
    question.answer(True, by="ana")
    make_app(chat).drain()
    assert (run.result(0), sorted(effects())) == ("Done.", ["pay", "research jam", "research tea"])
    told = " ".join(message.text for message in provider.requests[-1].messages)
    assert told.count("all about") == 2


def test_background_calls_report_in_call_order_at_a_pause(provider, make_app):
    def slow(topic: str) -> str:
        if topic == "tea":
            eventually(lambda: any(name.startswith("tool slow") for name in recorded_calls(run)))
        return research(topic)

    def outside() -> str:
        raise CallDeferred

    agent = Agent(
        "openai-chat:gpt-test",
        tools=[Tool(slow, metadata={"background": True}), outside],
        output_type=[str, DeferredToolRequests],
        capabilities=[harness.BackgroundTools(), SagaDurability()],
    )
    provider.script = in_turn(
        Reply(calls=[Call("slow", {"topic": "tea"}), Call("slow", {"topic": "jam"}), Call("outside")])
    )

    @workflow
    async def chat(ctx):
        passes.append(re.findall(r"all about (\w+)", (await agent.run("Hi")).all_messages_json().decode()))
        await ctx.await_for("go on")

    passes, run = [], (first := make_app(chat)).start(chat)
    first.drain()
    run.signal("go on")
    make_app(chat).drain()
    assert (passes, effects()) == ([["tea", "jam"]] * 2, ["research jam", "research tea"])
