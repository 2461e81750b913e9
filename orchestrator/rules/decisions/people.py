"""An authority's override, and a person's answer to an escalated decision."""

from typing import Any

from orchestrator.errors import InvalidInput, NotFound, Refused
from orchestrator.events.decisions import (
    ESCALATE,
    AuctionOpened,
    DecisionOverridden,
    DecisionResolved,
    OutcomeRead,
    VoteOpened,
)
from orchestrator.events.types import Action, Payload
from orchestrator.limits import check_name
from orchestrator.rules.commands import Resolve
from orchestrator.rules.decisions import basics, spelling, vote
from orchestrator.rules.decisions.auction import check_winner
from orchestrator.rules.decisions.commands import Override, Read
from orchestrator.rules.decisions.state import DecisionState
from orchestrator.rules.keys import same_value

OPEN_ACTIONS: tuple[Action, ...] = ("retry", "complete", "skip", "abandon")


def override(state: DecisionState, command: Override) -> list[Payload]:
    by, ranks, last = command.by, state.opening.authorities, state.overridden_by
    basics.require_party(state, by, ranks, "authorities")
    choice = _fit(state, command.choice)
    if by == last and same_value(state.choice, choice):
        return []
    basics.check_version(state, command.expected_version)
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
        basics.require_party(state, choice, _bidders(state, state.opening), "bidders")
    return [DecisionOverridden(by=by, choice=choice, reason=command.reason)]


def read(state: DecisionState, command: Read) -> list[Payload]:
    return [OutcomeRead(run=command.run, step=command.step)] if state.is_unread else []


def resolve(state: DecisionState, command: Resolve) -> list[Payload]:
    basics.check_version(state, command.expected_version)
    if command.escalation > state.version:
        raise NotFound(f"The {state.name} has no escalation {command.escalation}.")
    if command.escalation != state.escalation:
        raise Refused(f"Escalation {command.escalation} of {state.name} is not open. List them again.")
    if command.action not in OPEN_ACTIONS:
        raise Refused(
            f"The action {command.action!r} is not open in {state.name}: a decision has nothing to undo. "
            f"Open are: {', '.join(OPEN_ACTIONS)}."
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
            choice=_fit(state, choice),
        )
    ]


def _fit(state: DecisionState, choice: Any) -> Any:
    if state.proposals and choice is True and not any(each is True for each in state.proposals):
        # As from a member, it means yes.
        if len(state.proposals) > 1:
            raise InvalidInput(f"The {state.name} has rival proposals. Give the one that is chosen.")
        return state.proposals[0]
    if choice is None:
        return None
    what = f"The choice of {state.name}"
    match state.opening:
        case AuctionOpened() as auction:
            check_winner(auction, check_name(choice, f"{what}, a bidder's name,"))
            spelling.check(choice, _bidders(state, auction), what)
        case VoteOpened() as opening:
            if choice == ESCALATE or not same_value(choice, opening.default):
                vote.check_choice(state, opening, choice, what)
        case _:
            spelling.check(choice, state.proposals, what)
    return choice


def _bidders(state: DecisionState, auction: AuctionOpened) -> list[str]:
    """Those who are invited or have bid in any round, and the default winner."""
    default = [] if auction.default is None or auction.default == ESCALATE else [auction.default]
    return list(dict.fromkeys([*auction.bidders, *(bidder for _, bidder in state.bids), *default]))
