"""This module puts faults into the real engine, at least one for each check, to show that each can fail."""

from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import patch

from orchestrator.app import questions as answering
from orchestrator.coordination.decisions import escalation_hooks
from orchestrator.coordination.entities import writes as entity_writes
from orchestrator.coordination.entities.queries import queue_of
from orchestrator.engine import projector
from orchestrator.events.types import (
    LateResult,
    RunContinued,
    SignalKept,
    SignalReceived,
    Spent,
    WaitEnded,
    WaitStarted,
)
from orchestrator.queries import chunks, timers
from orchestrator.rules import (
    budgets,
    checkpoints,
    claims,
    continuation,
    handler_registry,
    late_results,
    outcomes,
    questions,
    run,
    seeds_and_hashes,
    signals,
    tasks,
    undo,
    unsettled_output,
    waits,
)
from orchestrator.rules import unneeded_work as dropped_children
from orchestrator.rules.state import CallState, RunState
from orchestrator.rules.waits import WakeTask
from orchestrator.scheduling import debouncing, spending
from orchestrator.scheduling import worker_transactions as poll
from orchestrator.scheduling.claim import ClaimedTask
from orchestrator.scheduling.limits import QueueCapacity
from orchestrator.store.archive import Archive
from orchestrator.store.assumptions import Assumptions
from orchestrator.worker.attempt import RunningAttempt
from orchestrator.worker.context.async_outcomes import AsyncOutcomes
from orchestrator.worker.context.call_record import CallRecord
from orchestrator.worker.context.calls import StepCalls
from orchestrator.worker.context.chunk_buffer import ChunkBuffer
from orchestrator.worker.context.scopes import Scope
from orchestrator.worker.settings import WorkerSettings

BREAKS = {}


class Break(NamedTuple):
    """A break is one deliberate fault, and `check` names the check that must catch it.

    `seed` is a seed on which the check did so. It is tried before the others.
    """

    check: str
    seed: int
    apply: Callable


def breaks(check, seed):
    def register(apply):
        BREAKS[apply.__name__.replace("_", "-")] = Break(check, seed, apply)

    return register


def _wrapped(owner, name, wrapper):
    """Returns a patch that replaces a function with `wrapper`, whose first argument is the real function."""
    real = getattr(owner, name)
    return patch.object(owner, name, lambda *arguments, **options: wrapper(real, *arguments, **options))


@breaks("rule 1", 0)
def early_join():
    """A step starts once any step that it follows is done."""

    def advance(real, state, task):
        followers = [name for name in task.node.followers if name not in state.steps]
        state.predecessors_done.update({name: len(state.graph.nodes[name].after) - 1 for name in followers})
        real(state, task)
        state.steps_to_start = {name: None for name in state.steps_to_start if name not in state.steps}

    return _wrapped(tasks, "_advance_past", advance)


@breaks("rule 2", 32)
def no_fencing():
    """Any claim's result is accepted while the task is running."""
    return patch.object(claims, "holds_claim", lambda task, fence: task.phase == "running")


@breaks("rule 3", 89)
def no_renewal():
    """Workers do not renew their leases."""
    return patch.object(poll, "_renew", lambda *_: None)


@breaks("rule 4", 0)
def new_key_each_attempt():
    """A retry has another idempotency key."""
    key = property(
        lambda claimed: seeds_and_hashes.idempotency_key(
            claimed.state.seed, claimed.task.id * 100 + claimed.attempt
        )
    )
    return patch.object(ClaimedTask, "idempotency_key", key)


@breaks("rule 5", 30)
def tags_ignored():
    """A worker claims steps whose tags it lacks."""
    return _wrapped(
        WorkerSettings, "serves", lambda real, settings, lane: real(settings, lane._replace(requires=()))
    )


@breaks("rule 6", 7)
def version_ignored():
    """A signal is accepted whatever version it carries."""
    return patch.object(signals, "check_version", lambda *_: None)


