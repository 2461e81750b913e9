"""This module carries a command through one transaction: load the run, decide, append events, project them.

Every command on a run goes through `run_transaction`. The group commit, a caller's own session and a step's
`ctx.transaction` differ only in the connection and the cache that they pass to it.
"""

import os
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any, TypeVar

from orchestrator.durations import micros
from orchestrator.engine.backlog_assignment import BacklogAssigner
from orchestrator.engine.cache import BYTES_PER_EVENT, LoadedRuns, ProcessCache, Stream
from orchestrator.engine.circuit_breakers import Breakers
from orchestrator.engine.non_run_streams import Registers
from orchestrator.engine.projector import project, status_of_state
from orchestrator.engine.running_task_cache import TaskCache
from orchestrator.errors import Conflict
from orchestrator.events.envelope import DECISION_PREFIX, PLAN_PREFIX, RUN_PREFIX, NewRecord, new_record
from orchestrator.events.types import (
    Payload,
    PlanRecorded,
    TaskAssigned,
    TaskClaimed,
    TaskCompleted,
    TaskDeferred,
    TaskEnqueued,
    TaskStolen,
)
from orchestrator.limits import MAX_NAME_CHARS
from orchestrator.observability import tracing
from orchestrator.queries.index_scan_bounds import IndexFloors
from orchestrator.queries.queue_snapshot import POLICY_PROBE, SETTINGS_PROBE, QueueSnapshot, build_snapshot
from orchestrator.queries.ready_tasks import LANES
from orchestrator.queries.workers import WorkerDirectory
from orchestrator.rules.children import ChildUpdate, Message, messages_for_relatives
from orchestrator.rules.circuit_breaker import ClaimOutcome, claim_outcome_of
from orchestrator.rules.claims import AssignTask, ClaimTask
from orchestrator.rules.graph import Graph
from orchestrator.rules.handler_registry import Command
from orchestrator.rules.owned_resources import affected_owners
from orchestrator.rules.state import DEADLINE_TASK, RunState, TaskState
from orchestrator.rules.state_machine import decide, evolve, follow_up
from orchestrator.rules.tasks import indexed_key_of, must_stop
from orchestrator.rules.waits import WakeTask
from orchestrator.store import log, outbox, rate_limits
from orchestrator.store.connection import Connection

T = TypeVar("T")

# Ends the auctions and marker claims that some tasks of a run own. Its last argument is the actor. The
# application supplies `coordination.owned_resources.settle_or_defer`, which the engine is not allowed to
# import.
SettleOwnership = Callable[["Transaction", Stream, list[TaskState], str], None]

# These events change only a task's row. After any other event the run's row is written too.
_TASK_ONLY_EVENTS = frozenset({TaskEnqueued, TaskAssigned, TaskStolen, TaskClaimed, TaskCompleted})
# A new run has this origin until its first event gets a position, so that it sorts after all stored runs.
_PROVISIONAL_ORIGIN = 2**62
_MAX_RECORDED_PLANS = 10_000
# The actor of `TaskAssigned` events, since the queue's policy chooses the backlog and no worker does.
_ASSIGNMENT_ACTOR = "queue"


def run_transaction(
    work: Callable[["Transaction"], T],
    connection: Connection,
    cache: ProcessCache,
    settle_ownership: SettleOwnership,
    epoch: int = 0,
    asked_at: float = 0,
) -> tuple["Transaction", T]:
    """Runs `work` in the connection's open transaction, and writes the events that it appends.

    Returns the `Transaction` and the result of `work`. The connection's owner commits. If `cache` will be
    used again, the owner then calls `Transaction.after_commit`.
    """
    transaction = Transaction(connection, cache, settle_ownership, epoch, asked_at)
    if cache.pending_declarations is not None:
        cache.pending_declarations(transaction)
        transaction.has_declared = True
    result = work(transaction)
    transaction.flush()
    return transaction, result


