"""This module has the MCP tools for facts (shared, versioned values), votes, consensus and auctions."""

from typing import Annotated, Any, Literal, get_args

from mcp.server.mcpserver import Context
from pydantic import Field

from orchestrator.app import server_operations
from orchestrator.app.fail_fast_collections import FailFastDict
from orchestrator.coordination.decisions.api import Decision
from orchestrator.coordination.decisions.status import DecisionStatus
from orchestrator.events.decisions import Offer
from orchestrator.mcp.authorization import CallerResolver, ToolPermission
from orchestrator.mcp.replies import MAX_REPLY_CHARS, value_part
from orchestrator.mcp.strict_arguments import JsonValue, Offset
from orchestrator.text import json_text

After = Annotated[str | None, Field(description="The `next` of the previous page.")]
ParticipantName = Annotated[
    str | None, Field(description="Your name in the decision. The default is your token's.")
]

DecisionField = Literal[
    "subject", "choice", "parties", "choices", "proposals", "require", "score", "ballots", "bids"
]

_PAGE_SIZE = 25
_PREVIEW_CHARS = 80


class CoordinationTools:
    """Each public method here is an MCP tool for shared values, votes, consensus or auctions.

    A language model reads each method's docstring as the tool's description.
    """

    def __init__(self, callers: CallerResolver) -> None:
        self._callers = callers

    @ToolPermission(allows_restricted=False)
    def read_fact(self, ctx: Context, key: str, offset: Offset = 0) -> dict[str, Any]:
        """Returns a fact (a shared value) and its version. One that was never written is null, at version 0.

        A large value comes in parts of its JSON text. If the version changes between parts, start again.
        """
        fact = self._callers.access(ctx).app.facts.get(key)
        return {"key": key, "version": fact.version, "by": fact.by, **value_part(fact.value, offset)}

    @ToolPermission(allows_restricted=False)
    def write_fact(self, ctx: Context, key: str, value: JsonValue, expected_version: int) -> dict[str, Any]:
        """Writes a fact (a shared value), unless it has changed since you read it.

        `expected_version` is the version that read_fact returned, or 0 for a new fact.
        """
        fact = self._callers.access(ctx).app.facts.put(key, value, expected_version=expected_version)
        return {"key": key, "version": fact.version}

    @ToolPermission(allows_restricted=False)
    def list_facts(self, ctx: Context, prefix: str = "", after: After = None) -> dict[str, Any]:
        """Lists the facts (shared values) whose keys start with `prefix`, with a preview of each value."""
        found = self._callers.access(ctx).app.facts.list(prefix, after=after, limit=_PAGE_SIZE + 1)
        rows = [{"key": each.key, "version": each.version, "glimpse": _preview(each.value)} for each in found]
        return _page("facts", rows, "key")

    @ToolPermission(allows_restricted=True)
    def list_decisions(self, ctx: Context, prefix: str = "", after: After = None) -> dict[str, Any]:
        """Lists the votes, consensus rounds and auctions that are open."""
        found = self._callers.access(ctx).decisions(prefix, "open", None, after, _PAGE_SIZE + 1)
        rows = [
            {"decision_id": each.id, "kind": each.kind, "subject": _preview(each.subject)} for each in found
        ]
        return _page("decisions", rows, "decision_id")

    @ToolPermission(allows_restricted=True)
    def read_decision(
        self,
        ctx: Context,
        decision_id: str,
        field: Annotated[
            DecisionField | None,
            Field(description="Read only this field, in parts. Use it for a field in `cut`."),
        ] = None,
        offset: Offset = 0,
    ) -> dict[str, Any]:
        """Returns the subject, participants and status of a vote, consensus or auction.

        An auction's bids are sealed while it is open.
        """
        status = self._callers.access(ctx).decision(decision_id).status()
        if field is not None:
            return value_part(getattr(status, field), offset)
        return _summary(status) | {
            name: found for name in get_args(DecisionField) if (found := getattr(status, name))
        }

    @ToolPermission(allows_restricted=True)
    def vote(
        self,
        ctx: Context,
        decision_id: str,
        choice: JsonValue,
        voter: ParticipantName = None,
        reason: str = "",
        proposal: JsonValue = None,
        term: Annotated[int | None, Field(description="The term that you read.")] = None,
    ) -> dict[str, Any]:
        """Casts your one ballot in a vote or a consensus.

        In a vote that has `choices`, `choice` must be exactly one of them. In a consensus, `choice` is true
        to agree or false to disagree, and applies to `proposal` or else to the first proposal.
        """
        decision, name = self._decision_and_name(ctx, decision_id, voter)
        decision.cast(name, choice, reason=reason, proposal=proposal, term=term)
        return _summary(decision.status())

    @ToolPermission(allows_restricted=True)
    def bid(
        self,
        ctx: Context,
        decision_id: str,
        cost: int | float,
        offers: FailFastDict[Offer] | None = None,
        bidder: ParticipantName = None,
        reason: str = "",
    ) -> dict[str, Any]:
        """Places your one sealed bid in an auction.

        `offers` are your terms besides the cost, and must meet the auction's requirements.
        """
        decision, name = self._decision_and_name(ctx, decision_id, bidder)
        server_operations.bid(decision, name, cost, offers or {}, reason)
        return _summary(decision.status())

    def _decision_and_name(self, ctx: Context, decision_id: str, name: str | None) -> tuple[Decision, str]:
        return self._callers.access(ctx).decision(decision_id), self._callers.acting_name(ctx, name)


def _summary(status: DecisionStatus) -> dict[str, Any]:
    fields = "kind", "state", "choice", "how", "why", "term", "deadline", "version"
    return {"decision_id": status.id} | {name: getattr(status, name) for name in fields}


def _preview(value: Any) -> str:
    return json_text(value, _PREVIEW_CHARS, indent=None)


def _page(name: str, rows: list[dict[str, Any]], cursor: str) -> dict[str, Any]:
    """Returns as many whole rows as fit in a reply, with the cursor for the next page."""
    kept = rows[:_PAGE_SIZE]
    while len(kept) > 1 and len(json_text(kept, 2 * MAX_REPLY_CHARS, indent=None)) > MAX_REPLY_CHARS // 2:
        kept.pop()
    return {name: kept, "next": kept[-1][cursor] if len(kept) < len(rows) else None}
