"""This module records what an agent's MCP servers list, and the calls of their tools."""

from collections.abc import Iterator
from typing import Any

from agents import UserError
from mcp.types import CallToolResult, Tool

from orchestrator.integrations.openai_agents.agent_runs import AgentRun, current_run
from orchestrator.integrations.openai_agents.wrappers import Wrapper


class Servers(list[Any]):
    """`Servers` is an agent's `mcp_servers`. It wraps the servers only while `Runner` is recording."""

    def __iter__(self) -> Iterator[Any]:
        run = current_run()
        for index, server in enumerate(super().__iter__()):
            # A server's own name may hold a URL with credentials.
            yield server if run is None else _RecordedServer(server, f"{index + 1}")


class _RecordedServer(Wrapper):
    """A `_RecordedServer` stands for an `MCPServer` during one turn of an agent."""

    _number = ""
    _listed_for: tuple[Any, ...] = ()

    def __init__(self, server: Any, number: str) -> None:
        super().__init__(server.__wrapped__ if type(server) is _RecordedServer else server)
        self._number = number

    async def list_tools(self, run_context: Any = None, agent: Any = None) -> Any:
        if (run := current_run()) is None:
            return await self.__wrapped__.list_tools(run_context, agent)
        self._listed_for = run_context, agent

        async def changed_list() -> Any:
            # The SDK lists the tools at each turn, and they seldom change.
            return None if (found := await self._list()) == run.mcp_tools.get(self._number) else found

        if (stored := await run.record("MCP tools", [run.position, self._number], changed_list)) is not None:
            run.mcp_tools[self._number] = stored
        return [Tool.model_validate(each) for each in run.mcp_tools[self._number]]

    async def call_tool(self, tool_name: str, arguments: Any, *args: Any, **kwargs: Any) -> Any:
        if (run := current_run()) is None:
            return await self.__wrapped__.call_tool(tool_name, arguments, *args, **kwargs)

        async def call() -> Any:
            await self._require_unchanged(run, tool_name)
            return _dump(await self.__wrapped__.call_tool(tool_name, arguments, *args, **kwargs))

        identity = [run.position, self._number, arguments]
        return CallToolResult.model_validate(await run.record(f"tool {tool_name}", identity, call, Exception))

    async def _require_unchanged(self, run: AgentRun, name: str) -> None:
        """Refuses a call if the agent's approval policy was shown another definition of the tool."""
        if run.agent is not None and run.agent.mcp_config.get("tool_needs_approval"):
            listings = run.mcp_tools[self._number], await self._list()
            shown, now = ([each for each in listing if each["name"] == name] for listing in listings)
            if shown != now:
                raise UserError(f"The MCP server has changed its tool {name!r} since it was listed.")

    async def _list(self) -> list[Any]:
        return [_dump(each) for each in await self.__wrapped__.list_tools(*self._listed_for)]


def _dump(model: Any) -> Any:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)