class TransactionQueues:
    """A `TransactionQueues` holds what one transaction knows about the queues: their settings and running
    tasks.

    It starts from what the process has cached. On PostgreSQL, the settings are checked in the transaction's
    first round trip.
    """

    def __init__(self, runs: LoadedRuns) -> None:
        self._runs = runs
        # The transaction has created something that `snapshot` does not show: a `RetryAfter` pause, or a task
        # with a fairness key, an affinity, a backlog or a limited queue.
        self.is_outdated = False
        # Nothing has been flushed since the task cache was refreshed.
        self.tasks_are_fresh = False
        self._tasks: TaskCache | None = None
        connection, cache = runs.connection, runs.cache
        cached = cache.queue_snapshot
        # With index floors in use, probing the tasks would scan dead index entries. The probe then reads
        # only the settings, and a claim checks each lane itself, starting from the floors.
        skip_tasks = (
            cached and (cached.routed or cached.settings.limited) and cache.tasks and cache.tasks.floors
        )
        self._probe = connection.prefetch(SETTINGS_PROBE if skip_tasks else POLICY_PROBE)
        needs_lanes = cached and cached.settings.limited and not skip_tasks
        self._lanes = connection.prefetch(LANES) if needs_lanes else partial(connection.rows, LANES)
        is_current = connection.is_only_writer and cached and cached.epoch == runs.epoch and not cached.routed
        self._snapshot = cached if is_current else None

    @property
    def snapshot(self) -> QueueSnapshot:
        """The queues' settings, and whether any ready task is subject to a limit or other queue policy."""
        if self._snapshot is None:
            runs = self._runs
            # On PostgreSQL, the query for the clock also fetches the probe's rows.
            _ = runs.now_us
            self._snapshot = build_snapshot(
                runs.connection, self._probe(), self._lanes, runs.cache.queue_snapshot, runs.epoch
            )
        return self._snapshot

    def reload_snapshot(self) -> None:
        """Reads the queues' settings again. Call it after writing a change to them."""
        connection = self._runs.connection
        self._snapshot = build_snapshot(
            connection, connection.rows(POLICY_PROBE), partial(connection.rows, LANES), None, self._runs.epoch
        )

    def tasks(self, *, refresh: bool = False) -> TaskCache:
        """Returns the cache of running tasks, as of this transaction's last write to the database.

        With `refresh`, it also includes the latest commits of other transactions.
        """
        if refresh or not self.tasks_are_fresh:
            self.refresh_tasks()
        return self._take_tasks()

    def refresh_tasks(self) -> bool:
        """Brings the task cache up to date, and returns whether any task may have changed."""
        self.tasks_are_fresh = True
        return self._take_tasks().refresh(self._runs.connection, self._runs.now_us)

    @property
    def floors(self) -> IndexFloors | None:
        """Where searches of the task indexes should begin to skip dead entries, or None for the front."""
        return self.tasks().floors if self._has_many_dead_entries else None

    def return_to_cache(self) -> None:
        """Saves what this transaction has read about queues in the process's cache. Call it after commit."""
        cache = self._runs.cache
        cache.tasks = self._tasks or cache.tasks
        if snapshot := self._snapshot or cache.queue_snapshot:
            cache.queue_snapshot = snapshot._replace(epoch=-1) if self.is_outdated else snapshot

    @cached_property
    def _has_many_dead_entries(self) -> bool:
        connection = self._runs.connection
        return not connection.is_only_writer and self._take_tasks().has_many_dead_entries(connection)

    def _take_tasks(self) -> TaskCache:
        if self._tasks is None:
            cache = self._runs.cache
            self._tasks, cache.tasks = cache.tasks or TaskCache(), None
        return self._tasks


