"""This module executes commands on a group decision (a vote, consensus or auction) in a transaction.

Every command takes the same path: lock the decision, replay its events, apply any deadline that has passed,
decide, append the new events, and update the decision's row. The module also manages the task of an auction's
winner.
"""

import os
from dataclasses import replace

from orchestrator.coordination import wake_ups
from orchestrator.coordination.decisions import auction as auction_rules
from orchestrator.coordination.decisions.commands import (
    CastBallot,
    Command,
    PlaceBid,
    WithdrawDecision,
    is_late,
)
from orchestrator.coordination.decisions.queries import no_such_decision, replay
from orchestrator.coordination.decisions.rules import check_same, decide, follow_up_decision
from orchestrator.coordination.decisions.state import Award, DecisionState, evolve, opened
from orchestrator.coordination.decisions.status import status_of
from orchestrator.engine.transaction import Transaction, unused_stream
from orchestrator.errors import Conflict, OrchestratorError
from orchestrator.events.decisions import AuctionOpened, AwardOffered, DecisionOpening
from orchestrator.events.envelope import DECISION_PREFIX, RUN_PREFIX
from orchestrator.events.types import Payload, Source
from orchestrator.rules.run import CancelRun, StartRun
from orchestrator.saga.compiler import standalone_task
from orchestrator.saga.retry import Retry
from orchestrator.store.connection import Row
from orchestrator.store.statement_builders import Insert, columns_from
from orchestrator.store.tables import DECISIONS

# If the task of an auction's winner fails, the runner-up gets the next attempt.
_ONE_ATTEMPT = Retry(max_attempts=1)
# The actor of the events that follow from a decision's own rules, since no single party causes them.
_ACTOR = "decision"
_UPSERT = Insert(DECISIONS, replace=columns_from(DECISIONS, "state"))


def open_decision(
    transaction: Transaction, decision_id: str, opening: DecisionOpening, actor: str
) -> OrchestratorError | None:
    """Opens a vote, consensus or auction.

    If one with this id has other settings, the `Conflict` is returned instead of raised.
    """
    if state := lock_and_catch_up(transaction, decision_id):
        try:
            check_same(state, opening)
        except Conflict as conflict:
            return _with_status(conflict, state)
        return None
    head = transaction.registers.append_unprojected(DECISION_PREFIX + decision_id, opening, actor)
    state = transaction.decisions[decision_id] = opened(decision_id, opening, head.at_us)
    _project(transaction, state, None)
    return None


def send(
    transaction: Transaction, decision_id: str, command: Command | None, actor: str
) -> OrchestratorError | None:
    """Executes a command on a vote, consensus or auction, after applying any deadline that has passed.

    With None as the command, it only applies the deadline. A refusal is returned instead of raised, because
    raising would roll back the closing that made a ballot or bid late.
    """
    state = lock_and_catch_up(transaction, decision_id)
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
    """Executes a command that a step sends to a vote, consensus or auction.

    A late ballot, bid or proposal is dropped, because it must not fail the step. A ballot that names no round
    counts for the current round. That is safe because a step stores what it has sent, and so never resends an
    earlier round's ballot.
    """
    if (
        isinstance(command, CastBallot)
        and command.term is None
        and (state := lock_and_catch_up(transaction, decision_id))
    ):
        command = replace(command, term=state.term)
    refusal = send(transaction, decision_id, command, actor)
    return None if is_late(refusal) else refusal


def withdraw(transaction: Transaction, decision_id: str, why: str, actor: str) -> None:
    """Ends a vote, consensus or auction without an outcome, and wakes the steps that wait for it.

    It also cancels the task of an auction's winner. Nothing changes if the decision does not exist, is
    already withdrawn, or has a final outcome. If `Busy` is raised, nothing has been appended.
    """
    state = lock_and_catch_up(transaction, decision_id)
    if state is not None and (events := decide(state, WithdrawDecision(why))):
        _apply(transaction, state, events, actor)


def _refuse_guess(state: DecisionState, bidder: str, actor: str) -> None:
    """Refuses a repeat of a sealed bid, unless the same caller has bid in this bidder's name before.

    If the repeat succeeded, another caller would learn that it had guessed the sealed bid.
    """
    if not any(name == bidder and each == actor for (_, name), each in state.actors.items()):
        raise auction_rules.changed_bid_refusal(state, bidder)


