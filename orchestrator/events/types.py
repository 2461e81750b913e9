"""This module defines the event types of runs, queues, workers, circuit breakers, schedules and tokens.

A class's name and fields are the stored format. Its docstring is published, in the JSON Schemas and in the
manual. Every subclass of `Payload` is an event type, and needs a description in `descriptions.py`.
"""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel

from orchestrator.events.plan import Plan, QueuePlan, StepPlan, TaskPolicy

Outcome = Literal["completed", "compensated", "cancelled", "abandoned"]
UndoOutcome = Literal["compensated", "cancelled"]
AfterFailure = Literal["retry", "compensate", "skip", "fallback", "escalate", "stop", "raise"]
# What a task is for. A run's timeout counts as task 0, so that it can escalate like any other task. If a
# function has several waits at once, each of them is a task, so that it has a row and a timer of its own.
Role = Literal["do", "undo", "prepare", "fallback", "hook", "deadline", "wait"]
FailureKind = Literal["error", "permanent", "breaker", "loop", "other"]
EscalationReason = Literal["policy", "pivot", "mismatch", "exhausted", "loop", "limit"]
Action = Literal["retry", "complete", "skip", "compensate", "abandon"]
WaitKind = Literal[
    "sleep",
    "signal",
    "question",
    "gather",
    "first",
    "select",
    "fact",
    "decision",
    "entity",
    "undo",
    "outcomes",
]
WaitOutcome = Literal["elapsed", "signalled", "answered", "completed", "failed", "met", "timed_out"]
DeferralScope = Literal["task", "key", "queue"]
# An external agent takes tasks with `claim`. A guest works inside `run` or `drain`, and has no backlog.
WorkerKind = Literal["worker", "agent", "guest"]
ChildOrder = Literal["start", "stop", "undo", "abandon"]
# What a checkpoint stands for: a function's value, a write that the engine made with it, or any other
# request to the engine, such as a marker claim or a signal.
CheckpointKind = Literal["value", "write", "request"]
# What has been spent, or may be spent, by the name of each thing that is counted, such as "tokens".
Amounts = dict[str, int | float]
Permission = Literal["read", "work", "signal", "operate"]


class Payload(BaseModel):
    """A `Payload` is the data of one event. Each event type is a subclass."""

    # Raise this when old data would no longer be read correctly, and add a conversion to `decoding.UPCASTS`.
    schema_version: ClassVar[int] = 1
    # Whether the event belongs to one task. This is faster than `isinstance` on a pydantic class.
    of_task: ClassVar[bool] = False


class Failure(BaseModel):
    """A `Failure` is an error as plain data: the name of its type, its message and its traceback."""

    type: str
    message: str
    traceback: str | None = None

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


class Emission(BaseModel):
    """An `Emission` is a custom event that a step made with `ctx.emit`."""

    type: str
    data: dict[str, Any]


class Owned(BaseModel):
    """An `Owned` identifies an auction that a task has opened, a marker that it has claimed, or a call.

    A marker is a key that agents compete for, and `sequence` is the number of the claim on it. For a call of
    an entity, `id` is the id of the handler's run. Each of these ends if the task is undone.
    """

    kind: Literal["auction", "marker", "entity call"]
    id: str
    sequence: int = 0


class Lineage(BaseModel):
    """A `Lineage` gives a child run's place in its run tree. The root run has depth 0.

    `after` has the name and the run id of each child of the same parent that this run comes after.
    `has_budget` says whether any run above this one has a budget.
    """

    parent: str
    root: str
    depth: int
    after: list[tuple[str, str]] = []
    has_budget: bool = False


class AskedQuestion(BaseModel):
    """An `AskedQuestion` is what a task has asked a person, about `subject`.

    The answer must fit the JSON Schema `answer_schema`, which comes from the Python class `answer_class` if
    that is set. Only the `approvers` may answer, or anyone if that is null. If the task has refused an
    earlier answer and asks again, `refusal` says why.
    """

    text: str
    subject: Any = None
    answer_schema: dict[str, Any]
    answer_class: str | None = None
    approvers: list[str] | None = None
    refusal: str | None = None


class GivenAnswer(BaseModel):
    """A `GivenAnswer` is the answer to a question, with the name of the person who gave it."""

    value: Any
    by: str
    reason: str = ""


