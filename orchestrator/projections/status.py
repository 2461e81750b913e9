"""A run's status, built from projection rows: stored ones, or those of a replayed state."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json

from orchestrator.clock import to_datetime
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.projections.projector import run_row, task_row
from orchestrator.rules.graph import Graph
from orchestrator.rules.state import Phase, RunState, Status
from orchestrator.store.connection import Row


@dataclass(frozen=True, slots=True)
class ErrorInfo:
    """An error as plain data. A cancel has the type `Cancelled`, its reason as the message, and no step."""

    type: str
    message: str
    step: str | None
    traceback: str | None


@dataclass(frozen=True, slots=True)
class StepStatus:
    """`owner` holds the step, or held it last. `error` is that of a failing undo, else the step's own.

    `disputed`: the run completed, but a lost claim on this step gave a different result.
    """

    status: Phase | Literal["pending", "compensating", "compensated"] = "pending"
    attempts: int = 0
    owner: str | None = None
    result: Any = None
    error: ErrorInfo | None = None
    disputed: bool = False


@dataclass(frozen=True, slots=True)
class RunStatus:
    """`version` is that of the run's stream. `input` and results are the stored JSON values."""

    id: str
    saga: str
    saga_version: int
    status: Status
    version: int
    input: Any
    labels: dict[str, str]
    parent: str | None
    created_at: datetime
    ended_at: datetime | None
    error: ErrorInfo | None
    steps: dict[str, StepStatus]
    # It depends on which workers are alive, which is not in the log, so a replay still compares equal.
    waiting_for: str | None = field(default=None, compare=False)


class RunFields(NamedTuple):
    origin: int
    stream: str
    saga: str
    plan: str
    status: Status
    outcome: str
    created_us: int
    ended_us: int | None
    error_step: str | None
    error: str | None
    labels: str
    input: str
    version: int


class TaskFields(NamedTuple):
    stream: str
    task: int
    step: str
    compensation: bool
    rank: int
    origin: int
    phase: Phase
    lane: str | None
    due_us: int | None
    revoke_us: int | None
    attempts: int
    fence: int
    owner: str | None
    disputed: bool
    error: str | None
    result: str | None


_PENDING = StepStatus()


def status_of_state(state: RunState) -> RunStatus:
    stream = RUN_PREFIX + state.id
    run = RunFields._make((*run_row(stream, 0, state), state.version))
    return status_of(run, [task_row(stream, 0, state, task) for task in state.tasks.values()], state.graph)


def status_of(
    run: RunFields, tasks: Iterable[Row], graph: Graph, waiting_for: str | None = None
) -> RunStatus:
    """`tasks` are in the order of their ids, so a step's own task comes first and its latest undo last."""
    first: dict[str, TaskFields] = {}
    last: dict[str, TaskFields] = {}
    for task in map(TaskFields._make, tasks):
        first.setdefault(task.step, task)
        last[task.step] = task
    return RunStatus(
        id=run.stream.removeprefix(RUN_PREFIX),
        saga=run.saga,
        saga_version=graph.plan.version,
        status=run.status,
        version=run.version,
        input=from_json(run.input),
        labels=from_json(run.labels),
        parent=None,
        created_at=to_datetime(run.created_us),
        ended_at=None if run.ended_us is None else to_datetime(run.ended_us),
        error=_error(run.error, run.error_step),
        steps={name: _step(first[name], last[name]) if name in first else _PENDING for name in graph.nodes},
        waiting_for=waiting_for,
    )


def _step(forward: TaskFields, latest: TaskFields) -> StepStatus:
    status: Any = latest.phase
    if latest.compensation and status == "completed":
        status = "skipped" if forward.phase == "skipped" else "compensated"
    elif latest.compensation and status != "escalated":
        status = "compensating"
    return StepStatus(
        status=status,
        attempts=forward.attempts,
        owner=latest.owner,
        result=None if forward.result is None else from_json(forward.result),
        error=_error(latest.error or forward.error, forward.step),
        disputed=bool(forward.disputed),
    )


def _error(stored: str | None, step: str | None) -> ErrorInfo | None:
    if stored is None:
        return None
    failure = from_json(stored)
    return ErrorInfo(failure["type"], failure["message"], step, failure["traceback"])
