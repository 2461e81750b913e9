"""The events of votes, consensus and auctions. Times are in seconds."""

from typing import Any, ClassVar, Literal

from orchestrator.events.types import Action, Outcome, Payload

Kind = Literal["vote", "consensus", "auction"]
Decided = Literal["majority", "tie_breaker", "default", "consensus", "award", "runner_up"]
Undecided = Literal["timeout", "tie", "rejected", "no_bids"]
Offer = bool | int | float | str

# As a default, it sends the decision to a person.
ESCALATE = "escalate"
# `AwardLost.why` starts with this text if the winner declined the award.
DECLINED = "It declined"


class DecisionOpening(Payload):
    """A decision's first event. `run` and `step` are those that opened it, if a step did."""

    timeout: float
    authorities: list[str] = []
    subject: Any = None
    run: str | None = None
    step: str | None = None


class VoteOpened(DecisionOpening):
    """The choice with the most weight wins. Without one in time, `default` does, unless it is "escalate".

    A tie goes to the ballot of `tie_voter`, or without such a ballot to `tie_choice`. A ballot must be among
    `choices`, if there are any. `unchecked` marks a vote of schema 1, which takes any ballot as it is spelt.
    """

    schema_version: ClassVar[int] = 2

    voters: dict[str, float]
    default: Any
    choices: list[Any] = []
    tie_voter: str | None = None
    tie_choice: Any = None
    unchecked: bool = False


class ConsensusOpened(DecisionOpening):
    """A proposal is committed by more than half of the members, in one of at most `terms` terms."""

    members: list[str]
    proposal: Any
    terms: int


class AuctionOpened(DecisionOpening):
    """The lowest bid that meets `require` wins, or the highest sum of its figures times those of `score`.

    With `task`, the winner is given a lone task of that name, and must claim it within `accept_within`.
    """

    rounds: int
    default: str | None
    require: dict[str, Offer] = {}
    score: dict[str, float] = {}
    bidders: list[str] = []
    task: str | None = None
    queue: str = "default"
    accept_within: float = 0


class ProposalMade(Payload):
    """A member puts up a rival proposal. Proposals are numbered from 0, which is the one that opened."""

    by: str
    proposal: Any
    reason: str = ""


class BallotCast(Payload):
    """In a consensus, `choice` is true, for the proposal of that number, or false, for none."""

    voter: str
    choice: Any
    reason: str = ""
    term: int = 1
    proposal: int = 0


class BidEntered(Payload):
    """A bidder's one bid of this round, which `term` counts."""

    bidder: str
    cost: int | float
    offers: dict[str, Offer] = {}
    reason: str = ""
    term: int = 1


class TermBegan(Payload):
    """The last term or round gave no outcome, so all may vote or bid anew, for `seconds`."""

    term: int
    seconds: float
    why: str


class DecisionMade(Payload):
    """The outcome, by the decision's own rule."""

    choice: Any
    how: Decided
    why: str


class DecisionEscalated(Payload):
    """The decision's own rule gives no outcome, so it waits for a person."""

    how: Undecided
    why: str


class DecisionResolved(Payload):
    """A person has answered the DecisionEscalated of version `escalation`. A retry begins a new term."""

    escalation: int
    action: Action
    by: str
    reason: str
    choice: Any = None


class DecisionOverridden(Payload):
    """An authority sets the outcome, whatever it was."""

    by: str
    choice: Any
    reason: str


class DecisionWithdrawn(Payload):
    """The task that opened it is cancelled or undone. It has no outcome, and a winner's task is cancelled."""

    why: str


class OutcomeRead(Payload):
    """A step has read the outcome, so nobody can override it."""

    run: str
    step: str


class AwardOffered(Payload):
    """The lone task `run` is pinned to the winner."""

    bidder: str
    run: str


class AwardAccepted(Payload):
    """The winner has claimed its task, so nobody can override the award."""

    bidder: str


class AwardLost(Payload):
    """The winner has declined, failed or died. Its task is cancelled, and the runner-up is next."""

    bidder: str
    why: str


class AwardEnded(Payload):
    """The winner's task has completed, or a person has ended it. The award passes no further."""

    bidder: str
    status: Outcome