class Overrun(BaseModel):
    """An `Overrun` says that spending takes the sum for `name` to `spent`, past the `budget` of `run`."""

    run: str
    name: str
    spent: int | float
    budget: int | float


class Source(BaseModel):
    """A `Source` says what started a run: a write to a fact (a shared value), an auction, or an entity.

    For a write, `fact` is the key and `version` the version that was written, and `depth` counts the writes
    in a row that each triggered a run. For the task of an auction's winner, `auction` is the auction's id.
    For a call of an entity's handler, `entity` and `key` identify the entity. `caller` is the id of the run
    that waits for the handler's result, if one does. If the call `has_id`, any run that repeats it may wait
    too.
    """

    fact: str | None = None
    version: int = 0
    depth: int = 0
    auction: str | None = None
    entity: str | None = None
    key: str | None = None
    caller: str | None = None
    has_id: bool = False


class PlanRecorded(Payload):
    """A saga's plan (its steps and settings) was recorded, as the only event of the stream `plan:<hash>`."""

    plan: Plan


class RunStarted(Payload):
    """A run was started. This is the first event of the run's stream.

    Idempotency keys and retry jitter are derived from `seed`. `delay` is in seconds. A child run that is
    `gated` does nothing until its `RunReleased` event. A standalone task (a run of one step, with no saga
    declared) may have a fairness `key`, and may be assigned to the worker named by `assign`. `trace` is the
    W3C traceparent of the run's spans. `budget` limits what the run and its descendants may spend.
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
    budget: Amounts | None = None


class UndoStarted(Payload):
    """The engine began to undo the run, which will end with the status `outcome`.

    If a task failed, `task` and `step` identify it, and task 0 is the run's timeout. If the parent run asked
    for the undo, `error` says why. If the run was cancelled, `reason` says why. A child run that is `gated`
    stops its steps now, and runs its compensations only after its `RunReleased` event.
    """

    outcome: UndoOutcome
    step: str | None = None
    task: int | None = None
    error: Failure | None = None
    reason: str = ""
    gated: bool = False


class RunReleased(Payload):
    """The run may now start, or may now run its compensations.

    A child run is released by its parent, and a call of an entity once the earlier calls have ended.
    """


class RunQueued(Payload):
    """The delay of this call of an entity was over, so the call joined the entity's queue."""


class InputReplaced(Payload):
    """A debounced start gave the run a new `input` before any step began. It now begins after `delay` s.

    `labels` replaces the run's labels.
    """

    input: Any
    delay: float
    labels: dict[str, str] = {}


class RunContinued(Payload):
    """The workflow began again with `input`. All that it did up to the version `through` is final.

    `fences` and `tasks` are the highest fencing token and task number so far. The run times out at
    `deadline_us`, in microseconds since 1970 UTC. `spent` is what the run and its descendants have spent.
    `reported_decisions` has the id and the escalation of the latest decisions that its hook was called for.

    If the event `stands_alone`, it repeats all that the run keeps, so that a worker need not read the earlier
    events. `signal_ids` then has the name, id and payload's hash of the latest signals that had an id, and
    `published` the names of the published values. A `SignalKept` event follows for each unconsumed signal.
    """

    input: Any
    through: int
    fences: int
    tasks: int
    deadline_us: int | None = None
    stands_alone: bool = True
    labels: dict[str, str] = {}
    signal_ids: list[tuple[str, str, str]] = []
    published: list[str] = []
    spent: Amounts = {}
    reported_decisions: list[tuple[str, int]] = []


class SignalKept(Payload):
    """A signal that no wait had consumed stayed buffered when the workflow began again."""

    name: str
    payload: Any = None


class RunAbandoned(Payload):
    """The run was abandoned. It ends as it stands, and nothing more is done or undone."""

    reason: str


class SignalReceived(Payload):
    """The run received a signal. The signal is buffered until a wait consumes it."""

    name: str
    payload: Any = None
    id: str | None = None


class RunEnded(Payload):
    """The run ended with `status`. `unconsumed` counts, by name, the signals that no wait consumed."""

    status: Outcome
    unconsumed: dict[str, int] = {}


class RunReopened(Payload):
    """A run that had ended has more to undo. Another `RunEnded` event follows.

    Either a worker reported on a task after losing its claim, or a parent or child run is being undone.
    """


