"""This module holds the transactions in which an external agent records its work on a claimed task.

They execute the commands that a Python step uses. A step's function is replayed, so the worker can number its
calls. An agent is not, so each transaction here has its own way to recognise a repeated request.

A function that may have appended events returns its error and does not raise it, so that they are committed.
"""

from bisect import bisect_right
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

from orchestrator.engine.run_stream import Stream
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import (
    BudgetExceeded,
    InvalidInput,
    LeaseLost,
    LimitExceeded,
    OrchestratorError,
    Refused,
)
from orchestrator.events.types import AskedQuestion, Failure, Overrun
from orchestrator.limits import check_count
from orchestrator.queries import spendings
from orchestrator.rules import budgets
from orchestrator.rules.budgets import Spend
from orchestrator.rules.checkpoints import CallTrace, StoreCheckpoint
from orchestrator.rules.chunks import WriteChunks
from orchestrator.rules.claims import CompleteTask, DeferTask, ReleaseTask
from orchestrator.rules.failures import FailTask
from orchestrator.rules.seeds_and_hashes import digest, same_value
from orchestrator.rules.state import RunState, TaskState
from orchestrator.rules.state_machine import TaskReport
from orchestrator.rules.tasks import holds_claim, is_within_timeout, lease_lost, must_stop, require_claim
from orchestrator.rules.waits import BeginWait
from orchestrator.scheduling import spending, worker_transactions
from orchestrator.scheduling.worker_transactions import ExternalClaim

# The most checkpoints and questions of one task, since every claim brings them all.
MAX_RECORDED = 10_000
# A new checkpoint is progress, which restarts the count of attempts, only in a task's first attempts. An
# agent that invents a new name before each failure would otherwise be retried without end.
MAX_ATTEMPTS_WITH_PROGRESS = 50
# The wait for an answer is named by this, and by the version of the event that has the question.
QUESTION_PREFIX = "question "


class ClaimRecord(NamedTuple):
    """A `ClaimRecord` identifies one claim on a task, and says who made the claim and when.

    `version` is the version of the claim's event.
    """

    stream: str
    task: int
    step: str
    fence: int
    attempt: int
    since_us: int
    actor: str
    version: int


class Reported(NamedTuple):
    """`Reported` has the command that an agent's report has led to, and the error for the agent, if any."""

    command: TaskReport
    state: RunState
    was_appended: bool
    refusal: OrchestratorError | None


def lock_task(transaction: Transaction, claim: ClaimRecord, actor: str) -> tuple[Stream, TaskState]:
    """Locks a claim's run, applies the run's timeout if that has passed, and returns the run and the task."""
    stream = transaction.get(claim.stream)
    transaction.apply_run_timeout(stream, actor)
    if stream.state.compacted_version > claim.version:
        raise LeaseLost(f"Run {stream.state.id!r} has ended, and is archived. Stop, and claim other work.")
    return stream, stream.state.tasks[claim.task]


def fail_if_past_budget(transaction: Transaction, granted: ExternalClaim, actor: str) -> bool:
    """Fails a newly claimed task, and returns True, if its last claim was lost after exceeding a budget.

    The agent of that claim has stopped without a report, and a retry would only spend more.
    """
    state, task = granted.claimed.state, granted.claimed.task
    if not (task.lost_fences and state.has_budget):
        return False
    transaction.flush()
    found = spendings.of_previous_claim(transaction.connection, granted.stream.id, task.id, granted.version)
    for index, spent in enumerate(each for each in found if each.fence == task.lost_fences[-1]):
        if spent.overrun is not None and (index == 0 or not spent.refused):
            transaction.execute(granted.stream, _budget_failure(task, spent.overrun), actor)
            return True
    return False


