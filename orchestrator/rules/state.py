"""This module defines the state of a run, which is the result of replaying the run's events.

Only `evolve` changes the state. It does so in place, so that applying an event takes constant time. The names
of these fields are not stored, because a snapshot has its own classes in `events`. A `dict` whose values are
None serves as an ordered set. A field that ends in `_us` is in microseconds, and a time counts from 1970.
"""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, NoReturn

from orchestrator.errors import LeaseLost
from orchestrator.events.plan import StepPlan, TaskPolicy
from orchestrator.events.snapshots import ClaimEnd
from orchestrator.events.types import (
    Amounts,
    AskedQuestion,
    CheckpointKind,
    ChildOrder,
    Emission,
    EscalationReason,
    Failure,
    Lineage,
    Outcome,
    Overrun,
    Owned,
    Role,
    Source,
    UndoOutcome,
    WaitKind,
    WaitOutcome,
)
from orchestrator.rules.graph import ActionSettings, Graph, Node

Phase = Literal[
    "delayed", "ready", "running", "waiting", "escalated", "completed", "failed", "skipped", "cancelled"
]
OPEN_PHASES = ("delayed", "ready", "running", "waiting", "escalated")
Status = Literal["running", "compensating", "escalated", "completed", "compensated", "cancelled", "abandoned"]
# A run with one of these statuses can make progress without an operator.
MOVING_STATUSES = ("running", "compensating")
OPEN_STATUSES = (*MOVING_STATUSES, "escalated")
# Tasks with these roles have a result, and their step's `on_failure` says what follows if they fail.
FORWARD_ROLES = frozenset({"do", "prepare", "fallback"})
# Whom a task works for: the run's way forward, which an undo stops, or a compensation, or a hook. A called
# step and its compensation or fallback work for the same as the caller, except that the compensation of
# forward work is "undo". A wait has no code, and never keeps a run open by itself, so it counts as "hook".
Purpose = Literal["forward", "undo", "hook"]
# A run's timeout is kept as a task with this id, so that it can wait and escalate like any other task.
DEADLINE_TASK = 0
# A task's key and its affinity.
Route = tuple[str | None, str | None]
_NO_LABELS: Mapping[str, str] = {}


class RecordedCall(NamedTuple):
    """A recorded call is a checkpoint, called step, child run or wait that a step replays when it runs again.

    A called step, and a wait that is a task of its own, are recorded when they begin, with no `outcome`. Each
    gets a second record, in `TaskState.outcomes`, when it ends.
    """

    kind: WaitKind | Literal["checkpoint", "child", "step"]
    # The checkpoint's value, the `ChildState` or `CallState`, the wait's task, or else the outcome's value.
    value: Any
    # The fencing token of the claim that made the call.
    fence: int = 0
    outcome: WaitOutcome | None = None
    emitted: tuple[Emission, ...] = ()
    # For a wait: the called steps and child runs that it waited for.
    members: "Sequence[StartedWork]" = ()
    effect: CheckpointKind = "value"
    # A later pass must make this call before it makes any new call.
    required: bool = False
    # A hash of the call's arguments.
    asked: str = ""
    # The number of the attempt that stored the call.
    attempt: int = 0
    # The call was part of a failure, so a later pass may make a different call in its place.
    forgotten: bool = False
    # For a wait that has consumed a signal: the signal's name, and the version of its event.
    signal: tuple[str, int] | None = None


class RecordedAnswer(NamedTuple):
    """A recorded answer is a value that a step read from `ctx`, or an error that it caught.

    It is stored so that the step sees the same each time its function runs again.
    """

    value: Any
    # How many recorded calls the task had when the answer was stored.
    calls_before: int


class RecordedSpending(NamedTuple):
    """A recorded spending is one that a step must not count again when it runs again."""

    fence: int
    overrun: Overrun | None


@dataclass(slots=True, eq=False)
class WrittenChunks:
    """This class holds the chunks that a task's function, or one of its checkpoints, wrote to one stream."""

    values: list[Any] = field(default_factory=list)
    # For each event that has some of them: the index of its first chunk in `values`, and its version.
    events: list[tuple[int, int]] = field(default_factory=list)
    # How many of them a failed attempt leaves in the stream, since the function stored a call after them.
    settled: int = 0


