"""The one way through: load a stream, decide, append the events, project them.

MERGED: What a transaction knows of the queues' policies, and how it keeps that up to date.
"""

from functools import cached_property, partial

from orchestrator.coordination.decisions.state import DecisionState
from orchestrator.durations import micros
from orchestrator.engine.backlogs import BacklogAssigner
from orchestrator.engine.breakers import Breakers
from orchestrator.engine.cache import BYTES_PER_EVENT, Stream
from orchestrator.engine.loaded_runs import LoadedRuns, ProcessCache, UnreadableRelative
from orchestrator.engine.projector import project
from orchestrator.engine.registers import Registers
from orchestrator.engine.task_cache import TaskCache
from orchestrator.errors import Conflict
from orchestrator.events.catalog import Unreadable
from orchestrator.events.envelope import DECISION_PREFIX, PLAN_PREFIX, RUN_PREFIX, Sealed, seal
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
from orchestrator.observability import tracing
from orchestrator.queries.index_floors import IndexFloors
from orchestrator.queries.queue_snapshot import POLICY_PROBE, SETTINGS_PROBE, QueueSnapshot, survey
from orchestrator.queries.ready_tasks import LANES
from orchestrator.queries.run_status import status_of_state
from orchestrator.queries.workers import WorkerDirectory
from orchestrator.rules import priority
from orchestrator.rules.breaker import ClaimOutcome, verdict_of
from orchestrator.rules.children import Message, letters
from orchestrator.rules.commands import AssignTask, ChildUpdate, ClaimTask, Command, WakeTask
from orchestrator.rules.common import must_stop
from orchestrator.rules.decide import decide
from orchestrator.rules.evolve import evolve
from orchestrator.rules.follow_up import follow_up
from orchestrator.rules.graph import Graph
from orchestrator.rules.ownership import concerned
from orchestrator.rules.state import DEADLINE, RunState, TaskState
from orchestrator.store import log, outbox, rate_limits
from orchestrator.store.connection import Connection
from orchestrator.store.database import Busy


class Surveying(LoadedRuns):
    def __init__(self, connection: Connection, memory: ProcessCache, epoch: int) -> None:
        super().__init__(connection, memory, epoch)
        self.has_declared = False
        # It has made what its survey cannot show: a hold, or a task with a key, affinity, backlog or limit.
        self.outgrew_survey = False
        self._tasks: TaskCache | None = None
        # Nothing has been flushed since the cache of tasks was refreshed.
        self._tasks_are_fresh = False
        known = memory.survey
        # A search for routed tasks would walk their dead entries. A claim has floors, and looks itself.
        skips = known and (known.routed or known.queues.limited) and memory.tasks and memory.tasks.floors
        self._glance = connection.ahead(SETTINGS_PROBE if skips else POLICY_PROBE)
        is_limited = known and known.queues.limited and not skips
        self._lanes = connection.ahead(LANES) if is_limited else partial(connection.rows, LANES)
        still_holds = connection.exclusive and known and known.epoch == epoch and not known.routed
        self._survey = known if still_holds else None

    @property
    def survey(self) -> QueueSnapshot:
        if self._survey is None:
            # On a server, the clock's round trip brings the glance along.
            _ = self.now_us
            self._survey = survey(
                self.connection, self._glance(), self._lanes, self.memory.survey, self.epoch
            )
        return self._survey

    def tasks(self, *, again: bool = False) -> TaskCache:
        """As of the latest flush. With `again`, it has all that others have committed until now."""
        if again or not self._tasks_are_fresh:
            self.refresh_tasks()
        return self._take_tasks()

    def refresh_tasks(self) -> bool:
        """Returns whether any task may have changed."""
        self._tasks_are_fresh = True
        return self._take_tasks().refresh(self.connection, self.now_us)

    @property
    def floors(self) -> IndexFloors | None:
        """Where searches of the tasks begin, if not at the front of their indexes."""
        return self.tasks().floors if self._has_many_dead else None

    @cached_property
    def _has_many_dead(self) -> bool:
        return not self.connection.exclusive and self._take_tasks().has_many_dead(self.connection)

    def _take_tasks(self) -> TaskCache:
        if self._tasks is None:
            self._tasks, self.memory.tasks = self.memory.tasks or TaskCache(), None
        return self._tasks

    def declare(self) -> None:
        """What the application says of its queues and triggers, ahead of its first write."""
        if self.memory.undeclared is not None:
            self.memory.undeclared(self)
            self.has_declared = True

    def survey_again(self) -> None:
        """Once a change to a queue's stream is flushed."""
        rows = self.connection.rows
        self._survey = survey(self.connection, rows(POLICY_PROBE), partial(rows, LANES), None, self.epoch)

    def _hold(self, task: TaskState, deferred: TaskDeferred) -> None:
        key = priority.key_of(task) if deferred.scope == "key" else None
        until_us = self.now_us + micros(deferred.delay)
        rate_limits.hold(self.connection, task.action.queue, key or "", until_us, self.now_us)
        self.outgrew_survey = True

    def _remember_survey(self) -> None:
        self.memory.tasks = self._tasks or self.memory.tasks
        if self.has_declared:
            self.memory.undeclared = None
        if known := self._survey or self.memory.survey:
            self.memory.survey = known._replace(epoch=-1) if self.outgrew_survey else known


