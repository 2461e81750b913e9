"""What can happen to runs, queues and workers.

A class's name and fields are the stored format, and its docstring is published.
"""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel

from orchestrator.events.plan import Plan, QueuePlan, TaskPolicy

Outcome = Literal["completed", "compensated", "cancelled", "abandoned"]
Undone = Literal["compensated", "cancelled"]
AfterFailure = Literal["retry", "compensate", "skip", "fallback", "escalate", "stop"]
# What a task is for. A run's timeout counts as task 0, so that it can escalate like any other.
Role = Literal["do", "undo", "prepare", "fallback", "hook", "deadline"]
Fault = Literal["error", "permanent", "breaker", "loop", "other"]
Why = Literal["policy", "pivot", "mismatch", "exhausted", "loop"]
Action = Literal["retry", "complete", "skip", "compensate", "abandon"]
WaitKind = Literal["sleep", "signal", "gather", "first", "fact", "decision"]
WaitOutcome = Literal["elapsed", "signalled", "completed", "failed", "met", "timed_out"]
Scope = Literal["task", "key", "queue"]
# An agent takes its tasks by `claim`. A guest works inside `run` or `drain`, and gets no backlog.
WorkerKind = Literal["worker", "agent", "guest"]
Order = Literal["start", "stop", "undo", "abandon"]
# What a checkpoint stands for: a function's value, a write that the engine made with it, or any other
# request to the engine, such as a marker claim or a signal.
Effect = Literal["value", "write", "request"]


class Payload(BaseModel):
    """An event's data."""

    # Raise it when old data would no longer be read rightly, and add a step to `upcasting.UPCASTS`.
    schema_version: ClassVar[int] = 1
    # Whether the event belongs to one task. Cheaper to ask than `isinstance` on a pydantic class.
    of_task: ClassVar[bool] = False


class Failure(BaseModel):
    """An error as plain data."""

    type: str
    message: str
    traceback: str | None = None

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


class Emission(BaseModel):
    """A user's own event."""

    type: str
    data: dict[str, Any]


class Owned(BaseModel):
    """What ends with the task that made it: an auction, or the claim of this `sequence` on a marker."""

    kind: Literal["auction", "marker"]
    id: str
    sequence: int = 0


class Lineage(BaseModel):
    """Where a child run stands in its family. The root has depth 0."""

    parent: str
    root: str
    depth: int


class Source(BaseModel):
    """What started a run: a `version` of a `fact`, as trigger number `depth` in a row, or an `auction`."""

    fact: str | None = None
    version: int = 0
    depth: int = 0
    auction: str | None = None


class PlanRecorded(Payload):
    """The only event of the stream `plan:<hash>`."""

    plan: Plan


class RunStarted(Payload):
    """A run's first event. Idempotency keys and jitter derive from `seed`. `delay` is in seconds.

    A `gated` child does nothing until its RunReleased. A lone task may have a `key`, and be in the backlog
    of the worker `assign`. `trace` is the W3C traceparent of its spans.
    """

    saga: str
    plan: str
    seed: str
    input: Any
    labels: dict[str, str] = {}
    priority: int = 0
    delay: float = 0
    lineage: Lineage | None = None
    gated: bool = False
    rerun_of: str | None = None
    key: str | None = None
    assign: str | None = None
    source: Source | None = None
    trace: str | None = None


class UndoStarted(Payload):
    """The run turns back: because `task` of `step` failed, because of `error`, or cancelled for `reason`.

    A `gated` child stops now, and is compensated after its RunReleased.
    """

    outcome: Undone
    step: str | None = None
    task: int | None = None
    error: Failure | None = None
    reason: str = ""
    gated: bool = False


class RunReleased(Payload):
    """A gated child's turn has come: to start, or to be compensated."""


class RunAbandoned(Payload):
    """The run is to end as it stands."""

    reason: str


class SignalReceived(Payload):
    """It is buffered until a wait consumes it."""

    name: str
    payload: Any = None
    id: str | None = None


class RunEnded(Payload):
    """Nothing is left to do. `unconsumed` counts, by name, the signals that no wait has taken."""

    status: Outcome
    unconsumed: dict[str, int] = {}


class RunReopened(Payload):
    """A late result, or a relative's undo, gives an ended run more to do. Another RunEnded follows."""


class TaskEvent(Payload):
    """An event of one task. Under `each`, `index` is its item's place, from 0."""

    of_task = True

    task: int
    step: str
    compensation: bool = False
    role: Role = "do"
    index: int | None = None