class Transaction:
    """A `Transaction` executes commands on runs inside one database transaction.

    Its parts hold what it has read: `runs`, `queues`, `registers` and `breakers`. New events stay in memory
    until `flush` writes them with their projections. Create one with `run_transaction`.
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
        # The lanes in which this transaction has left a task ready.
        self.ready_lanes: set[str] = set()
        self.has_flushed = False
        self.has_declared = False
        self.has_deferred_work = False
        # Some work was skipped because another transaction had locked it, so a worker should poll again soon.
        self.contended = False
        # The earliest time at which a task that was skipped for any other reason may become claimable.
        self.next_poll_us: int | None = None
        # The runs with a task that must run alone in its process, which is not possible in this one.
        self.skipped_runs: set[str] = set()
        # The outcomes of claims that their circuit breakers have yet to count.
        self.claim_outcomes: list[ClaimOutcome] = cache.claim_outcomes.copy()
        self._settle_ownership = settle_ownership
        self._has_new_runs = False
        self._ended_runs: list[RunState] = []
        self._recorded_plans: set[str] = set()
        self._unflushed: list[NewRecord] = []
        # The tasks whose auctions or marker claims may have to end.
        self._owners: list[tuple[Stream, list[TaskState]]] = []

    @cached_property
    def registers(self) -> Registers:
        """Gives access to the streams that are not runs, such as those of queues and schedules."""
        return Registers(self.runs, self._add_record)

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
        stream = self.runs.streams[stream_id] = Stream(stream_id, state, _PROVISIONAL_ORIGIN + self.appended)
        stream.is_new = self._has_new_runs = True
        self.runs.unlocked.discard(stream_id)
        return stream

    def record_plan(self, graph: Graph, actor: str) -> None:
        """Appends a saga's plan to the log, unless the log already has it."""
        if graph.digest not in self.cache.recorded_plans and graph.digest not in self._recorded_plans:
            self._recorded_plans.add(graph.digest)
            stream_id = PLAN_PREFIX + graph.digest
            if not log.of_stream(self.connection, stream_id):
                event = PlanRecorded(plan=graph.plan)
                self._add_record(new_record(event, stream_id, 1, self.now_us, actor, None, b""))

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
        while stream.state.lineage is not None:
            self.load([parent_id := RUN_PREFIX + stream.state.lineage.parent])
            if (parent := self.find(parent_id)) is None:
                return
            self.apply_run_timeout(stream := parent, actor)

    def defer_to_outbox(self, stream_id: str) -> None:
        """Leaves an outbox entry, so that a worker does this stream's follow-up work later."""
        outbox.add(self.connection, stream_id, self.now_us)
        self.has_deferred_work = True

    def poll_again_at(self, at_us: int) -> None:
        """Asks the worker to poll again by `at_us`, when a task that was skipped may become claimable."""
        self.next_poll_us = min(at_us, self.next_poll_us or at_us)

    def update_breakers(self) -> None:
        """Counts this transaction's task successes and failures in their circuit breakers.

        An outcome whose breaker another transaction has locked is kept for a later try.
        """
        self.claim_outcomes = self.breakers.record(self.claim_outcomes)
        self.contended |= bool(self.claim_outcomes)

    def assign_backlogs(self) -> None:
        """Assigns newly ready tasks to particular workers, where an affinity or round robin asks for that."""
        assigner = BacklogAssigner(
            WorkerDirectory(self.connection), self.queues.snapshot.settings, self.cache.round_robin
        )
        for stream in self.changed.values():
            for task in stream.changed_tasks.values():
                if task.phase == "ready" and task.backlog is None and (worker := assigner.worker_for(task)):
                    self._apply(stream, AssignTask(task.id, worker), _ASSIGNMENT_ACTOR)

    def flush(self) -> None:
        """Writes the new events and their projections, so that this transaction's queries see them."""
        if self.claim_outcomes:
            self.update_breakers()
        if not self._unflushed:
            return
        if self.changed and (self.queues.is_outdated or self.queues.snapshot.settings.any_round_robin):
            self.assign_backlogs()
        changed = self.changed
        needs_positions, self._has_new_runs = self._has_new_runs, False
        positions = self.connection.append(self._unflushed, return_positions=needs_positions)
        if needs_positions:
            for position, record in zip(positions, self._unflushed, strict=True):
                if record.version == 1 and record.stream in changed:
                    changed[record.stream].origin = position
        project(self.connection, changed.values())
        for stream in changed.values():
            self._notify(stream)
            stream.is_new = stream.run_changed = False
            stream.changed_tasks.clear()
        self._unflushed, self.changed, self.has_flushed = [], {}, True
        self.queues.tasks_are_fresh = False

    def unload(self) -> None:
        """Flushes, and forgets all loaded runs, so that a very large transaction uses little memory."""
        self.flush()
        self.runs.streams.clear()
        self.runs.unlocked.clear()

    def after_commit(self) -> None:
        """Saves what this transaction knows in the process's cache, and ends finished runs' trace spans."""
        cache = self.cache
        self.runs.return_to_cache()
        self.queues.return_to_cache()
        if len(cache.recorded_plans) > _MAX_RECORDED_PLANS:
            cache.recorded_plans.clear()
        cache.recorded_plans |= self._recorded_plans
        cache.claim_outcomes = self.claim_outcomes
        if self.has_declared:
            cache.pending_declarations = None
        if self._ended_runs and (spans := tracing.spans()):
            for state in self._ended_runs:
                spans.ended(state)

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
        cause, appended, was_past_pivot = None, [], bool(state.pivots)
        if events and stream.id not in self.changed:
            self.changed[stream.id] = stream
            stream.ended_as = None if state.ended_us is None else state.outcome
        while events:
            first_version = state.version + 1
            for event in events:
                self._append(stream, event, now_us, actor, cause)
                cause = cause or first_version
            appended += events
            events = follow_up(state, now_us)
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

    def _add_record(self, record: NewRecord) -> None:
        self.appended += 1
        self._unflushed.append(record)

    def _append(self, stream: Stream, event: Payload, now_us: int, actor: str, cause: int | None) -> None:
        """Adds one event to a run, updates the run's state, and notes which rows must be written."""
        state = stream.state
        task_id = event.task if event.of_task else None  # type: ignore[attr-defined]
        if cause is None and task_id is not None:
            cause = state.tasks[task_id].version
        record = new_record(event, stream.id, state.version + 1, now_us, actor, cause, stream.hash)
        self.appended += 1
        self._unflushed.append(record)
        stream.hash = record.hash
        stream.size_bytes += len(record.data) + BYTES_PER_EVENT
        was_undoing = state.stop_us is not None
        evolve(state, event, now_us)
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
        if type(event) not in _TASK_ONLY_EVENTS or state.children:
            stream.run_changed = True
            if state.undoing and not was_undoing:
                # Each running task now has a time by which it must stop.
                stream.changed_tasks.update(state.open)

    def _put_on_hold(self, task: TaskState, deferred: TaskDeferred) -> None:
        """Pauses claims for the task's fairness key or whole queue, for the delay that `RetryAfter` gave."""
        key = indexed_key_of(task) if deferred.scope == "key" else None
        until_us = self.now_us + micros(deferred.delay)
        rate_limits.add_hold(self.connection, task.action.queue, key or "", until_us, self.now_us)
        self.queues.is_outdated = True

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
        settings = self.queues.snapshot.settings
        for task in stream.changed_tasks.values():
            if task.phase != "running" and task.action.queue in settings.with_slots:
                self.connection.notify("work")
            if task.phase == "ready":
                self.ready_lanes.add(task.action.lane)
                self.queues.is_outdated |= task.action.queue in settings.limited
                self.connection.notify("work")
            elif task.phase == "running":
                # The owner of a backlog may have no free slot now, which lets other workers steal from it.
                if task.backlog or must_stop(state, task):
                    self.connection.notify("work")
            elif task.due_us is not None or task.wait is not None:
                self.connection.notify("work" if task.due_us else "settled")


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
