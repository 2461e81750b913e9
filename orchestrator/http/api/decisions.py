"""Votes, consensus and auctions. A name in a body is the token's, by default, or one of its `acts_as`."""

from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from orchestrator.app.service import ByName, Items
from orchestrator.clock import steady
from orchestrator.coordination.decisions.handle import Decision
from orchestrator.coordination.decisions.state import Phase
from orchestrator.coordination.decisions.status import DecisionStatus, Remark
from orchestrator.durations import to_us
from orchestrator.events.decisions import Kind, Offer
from orchestrator.events.envelope import DECISION_PREFIX
from orchestrator.http.parameters import After, Body, Duration, Expected, Limit, Name, Wait, waiting
from orchestrator.http.responses import answer, by_cursor, page, versioned
from orchestrator.http.routing import ACT, LOOK_UP, OPERATE, WORK, Call, CallContext, Routes

routes = Routes("decisions")


class Opening(Body):
    id: str
    timeout: Duration
    authorities: Items[str] = []
    subject: Any = None


class Vote(Opening):
    voters: Items[str] | ByName[int | float]
    default: Any
    choices: list[Any] | None = None
    tie_breaker: str | None = None
    tie_choice: Any = None


class Consensus(Opening):
    members: Items[str]
    proposal: Any
    terms: int = 3


class Auction(Opening):
    require: ByName[Offer] | None = None
    score: ByName[int | float] | None = None
    bidders: Items[str] = []
    rounds: int = 1
    default: str | None = "escalate"
    task: str | None = None
    queue: str = "default"
    accept_within: Duration = 30


class Cast(Body):
    voter: str | None = None
    choice: Any
    reason: str = ""
    proposal: Any = None
    term: int | None = None


class Propose(Body):
    by: str | None = None
    proposal: Any
    reason: str = ""


class Decline(Body):
    bidder: str | None = None
    reason: str = ""


class Tender(Decline):
    cost: int | float
    offers: ByName[Offer] = {}


class Override(Body):
    by: str | None = None
    choice: Any
    reason: str


@routes("POST /votes", ACT, DecisionStatus, 201)
def open_vote(call: Call, body: Vote) -> Response:
    """The same settings again give the same decision, and others 409."""
    return _standing(call, call.app.decisions.vote(**body.keywords("timeout")), 201)


@routes("POST /consensuses", ACT, DecisionStatus, 201)
def open_consensus(call: Call, body: Consensus) -> Response:
    return _standing(call, call.app.decisions.consensus(**body.keywords("timeout")), 201)


@routes("POST /auctions", ACT, DecisionStatus, 201)
def open_auction(call: Call, body: Auction) -> Response:
    return _standing(call, call.app.decisions.auction(**body.keywords("timeout", "accept_within")), 201)


@routes("GET /decisions", LOOK_UP, list[DecisionStatus])
def list_decisions(
    call: Call,
    prefix: str = "",
    state: Phase | None = None,
    kind: Kind | None = None,
    after: After = None,
    limit: Limit = 100,
) -> Response:
    """By id."""

    def fetch(last: str | None, size: int) -> list[DecisionStatus]:
        return call.access.decisions(prefix, state, kind, last, size)

    return page(call.request, by_cursor(fetch, "id", after, limit), limit)


@routes("GET /decisions/{id}/explanation", LOOK_UP, list[Remark])
def explain_decision(call: Call, id: Name) -> Response:
    """Who said what, when and why."""
    return answer(call.app.decisions.get(id).explain())


@routes("GET /decisions/{id}", LOOK_UP, DecisionStatus, also={304: {"description": "It has not changed"}})
async def get_decision(call: Call, id: Name, wait: Wait = "0") -> Response:
    """With `wait`, it answers once it is no longer open, or the time is over."""
    deadline, decision = steady() + waiting(wait), await run_in_threadpool(call.app.decisions.get, id)
    status, service = await run_in_threadpool(decision.status), call.service
    while status.deadline and (left_s := deadline - steady()) > 0 and not service.lookout.closed:
        # No event marks the deadline until somebody reads the decision.
        due_s = max((to_us(status.deadline) - call.app._runtime.database.now_us()) / 1e6, 0.05)
        if (
            await call.wait_for(service.feed.passes(DECISION_PREFIX + id, status.version, min(left_s, due_s)))
            is None
        ):
            break
        status = await run_in_threadpool(decision.status)
    return versioned(call.request, status)


@routes("POST /decisions/{id}/ballots", WORK, DecisionStatus)
def cast(call: Call, id: Name, body: Cast) -> Response:
    """In a consensus, the choice is true or false."""
    given: dict[str, Any] = body.keywords() | {"voter": call.caller.party(body.voter)}
    (decision := call.app.decisions.get(id)).cast(**given)
    return _standing(call, decision)


@routes("POST /decisions/{id}/proposals", WORK, DecisionStatus)
def propose(call: Call, id: Name, body: Propose) -> Response:
    (decision := call.app.decisions.get(id)).propose(
        call.caller.party(body.by), body.proposal, reason=body.reason
    )
    return _standing(call, decision)


@routes("POST /decisions/{id}/bids", WORK, DecisionStatus)
def bid(call: Call, id: Name, body: Tender) -> Response:
    (decision := call.app.decisions.get(id))._bid(
        call.caller.party(body.bidder), body.cost, body.offers, body.reason
    )
    return _standing(call, decision)


@routes("POST /decisions/{id}/decline", WORK, DecisionStatus)
def decline(call: Call, id: Name, body: Decline) -> Response:
    """The winner gives the award up."""
    (decision := call.app.decisions.get(id)).decline(call.caller.party(body.bidder), reason=body.reason)
    return _standing(call, decision)


@routes("POST /decisions/{id}/override", OPERATE, DecisionStatus)
def override(call: Call, id: Name, body: Override, expected: Expected) -> Response:
    """For its authorities."""
    decision = call.app.decisions.get(id)
    decision.override(call.caller.party(body.by), body.choice, reason=body.reason, expected_version=expected)
    return _standing(call, decision)


def _standing(call: CallContext, decision: Decision, status: int = 200) -> Response:
    return versioned(call.request, decision.status(), status)
