"""A decision's events in plain words: who said what, when and why."""

from dataclasses import dataclass
from datetime import datetime

from orchestrator.durations import in_words, to_datetime
from orchestrator.events import decisions as events
from orchestrator.events.types import Payload
from orchestrator.projections.decisions.queries import story
from orchestrator.projections.decisions.status import is_sealed, parties_of
from orchestrator.rules.decisions.auction import DECLINED, shortfall
from orchestrator.rules.decisions.basics import listed, shown
from orchestrator.rules.decisions.state import DecisionState
from orchestrator.store.connection import Connection
from orchestrator.wording import via


@dataclass(frozen=True, slots=True)
class Remark:
    """One entry in a decision's history. `by` is None for what follows from the decision's own rule.

    `via` is the token that acted in the name of `by`, if that is another.
    """

    at: datetime
    by: str | None
    what: str
    reason: str
    via: str | None = None


def explain(connection: Connection, decision_id: str) -> tuple[DecisionState, list[Remark]]:
    told = story(connection, decision_id)
    return told[0][2], [
        Remark(to_datetime(record.at_us), *_words(state, event, record.actor), _via(event, record.actor))
        for record, event, state in told
    ]


def _via(event: Payload, actor: str) -> str | None:
    match event:
        case events.BallotCast(voter=name) | events.BidEntered(bidder=name) | events.ProposalMade(by=name):
            return via(name, actor)
        case events.DecisionResolved(by=name) | events.DecisionOverridden(by=name):
            return via(name, actor)
    return None


def _words(state: DecisionState, event: Payload, actor: str) -> tuple[str | None, str, str]:
    match event:
        case events.Opening():
            by = actor if event.run is None else f"step {event.step!r} of run {event.run!r}"
            among = f" among {listed(parties)}" if (parties := parties_of(state)) else ""
            proposing = f", proposing {shown(state.proposals[0])}" if state.proposals else ""
            return by, f"opens the {state.kind}{among} for {in_words(event.timeout)}{proposing}", ""
        case events.ProposalMade():
            return event.by, f"proposes {shown(event.proposal)}", event.reason
        case events.BallotCast():
            return event.voter, _ballot(state, event), event.reason
        case events.BidEntered() if is_sealed(state, event.term):
            return event.bidder, "makes a sealed bid", ""
        case events.BidEntered() if isinstance(state.opening, events.AuctionOpened):
            offers = "".join(f", {name} {shown(offer)}" for name, offer in event.offers.items())
            short = f", which falls short: {lack}" if (lack := shortfall(state.opening, event)) else ""
            return event.bidder, f"bids {event.cost}{offers}{short}", event.reason
        case events.TermBegan():
            return None, f"{'round' if state.kind == 'auction' else 'term'} {event.term} begins", event.why
        case events.DecisionMade():
            return None, f"the choice is {shown(event.choice)}, by {event.how.replace('_', '-')}", event.why
        case events.DecisionEscalated():
            return None, "it goes to a person", event.why
        case events.DecisionResolved():
            choice = "" if event.choice is None else f", with {shown(event.choice)}"
            return event.by, f"answers {event.action}{choice}", event.reason
        case events.DecisionOverridden():
            return event.by, f"overrides it with {shown(event.choice)}", event.reason
        case events.DecisionWithdrawn():
            return None, "it is withdrawn", event.why
        case events.OutcomeRead():
            return f"step {event.step!r} of run {event.run!r}", "reads the outcome", ""
        case events.AwardLost() if event.why.startswith(DECLINED) and via(event.bidder, actor):
            return None, f"{event.bidder!r} loses the award, which {actor!r} declines in that name", event.why
    return _award_words(event)


def _award_words(event: Payload) -> tuple[str | None, str, str]:
    match event:
        case events.AwardOffered():
            return None, f"task {event.run!r} is pinned to {event.bidder!r}", ""
        case events.AwardAccepted():
            return event.bidder, "claims the task", ""
        case events.AwardLost():
            return None, f"{event.bidder!r} loses the award", event.why
    assert isinstance(event, events.AwardEnded)
    return None, f"the task of {event.bidder!r} is {event.status}", ""


def _ballot(state: DecisionState, ballot: events.BallotCast) -> str:
    if state.kind == "vote":
        weight = parties_of(state).get(ballot.voter)
        return f"votes {shown(ballot.choice)}, " + (f"with weight {weight:g}" if weight else "as tie-breaker")
    return f"votes for {shown(state.proposals[ballot.proposal])}" if ballot.choice else "votes no"
