"""What can be said to a decision. A `term`, if given, is the one that the sender read."""

from dataclasses import dataclass
from typing import Any

from orchestrator.events.decisions import Offer
from orchestrator.rules.commands import Resolve


@dataclass(frozen=True, slots=True)
class Cast:
    """In a consensus, `proposal` is the one that a yes is for: by default the first."""

    voter: str
    choice: Any
    reason: str = ""
    proposal: Any = None
    term: int | None = None


@dataclass(frozen=True, slots=True)
class Propose:
    by: str
    proposal: Any
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Bid:
    bidder: str
    cost: int | float
    offers: dict[str, Offer]
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Decline:
    bidder: str
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Override:
    by: str
    choice: Any
    reason: str
    expected_version: int | None = None


@dataclass(frozen=True, slots=True)
class Read:
    """A step is about to learn how it stands."""

    run: str
    step: str


@dataclass(frozen=True, slots=True)
class Withdraw:
    """The task that opened it is cancelled or undone."""

    why: str


Command = Cast | Propose | Bid | Decline | Override | Read | Resolve | Withdraw