def lock_and_catch_up(transaction: Transaction, decision_id: str) -> DecisionState | None:
    """Locks a vote, consensus or auction, brings it up to date, and returns its state.

    It applies any deadline that has passed, and the progress of an auction winner's task. Returns None if
    nothing has this id. If `Busy` is raised, nothing has been appended.
    """
    state = transaction.decisions.get(decision_id) or _load(transaction, decision_id)
    if state is None:
        return None
    if state.award and not state.award.ended:
        transaction.get(RUN_PREFIX + state.award.run)
    elif not state.is_due(transaction.now_us):
        return state
    if events := _follow_up_events(transaction, state):
        _apply(transaction, state, events, _ACTOR)
    return state


def _load(transaction: Transaction, decision_id: str) -> DecisionState | None:
    for _, _, state in replay(transaction.registers.lock_and_read_history(DECISION_PREFIX + decision_id)):
        transaction.decisions[decision_id] = state
    return transaction.decisions.get(decision_id)


def _follow_up_events(transaction: Transaction, state: DecisionState) -> list[Payload]:
    return follow_up_decision(state, transaction.now_us) or _award_events(transaction, state, _ACTOR)


def _apply(transaction: Transaction, state: DecisionState, events: list[Payload], actor: str) -> None:
    """Appends `events` to a vote, consensus or auction, together with all events that follow from them.

    It also updates the projection row, and wakes the waiting steps once there is an outcome or a withdrawal.
    """
    stream, cause = DECISION_PREFIX + state.id, None
    due_us, had_ended_waits, escalation = state.due_us, state.ends_waits, state.escalation
    while events:
        for event in events:
            award = state.award
            head = transaction.registers.append_unprojected(stream, event, actor, cause)
            evolve(state, event, head.at_us, actor)
            if award is not None and state.award is not award and not award.ended:
                _cancel_award_task(transaction, state, award, _ACTOR)
        events, actor, cause = _follow_up_events(transaction, state), _ACTOR, state.version
    _project(transaction, state, due_us)
    if state.escalation not in (None, escalation):
        # A worker calls the hook, since another transaction may have locked the hook's run.
        transaction.defer_to_outbox(stream)
    if state.ends_waits and not had_ended_waits:
        wake_ups.wake(transaction, stream, state.version, _ACTOR)


def _project(transaction: Transaction, state: DecisionState, was_due_us: int | None) -> None:
    transaction.connection.insert(_UPSERT, [decision_row(state)])
    if state.due_us != was_due_us:
        # Workers must learn the new deadline, or that they need no longer wait for this decision.
        transaction.connection.notify("work")


def decision_row(state: DecisionState) -> Row:
    """Returns the row of a vote, consensus or auction in the projection table."""
    stream, run = DECISION_PREFIX + state.id, state.opening.run and RUN_PREFIX + state.opening.run
    return (
        stream,
        state.kind,
        run,
        state.opening.step,
        state.phase,
        state.since_us,
        state.due_us,
        state.escalation,
    )


def _with_status(refusal: OrchestratorError, state: DecisionState) -> OrchestratorError:
    if isinstance(refusal, Conflict):
        refusal.current = status_of(state)
    return refusal


def _award_events(transaction: Transaction, state: DecisionState, actor: str) -> list[Payload]:
    """Starts the task of an auction's winner, or returns the events that record that task's progress."""
    auction = state.opening
    if not isinstance(auction, AuctionOpened) or auction.task is None or state.choice is None:
        return []
    if state.award is None:
        graph = standalone_task(
            auction.task, auction.queue, _ONE_ATTEMPT, "compensate", (), state.choice
        ).graph
        stream_id = unused_stream(transaction, f"{state.id}:award:{state.awards + 1}")
        start = StartRun(
            auction.task, os.urandom(16).hex(), auction.subject, {}, source=Source(auction=state.id)
        )
        transaction.execute(transaction.get_or_create(stream_id, graph, actor), start, actor)
        return [AwardOffered(bidder=state.choice, run=stream_id.removeprefix(RUN_PREFIX))]
    if state.award.ended:
        return []
    run = transaction.get(RUN_PREFIX + state.award.run).state
    return auction_rules.follow_award(state, auction, state.award, run, transaction.now_us)


def _cancel_award_task(transaction: Transaction, state: DecisionState, lost: Award, actor: str) -> None:
    stream = transaction.get(RUN_PREFIX + lost.run)
    if stream.state.ended_us is None:
        if state.phase == "withdrawn":
            reason = f"The {state.name} is withdrawn. {state.why}"
        else:
            reason = f"The award of {state.name} has passed from {lost.bidder!r}."
        transaction.execute(stream, CancelRun(reason), actor)
