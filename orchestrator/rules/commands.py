"""What can be asked of a run. A command about a claim carries its fence: the version of it that was read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from orchestrator.events.plan import TaskPolicy
from orchestrator.events.types import (
    Action,
    Effect,
    Emission,
    Failure,
    Lineage,
    Order,
    Outcome,
    Owned,
    Scope,
    Source,
    Undone,
    WaitKind,
)
from orchestrator.rules.graph import Graph
from orchestrator.rules.state import Route


class CallTrace(NamedTuple):
    """How a pass came to a call: the answers that it had got, and the fields of a `CallEvent`."""

    answers: Mapping[str, Any] = MappingProxyType({})
    place: Sequence[int] = ()
    required: bool = False
    asked: str = ""


_UNTRACED = CallTrace()


@dataclass(slots=True)
class StartRun:
    """`options` are the caller's choices, by keyword, that an existing run of this id must have too."""

    saga: str
    seed: str
    input: Any
    labels: dict[str, str]
    priority: int = 0
    delay: float = 0
    lineage: Lineage | None = None
    gated: bool = False
    rerun_of: str | None = None
    key: str | None = None
    assign: str | None = None
    source: Source | None = None
    trace: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class CancelRun:
    reason: str = ""
    expected_version: int | None = None


@dataclass(slots=True)
class SignalRun:
    name: str
    payload: Any = None
    id: str | None = None
    expected_version: int | None = None


@dataclass(slots=True)
class ResolveEscalation:
    """`escalation` is the version of its TaskEscalated. `delay` spreads many retries out."""

    escalation: int
    action: Action
    by: str
    reason: str
    result: Any = None
    expected_version: int | None = None
    delay: float = 0


@dataclass(slots=True)
class WakeTask:
    """A task's delay or wait, or the run's time, seems to be over."""

    task: int


@dataclass(slots=True)
class AssignTask:
    task: int
    worker: str


@dataclass(slots=True)
class ClaimTask:
    """A claim on a task in another's backlog steals it."""

    task: int
    worker: str
    lease: float
    proof: str = ""
    policy: TaskPolicy | None = None


@dataclass(slots=True)
class FailByBreaker:
    """The ready task's breaker is open."""

    task: int


@dataclass(slots=True)
class HaltTriggerLoop:
    """The run has just been started by more triggers in a row than `max_depth`."""

    task: int
    max_depth: int


@dataclass(slots=True)
class NotifyWaiter:
    """What the task waits for is there at `version`, and has been since `since_us`."""

    task: int
    version: int
    since_us: int


@dataclass(slots=True)
class CompleteTask:
    """A preparation lists `pages` of items, whose class `model` may name, and their `routes`.

    `expect` has the versions of the facts that the result depends on. The engine checks those first.
    `refused` has the checkpoints that the attempt made after it had lost its claim.
    """

    task: int
    fence: int
    result: Any
    emitted: Sequence[Emission] = ()
    pages: Sequence[list[Any]] = ()
    model: str | None = None
    routes: Sequence[Route] = ()
    took_us: int = 0
    expect: Mapping[str, int] | None = None
    refused: dict[str, Any] | None = None


@dataclass(slots=True)
class FailTask:
    """`permanent`: the step said so. `hopeless`: it did not, but another attempt would end the same way.

    `escalate`: the fault lies in what is stored, so neither a retry nor an undo is the answer.
    `only_if_late`: its worker has gone, so a claim that still stands is left to expire.
    """

    task: int
    fence: int
    error: Failure
    permanent: bool = False
    hopeless: bool = False
    escalate: bool = False
    wait: str | None = None
    forgets: Sequence[str] = ()
    refused: dict[str, Any] | None = None
    only_if_late: bool = False


@dataclass(slots=True)
class ReleaseTask:
    task: int
    fence: int


@dataclass(slots=True)
class MoveTimeout:
    """The attempt has `left` seconds from now. None stops its clock."""

    task: int
    fence: int
    left: float | None


@dataclass(slots=True)
class DeferTask:
    """`interrupted`: the step did not ask for this. Other code blocked its event loop."""

    task: int
    fence: int
    delay: float
    scope: Scope = "task"
    forgets: Sequence[str] = ()
    interrupted: bool = False


@dataclass(slots=True)
class BeginWait:
    """`found` is the version of the `topic` that meets the wait already, if one does."""

    task: int
    fence: int
    name: str
    kind: WaitKind
    seconds: float | None = None
    signal: str | None = None
    children: Sequence[str] = ()
    topic: str | None = None
    after_version: int = 0
    found: int = 0
    trace: CallTrace = _UNTRACED


@dataclass(slots=True)
class StoreCheckpoint:
    task: int
    fence: int
    name: str
    value: Any
    emitted: Sequence[Emission] = ()
    trace: CallTrace = _UNTRACED
    effect: Effect = "value"


@dataclass(slots=True)
class RecordOwnership:
    """Sent in the commit that makes what is owned, which has checked the claim."""

    task: int
    owned: Owned


@dataclass(slots=True)
class SpawnChild:
    task: int
    fence: int
    name: str
    graph: Graph
    input: Any
    after: Sequence[str] = ()
    trace: CallTrace = _UNTRACED
    detached: bool = False


@dataclass(slots=True)
class ExpireClaim:
    """A claim seems overdue. `renewed_us` is the deadline of its latest renewal, if it had one."""

    task: int
    fence: int
    renewed_us: int | None = None
    # Its process was seen to end, so its lease ends now.
    holder_is_dead: bool = False


@dataclass(slots=True)
class ParentOrder:
    """From a parent to its child."""

    order: Order
    outcome: Undone
    reason: str


@dataclass(slots=True)
class ChildUpdate:
    """From a child to its parent: where it stands now. `status` is None while it is open."""

    child: str
    status: Outcome | None
    past_pivot: bool
    result: Any = None
    too_large: bool = False


Report = CompleteTask | FailTask | ReleaseTask | DeferTask | BeginWait | MoveTimeout
Write = StoreCheckpoint | SpawnChild
Nudge = WakeTask | NotifyWaiter | AssignTask | FailByBreaker | HaltTriggerLoop | ExpireClaim
Command = (
    StartRun
    | CancelRun
    | SignalRun
    | ResolveEscalation
    | ClaimTask
    | ParentOrder
    | ChildUpdate
    | RecordOwnership
    | Nudge
    | Report
    | Write
)