class DescendantSpent(Payload):
    """The descendant `run` spent these `amounts`, which count towards this run's sums too.

    `run` is this run itself if a task spent them after the run had continued as new and forgotten that task.
    """

    run: str
    amounts: Amounts


class DescendantAsked(Payload):
    """The descendant `run` asked a question and has no `on_question` hook, so this run's hook is called.

    `asked` is the version of that run's event which put the question.
    """

    run: str
    asked: int


class DecisionEscalationReported(Payload):
    """A vote or consensus that `step` opened or waits for has escalated, so `on_escalation` is called.

    `escalation` is the version of the event with which `decision` escalated, and `why` is its reason.
    """

    decision: str
    escalation: int
    step: str | None = None
    why: str


class TaskEvent(Payload):
    """A `TaskEvent` belongs to one task of a run.

    `task` is the task's number within the run. For a step with `each=`, `index` is the position of the item,
    from 0.
    """

    of_task = True

    task: int
    step: str
    compensation: bool = False
    role: Role = "do"
    index: int | None = None


class CallEvent(TaskEvent):
    """A `CallEvent` records a `ctx` call, such as a checkpoint, that is replayed when the step runs again.

    `place` counts the calls that the step's function had made before, at each depth of nested checkpoints. A
    place beyond all earlier places counts as progress, which restarts the count of attempts. If the call is
    `required`, the function must repeat it before any new call, with the arguments whose hash is `asked`.
    """

    fence: int
    name: str
    place: list[int] = []
    required: bool = False
    asked: str = ""


class TaskEnqueued(TaskEvent):
    """A task was created. It becomes ready after `delay` seconds.

    `of` is the task that this one undoes, is the fallback for, waits for, or reports on as a hook. If this
    task undoes work that a worker went on with after losing its claim, `undoes` is that claim's fencing
    token.
    """

    delay: float = 0
    of: int | None = None
    undoes: int | None = None


class StepCalled(TaskEnqueued):
    """The function of the task `of` called a step with `arguments`, which created this task.

    `step` names the call within the run: the first call of `charge` is "charge", and the second "charge#2".
    `function` is the step's own name, if that differs. `plan` has the step's settings, unless they are the
    same as at its previous call. `key`, `affinity` and `pin` are what the step's functions of those names
    returned. `fence` is the caller's fencing token. `name`, `place`, `required` and `asked` let the caller
    find the call when it runs again, as in `Checkpointed`. `trace` is the W3C traceparent of the caller's
    span.
    """

    fence: int
    name: str
    place: list[int] = []
    required: bool = True
    asked: str = ""
    function: str | None = None
    plan: StepPlan | None = None
    arguments: dict[str, Any] = {}
    key: str | None = None
    affinity: str | None = None
    pin: str | None = None
    trace: str | None = None


class TaskDue(TaskEvent):
    """The task became ready, because its delay or its wait for a retry was over."""


class TaskAssigned(TaskEvent):
    """The ready task was put in the backlog of `worker`, which holds the tasks assigned to that worker.

    The worker was chosen by the task's affinity or by its queue's round robin.
    """

    worker: str


class TaskStolen(TaskEvent):
    """`worker` took over a ready task that was assigned to the worker `victim`. A `TaskClaimed` follows."""

    victim: str
    worker: str


