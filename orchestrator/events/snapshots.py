"""The events of compaction. Times are microseconds since 1970 UTC."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, StringConstraints

from orchestrator.events.types import Failure, Outcome, Payload, Role, Undone

# A SHA-256. Those that name files must not be able to name any other.
Hash = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Closed = Literal["completed", "failed", "skipped", "cancelled"]
# How a claim ended. A lost one turns `late` once its result is in the log, or `ended_late` without one.
ClaimEnd = Literal["completed", "failed", "released", "paused", "lost", "late", "ended_late"]


class UndoSummary(BaseModel):
    """Of a task that was undone: what the compensation of a late result would be given.

    `waived`: a person skipped one of its compensations. `writes` are those that its compensations have made.
    """

    item: Any = None
    checkpoints: dict[str, Any] = {}
    key: str | None = None
    affinity: str | None = None
    waived: bool = False
    writes: dict[str, Any] = {}


class TaskSummary(BaseModel):
    """A task that is over. A large `result` is an artifact's reference. `version` is its last event's.

    `late` has the results of its lost claims, by fence. Once its children were to be undone, `told` has the
    levels of those that were told to begin.
    """

    task: int
    step: str
    role: Role = "do"
    index: int | None = None
    of: int | None = None
    status: Closed = "completed"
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


class ChildSummary(BaseModel):
    """`status` is the last that its parent heard of, if it heard of an end."""

    id: str
    name: str
    task: int
    saga: str
    saga_version: int
    level: int = 0
    status: Outcome | None = "completed"
    detached: bool = False


class RunSnapshot(Payload):
    """What an ended run's events add up to, `through` the version that has this `hash` and is of `last_us`.

    The archive file named `archive` has them all, and only the first stays in the log. `unsettled` are the
    steps that were reached and not passed, and `listed` those whose `each` gave items, with their class.
    Fences go up to `fences`. A claim ended with its task's result, or with a wait, unless `claims` says how.
    The run's error is that of `error_task`, if there is one. `signals` are the names and ids of those
    that had ids, `payloads` their digests in the same order, and `artifacts` all that its events refer to.
    `via` has, by fence, the token that made a task's last claim in another's name.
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
    undone: Undone | None = None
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


class ArchiveWritten(Payload):
    """The archive file `archive` has these runs' events, from position `first` to `last`.

    No event beyond the position `watermark` is in this or any earlier file.
    """

    archive: Hash
    runs: int
    events: int
    first: int
    last: int
    watermark: int
