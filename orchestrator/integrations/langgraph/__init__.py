"""This package makes a LangGraph graph or a LangChain agent durable. It needs the `langgraph` extra."""

from importlib.util import find_spec

from orchestrator.errors import missing_extra

if find_spec("langgraph") is None:
    raise missing_extra("orchestrator.integrations.langgraph", "langgraph", "langgraph")

from orchestrator.integrations.langgraph.checkpointer import SagaCheckpointer
from orchestrator.integrations.langgraph.durable_graph import durable
from orchestrator.integrations.langgraph.step_nodes import node
from orchestrator.integrations.langgraph.tools import mcp_tools, tool

__all__ = ["SagaCheckpointer", "durable", "mcp_tools", "node", "tool"]