class TaskClaimed(TaskEvent):
    """A worker claimed the task, with a lease of `lease` seconds that it may renew.

    `fence` is the claim's fencing token, which increases with each claim in the run. `outside` means that the
    worker is an external agent, and `proof` is then a hash of the secret in the claim's id. If `policy` is
    set, the task follows that policy from now on, instead of the one in the run's plan.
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
    """The worker handed the task back without starting it. This does not use an attempt."""

    fence: int


class TaskDeferred(TaskEvent):
    """The step raised `RetryAfter`. The task is ready again after `delay` seconds, and has used no attempt.

    If `scope` is `key` or `queue`, no other task with the same fairness key, or in the same queue, is claimed
    until then. `forgets` names the stored `ctx` calls that are not replayed when the step runs again, as in
    `TaskFailed`. If `interrupted` is true, the step raised nothing: the engine deferred it because its event
    loop was blocked or its run was locked.
    """

    fence: int
    delay: float
    scope: DeferralScope = "task"
    forgets: list[str] = []
    interrupted: bool = False


class TimeoutMoved(TaskEvent):
    """The attempt's timeout was moved, because a blocked event loop or a slow database had delayed it.

    The attempt has `left` seconds from now. If `left` is null, the timeout is paused until the next
    `TimeoutMoved` event.
    """

    fence: int
    left: float | None = None


class LeaseExpired(TaskEvent):
    """The worker lost its claim, because it did not renew the lease in time or its process ended.

    This uses an attempt.
    """

    worker: str
    fence: int


class TaskCompleted(TaskEvent):
    """The task completed with `result`, which is its one recorded result.

    For a task that prepares a step, the result says whether the step runs, or how many items it has.
    `took_us` is how many microseconds the worker spent on the task, without the time that the claim took.
    If `continues` is true, a workflow has called `continue_as_new`, and the result is its next input.
    """

    fence: int
    result: Any
    took_us: int = 0
    continues: bool = False


class TaskFailed(TaskEvent):
    """An attempt of the task failed with `error`, and `then` says what happens next.

    With `raise`, a called step is undone, and its caller then gets `StepFailed`. A retry follows after
    `retry_in` seconds. `revoked` means that the engine took the claim away from the
    worker. `fault` is `error` for an error or a timeout, `permanent` for `Permanent`, `breaker` for an open
    circuit breaker, `loop` for runs that trigger one another in a loop, or `other`. With `breaker` and `loop`
    the task was never claimed.

    `wait` names the wait whose outcome caused the failure, and an operator's retry repeats that wait.
    `forgets` names the stored `ctx` calls that the next attempt does not replay. That attempt makes failed
    calls again, claims markers (keys that agents compete for) again, and may leave out writes.
    """

    fence: int
    attempt: int
    error: Failure
    then: AfterFailure
    retry_in: float = 0
    revoked: bool = False
    fault: FailureKind = "error"
    wait: str | None = None
    forgets: list[str] = []


class TaskEscalated(TaskEvent):
    """The engine cannot resolve the task's failure by itself, so the task waits for an operator."""

    why: EscalationReason


class EscalationResolved(TaskEvent):
    """An operator resolved an escalation with `action`.

    `escalation` is the version of the `TaskEscalated` event. A retry begins after `delay` seconds.
    """

    escalation: int
    action: Action
    by: str
    reason: str
    result: Any = None
    delay: float = 0


class TaskCancelled(TaskEvent):
    """The task ended, together with any wait or claim, because it is being undone or is no longer needed."""


class StopRequested(TaskEvent):
    """The running task is to be undone while its run goes on. It has the plan's `grace` period to stop."""


class CallsCancelled(TaskEvent):
    """The task's function no longer wants the outcomes of the calls and waits in `names`.

    The called steps are stopped and undone. The waits end, and a signal that one has consumed is buffered
    again.
    """

    names: list[str]


class WorkCommitted(CallEvent):
    """The task called `ctx.commit`. The steps and child runs that have completed are never undone.

    That leaves out the `calls` and `children` that are in an open scope of another of its asyncio tasks.
    """

    calls: list[str] = []
    children: list[str] = []


class LabelsSet(CallEvent):
    """The task set these `labels` of the run. `numbers` and `times` name those that are not plain text."""

    labels: dict[str, str]
    numbers: list[str] = []
    times: list[str] = []


class ValuePublished(CallEvent):
    """The task published `value` under the name `key`, for `run.published` to read."""

    key: str
    value: Any = None


class ChunksWritten(TaskEvent):
    """The task wrote `values` to the run's output stream `name`, each as one chunk.

    `within` names the checkpoint whose function wrote them, if one did.
    """

    fence: int
    name: str
    within: str = ""
    values: list[Any]


class ChunksRetracted(TaskEvent):
    """The last `count` chunks that the task wrote to the output stream `name` are no longer part of it.

    Their attempt, or their checkpoint `within`, has failed, or the task has since written others in their
    place. The first of them is the value at the index `offset` in the event of the version `since`.
    """

    name: str
    within: str = ""
    count: int
    since: int
    offset: int = 0


class Spent(TaskEvent):
    """The task spent these `amounts`. They count even if the attempt fails, or has lost its claim.

    `key` lets the task recognise this spending when it runs again, and `within` names the checkpoint whose
    function spent it, if one did. `overrun` is set if the task got `BudgetExceeded`. If the spending was
    `refused`, it does not count.
    """

    fence: int
    key: str
    within: str = ""
    amounts: Amounts
    overrun: Overrun | None = None
    refused: bool = False


