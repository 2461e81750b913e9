"""This module defines the event types of compaction, which moves the events of ended runs to an archive.

Times are in microseconds since 1970 UTC.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, StringConstraints

from orchestrator.events.plan import StepPlan
from orchestrator.events.types import Amounts, Failure, Outcome, Payload, Role, UndoOutcome

# A SHA-256 in hexadecimal. Hashes are used as file names, so the pattern keeps out any other path.
Hash = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
FinalTaskStatus = Literal["completed", "failed", "skipped", "cancelled"]
# How a claim ended. A lost claim becomes `late` if it reports a result, or `ended_late` if it has none.
ClaimEnd = Literal["completed", "failed", "released", "paused", "lost", "late", "ended_late"]


class UndoSummary(BaseModel):
    """An `UndoSummary` keeps what is needed to compensate an undone task again after its run is archived.

    That is necessary if a worker that had lost its claim still reports a result. `waived` means that an
    operator skipped one of the task's compensations. `writes` holds what the compensations have already
    written through the engine, which is not written again.
    """

    item: Any = None
    checkpoints: dict[str, Any] = {}
    key: str | None = None
    affinity: str | None = None
    waived: bool = False
    writes: dict[str, Any] = {}


class CallSummary(BaseModel):
    """A `CallSummary` keeps what a run knew of one call of a step when its events moved to the archive.

    `caller` is the task that made the call, and the other fields are those of `StepCalled`. `arguments` are
    kept only if the call was undone.
    """

    caller: int
    name: str
    function: str | None = None
    plan: StepPlan | None = None
    level: int = 0
    arguments: dict[str, Any] = {}


class TaskSummary(BaseModel):
    """A `TaskSummary` keeps the final state of one task of a run whose events have moved to the archive.

    A large `result` is a reference to an artifact (a value stored as a file). `version` is the version of the
    task's last event. `late` holds the results that came after their claims were lost, by fencing token.

    Child runs are undone one dependency level at a time. If the undo of the task's children has begun, `told`
    lists the levels that were told to run their compensations. `pin` is what the step's `pin` function
    returned. `committed` means that `ctx.commit` has made the task final.
    """

    task: int
    step: str
    role: Role = "do"
    index: int | None = None
    of: int | None = None
    status: FinalTaskStatus = "completed"
    owner: str | None = None
    result: Any = None
    error: Failure | None = None
    attempts: int = 1
    starts: int = 1
    fence: int = 0
    version: int
    disputed: bool = False
    late: dict[int, Any] = {}
    undo: UndoSummary | None = None
    told: list[int] | None = None
    call: CallSummary | None = None
    pin: str | None = None
    committed: bool = False


class ChildSummary(BaseModel):
    """A `ChildSummary` keeps what a run knew of one child run when the run's events moved to the archive.

    `status` is the child's last final status that reached the parent, or null if none did. A child that
    starts after other children has a higher `level` than they do. `committed` means that `ctx.commit` has
    made the child final.
    """

    id: str
    name: str
    task: int
    saga: str
    saga_version: int
    level: int = 0
    status: Outcome | None = "completed"
    detached: bool = False
    committed: bool = False


class RunSnapshot(Payload):
    """The run's events up to the version `through` moved to the archive. This event holds the run's state.

    The event of that version has the hash `hash` and the time `last_us`, which is null if it equals
    `ended_us`. The archive file named `archive` holds all the events up to that one, and only the first stays
    in the log.

    `unsettled` lists the steps that were reached and did not finish. `listed` maps each step whose `each`
    returned items to the class of the items. `fences` is the highest fencing token. `claims` says how a claim
    ended, unless it ended with the task's result or with a wait. If `error_task` is set, the run's error is
    that task's error.

    `signals` lists the name and id of each signal that had an id, and `payloads` the hashes of their
    payloads, in the same order. `artifacts` lists every artifact (a large value stored as a file) that the
    run's events refer to. If an access token made a task's last claim on behalf of a worker of another name,
    `via` maps that claim's fencing token to the access token's name.

    If the run's input or labels have changed since its first event, `input` is a list of the one latest
    input, and `labels` has all the labels. `published` has the run's published values, by name. `spent` is
    what the run and its descendants have spent, and `reported_decisions` is as in `RunContinued`.
    """

    through: int
    hash: Hash
    archive: Hash
    status: Outcome
    ended_us: int
    last_us: int | None = None
    error: Failure | None = None
    error_task: int | None = None
    error_step: str | None = None
    undone: UndoOutcome | None = None
    stop_us: int | None = None
    aged_from_us: int | None = None
    abandoned: bool = False
    gated: bool = False
    tasks: list[TaskSummary]
    unsettled: list[str] = []
    listed: dict[str, str | None] = {}
    fences: int
    claims: dict[int, ClaimEnd] = {}
    children: list[ChildSummary] = []
    pivots: list[int | str] = []
    signals: list[tuple[str, str]] = []
    payloads: list[str] = []
    unconsumed: dict[str, int] = {}
    artifacts: list[Hash] = []
    via: dict[int, str] = {}
    input: list[Any] = []
    labels: dict[str, str] | None = None
    published: dict[str, Any] = {}
    spent: Amounts = {}
    reported_decisions: list[tuple[str, int]] = []


class ArchiveWritten(Payload):
    """Compaction wrote the archive file `archive`, with the events of `runs` runs.

    The file's events lie between the positions `first` and `last`. No event after the position `watermark` is
    in this file or in any earlier one.
    """

    archive: Hash
    runs: int
    events: int
    first: int
    last: int
    watermark: int
