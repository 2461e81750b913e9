"""This module has the routes that open votes, consensus rounds and auctions, and that take part in them."""

from typing import Any

from pydantic import Field
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from orchestrator.app import claim_access, server_operations
from orchestrator.app.fail_fast_collections import FailFastDict, FailFastList
from orchestrator.clock import steady
from orchestrator.coordination.decisions.api import Decision, Decisions
from orchestrator.coordination.decisions.state import Phase
from orchestrator.coordination.decisions.status import DecisionStatus, Remark
from orchestrator.events.decisions import DecisionKind, Offer
from orchestrator.events.envelope import DECISION_PREFIX
from orchestrator.http.openapi_schema_names import schema_name
from orchestrator.http.parameters import (
    After,
    Duration,
    ExpectedVersion,
    Limit,
    PathName,
    RequestBody,
    Wait,
    wait_seconds,
)
from orchestrator.http.permissions import (
    OPERATE,
    READ_OR_WORK,
    WORK,
    WORK_OR_OPERATE,
    can_change_decision,
    can_join_decision,
    can_read_decision,
    checked_in_route,
    unrestricted_only,
)
from orchestrator.http.responses import (
    NOT_MODIFIED,
    json_response,
    page_response,
    read_in_batches,
    versioned_response,
)
from orchestrator.http.routing import Call, CallContext, RouteGroup

routes = RouteGroup("decisions")


class _OpenDecisionBody(RequestBody):
    """This base class has the fields that are needed to open a vote, a consensus or an auction."""

    id: str
    timeout: Duration
    authorities: FailFastList[str] = []
    subject: Any = None
    claim_id: str | None = Field(None, description="The id of the caller's claim on the task that opens it.")

    def settings(self, *duration_fields: str) -> dict[str, Any]:
        """Returns the arguments with which to open the decision."""
        return {name: each for name, each in self.keywords(*duration_fields).items() if name != "claim_id"}


@schema_name("Vote")
class OpenVoteBody(_OpenDecisionBody):
    """This body opens a vote. `voters` is a list of names, or a mapping from names to weights."""

    voters: FailFastList[str] | FailFastDict[int | float]
    default: Any
    choices: list[Any] | None = None
    tie_breaker: str | None = None
    tie_choice: Any = None


@schema_name("Consensus")
class OpenConsensusBody(_OpenDecisionBody):
    """This body opens a consensus, in which `members` accept or reject a proposal."""

    members: FailFastList[str]
    proposal: Any
    terms: int = 3


@schema_name("Auction")
class OpenAuctionBody(_OpenDecisionBody):
    """This body opens an auction with sealed bids.

    With `claim_id`, the auction is withdrawn if that task is undone, unless `detach` is true.
    """

    require: FailFastDict[Offer] | None = None
    score: FailFastDict[int | float] | None = None
    bidders: FailFastList[str] = []
    rounds: int = 1
    default: str | None = "escalate"
    task: str | None = None
    queue: str = "default"
    accept_within: Duration = 30
    detach: bool = False


@schema_name("Cast")
class BallotBody(RequestBody):
    """This body casts a ballot. `voter` is the access token's name (the default) or one of its aliases."""

    voter: str | None = None
    choice: Any
    reason: str = ""
    proposal: Any = None
    term: int | None = None


@schema_name("Propose")
class ProposalBody(RequestBody):
    """This body makes a new proposal for the members of a consensus to agree on.

    `by` is the access token's name (the default) or one of its aliases.
    """

    by: str | None = None
    proposal: Any
    reason: str = ""


@schema_name("Decline")
class DeclineBody(RequestBody):
    """This body lets an auction's winner turn down what it has won.

    `bidder` is the access token's name (the default) or one of its aliases.
    """

    bidder: str | None = None
    reason: str = ""


@schema_name("Tender")
class BidBody(DeclineBody):
    """This body places a bid. `bidder` is the access token's name (the default) or one of its aliases."""

    cost: int | float
    offers: FailFastDict[Offer] = {}


@schema_name("Override")
class OverrideBody(RequestBody):
    """This body overrides the outcome of a vote, consensus or auction.

    `by` is the access token's name (the default) or one of its aliases.
    """

    by: str | None = None
    choice: Any
    reason: str


@routes("POST /votes", WORK_OR_OPERATE, unrestricted_only, DecisionStatus, 201)
def open_vote(call: Call, body: OpenVoteBody) -> Response:
    """Opens a vote.

    Repeating the request with the same id and settings returns the same vote. Other settings return 409.
    """
    return _status_response(call, _opener(call, body).vote(**body.settings("timeout")), 201)


@routes("POST /consensuses", WORK_OR_OPERATE, unrestricted_only, DecisionStatus, 201)
def open_consensus(call: Call, body: OpenConsensusBody) -> Response:
    """Opens a consensus, in which more than half of the members must agree on a proposal.

    Repeating the request with the same id and settings returns the same consensus.
    """
    return _status_response(call, _opener(call, body).consensus(**body.settings("timeout")), 201)


