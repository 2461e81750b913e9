"""This module counts a task's spending against the budgets of its run and of all the runs above that."""

from collections.abc import Sequence
from dataclasses import replace

from orchestrator.engine.transaction import Transaction
from orchestrator.errors import NOT_RETRYABLE, BudgetExceeded
from orchestrator.events.descriptions import list_amounts
from orchestrator.events.types import Overrun
from orchestrator.limits import MAX_SPENT_NAMES, check_count
from orchestrator.rules import budgets
from orchestrator.rules.budgets import Spend
from orchestrator.rules.state import RunState


def spend(transaction: Transaction, stream_id: str, command: Spend, actor: str) -> Overrun | None:
    """Counts some spending, and returns the budget that it exceeds, if any.

    That is returned and not raised, so that the spending is committed.
    """
    stream = transaction.get(stream_id)
    if (earlier := budgets.recorded(stream.state.tasks.get(command.task), command)) is not None:
        return earlier.overrun
    # The root's sums have the names of the whole tree.
    root = transaction.peek_or_load(stream.root) or stream
    if new := command.amounts.keys() - root.state.spent.keys():
        check_count(
            len(root.state.spent) + len(new), MAX_SPENT_NAMES, "names under which the run's tree spends"
        )
    overrun = budgets.find_overrun(_limiting_runs(transaction, stream_id, command.task), command.amounts)
    transaction.execute(stream, replace(command, overrun=overrun), actor)
    return overrun


def used_up(transaction: Transaction, stream_id: str, task: int, names: Sequence[str]) -> Overrun | None:
    """Returns a budget that leaves this task nothing to spend under one of these names, if there is one."""
    return budgets.find_used_up(_limiting_runs(transaction, stream_id, task), names)


def exceeded(overrun: Overrun) -> BudgetExceeded:
    """Returns the error for a task that has run into this budget."""
    budget, spent = (list_amounts({overrun.name: each}) for each in (overrun.budget, overrun.spent))
    verdict = "which is used up" if overrun.spent == overrun.budget else f"and this makes {spent}"
    message = f"Run {overrun.run!r} and its descendants have a budget of {budget}, {verdict}."
    setattr(
        error := BudgetExceeded(message, overrun.name, overrun.spent, overrun.budget), NOT_RETRYABLE, True
    )
    return error


def _limiting_runs(transaction: Transaction, stream_id: str, task: int) -> list[RunState]:
    stream = transaction.get(stream_id)
    if not (stream.state.has_budget and budgets.is_limited(stream.state.tasks.get(task))):
        return []
    return [each.state for each in (stream, *transaction.ancestors(stream))]
