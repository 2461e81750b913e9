"""This module defines the state of a vote, consensus or auction, and how each event changes that state."""

from dataclasses import dataclass, field
from typing import Any, Literal

from orchestrator.durations import micros
from orchestrator.events import decisions as events
from orchestrator.events.decisions import DecidedBy, DecisionKind, DecisionOpening, UndecidedReason
from orchestrator.events.types import Payload
from orchestrator.text import name_with_actor

Phase = Literal["open", "decided", "escalated", "withdrawn"]
How = DecidedBy | UndecidedReason | Literal["override", "resolved", "withdrawn"]

_KINDS: dict[type, DecisionKind] = {
    events.VoteOpened: "vote",
    events.ConsensusOpened: "consensus",
    events.AuctionOpened: "auction",
}


@dataclass(slots=True)
class Award:
    """An `Award` tracks the standalone task that an auction has given to its winner."""

    bidder: str
    run: str
    accepted: bool = False
    ended: bool = False
    completed: bool = False


@dataclass(slots=True, eq=False)
class DecisionState:
    """A `DecisionState` is the state of one vote, consensus or auction, derived from its events."""

    id: str
    opening: DecisionOpening
    opened_us: int
    deadline_us: int
    version: int = 1
    phase: Phase = "open"
    # When the decision entered its phase. `nominal_since_us` is the time at which it would have done so if
    # its deadline had not been noticed late.
    since_us: int = 0
    nominal_since_us: int = 0
    # An auction's rounds are counted as terms. An operator's retry starts a new set at `first_term`.
    term: int = 1
    first_term: int = 1
    proposals: list[Any] = field(default_factory=list)
    # Ballots and bids are keyed by term and name, and each is kept with its time.
    ballots: dict[tuple[int, str], tuple[events.BallotCast, int]] = field(default_factory=dict)
    bids: dict[tuple[int, str], tuple[events.BidEntered, int]] = field(default_factory=dict)
    # The actor of each ballot or bid. For a client of the server, that is the client's token.
    actors: dict[tuple[int, str], str | None] = field(default_factory=dict)
    choice: Any = None
    how: How | None = None
    why: str = ""
    escalation: int | None = None
    overridden_by: str | None = None
    # This describes the first step that has read an outcome, for messages.
    read_by: str | None = None
    award: Award | None = None
    awards: int = 0
    withdrawn_while_open: bool = False
    # The bidders who have won in this round and then lost the award.
    former_winners: set[str] = field(default_factory=set)

    @property
    def kind(self) -> DecisionKind:
        return _KINDS[type(self.opening)]

    @property
    def name(self) -> str:
        """The kind and id of the vote, consensus or auction, such as `vote 'budget'`, for messages."""
        return f"{self.kind} {self.id!r}"

    @property
    def due_us(self) -> int | None:
        """The next deadline of the vote, consensus or auction, or None if only a command can change it."""
        if self.phase == "open":
            return self.deadline_us
        return self.deadline_us if self.award and not (self.award.accepted or self.award.ended) else None

    @property
    def ends_waits(self) -> bool:
        """Whether the vote, consensus or auction is decided or withdrawn, which wakes the waiting steps.

        While it is escalated to an operator, they keep waiting.
        """
        return self.phase in ("decided", "withdrawn")

    @property
    def is_unread(self) -> bool:
        return self.phase == "decided" and self.read_by is None

    def is_due(self, now_us: int) -> bool:
        return self.due_us is not None and self.due_us <= now_us

    def has_terms_left(self, max_terms: int) -> bool:
        return self.term - self.first_term + 1 < max_terms

    def current_ballots(self) -> dict[str, events.BallotCast]:
        """Returns the ballots of the current round of voting, by voter."""
        return {voter: ballot for (term, voter), (ballot, _) in self.ballots.items() if term == self.term}

    def current_bids(self) -> dict[str, events.BidEntered]:
        """Returns the bids of the current round, by bidder."""
        return {bidder: bid for (term, bidder), (bid, _) in self.bids.items() if term == self.term}


def opened(decision_id: str, opening: DecisionOpening, at_us: int) -> DecisionState:
    """Returns the state of a vote, consensus or auction after its first event."""
    state = DecisionState(decision_id, opening, at_us, at_us + micros(opening.timeout), since_us=at_us)
    if isinstance(opening, events.ConsensusOpened):
        state.proposals.append(opening.proposal)
    return state


def evolve(state: DecisionState, event: Payload, at_us: int, actor: str | None = None) -> None:
    """Applies an event to the state, in place. Raises `LookupError` for an event that cannot come next."""
    state.version += 1
    match event:
        case events.ProposalMade():
            state.proposals.append(event.proposal)
        case events.BallotCast():
            state.ballots[event.term, event.voter] = event, at_us
            state.actors[event.term, event.voter] = actor
        case events.BidEntered():
            state.bids[event.term, event.bidder] = event, at_us
            state.actors[event.term, event.bidder] = actor
        case events.TermBegan():
            _begin_term(state, event.seconds, at_us)
        case events.DecisionMade():
            _enter_phase(state, "decided", at_us, event.choice, event.how, event.why)
            state.nominal_since_us = min(at_us, state.deadline_us)
        case events.DecisionEscalated():
            _enter_phase(state, "escalated", at_us, None, event.how, event.why)
            state.escalation = state.version
        case events.DecisionResolved(action="retry"):
            _begin_term(state, state.opening.timeout, at_us)
            state.first_term = state.term
        case events.DecisionResolved():
            _enter_phase(
                state,
                "decided",
                at_us,
                event.choice,
                "resolved",
                f"{name_with_actor(event.by, actor)}: {event.reason}",
            )
        case events.DecisionOverridden():
            _enter_phase(
                state,
                "decided",
                at_us,
                event.choice,
                "override",
                f"{name_with_actor(event.by, actor)}: {event.reason}",
            )
            state.overridden_by = event.by
        case events.DecisionWithdrawn():
            state.withdrawn_while_open = state.phase == "open"
            _enter_phase(state, "withdrawn", at_us, None, "withdrawn", event.why)
        case events.OutcomeRead():
            state.read_by = f"step {event.step!r} of run {event.run!r}"
        case _:
            _evolve_award(state, event, at_us)


def _evolve_award(state: DecisionState, event: Payload, at_us: int) -> None:
    match event:
        case events.AwardOffered() if isinstance(state.opening, events.AuctionOpened):
            state.award, state.awards = Award(event.bidder, event.run), state.awards + 1
            state.deadline_us = at_us + micros(state.opening.accept_within)
        case events.AwardAccepted() if state.award:
            state.award.accepted = True
        case events.AwardEnded() if state.award:
            state.award.ended, state.award.completed = True, event.status == "completed"
        case events.AwardLost():
            _enter_phase(state, "open", at_us)
            state.former_winners.add(event.bidder)
            state.deadline_us = at_us
        case _:
            raise LookupError(type(event).__name__)


def _begin_term(state: DecisionState, seconds: float, at_us: int) -> None:
    _enter_phase(state, "open", at_us)
    state.term, state.deadline_us = state.term + 1, at_us + micros(seconds)
    state.former_winners.clear()


def _enter_phase(
    state: DecisionState, phase: Phase, at_us: int, choice: Any = None, how: How | None = None, why: str = ""
) -> None:
    state.phase, state.choice, state.how, state.why = phase, choice, how, why
    state.since_us = state.nominal_since_us = at_us
    state.escalation = state.overridden_by = state.award = None