@dataclass(slots=True, eq=False)
class TaskState:
    """This class holds the state of one task of a run, such as a step, an item, a compensation or a hook."""

    id: int
    node: Node
    action: ActionSettings
    role: Role
    priority: int
    # The position of the task's item in the step's list, if the step has `each=`.
    index: int | None = None
    purpose: Purpose = "forward"
    # The run's labels when the task was created.
    labels: Mapping[str, str] = field(default_factory=lambda: _NO_LABELS)
    # For the task that runs a called step: that call.
    call: "CallState | None" = None

    # These three give the task's place in its queue, where the lowest rank goes first. See `tasks.set_rank`.
    aged_from_us: int = 0
    urgency: int = 0
    rank: int = 0
    # The time of the task's latest event.
    since_us: int = 0
    key: str | None = None
    affinity: str | None = None
    # What the step's `pin` function returned. `action` then has this pin.
    pin: str | None = None
    # The name of the worker whose backlog holds the task.
    backlog: str | None = None
    # For a compensation or a fallback: the task that it undoes or replaces. For a wait: whose wait it is.
    of: "TaskState | None" = None
    # The settings that a claim has put in place of the plan's. `action` then has their retry and timeout.
    policy: TaskPolicy | None = None
    phase: Phase = "ready"

    attempts: int = 0
    # The attempts made before the latest progress or an operator's retry. `max_attempts` ignores them.
    uncounted_attempts: int = 0
    # The furthest point in the step's code that any pass has reached. See `CallEvent.place`.
    furthest_place: Sequence[int] = ()
    # How often the task has been deferred since its latest progress.
    deferrals: int = 0
    # If this is set, the next claim resumes the current attempt, which has already run for this long.
    paused_after_us: int | None = None
    # A lease has expired since the task last waited or was deferred.
    has_lost_lease: bool = False
    # The number of claims, not counting those that were released before the task's code started.
    starts: int = 0
    # The fencing token of the latest claim, or 0 if the task has never been claimed.
    fence: int = 0
    # The worker or external agent that holds the claim, or whose claim ended the task.
    owner: str | None = None
    # Delayed or waiting: when that ends. Running: when the lease ends unless renewed. Escalated: since when.
    due_us: int | None = None
    # When the running attempt times out.
    timeout_us: int | None = None
    # When a running call loses its claim, if it has been asked to stop while its run goes on.
    stop_us: int | None = None
    # The fencing tokens of the claims that were taken from their holders.
    lost_fences: Sequence[int] = ()
    # How often an attempt has failed, been deferred or lost its claim. Each may change what is replayed.
    interruptions: int = 0

    result: Any = None
    error: Failure | None = None
    # For a compensation: the result that it undoes. For a hook: the version of the event that it reports.
    subject: Any = None
    # For a compensation: the fencing token of the lost claim whose work it undoes, if any.
    undoes: int | None = None
    # A late result differs from `result`.
    disputed: bool = False
    # Some attempt may have had an effect, even if the task then fails. This matters for a pivot step.
    may_have_effect: bool = False
    # The version of the task's latest event, which is recorded as the cause of its next event.
    version: int = 0
    # The version of the `TaskEscalated` event, while that escalation is open.
    escalation: int | None = None
    # The version of the event that completed the task, or 0.
    completed_version: int = 0

    # What later passes replay, by name, in the order in which it was stored.
    calls: dict[str, RecordedCall] | None = None
    answers: dict[str, RecordedAnswer] | None = None
    outcomes: dict[str, RecordedCall] | None = None
    # The chunks that the task has written, by the checkpoint that they are in, or "", and then by stream.
    chunks: dict[str, dict[str, WrittenChunks]] | None = None
    # What later passes do not spend again, by key, and the keys that a failed attempt forgets, with their
    # checkpoints.
    spendings: dict[str, RecordedSpending] | None = None
    unsettled_spendings: dict[str, str] | None = None
    # What claims that have ended spent besides, by key and fencing token, so that a repeat is recognised.
    past_spendings: dict[tuple[str, int], RecordedSpending] | None = None
    # The tasks of this task's called steps, and of its concurrent waits, that have no outcome yet.
    subtasks: "dict[TaskState, None] | None" = None
    # The auctions that the task has opened, and the markers that it has claimed.
    owned: list[Owned] | None = None
    wait: "WaitState | None" = None
    # The name of the wait whose outcome led to the task's latest failure.
    failed_wait: str | None = None
    started: "StartedGroup | None" = None
    # This is set once the task is to be undone, and stays set afterwards.
    pending_undo: "PendingUndo | None" = None
    # By the fencing token of a lost claim: its result, and the checkpoints that it made but could not store.
    late_results: dict[int, Any] | None = None
    late_checkpoints: dict[int, dict[str, Any]] | None = None

    @property
    def step_call(self) -> "CallState | None":
        """The call of a step that this task runs, compensates or is the fallback for, if there is one."""
        return self.call if self.of is None else self.of.call


