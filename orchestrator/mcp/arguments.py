"""Takes a tool's arguments as they were sent.

The SDK would drop one that is misspelt, so that a task completes without its result, and would parse a value
that is text and looks like JSON.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, InputRequiredResult, ToolAnnotations
from pydantic import BeforeValidator, ValidationError, WithJsonSchema

from orchestrator.errors import nearest
from orchestrator.limits import storable
from orchestrator.mcp.access import Identity, of_request
from orchestrator.mcp.replies import MAX_ERROR_CHARS, replying


@dataclass(frozen=True, slots=True)
class _Verbatim:
    value: Any


# The types are spelt out, since some clients send everything as text to a parameter without one.
_TYPES = "object", "array", "string", "number", "boolean", "null"
Value = Annotated[
    Any,
    BeforeValidator(lambda given: given.value),
    WithJsonSchema({"anyOf": [{"type": each} for each in _TYPES]}),
]


class ExactServer(MCPServer):
    """Tools that are added in the SDK's own way keep its ways."""

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__(name, **options)
        self._parameters: dict[str, dict[str, object]] = {}

    def add_exact_tool(self, tool: Callable[..., Any], identity: Identity) -> None:
        name, parameters = tool.__name__, inspect.signature(tool).parameters.values()
        self._parameters[name] = {each.name: each.annotation for each in parameters if each.name != "ctx"}
        hints = ToolAnnotations(read_only_hint=name.startswith(("read", "list")), open_world_hint=False)
        self.add_tool(replying(tool, identity), annotations=hints, structured_output=False)

    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[Any, Any] | None = None
    ) -> CallToolResult | InputRequiredResult:
        if context is not None and (acting := of_request(context)) and acting.arguments is not None:
            arguments = acting.arguments
        try:
            return await super().call_tool(name, self._exact(name, arguments), context)
        except ToolError as error:
            if isinstance(cause := error.__cause__, ValidationError):
                faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in cause.errors())
                error.args = (
                    f"The arguments of {name} do not fit, so nothing was done. {'; '.join(faults)}.",
                )
            error.args = (storable(str(error), MAX_ERROR_CHARS),)
            raise

    def _exact(self, tool: str, arguments: dict[str, Any]) -> dict[str, Any]:
        if (known := self._parameters.get(tool)) is None:
            return arguments
        for name in (each for each in arguments if each not in known):
            raise ToolError(
                f"{tool} has no argument {name[:100]!r}, so nothing was done.{nearest(name[:100], known)} "
                f"It takes {', '.join(known)}."
            )
        return {name: _Verbatim(each) if known[name] is Value else each for name, each in arguments.items()}
