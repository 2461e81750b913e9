"""This package makes a Pydantic AI agent durable inside a run. It needs the `pydantic-ai` extra."""

from importlib.util import find_spec

from orchestrator.errors import missing_extra

if find_spec("pydantic_ai") is None:
    raise missing_extra("SagaDurability", "pydantic-ai-slim", "pydantic-ai")

from orchestrator.integrations.pydantic_ai.durability import SagaDurability
from orchestrator.integrations.pydantic_ai.external_events import fail_external_event, resolve_external_event
from orchestrator.integrations.pydantic_ai.step_tools import tool

__all__ = ["SagaDurability", "fail_external_event", "resolve_external_event", "tool"]
