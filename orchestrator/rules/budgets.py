"""This module counts what a run and its descendants spend, and decides when a budget has been exceeded.

Each run has the sums for itself and its descendants. All runs of a tree share one lock, so the sums of a
run's ancestors change in the same commit as its own.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from orchestrator.events import types as events
from orchestrator.events.types import Amounts, Overrun, Payload
from orchestrator.rules.handler_registry import Command, always, decides, evolves
from orchestrator.rules.state import RecordedSpending, RunState, TaskState
from orchestrator.rules.tasks import holds_claim, require_claim, task_event

# Sums are rounded to this many decimal places, so that 0.1 and 0.2 do not exceed a budget of 0.3.
_PLACES = 9


@dataclass(slots=True)
class Spend(Command):
    """This command counts what a task has spent. `Spent` describes its fields."""

    task: int
    fence: int
    key: str
    amounts: Amounts
    within: str = ""
    # The work has yet to be done, so spending that would exceed a budget is refused and not counted.
    upfront: bool = False
    # The budget that this spending exceeds, as `find_overrun` gives it.
    overrun: Overrun | None = None
    # It comes from a workflow's own function, outside any checkpoint, so every pass gives it again.
    is_replayed: bool = False


def find_overrun(runs: Iterable[RunState], amounts: Mapping[str, float]) -> Overrun | None:
    """Returns the first of these runs' budgets that would be exceeded after this spending, if any."""
    for run in runs:
        for name, budget in (run.budget or {}).items():
            if name in amounts and (spent := _sum(run.spent.get(name, 0), amounts[name])) > budget:
                return Overrun(run=run.id, name=name, spent=spent, budget=budget)
    return None


def find_used_up(runs: Iterable[RunState], names: Sequence[str]) -> Overrun | None:
    """Returns the first of these runs' budgets that has nothing left under one of these names, if any."""
    for run in runs:
        for name, budget in (run.budget or {}).items():
            if name in names and (spent := run.spent.get(name, 0)) >= budget:
                return Overrun(run=run.id, name=name, spent=spent, budget=budget)
    return None


def is_limited(task: TaskState | None) -> bool:
    """Returns whether a budget can stop this task. A compensation or a hook must run whatever it costs.

    `task` is None if the run has continued as new, and has forgotten it.
    """
    return task is None or task.purpose == "forward"


def recorded(task: TaskState | None, command: Spend) -> RecordedSpending | None:
    """Returns the record of this very spending, if this claim or an earlier one has already made it."""
    if task is None:
        return None
    found = task.spendings.get(command.key) if task.spendings else None
    if found is not None and found.fence <= command.fence:
        return found
    return task.past_spendings.get((command.key, command.fence)) if task.past_spendings else None


@decides(Spend)
def _spend(state: RunState, command: Spend, now_us: int) -> list[Payload]:
    """Counts work that has been done even if the claim is lost, unless the next pass will report it too."""
    needs_claim = command.upfront or command.is_replayed
    if command.task not in state.tasks and not needs_claim:
        # The run has continued as new, and so no event can name the task.
        return [events.DescendantSpent(run=state.id, amounts=command.amounts)]
    task = state.tasks[command.task]
    if recorded(task, command) is not None:
        return []
    if needs_claim:
        require_claim(state, task, command.fence, now_us)
    spent = task_event(
        task,
        events.Spent,
        fence=command.fence,
        key=command.key,
        within=command.within,
        amounts=command.amounts,
        overrun=command.overrun,
        refused=command.upfront and command.overrun is not None,
    )
    return [spent]


@evolves(events.Spent, valid_if=lambda state, event: 0 < event.fence <= state.tasks[event.task].fence)
def _on_spent(state: RunState, event: events.Spent, at_us: int) -> None:
    task = state.tasks[event.task]
    if not event.refused:
        _add(state, event.amounts)
    if holds_claim(task, event.fence):
        task.spendings = task.spendings or {}
        task.spendings[event.key] = RecordedSpending(event.fence, event.overrun)
        if event.within or not state.is_workflow(task):
            task.unsettled_spendings = task.unsettled_spendings or {}
            task.unsettled_spendings[event.key] = event.within
    else:
        task.past_spendings = task.past_spendings or {}
        task.past_spendings[event.key, event.fence] = RecordedSpending(event.fence, event.overrun)


@dataclass(slots=True)
class AddDescendantSpending(Command):
    """This command tells a run what one of its descendants has spent."""

    run: str
    amounts: Amounts


@decides(AddDescendantSpending)
def _add_descendant_spending(state: RunState, command: AddDescendantSpending, now_us: int) -> list[Payload]:
    return [events.DescendantSpent(run=command.run, amounts=command.amounts)]


@evolves(events.DescendantSpent, valid_if=always)
def _on_descendant_spent(state: RunState, event: events.DescendantSpent, at_us: int) -> None:
    _add(state, event.amounts)


def _add(state: RunState, amounts: Amounts) -> None:
    state.spent = state.spent | {name: _sum(state.spent.get(name, 0), each) for name, each in amounts.items()}


def _sum(spent: float, amount: float) -> int | float:
    return round(spent + amount, _PLACES)
