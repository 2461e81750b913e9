"""This module has the MCP tools with which an agent records its work on a task that it has claimed."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from mcp.server.mcpserver import Context
from pydantic import Field, StrictFloat, StrictInt

from orchestrator.app import claim_access
from orchestrator.app.claim import ClaimReporter
from orchestrator.app.fail_fast_collections import FailFastList
from orchestrator.app.server_resources import Service
from orchestrator.errors import BudgetExceeded
from orchestrator.events.types import DeferralScope
from orchestrator.mcp.authorization import CallerResolver, ToolPermission
from orchestrator.mcp.strict_arguments import JsonValue

T = TypeVar("T")

_CLAIM_ENDED = "The task is no longer yours. Do nothing more for it, and call claim_task."


class ClaimTools:
    """Each public method here is an MCP tool for the holder of a claim on a task.

    A language model reads each method's docstring as the tool's description.
    """

    def __init__(self, service: Service, callers: CallerResolver) -> None:
        self._service = service
        self._callers = callers

    @ToolPermission(allows_restricted=True)
    async def checkpoint_task(
        self, ctx: Context, claim_id: str, name: str, value: JsonValue
    ) -> dict[str, Any]:
        """Saves finished work under a name. Whoever continues or undoes the task gets it in `checkpoints`.

        A checkpoint never changes, so use a new name for each. If an earlier claim has used the name, the
        reply has that `value`: go on from there.
        """
        return {
            "name": name,
            "value": await self._apply(ctx, claim_id, lambda it: it.checkpoint(name, value)),
        }

    @ToolPermission(allows_restricted=True)
    async def write_chunks(
        self,
        ctx: Context,
        claim_id: str,
        values: Annotated[list[Any], Field(description="The chunks, such as pieces of text, in order.")],
        stream: str = "output",
        offset: Annotated[
            int | None, Field(description="0 at first, then the last `next_offset`. It makes a repeat safe.")
        ] = None,
    ) -> dict[str, Any]:
        """Sends output to those who are watching the run, while you work. It is not the task's result.

        If your attempt fails, the chunks since your last checkpoint or question are taken back.
        """
        following = await self._apply(ctx, claim_id, lambda claim: claim.write(stream, values, offset))
        return {"stream": stream, "next_offset": following}

    @ToolPermission(allows_restricted=True)
    async def ask_question(
        self,
        ctx: Context,
        claim_id: str,
        question: str,
        subject: JsonValue = None,
        answer_schema: Annotated[
            dict[str, Any] | None, Field(description="The answer's JSON Schema. The default is a boolean.")
        ] = None,
        approvers: Annotated[FailFastList[str] | None, Field(description="Only these may answer.")] = None,
        timeout: Annotated[float | None, Field(description="Seconds to wait for an answer.")] = None,
    ) -> dict[str, Any]:
        """Asks a person a question about `subject`, and gives up your claim. Save your work first.

        After the answer or the timeout, any agent can claim the task, and gets the outcome in `answers`.
        """
        asked = question, subject, answer_schema, approvers, timeout
        question_id = await self._apply(ctx, claim_id, lambda claim: claim.ask(*asked))
        return {"question_id": question_id, "note": _CLAIM_ENDED}

    @ToolPermission(allows_restricted=True)
    async def spend_budget(
        self,
        ctx: Context,
        claim_id: str,
        name: Annotated[str, Field(description='What you have spent, such as "tokens".')],
        amount: StrictInt | StrictFloat,
        upfront: Annotated[
            bool,
            Field(description="The work is still to come, so an amount that does not fit is not counted."),
        ] = False,
        id: str | None = None,
    ) -> dict[str, Any]:
        """Counts what you have spent against the run's budget. Pass an `id` to make this safe to repeat."""

        def spend(claim: ClaimReporter) -> None:
            try:
                claim.spend(name, amount, upfront=upfront, id=id)
            except BudgetExceeded as error:
                advice = (
                    "was not counted, so do not do that work" if upfront else "was counted, so spend no more"
                )
                raise BudgetExceeded(
                    f"The budget is exceeded. {error} The amount {advice}. You still hold the task: call "
                    "complete_task with what you have, or fail_task. It will not be retried."
                ) from None

        await self._apply(ctx, claim_id, spend)
        return {"counted": True}

    @ToolPermission(allows_restricted=True)
    async def retry_task_after(
        self,
        ctx: Context,
        claim_id: str,
        seconds: float,
        scope: Annotated[
            DeferralScope,
            Field(description="Also delay the whole `queue`, or the tasks with this one's `key`."),
        ] = "task",
    ) -> dict[str, Any]:
        """Gives up your claim, and has the task tried again later without failing. Use it for an HTTP 429."""
        access = self._callers.access(ctx)
        await self._apply(
            ctx, claim_id, lambda claim: claim_access.retry_after(access, claim, seconds, scope)
        )
        return {"deferred": True, "note": _CLAIM_ENDED}

    async def _apply(self, ctx: Context, claim_id: str, action: Callable[[ClaimReporter], T]) -> T:
        return await claim_access.apply(self._service, self._callers.access(ctx), claim_id, action)