class _Forgotten(LeaseLost, LookupError):
    """The task is from before its run continued as new, so any claim on it has ended."""


class RemainingTasks(dict[int, TaskState]):
    """`RemainingTasks` holds the tasks of a run that has continued as new, and so has forgotten others.

    A function that lost its claim before then may still be running, and gets `LeaseLost` when it writes.
    """

    def __missing__(self, task_id: int) -> NoReturn:
        raise _Forgotten(f"Task {task_id} ended before its run continued as new. Stop, and claim other work.")


@dataclass(slots=True, eq=False)
class StepState:
    """This class holds the state of a step that the run has reached, or of one call of a step."""

    # The tasks that call the step's function, in item order. A step without `each=` has one.
    tasks: list[TaskState]
    # How many of those tasks have yet to complete or be skipped, including any not yet enqueued.
    unsettled: int = 1
    preparation: TaskState | None = None
    # The items that `each=` gave, and the name of their class if no annotation gives it.
    items: list[Any] | None = None
    model: str | None = None
    # The key and affinity of each task, in item order.
    routes: list[Route] | None = None
    pins: list[str | None] | None = None
    # How many of the step's open tasks and compensations have never been claimed.
    unclaimed: int = 0
    # In an undo: how many of the steps directly after this one, and of its own tasks, are not undone yet.
    followers_to_undo: int = 0
    tasks_to_undo: int = 0
    is_undone: bool = False

    def result(self) -> Any:
        """Returns the result of a finished step. For a step with `each=`, that is its items' results."""
        if self.items is not None:
            return [task.result for task in self.tasks]
        task = self.tasks[0] if self.tasks else self.preparation
        return task.result if task else None


@dataclass(slots=True, eq=False)
class PendingUndo:
    """A pending undo records which compensations one task still needs, and what happens after them."""

    # One entry for each compensation not yet enqueued: None for the task's own work, or the fencing token
    # of a lost claim whose code ran on.
    to_compensate: list[int | None]
    # What happens once the task is undone, if the run is still going forward.
    then: Literal["skip", "fallback", "raise"] | None
    # The compensation that is open now.
    compensation: TaskState | None = None
    # What the task has started is undone, and it needs no further compensation.
    is_done: bool = True
    # `ctx.commit` has made the task final, so it is never compensated.
    is_final: bool = False
    # An operator has skipped one of the compensations.
    waived: bool = False
    # What the compensations have written through the engine. A further compensation does not write it again.
    writes: dict[str, RecordedCall] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class WaitState:
    """This class describes what a waiting task is waiting for."""

    name: str
    kind: WaitKind
    signals: Sequence[str]
    # The awaited called steps and child runs, and those of them that have not ended.
    members: "list[StartedWork]"
    pending: "set[StartedWork]"
    # The id of a decision or of an entity's run, or the key of a fact whose version must exceed
    # `after_version`. For the kind `outcomes`, `after_version` is the number of outcomes that the task had.
    topic: str | None = None
    after_version: int = 0
    # For the kind `outcomes`: the names of the calls and waits whose outcomes the task needs.
    needs: Sequence[str] = ()
    # For the kind `undo`: the undo that is awaited.
    batch: "UndoBatch | None" = None
    # See `RecordedCall.required` and `RecordedCall.asked`.
    required: bool = False
    asked: str = ""
    question: AskedQuestion | None = None
    # The version and the time of the event that began the wait.
    version: int = 0
    since_us: int = 0


