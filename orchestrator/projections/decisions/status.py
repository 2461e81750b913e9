"""A decision's status."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from orchestrator.durations import to_datetime
from orchestrator.events.decisions import AuctionOpened, ConsensusOpened, Kind, Offer, VoteOpened
from orchestrator.rules.decisions.auction import shortfall
from orchestrator.rules.decisions.state import DecisionState, How, Phase
from orchestrator.wording import via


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
