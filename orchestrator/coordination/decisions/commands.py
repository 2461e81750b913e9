"""This module defines the commands for a vote, consensus or auction, and the checks that all three share."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any, TypeVar

from orchestrator.coordination.decisions.state import DecisionState
from orchestrator.durations import in_words
from orchestrator.errors import Conflict, Refused, did_you_mean
from orchestrator.events import decisions
from orchestrator.events.decisions import Offer
from orchestrator.events.descriptions import list_names
from orchestrator.events.types import Payload
from orchestrator.rules.escalations import ResolveEscalation
from orchestrator.rules.seeds_and_hashes import same_value

T = TypeVar("T")

# This attribute marks the `Refused` errors that `late_refusal` creates.
_LATE = "_orchestrator_late"


@dataclass(frozen=True, slots=True)
class CastBallot:
    """This command casts one voter's ballot in a vote or a consensus.

    In a consensus, `proposal` is the proposal that a yes is for, and defaults to the first. `term`, if given,
    is the round of voting that the ballot is meant for.
    """

    voter: str
    choice: Any
    reason: str = ""
    proposal: Any = None
    term: int | None = None


@dataclass(frozen=True, slots=True)
class MakeProposal:
    """This command adds a rival proposal to a consensus."""

    by: str
    proposal: Any
    reason: str = ""


@dataclass(frozen=True, slots=True)
class PlaceBid:
    """This command enters a sealed bid in an auction's current round."""

    bidder: str
    cost: int | float
    offers: dict[str, Offer]
    reason: str = ""


@dataclass(frozen=True, slots=True)
class DeclineAuction:
    """This command makes an auction's winner decline, so that the runner-up wins."""

    bidder: str
    reason: str = ""


@dataclass(frozen=True, slots=True)
class OverrideOutcome:
    """This command sets the outcome of a vote, consensus or auction, for someone entitled to override it."""

    by: str
    choice: Any
    reason: str
    expected_version: int | None = None


@dataclass(frozen=True, slots=True)
class ReadOutcome:
    """This command records that a step has read the outcome of a vote, consensus or auction.

    The outcome can then no longer be overridden.
    """

    run: str
    step: str


@dataclass(frozen=True, slots=True)
class WithdrawDecision:
    """This command ends a vote, consensus or auction when the task that opened it is cancelled or undone."""

    why: str


Command = (
    CastBallot
    | MakeProposal
    | PlaceBid
    | DeclineAuction
    | OverrideOutcome
    | ReadOutcome
    | ResolveEscalation
    | WithdrawDecision
)


def late_refusal(message: str) -> Refused:
    """Returns the error for a valid ballot, bid or proposal that arrives after its round has closed."""
    refusal = Refused(message)
    setattr(refusal, _LATE, True)
    return refusal


def is_late(error: BaseException | None) -> bool:
    """Returns whether an error says only that a ballot, bid or proposal came too late."""
    return hasattr(error, _LATE)


@lru_cache(maxsize=1_024, typed=True)
def as_fraction(number: decisions.Offer) -> Fraction:
    """Returns a number as the exact fraction that its decimal digits spell.

    Sums of weights then have no rounding error, so 0.1 plus 0.2 ties with 0.3.
    """
    return Fraction(repr(number) if isinstance(number, float) else number)


def timeout_reason(state: DecisionState, silent: Collection[str]) -> str:
    """Returns the reason to record when a vote or consensus times out waiting for the `silent` voters."""
    return f"Nothing was heard from {list_names(silent)} within {in_words(state.opening.timeout)}."


def require_party(state: DecisionState, name: str, parties: Collection[str], role: str) -> None:
    """Raises `Refused` unless `name` is among `parties`, the participants in a vote, consensus or auction.

    `role` is the error's word for them, such as "voters".
    """
    if name not in parties:
        known = did_you_mean(name, parties) or (
            f" They are {list_names(parties)}." if parties else " It has none."
        )
        raise Refused(f"{name!r} is not one of the {role} of {state.name}.{known}")


def require_open(state: DecisionState, what: str) -> None:
    """Refuses a ballot, bid or proposal as late unless its vote, consensus or auction is open."""
    if state.phase != "open":
        raise late_refusal(f"{what} is late: {state.name} is closed, and is {state.phase}.")


def check_version(state: DecisionState, expected: int | None) -> None:
    """Raises `Conflict` if `expected` is given and the vote, consensus or auction is at another version."""
    if expected not in (None, state.version):
        raise Conflict(f"The {state.name} is at version {state.version}, not {expected}. Read it again.")


def earlier_entries(
    state: DecisionState, entries: Mapping[tuple[int, str], tuple[T, int]], term: int, name: str
) -> list[T]:
    """Returns the earlier ballots or bids of the participant `name` that a new one may be repeating.

    Those are the entries of the round `term`, or of every round once the voting or bidding has closed.
    """
    terms = [term] if state.phase == "open" else range(1, state.term + 1)
    return [entries[each, name][0] for each in terms if (each, name) in entries]


def ballot_events(state: DecisionState, command: CastBallot, proposal: int = 0) -> list[Payload]:
    """Returns the event that records a ballot. Each voter has one ballot in each round of voting.

    Repeating a ballot returns no event, even after the voting has closed.
    """
    voter, term = command.voter, command.term or state.term
    for earlier in earlier_entries(state, state.ballots, term, voter):
        if same_value(earlier.choice, command.choice) and earlier.proposal == proposal:
            return []
    if (term, voter) in state.ballots:
        raise Refused(f"{voter!r} has cast another ballot in {state.name}, and a ballot cannot be changed.")
    require_open(state, f"The ballot of {voter!r}")
    if term != state.term:
        raise (late_refusal if term < state.term else Refused)(
            f"The ballot of {voter!r} is for term {term}, but {state.name} is in term {state.term}."
        )
    return [
        decisions.BallotCast(
            voter=voter, choice=command.choice, reason=command.reason, term=term, proposal=proposal
        )
    ]


def default_outcome(default: Any, how: decisions.UndecidedReason, why: str) -> Payload:
    """Returns the event for a vote or auction without a winner.

    The event makes `default` the outcome, or escalates to an operator if `default` says so.
    """
    if default == decisions.ESCALATE:
        return decisions.DecisionEscalated(how=how, why=why)
    return decisions.DecisionMade(choice=default, how="default", why=why)