class StateChanged(TaskEvent):
    """An entity's handler returned with this new `state`, which takes effect when the run completes."""

    state: Any


class StepSkipped(TaskEvent):
    """The run skipped this step or item, because its `when` was false or it failed and was undone."""


class LateResult(TaskEvent):
    """A worker that had lost its claim reported a result.

    The result is not used as the task's result. It is kept here, with the `checkpoints` that the worker could
    not store.
    """

    fence: int
    result: Any
    checkpoints: dict[str, Any] = {}


class LateEnding(TaskEvent):
    """A step's code ran on after its claim was lost, and then raised `error` or else reached a wait.

    `checkpoints` holds the checkpoints that the code made and could not store.
    """

    fence: int
    error: Failure | None = None
    checkpoints: dict[str, Any] = {}


class ResultDisputed(TaskEvent):
    """In a completed run, a result that came after its claim was lost differs from the recorded result.

    `fence` is the fencing token of the lost claim.
    """

    fence: int


class ItemsListed(TaskEvent):
    """The task that prepares a fan-out step recorded the next batch of the items that `each` returned.

    `model` names the class of the items if no type annotation gives it.
    """

    items: list[Any]
    model: str | None = None


class RoutesListed(TaskEvent):
    """The task that prepares a step recorded what the step's `key` and `affinity` functions returned.

    `routes` has one pair of fairness key and worker affinity for the step, or one pair for each item in the
    next batch of its items. If the step's `pin` is a function, `pins` has its result for each pair.
    """

    routes: list[tuple[str | None, str | None]]
    pins: list[str | None] = []


class AnswersStored(TaskEvent):
    """The step stored the values that it had read from `ctx`, and the errors that it had caught.

    The step sees the same each time its function runs again. This event comes just before that of the step's
    next stored `ctx` call, such as a checkpoint.
    """

    fence: int
    answers: dict[str, Any]


class Checkpointed(CallEvent):
    """The step stored a checkpoint. When the step runs again, it gets `value` without computing it again.

    `emitted` holds the events that the checkpoint's function emitted. `effect` is `value` for a function's
    value, `write` for a write that the engine made together with the checkpoint, or `request` for another
    request to the engine, such as a signal. If a task is compensated more than once, a `write` that one
    compensation has made is not repeated.
    """

    value: Any
    emitted: list[Emission] = []
    effect: CheckpointKind = "value"


class OwnershipTaken(TaskEvent):
    """The task opened an auction, or claimed a marker (a key that agents compete for).

    The auction or the claim on the marker ends if the task is undone.
    """

    owned: Owned


class Emitted(TaskEvent):
    """A step emitted a custom event, which was committed with the task's result.

    Readers see only the custom event's `type` and `data`.
    """

    type: str
    data: dict[str, Any]


class WaitStarted(CallEvent):
    """The task gave up its claim in order to wait, for at most `seconds`. This does not use an attempt.

    `topic` is the id of the awaited vote, consensus or auction, or the key of a fact (a shared value) whose
    version must exceed `after_version`, or the id of the run of an entity's handler. `calls` names called
    steps, as `StepCalled.name` does. A `select` waits for the first of its `signals`, `children` and `calls`.
    An `undo` begins to undo its `children` and `calls`, and waits for that. The kind `question` waits for a
    person's answer to `question`.

    If the task's role is `wait`, it waits on behalf of another task, which keeps its claim, `fence`. The kind
    `outcomes` waits until more than `after_version` of the task's called steps and such waits have ended,
    including any that `calls` names.
    """

    kind: WaitKind
    seconds: float | None = None
    signal: str | None = None
    signals: list[str] = []
    children: list[str] = []
    calls: list[str] = []
    topic: str | None = None
    after_version: int = 0
    question: AskedQuestion | None = None


class WaitEnded(TaskEvent):
    """The task's wait ended with `outcome`.

    The outcome `signalled` consumes the oldest signal of the awaited name, which in a `select` is `signal`.
    `child` is the child run, or `call` the called step, that decided the outcome. A successful wait for a
    fact (a shared value) or for a decision (such as a vote) ends as `met`, and `version` is then the version
    of that fact or decision. The outcome `answered` comes with the `answer` to a question.
    """

    name: str
    outcome: WaitOutcome
    signal: str | None = None
    child: str | None = None
    call: str | None = None
    version: int = 0
    answer: GivenAnswer | None = None


