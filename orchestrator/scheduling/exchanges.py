"""This module lets a running function call steps and wait for them through its worker's transactions.

The function sends its worker an *exchange*: some commands, and what it waits for next. The worker commits the
exchange with everything else in its poll, and replies with what has been added to the task's record. A
workflow keeps its claim while all the steps that it waits for run on the same worker. Any other function
gives its claim up, and gets its reply when a worker of its process claims the task again.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple, TypeVar

from orchestrator.engine.transaction import Transaction
from orchestrator.rules.budgets import Spend
from orchestrator.rules.calls import CallStep, CancelCalls
from orchestrator.rules.chunks import WriteChunks
from orchestrator.rules.state import RecordedAnswer, RecordedCall, RunState, TaskState
from orchestrator.rules.state_machine import TaskReport
from orchestrator.rules.tasks import holds_claim, must_stop
from orchestrator.rules.waits import BeginWait

V = TypeVar("V")

ExchangeCommand = CallStep | CancelCalls | BeginWait | WriteChunks | Spend
# What becomes of an exchange once its commands are recorded. The function gets its `reply` or is told to
# `end` its pass, or its task will `wait` without a claim, or it will `keep` its claim and wait. With
# `keep if local`, it keeps the claim only if this worker runs all the steps that it waits for. With
# `keep if begun`, it ends its pass if one of those steps is still ready on the function's own queue.
Verdict = Literal["reply", "end", "wait", "keep", "keep if local", "keep if begun"]


class RecordSize(NamedTuple):
    """A `RecordSize` counts the entries of a task's record that a running function has been told of."""

    calls: int = 0
    answers: int = 0
    outcomes: int = 0


class Reply(NamedTuple):
    """A `Reply` has the entries that a task's record has gained. `size` counts the whole record.

    `size` is None if the reply is only the result of a step, which has not been committed yet.
    """

    calls: Mapping[str, RecordedCall]
    answers: Mapping[str, RecordedAnswer]
    outcomes: Mapping[str, RecordedCall]
    size: RecordSize | None


@dataclass(slots=True, eq=False)
class Exchange:
    """An `Exchange` holds what a running function asks of its worker, without ending its attempt."""

    task: int
    fence: int
    commands: Sequence[ExchangeCommand]
    # Gets the reply, or None if the function must end its pass. It is called once, in any thread.
    on_reply: Callable[[Reply | None], None] | None = None
    known: RecordSize = RecordSize()  # noqa: RUF009
    # What the function waits for. Without this, the reply comes as soon as the commands are committed.
    wait: BeginWait | None = None
    # Other parts of the function are still running, so its task must keep its claim.
    is_busy: bool = False
    # The name of the one call that a workflow waits for, if it waits for nothing else.
    only_call: str | None = None
    # The function wants its reply now, even if its wait is not over.
    is_interrupted: bool = False
    # The wait has been committed, so the function need not report it if its pass ends.
    is_recorded: bool = False

    def reply(self, reply: Reply | None) -> None:
        on_reply, self.on_reply = self.on_reply, None
        if on_reply is not None:
            on_reply(reply)


# What a running function can send to its worker.
WorkerReport = TaskReport | Exchange


def reply_for(task: TaskState, known: RecordSize) -> Reply:
    """Returns the entries that a task's record has beyond those that its function knows."""
    calls, answers, outcomes = task.calls or {}, task.answers or {}, task.outcomes or {}
    size = RecordSize(len(calls), len(answers), len(outcomes))
    return Reply(
        _after(calls, known.calls), _after(answers, known.answers), _after(outcomes, known.outcomes), size
    )


def verdict_for(transaction: Transaction, state: RunState, exchange: Exchange) -> Verdict:
    """Decides what becomes of an exchange whose commands have been executed."""
    task, wait = state.tasks[exchange.task], exchange.wait
    is_held = holds_claim(task, exchange.fence)
    if wait is None:
        return "reply" if is_held else "end"
    if wait.kind != "outcomes" or not is_held or must_stop(state, task):
        return "end" if exchange.is_busy else "wait"
    outcomes = task.outcomes or {}
    if exchange.is_interrupted or (len(outcomes) > wait.after_version and all(map(outcomes.get, wait.calls))):
        return "reply"
    if exchange.is_busy:
        # The claim may be holding the last slot of a limited queue, which its own call needs.
        is_limited = task.action.queue in transaction.queues.settings.with_slots
        return "keep if begun" if is_limited else "keep"
    # A step's timeout would go on running, and a claim would take a slot of a limited queue from the calls.
    return (
        "keep if local"
        if state.is_workflow(task) and task.action.queue not in transaction.queues.settings.with_slots
        else "wait"
    )


def _after(entries: dict[str, V], known: int) -> dict[str, V]:
    """Returns a dict's entries after the first `known`, in a time that does not depend on `known`."""
    if len(entries) <= known:
        return {}
    return dict(reversed(list(islice(reversed(entries.items()), len(entries) - known))))