# These change a task's row and nothing else. After any other event the run's row is written too.
_TASK_ONLY = frozenset({TaskEnqueued, TaskAssigned, TaskStolen, TaskClaimed, TaskCompleted})
# Until a new run's first event has a position, the run sorts after all that have one.
_UNPLACED = 2**62
_MAX_KNOWN_PLANS = 10_000
# No one worker decides where a task goes.
_DEALER = "queue"


class Transaction(Surveying):
    def __init__(self, connection: Connection, memory: ProcessCache, epoch: int, asked_at: float) -> None:
        super().__init__(connection, memory, epoch)
        # When, by the steady clock, the database was asked for.
        self.asked_at = asked_at
        self.appended = 0
        # Streams with events that are not flushed yet.
        self.changed: dict[str, Stream] = {}
        # Runs that have ended or are escalated, for those who wait on them.
        self.settled: list[Stream] = []
        # The lanes of the tasks that were left ready.
        self.offered: set[str] = set()
        self.flushed = False
        self.has_reminded = False
        # Something was passed over because another transaction held it, and needs another look soon.
        self.contended = False
        # When a task that was passed over for another reason may be ready to claim.
        self.look_again_us: int | None = None
        # Runs with a task that must run alone, and cannot here.
        self.passed_over: set[str] = set()
        self.verdicts: list[ClaimOutcome] = memory.verdicts.copy()
        self._has_begun = False
        self._ended: list[RunState] = []
        self._plans: set[str] = set()
        self._pending: list[Sealed] = []
        # The tasks whose auctions or marker claims may have to end.
        self._owners: list[tuple[Stream, list[TaskState]]] = []

    @cached_property
    def registers(self) -> Registers:
        return Registers(self, self._add)

    @cached_property
    def breakers(self) -> Breakers:
        return Breakers(self, self.registers, self.look_again)

    @cached_property
    def decisions(self) -> dict[str, DecisionState]:
        """Those that it holds, by id."""
        return {}

    @property
    def unclaimable(self) -> set[str]:
        return self.memory.unreadable | self.passed_over if self.passed_over else self.memory.unreadable

    def remind(self, stream_id: str) -> None:
        outbox.leave(self.connection, stream_id, self.now_us)
        self.has_reminded = True

    def look_again(self, at_us: int) -> None:
        self.look_again_us = min(at_us, self.look_again_us or at_us)

    def record_plan(self, graph: Graph, actor: str) -> None:
        if graph.digest not in self.memory.recorded_plans and graph.digest not in self._plans:
            self._plans.add(graph.digest)
            plan = PLAN_PREFIX + graph.digest
            if not log.of_stream(self.connection, plan):
                self._add(seal(PlanRecorded(plan=graph.plan), plan, 1, self.now_us, actor, None, b""))

    def get_or_begin(self, stream_id: str, graph: Graph, actor: str) -> Stream:
        """A run that `load` was asked for, or else an empty one of this plan, which `Start` must follow.

        A new stream has no lock. If another transaction begins it too, the log's unique key stops one.
        """
        if stream := self._readable(stream_id):
            return stream
        self.record_plan(graph, actor)
        state = RunState(stream_id.removeprefix(RUN_PREFIX), graph)
        stream = self._loaded[stream_id] = Stream(stream_id, state, _UNPLACED + self.appended)
        stream.is_new = self._has_begun = True
        self._unheld.discard(stream_id)
        return stream

    def execute(self, stream: Stream, command: Command, actor: str) -> None:
        """Append what the command calls for, and all that follows from it. A refusal changes nothing."""
        if stream.state.deadline_us is not None and type(command) is not ClaimTask:
            # Whoever claims has caught up before it saw the task ready.
            self.catch_up(stream, actor)
        if post := self._apply(stream, command, actor):
            self._deliver(stream, post, actor)
        if self._owners:
            self._settle_owned(actor)

    def catch_up(self, stream: Stream, actor: str) -> None:
        """A run's timeout takes effect before any later command, whether or not a sweep has seen it."""
        deadline_us = stream.state.deadline_us
        if deadline_us is not None and deadline_us <= self.now_us and stream.id not in self._unheld:
            self._deliver(stream, self._apply(stream, WakeTask(DEADLINE), actor), actor)
            self._settle_owned(actor)

    def catch_up_ancestors(self, stream: Stream, actor: str) -> None:
        """Before a child's pivot is claimed, which would bind them."""
        while stream.state.lineage is not None:
            self.load([parent_id := RUN_PREFIX + stream.state.lineage.parent])
            if (parent := self.find(parent_id)) is None:
                return
            self.catch_up(stream := parent, actor)

    def judge(self) -> None:
        """Tell the breakers how their steps have fared."""
        self.verdicts = self.breakers.hear(self.verdicts)
        self.contended |= bool(self.verdicts)

    def deal(self) -> None:
        """Put the tasks that have become ready into backlogs, where that is called for."""
        dealer = BacklogAssigner(WorkerDirectory(self.connection), self.survey.queues, self.memory.dealt)
        for stream in self.changed.values():
            for task in stream.changed_tasks.values():
                if task.phase == "ready" and task.backlog is None and (worker := dealer.worker_for(task)):
                    self._apply(stream, AssignTask(task.id, worker), _DEALER)

    def flush(self) -> None:
        """Write the pending events and their projections, so that queries see them."""
        if self.verdicts:
            self.judge()
        if not self._pending:
            return
        if self.changed and (self.outgrew_survey or self.survey.queues.any_pushes):
            self.deal()
        changed = self.changed
        placed, self._has_begun = self._has_begun, False
        positions = self.connection.append(self._pending, placed=placed)
        if placed:
            for position, event in zip(positions, self._pending, strict=True):
                if event[1] == 1 and event[0] in changed:
                    changed[event[0]].origin = position
        project(self.connection, changed.values())
        for stream in changed.values():
            self._spread_news(stream)
            stream.is_new = stream.run_changed = False
            stream.changed_tasks.clear()
        self._pending, self.changed, self.flushed = [], {}, True
        self._tasks_are_fresh = False

    def unload(self) -> None:
        """Flush and forget all streams, so that a very large transaction stays small in memory."""
        self.flush()
        self._loaded.clear()
        self._unheld.clear()

    def committed(self) -> None:
        """Only now may the next transaction rely on what this one knows."""
        streams = [
            stream
            for stream in self._loaded.values()
            if (state := stream.state).ended_us is None or state.open or state.children
        ]
        for stream in streams:
            stream.epoch = self.epoch
        if streams:
            self.memory.streams.put(streams)
        if len(self.memory.recorded_plans) > _MAX_KNOWN_PLANS:
            self.memory.recorded_plans.clear()
        self.memory.recorded_plans |= self._plans
        self.memory.verdicts = self.verdicts
        self._remember_survey()
        if self._ended and (spans := tracing.spans()):
            for ended in self._ended:
                spans.ended(ended)

    def _apply(self, stream: Stream, command: Command, actor: str) -> list[Message]:
        """Returns what the run's relatives must be told."""
        state, now_us = stream.state, self.now_us
        try:
            events = decide(state, command, now_us)
        except Conflict as conflict:
            conflict.current = status_of_state(state)
            raise
        assert not (events and stream.id in self._unheld), "only a stream's holder appends to it"
        cause, happened, was_past_pivot = None, [], bool(state.pivots)
        if events and stream.id not in self.changed:
            self.changed[stream.id], stream.ended_as = (
                stream,
                None if state.ended_us is None else state.outcome,
            )
        while events:
            first = state.version + 1
            for event in events:
                self._append(stream, event, now_us, actor, cause)
                cause = cause or first
            happened += events
            events = follow_up(state, now_us)
        return letters(state, command, happened, was_past_pivot) if state.children or state.lineage else []

    def _deliver(self, sender: Stream, post: list[Message], actor: str) -> None:
        """The sender's lock is the whole family's, so none of them is held by another transaction."""
        while post:
            self.load([RUN_PREFIX + letter.run for letter in post if letter.graph is None])
            wave, post = post, []
            for run, command, graph in wave:
                if graph is not None:
                    child = self.get_or_begin(RUN_PREFIX + run, graph, actor)
                    child.root, child.root_origin = sender.root, sender.place
                if relative := self.relative(RUN_PREFIX + run, sender):
                    if (
                        relative.state.deadline_us is not None
                        and type(command) is ChildUpdate
                        and not command.past_pivot
                    ):
                        post += self._apply(relative, WakeTask(DEADLINE), actor)
                    post += self._apply(relative, command, actor)

    def _settle_owned(self, actor: str) -> None:
        # That module is built on this one.
        from orchestrator.coordination.ownership import settle

        owners, self._owners = self._owners, []
        for stream, tasks in owners:
            try:
                settle(self, stream, tasks, actor)
            except UnreadableRelative:
                raise
            except (Busy, Unreadable):
                self.remind(stream.id)

    def _add(self, sealed: Sealed) -> None:
        self.appended += 1
        self._pending.append(sealed)

    def _append(self, stream: Stream, event: Payload, now_us: int, actor: str, cause: int | None) -> None:
        state = stream.state
        task_id = event.task if event.of_task else None  # type: ignore[attr-defined]
        if cause is None and task_id is not None:
            cause = state.tasks[task_id].version
        sealed = seal(event, stream.id, state.version + 1, now_us, actor, cause, stream.hash)
        self.appended += 1
        self._pending.append(sealed)
        stream.hash = sealed[8]
        stream.weight += len(sealed[7]) + BYTES_PER_EVENT
        was_undoing = state.stop_us is not None
        evolve(state, event, now_us)
        if task_id is not None:
            task = stream.changed_tasks[task_id] = state.tasks[task_id]
            if task.role == "fallback" and task.of is not None:
                stream.changed_tasks[task.of.id] = task.of
            if task.action.breaker and (verdict := verdict_of(task.action.breaker, state.id, event)):
                self.verdicts.append(verdict)
            if task.key or task.affinity or task.backlog:
                self.outgrew_survey = True
            if type(event) is TaskDeferred and event.scope != "task":
                self._hold(task, event)
        elif DEADLINE in state.tasks:
            stream.changed_tasks[DEADLINE] = state.tasks[DEADLINE]
        if state.has_owned and (owners := concerned(state, event, state.tasks[task_id] if task_id else None)):
            self._owners.append((stream, owners))
        if type(event) not in _TASK_ONLY or state.children:
            stream.run_changed = True
            if state.undoing and not was_undoing:
                # Each running task now has a time by which it must stop.
                stream.changed_tasks.update(state.open)

    def _spread_news(self, stream: Stream) -> None:
        """Others hear only of what may concern them, so a run that one worker carries on wakes nobody."""
        state = stream.state
        if stream.run_changed and (state.ended_us is not None or state.escalated):
            self.settled.append(stream)
            if stream.ended_as is None and state.ended_us is not None:
                self._ended.append(state)
            self.connection.announce("settled")
        if state.source is not None and state.source.auction is not None and not stream.is_new:
            self.remind(DECISION_PREFIX + state.source.auction)
        queues = self.survey.queues
        for task in stream.changed_tasks.values():
            if task.phase != "running" and task.action.queue in queues.with_slots:
                self.connection.announce("work")
            if task.phase == "ready":
                self.offered.add(task.action.lane)
                self.outgrew_survey |= task.action.queue in queues.limited
                self.connection.announce("work")
            elif task.phase == "running":
                # The owner of a backlog may have no free slot now, which lets others steal.
                if task.backlog or must_stop(state, task):
                    self.connection.announce("work")
            elif task.due_us is not None or task.wait is not None:
                self.connection.announce("work" if task.due_us else "settled")