@routes("POST /auctions", WORK_OR_OPERATE, unrestricted_only, DecisionStatus, 201)
def open_auction(call: Call, body: OpenAuctionBody) -> Response:
    """Opens an auction. Repeating the request with the same id and settings returns the same auction."""
    return _status_response(
        call, _opener(call, body).auction(**body.settings("timeout", "accept_within")), 201
    )


@routes("GET /decisions", READ_OR_WORK, checked_in_route, list[DecisionStatus])
def list_decisions(
    call: Call,
    prefix: str = "",
    state: Phase | None = None,
    kind: DecisionKind | None = None,
    after: After = None,
    limit: Limit = 100,
) -> Response:
    """Lists votes, consensus rounds and auctions, sorted by id."""

    def fetch(last: str | None, size: int) -> list[DecisionStatus]:
        return call.access.decisions(prefix, state, kind, last, size)

    return page_response(call.request, read_in_batches(fetch, "id", after, limit), limit)


@routes("GET /decisions/{id}/explanation", READ_OR_WORK, can_read_decision, list[Remark])
def explain_decision(call: Call, id: PathName) -> Response:
    """Lists what each participant in a vote, consensus or auction did, when, and why."""
    return json_response(call.app.decisions.get(id).explain())


@routes("GET /decisions/{id}", READ_OR_WORK, can_read_decision, DecisionStatus, responses=NOT_MODIFIED)
async def get_decision(call: Call, id: PathName, wait: Wait = "0") -> Response:
    """Returns the status of a vote, consensus or auction. With `wait`, it first waits for it to close."""
    deadline, decision = steady() + wait_seconds(wait), await run_in_threadpool(call.app.decisions.get, id)
    status, service = await run_in_threadpool(decision.status), call.service
    while status.deadline and (left_s := deadline - steady()) > 0 and not service.log_watcher.closed:
        # The deadline causes no event until the decision is read, so wake up at the deadline to read it.
        due_s = max(server_operations.seconds_until(call.app, status.deadline), 0.05)
        if (
            await call.long_poll(
                service.event_feed.wait_for_version(DECISION_PREFIX + id, status.version, min(left_s, due_s))
            )
            is None
        ):
            break
        status = await run_in_threadpool(decision.status)
    return versioned_response(call.request, status)


@routes("POST /decisions/{id}/ballots", WORK, can_join_decision, DecisionStatus)
def cast(call: Call, id: PathName, body: BallotBody) -> Response:
    """Casts a ballot in a vote or a consensus. In a consensus, `choice` is true to agree, or else false."""
    ballot: dict[str, Any] = body.keywords() | {"voter": call.caller.acting_name(body.voter)}
    decision = call.app.decisions.get(id)
    decision.cast(**ballot)
    return _status_response(call, decision)


@routes("POST /decisions/{id}/proposals", WORK, can_join_decision, DecisionStatus)
def propose(call: Call, id: PathName, body: ProposalBody) -> Response:
    """Makes a new proposal for the members of a consensus to agree on."""
    decision = call.app.decisions.get(id)
    decision.propose(call.caller.acting_name(body.by), body.proposal, reason=body.reason)
    return _status_response(call, decision)


@routes("POST /decisions/{id}/bids", WORK, can_join_decision, DecisionStatus)
def bid(call: Call, id: PathName, body: BidBody) -> Response:
    """Places a sealed bid in an auction."""
    decision = call.app.decisions.get(id)
    server_operations.bid(decision, call.caller.acting_name(body.bidder), body.cost, body.offers, body.reason)
    return _status_response(call, decision)


@routes("POST /decisions/{id}/decline", WORK, can_join_decision, DecisionStatus)
def decline(call: Call, id: PathName, body: DeclineBody) -> Response:
    """Lets the winner of an auction give up the award, which then passes to the runner-up."""
    decision = call.app.decisions.get(id)
    decision.decline(call.caller.acting_name(body.bidder), reason=body.reason)
    return _status_response(call, decision)


@routes("POST /decisions/{id}/override", OPERATE, can_change_decision, DecisionStatus)
def override(call: Call, id: PathName, body: OverrideBody, expected: ExpectedVersion) -> Response:
    """Overrides the outcome of a vote, consensus or auction.

    Only someone who was listed in `authorities` when it was opened may do this.
    """
    decision = call.app.decisions.get(id)
    decision.override(
        call.caller.acting_name(body.by), body.choice, reason=body.reason, expected_version=expected
    )
    return _status_response(call, decision)


def _opener(call: CallContext, body: _OpenDecisionBody) -> Decisions:
    return claim_access.decisions(call.service, call.access, body.claim_id)


def _status_response(call: CallContext, decision: Decision, status: int = 200) -> Response:
    return versioned_response(call.request, decision.status(), status)