@breaks("rule 7", 91)
def skip_before_undo():
    """A failed step is skipped at once, and compensated meanwhile."""

    def undo_failed_task(real, state, task, then):
        real(state, task, then)
        if task.role == "do":
            state.tasks_to_bypass[task] = None

    return _wrapped(undo, "undo_failed_task", undo_failed_task)


@breaks("rule 8", 30)
def wrong_undo_order():
    """A step is compensated without waiting for those that follow it."""

    def update_task(real, state, task):
        step = state.steps[task.node.name]
        waits_for, step.followers_to_undo = step.followers_to_undo, 0
        real(state, task)
        step.followers_to_undo = waits_for

    return _wrapped(undo, "_update_task", update_task)


@breaks("rule 9", 0)
def failed_step_not_undone():
    """Only steps that completed are compensated."""

    def mark_for_undo(real, state, task):
        starts, task.starts = task.starts, 0
        pending = real(state, task)
        task.starts = starts
        return pending

    return _wrapped(undo, "_mark_for_undo", mark_for_undo)


@breaks("rule 10", 115)
def late_result_not_undone():
    """A late result is kept, but leads to no compensation."""

    def keep(state, event, at_us):
        state.ended_claims[event.fence] = "late"

    return patch.dict(handler_registry.EVOLVE, {LateResult: keep})


@breaks("rule 11", 70)
def skipped_undo_hidden():
    """A run reads `compensated` although an operator has skipped a compensation."""
    outcome = property(lambda state: "abandoned" if state.abandoned else state.undo_outcome or "completed")
    return patch.object(RunState, "outcome", outcome)


@breaks("rule 12", 90)
def pivot_lifted_by_any_error():
    """A pivot that has failed in any way is taken to have done nothing."""
    return patch.object(
        undo, "pivot_claim_ended", lambda state, task, had_no_effect: state.pivots.pop(task.id, None)
    )


@breaks("rule 13", 37)
def children_left_standing():
    """An undo does not reach the children."""
    return patch.object(undo, "_stop_started", lambda *_: None)


@breaks("rule 14", 1)
def signal_counted_twice():
    """A signal's id is forgotten."""

    def receive(state, event, at_us):
        signals._on_received(state, event, at_us)
        state.signal_ids.clear()

    return patch.dict(handler_registry.EVOLVE, {SignalReceived: receive})


@breaks("rule 15", 286)
def reads_not_stored():
    """What a step has read is not stored with its next call."""
    return patch.object(CallRecord, "add_answer", lambda *_: None)


@breaks("rule 16", 15)
def start_in_every_pass():
    """A start or a signal inside a step is made as it would be outside."""
    return patch.object(StepCalls, "nested_request", lambda *_, **__: nullcontext())


@breaks("rule 17", 150)
def difference_ignored():
    """A pass goes on although it differs from the record."""
    return patch.object(CallRecord, "fail_differs", lambda *_: None)


@breaks("rule 18", 27)
def progress_not_counted():
    """Attempts count from the task's start."""
    return patch.object(checkpoints, "note_progress", lambda *_: None)


@breaks("rule 19", 69)
def checkpoint_after_cancel():
    """A checkpoint's function is called without checking whether the run is cancelled."""
    return patch.object(StepCalls, "require_not_cancelled", lambda *_: None)


@breaks("rule 20", 15)
def losers_run_on():
    """A step that ends leaves the children that its waits passed over."""
    return patch.object(dropped_children, "drop", lambda *_: [])


@breaks("rule 21", 96)
def late_error_ignored():
    """An error or a wait from a lost claim is not recorded."""
    return patch.object(late_results, "end_without_result", lambda *_: [])


@breaks("rule 22", 11)
def calls_undone_at_once():
    """All the calls of a function are undone side by side, even those that ran one after another."""

    def settle(real, state, call, status, value):
        level = call.task.started.min_level
        real(state, call, status, value)
        call.task.started.min_level = level

    return _wrapped(outcomes, "settle_call", settle)