class ChildSpawned(CallEvent):
    """The task created the child run `child`, which starts once the child runs in `after` have completed.

    If the child is `detached`, this run neither waits for it nor undoes it.
    """

    child: str
    saga: str
    saga_version: int
    after: list[str] = []
    detached: bool = False


class ChildrenDropped(TaskEvent):
    """The task ended without using the results of these child runs, so they will be undone.

    Each of them lost a race in `ctx.first`, or was still running when a wait for it ended.
    """

    children: list[str]


class ChildTold(TaskEvent):
    """The run told a child run to `start`, to `stop` its steps, to `undo` now, or to `abandon` its work."""

    child: str
    order: ChildOrder


class ChildEnded(TaskEvent):
    """A child run ended with `status`.

    If the child completed, `result` is the result of its last step, unless that is `too_large` to repeat
    here.
    """

    child: str
    status: Outcome
    result: Any = None
    too_large: bool = False


class ChildReopened(TaskEvent):
    """A child run that had ended has more to undo."""

    child: str


class ChildPivoted(TaskEvent):
    """A child run passed a pivot step, which cannot be undone, so this run cannot be undone either.

    If `passed` is false, that step turned out to have had no effect, and no longer prevents an undo.
    """

    child: str
    passed: bool


class BreakerCounted(Payload):
    """The circuit breaker is closed, and `failures` attempts in a row have failed."""

    failures: int


class BreakerOpened(Payload):
    """The circuit breaker opened. No step that uses it is claimed for `recovery_timeout` seconds."""

    recovery_timeout: float


class BreakerHalfOpened(Payload):
    """The circuit breaker let one claim through, to probe whether the service has recovered."""

    run: str
    task: int
    fence: int


class BreakerClosed(Payload):
    """The circuit breaker closed, because the trial attempt that it let through succeeded."""


class ScheduleSet(Payload):
    """The schedule was created or changed. From now on it starts `saga` at each time that matches `cron`."""

    saga: str
    input: Any
    cron: str
    timezone: str


class ScheduleFired(Payload):
    """The schedule started the run `run`.

    `missed` means that earlier times went by while no worker was running. The other fields repeat the
    schedule's settings.
    """

    run: str
    missed: bool = False
    saga: str
    input: Any
    cron: str
    timezone: str


class ScheduleRemoved(Payload):
    """The schedule was removed, and starts no more runs."""


class QueueConfigured(Payload):
    """The queue has these `settings` from now on. `paused` repeats whether the queue is paused."""

    settings: QueuePlan
    paused: bool = False


class QueuePaused(Payload):
    """The queue was paused. No new claim on its tasks begins until it is resumed.

    `settings` repeats the queue's settings.
    """

    settings: QueuePlan


class QueueResumed(Payload):
    """The queue was resumed, so its tasks are claimed again. `settings` repeats the queue's settings."""

    settings: QueuePlan


class WorkerJoined(Payload):
    """A worker or an external agent of this name started. `queues` is null if it serves all queues."""

    kind: WorkerKind
    host: str
    pid: int
    concurrency: int
    queues: list[str] | None
    tags: list[str]


class WorkerDraining(Payload):
    """The worker stopped claiming, and is finishing the tasks that it holds.

    Other workers may take the ready tasks that were assigned to it.
    """


class WorkerStopped(Payload):
    """The worker shut down cleanly."""


class WorkerDied(Payload):
    """The worker sent no heartbeat for the length of a lease, so it counts as dead.

    Other workers may take the ready tasks that were assigned to it.
    """


class WorkerRecovered(Payload):
    """A worker that had counted as dead sent a heartbeat again."""


class TokenIssued(Payload):
    """An access token was issued. A request with its secret acts under the token's name, within `scopes`.

    `hash` is the SHA-256 of the secret. The token may also act on behalf of the names that `acts_as` lists.
    `sagas` and `queues` restrict the token, unless they are null. The token is refused from `expires_us`, in
    microseconds since 1970 UTC.
    """

    hash: str
    scopes: list[Permission]
    acts_as: list[str] = []
    sagas: list[str] | None = None
    queues: list[str] | None = None
    expires_us: int | None = None


class TokenRevoked(Payload):
    """The access token was revoked, and is refused from now on."""
