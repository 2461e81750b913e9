"""The tools for facts and decisions. Their docstrings are what a model reads."""

from typing import Annotated, Any, Literal, get_args

from mcp.server.mcpserver import Context
from pydantic import Field

from orchestrator.app.service import ByName
from orchestrator.coordination.decisions.handle import Decision
from orchestrator.coordination.decisions.status import DecisionStatus
from orchestrator.events.decisions import Offer
from orchestrator.mcp.access import Identity
from orchestrator.mcp.arguments import Value
from orchestrator.mcp.replies import MAX_CHARS, part
from orchestrator.mcp.run_tools import Offset
from orchestrator.text import shown

After = Annotated[str | None, Field(description="The `next` of the page before.")]
Name = Annotated[str | None, Field(description="Your name in the decision. Default: your token's.")]

Detail = Literal[
    "subject", "choice", "parties", "choices", "proposals", "require", "score", "ballots", "bids"
]

_PAGE = 25
_PREVIEW_CHARS = 80


class CoordinationTools:
    def __init__(self, identity: Identity) -> None:
        self._identity = identity

    def read_fact(self, ctx: Context, key: str, offset: Offset = 0) -> dict[str, Any]:
        """A shared value and its version. One that was never written is null, at version 0.

        A large one comes as parts of its JSON text. If its version changes between parts, begin again.
        """
        fact = self._identity.app(ctx).facts.get(key)
        return {"key": key, "version": fact.version, "by": fact.by, **part(fact.value, offset)}

    def write_fact(self, ctx: Context, key: str, value: Value, expected_version: int) -> dict[str, Any]:
        """Write a fact. `expected_version` is what read_fact gave, or 0 for a new one. A stale one fails."""
        fact = self._identity.app(ctx).facts.put(key, value, expected_version=expected_version)
        return {"key": key, "version": fact.version}

    def list_facts(self, ctx: Context, prefix: str = "", after: After = None) -> dict[str, Any]:
        """The facts whose keys begin so, each with a glimpse of its value."""
        found = self._identity.app(ctx).facts.list(prefix, after=after, limit=_PAGE + 1)
        rows = [{"key": each.key, "version": each.version, "glimpse": _glimpse(each.value)} for each in found]
        return _page("facts", rows, "key")

    def list_decisions(self, ctx: Context, prefix: str = "", after: After = None) -> dict[str, Any]:
        """The votes, consensus rounds and auctions that are open."""
        found = self._identity.access(ctx).decisions(prefix, "open", None, after, _PAGE + 1)
        rows = [
            {"decision_id": each.id, "kind": each.kind, "subject": _glimpse(each.subject)} for each in found
        ]
        return _page("decisions", rows, "decision_id")

    def read_decision(
        self,
        ctx: Context,
        decision_id: str,
        field: Annotated[
            Detail | None, Field(description="Only this one, in parts, if `cut` names it.")
        ] = None,
        offset: Offset = 0,
    ) -> dict[str, Any]:
        """What a decision is about, who takes part, and how it stands. Bids are sealed while it is open."""
        status = self._identity.access(ctx).decision(decision_id).status()
        if field is not None:
            return part(getattr(status, field), offset)
        return _outline(status) | {
            name: found for name in get_args(Detail) if (found := getattr(status, name))
        }

    def vote(
        self,
        ctx: Context,
        decision_id: str,
        choice: Value,
        voter: Name = None,
        reason: str = "",
        proposal: Value = None,
        term: Annotated[int | None, Field(description="The term that you read.")] = None,
    ) -> dict[str, Any]:
        """Cast your one ballot. In a vote, `choice` is exactly one of its `choices`, if it has any.

        In a consensus, `choice` is true (for `proposal`, or the first) or false.
        """
        decision, name = self._party(ctx, decision_id, voter)
        decision.cast(name, choice, reason=reason, proposal=proposal, term=term)
        return _outline(decision.status())

    def bid(
        self,
        ctx: Context,
        decision_id: str,
        cost: int | float,
        offers: ByName[Offer] | None = None,
        bidder: Name = None,
        reason: str = "",
    ) -> dict[str, Any]:
        """Make your one sealed bid in an auction. `offers` must meet what it requires."""
        decision, name = self._party(ctx, decision_id, bidder)
        decision._bid(name, cost, offers or {}, reason)
        return _outline(decision.status())

    def _party(self, ctx: Context, decision_id: str, name: str | None) -> tuple[Decision, str]:
        return self._identity.access(ctx).decision(decision_id), self._identity.party(ctx, name)


def _outline(status: DecisionStatus) -> dict[str, Any]:
    fields = "kind", "state", "choice", "how", "why", "term", "deadline", "version"
    return {"decision_id": status.id} | {name: getattr(status, name) for name in fields}


def _glimpse(value: Any) -> str:
    return shown(value, _PREVIEW_CHARS, indent=None)


def _page(name: str, rows: list[dict[str, Any]], cursor: str) -> dict[str, Any]:
    """As many whole rows as fit."""
    kept = rows[:_PAGE]
    while len(kept) > 1 and len(shown(kept, 2 * MAX_CHARS, indent=None)) > MAX_CHARS // 2:
        kept.pop()
    return {name: kept, "next": kept[-1][cursor] if len(kept) < len(rows) else None}
