"""This module is the entry point to the pure rules of votes, consensus and auctions.

It also has the rules that all three share. `decide` returns the events that a command causes.
`follow_up_decision` returns the events that follow from the ballots and bids so far, and from the passing of
time.
"""

from typing import Any

from orchestrator.coordination.decisions import auction, consensus, vote
from orchestrator.coordination.decisions import commands as decision_commands
from orchestrator.coordination.decisions.auction import check_winner
from orchestrator.coordination.decisions.commands import (
    CastBallot,
    Command,
    DeclineAuction,
    MakeProposal,
    OverrideOutcome,
    PlaceBid,
    ReadOutcome,
    WithdrawDecision,
)
from orchestrator.coordination.decisions.state import DecisionState
from orchestrator.errors import Conflict, InvalidInput, NotFound, Refused
from orchestrator.events.decisions import (
    ESCALATE,
    AuctionOpened,
    ConsensusOpened,
    DecisionOpening,
    DecisionOverridden,
    DecisionResolved,
    DecisionWithdrawn,
    OutcomeRead,
    VoteOpened,
)
from orchestrator.events.types import Action, Payload
from orchestrator.limits import check_name
from orchestrator.rules.escalations import ResolveEscalation
from orchestrator.rules.seeds_and_hashes import same_value

# The actions with which an operator can resolve an escalated decision.
ALLOWED_RESOLUTIONS: tuple[Action, ...] = ("retry", "complete", "skip", "abandon")
_OPENER_FIELDS = {"run", "step"}
_COMMAND_NOUNS: dict[type, str] = {
    CastBallot: "ballot",
    MakeProposal: "proposal",
    PlaceBid: "bid",
    DeclineAuction: "declining of an award",
}


def decide(state: DecisionState, command: Command) -> list[Payload]:
    """Returns the events that a command causes in a vote, consensus or auction, or raises its refusal.

    Call this only when `follow_up_decision` returns nothing, so that a deadline takes effect before any
    command that arrives after the deadline.
    """
    match state.opening, command:
        case VoteOpened() as opening, CastBallot(proposal=None):
            return vote.cast(state, opening, command)
        case VoteOpened(), CastBallot():
            raise Refused(f"The {state.name} has no proposals. Give the choice alone.")
        case ConsensusOpened() as opening, CastBallot():
            return consensus.cast(state, opening, command)
        case ConsensusOpened() as opening, MakeProposal():
            return consensus.propose(state, opening, command)
        case AuctionOpened() as opening, PlaceBid():
            return auction.bid(state, opening, command)
        case AuctionOpened() as opening, DeclineAuction():
            return auction.decline(state, opening, command)
        case _, OverrideOutcome():
            return override(state, command)
        case _, ReadOutcome():
            return read(state, command)
        case _, ResolveEscalation():
            return resolve(state, command)
        case _, WithdrawDecision():
            return [DecisionWithdrawn(why=command.why)] if can_withdraw(state) else []
    raise Refused(f"The {state.name} takes no {_COMMAND_NOUNS[type(command)]}.")


def can_withdraw(state: DecisionState) -> bool:
    """Returns whether a vote, consensus or auction can still be withdrawn.

    A decided outcome is final, except in an auction whose winner has a task and has not completed that task.
    """
    if state.phase != "decided":
        return state.phase != "withdrawn"
    has_task = isinstance(state.opening, AuctionOpened) and state.opening.task is not None
    return has_task and not (state.award and state.award.completed)


def override(state: DecisionState, command: OverrideOutcome) -> list[Payload]:
    """Returns the event that overrides the outcome of a vote, consensus or auction, or none for a repeat."""
    by, ranks, last = command.by, state.opening.authorities, state.overridden_by
    decision_commands.require_party(state, by, ranks, "authorities")
    choice = _checked_choice(state, command.choice)
    if by == last and same_value(state.choice, choice):
        return []
    decision_commands.check_version(state, command.expected_version)
    refusal = f"{by!r} cannot override {state.name}"
    if state.phase == "withdrawn":
        raise Refused(f"{refusal}: it is withdrawn. {state.why}")
    if last is not None and ranks.index(last) < ranks.index(by):
        raise Refused(f"{refusal}: {last!r} has, and is of higher rank.")
    if state.read_by is not None:
        raise Refused(f"{refusal}: its outcome has been read by {state.read_by}.")
    if state.award and state.award.accepted:
        raise Refused(f"{refusal}: its winner {state.award.bidder!r} has claimed the task.")
    if isinstance(state.opening, AuctionOpened):
        decision_commands.require_party(state, choice, _bidders(state, state.opening), "bidders")
    return [DecisionOverridden(by=by, choice=choice, reason=command.reason)]


