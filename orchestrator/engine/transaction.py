"""This module carries a command through one transaction: load the run, decide, append events, project them.

Every command on a run goes through `Transaction.run`. The group commit, a caller's own session and a step's
`ctx.transaction` differ only in the connection and the cache that they give it.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, TypeVar

from orchestrator.durations import micros
from orchestrator.engine.backlog_assignment import BacklogAssigner
from orchestrator.engine.cache import ProcessCache
from orchestrator.engine.circuit_breakers import Breakers
from orchestrator.engine.loaded_runs import LoadedRuns
from orchestrator.engine.non_run_streams import Registers
from orchestrator.engine.projector import project, status_of_state
from orchestrator.engine.run_stream import BYTES_PER_EVENT, Stream
from orchestrator.engine.transaction_queues import TransactionQueues
from orchestrator.errors import Conflict
from orchestrator.events.envelope import DECISION_PREFIX, PLAN_PREFIX, RUN_PREFIX, NewRecord, new_record
from orchestrator.events.types import (
    Checkpointed,
    ChunksRetracted,
    ChunksWritten,
    DescendantSpent,
    InputReplaced,
    LabelsSet,
    Payload,
    PlanRecorded,
    RunContinued,
    RunEnded,
    RunStarted,
    Spent,
    StepCalled,
    TaskAssigned,
    TaskClaimed,
    TaskCompleted,
    TaskDeferred,
    TaskDue,
    TaskEnqueued,
    TaskStolen,
    ValuePublished,
    WaitEnded,
)
from orchestrator.limits import MAX_NAME_CHARS
from orchestrator.observability import tracing
from orchestrator.queries.workers import WorkerDirectory
from orchestrator.rules.children import ChildUpdate, Message, messages_for_relatives
from orchestrator.rules.circuit_breaker import ClaimOutcome, claim_outcome_of
from orchestrator.rules.claims import AssignTask, ClaimTask
from orchestrator.rules.graph import Graph
from orchestrator.rules.handler_registry import Command
from orchestrator.rules.owned_resources import affected_owners
from orchestrator.rules.state import DEADLINE_TASK, RunState, TaskState, WaitState
from orchestrator.rules.state_machine import decide, evolve, follow_up
from orchestrator.rules.tasks import indexed_key_of, must_stop
from orchestrator.rules.waits import WakeTask
from orchestrator.store import log, outbox, rate_limits
from orchestrator.store.connection import Connection, queue_topic
from orchestrator.store.statement_builders import PROVISIONAL_ORIGIN

T = TypeVar("T")

# Ends the auctions and marker claims that some tasks of a run own, and passes an entity's turn to or from
# the run. Its last argument is the actor. The application supplies
# `coordination.deferred_work.settle_or_defer`, which the engine is not allowed to import.
SettleOwnership = Callable[["Transaction", Stream, list[TaskState], str], None]

# These events change only a task's row. After any other event the run's row is written too.
_TASK_ONLY_EVENTS = frozenset(
    {TaskEnqueued, StepCalled, TaskAssigned, TaskStolen, TaskClaimed, TaskCompleted}
)
# These events end no other worker's claim, and set no timer beyond those that their task's row shows.
_ROUTINE_EVENTS = _TASK_ONLY_EVENTS | {RunStarted, RunEnded, Checkpointed, Spent, DescendantSpent}
_REPLACING_EVENTS = frozenset({InputReplaced, RunContinued, LabelsSet, ValuePublished})
# A transaction lists the tasks that it leaves ready, up to this many.
_MAX_LISTED_READY = 1_024
_MAX_RECORDED_PLANS = 10_000
# The actor of `TaskAssigned` events, since the queue's policy chooses the backlog and no worker does.
_ASSIGNMENT_ACTOR = "queue"


def run_transaction(
    work: Callable[["Transaction"], T],
    connection: Connection,
    cache: ProcessCache,
    settle_ownership: SettleOwnership,
) -> tuple["Transaction", T]:
    """Runs `work` in the connection's open transaction, and writes the events that it appends.

    Returns the `Transaction` and the result of `work`. The connection's owner commits. If `cache` will be
    used again, the owner then calls `Transaction.after_commit`.
    """
    transaction = Transaction(connection, cache, settle_ownership, epoch=0, asked_at=0)
    return transaction, transaction.run(work)


class Transaction:
    """A `Transaction` executes commands on runs inside one database transaction.

    Its parts hold what it has read: `runs`, `queues`, `registers` and `breakers`. New events stay in memory
    until `flush` writes them with their projections.
    """

    def __init__(
        self,
        connection: Connection,
        cache: ProcessCache,
        settle_ownership: SettleOwnership,
        epoch: int,
        asked_at: float,
    ) -> None:
        self.connection = connection
        self.cache = cache
        self.epoch = epoch
        # When this process asked the database for the transaction, by the steady clock.
        self.asked_at = asked_at
        self.runs = LoadedRuns(connection, cache, epoch)
        self.queues = TransactionQueues(self.runs)
        # The number of events so far, flushed or not.
        self.appended = 0
        # The runs with events that have not been flushed.
        self.changed: dict[str, Stream] = {}
        # The runs that have ended or escalated, for the callers that wait on them.
        self.settled: list[Stream] = []
        # Some run's output stream has changed.
        self.has_chunks = False
        # The lanes in which this transaction has left a task ready.
        self.ready_lanes: set[str] = set()
        # The tasks that were ready when they were written, or None if there were too many to list.
        self.ready_tasks: list[tuple[Stream, TaskState]] | None = []
        # An event may have set a timer or ended a claim, so this process's workers must check for those.
        self.needs_sweep = False
        # A task that is subject to a queue policy may have become claimable.
        self.affects_policies = False
        # No other transaction of this process may be prepared until this one has ended.
        self.must_commit_alone = bool(cache.claim_outcomes or cache.pending_declarations)
        # A caller is waiting for this transaction, which is not just a worker's poll.
        self.has_callers = False
        self.has_flushed = False
        self.has_declared = False
        self.has_deferred_work = False
        # Some work was skipped because another transaction had locked it, so a worker should poll again soon.
        self.contended = False
        # The earliest time at which a task that was skipped for any other reason may become claimable.
        self.next_poll_us: int | None = None
        # The runs with a task that must run alone in its process, which is not possible in this one.
        self.skipped_runs: set[str] = set()
        # By the id of a run that has just got its entity's turn: the entity's state, if that was at hand.
        self.entity_states: dict[str, list[Any]] = {}
        # The outcomes of claims that their circuit breakers have yet to count.
        self.claim_outcomes: list[ClaimOutcome] = cache.claim_outcomes.copy()
        self._settle_ownership = settle_ownership
        # The runs that this transaction has created, until their first events have positions in the log.
        self._new_runs: list[Stream] = []
        self._first_positions: Callable[[], dict[str, int]] = dict
        self._ended_runs: list[RunState] = []
        self._ended_questions: list[tuple[RunState, WaitState, WaitEnded, int]] = []
        self._recorded_plans: set[str] = set()
        self._unflushed: list[NewRecord] = []
        # The tasks whose auctions or marker claims may have to end.
        self._owners: list[tuple[Stream, list[TaskState]]] = []

    @cached_property
    def registers(self) -> Registers:
        """Gives access to the streams that are not runs, such as those of queues and schedules."""
        return Registers(self.runs, self._add_non_run_record)

    @cached_property
    def breakers(self) -> Breakers:
        return Breakers(self.runs, self.registers, self.poll_again_at)

    @cached_property
    def decisions(self) -> dict[str, Any]:
        """The state of each vote, consensus or auction that this transaction has locked, by id.

        The `coordination` package fills this in, with `DecisionState` objects.
        """
        return {}

    @property
    def now_us(self) -> int:
        """The database's time in microseconds, for new events.

        It is read again after each job of a group commit, and on PostgreSQL also after each lock and each
        read of a run.
        """
        return self.runs.now_us

    @property
    def unclaimable(self) -> set[str]:
        """The streams of the runs whose tasks this transaction must not claim, such as unreadable runs."""
        return self.cache.unreadable | self.skipped_runs if self.skipped_runs else self.cache.unreadable

    def run(self, work: Callable[["Transaction"], T]) -> T:
        """Calls `work`, writes the events that it appends, and returns its result."""
        if self.cache.pending_declarations is not None:
            self.cache.pending_declarations(self)
            self.has_declared = True
        result = work(self)
        self._write(is_last=True)
        self.queues.before_commit()
        return result

    def stop_assuming(self) -> int:
        """Makes the rest of the transaction read from the database, and returns the database's time."""
        self.connection.is_optimistic, self.must_commit_alone = False, True
        self.runs.refresh_clock()
        return self.now_us

    def load(self, stream_ids: Iterable[str], *, lock: bool = True) -> None:
        """Reads these runs in one batch, so that `find` and `peek` can return them.

        With `lock`, it also locks the runs that no other transaction has locked.
        """
        self.runs.load(stream_ids, lock)

    def get(self, stream_id: str, *, lock: bool = True) -> Stream:
        """Loads a run and returns it, locked if `lock` is true.

        Raises `NotFound` or `Unreadable`, or `Busy` if another transaction has the lock.
        """
        return self.runs.get(stream_id, lock)

    def peek(self, stream_id: str) -> Stream | None:
        """Returns a run that `load` has read, locked or not, or None if it is missing or unreadable."""
        return self.runs.streams.get(stream_id)

    def find(self, stream_id: str) -> Stream | None:
        """Returns a run that `load` has read and locked, or else None."""
        return None if stream_id in self.runs.unlocked else self.runs.streams.get(stream_id)

    def is_busy(self, stream_id: str) -> bool:
        """Returns whether `load` has read this run without getting its lock."""
        return stream_id in self.runs.unlocked and stream_id in self.runs.streams

    def peek_or_load(self, stream_id: str) -> Stream | None:
        """Loads a run without locking it. Returns None if it does not exist, and may raise `Unreadable`."""
        self.runs.load((stream_id,), lock=False)
        return self.runs.peek_or_raise(stream_id)

    def loaded(self) -> list[Stream]:
        """Returns all the runs that this transaction has in memory."""
        return list(self.runs.streams.values())

    def get_or_create(self, stream_id: str, graph: Graph, actor: str) -> Stream:
        """Returns a run that `load` has read, or else creates an empty run of the saga `graph`.

        The caller must then execute `StartRun`. A new run has no lock. If another transaction creates the
        same run, the log's unique key fails one of the two transactions.
        """
        if stream := self.runs.peek_or_raise(stream_id):
            return stream
        self.record_plan(graph, actor)
        state = RunState(stream_id.removeprefix(RUN_PREFIX), graph)
        stream = self.runs.streams[stream_id] = Stream(stream_id, state, PROVISIONAL_ORIGIN + self.appended)
        stream.is_new = True
        self._new_runs.append(stream)
        self.runs.unlocked.discard(stream_id)
        return stream

    def record_plan(self, graph: Graph, actor: str) -> None:
        """Appends a saga's plan to the log, unless the log already has it."""
        if graph.digest not in self.cache.recorded_plans and graph.digest not in self._recorded_plans:
            self._recorded_plans.add(graph.digest)
            stream_id = PLAN_PREFIX + graph.digest
            if not log.of_stream(self.connection, stream_id):
                event = PlanRecorded(plan=graph.plan)
                self._add_non_run_record(new_record(event, stream_id, 1, self.now_us, actor, None, b""))

    def execute(self, stream: Stream, command: Command, actor: str) -> None:
        """Appends the events that a command causes in its run, and in the run's ancestors and descendants.

        If the rules refuse the command, this raises, and the command changes nothing.
        """
        # A claim has already applied the run's timeout, before it checked that the task was ready.
        if stream.state.deadline_us is not None and type(command) is not ClaimTask:
            self.apply_run_timeout(stream, actor)
        if messages := self._apply(stream, command, actor):
            self._deliver(stream, messages, actor)
        if self._owners:
            self._settle_owners(actor)

    def apply_run_timeout(self, stream: Stream, actor: str) -> None:
        """Times out a locked run whose deadline has passed, even if no worker has fired that timer yet."""
        deadline_us = stream.state.deadline_us
        if deadline_us is not None and deadline_us <= self.now_us and stream.id not in self.runs.unlocked:
            self._deliver(stream, self._apply(stream, WakeTask(DEADLINE_TASK), actor), actor)
            self._settle_owners(actor)

    def apply_ancestor_timeouts(self, stream: Stream, actor: str) -> None:
        """Times out those ancestors of a child run whose deadlines have passed.

        Call it before claiming the child's pivot step, which cannot be undone. After that claim, the
        ancestors can no longer be undone either.
        """
        for ancestor in self.ancestors(stream):
            self.apply_run_timeout(ancestor, actor)

    def ancestors(self, stream: Stream) -> Iterator[Stream]:
        """Loads and yields the runs above a locked run, from its parent upwards."""
        while stream.state.lineage is not None:
            self.load([parent_id := RUN_PREFIX + stream.state.lineage.parent])
            if (parent := self.find(parent_id)) is None:
                return
            yield (stream := parent)

    def defer_to_outbox(self, stream_id: str) -> None:
        """Leaves an outbox entry, so that a worker does this stream's follow-up work later."""
        outbox.add(self.connection, stream_id, self.now_us)
        self.has_deferred_work = self.needs_sweep = True

    def poll_again_at(self, at_us: int) -> None:
        """Asks the worker to poll again by `at_us`, when a task that was skipped may become claimable."""
        self.next_poll_us = min(at_us, self.next_poll_us or at_us)

    def update_breakers(self) -> None:
        """Counts this transaction's task successes and failures in their circuit breakers.

        An outcome whose breaker another transaction has locked is kept for a later try.
        """
        self.claim_outcomes, self.must_commit_alone = self.breakers.record(self.claim_outcomes), True
        self.contended |= bool(self.claim_outcomes)

    def assign_backlogs(self) -> None:
        """Assigns newly ready tasks to particular workers, where an affinity or round robin asks for that."""
        assigner = BacklogAssigner(
            WorkerDirectory(self.connection), self.queues.settings, self.cache.round_robin
        )
        for stream in self.changed.values():
            for task in stream.changed_tasks.values():
                if task.phase == "ready" and task.backlog is None and (worker := assigner.worker_for(task)):
                    self._apply(stream, AssignTask(task.id, worker), _ASSIGNMENT_ACTOR)

    def flush(self) -> None:
        """Writes the new events and their projections, so that this transaction's queries see them."""
        self._write(is_last=False)

    def unload(self) -> None:
        """Flushes, and forgets all loaded runs, so that a very large transaction uses little memory."""
        self._write(is_last=True)
        self._new_runs = []
        self.runs.streams.clear()
        self.runs.unlocked.clear()

    def after_commit(self) -> None:
        """Saves what this transaction knows in the process's cache, and ends finished runs' trace spans."""
        cache = self.cache
        self._set_origins()
        self.runs.return_to_cache()
        self.queues.return_to_cache()
        if len(cache.recorded_plans) > _MAX_RECORDED_PLANS:
            cache.recorded_plans.clear()
        cache.recorded_plans |= self._recorded_plans
        if self.must_commit_alone:
            cache.claim_outcomes = self.claim_outcomes
        if self.has_declared:
            cache.pending_declarations = None
        if (self._ended_runs or self._ended_questions) and (spans := tracing.spans()):
            for question in self._ended_questions:
                spans.question(*question)
            for state in self._ended_runs:
                spans.ended(state)

    def _write(self, *, is_last: bool) -> None:
        """Sends the new events and their projections to the database.

        With `is_last`, the changed runs get no more commands in this transaction. There is then no need to
        wait for the positions of new runs.
        """
        if self.claim_outcomes:
            self.update_breakers()
        if not self._unflushed:
            return
        changed = self.changed.values()
        if changed and (self.queues.settings.any_round_robin or self.queues.is_outdated):
            self.assign_backlogs()
        self._first_positions = self.connection.append(self._unflushed)
        if self._new_runs:
            if not is_last:
                self.connection.wait()
            self._set_origins()
        project(self.connection, changed)
        for stream in changed:
            self._notify(stream)
            stream.is_new = stream.run_changed = False
            stream.changed_tasks.clear()
            stream.replaced = None
        self._unflushed, self.changed, self.has_flushed = [], {}, True
        self.queues.tasks_are_fresh = False

    def _set_origins(self) -> None:
        """Gives each new run the log position of its first event, if the database has reported those."""
        if self._new_runs and (positions := self._first_positions()):
            for stream in self._new_runs:
                stream.origin = positions.get(stream.id, stream.origin)
            self._new_runs = []

    def _apply(self, stream: Stream, command: Command, actor: str) -> list[Message]:
        """Appends the events that a command causes in one run.

        Returns the messages that this sends to the run's parent and child runs.
        """
        state, now_us = stream.state, self.runs.now_us
        try:
            events = decide(state, command, now_us)
        except Conflict as conflict:
            conflict.current = status_of_state(state)
            raise
        assert not (events and stream.id in self.runs.unlocked), "a run must be locked to gain events"
        cause, appended, was_past_pivot = None, events, bool(state.pivots)
        if events and stream.id not in self.changed:
            self.changed[stream.id] = stream
            stream.ended_as = None if state.ended_us is None else state.outcome
        while events:
            first_version = state.version + 1
            for event in events:
                self._append(stream, event, now_us, actor, cause)
                cause = cause or first_version
            if events := follow_up(state, now_us):
                appended += events
        return (
            messages_for_relatives(state, command, appended, was_past_pivot)
            if state.children or state.lineage
            else []
        )

    def _deliver(self, sender: Stream, messages: list[Message], actor: str) -> None:
        """Delivers a run's messages to its parent and child runs, and then the messages that those send.

        A root run and its descendants share the lock that `sender` has, so no other transaction holds any of
        these runs.
        """
        while messages:
            self.load([RUN_PREFIX + message.run for message in messages if message.graph is None])
            batch, messages = messages, []
            for run_id, command, graph in batch:
                if graph is not None:
                    child = self.get_or_create(RUN_PREFIX + run_id, graph, actor)
                    child.root, child.root_origin = sender.root, sender.tree_origin
                if receiver := self.runs.relative(RUN_PREFIX + run_id, sender):
                    if (
                        receiver.state.deadline_us is not None
                        and type(command) is ChildUpdate
                        and not command.past_pivot
                    ):
                        messages += self._apply(receiver, WakeTask(DEADLINE_TASK), actor)
                    messages += self._apply(receiver, command, actor)

    def _settle_owners(self, actor: str) -> None:
        owners, self._owners = self._owners, []
        for stream, tasks in owners:
            self._settle_ownership(self, stream, tasks, actor)

    def _add_non_run_record(self, record: NewRecord) -> None:
        self.needs_sweep = True
        self.appended += 1
        self._unflushed.append(record)

    def _append(self, stream: Stream, event: Payload, now_us: int, actor: str, cause: int | None) -> None:
        """Adds one event to a run, updates the run's state, and notes which rows must be written."""
        state, kind = stream.state, type(event)
        task_id = event.task if event.of_task else None  # type: ignore[attr-defined]
        if cause is None and task_id is not None:
            # A task that a function creates has no event yet, so its cause is its creator's latest event.
            cause = (state.tasks.get(task_id) or state.tasks[event.of]).version  # type: ignore[attr-defined]
        record = new_record(event, stream.id, state.version + 1, now_us, actor, cause, stream.hash)
        self.appended += 1
        self._unflushed.append(record)
        stream.hash = record.hash
        stream.size_bytes += len(record.data) + BYTES_PER_EVENT
        was_undoing = state.stop_us is not None
        if type(event) is WaitEnded and (wait := state.tasks[event.task].wait) and wait.question:
            self._ended_questions.append((state, wait, event, now_us))
        evolve(state, event, now_us)
        if kind is ChunksWritten or kind is ChunksRetracted:
            # Chunk events change no row of a run or a task.
            self.has_chunks = True
            self.connection.notify("chunks")
            return
        if kind in _REPLACING_EVENTS:
            stream.on_replacing(event)
        if task_id is not None:
            task = stream.changed_tasks[task_id] = state.tasks[task_id]
            if task.role == "fallback" and task.of is not None:
                stream.changed_tasks[task.of.id] = task.of
            if task.action.breaker and (outcome := claim_outcome_of(task.action.breaker, state.id, event)):
                self.claim_outcomes.append(outcome)
            if task.key or task.affinity or task.backlog:
                self.queues.is_outdated = True
            if type(event) is TaskDeferred and event.scope != "task":
                self._put_on_hold(task, event)
        elif DEADLINE_TASK in state.tasks:
            stream.changed_tasks[DEADLINE_TASK] = state.tasks[DEADLINE_TASK]
        if state.has_owned and (
            owners := affected_owners(state, event, state.tasks[task_id] if task_id else None)
        ):
            self._owners.append((stream, owners))
        if kind not in _TASK_ONLY_EVENTS or state.children:
            stream.run_changed = True
            self.needs_sweep |= kind not in _ROUTINE_EVENTS
            if (
                state.source
                and state.source.entity
                and (kind is RunEnded or (kind is TaskDue and state.gated))
            ):
                self._owners.append((stream, []))
            if state.undoing and not was_undoing:
                # Each running task now has a time by which it must stop.
                stream.changed_tasks.update(state.open)

    def _put_on_hold(self, task: TaskState, deferred: TaskDeferred) -> None:
        """Pauses claims for the task's fairness key or whole queue, for the delay that `RetryAfter` gave."""
        key = indexed_key_of(task) if deferred.scope == "key" else None
        until_us = self.now_us + micros(deferred.delay)
        rate_limits.add_hold(self.connection, task.action.queue, key or "", until_us, self.now_us)
        self.queues.is_outdated = self.queues.has_added_hold = True

    def _notify(self, stream: Stream) -> None:
        """Announces those changes of a run that other workers or waiting callers need to know about.

        A run that one worker carries from step to step wakes nobody.
        """
        state = stream.state
        if stream.run_changed and (state.ended_us is not None or state.escalated):
            self.settled.append(stream)
            if stream.ended_as is None and state.ended_us is not None:
                self._ended_runs.append(state)
            self.connection.notify("settled")
        if state.source is not None and state.source.auction is not None and not stream.is_new:
            self.defer_to_outbox(DECISION_PREFIX + state.source.auction)
        settings = self.queues.settings
        for task in stream.changed_tasks.values():
            phase, queue = task.phase, task.action.queue
            if phase == "running":
                # The owner of a backlog may have no free slot now, which lets other workers steal from it.
                if task.backlog or must_stop(state, task):
                    self.connection.notify("work")
                # No worker of this process renews an external agent's lease.
                self.needs_sweep |= task.timeout_us is not None or task.action.code is None
                continue
            if queue in settings.limited:
                self.affects_policies = True
                self.queues.is_outdated |= phase == "ready"
            if phase == "ready" or queue in settings.with_slots:
                self.connection.notify("ready")
                self.connection.notify(queue_topic(queue))
            if phase == "ready":
                self._note_ready(stream, task)
            elif task.due_us is not None or task.wait is not None:
                self.needs_sweep = True
                self.connection.notify("work" if task.due_us else "settled")

    def _note_ready(self, stream: Stream, task: TaskState) -> None:
        self.ready_lanes.add(task.action.lane)
        if self.ready_tasks is not None:
            self.ready_tasks.append((stream, task))
            if len(self.ready_tasks) > _MAX_LISTED_READY:
                self.ready_tasks = None


def unused_stream(transaction: Transaction, run_id: str) -> str:
    """Returns a free stream id for a run that the engine itself starts, such as an auction winner's task.

    If `run_id` is taken or too long, the result is a prefix of it with a random suffix.
    """
    stream_id = RUN_PREFIX + run_id
    if len(run_id) <= MAX_NAME_CHARS:
        transaction.load([stream_id], lock=False)
        if not (transaction.peek(stream_id) or stream_id in transaction.cache.unreadable):
            return stream_id
    return f"{stream_id[: MAX_NAME_CHARS // 2]}:{os.urandom(12).hex()}"