class CallEvent(TaskEvent):
    """A call that a step's later passes do not make again.

    `place` is how many calls the pass had got through, at each depth of checkpoints. A place beyond all
    earlier ones is progress. A later pass must make a `required` call before any new one, and with the
    arguments whose digest is `asked`.
    """

    fence: int
    name: str
    place: list[int] = []
    required: bool = False
    asked: str = ""


class TaskEnqueued(TaskEvent):
    """The task exists, and is ready after `delay` seconds.

    `of`: the task that it undoes, stands in for, or tells of. `undoes`: the fence of a claim that ended late.
    """

    delay: float = 0
    of: int | None = None
    undoes: int | None = None


class TaskDue(TaskEvent):
    """The task's delay, or its wait for a retry, is over."""


class TaskAssigned(TaskEvent):
    """The ready task goes to this worker's backlog, by its affinity or its queue's round robin."""

    worker: str


class TaskStolen(TaskEvent):
    """`worker`, whose claim follows, takes the unstarted task from the backlog of `victim`."""

    victim: str
    worker: str


class TaskClaimed(TaskEvent):
    """A worker holds the task for `lease` seconds, which it may renew. Fences rise within a run.

    `outside`: the worker is an outside agent, and `proof` is a hash of the secret in its claim's id.
    With a `policy`, the task follows that from now on, and not the run's plan.
    """

    worker: str
    lease: float
    attempt: int = 1
    fence: int
    queue: str = "default"
    key: str | None = None
    outside: bool = False
    proof: str = ""
    policy: TaskPolicy | None = None


class TaskReleased(TaskEvent):
    """The claim was handed back unstarted, and uses no attempt."""

    fence: int


class TaskDeferred(TaskEvent):
    """The step raised RetryAfter. It is ready again after `delay` seconds, and has used no attempt.

    With a wider `scope`, nothing else of its key or its queue is claimed until then. `forgets` is as in
    TaskFailed. If `interrupted`, the step raised nothing: its event loop was blocked, or its run locked.
    """

    fence: int
    delay: float
    scope: Scope = "task"
    forgets: list[str] = []
    interrupted: bool = False


class TimeoutMoved(TaskEvent):
    """Other code has held up the attempt's event loop, which does not count towards its timeout.

    It has `left` seconds from now. Without those, its clock is stopped until the next such event.
    """

    fence: int
    left: float | None = None


class LeaseExpired(TaskEvent):
    """The claim was not renewed in time, or its process was seen to end. It uses an attempt."""

    worker: str
    fence: int


class TaskCompleted(TaskEvent):
    """The task's one recorded result. A preparation gives whether to run, or how many items there are.

    `took_us` is how long its holder worked on it, which leaves out the cost of the claim.
    """

    fence: int
    result: Any
    took_us: int = 0


class TaskFailed(TaskEvent):
    """An attempt failed, and `then` says what follows. `revoked`: the claim was taken from its holder.

    `fault`: an error or timeout, Permanent, an open breaker or a loop of triggers (so there was no claim),
    or any other.
    `wait` names the wait whose outcome led to it, which a person's retry makes anew. `forgets` names the
    stored errors of calls that the next attempt makes again, the markers that it claims again, and the writes
    that it may leave out.
    """

    fence: int
    attempt: int
    error: Failure
    then: AfterFailure
    retry_in: float = 0
    revoked: bool = False
    fault: Fault = "error"
    wait: str | None = None
    forgets: list[str] = []


class TaskEscalated(TaskEvent):
    """The task has run out of options and waits for a person."""

    why: Why


class EscalationResolved(TaskEvent):
    """A person has answered the TaskEscalated of version `escalation`. A retry begins after `delay`."""

    escalation: int
    action: Action
    by: str
    reason: str
    result: Any = None
    delay: float = 0


class TaskCancelled(TaskEvent):
    """The run is being undone or abandoned, so this task ends, with any wait or claim that it has."""


class StepSkipped(TaskEvent):
    """The run goes on without this step or item: `when` said no, or it failed and is undone."""


class LateResult(TaskEvent):
    """A result came from a lost claim. It was refused, and is kept here with any refused `checkpoints`."""

    fence: int
    result: Any
    checkpoints: dict[str, Any] = {}


class LateEnding(TaskEvent):
    """Code that had lost its claim has ended without a result: by this `error`, or else to wait.

    `checkpoints` are those that it made and could not store.
    """

    fence: int
    error: Failure | None = None
    checkpoints: dict[str, Any] = {}


class ResultDisputed(TaskEvent):
    """In a completed run, the late result with this fence differs from the recorded one."""

    fence: int