def store_checkpoint(transaction: Transaction, claim: ClaimRecord, name: str, value: Any, actor: str) -> Any:
    """Stores a checkpoint unless the task has one of this name. Returns the stored value, or `LeaseLost`."""
    stream, task = lock_task(transaction, claim, actor)
    calls = task.calls or {}
    if (stored := calls.get(name)) is not None:
        if stored.kind != "checkpoint":
            raise InvalidInput(f"{name!r} is the name of one of the task's questions. Choose another name.")
        if stored.fence != claim.fence:
            require_claim(stream.state, task, claim.fence, transaction.now_us)
        elif not same_value(stored.value, value):
            raise Refused(
                f"Checkpoint {name!r} has another value, and a checkpoint never changes. Use a new name."
            )
        return stored.value
    if not (holds_claim(task, claim.fence) and is_within_timeout(task, transaction.now_us)):
        # The work has had its effect, so the step's compensation needs the value.
        error = Failure(type="LeaseLost", message=f"Checkpoint {name!r} came after the claim was lost.")
        late = FailTask(task.id, claim.fence, error, late_checkpoints={name: value}, only_if_late=True)
        transaction.execute(stream, late, actor)
        return lease_lost(stream.state, task, claim.fence)
    _check_room(task)
    is_progress = task.attempts <= MAX_ATTEMPTS_WITH_PROGRESS and not _overrun(transaction, claim, task)
    trace = CallTrace(place=[len(calls)] if is_progress else [])
    transaction.execute(stream, StoreCheckpoint(task.id, claim.fence, name, value, trace=trace), actor)
    return value


def write_chunks(
    transaction: Transaction, claim: ClaimRecord, name: str, values: list[Any], offset: int | None, actor: str
) -> int | LimitExceeded:
    """Writes chunks to an output stream, and returns the offset of the chunk that follows them.

    An offset counts the chunks that this claim has written to the stream.
    """
    stream, task = lock_task(transaction, claim, actor)
    require_claim(stream.state, task, claim.fence, transaction.now_us)
    first, stored = _chunks_of(task, claim, name)
    count = len(stored) - first
    offset = count if offset is None else offset
    if offset > count:
        raise Refused(
            f"The offset is {offset:,}, but this claim has written {count:,} chunks to stream {name!r}. "
            f"Send the chunks from offset {count:,} first."
        )
    if not all(map(same_value, stored[first + offset : first + offset + len(values)], values)):
        raise Refused(
            f"This claim has written other chunks at offset {offset:,} of stream {name!r}. The offset of a "
            f"new chunk is {count:,}."
        )
    transaction.execute(stream, WriteChunks(task.id, claim.fence, name, values, first + offset), actor)
    if not holds_claim(task, claim.fence) and task.error is not None:
        return LimitExceeded(f"{task.error.message} The task has failed, so claim other work.")
    return offset + len(values)


def spend(
    transaction: Transaction, claim: ClaimRecord, command: Spend, actor: str
) -> OrchestratorError | None:
    """Counts some spending once for each key. Unless it is `upfront`, it counts after the claim has ended."""
    stream, task = lock_task(transaction, claim, actor)
    if holds_claim(task, claim.fence) or command.upfront:
        if command.upfront:
            require_claim(stream.state, task, claim.fence, transaction.now_us)
        overrun = spending.spend(transaction, claim.stream, command, actor)
        return None if overrun is None else spending.exceeded(overrun)
    # The run's state forgets the keys of an attempt that has ended, so only the log can show a repeat.
    transaction.flush()
    if budgets.recorded(task, command) is None and not spendings.has_key(
        transaction.connection, claim.stream, claim.version, command.key
    ):
        spending.spend(transaction, claim.stream, command, actor)
    return LeaseLost(f"The amount has been counted. {lease_lost(stream.state, task, claim.fence)}")


def ask(
    transaction: Transaction, claim: ClaimRecord, question: AskedQuestion, timeout_s: float | None, actor: str
) -> int | LeaseLost:
    """Gives up the claim to wait for an answer, and returns the version of the event with the question."""
    stream, task = lock_task(transaction, claim, actor)
    state, asked = stream.state, f"{claim.fence} {digest(question.model_dump(mode='json'))}"
    if (earlier := _question_of(task, claim)) is not None:
        name, earlier_asked = earlier
        if earlier_asked != asked:
            raise _waiting(claim)
        return int(name.removeprefix(QUESTION_PREFIX))
    if must_stop(state, task):
        # Nobody should be shown a question whose answer cannot matter.
        transaction.execute(stream, DeferTask(task.id, claim.fence, 0), actor)
        return LeaseLost(f"Run {state.id!r} is being undone, so nobody is asked. Stop, and claim other work.")
    if holds_claim(task, claim.fence):
        _check_room(task)
    version = state.version + 1
    name, trace = f"{QUESTION_PREFIX}{version}", CallTrace(asked=asked)
    if name in (task.calls or ()):
        raise InvalidInput(f"The task has a checkpoint named {name!r}, which is this question's name.")
    wait = BeginWait(task.id, claim.fence, name, "question", timeout_s, trace=trace, question=question)
    transaction.execute(stream, wait, actor)
    return version if _question_of(task, claim) else lease_lost(state, task, claim.fence)


