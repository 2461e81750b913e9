"""What can happen. A class's name and fields are the stored format, and its docstring is published."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel

from orchestrator.events.plan import Plan

Outcome = Literal["completed", "compensated", "cancelled"]
AfterFailure = Literal["retry", "compensate", "skip", "escalate", "stop"]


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


class PlanRecorded(Payload):
    """The only event of the stream `plan:<hash>`."""

    plan: Plan


class RunStarted(Payload):
    """A run's first event. Idempotency keys and jitter derive from `seed`. `delay` is in seconds."""

    saga: str
    plan: str
    seed: str
    input: Any
    labels: dict[str, str] = {}
    priority: int = 0
    delay: float = 0


class UndoStarted(Payload):
    """The run turns back, because `step` failed or because it was cancelled for `reason`."""

    outcome: Literal["compensated", "cancelled"]
    step: str | None = None
    reason: str = ""


class RunEnded(Payload):
    """Nothing is left to do."""

    status: Outcome


class RunReopened(Payload):
    """A late result needs a compensation after the run had ended. Another RunEnded follows."""


class TaskEvent(Payload):
    """An event of one task, which is a step's forward action or one of its compensations."""

    of_task = True

    task: int
    step: str
    compensation: bool


class TaskEnqueued(TaskEvent):
    """The task exists, and is ready after `delay` seconds. `undoes`: the fence of a late result."""

    delay: float = 0
    undoes: int | None = None


class TaskDue(TaskEvent):
    """The task's delay, or its wait for a retry, is over."""


class TaskClaimed(TaskEvent):
    """A worker holds the task for `lease` seconds, which it may renew. Fences rise within a run."""

    worker: str
    lease: float
    attempt: int
    fence: int


class TaskReleased(TaskEvent):
    """The claim was handed back unstarted, and uses no attempt."""

    fence: int


class LeaseExpired(TaskEvent):
    """The claim was not renewed in time, and uses an attempt."""

    worker: str
    fence: int


class TaskCompleted(TaskEvent):
    """The task's one recorded result."""

    fence: int
    result: Any


class TaskFailed(TaskEvent):
    """An attempt failed, and `then` says what follows. `revoked`: the claim was taken from its holder."""

    fence: int
    attempt: int
    error: Failure
    then: AfterFailure
    retry_in: float = 0
    revoked: bool = False


class TaskEscalated(TaskEvent):
    """The task has run out of options and waits for a person."""


class TaskCancelled(TaskEvent):
    """The run is being undone, so this forward task ends, and any claim on it is lost."""


class StepSkipped(TaskEvent):
    """The failed step is undone, and the run goes on without it."""


class LateResult(TaskEvent):
    """A result came from a lost claim. It was refused, and is kept here."""

    fence: int
    result: Any


class ResultDisputed(TaskEvent):
    """In a completed run, the late result with this fence differs from the recorded one."""

    fence: int


EVENT_TYPES: dict[str, type[Payload]] = {
    kind.__name__: kind
    for kind in (*Payload.__subclasses__(), *TaskEvent.__subclasses__())
    if kind is not TaskEvent
}
