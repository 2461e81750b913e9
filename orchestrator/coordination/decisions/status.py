"""This module builds what users see of a vote, consensus or auction: its status, and its history in words."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from orchestrator.coordination.decisions.auction import shortfall
from orchestrator.coordination.decisions.queries import read_history
from orchestrator.coordination.decisions.state import DecisionState, How, Phase
from orchestrator.durations import to_datetime
from orchestrator.events.decisions import (
    AuctionOpened,
    BallotCast,
    BidEntered,
    ConsensusOpened,
    DecisionKind,
    Offer,
    VoteOpened,
)
from orchestrator.events.descriptions import DecisionDetails, EventDetails, describe
from orchestrator.events.envelope import Record
from orchestrator.events.types import Payload
from orchestrator.store.connection import Connection
from orchestrator.text import via


@dataclass(frozen=True, slots=True)
class Ballot:
    """A `Ballot` is one voter's choice in a vote or a consensus.

    In a consensus, `proposal` is the proposal that a yes is for. `via` is the access token that cast the
    ballot in the voter's name, if the two differ.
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
    """A `Bid` is one bidder's offer in an auction.

    A bid is sealed until its round closes, and until then `cost`, `offers`, `reason` and `qualifies` are
    None. `via` is the access token that entered the bid in the bidder's name, if the two differ.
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
    """A `DecisionStatus` describes a vote, a consensus or an auction at one moment.

    `choice` is the outcome, and is None until the decision is made. `term` is the current round of voting or
    bidding. `choices` lists what a ballot may say, if the vote restricts that.

    `parties` maps the voters to their weights, or the members or invited bidders to 1. `run_id` is the run
    that opened the decision. `task_id` is the id of the run that holds the task of an auction's winner.
    """

    id: str
    kind: DecisionKind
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


@dataclass(frozen=True, slots=True)
class Remark:
    """A `Remark` is one entry in the history of a vote, consensus or auction: who did what, when and why.

    `by` is None for an entry that nobody caused, such as a timeout. `via` is the access token that acted in
    the name of `by`, if the two differ.
    """

    at: datetime
    by: str | None
    what: str
    reason: str
    via: str | None = None


def status_of(state: DecisionState) -> DecisionStatus:
    """Builds the public status of a vote, consensus or auction from its state, with sealed bids hidden."""
    opening, is_open = state.opening, state.phase == "open"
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
        parties=_parties_of(state),
        authorities=opening.authorities,
        choices=list(opening.choices) if isinstance(opening, VoteOpened) else [],
        require=auction.require if auction else {},
        score=auction.score if auction else {},
        proposals=list(state.proposals),
        ballots=[_ballot(state, event, at_us) for event, at_us in state.ballots.values()],
        bids=[_bid(state, auction, event, at_us) for event, at_us in state.bids.values()] if auction else [],
        opened_at=to_datetime(state.opened_us),
        deadline=to_datetime(state.deadline_us) if is_open else None,
        closed_at=None if is_open else to_datetime(state.since_us),
        run_id=opening.run,
        task_id=state.award.run if state.award else None,
    )


def _parties_of(state: DecisionState) -> dict[str, float]:
    match state.opening:
        case VoteOpened(voters=voters):
            return dict(voters)
        case ConsensusOpened(members=names) | AuctionOpened(bidders=names):
            return dict.fromkeys(names, 1)
    return {}


def _is_sealed(state: DecisionState, term: int) -> bool:
    """Returns whether the bids of an auction's round are hidden.

    If the auction is withdrawn during a round, those bids stay hidden, because the bidders may make the same
    bids in another auction.
    """
    return (state.phase == "open" or state.withdrawn_while_open) and term == state.term


def _ballot(state: DecisionState, event: BallotCast, at_us: int) -> Ballot:
    return Ballot(
        voter=event.voter,
        choice=event.choice,
        reason=event.reason,
        proposal=state.proposals[event.proposal] if state.proposals and event.choice else None,
        term=event.term,
        at=to_datetime(at_us),
        via=via(event.voter, state.actors[event.term, event.voter]),
    )


def _bid(state: DecisionState, auction: AuctionOpened, event: BidEntered, at_us: int) -> Bid:
    is_sealed = _is_sealed(state, event.term)
    return Bid(
        bidder=event.bidder,
        cost=None if is_sealed else event.cost,
        offers=None if is_sealed else event.offers,
        reason=None if is_sealed else event.reason,
        qualifies=None if is_sealed else not shortfall(auction, event),
        term=event.term,
        at=to_datetime(at_us),
        via=via(event.bidder, state.actors[event.term, event.bidder]),
    )


def explain(connection: Connection, decision_id: str) -> tuple[DecisionState, list[Remark]]:
    """Returns the state of a vote, consensus or auction, and a description in words of each of its events."""
    history = read_history(connection, decision_id)
    _, _, state = history[-1]
    return state, [_remark(state, record, event) for record, event, _ in history]


def _remark(state: DecisionState, record: Record, event: Payload) -> Remark:
    is_sealed, lack = True, None
    if isinstance(event, BidEntered) and isinstance(state.opening, AuctionOpened):
        is_sealed, lack = _is_sealed(state, event.term), shortfall(state.opening, event)
    decision = DecisionDetails(state.kind, _parties_of(state), state.proposals, is_sealed, lack)
    words = describe(event, EventDetails(record.stream, record.actor, decision=decision))
    return Remark(to_datetime(record.at_us), words.by, words.what, words.reason, words.via)