@dataclass(slots=True, eq=False, kw_only=True)
class StartedWork:
    """This is the base class for what a task's function can start and wait for: a called step or a child."""

    # The name under which the function's call is recorded, and the task that made the call.
    name: str
    task: TaskState
    # What a task has started is undone one level at a time, from the highest level down.
    level: int
    # This is None until the work has ended.
    status: Outcome | None = None
    # The version of the event with which it ended.
    ended_version: int = 0
    # The task neither waits for the work nor undoes it.
    detached: bool = False
    # A wait has returned the result.
    result_taken: bool = False
    # The work was in a `first`, or was still open when a wait for it ended.
    passed_over: bool = False
    # The run's `committed_version` when the work was first passed over.
    committed_version: int = 0
    # The tasks that began to wait for the work before it ended.
    waiters: list[TaskState] = field(default_factory=list)
    # The undo that covers the work, once one has begun.
    batch: "UndoBatch | None" = None

    @property
    def is_unused(self) -> bool:
        """Whether the work is undone when its task completes, unless a later wait returns its result."""
        return self.passed_over and not self.result_taken


@dataclass(slots=True, eq=False, kw_only=True)
class CallState(StartedWork):
    """This class holds one call of a step. `own` is the task that runs the step."""

    own: TaskState
    arguments: dict[str, Any]
    # The call's compensation may run, because the call has failed or all later work has been undone.
    has_turn: bool = False
    # The `traceparent` of the caller's span, if tracing is on.
    trace: str | None = None


@dataclass(slots=True, eq=False, kw_only=True)
class ChildState(StartedWork):
    """This class holds what a parent run knows about one of its child runs."""

    id: str
    saga: str
    saga_version: int
    # How many of the children in `after` have yet to complete.
    unmet_dependencies: int
    # The child does nothing until its parent sends it an order.
    gated: bool
    # The children that must complete before this one starts, and the children that still wait for this one.
    after: "list[ChildState]"
    followers: "list[ChildState]" = field(default_factory=list)
    result: Any = None
    # The result was too large to copy into the parent's stream.
    too_large: bool = False
    # The task has completed without the child's result, so the child is being undone.
    dropped: bool = False
    # How many of the dropped children that come after this one are not undone yet.
    followers_to_undo: int = 0


@dataclass(slots=True, eq=False)
class UndoBatch:
    """An undo batch holds the called steps and child runs that are undone together, such as a scope's."""

    # Those that are not undone yet, by level.
    to_undo: dict[int, dict[StartedWork, None]] = field(default_factory=dict)
    # The levels whose undo has begun.
    levels_begun: set[int] = field(default_factory=set)
    # The task that waits for the end of this undo, if any.
    waiter: TaskState | None = None


@dataclass(slots=True, eq=False)
class StartedGroup:
    """A started group holds the called steps and child runs of one task, in the order in which they began."""

    members: list[StartedWork] = field(default_factory=list)
    # The lowest level that the next member can have, and the highest level of any member so far.
    min_level: int = 0
    max_level: int = -1
    # This is set once the task itself is to be undone, and covers all the members.
    batch: UndoBatch | None = None
    # The members that the task's latest commit has left out, since they are in a scope that is still open.
    uncommitted: frozenset[StartedWork] = frozenset()

    @property
    def children(self) -> list[ChildState]:
        return [each for each in self.members if type(each) is ChildState]


