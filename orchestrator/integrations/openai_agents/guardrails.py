"""This module records the verdicts of guardrails, since a guardrail may ask a model or a service."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from agents import InputGuardrail, OutputGuardrail

from orchestrator.integrations.openai_agents import stored_values
from orchestrator.integrations.openai_agents.agent_runs import AgentRun
from orchestrator.integrations.openai_agents.functions import record_function
from orchestrator.integrations.openai_agents.wrappers import awaited, wrap_function


def wrap_all(*lists: Iterable[Any] | None) -> None:
    """Wraps the guardrails of agents or of tools."""
    for guardrails in lists:
        for guardrail in guardrails or ():
            wrap_function(guardrail, "guardrail_function", _check)


async def _check(guardrail: Any, run: AgentRun, check: Any, first: Any, *rest: Any) -> Any:
    identity: Any
    if isinstance(guardrail, InputGuardrail):
        # It may run beside the model's first call, so the run's position could be either.
        context, identity = first, "input"
    elif isinstance(guardrail, OutputGuardrail):
        context, identity = first, run.position
    else:
        context, identity = first.context, [run.position, first.context.tool_call_id]
    verdicts: list[Any] = []

    async def storable_verdict() -> Any:
        verdicts.append(verdict := await awaited(check(first, *rest)))
        return replace(verdict, output_info=stored_values.restore(stored_values.store(verdict.output_info)))

    label = f"guardrail {guardrail.get_name()}"
    stored = await record_function(run, label, identity, context.context, storable_verdict)
    return verdicts[0] if verdicts else stored
