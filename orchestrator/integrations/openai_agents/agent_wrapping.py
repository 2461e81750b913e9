"""This module wraps the parts of an agent, and of a `RunConfig`, whose calls must be recorded.

An agent is wrapped in place, and is not copied. Handoffs and `Agent.as_tool` refer to the agent itself, and
programs compare `result.last_agent` with it. A wrapper only passes calls on, unless `Runner` is recording.
"""

from dataclasses import replace
from functools import partial
from typing import Any, cast

from agents import Agent, Handoff, ModelProvider, ModelRetrySettings, ModelSettings, RunConfig, RunState
from agents.run_config import ToolErrorFormatterArgs

from orchestrator.integrations.openai_agents import guardrails, models, step_tools, tools
from orchestrator.integrations.openai_agents.agent_runs import ENGINE_ERRORS, current_run
from orchestrator.integrations.openai_agents.mcp_servers import Servers
from orchestrator.saga.called_step import CalledStep
from orchestrator.worker.context.control_flow_exceptions import misuse

# The engine retries a failed call. The SDK and its client would hold a worker while they wait.
_NO_RETRIES = ModelSettings(retry=ModelRetrySettings(max_retries=0))


def wrap_agent(agent: Agent[Any]) -> None:
    """Wraps an agent whose turn begins. It does nothing to the parts that have been wrapped."""
    agent.model = models.wrap_model(agent.model)
    if agent.mcp_servers and type(agent.mcp_servers) is not Servers:
        agent.mcp_servers = Servers(agent.mcp_servers)
    for index, tool in enumerate(list[Any](agent.tools)):
        if isinstance(tool, CalledStep):
            agent.tools[index] = step_tools.tool(tool)
        tools.wrap_own(agent.tools[index])
    for handoff in agent.handoffs:
        if isinstance(handoff, Handoff):
            models.wrap_handoff(handoff)
    guardrails.wrap_all(agent.input_guardrails, agent.output_guardrails)


def wrap_resumed(first: Agent[Any], state: RunState[Any]) -> None:
    """Wraps each agent whose turn it may be in a saved state."""
    found = [first, *(each.agent for each in state.get_interruptions())]
    for agent in found:
        wrap_agent(agent)
        new = [each for each in agent.handoffs if isinstance(each, Agent)]
        found += [each for each in new if not any(each is one for one in found)]


def wrapped_config(config: RunConfig) -> RunConfig:
    """Returns a copy of a `RunConfig` whose models and guardrails are recorded."""
    if config.input_queue is not None:
        raise misuse(
            "A replay could not repeat the messages of an input_queue. Wait for each message with "
            "ctx.wait_for, and pass it to Runner."
        )
    if config.sandbox is not None:
        raise misuse(
            "A sandbox cannot be replayed, since its files do not survive a restart. Run its agent inside a "
            "step, with the Runner of the SDK."
        )
    guardrails.wrap_all(config.input_guardrails, config.output_guardrails)
    return replace(
        config,
        model=models.wrap_model(config.model),
        model_provider=cast(ModelProvider, models.RecordedProvider(config.model_provider)),
        model_settings=(config.model_settings or ModelSettings()).resolve(_NO_RETRIES),
        tool_error_formatter=partial(_format_tool_error, config.tool_error_formatter),
    )


def _format_tool_error(formatter: Any, failed: ToolErrorFormatterArgs[Any]) -> Any:
    """Notes a tool's error that is meant for the engine, which the SDK is about to turn into a result."""
    if (run := current_run()) is not None and isinstance(failed.error, ENGINE_ERRORS):
        run.failure = run.failure or failed.error
    return formatter(failed) if formatter else None
