"""This module has the MCP tools for facts, markers, votes, consensus and auctions, and for finding peers."""

from typing import Annotated, Any, Literal, get_args

from mcp.server.mcpserver import Context
from pydantic import Field

from orchestrator.app import claim_access, server_operations
from orchestrator.app.fail_fast_collections import FailFastDict, FailFastList
from orchestrator.coordination.decisions.api import Decision
from orchestrator.coordination.decisions.status import DecisionStatus
from orchestrator.coordination.markers.queries import Marker
from orchestrator.events.decisions import ESCALATE, Offer
from orchestrator.mcp.authorization import CallerResolver, ToolPermission
from orchestrator.mcp.replies import MAX_REPLY_CHARS, value_part
from orchestrator.mcp.strict_arguments import JsonValue, Offset
from orchestrator.text import json_text

After = Annotated[str | None, Field(description="The `next` of the previous page.")]
ParticipantName = Annotated[
    str | None, Field(description="Your name in the decision. The default is your token's.")
]
ClaimId = Annotated[
    str | None, Field(description="Your claim, if you do this for a task. Always pass it then.")
]
MarkerAgent = Annotated[
    str | None,
    Field(description="The name to compete under. The default stands for your task, or else for you."),
]
Timeout = Annotated[float, Field(description="Seconds until it closes.")]
Authorities = Annotated[FailFastList[str] | None, Field(description="Those who may override the outcome.")]

DecisionField = Literal[
    "subject", "choice", "parties", "choices", "proposals", "require", "score", "ballots", "bids"
]

_PAGE_SIZE = 25
_PREVIEW_CHARS = 80
# This is as long as the lease of a task that is claimed over MCP.
_MARKER_TTL_S = 300