class ItemsListed(TaskEvent):
    """The next part of what `each` gave. `model` names their class, where no annotation gives it."""

    items: list[Any]
    model: str | None = None


class RoutesListed(TaskEvent):
    """What `key` and `affinity` gave, as a pair: for the step, or for each of its next items."""

    routes: list[tuple[str | None, str | None]]


class AnswersStored(TaskEvent):
    """What the step had read, and the errors that it had caught, before the call that it stores next."""

    fence: int
    answers: dict[str, Any]


class Checkpointed(CallEvent):
    """A value that later attempts get without a call, with the events that were emitted in making it.

    A `write` is made once by all the compensations of one task together.
    """

    value: Any
    emitted: list[Emission] = []
    effect: Effect = "value"


class OwnershipTaken(TaskEvent):
    """The task has opened this auction, or claimed this marker, and that ends when the task is undone."""

    owned: Owned


class Emitted(TaskEvent):
    """A user's own event, committed with the task's result. Readers see its `type` and `data` alone."""

    type: str
    data: dict[str, Any]


class WaitStarted(CallEvent):
    """The task gives up its claim to wait, for at most `seconds`. That uses no attempt.

    `topic` is a decision's id, or the key of a fact that must pass `after_version`.
    """

    kind: WaitKind
    seconds: float | None = None
    signal: str | None = None
    children: list[str] = []
    topic: str | None = None
    after_version: int = 0


class WaitEnded(TaskEvent):
    """The wait's one outcome. `signalled` consumes the oldest signal. `child` is the one that decided it.

    A wait for a fact or a decision is `met` by the `version` of that.
    """

    name: str
    outcome: WaitOutcome
    child: str | None = None
    version: int = 0


class ChildSpawned(CallEvent):
    """The run `child` exists, and starts once the children in `after` have completed.

    This run neither waits for a `detached` child nor undoes it.
    """

    child: str
    saga: str
    saga_version: int
    after: list[str] = []
    detached: bool = False


class ChildrenDropped(TaskEvent):
    """The task ends without these children, which its waits had passed over. They are to be undone."""

    children: list[str]


class ChildTold(TaskEvent):
    """The child is to start, to stop going forward, to be compensated now, or to end as it stands."""

    child: str
    order: Order


class ChildEnded(TaskEvent):
    """`result` is that of a completed child's last step, unless it is `too_large` to repeat here."""

    child: str
    status: Outcome
    result: Any = None
    too_large: bool = False


class ChildReopened(TaskEvent):
    """An ended child has more to undo."""

    child: str


class ChildPivoted(TaskEvent):
    """The child has `passed` a pivot, and so has this run; or that has been lifted."""

    child: str
    passed: bool


class BreakerCounted(Payload):
    """The breaker is closed, and so many attempts in a row have failed."""

    failures: int


class BreakerOpened(Payload):
    """No step with this breaker is claimed for `recovery_timeout` seconds."""

    recovery_timeout: float


class BreakerHalfOpened(Payload):
    """This one claim probes the service."""

    run: str
    task: int
    fence: int


class BreakerClosed(Payload):
    """The probe succeeded."""


class ScheduleSet(Payload):
    """The schedule starts `saga` at each time of `cron` after this event."""

    saga: str
    input: Any
    cron: str
    timezone: str


class ScheduleFired(Payload):
    """It started `run`. `missed`: earlier times went by without a worker. The rest repeats its settings."""

    run: str
    missed: bool = False
    saga: str
    input: Any
    cron: str
    timezone: str


class ScheduleRemoved(Payload):
    """The schedule starts nothing more."""


class QueueConfigured(Payload):
    """The queue has these settings from now on. `paused` repeats whether it is paused."""

    settings: QueuePlan
    paused: bool = False


class QueuePaused(Payload):
    """None of the queue's tasks is claimed until its QueueResumed. `settings` repeats its settings."""

    settings: QueuePlan


class QueueResumed(Payload):
    """The queue's tasks are claimed again. `settings` repeats its settings."""

    settings: QueuePlan


class WorkerJoined(Payload):
    """A worker or an agent of this name has begun. `queues` is null for one that serves all."""

    kind: WorkerKind
    host: str
    pid: int
    concurrency: int
    queues: list[str] | None
    tags: list[str]


class WorkerDraining(Payload):
    """It claims no more, and is finishing what it holds. Its backlog is free for others."""


class WorkerStopped(Payload):
    """It has ended in good order."""


class WorkerDied(Payload):
    """It has been silent for a whole lease. Its backlog is free for others."""


class WorkerRecovered(Payload):
    """A worker that was taken for dead has been heard from again."""
