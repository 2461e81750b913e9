"""This module holds the pure rules of an auction, and of the task that the auction gives its winner.

The best sealed bid that meets the requirements wins. Among equal bids, the first name in sort order wins.
"""

from fractions import Fraction

from orchestrator.coordination.decisions import commands as decision_commands
from orchestrator.coordination.decisions.commands import DeclineAuction, PlaceBid, as_fraction
from orchestrator.coordination.decisions.state import Award, DecisionState
from orchestrator.durations import in_words
from orchestrator.errors import InvalidInput, LimitExceeded, Refused
from orchestrator.events.decisions import (
    DECLINED,
    ESCALATE,
    AuctionOpened,
    AwardAccepted,
    AwardEnded,
    AwardLost,
    BidEntered,
    DecisionMade,
    Offer,
    TermBegan,
)
from orchestrator.events.descriptions import show_choice
from orchestrator.events.types import Payload
from orchestrator.limits import MAX_PARTIES, check_index_entry
from orchestrator.rules.lanes import Lane, write_lane
from orchestrator.rules.state import RunState


def changed_bid_refusal(state: DecisionState, bidder: str) -> Refused:
    """Returns the error for a bidder who sends a second, different bid in one round."""
    return Refused(f"{bidder!r} has made another bid in {state.name}, and a sealed bid cannot be changed.")


def bid(state: DecisionState, auction: AuctionOpened, command: PlaceBid) -> list[Payload]:
    """Returns the event that records a bid. A bid that misses the requirements is recorded too, and loses."""
    bidder, entered = command.bidder, state.current_bids()
    if auction.bidders:
        decision_commands.require_party(state, bidder, auction.bidders, "bidders")
    for earlier in decision_commands.earlier_entries(state, state.bids, state.term, bidder):
        if is_same_bid(earlier, command):
            return []
    if bidder in entered:
        raise changed_bid_refusal(state, bidder)
    decision_commands.require_open(state, f"The bid of {bidder!r}")
    for name, offer in command.offers.items():
        if isinstance(offer, str) and (
            name in auction.score or not isinstance(auction.require.get(name, ""), str)
        ):
            raise InvalidInput(
                f"In {state.name}, {name!r} is not text, but {bidder!r} offers {show_choice(offer)}."
            )
    check_winner(auction, bidder)
    if len(entered) >= MAX_PARTIES:
        raise LimitExceeded(f"The {state.name} has {MAX_PARTIES:,} bids, which is the limit.")
    return [
        BidEntered(
            bidder=bidder, cost=command.cost, offers=command.offers, reason=command.reason, term=state.term
        )
    ]


def is_same_bid(entered: BidEntered, command: PlaceBid) -> bool:
    """Returns whether a command repeats a recorded bid. The reason may differ."""
    return (entered.bidder, entered.cost, entered.offers) == (command.bidder, command.cost, command.offers)


def round_of(state: DecisionState, command: PlaceBid) -> int | None:
    """Returns the latest auction round that recorded this bid, or None if the bid came too late for any."""
    return max((each.term for each, _ in state.bids.values() if is_same_bid(each, command)), default=None)


def decline(state: DecisionState, auction: AuctionOpened, command: DeclineAuction) -> list[Payload]:
    """Returns the event with which an auction's winner declines, or none if it is no longer the winner."""
    bidder = command.bidder
    if state.phase != "decided" or state.choice != bidder:
        if bidder in state.former_winners:
            return []
        raise Refused(f"{bidder!r} does not hold the award of {state.name}, so cannot decline it.")
    if state.award and state.award.ended:
        raise Refused(f"The task that {bidder!r} won in {state.name} has ended, so cannot be declined.")
    return [
        AwardLost(bidder=bidder, why=f"{DECLINED}: {command.reason}" if command.reason else f"{DECLINED}.")
    ]


def try_close(state: DecisionState, auction: AuctionOpened, now_us: int) -> list[Payload]:
    """Returns the event that ends an auction's round, if the round is over.

    The event names a winner, begins another round, or applies the auction's default outcome.
    """
    entered = state.current_bids()
    if not (state.is_due(now_us) or state.former_winners or len(entered) == len(auction.bidders) > 0):
        return []
    qualified = [
        each
        for each in entered.values()
        if each.bidder not in state.former_winners and not shortfall(auction, each)
    ]
    if qualified:
        best = min(qualified, key=lambda each: (-_score(auction, each), each.bidder))
        measure = "best score" if auction.score else "lowest cost"
        why = f"At a cost of {best.cost}, it has the {measure} of the {len(qualified):,} that qualify."
        return [
            DecisionMade(choice=best.bidder, how="runner_up" if state.former_winners else "award", why=why)
        ]
    why = "No bid is left that qualifies." if entered else "Nobody has bid."
    if state.has_terms_left(auction.rounds):
        # A round begins at the previous round's deadline, however late that deadline is noticed.
        seconds = auction.timeout - max(now_us - state.deadline_us, 0) / 1e6
        return [TermBegan(term=state.term + 1, seconds=seconds, why=why)]
    return [
        decision_commands.default_outcome(
            ESCALATE if auction.default in state.former_winners else auction.default, "no_bids", why
        )
    ]


def check_winner(auction: AuctionOpened, name: str) -> None:
    """Checks that the auction's task could be reserved for this bidder, whose name must fit in an index.

    This is checked in advance, because closing the auction must not fail.
    """
    if auction.task is not None:
        check_index_entry(
            write_lane(Lane(auction.queue, pin=name)), "The names of a bidder and of the task's queue"
        )


def shortfall(auction: AuctionOpened, bid: BidEntered) -> str | None:
    """Returns why a bid does not meet the auction's requirements, or None if it meets them."""
    for name in (*auction.require, *auction.score):
        if name != "cost" and name not in bid.offers:
            return f"it offers no {name!r}"
    for name, least in auction.require.items():
        if not _meets(bid.offers[name], least):
            return f"{name!r} is required to be {show_choice(least)}"
    return None


def _meets(offer: Offer, least: Offer) -> bool:
    if isinstance(offer, str) or isinstance(least, str | bool):
        return offer == least
    return offer >= least


def _score(auction: AuctionOpened, bid: BidEntered) -> Fraction:
    numbers, factors = {**bid.offers, "cost": bid.cost}, auction.score or {"cost": -1}
    return sum(
        (as_fraction(factor) * as_fraction(numbers[name]) for name, factor in factors.items()), Fraction()
    )


def follow_award(
    state: DecisionState, auction: AuctionOpened, award: Award, run: RunState, now_us: int
) -> list[Payload]:
    """Returns the event that records what has become of the task given to an auction's winner.

    `run` is the state of that task's run. The task has one attempt, so the run is undone when the winner
    fails or dies.
    """
    [task], bidder = run.tasks.values(), award.bidder
    if task.starts and not award.accepted:
        return [AwardAccepted(bidder=bidder)]
    if run.undo_outcome == "compensated" and run.error is not None:
        return [AwardLost(bidder=bidder, why=f"Its task failed: {run.error}")]
    if run.ended_us is not None:
        return [AwardEnded(bidder=bidder, status=run.outcome)]
    if task.phase == "ready" and task.fence:
        return [AwardLost(bidder=bidder, why="It handed its task back.")]
    if state.is_due(now_us):
        why = f"It did not claim its task within {in_words(auction.accept_within)}."
        return [AwardLost(bidder=bidder, why=why)]
    return []
