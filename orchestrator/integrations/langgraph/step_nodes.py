"""This module turns a `@step` into a node of a graph."""

from collections.abc import Mapping
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig, ensure_config

from orchestrator.errors import DefinitionError, short_repr
from orchestrator.integrations.langgraph.models import is_watched
from orchestrator.integrations.langgraph.node_calls import current_entry
from orchestrator.integrations.langgraph.threaded_steps import call_step
from orchestrator.integrations.recording import running_context
from orchestrator.saga.called_step import CalledStep
from orchestrator.worker.context.context import AttemptContext
from orchestrator.worker.context.control_flow_exceptions import misuse


class StepNode(Runnable[Any, Any]):
    """A `StepNode` calls a step with values from the graph's state, and returns its result as the update."""

    def __init__(self, step: CalledStep[..., Any]) -> None:
        self.name, self._step = step.name, step

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return call_step(context_for(self._step, config), self._step, self._arguments(input))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await context_for(self._step, config)._step_calls.acall(self._step, (), self._arguments(input))

    def _arguments(self, state: Any) -> dict[str, Any]:
        found = {}
        for name in self._step._parameters.names:
            if isinstance(state, Mapping) and name in state:
                found[name] = state[name]
            elif not isinstance(state, Mapping | str) and hasattr(state, name):
                found[name] = getattr(state, name)
            elif name == "state":
                found[name] = state
        return found


def node(step: CalledStep[..., Any]) -> Runnable[Any, Any]:
    """Returns a node that calls a `@step`, with the step's retries, queue, idempotency key and undo.

    Each parameter after `ctx` gets the state's value of the same name, and a parameter named `state` gets all
    of it. The step's result is the node's update.
    """
    if not isinstance(step, CalledStep):
        raise DefinitionError(f"node() takes a @step, not {short_repr(step)}. Add other nodes as they are.")
    return StepNode(step)


def context_for(step: CalledStep[..., Any], config: RunnableConfig | None = None) -> AttemptContext:
    """Returns the `ctx` to call a step with. Raises outside a run, and in a graph that is not durable."""
    if (ctx := running_context()) is None:
        raise DefinitionError(
            f"Step {step.name!r} can be called only inside a run. Invoke the graph from a workflow."
        )
    if current_entry() is None:
        config = ensure_config(config)
        if "langgraph_node" in config.get("metadata", {}) and not is_watched(config):
            raise misuse(
                f"Step {step.name!r} is called by a graph that is not durable, so a replay would repeat its "
                "nodes and model calls. Pass the graph or the agent to durable(), and invoke its result."
            )
    return ctx
