"""`decide` gives the events that a command calls for, and `follow_up` those that ballots and time do."""

from orchestrator.errors import Conflict, Refused
from orchestrator.events.decisions import (
    AuctionOpened,
    ConsensusOpened,
    DecisionWithdrawn,
    Opening,
    VoteOpened,
)
from orchestrator.events.types import Payload
from orchestrator.rules.commands import Resolve
from orchestrator.rules.decisions import auction, consensus, people, vote
from orchestrator.rules.decisions.commands import (
    Bid,
    Cast,
    Command,
    Decline,
    Override,
    Propose,
    Read,
    Withdraw,
)
from orchestrator.rules.decisions.state import DecisionState
from orchestrator.rules.keys import same_value

_OPENER = {"run", "step"}
_SAID: dict[type, str] = {Cast: "ballot", Propose: "proposal", Bid: "bid", Decline: "declining of an award"}


def decide(state: DecisionState, command: Command) -> list[Payload]:
    """Only once `follow_up` has nothing, so that a deadline comes before all that is said after it."""
    match state.opening, command:
        case VoteOpened() as opening, Cast(proposal=None):
            return vote.cast(state, opening, command)
        case VoteOpened(), Cast():
            raise Refused(f"The {state.name} has no proposals. Give the choice alone.")
        case ConsensusOpened() as opening, Cast():
            return consensus.cast(state, opening, command)
        case ConsensusOpened() as opening, Propose():
            return consensus.propose(state, opening, command)
        case AuctionOpened() as opening, Bid():
            return auction.bid(state, opening, command)
        case AuctionOpened() as opening, Decline():
            return auction.decline(state, opening, command)
        case _, Override():
            return people.override(state, command)
        case _, Read():
            return people.read(state, command)
        case _, Resolve():
            return people.resolve(state, command)
        case _, Withdraw():
            return [DecisionWithdrawn(why=command.why)] if can_withdraw(state) else []
    raise Refused(f"The {state.name} takes no {_SAID[type(command)]}.")


def can_withdraw(state: DecisionState) -> bool:
    """An outcome stands, unless it is that of an auction whose task has not been completed."""
    if state.phase != "decided":
        return state.phase != "withdrawn"
    has_task = isinstance(state.opening, AuctionOpened) and state.opening.task is not None
    return has_task and not (state.award and state.award.completed)


def follow_up(state: DecisionState, now_us: int) -> list[Payload]:
    """Apply these and ask again, until there is nothing."""
    match state.phase, state.opening:
        case "open", VoteOpened() as opening:
            return vote.judge(state, opening, now_us)
        case "open", ConsensusOpened() as opening:
            return consensus.judge(state, opening, now_us)
        case "open", AuctionOpened() as opening:
            return auction.judge(state, opening, now_us)
    return []


def check_same(state: DecisionState, opening: Opening) -> None:
    """Any peer may open a decision, and a step may again, as long as all mean the same."""
    if type(opening) is not type(state.opening):
        raise Conflict(f"Decision {state.id!r} exists, and is of the kind {state.kind!r}. Use another id.")
    ignored = _OPENER | _unknown_to(state.opening, opening)
    ours, theirs = (each.model_dump(exclude=ignored) for each in (opening, state.opening))
    if differing := [name for name in ours if not same_value(ours[name], theirs[name])]:
        advice = "For a rival, call `propose` on it" if differing == ["proposal"] else "Use another id"
        raise Conflict(f"The {state.name} exists, and differs in {' and '.join(differing)}. {advice}.")


def _unknown_to(stored: Opening, opening: Opening) -> set[str]:
    """The settings that a vote of schema 1 could not have, and that the step which opened it may now give."""
    if not (isinstance(stored, VoteOpened) and isinstance(opening, VoteOpened) and stored.unchecked):
        return set()
    unknown = {"unchecked", "choices"}
    if stored.tie_voter is not None and stored.tie_choice is not None:
        # Its tie-breaker was both, so either is the same.
        unknown.add("tie_choice" if opening.tie_choice is None else "tie_voter")
    return unknown
