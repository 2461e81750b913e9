"""What a run's events add up to. Only `evolve` changes it, in place, so that an event costs constant time."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, Literal

from orchestrator.events.types import Failure, Outcome
from orchestrator.rules.graph import Action, Graph, Node

Phase = Literal["delayed", "ready", "running", "escalated", "completed", "failed", "skipped", "cancelled"]
Status = Literal["running", "compensating", "escalated", "completed", "compensated", "cancelled", "abandoned"]
OPEN_STATUSES = ("running", "compensating", "escalated")
# How a claim ended. A lost one turns `late` once its result is in the log.
ClaimEnd = Literal["completed", "failed", "released", "lost", "late"]


@dataclass(slots=True, eq=False)
class Task:
    id: int
    node: Node
    action: Action
    compensation: bool
    priority: int
    phase: Phase = "ready"
    attempts: int = 0
    fence: int = 0
    owner: str | None = None
    # Delayed: when it becomes ready. Running: when its lease ends, unless it was renewed.
    due_us: int | None = None
    timeout_us: int | None = None
    result: Any = None
    error: Failure | None = None
    # What a compensation is given: the result that it undoes.
    subject: Any = None
    disputed: bool = False
    # The stream version of the task's latest event, which is the cause of its next one.
    version: int = 0


@dataclass(slots=True, eq=False)
class Debt:
    """What is left to undo of one step."""

    # A compensation is owed for each: None stands for the step itself, a fence for a late result.
    owed: deque[int | None]
    task: Task | None = None
    # The steps that follow this one and are not yet clear.
    waits: int = 0
    clear: bool = False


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
    created_us: int = 0
    ended_us: int | None = None
    error: Failure | None = None
    error_step: str | None = None

    tasks: dict[int, Task] = field(default_factory=dict)
    forward: dict[str, Task] = field(default_factory=dict)
    open: dict[int, Task] = field(default_factory=dict)
    open_forward: int = 0
    escalated: int = 0
    fences: int = 0
    ended_claims: dict[int, ClaimEnd] = field(default_factory=dict)
    # Step -> fence -> the result that came from that lost claim.
    late: dict[str, dict[int, Any]] = field(default_factory=dict)
    # Step -> how many of the steps that it follows are done, until all are.
    arrived: dict[str, int] = field(default_factory=dict)

    # The outcome that the run is heading for, and when running steps lose their claims.
    outcome: Outcome = "completed"
    stop_us: int | None = None
    # Every forward task has stopped, so compensations may run.
    unwinding: bool = False
    debts: dict[str, Debt] = field(default_factory=dict)

    # What `follow_up` has yet to act on, each an ordered set of steps, or of fences to their steps.
    startable: dict[str, None] = field(default_factory=dict)
    undoable: dict[str, None] = field(default_factory=dict)
    skippable: dict[str, None] = field(default_factory=dict)
    disputable: dict[int, str] = field(default_factory=dict)

    @property
    def undoing(self) -> bool:
        return self.stop_us is not None

    @property
    def status(self) -> Status:
        if self.ended_us is not None:
            return self.outcome
        if self.escalated:
            return "escalated"
        return "compensating" if self.undoing else "running"
