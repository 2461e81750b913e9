"""The checks and the phrases that every kind of decision uses.

MERGED: What can be said to a decision. A `term`, if given, is the one that the sender read.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any, TypeVar

from orchestrator.coordination.decisions.state import DecisionState
from orchestrator.durations import in_words
from orchestrator.errors import Conflict, Refused, nearest
from orchestrator.events import decisions
from orchestrator.events.decisions import Offer
from orchestrator.events.types import Payload
from orchestrator.limits import storable
from orchestrator.rules.commands import ResolveEscalation
from orchestrator.rules.derived_keys import same_value


@dataclass(frozen=True, slots=True)
class CastBallot:
    """In a consensus, `proposal` is the one that a yes is for: by default the first."""

    voter: str
    choice: Any
    reason: str = ""
    proposal: Any = None
    term: int | None = None


@dataclass(frozen=True, slots=True)
class MakeProposal:
    by: str
    proposal: Any
    reason: str = ""


@dataclass(frozen=True, slots=True)
class PlaceBid:
    bidder: str
    cost: int | float
    offers: dict[str, Offer]
    reason: str = ""


@dataclass(frozen=True, slots=True)
class DeclineAuction:
    bidder: str
    reason: str = ""


@dataclass(frozen=True, slots=True)
class OverrideOutcome:
    by: str
    choice: Any
    reason: str
    expected_version: int | None = None


@dataclass(frozen=True, slots=True)
class ReadOutcome:
    """A step is about to learn how it stands."""

    run: str
    step: str


@dataclass(frozen=True, slots=True)
class WithdrawDecision:
    """The task that opened it is cancelled or undone."""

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


T = TypeVar("T")

_MAX_SHOWN_CHARS = 80
_MAX_NAMED = 5
_LATE = "_orchestrator_late"


def late(message: str) -> Refused:
    """Refuses a ballot, bid or proposal whose only fault is that its term or its decision has closed."""
    refusal = Refused(message)
    setattr(refusal, _LATE, True)
    return refusal


def is_late(error: BaseException | None) -> bool:
    return hasattr(error, _LATE)


@lru_cache(maxsize=1_024, typed=True)
def exactly(figure: decisions.Offer) -> Fraction:
    """As it was written, so that 0.1 and 0.2 tie with 0.3, in any order."""
    return Fraction(repr(figure) if isinstance(figure, float) else figure)


def shown(value: Any) -> str:
    return storable(repr(value), _MAX_SHOWN_CHARS)


def listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(map(shown, [*names][:_MAX_NAMED])) + more


def out_of_time(state: DecisionState, silent: Collection[str]) -> str:
    return f"Nothing was heard from {listed(silent)} within {in_words(state.opening.timeout)}."


def require_party(state: DecisionState, name: str, parties: Collection[str], role: str) -> None:
    if name not in parties:
        known = nearest(name, parties) or (f" They are {listed(parties)}." if parties else " It has none.")
        raise Refused(f"{name!r} is not one of the {role} of {state.name}.{known}")


def require_open(state: DecisionState, what: str) -> None:
    if state.phase != "open":
        raise late(f"{what} is late: {state.name} is closed, and is {state.phase}.")


def check_version(state: DecisionState, expected: int | None) -> None:
    if expected not in (None, state.version):
        raise Conflict(f"The {state.name} is at version {state.version}, not {expected}. Read it again.")


def repeatable(
    state: DecisionState, said: Mapping[tuple[int, str], tuple[T, int]], term: int, name: str
) -> list[T]:
    """What this party has said in that term, or after the close in any."""
    terms = [term] if state.phase == "open" else range(1, state.term + 1)
    return [said[each, name][0] for each in terms if (each, name) in said]


def ballot(state: DecisionState, command: CastBallot, proposal: int = 0) -> list[Payload]:
    """One for each voter and term. The same again changes nothing, even after the close."""
    voter, term = command.voter, command.term or state.term
    for earlier in repeatable(state, state.ballots, term, voter):
        if same_value(earlier.choice, command.choice) and earlier.proposal == proposal:
            return []
    if (term, voter) in state.ballots:
        raise Refused(f"{voter!r} has cast another ballot in {state.name}, and a ballot cannot be changed.")
    require_open(state, f"The ballot of {voter!r}")
    if term != state.term:
        raise (late if term < state.term else Refused)(
            f"The ballot of {voter!r} is for term {term}, but {state.name} is in term {state.term}."
        )
    return [
        decisions.BallotCast(
            voter=voter, choice=command.choice, reason=command.reason, term=term, proposal=proposal
        )
    ]


def by_default(default: Any, how: decisions.Undecided, why: str) -> Payload:
    if default == decisions.ESCALATE:
        return decisions.DecisionEscalated(how=how, why=why)
    return decisions.DecisionMade(choice=default, how="default", why=why)
