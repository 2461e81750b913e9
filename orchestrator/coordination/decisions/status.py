"""A decision's events in plain words: who said what, when and why.

MERGED: A decision's status.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from orchestrator.coordination.decisions.auction import DECLINED, shortfall
from orchestrator.coordination.decisions.commands import listed, shown
from orchestrator.coordination.decisions.queries import story
from orchestrator.coordination.decisions.state import DecisionState, How, Phase
from orchestrator.durations import in_words, to_datetime
from orchestrator.events import decisions
from orchestrator.events.decisions import AuctionOpened, ConsensusOpened, Kind, Offer, VoteOpened
from orchestrator.events.types import Payload
from orchestrator.store.connection import Connection
from orchestrator.text import via


@dataclass(frozen=True, slots=True)
class Ballot:
    """One voter's ballot. In a consensus, `proposal` is the one that a yes is for.

    `via` is the token that cast it in the voter's name, if that is another.
    """

    voter: str
    choice: Any
    reason: str
    proposal: Any
    term: int
    at: datetime
    via: str | None = None


@dataclass(frozen=True, slots=True)
class Bid:
    """One bid in an auction.

    Until its round closes it is sealed: `cost`, `offers`, `reason` and `qualifies` are None.
    `via` is the token that entered it in the bidder's name, if that is another.
    """

    bidder: str
    cost: float | None
    offers: dict[str, Offer] | None
    reason: str | None
    qualifies: bool | None
    term: int
    at: datetime
    via: str | None = None


@dataclass(frozen=True, slots=True)
class DecisionStatus:
    """How a vote, consensus or auction stands.

    `choice` is None until it is decided. `term` counts an auction's rounds too. `choices` are what a ballot
    may say, if the vote names them.

    `parties` are its voters with their weights, or its members or invited bidders, each with 1. `run_id` is
    the run that opened it, and `task_id` that of the task which an auction's winner has.
    """

    id: str
    kind: Kind
    state: Phase
    choice: Any
    how: How | None
    why: str
    version: int
    term: int
    subject: Any
    parties: dict[str, float]
    authorities: list[str]
    choices: list[Any]
    require: dict[str, Offer]
    score: dict[str, float]
    proposals: list[Any]
    ballots: list[Ballot]
    bids: list[Bid]
    opened_at: datetime
    deadline: datetime | None
    closed_at: datetime | None
    run_id: str | None
    task_id: str | None


def status_of(state: DecisionState) -> DecisionStatus:
    opening, is_open, proposals = state.opening, state.phase == "open", list(state.proposals)
    auction = opening if isinstance(opening, AuctionOpened) else None
    return DecisionStatus(
        id=state.id,
        kind=state.kind,
        state=state.phase,
        choice=state.choice,
        how=state.how,
        why=state.why,
        version=state.version,
        term=state.term,
        subject=opening.subject,
        parties=parties_of(state),
        authorities=opening.authorities,
        choices=list(opening.choices) if isinstance(opening, VoteOpened) else [],
        require=auction.require if auction else {},
        score=auction.score if auction else {},
        proposals=proposals,
        ballots=[
            Ballot(
                *(each.voter, each.choice, each.reason),
                proposals[each.proposal] if proposals and each.choice else None,
                *(each.term, to_datetime(at_us), _via(state, each.term, each.voter)),
            )
            for each, at_us in state.ballots.values()
        ],
        bids=_bids(state, auction) if auction else [],
        opened_at=to_datetime(state.opened_us),
        deadline=to_datetime(state.deadline_us) if is_open else None,
        closed_at=None if is_open else to_datetime(state.since_us),
        run_id=opening.run,
        task_id=state.award.run if state.award else None,
    )


def parties_of(state: DecisionState) -> dict[str, float]:
    match state.opening:
        case VoteOpened(voters=voters):
            return dict(voters)
        case ConsensusOpened(members=names) | AuctionOpened(bidders=names):
            return dict.fromkeys(names, 1)
    return {}


def is_sealed(state: DecisionState, term: int) -> bool:
    """A round that is withdrawn never closes, so its bidders can bid again elsewhere."""
    return (state.phase == "open" or state.withdrawn_while_open) and term == state.term


def _via(state: DecisionState, term: int, name: str) -> str | None:
    return via(name, state.actors[term, name])


def _bids(state: DecisionState, auction: AuctionOpened) -> list[Bid]:
    return [
        Bid(
            bid.bidder,
            None,
            None,
            None,
            None,
            bid.term,
            to_datetime(at_us),
            _via(state, bid.term, bid.bidder),
        )
        if is_sealed(state, bid.term)
        else Bid(
            bid.bidder,
            bid.cost,
            bid.offers,
            bid.reason,
            not shortfall(auction, bid),
            bid.term,
            to_datetime(at_us),
            _via(state, bid.term, bid.bidder),
        )
        for bid, at_us in state.bids.values()
    ]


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
        Remark(
            to_datetime(record.at_us), *_words(state, event, record.actor), _via_of_event(event, record.actor)
        )
        for record, event, state in told
    ]


def _via_of_event(event: Payload, actor: str) -> str | None:
    match event:
        case (
            decisions.BallotCast(voter=name)
            | decisions.BidEntered(bidder=name)
            | decisions.ProposalMade(by=name)
        ):
            return via(name, actor)
        case decisions.DecisionResolved(by=name) | decisions.DecisionOverridden(by=name):
            return via(name, actor)
    return None


def _words(state: DecisionState, event: Payload, actor: str) -> tuple[str | None, str, str]:
    match event:
        case decisions.DecisionOpening():
            by = actor if event.run is None else f"step {event.step!r} of run {event.run!r}"
            among = f" among {listed(parties)}" if (parties := parties_of(state)) else ""
            proposing = f", proposing {shown(state.proposals[0])}" if state.proposals else ""
            return by, f"opens the {state.kind}{among} for {in_words(event.timeout)}{proposing}", ""
        case decisions.ProposalMade():
            return event.by, f"proposes {shown(event.proposal)}", event.reason
        case decisions.BallotCast():
            return event.voter, _ballot(state, event), event.reason
        case decisions.BidEntered() if is_sealed(state, event.term):
            return event.bidder, "makes a sealed bid", ""
        case decisions.BidEntered() if isinstance(state.opening, decisions.AuctionOpened):
            offers = "".join(f", {name} {shown(offer)}" for name, offer in event.offers.items())
            short = f", which falls short: {lack}" if (lack := shortfall(state.opening, event)) else ""
            return event.bidder, f"bids {event.cost}{offers}{short}", event.reason
        case decisions.TermBegan():
            return None, f"{'round' if state.kind == 'auction' else 'term'} {event.term} begins", event.why
        case decisions.DecisionMade():
            return None, f"the choice is {shown(event.choice)}, by {event.how.replace('_', '-')}", event.why
        case decisions.DecisionEscalated():
            return None, "it goes to a person", event.why
        case decisions.DecisionResolved():
            choice = "" if event.choice is None else f", with {shown(event.choice)}"
            return event.by, f"answers {event.action}{choice}", event.reason
        case decisions.DecisionOverridden():
            return event.by, f"overrides it with {shown(event.choice)}", event.reason
        case decisions.DecisionWithdrawn():
            return None, "it is withdrawn", event.why
        case decisions.OutcomeRead():
            return f"step {event.step!r} of run {event.run!r}", "reads the outcome", ""
        case decisions.AwardLost() if event.why.startswith(DECLINED) and via(event.bidder, actor):
            return None, f"{event.bidder!r} loses the award, which {actor!r} declines in that name", event.why
    return _award_words(event)


def _award_words(event: Payload) -> tuple[str | None, str, str]:
    match event:
        case decisions.AwardOffered():
            return None, f"task {event.run!r} is pinned to {event.bidder!r}", ""
        case decisions.AwardAccepted():
            return event.bidder, "claims the task", ""
        case decisions.AwardLost():
            return None, f"{event.bidder!r} loses the award", event.why
    assert isinstance(event, decisions.AwardEnded)
    return None, f"the task of {event.bidder!r} is {event.status}", ""


def _ballot(state: DecisionState, ballot: decisions.BallotCast) -> str:
    if state.kind == "vote":
        weight = parties_of(state).get(ballot.voter)
        return f"votes {shown(ballot.choice)}, " + (f"with weight {weight:g}" if weight else "as tie-breaker")
    return f"votes for {shown(state.proposals[ballot.proposal])}" if ballot.choice else "votes no"