@dataclass(slots=True, eq=False)
class RunState:
    """This class holds the whole state of one run: its tasks, steps, signals, children and undo."""

    id: str
    graph: Graph
    version: int = 0

    # The `RunStarted` event gives these fields, and describes them.
    seed: str = ""
    input: Any = None
    labels: dict[str, str] = field(default_factory=dict)
    priority: int = 0
    delay: float = 0
    lineage: Lineage | None = None
    key: str | None = None
    assign: str | None = None
    source: Source | None = None
    trace: str | None = None
    budget: Amounts | None = None
    created_us: int = 0
    # The run may replace `input` and `labels`, but these two stay as they were at its start.
    first_input: Any = None
    first_labels: Mapping[str, str] = field(default_factory=lambda: _NO_LABELS)

    # A gated child run neither starts steps nor compensates them until its parent releases it.
    gated: bool = False
    # The run's age counts from this time when its tasks are ranked. Delays and waits move it forward.
    aged_from_us: int = 0
    # When the run times out, while its timeout is running.
    deadline_us: int | None = None
    ended_us: int | None = None
    error: Failure | None = None
    error_step: str | None = None

    # Every task by its id, and the highest id so far.
    tasks: dict[int, TaskState] = field(default_factory=dict)
    last_task: int = 0
    steps: dict[str, StepState] = field(default_factory=dict)
    # The tasks that have not ended, and how many of those have the purposes "forward" and "hook".
    open: dict[int, TaskState] = field(default_factory=dict)
    open_forward: int = 0
    open_hooks: int = 0
    # The highest fencing token so far, and how each past claim ended, by its fencing token.
    fences: int = 0
    ended_claims: dict[int, ClaimEnd] = field(default_factory=dict)
    # For each step that is waiting for some of its predecessors: how many of them are done.
    predecessors_done: dict[str, int] = field(default_factory=dict)

    # The task and the reason of each open escalation, by the version of its `TaskEscalated` event.
    escalations: dict[int, tuple[TaskState, EscalationReason]] = field(default_factory=dict)
    # How many open escalations hold the run up. The escalation of a hook does not.
    escalated: int = 0
    # The ids of the pivot tasks and the child runs that may have passed the point of no return.
    pivots: dict[int | str, None] = field(default_factory=dict)

    # By signal name: the version and payload of each unconsumed signal, and the tasks that wait for one.
    signals: dict[str, deque[tuple[int, Any]]] = field(default_factory=dict)
    signal_waiters: dict[str, dict[TaskState, None]] = field(default_factory=dict)
    # The number of payloads in `signals`.
    buffered_signals: int = 0
    # The hash of each signal's payload, by name and id. It is empty if a snapshot kept no hash.
    signal_ids: dict[tuple[str, str], str] = field(default_factory=dict)
    # How many signals of each name were unconsumed when the run ended.
    unconsumed: dict[str, int] = field(default_factory=dict)
    # Some task has opened an auction or claimed a marker.
    has_owned: bool = False

    children: dict[str, ChildState] = field(default_factory=dict)
    # The children that must end before this run can end.
    awaited_children: dict[ChildState, None] = field(default_factory=dict)

    # By step name: the settings and the number of the step's latest call. `calls` counts all steps' calls.
    called: dict[str, tuple[StepPlan, int]] = field(default_factory=dict)
    calls: int = 0
    # The version of the latest `WorkCommitted` event. What had completed by then is never undone.
    committed_version: int = 0
    # The version of the latest `RunContinued` event, and of the latest one that stands alone, or 0.
    continued_version: int = 0
    readable_from: int = 0
    # The workflow's function has ended with `continue_as_new`, and its result is the next input.
    continues: bool = False
    # The input, and the labels, are no longer those of the first event.
    has_new_input: bool = False
    has_new_labels: bool = False
    # The published values, by name. If the run was read from a `RunContinued` on, earlier ones are None.
    published: dict[str, Any] = field(default_factory=dict)
    # How many chunks, and how many bytes, have been written to each output stream.
    streams: dict[str, tuple[int, int]] = field(default_factory=dict)
    # What the run and its descendants have spent. The dict is replaced and not changed, as events share it.
    spent: Amounts = field(default_factory=dict)
    # The escalations of votes and the like that `on_escalation` was called for, by id and version.
    reported_decisions: Sequence[tuple[str, int]] = ()
    # For an entity's handler that has changed the entity's state: a list of the one new state.
    new_state: Sequence[Any] = ()
    # For a delayed call of an entity: the call has joined the entity's queue.
    is_queued: bool = False

    # Once an undo has started: the status that it leads to, and when running steps lose their claims.
    undo_outcome: UndoOutcome | None = None
    stop_us: int | None = None
    # Every forward task has stopped for the undo, so compensations may run.
    forward_stopped: bool = False
    # An operator has skipped a compensation, or abandoned this run or a child that it had to undo.
    undo_incomplete: bool = False
    abandoned: bool = False
    # The latest `on_escalation` task for each step, and the outcome that was last reported to `on_end`.
    escalation_hooks: dict[str, TaskState] = field(default_factory=dict)
    reported_outcome: Outcome | None = None

    # The version of the run's latest snapshot, or 0.
    snapshot_version: int = 0
    # The same version if compaction has removed every event between the first and that snapshot, or else 0.
    compacted_version: int = 0

    # The remaining fields hold the work that `state_machine.follow_up` has yet to turn into events.
    steps_to_start: dict[str, None] = field(default_factory=dict)
    # The prepared steps that still have tasks to enqueue.
    steps_to_fill: dict[str, None] = field(default_factory=dict)
    tasks_to_stop: dict[TaskState, None] = field(default_factory=dict)
    orders_to_send: dict[ChildState, ChildOrder] = field(default_factory=dict)
    waits_to_end: dict[TaskState, None] = field(default_factory=dict)
    # By step name: the tasks whose next compensation can be enqueued.
    tasks_to_compensate: dict[str, dict[TaskState, None]] = field(default_factory=dict)
    # The tasks to skip, or to replace with their fallback.
    tasks_to_bypass: dict[TaskState, None] = field(default_factory=dict)
    # By fencing token: the tasks whose late result differs from their recorded result.
    results_to_dispute: dict[int, TaskState] = field(default_factory=dict)
    # The failed tasks that will undo the run if every pivot turns out to have had no effect.
    blocked_by_pivot: dict[TaskState, None] = field(default_factory=dict)
    # The task and the event version that a hook is to report. The key is the name of a step that has
    # escalated, or None for the run's end, or else the hook's name and that version.
    hooks_to_call: dict[str | tuple[str, int] | None, tuple[TaskState | None, int]] = field(
        default_factory=dict
    )
    # The tasks whose attempts have failed, and left chunks in a stream.
    tasks_to_retract: dict[TaskState, None] = field(default_factory=dict)

    @property
    def has_budget(self) -> bool:
        """Returns whether a budget limits this run: its own, or that of a run above it."""
        return self.budget is not None or (self.lineage is not None and self.lineage.has_budget)

    def is_workflow(self, task: TaskState) -> bool:
        """Returns whether a task runs a workflow's function, and not a step or a hook."""
        return self.graph.plan.workflow and task.node.index == 0

    @property
    def undoing(self) -> bool:
        """Returns whether an undo has started. This stays true after the run has ended."""
        return self.stop_us is not None

    @property
    def outcome(self) -> Outcome:
        """Returns the status that the run has ended with, or will end with if nothing else goes wrong."""
        return "abandoned" if self.undo_incomplete else self.undo_outcome or "completed"

    @property
    def status(self) -> Status:
        if self.ended_us is not None:
            return self.outcome
        if self.escalated:
            return "escalated"
        return "running" if self.stop_us is None else "compensating"

    def item_of(self, task: TaskState) -> Any:
        """Returns the item that a task of a fan-out step processes, or None for any other task."""
        items = None if task.index is None else self.steps[task.node.name].items
        return items[task.index] if items and task.index is not None else None

    def reset(self, keep: Collection[str]) -> None:
        """Sets every field back to its first value, except the run's identity and the fields in `keep`."""
        blank = RunState(self.id, self.graph)
        for each in fields(self):
            if each.name not in _FROM_FIRST_EVENT and each.name not in keep:
                setattr(self, each.name, getattr(blank, each.name))


# A run's first event stays in the log, so no snapshot needs these fields of the state.
_FROM_FIRST_EVENT = {
    *("id", "graph", "seed", "input", "labels", "priority", "delay", "lineage"),
    *("key", "assign", "source", "trace", "budget", "created_us", "first_input", "first_labels"),
}
