"""This module has the MCP tools for entities, which are states under a key that handlers change."""

from functools import partial
from typing import Annotated, Any

from anyio import to_thread
from mcp.server.mcpserver import Context
from pydantic import Field

from orchestrator.app import entity_operations, server_operations
from orchestrator.app.server_resources import Service
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.limits import MAX_WAIT_S
from orchestrator.mcp.authorization import CallerResolver, ToolPermission
from orchestrator.mcp.replies import MAX_REPLY_CHARS, value_part
from orchestrator.mcp.strict_arguments import JsonValue, Offset
from orchestrator.text import json_text

_PAGE_SIZE = 25
_PREVIEW_CHARS = 80


class EntityTools:
    """Each public method here is an MCP tool for entities.

    A language model reads each method's docstring as the tool's description.
    """

    def __init__(self, service: Service, callers: CallerResolver) -> None:
        self._service = service
        self._callers = callers

    @ToolPermission(allows_restricted=True)
    def list_handlers(self, ctx: Context, entity: str | None = None) -> dict[str, Any]:
        """Lists the kinds of entity, each with its handlers. With `entity`, returns their inputs' schemas."""
        access = self._callers.access(ctx)
        handlers = access.handlers(call=True)
        if entity is None:
            return {"entities": {name: list(own) for name, own in handlers.items()}}
        access.check_handler(entity)
        entity_operations.require_known(access.app, entity)
        schemas = {
            name: each.input.json_schema(by_alias=True) for name, each in handlers.get(entity, {}).items()
        }
        return {"entity": entity, "input_schemas": schemas}

    @ToolPermission(allows_restricted=True, scopes=("read",))
    def list_entities(
        self,
        ctx: Context,
        entity: str | None = None,
        prefix: Annotated[str, Field(description="How the keys begin. It needs `entity`.")] = "",
        after: Annotated[str | None, Field(description="The `next` of the previous page.")] = None,
    ) -> dict[str, Any]:
        """Lists the entities that have been called, with a preview of each state."""
        found = self._callers.access(ctx).entities(entity, prefix, after, _PAGE_SIZE + 1)
        entries: list[dict[str, str]] = []
        chars = 0
        for each in found[:_PAGE_SIZE]:
            entry = {
                "entity": each.entity,
                "key": each.key,
                "state": json_text(each.state, _PREVIEW_CHARS, indent=None),
            }
            chars += len(json_text(entry, MAX_REPLY_CHARS, indent=None))
            if entries and chars > MAX_REPLY_CHARS // 2:
                break
            entries.append(entry)
        has_more = len(found) > len(entries)
        return {
            "entities": entries,
            "next": entity_operations.id_of(found[len(entries) - 1]) if has_more else None,
        }

    @ToolPermission(allows_restricted=True, scopes=("read", "work"))
    def read_entity(self, ctx: Context, entity: str, key: str, offset: Offset = 0) -> dict[str, Any]:
        """Returns an entity's state as `value`, the run whose turn it is, and how many calls wait behind it.

        A large state comes in parts of its JSON text. If the version changes between parts, start again.
        """
        found = self._callers.access(ctx).entity(entity, key, 0)
        turn = {"version": found.version, "current": found.current, "waiting": found.waiting}
        return turn | value_part(found.state, offset)

    @ToolPermission(allows_restricted=True)
    async def call_entity(
        self,
        ctx: Context,
        entity: str,
        key: str,
        handler: str,
        input: JsonValue = None,
        id: str | None = None,
        delay: Annotated[float | None, Field(ge=0, description="Seconds until the call is queued.")] = None,
        wait: Annotated[float, Field(ge=0, le=MAX_WAIT_S, description="Seconds to wait for its result.")] = 0,
    ) -> dict[str, Any]:
        """Calls a handler of an entity. Pass an `id` to make this safe to repeat.

        If `status` is still running, the call stays queued: read its result later with read_value.
        """
        access = self._callers.access(ctx)
        run = await to_thread.run_sync(
            partial(access.send, entity, key, handler, input=input, id=id, delay=delay)
        )
        if wait:
            await self._callers.long_poll(
                ctx, self._service.event_feed.wait_for_run, RUN_PREFIX + run.id, wait
            )
        outcome = await to_thread.run_sync(
            lambda: entity_operations.outcome_of(access.app, server_operations.run_status(access.app, run.id))
        )
        error = outcome.error and str(outcome.error)
        return {"run_id": run.id, "status": outcome.status, "result": outcome.result, "error": error}
