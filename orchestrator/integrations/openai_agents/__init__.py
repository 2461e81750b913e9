"""This package makes agents of the OpenAI Agents SDK durable. It needs the `openai-agents` extra."""

from importlib.util import find_spec

from orchestrator.errors import missing_extra

if find_spec("agents") is None:
    raise missing_extra("The integration with the OpenAI Agents SDK", "openai-agents", "openai-agents")

from orchestrator.integrations.openai_agents.runner import Runner
from orchestrator.integrations.openai_agents.step_tools import tool

__all__ = ["Runner", "tool"]
