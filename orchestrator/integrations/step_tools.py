"""This module describes a step to a framework that makes a tool from a function's signature."""

from inspect import Parameter
from typing import Any

from orchestrator.saga.called_step import CalledStep


def tool_parameters(step: CalledStep[..., Any]) -> list[Parameter]:
    """Returns a step's parameters after `ctx`, each annotated with a type and not with text."""
    found = []
    for each in step._parameters.signature.parameters.values():
        hint = step._parameters.type_of(each.name)
        # The annotation of `*args` or `**kwargs` is the type of one value.
        is_variadic = each.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        found.append(each.replace(annotation=hint.__args__[-1] if is_variadic else hint))
    return found
