"""Answers a batch of escalations in one transaction. A refusal of one leaves the others alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from orchestrator.engine.coordination import decisions
from orchestrator.engine.steering import despite_progress
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import OrchestratorError, StoreError
from orchestrator.events.envelope import DECISION_PREFIX, RUN_PREFIX
from orchestrator.events.upcasting import Unreadable
from orchestrator.projections.decisions import queries
from orchestrator.rules.commands import Resolve
from orchestrator.rules.decide import decide
from orchestrator.rules.decisions import people
from orchestrator.rules.state import RunState, Task
from orchestrator.store.database import Busy


class Answer(NamedTuple):
    """`stream` is a run's or a decision's. `encode` gives the result to store for a task, if it takes one.

    `lenient`: see `steering`.
    """

    stream: str
    command: Resolve
    actor: str
    lenient: bool
    encode: Callable[[RunState, Task], Any] | None = None


def resolve(
    transaction: Transaction, answers: Sequence[Answer], *, dry_run: bool
) -> list[OrchestratorError | None]:
    """For each, why it was refused, or that it is `Busy`. Nothing is raised, so the rest commit."""
    transaction.load(
        [each.stream for each in answers if each.stream.startswith(RUN_PREFIX)], lock=not dry_run
    )
    outcomes: list[OrchestratorError | None] = []
    for answer in [_against_now(transaction, each, dry_run) for each in answers]:
        try:
            (_resolve if answer.stream.startswith(RUN_PREFIX) else _decide)(transaction, answer, dry_run)
            outcomes.append(None)
        except OrchestratorError as refusal:
            if isinstance(refusal, StoreError) and type(refusal) not in (Busy, Unreadable):
                raise
            outcomes.append(refusal)
    return outcomes


def _against_now(transaction: Transaction, answer: Answer, dry_run: bool) -> Answer:
    """Versions are compared before any answer is taken, so that one does not outdate the next of its run."""
    stream, seen = transaction.find(answer.stream), answer.command.expected_version
    if stream is None or seen is None:
        return answer
    if not dry_run:
        # A timeout that is overdue comes before the answer, and so before its version is compared.
        transaction.catch_up(stream, answer.actor)
    if answer.lenient:
        seen = despite_progress(transaction, stream, seen)
    if seen is None or seen == stream.state.version:
        return answer._replace(command=replace(answer.command, expected_version=None))
    return answer


def _resolve(transaction: Transaction, answer: Answer, dry_run: bool) -> None:
    stream, command = transaction.get(answer.stream, lock=not dry_run), answer.command
    if answer.encode is not None and (found := stream.state.escalations.get(command.escalation)):
        command = replace(command, result=answer.encode(stream.state, found[0]))
    if dry_run:
        decide(stream.state, command, transaction.now_us)
    else:
        transaction.execute(stream, command, answer.actor)


def _decide(transaction: Transaction, answer: Answer, dry_run: bool) -> None:
    decision_id, command = answer.stream.removeprefix(DECISION_PREFIX), answer.command
    if dry_run:
        people.resolve(queries.fold(transaction.connection, decision_id), command)
    elif refusal := decisions.send(transaction, decision_id, command, answer.actor):
        raise refusal