def read(state: DecisionState, command: ReadOutcome) -> list[Payload]:
    """Returns the event that records a step's read of the outcome of a vote, consensus or auction.

    Only the first read gets an event.
    """
    return [OutcomeRead(run=command.run, step=command.step)] if state.is_unread else []


def resolve(state: DecisionState, command: ResolveEscalation) -> list[Payload]:
    """Returns the event with which an operator settles a vote, consensus or auction that has escalated."""
    decision_commands.check_version(state, command.expected_version)
    if command.escalation > state.version:
        raise NotFound(f"The {state.name} has no escalation {command.escalation}.")
    if command.escalation != state.escalation:
        raise Refused(f"Escalation {command.escalation} of {state.name} is not open. List them again.")
    if command.action not in ALLOWED_RESOLUTIONS:
        raise Refused(
            f"The action {command.action!r} is not allowed in {state.name}: a decision has nothing to undo. "
            f"The allowed actions are: {', '.join(ALLOWED_RESOLUTIONS)}."
        )
    choice = command.result
    if command.action == "complete" and choice is None:
        if not state.proposals:
            raise InvalidInput(f"To complete {state.name}, give its choice as the result.")
        choice = True
    return [
        DecisionResolved(
            escalation=command.escalation,
            action=command.action,
            by=command.by,
            reason=command.reason,
            choice=_checked_choice(state, choice),
        )
    ]


def _checked_choice(state: DecisionState, choice: Any) -> Any:
    """Checks an outcome that someone imposes on a vote, consensus or auction, and returns what to record.

    The outcome comes from an override, or from an operator who resolves an escalation.
    """
    if state.proposals and choice is True and not any(each is True for each in state.proposals):
        # True means yes to the proposal, as it does in a member's ballot.
        if len(state.proposals) > 1:
            raise InvalidInput(f"The {state.name} has rival proposals. Give the one that is chosen.")
        return state.proposals[0]
    if choice is None:
        return None
    what = f"The choice of {state.name}"
    match state.opening:
        case AuctionOpened() as auction:
            check_winner(auction, check_name(choice, f"{what}, a bidder's name,"))
            vote.refuse_respelling(choice, _bidders(state, auction), what)
        case VoteOpened() as opening:
            if choice == ESCALATE or not same_value(choice, opening.default):
                vote.check_choice(state, opening, choice, what)
        case _:
            vote.refuse_respelling(choice, state.proposals, what)
    return choice


def _bidders(state: DecisionState, auction: AuctionOpened) -> list[str]:
    """Returns everyone in an auction: invited bidders, anyone else who has bid, and whoever wins if nobody
    bids.
    """
    default = [] if auction.default is None or auction.default == ESCALATE else [auction.default]
    return list(dict.fromkeys([*auction.bidders, *(bidder for _, bidder in state.bids), *default]))


def follow_up_decision(state: DecisionState, now_us: int) -> list[Payload]:
    """Returns the events, if any are due, that close a vote, consensus or auction or begin its next round.

    Apply them and call again, until no events are returned.
    """
    match state.phase, state.opening:
        case "open", VoteOpened() as opening:
            return vote.try_close(state, opening, now_us)
        case "open", ConsensusOpened() as opening:
            return consensus.try_close(state, opening, now_us)
        case "open", AuctionOpened() as opening:
            return auction.try_close(state, opening, now_us)
    return []


def check_same(state: DecisionState, opening: DecisionOpening) -> None:
    """Raises `Conflict` unless `opening` has the same settings as the existing vote, consensus or auction.

    Any participant may open it, and a step may open it again, as long as all give the same settings.
    """
    if type(opening) is not type(state.opening):
        raise Conflict(f"Decision {state.id!r} exists, and is of the kind {state.kind!r}. Use another id.")
    ignored = _OPENER_FIELDS | _settings_unknown_to(state.opening, opening)
    ours, theirs = (each.model_dump(exclude=ignored) for each in (opening, state.opening))
    if differing := [name for name in ours if not same_value(ours[name], theirs[name])]:
        advice = "For a rival, call `propose` on it" if differing == ["proposal"] else "Use another id"
        raise Conflict(f"The {state.name} exists, and differs in {' and '.join(differing)}. {advice}.")


def _settings_unknown_to(stored: DecisionOpening, opening: DecisionOpening) -> set[str]:
    """Returns the settings to ignore when a vote that was stored in an older format is opened again.

    Version 1 of the event's schema lacked these settings, but a step may now give them.
    """
    if not (isinstance(stored, VoteOpened) and isinstance(opening, VoteOpened) and stored.unchecked):
        return set()
    unknown = {"unchecked", "choices"}
    if stored.tie_voter is not None and stored.tie_choice is not None:
        # Schema 1 used one tie-breaker as both a voter and a choice, so giving either matches.
        unknown.add("tie_choice" if opening.tie_choice is None else "tie_voter")
    return unknown
