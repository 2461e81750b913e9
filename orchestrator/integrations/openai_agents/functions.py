"""This module records a call of a user's function that the SDK makes, such as a tool or a guardrail."""

from collections.abc import Callable
from typing import Any

from openai import APIStatusError

from orchestrator.integrations.openai_agents import context_changes, model_errors, stored_values
from orchestrator.integrations.openai_agents.agent_runs import AgentRun
from orchestrator.integrations.openai_agents.wrappers import awaited
from orchestrator.worker.context.control_flow_exceptions import is_unretryable


async def record_function(
    run: AgentRun, label: str, identity: Any, context: Any, call: Callable[[], Any], *told: type[Exception]
) -> Any:
    """Returns the result of `call`. A replay gets the stored result, and the call's changes to `context`.

    The SDK tells the model of the errors in `told`, so they do not end the run.
    """
    results: list[Any] = []

    async def call_and_store() -> Any:
        inner, before = run.inner(), context_changes.Snapshot(context)
        try:
            with inner.as_current(), model_errors.classified():
                results.append(await awaited(call()))
        except Exception:
            inner.raise_failure()
            raise
        # The SDK has made a result of a sub-agent's error. That may stand only if no retry could succeed.
        if not (isinstance(inner.failure, APIStatusError) and is_unretryable(inner.failure)):
            inner.raise_failure()
        return {"result": stored_values.store(results[0]), "changes": context_changes.since(before)}

    stored = await run.record(label, identity, call_and_store, *told)
    if results:
        return results[0]
    context_changes.apply(context, stored["changes"])
    return stored_values.restore(stored["result"])
