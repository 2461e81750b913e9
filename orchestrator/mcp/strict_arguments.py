"""This module passes a tool's arguments on exactly as the client sent them.

By default, the MCP SDK drops a misspelt argument, so a task could complete without its result. The SDK also
parses any string that looks like JSON, which would change a value that is meant to be a string.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, InputRequiredResult, ToolAnnotations
from pydantic import BeforeValidator, Field, ValidationError, WithJsonSchema

from orchestrator.errors import did_you_mean
from orchestrator.limits import storable
from orchestrator.mcp.authorization import CallerResolver, http_call_of
from orchestrator.mcp.replies import MAX_ERROR_CHARS, wrap_tool


@dataclass(frozen=True, slots=True)
class _Verbatim:
    """This wrapper keeps the MCP SDK from parsing a string argument as JSON.

    The validator of the argument's type, `JsonValue`, unwraps it.
    """

    value: Any


# The types are listed, because some clients send every value as a string if a parameter has no type.
_JSON_TYPES = "object", "array", "string", "number", "boolean", "null"
JsonValue = Annotated[
    Any,
    BeforeValidator(lambda given: given.value),
    WithJsonSchema({"anyOf": [{"type": each} for each in _JSON_TYPES]}),
]
Offset = Annotated[int, Field(ge=0, description="The `next_offset` of the previous part.")]


class StrictMcpServer(MCPServer):
    """A strict MCP server rejects unknown arguments, and leaves strings that look like JSON unparsed.

    This applies only to the tools from `add_strict_tool`. Tools that are added in the SDK's own ways behave
    as usual.
    """

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__(name, **options)
        self._parameters: dict[str, dict[str, object]] = {}

    def add_strict_tool(self, tool: Callable[..., Any], callers: CallerResolver) -> None:
        """Registers a method as an MCP tool under the method's name. The method must return a dict."""
        name, parameters = tool.__name__, inspect.signature(tool).parameters.values()
        self._parameters[name] = {each.name: each.annotation for each in parameters if each.name != "ctx"}
        hints = ToolAnnotations(read_only_hint=name.startswith(("read", "list")), open_world_hint=False)
        self.add_tool(wrap_tool(tool, callers), annotations=hints, structured_output=False)

    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[Any, Any] | None = None
    ) -> CallToolResult | InputRequiredResult:
        if context is not None and (http_call := http_call_of(context)) and http_call.arguments is not None:
            arguments = http_call.arguments
        try:
            return await super().call_tool(name, self._checked_arguments(name, arguments), context)
        except ToolError as error:
            if isinstance(cause := error.__cause__, ValidationError):
                problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in cause.errors())
                error.args = (
                    f"The arguments of {name} are not valid, so nothing was done. {'; '.join(problems)}.",
                )
            error.args = (storable(str(error), MAX_ERROR_CHARS),)
            raise

    def _checked_arguments(self, tool: str, arguments: dict[str, Any]) -> dict[str, Any]:
        if (known := self._parameters.get(tool)) is None:
            return arguments
        if (name := next((each for each in arguments if each not in known), None)) is not None:
            raise ToolError(
                f"{tool} has no argument {name[:100]!r}, so nothing was done."
                f"{did_you_mean(name[:100], known)} "
                f"It takes {', '.join(known)}."
            )
        return {
            name: _Verbatim(each) if known[name] is JsonValue else each for name, each in arguments.items()
        }
