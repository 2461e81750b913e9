"""This module defines the event types of votes, consensus decisions and auctions. Times are in seconds."""

from typing import Any, ClassVar, Literal

from orchestrator.events.types import Action, Outcome, Payload

DecisionKind = Literal["vote", "consensus", "auction"]
DecidedBy = Literal["majority", "tie_breaker", "default", "consensus", "award", "runner_up"]
UndecidedReason = Literal["timeout", "tie", "rejected", "no_bids"]
Offer = bool | int | float | str

# If this is a decision's default, then a decision without an outcome is escalated to an operator.
ESCALATE = "escalate"
# `AwardLost.why` starts with this text if the winner declined the award.
DECLINED = "It declined"


class DecisionOpening(Payload):
    """A `DecisionOpening` is the first event of a vote, a consensus or an auction.

    If a step opened it, `run` and `step` identify that step.
    """

    timeout: float
    authorities: list[str] = []
    subject: Any = None
    run: str | None = None
    step: str | None = None


class VoteOpened(DecisionOpening):
    """A vote was opened. The choice with the most weight wins, and `voters` gives each voter's weight.

    If no choice has won within `timeout` seconds, `default` wins, unless it is "escalate". A tie goes to the
    ballot of `tie_voter`, or to `tie_choice` if there is no such ballot. If `choices` is not empty, each
    ballot must be one of them. `unchecked` marks a vote of schema version 1, which accepts any ballot exactly
    as it is spelt.
    """

    schema_version: ClassVar[int] = 2

    voters: dict[str, float]
    default: Any
    choices: list[Any] = []
    tie_voter: str | None = None
    tie_choice: Any = None
    unchecked: bool = False


class ConsensusOpened(DecisionOpening):
    """A consensus decision was opened. A proposal wins when more than half of the `members` vote for it.

    The decision has at most `terms` terms, which are its rounds of voting.
    """

    members: list[str]
    proposal: Any
    terms: int


class AuctionOpened(DecisionOpening):
    """An auction was opened. The lowest bid that meets the requirements in `require` wins.

    If `score` is set, each figure of a bid is multiplied by its weight in `score`, and the highest sum wins
    instead. If `task` is set, the winner gets a standalone task of that name, and must claim it within
    `accept_within` seconds.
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
    """A member of a consensus decision made a rival proposal.

    Proposals are numbered from 0, which is the opening proposal.
    """

    by: str
    proposal: Any
    reason: str = ""


class BallotCast(Payload):
    """A voter cast a ballot.

    In a consensus decision, `choice` is true for a vote for the proposal numbered `proposal`, and false for a
    vote against all proposals.
    """

    voter: str
    choice: Any
    reason: str = ""
    term: int = 1
    proposal: int = 0


class BidEntered(Payload):
    """A bidder made a bid in the round numbered `term`. Each bidder has one bid in each round."""

    bidder: str
    cost: int | float
    offers: dict[str, Offer] = {}
    reason: str = ""
    term: int = 1


class TermBegan(Payload):
    """A round of voting or bidding gave no outcome, so the round numbered `term` began, for `seconds`."""

    term: int
    seconds: float
    why: str


class DecisionMade(Payload):
    """The vote, consensus or auction reached the outcome `choice`, without an operator or an override."""

    choice: Any
    how: DecidedBy
    why: str


class DecisionEscalated(Payload):
    """The vote, consensus or auction reached no outcome, so it waits for an operator."""

    how: UndecidedReason
    why: str


class DecisionResolved(Payload):
    """An operator resolved a vote, consensus or auction that had reached no outcome, with `action`.

    A retry begins a new round. `escalation` is the version of the `DecisionEscalated` event.
    """

    escalation: int
    action: Action
    by: str
    reason: str
    choice: Any = None


class DecisionOverridden(Payload):
    """Someone with the authority to override the vote, consensus or auction set its outcome to `choice`.

    This replaces any earlier outcome.
    """

    by: str
    choice: Any
    reason: str


class DecisionWithdrawn(Payload):
    """The vote, consensus or auction was called off, because the task that opened it was cancelled or undone.

    It has no outcome. If an auction's winner had been given a task, that task is cancelled.
    """

    why: str


class OutcomeRead(Payload):
    """A step read the outcome of the vote, consensus or auction, so it can no longer be overridden."""

    run: str
    step: str


class AwardOffered(Payload):
    """The auction's winner was offered a task that only the winner can claim. `run` is the task's run id."""

    bidder: str
    run: str


class AwardAccepted(Payload):
    """The auction's winner claimed the task that it won, so the outcome can no longer be overridden."""

    bidder: str


class AwardLost(Payload):
    """The auction's winner declined, failed or died. Its task is cancelled, and the runner-up is next."""

    bidder: str
    why: str


class AwardEnded(Payload):
    """The task of the auction's winner completed, or an operator ended it. No other bidder gets the task."""

    bidder: str
    status: Outcome