@breaks("rule 22", 14)
def calls_undone_one_by_one():
    """Calls that overlapped are undone one after another."""

    def record(real, caller, *arguments):
        real(caller, *arguments)
        if caller.started:
            caller.started.min_level += 1

    return _wrapped(checkpoints, "record_subtask", record)


@breaks("rule 23", 80)
def commit_ignored():
    """An undo covers the calls that had completed before a commit."""
    return patch.object(undo, "commit", lambda state: None)


@breaks("rule 24", 32)
def calls_forgotten_in_sleep():
    """A function that has slept makes its earlier calls again."""

    def end(state, event, at_us):
        task = waits._on_ended(state, event, at_us)
        if event.outcome == "elapsed" and task.started and not task.subtasks:
            checkpoints.forget_undone(
                task, [each for each in task.started.members if type(each) is CallState]
            )
            task.interruptions += 1
        return task

    return patch.dict(handler_registry.EVOLVE, {WaitEnded: end})


@breaks("rule 25", 17)
def order_not_stored():
    """An async function is given the outcomes of its calls in whatever order a pass finds them."""
    return patch.object(AsyncOutcomes, "_store_order", lambda *_: None)


@breaks("rule 26", 47)
def handlers_overlap():
    """A call of an entity begins at once, although an earlier one is still running."""

    def start(state, command, now_us):
        is_gated = command.gated and not (command.source and command.source.entity and not command.delay)
        return run._start(state, replace(command, gated=is_gated), now_us)

    return patch.dict(handler_registry.DECIDE, {run.StartRun: start})


@breaks("rule 27", 89)
@contextmanager
def failed_handler_keeps_state():
    """A handler's changes to the state are stored although it has failed."""
    changes = {}

    def report(real, attempt, fail):
        if attempt._entity_state is not None:
            changes[attempt._claim.state.seed] = attempt._entity_state.changes()
        real(attempt, fail)

    def advance(real, transaction, entity, actor):
        current = queue_of(transaction.registers.lock_and_read(entity)).current
        if current and (state := transaction.get(f"run:{current}").state).ended_us and state.seed in changes:
            state.new_state = changes[state.seed]
            with patch.object(RunState, "outcome", "completed"):
                return real(transaction, entity, actor)
        return real(transaction, entity, actor)

    with _wrapped(RunningAttempt, "_report_failure", report), _wrapped(entity_writes, "advance", advance):
        yield


@breaks("rule 28", 32)
def scope_forgets_a_call():
    """The undo of a scope leaves out the first call that its block has made."""

    def leave(real, scope, error):
        del scope._block.calls[:1]
        return real(scope, error)

    return _wrapped(Scope, "_leave", leave)


@breaks("rule 29", 425)
def signals_dropped_on_continue():
    """A run that continues as new loses the signals that it has not consumed."""

    def continue_as_new(real, state):
        return [event for event in real(state) if type(event) is not SignalKept]

    return _wrapped(continuation, "continue_as_new", continue_as_new)


@breaks("rule 30", 2)
def burst_not_joined():
    """Each debounced start begins a run of its own."""
    return patch.object(debouncing, "is_still_delayed", lambda *_: False)


@breaks("streams", 48)
def failed_chunks_kept():
    """The chunks of a failed attempt stay in the stream."""
    return patch.object(unsettled_output, "unsettled_chunks", lambda task: iter(()))


@breaks("streams", 27)
def chunks_repeated():
    """A function that runs again adds its chunks after those of its earlier passes."""

    def take(real, buffer):
        return [replace(each, offset=None) if each.values else each for each in real(buffer)]

    return _wrapped(ChunkBuffer, "_take", take)


@breaks("streams", 27)
def retraction_missed():
    """A reader who resumes is not told to drop the chunks that have been retracted meanwhile."""
    return _wrapped(chunks, "page_after", lambda real, *arguments: real(*arguments)._replace(dropped=()))


