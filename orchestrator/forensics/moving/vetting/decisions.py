"""Whether an event can follow a decision's state."""

from orchestrator.events import decisions as events
from orchestrator.events.types import Payload
from orchestrator.projections.decisions.status import status_of
from orchestrator.rules.decisions import vote
from orchestrator.rules.decisions.decide import can_withdraw, follow_up
from orchestrator.rules.decisions.state import DecisionState


def can_follow(state: DecisionState, event: Payload) -> bool:
    opening, is_open = state.opening, state.phase == "open"
    if state.phase == "withdrawn":
        return False
    match opening, event:
        case _, events.DecisionWithdrawn():
            return can_withdraw(state)
        case events.VoteOpened(), events.BallotCast():
            is_known = event.voter in vote.electorate(opening) and vote.is_allowed(opening, event.choice)
            return is_open and event.term == state.term and is_known
        case events.ConsensusOpened(), events.BallotCast():
            is_known = event.voter in opening.members and event.proposal in range(len(state.proposals))
            return is_open and event.term == state.term and is_known
        case events.ConsensusOpened(), events.ProposalMade():
            return is_open
        case events.AuctionOpened(), events.BidEntered():
            return is_open and event.term == state.term
        case events.AuctionOpened(), events.DecisionMade() | events.DecisionOverridden():
            return event.choice is None or (isinstance(event.choice, str) and "\0" not in event.choice)
        case _, events.BallotCast() | events.ProposalMade() | events.BidEntered():
            return False
        case _, events.DecisionOverridden():
            return event.by in opening.authorities
    return True


def rehearse(state: DecisionState) -> None:
    """Shows it and closes it, which raises if a figure is text. Later, that would stop every sweep."""
    status_of(state)
    follow_up(state, state.deadline_us)
