"""Turns picked tasks into claims."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from orchestrator.engine.cache import Stream
from orchestrator.engine.transaction import Transaction
from orchestrator.events.plan import TaskPolicy
from orchestrator.queries.ready_tasks import Candidate, Wants
from orchestrator.rules import priority
from orchestrator.rules.commands import ClaimTask, FailByBreaker
from orchestrator.rules.derived_keys import idempotency_key
from orchestrator.rules.state import RunState, TaskState
from orchestrator.rules.tasks import is_suspect
from orchestrator.scheduling.schedules import Plans

C = TypeVar("C", bound=Candidate)

# Of a task that must run alone: claim it, claim nothing until it can be, or claim others instead.
Admission = Literal["now", "wait", "pass"]


class Claimant(NamedTuple):
    """`wants` picks lanes. With `only`, nothing is claimed outside that run and its descendants.

    With `sagas`, only the tasks of those sagas are claimed.
    With `plans`, it fires schedules too. `actor` and `proof` are for the claim of an outside agent.
    `admits_suspect` says whether a task that must run alone may be claimed, after those claims.
    `policy_for` gives the settings that a task follows from its claim on, if not those that it has.
    """

    name: str
    lease_s: float
    wants: Wants
    only: str | None = None
    plans: Plans | None = None
    admits_suspect: "Callable[[list[ClaimedTask]], Admission] | None" = None
    actor: str | None = None
    proof: str = ""
    policy_for: Callable[[RunState, TaskState], TaskPolicy | None] | None = None
    sagas: tuple[str, ...] | None = None


@dataclass(slots=True, eq=False)
class ClaimedTask:
    """A claim that was won. Its holder reads only what no later event changes: input, labels and results."""

    stream: str
    state: RunState
    task: TaskState
    fence: int
    attempt: int
    # As JSON. Its holder sets this, and the next renewal writes it.
    progress: str | None = None
    is_alone: bool = False
    # Whether it has been renewed together with its worker's heartbeat.
    was_renewed: bool = False

    @property
    def may_run_again(self) -> bool:
        return self.task.action.retry.max_attempts > 1

    @property
    def idempotency_key(self) -> str:
        return idempotency_key(self.state.seed, self.task.id)

    @property
    def forward_key(self) -> str:
        return idempotency_key(self.state.seed, (self.task.of or self.task).id)


class ClaimBatch:
    """What one claimant has won so far. `in_vain` counts the events of picks that failed when taken."""

    __slots__ = ("claimant", "grants", "in_vain", "wanted")

    def __init__(self, claimant: Claimant, wanted: int) -> None:
        self.claimant = claimant
        self.wanted = wanted
        self.grants: list[ClaimedTask] = []
        self.in_vain = 0

    def take(self, transaction: Transaction, picks: Sequence[C]) -> list[C]:
        """Returns those that could not be had."""
        missed, (name, lease_s, *_, admits_suspect, actor, proof, policy_for, _) = [], self.claimant
        transaction.load([pick[3] for pick in picks])
        for pick in picks:
            stream, before = transaction.find(pick[3]), transaction.appended
            task = stream.state.tasks.get(pick[2]) if stream else None
            # A row may be out of date, and its task in another backlog by now.
            if not (self.wanted and stream and task and priority.lane_of(task) == pick[4]):
                missed.append(pick)
                continue
            admission = None
            if task.has_lost_lease and admits_suspect and task.phase == "ready" and is_suspect(task):
                admission = admits_suspect(self.grants)
                if admission == "wait":
                    self.wanted, transaction.contended = 0, True
                elif admission == "pass":
                    transaction.passed_over.add(stream.id)
            if admission in (None, "now") and _may_start(transaction, stream, task, name):
                alone = admission is not None
                policy = policy_for(stream.state, task) if policy_for else None
                transaction.execute(stream, ClaimTask(task.id, name, lease_s, proof, policy), actor or name)
                self.grants.append(
                    ClaimedTask(stream.id, stream.state, task, task.fence, task.attempts, None, alone)
                )
                self.wanted = 0 if alone else self.wanted - 1
            else:
                missed.append(pick)
                self.in_vain += transaction.appended - before
        return missed


def _may_start(transaction: Transaction, stream: Stream, task: TaskState, actor: str) -> bool:
    """A timeout that no sweep has seen may yet cancel the task, and an open breaker fail it."""
    if stream.state.deadline_us is not None:
        transaction.catch_up(stream, actor)
    if stream.root_origin and task.node.plan.pivot:
        transaction.catch_up_ancestors(stream, actor)
    breaker = task.action.breaker
    if task.phase != "ready" or breaker is None:
        return task.phase == "ready"
    passage = transaction.breakers.admit(breaker.name, stream.state, task)
    if passage == "barred" and breaker.when_open == "fail":
        transaction.execute(stream, FailByBreaker(task.id), actor)
    return passage in ("closed", "probe")