@breaks("budgets", 15)
def replay_spends_again():
    """A run does not remember what a task has spent."""

    def spent(state, event, at_us):
        budgets._on_spent(state, event, at_us)
        state.tasks[event.task].spendings = state.tasks[event.task].unsettled_spendings = None

    return patch.dict(handler_registry.EVOLVE, {Spent: spent})


@breaks("budgets", 15)
def retry_is_free():
    """What a retry spends is taken for a repeat of the failed attempt's spending."""

    def discard(real, state, task):
        task.unsettled_spendings = None
        real(state, task)

    return _wrapped(unsettled_output, "discard", discard)


@breaks("budgets", 140)
def sums_lost_on_continue():
    """A run that continues as new forgets what it has spent."""

    def continued(state, event, at_us):
        continuation._on_continued(state, event, at_us)
        state.spent = {}

    return patch.dict(handler_registry.EVOLVE, {RunContinued: continued})


@breaks("budgets", 140)
def parents_budget_ignored():
    """A child is limited only by its own budget."""
    return _wrapped(spending, "_limiting_runs", lambda real, *arguments: real(*arguments)[:1])


@breaks("budgets", 17)
def upfront_passes_budget():
    """An amount that is paid upfront is counted although it does not fit."""

    def spend(state, command, now_us):
        return budgets._spend(state, replace(command, upfront=False), now_us)

    return patch.dict(handler_registry.DECIDE, {budgets.Spend: spend})


@breaks("questions", 13)
@contextmanager
def anyone_answers():
    """A question takes the answer of someone who is not among its approvers."""
    with (
        patch.object(questions, "require_approver", lambda *_: None),
        patch.object(answering, "require_approver", lambda *_: None),
    ):
        yield


@breaks("questions", 27)
def answer_goes_astray():
    """An answer goes to the run's latest open question, whichever it was given to."""

    def answer(state, command, now_us):
        asked = [each.wait.version for each in state.open.values() if each.wait and each.wait.question]
        return questions._answer(state, replace(command, asked=max(asked, default=0)), now_us)

    return patch.dict(handler_registry.DECIDE, {questions.AnswerQuestion: answer})


@breaks("questions", 135)
def question_not_reported():
    """A question does not reach `on_question` while an earlier call of that hook has yet to end."""

    def start(state, event, at_us):
        task = waits._on_started(state, event, at_us)
        if any(each.node.name == "on_question" for each in state.open.values()):
            state.hooks_to_call.pop(("on_question", state.version), None)
        return task

    return patch.dict(handler_registry.EVOLVE, {WaitStarted: start})


@breaks("policies", 168)
def decision_not_reported():
    """A decision escalates without a call of `on_escalation`."""
    return patch.object(escalation_hooks, "report", lambda *_: None)


@breaks("projections", 35)
def value_not_projected():
    """A published value reaches the log, but not the table from which it is read."""
    return patch.object(projector, "published_rows", lambda *_: [])


@breaks("policies", 6)
def limit_ignored():
    """A queue's running tasks take up none of its slots."""
    return patch.object(QueueCapacity, "_is_limited", lambda *_: False)


@breaks("policies", 115)
def trust_cached_settings():
    """A transaction assumes that the queues' cached settings are current, and the database does not check."""
    return patch.object(Assumptions, "add_empty_query", lambda *_, **__: None)


@breaks("log", 1)
def skipped_event():
    """Compaction leaves one event out of its archive."""
    return _wrapped(
        Archive, "write", lambda real, archive, records: real(archive, [*records[:2], *records[3:]])
    )


@breaks("liveness", 1)
def lost_timer():
    """The timers never find the delays and waits that are due."""

    def due(real, *arguments):
        found = real(*arguments)
        return found._replace(commands=[each for each in found.commands if type(each[1]) is not WakeTask])

    return _wrapped(timers, "due", due)