class CoordinationTools:
    """Each public method here is an MCP tool for shared values, markers, group decisions or peers.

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

    @ToolPermission(allows_restricted=False)
    def claim_marker(
        self,
        ctx: Context,
        key: str,
        claim_id: ClaimId = None,
        agent: MarkerAgent = None,
        ttl: Annotated[float, Field(description="Seconds for which the claim lasts.")] = _MARKER_TTL_S,
        detach: bool = False,
    ) -> dict[str, Any]:
        """Competes for a key, so that only one agent handles what it stands for. Go on only if `won` is true.

        Call it again to renew. With `claim_id`, the marker also stays yours until the task ends, and is
        released if the task is undone, unless `detach` is true.
        """
        markers, name = self._callers.markers_and_agent(ctx, claim_id, agent)
        marker = markers.claim(key, name, ttl=ttl, detach=detach)
        return {"won": marker.winner == name, "agent": name, **_marker_summary(marker)}

    @ToolPermission(allows_restricted=False)
    def release_marker(
        self, ctx: Context, key: str, claim_id: ClaimId = None, agent: MarkerAgent = None
    ) -> dict[str, Any]:
        """Withdraws your claim on a marker. Pass the same `claim_id` and `agent` as to claim_marker."""
        markers, name = self._callers.markers_and_agent(ctx, claim_id, agent)
        return _marker_summary(markers.release(key, name))

    @ToolPermission(allows_restricted=False)
    def read_marker(self, ctx: Context, key: str) -> dict[str, Any]:
        """Returns the agent that has won a marker (a key that agents compete for), or null if none has."""
        return _marker_summary(self._callers.access(ctx).app.markers.get(key))

    @ToolPermission(allows_restricted=False)
    def list_markers(self, ctx: Context, prefix: str = "", after: After = None) -> dict[str, Any]:
        """Lists the markers (keys that agents compete for) that are claimed and start with `prefix`."""
        found = self._callers.access(ctx).app.markers.list(prefix, after=after, limit=_PAGE_SIZE + 1)
        return _page("markers", list(map(_marker_summary, found)), "key")

    @ToolPermission(allows_restricted=True)
    def list_peers(
        self,
        ctx: Context,
        tags: FailFastList[str] | None = None,
        queue: str | None = None,
        after: After = None,
    ) -> dict[str, Any]:
        """Lists the live agents and workers, you included, that have all of `tags` and serve `queue`."""
        found = claim_access.peers(self._callers.access(ctx), tags or (), queue, after)[: _PAGE_SIZE + 1]
        fields = "name", "kind", "tags", "queues", "running"
        return _page("peers", [{name: getattr(each, name) for name in fields} for each in found], "name")

    @ToolPermission(allows_restricted=False)
    def open_vote(
        self,
        ctx: Context,
        decision_id: str,
        voters: Annotated[
            FailFastList[str] | FailFastDict[int | float], Field(description="Names, or weights by name.")
        ],
        timeout: Timeout,
        default: JsonValue,
        choices: list[Any] | None = None,
        subject: JsonValue = None,
        tie_breaker: Annotated[str | None, Field(description="The voter whose choice wins a tie.")] = None,
        tie_choice: JsonValue = None,
        authorities: Authorities = None,
        claim_id: ClaimId = None,
    ) -> dict[str, Any]:
        """Opens a vote about `subject`, and is safe to repeat. Call read_decision for the outcome.

        `default` applies if no choice wins. The default "escalate" leaves it to an operator.
        """
        opened = self._callers.decisions(ctx, claim_id).vote(
            decision_id,
            voters=voters,
            timeout=timeout,
            default=default,
            choices=choices,
            tie_breaker=tie_breaker,
            tie_choice=tie_choice,
            authorities=authorities or (),
            subject=subject,
        )
        return _summary(opened.status())

    @ToolPermission(allows_restricted=False)
    def open_consensus(
        self,
        ctx: Context,
        decision_id: str,
        members: FailFastList[str],
        proposal: JsonValue,
        timeout: Timeout,
        subject: JsonValue = None,
        terms: Annotated[int, Field(description="The most rounds of voting.")] = 3,
        authorities: Authorities = None,
        claim_id: ClaimId = None,
    ) -> dict[str, Any]:
        """Opens a consensus, in which a proposal needs more than half of the members. A repeat is safe."""
        opened = self._callers.decisions(ctx, claim_id).consensus(
            decision_id,
            members=members,
            proposal=proposal,
            timeout=timeout,
            terms=terms,
            authorities=authorities or (),
            subject=subject,
        )
        return _summary(opened.status())

    @ToolPermission(allows_restricted=False)
    def open_auction(
        self,
        ctx: Context,
        decision_id: str,
        timeout: Timeout,
        subject: JsonValue = None,
        require: Annotated[
            FailFastDict[Offer] | None, Field(description="The least that a bid offers.")
        ] = None,
        score: Annotated[
            FailFastDict[int | float] | None,
            Field(description="Weights of `cost` and offers. The top sum wins."),
        ] = None,
        bidders: Annotated[
            FailFastList[str] | None, Field(description="It closes once these have bid.")
        ] = None,
        rounds: int = 1,
        default: str | None = ESCALATE,
        task: Annotated[str | None, Field(description="The winner gets a task of this name.")] = None,
        queue: Annotated[str, Field(description="The queue of that task.")] = "default",
        accept_within: Annotated[float, Field(description="Seconds for the winner to claim that task.")] = 30,
        authorities: Authorities = None,
        claim_id: ClaimId = None,
        detach: bool = False,
    ) -> dict[str, Any]:
        """Opens an auction about `subject`, which the cheapest bid wins. It is safe to repeat.

        Without a winning bid, `default` applies: a bidder's name, null for nobody, or "escalate". With
        `claim_id`, the auction is withdrawn if your task is undone, unless `detach` is true.
        """
        opened = self._callers.decisions(ctx, claim_id).auction(
            decision_id,
            timeout=timeout,
            require=require,
            score=score,
            bidders=bidders or (),
            rounds=rounds,
            default=default,
            authorities=authorities or (),
            subject=subject,
            task=task,
            queue=queue,
            accept_within=accept_within,
            detach=detach,
        )
        return _summary(opened.status())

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

    @ToolPermission(allows_restricted=True)
    def propose(
        self,
        ctx: Context,
        decision_id: str,
        proposal: JsonValue,
        by: ParticipantName = None,
        reason: str = "",
    ) -> dict[str, Any]:
        """Adds a rival proposal to a consensus of which you are a member. This does not cast your ballot."""
        decision, name = self._decision_and_name(ctx, decision_id, by)
        decision.propose(name, proposal, reason=reason)
        return _summary(decision.status())

    @ToolPermission(allows_restricted=True)
    def decline_award(
        self, ctx: Context, decision_id: str, bidder: ParticipantName = None, reason: str = ""
    ) -> dict[str, Any]:
        """Gives up an auction that you have won, so that the runner-up wins instead."""
        decision, name = self._decision_and_name(ctx, decision_id, bidder)
        decision.decline(name, reason=reason)
        return _summary(decision.status())

    def _decision_and_name(self, ctx: Context, decision_id: str, name: str | None) -> tuple[Decision, str]:
        return self._callers.access(ctx).decision(decision_id), self._callers.acting_name(ctx, name)


def _summary(status: DecisionStatus) -> dict[str, Any]:
    fields = "kind", "state", "choice", "how", "why", "term", "deadline", "version"
    return {"decision_id": status.id} | {name: getattr(status, name) for name in fields}


def _marker_summary(marker: Marker) -> dict[str, Any]:
    return {"key": marker.key, "winner": marker.winner, "claims": len(marker.claims)}


def _preview(value: Any) -> str:
    return json_text(value, _PREVIEW_CHARS, indent=None)


def _page(name: str, rows: list[dict[str, Any]], cursor: str) -> dict[str, Any]:
    """Returns as many whole rows as fit in a reply, with the cursor for the next page."""
    kept = rows[:_PAGE_SIZE]
    while len(kept) > 1 and len(json_text(kept, 2 * MAX_REPLY_CHARS, indent=None)) > MAX_REPLY_CHARS // 2:
        kept.pop()
    return {name: kept, "next": kept[-1][cursor] if len(kept) < len(rows) else None}
