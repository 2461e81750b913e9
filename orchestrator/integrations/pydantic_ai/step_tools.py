"""This module turns a `@step` into a tool of a Pydantic AI agent."""

import inspect
from inspect import Parameter, Signature
from typing import Any

from pydantic_ai import ModelRetry, RunContext, Tool, UserError
from pydantic_ai.exceptions import ToolFailed

from orchestrator.errors import DefinitionError, StepFailed, short_repr
from orchestrator.integrations.pydantic_ai.durability import SagaDurability
from orchestrator.integrations.step_tools import tool_parameters
from orchestrator.saga.called_step import CalledStep

_RUN_CONTEXT = Parameter("_run_context", Parameter.POSITIONAL_ONLY, annotation=RunContext[Any])


def tool(step: CalledStep[..., Any], /, *, report_failure: bool = False, **options: Any) -> Tool[Any]:
    """Returns a tool that calls a step, with the step's name, docstring and parameters after `ctx`.

    A call that fails for good is undone, and then fails the agent's run with `StepFailed`. The model is told
    instead if `report_failure` is true, or if the step has raised `ModelRetry` or `ToolFailed`. The other
    options are those of `pydantic_ai.Tool`, such as `requires_approval`.
    """
    if not isinstance(step, CalledStep):
        raise DefinitionError(
            f"tool() takes a function that is declared with @step, and not {short_repr(step)}. Give a plain "
            "function to the agent as it is."
        )
    if "needs_approval" in options:
        raise DefinitionError(
            "tool() has no option needs_approval for Pydantic AI. Write tool(step, requires_approval=True)."
        )

    async def call(run_context: RunContext[Any], /, *args: Any, **kwargs: Any) -> Any:
        durability = SagaDurability.from_run_context(run_context)
        if durability is None or (run := durability._agent_run(run_context)) is None:
            raise UserError(
                f"Step {step.name!r} can be a tool only of an agent that has capabilities=[SagaDurability()] "
                "and runs inside a workflow or a step."
            )
        try:
            async with run.calling():
                return await run.ctx._step_calls.acall(step, args, kwargs)
        except StepFailed as failed:
            if failed.error.type == ModelRetry.__name__:
                raise ModelRetry(failed.error.message) from failed
            if report_failure or failed.error.type == ToolFailed.__name__:
                raise ToolFailed(failed.error.message) from failed
            raise

    parameters = [_RUN_CONTEXT, *tool_parameters(step)]
    call.__name__, call.__doc__ = step.name, inspect.getdoc(step.fn)
    call.__annotations__ = {each.name: each.annotation for each in parameters}
    call.__annotations__["return"] = step._result_codec().annotation
    call.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    # The step's task is the call's record, so the call needs no checkpoint around it.
    return Tool(call, takes_ctx=True, durable=False, **options)
