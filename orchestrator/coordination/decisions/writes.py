"""The one way through, for a decision: lock, fold, catch up with time, decide, append, project.

MERGED: Gives an auction's winner a lone task, and takes it away again.
"""

import os
from dataclasses import replace

from orchestrator.coordination import wake_ups
from orchestrator.coordination.decisions import auction as decisions_auction
from orchestrator.coordination.decisions.commands import (
    CastBallot,
    Command,
    PlaceBid,
    WithdrawDecision,
    is_late,
)
from orchestrator.coordination.decisions.queries import no_such_decision, unfold
from orchestrator.coordination.decisions.rules import check_same, decide, follow_up_decision
from orchestrator.coordination.decisions.state import Award, DecisionState, evolve, opened
from orchestrator.coordination.decisions.status import status_of
from orchestrator.engine.projector import project_decision
from orchestrator.engine.runs import unused_stream
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Conflict, OrchestratorError
from orchestrator.events.decisions import AuctionOpened, AwardOffered, DecisionOpening
from orchestrator.events.envelope import DECISION_PREFIX, RUN_PREFIX
from orchestrator.events.types import Payload, Source
from orchestrator.rules.commands import CancelRun, StartRun
from orchestrator.saga.program import lone_task
from orchestrator.saga.retry import Retry

# A second attempt is the runner-up's.
_ONCE = Retry(max_attempts=1)


def award_events(transaction: Transaction, state: DecisionState, actor: str) -> list[Payload]:
    auction = state.opening
    if not isinstance(auction, AuctionOpened) or auction.task is None or state.choice is None:
        return []
    if state.award is None:
        graph = lone_task(auction.task, auction.queue, _ONCE, "compensate", (), state.choice).graph
        stream_id = unused_stream(transaction, f"{state.id}:award:{state.awards + 1}")
        start = StartRun(
            auction.task, os.urandom(16).hex(), auction.subject, {}, source=Source(auction=state.id)
        )
        transaction.execute(transaction.get_or_begin(stream_id, graph, actor), start, actor)
        return [AwardOffered(bidder=state.choice, run=stream_id.removeprefix(RUN_PREFIX))]
    if state.award.ended:
        return []
    run = transaction.get(RUN_PREFIX + state.award.run).state
    return decisions_auction.hear(state, auction, state.award, run, transaction.now_us)


def cancel(transaction: Transaction, state: DecisionState, lost: Award, actor: str) -> None:
    stream = transaction.get(RUN_PREFIX + lost.run)
    if stream.state.ended_us is None:
        if state.phase == "withdrawn":
            reason = f"The {state.name} is withdrawn. {state.why}"
        else:
            reason = f"The award of {state.name} has passed from {lost.bidder!r}."
        transaction.execute(stream, CancelRun(reason), actor)


# No one party makes a decision close.
_ACTOR = "decision"


def begin(
    transaction: Transaction, decision_id: str, opening: DecisionOpening, actor: str
) -> OrchestratorError | None:
    """As in `send`, a refusal is returned."""
    if state := settled(transaction, decision_id):
        try:
            check_same(state, opening)
        except Conflict as conflict:
            return _with_status(conflict, state)
        return None
    head = transaction.registers.extend(DECISION_PREFIX + decision_id, opening, actor)
    state = transaction.decisions[decision_id] = opened(decision_id, opening, head.at_us)
    _publish(transaction, state, None)
    return None


def send(
    transaction: Transaction, decision_id: str, command: Command | None, actor: str
) -> OrchestratorError | None:
    """A refusal is returned, not raised, so that the close which made a ballot late is committed."""
    state = settled(transaction, decision_id)
    if state is None:
        return no_such_decision(decision_id)
    try:
        events = [] if command is None else decide(state, command)
        if isinstance(command, PlaceBid) and not events and actor != command.bidder:
            _refuse_guess(state, command.bidder, actor)
    except OrchestratorError as refusal:
        return _with_status(refusal, state)
    if events:
        _apply(transaction, state, events, actor)
    return None


def send_from_step(
    transaction: Transaction, decision_id: str, command: Command, actor: str
) -> OrchestratorError | None:
    """What is late is dropped, since it must not fail the step. A ballot is for the current term.

    A step remembers what it has said, so its ballot is never one of an earlier term that is sent again.
    """
    if (
        isinstance(command, CastBallot)
        and command.term is None
        and (state := settled(transaction, decision_id))
    ):
        command = replace(command, term=state.term)
    refusal = send(transaction, decision_id, command, actor)
    return None if is_late(refusal) else refusal


def withdraw(transaction: Transaction, decision_id: str, why: str, actor: str) -> None:
    """End a decision without an outcome, cancel its winner's task, and wake the steps that wait for it.

    One that is absent, withdrawn, or has an outcome that stands is left as it is. `Busy` comes before any
    append.
    """
    state = settled(transaction, decision_id)
    if state is not None and (events := decide(state, WithdrawDecision(why))):
        _apply(transaction, state, events, actor)


def _refuse_guess(state: DecisionState, bidder: str, actor: str) -> None:
    """A repeat that succeeds would tell one who speaks in another's name that it has guessed a sealed bid."""
    if not any(name == bidder and each == actor for (_, name), each in state.actors.items()):
        raise decisions_auction.sealed(state, bidder)


def settled(transaction: Transaction, decision_id: str) -> DecisionState | None:
    """Locked, with all that time and its winner's task have done to it. `Busy` comes before any append."""
    state = transaction.decisions.get(decision_id) or _load(transaction, decision_id)
    if state is None:
        return None
    if state.award and not state.award.ended:
        transaction.get(RUN_PREFIX + state.award.run)
    elif not state.is_due(transaction.now_us):
        return state
    if events := _next(transaction, state):
        _apply(transaction, state, events, _ACTOR)
    return state


def _load(transaction: Transaction, decision_id: str) -> DecisionState | None:
    for _, _, state in unfold(transaction.registers.hold_whole(DECISION_PREFIX + decision_id)):
        transaction.decisions[decision_id] = state
    return transaction.decisions.get(decision_id)


def _next(transaction: Transaction, state: DecisionState) -> list[Payload]:
    return follow_up_decision(state, transaction.now_us) or award_events(transaction, state, _ACTOR)


def _apply(transaction: Transaction, state: DecisionState, events: list[Payload], actor: str) -> None:
    stream, cause = DECISION_PREFIX + state.id, None
    due_us, had_ended_waits = state.due_us, state.ends_waits
    while events:
        for event in events:
            award = state.award
            head = transaction.registers.extend(stream, event, actor, cause)
            evolve(state, event, head.at_us, actor)
            if award is not None and state.award is not award and not award.ended:
                cancel(transaction, state, award, _ACTOR)
        events, actor, cause = _next(transaction, state), _ACTOR, state.version
    _publish(transaction, state, due_us)
    if state.ends_waits and not had_ended_waits:
        wake_ups.wake(transaction, stream, state.version, _ACTOR)


def _publish(transaction: Transaction, state: DecisionState, was_due_us: int | None) -> None:
    project_decision(transaction.connection, state)
    if state.due_us != was_due_us:
        # Workers learn when it is due, or that they need stay for it no longer.
        transaction.connection.announce("work")


def _with_status(refusal: OrchestratorError, state: DecisionState) -> OrchestratorError:
    if isinstance(refusal, Conflict):
        refusal.current = status_of(state)
    return refusal
