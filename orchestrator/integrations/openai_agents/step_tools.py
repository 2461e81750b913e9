"""This module turns a `@step` into a tool of the OpenAI Agents SDK."""

from inspect import Signature
from typing import Any

from agents import FunctionTool, function_tool

from orchestrator.errors import DefinitionError, InvalidInput, StepFailed, short_repr
from orchestrator.integrations.openai_agents.agent_runs import current_run
from orchestrator.integrations.step_tools import tool_parameters
from orchestrator.saga.called_step import CalledStep
from orchestrator.worker.context.control_flow_exceptions import misuse

# The attribute of a tool's function that holds the step which it calls.
STEP = "_orchestrator_step"


def tool(step: CalledStep[..., Any], /, **options: Any) -> FunctionTool:
    """Returns a tool whose calls are calls of `step`, with that step's retries, queue and compensation.

    The tool has the step's name and docstring, and its parameters after `ctx`. The options are those of
    `agents.function_tool`, such as `needs_approval`. If a call fails for good, it is undone and the model is
    told, as for any tool. With `failure_error_function=None`, `Runner` raises the `StepFailed`.
    """
    if not isinstance(step, CalledStep):
        raise DefinitionError(
            f"tool() takes a function that is declared with @step, and not {short_repr(step)}. For a plain "
            "function, use agents.function_tool."
        )
    if "requires_approval" in options:
        raise DefinitionError(
            f"The tool of step {step.name!r} has no option 'requires_approval'. The OpenAI Agents SDK calls "
            "it needs_approval."
        )

    async def call(*args: Any, **kwargs: Any) -> Any:
        if (run := current_run()) is None:
            raise _not_recorded(step.name)
        ctx: Any = run.ctx
        return await run.side_by_side(lambda: step.acall(ctx, *args, **kwargs), StepFailed, InvalidInput)

    own = tool_parameters(step)
    call.__name__, call.__doc__ = step.name, step.fn.__doc__
    call.__annotations__ = {each.name: each.annotation for each in own}
    vars(call).update({"__signature__": Signature(own), STEP: step})
    made: FunctionTool = function_tool(call, **options)
    made.is_enabled = _RequireRunner(step.name, made.is_enabled)
    return made


class _RequireRunner:
    """This `is_enabled` function stops an agent that could not call the step, before it calls a model."""

    def __init__(self, step: str, is_enabled: Any) -> None:
        self._step, self._is_enabled = step, is_enabled

    def __call__(self, *args: Any) -> Any:
        is_enabled = self._is_enabled(*args) if callable(self._is_enabled) else self._is_enabled
        if is_enabled is not False and current_run() is None:
            raise _not_recorded(self._step)
        return is_enabled


def _not_recorded(step: str) -> DefinitionError:
    return misuse(
        f"The tool {step!r} is a step, so its agent must run inside a workflow or a step, with the Runner of "
        "orchestrator.integrations.openai_agents."
    )
