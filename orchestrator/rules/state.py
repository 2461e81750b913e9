"""What a run's events add up to. Only `evolve` changes it, in place, so that an event costs constant time."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from orchestrator.events.plan import TaskPolicy
from orchestrator.events.snapshots import ClaimEnd
from orchestrator.events.types import (
    Effect,
    Emission,
    Failure,
    Lineage,
    Order,
    Outcome,
    Owned,
    Role,
    Source,
    Undone,
    WaitKind,
    WaitOutcome,
    Why,
)
from orchestrator.rules.graph import Action, Graph, Node

Phase = Literal[
    "delayed", "ready", "running", "waiting", "escalated", "completed", "failed", "skipped", "cancelled"
]
OPEN_PHASES = ("delayed", "ready", "running", "waiting", "escalated")
Status = Literal["running", "compensating", "escalated", "completed", "compensated", "cancelled", "abandoned"]
MOVING_STATUSES = ("running", "compensating")
OPEN_STATUSES = (*MOVING_STATUSES, "escalated")
# The roles of the tasks that an undo stops.
FORWARD = frozenset({"do", "prepare", "fallback"})
DEADLINE = 0
# A task's key and its affinity.
Route = tuple[str | None, str | None]


class Memo(NamedTuple):
    """What a task remembers under one name: a checkpoint's value, a `ChildState`, or a wait's outcome."""

    kind: WaitKind | Literal["checkpoint", "child"]
    value: Any
    fence: int = 0
    outcome: WaitOutcome | None = None
    emitted: tuple[Emission, ...] = ()
    # Those that a wait was for.
    children: "Sequence[ChildState]" = ()
    effect: Effect = "value"
    # See `CallEvent`. It was stored by this attempt of its task.
    required: bool = False
    asked: str = ""
    attempt: int = 0
    # It belonged to a failure, so a later pass may make another call in its place.
    forgotten: bool = False


class RecordedAnswer(NamedTuple):
    """What a task read, or an error that it caught, when it had stored so many memos."""

    value: Any
    memos: int


@dataclass(slots=True, eq=False)
class TaskState:
    id: int
    node: Node
    action: Action
    role: Role
    priority: int
    index: int | None = None
    # Its place in line, of which the lowest rank goes first. See `order`.
    aged_from_us: int = 0
    urgency: int = 0
    rank: int = 0
    # The time of its latest event.
    since_us: int = 0
    key: str | None = None
    affinity: str | None = None
    # The worker in whose backlog it is.
    backlog: str | None = None
    # The task that this one undoes, stands in for, or tells of.
    of: "TaskState | None" = None
    # What a claim has put in place of the plan's settings. `action` has its retry and timeout too.
    policy: TaskPolicy | None = None
    phase: Phase = "ready"
    attempts: int = 0
    # The attempts made before its latest progress, or before a person last gave it a fresh set.
    forgiven: int = 0
    # The furthest place that a pass has reached, and how often it was deferred since.
    furthest: Sequence[int] = ()
    deferrals: int = 0
    # Its next claim goes on with the same attempt, which has run for this long.
    paused_after_us: int | None = None
    has_lost_lease: bool = False
    # The claims that were not handed back unstarted.
    starts: int = 0
    fence: int = 0
    owner: str | None = None
    # Delayed or waiting: when that ends. Running: when its lease ends, unless renewed. Escalated: since when.
    due_us: int | None = None
    timeout_us: int | None = None
    result: Any = None
    error: Failure | None = None
    # What a compensation is given: the result that it undoes. For a hook: the version that it tells of.
    subject: Any = None
    # For a compensation: the fence of the claim whose late end it undoes.
    undoes: int | None = None
    disputed: bool = False
    # Some execution may have had an effect.
    uncertain: bool = False
    # The stream version of the task's latest event, which is the cause of its next one.
    version: int = 0
    escalation: int | None = None
    memos: dict[str, Memo] | None = None
    answers: dict[str, RecordedAnswer] | None = None
    owned: list[Owned] | None = None
    wait: "WaitState | None" = None
    # The name of the wait whose outcome led to its latest failure.
    failed_wait: str | None = None
    brood: "ChildGroup | None" = None
    debt: "PendingUndo | None" = None
    # Fence -> the result that came from that lost claim.
    late: dict[int, Any] | None = None
    # Fence -> the checkpoints that this lost claim made and could not store.
    refused: dict[int, dict[str, Any]] | None = None


@dataclass(slots=True, eq=False)
class StepState:
    """A step that the run has reached."""

    # Its own tasks, in item order: only one without `each`.
    tasks: list[TaskState]
    # How many tasks have yet to complete or be skipped.
    unsettled: int = 1
    preparation: TaskState | None = None
    items: list[Any] | None = None
    model: str | None = None
    # In the order of `tasks`.
    routes: list[Route] | None = None
    # Its tasks and compensations that were enqueued and never claimed.
    fresh: int = 0
    # In an undo: the steps that follow it and are not clear, and its own tasks that are not.
    waits: int = 0
    unclear: int = 0
    clear: bool = False

    def result(self) -> Any:
        """Of a step that is done."""
        if self.items is not None:
            return [task.result for task in self.tasks]
        task = self.tasks[0] if self.tasks else self.preparation
        return task.result if task else None


@dataclass(slots=True, eq=False)
class PendingUndo:
    """What is left to undo of one task."""

    # A compensation is owed for each: None stands for the task itself, a fence for a claim that ended late.
    owed: list[int | None]
    # What follows once it is clear, if the run still goes forward.
    then: Literal["skip", "fallback"] | None
    task: TaskState | None = None
    clear: bool = True
    # A person has skipped one of its compensations.
    waived: bool = False
    # What its compensations have written through the engine, which a further one does not write again.
    writes: dict[str, Memo] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class WaitState:
    name: str
    kind: WaitKind
    signal: str | None
    children: "list[ChildState]"
    # Those of them that have not ended.
    pending: "set[ChildState]"
    # A decision's id, or the key of a fact that must pass `after_version`.
    topic: str | None = None
    after_version: int = 0
    required: bool = False


@dataclass(slots=True, eq=False)
class ChildState:
    """A child run, as far as its parent has heard. `status` is None until it ends."""

    id: str
    name: str
    task: TaskState
    saga: str
    saga_version: int
    # Children are undone from the highest level down.
    level: int
    # How many of the children that it comes after have yet to complete.
    unmet: int
    gated: bool
    after: "list[ChildState]"
    followers: "list[ChildState]" = field(default_factory=list)
    status: Outcome | None = None
    ended_version: int = 0
    result: Any = None
    too_large: bool = False
    detached: bool = False
    # Whether a wait gave its result, or else ended without it.
    taken: bool = False
    passed_over: bool = False
    # Once it is dropped: how many of the dropped children that come after it are not undone yet.
    dropped: bool = False
    undone_after: int = 0


@dataclass(slots=True, eq=False)
class ChildGroup:
    """The children of one task."""

    children: list[ChildState] = field(default_factory=list)
    # The least level of the next child, and the highest level so far.
    floor: int = 0
    top: int = -1
    # Once they are to be undone: by level, those that are not yet, and the levels that were told to begin.
    left: dict[int, dict[ChildState, None]] | None = None
    told: set[int] = field(default_factory=set)


@dataclass(slots=True, eq=False)
class RunState:
    id: str
    graph: Graph
    version: int = 0
    seed: str = ""
    input: Any = None
    labels: dict[str, str] = field(default_factory=dict)
    priority: int = 0
    delay: float = 0
    lineage: Lineage | None = None
    gated: bool = False
    key: str | None = None
    assign: str | None = None
    source: Source | None = None
    trace: str | None = None
    created_us: int = 0
    aged_from_us: int = 0
    deadline_us: int | None = None
    ended_us: int | None = None
    error: Failure | None = None
    error_step: str | None = None

    tasks: dict[int, TaskState] = field(default_factory=dict)
    last_task: int = 0
    steps: dict[str, StepState] = field(default_factory=dict)
    open: dict[int, TaskState] = field(default_factory=dict)
    open_forward: int = 0
    open_hooks: int = 0
    fences: int = 0
    ended_claims: dict[int, ClaimEnd] = field(default_factory=dict)
    # Step -> how many of the steps that it follows are done, until all are.
    arrived: dict[str, int] = field(default_factory=dict)

    # Version -> its task and cause, for those that are open. A hook's does not hold the run.
    escalations: dict[int, tuple[TaskState, Why]] = field(default_factory=dict)
    escalated: int = 0
    # The pivot tasks, and the ids of children, that may have passed the point of no return.
    pivots: dict[int | str, None] = field(default_factory=dict)

    # By name: the payloads not yet consumed, and the tasks that wait for one.
    signals: dict[str, deque[Any]] = field(default_factory=dict)
    listeners: dict[str, dict[TaskState, None]] = field(default_factory=dict)
    buffered: int = 0
    # Name and id -> the payload's digest, unless a snapshot has kept none.
    signal_ids: dict[tuple[str, str], str] = field(default_factory=dict)
    # As of its end.
    unconsumed: dict[str, int] = field(default_factory=dict)
    # Some task owns an auction or a marker claim.
    has_owned: bool = False

    children: dict[str, ChildState] = field(default_factory=dict)
    # Those that must end before this run can.
    awaited: dict[ChildState, None] = field(default_factory=dict)

    # Why the run turned back, and when running steps lose their claims.
    undone: Undone | None = None
    stop_us: int | None = None
    # Every forward task has stopped, so compensations may run.
    unwinding: bool = False
    # A person has left something not undone, or has ended the run outright.
    left_undone: bool = False
    abandoned: bool = False
    # The latest hook task for each step's escalations, and the outcome that `on_end` was last told.
    hooks: dict[str, TaskState] = field(default_factory=dict)
    told_end: Outcome | None = None

    # The version of its latest snapshot; the same again if the log has only the first event before that.
    summed_at: int = 0
    cleared_at: int = 0
    # What `follow_up` has yet to act on, in order.
    startable: dict[str, None] = field(default_factory=dict)
    fillable: dict[str, None] = field(default_factory=dict)
    orders: dict[ChildState, Order] = field(default_factory=dict)
    wakeable: dict[TaskState, None] = field(default_factory=dict)
    undoable: dict[str, dict[TaskState, None]] = field(default_factory=dict)
    replannable: dict[TaskState, None] = field(default_factory=dict)
    disputable: dict[int, TaskState] = field(default_factory=dict)
    # Failures that would have undone the run, but for a pivot that may yet be lifted.
    held_back: dict[TaskState, None] = field(default_factory=dict)
    # A step, or None for the run's end -> the task and the version that a hook is to tell of.
    untold: dict[str | None, tuple[TaskState | None, int]] = field(default_factory=dict)

    @property
    def undoing(self) -> bool:
        return self.stop_us is not None

    @property
    def outcome(self) -> Outcome:
        """What the run is heading for."""
        return "abandoned" if self.left_undone else self.undone or "completed"

    @property
    def status(self) -> Status:
        if self.ended_us is not None:
            return self.outcome
        if self.escalated:
            return "escalated"
        return "running" if self.stop_us is None else "compensating"

    def item_of(self, task: TaskState) -> Any:
        items = None if task.index is None else self.steps[task.node.name].items
        return items[task.index] if items and task.index is not None else None