def report(transaction: Transaction, claim: ClaimRecord, command: TaskReport, actor: str) -> Reported:
    """Records how a claim ends: with a result, a failure, a release or a request to be retried later."""
    exceeded: BudgetExceeded | None = None
    if not isinstance(command, CompleteTask):
        state = transaction.get(claim.stream).state
        task = state.tasks[claim.task]
        overrun = _overrun(transaction, claim, task) if holds_claim(task, claim.fence) else None
        if isinstance(command, FailTask):
            if overrun is not None and not command.escalate:
                error = command.error.model_copy(update={"type": BudgetExceeded.__name__})
                command = replace(command, error=error, retry_is_useless=True)
        elif _question_of(task, claim):
            raise _waiting(claim)
        elif overrun is not None:
            # The task would come back for ever, since neither a release nor a deferral uses an attempt.
            exceeded = spending.exceeded(overrun)
            exceeded.args = (f"{exceeded} The task has failed, so claim other work.",)
            command = _budget_failure(task, overrun)
        elif isinstance(command, ReleaseTask) and _has_started(state, task, claim):
            # A release would leave the chunks in their streams, and the work without its compensation.
            command = DeferTask(task.id, claim.fence, 0)
    state, was_appended, lost = worker_transactions.report_for_agent(
        transaction, claim.stream, command, actor
    )
    return Reported(command, state, was_appended, lost or exceeded)


def _budget_failure(task: TaskState, overrun: Overrun) -> FailTask:
    error = Failure(type=BudgetExceeded.__name__, message=str(spending.exceeded(overrun)))
    return FailTask(task.id, task.fence, error, retry_is_useless=True)


def _check_room(task: TaskState) -> None:
    check_count(len(task.calls or ()) + 1, MAX_RECORDED, "checkpoints and questions in the task")


def _chunks_of(task: TaskState, claim: ClaimRecord, name: str) -> tuple[int, list[Any]]:
    """Returns how many of the task's chunks in a stream are from earlier claims, and all those chunks."""
    if (written := (task.chunks or {}).get("", {}).get(name)) is None:
        return 0, []
    index = bisect_right(written.events, claim.version, key=itemgetter(1))
    return written.events[index][0] if index < len(written.events) else len(written.values), written.values


def _question_of(task: TaskState, claim: ClaimRecord) -> tuple[str, str] | None:
    """Returns the name and the hash of the question that has ended this claim, if one has."""
    if holds_claim(task, claim.fence):
        return None
    waits = [(name, call.asked) for name, call in (task.calls or {}).items() if call.kind == "question"]
    if task.wait is not None:
        waits.append((task.wait.name, task.wait.asked))
    return next((each for each in waits if each[1].startswith(f"{claim.fence} ")), None)


def _waiting(claim: ClaimRecord) -> LeaseLost:
    return LeaseLost(f"The claim on step {claim.step!r} ended with a question. Stop, and claim other work.")


def _overrun(transaction: Transaction, claim: ClaimRecord, task: TaskState) -> Overrun | None:
    """Returns the budget that keeps a task from going on, if the task has been told of one.

    Spending that was refused upfront no longer matters once the claim has spent something that fits.
    """
    recorded = list((task.spendings or {}).values())
    if not (names := [each.overrun.name for each in recorded if each.overrun]):
        return None
    if recorded[-1].fence == claim.fence and recorded[-1].overrun:
        return recorded[-1].overrun
    return spending.used_up(transaction, claim.stream, task.id, names)


def _has_started(state: RunState, task: TaskState, claim: ClaimRecord) -> bool:
    """Returns whether anything has been recorded under a claim, or the claim has ended as a deferral."""
    if not holds_claim(task, claim.fence):
        return state.ended_claims.get(claim.fence) == "paused"
    return (
        any(each.fence == claim.fence for each in (task.calls or {}).values())
        or any(each.fence == claim.fence for each in (task.spendings or {}).values())
        or any(
            each.events[-1][1] > claim.version
            for each in (task.chunks or {}).get("", {}).values()
            if each.events
        )
        or bool(task.owned and task.version > claim.version)
    )
