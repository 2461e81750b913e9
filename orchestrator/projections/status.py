"""A run's status, built from projection rows: stored ones, or those of a replayed state."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from pydantic_core import from_json

from orchestrator.durations import to_datetime
from orchestrator.errors import NotFound, RunFailed, nearest
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.projections.projector import run_row, task_row
from orchestrator.projections.rows import RunFields, TaskFields
from orchestrator.projections.steps import (
    ErrorInfo,
    Progress,
    StepStatus,
    WithStored,
    error_of,
    shown,
    step_status,
)
from orchestrator.projections.waiting import in_words
from orchestrator.rules.graph import Graph
from orchestrator.rules.state import RunState, Status


@dataclass(frozen=True, slots=True)
class RunStatus(WithStored):
    """How a run stands.

    `version` is that of the run's stream. `input` and results are plain JSON. Once it has ended,
    `unconsumed_signals` counts, by name, the signals that it accepted and no wait took.
    """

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
    # It may depend on what is not in this run's stream, such as live workers,
    # so a replay still compares equal.
    waiting_for: str | None = field(default=None, compare=False)
    unconsumed_signals: dict[str, int] = field(default_factory=dict)


def run_failed(status: RunStatus) -> RunFailed:
    error = status.error
    where = f" in step {error.step!r}" if error and error.step else ""
    cause = f": {error.type}{where}: {error.message}" if error else "."
    return RunFailed(f"Run {status.id!r} is {status.status}{cause}", status)


def step_named(status: RunStatus, name: str | None) -> tuple[str, StepStatus]:
    """By default the last declared."""
    name = next(reversed(status.steps)) if name is None else name
    if name not in status.steps:
        raise NotFound(f"Run {status.id!r} has no step named {name!r}.{nearest(name, status.steps)}")
    return name, status.steps[name]


def step_with_result(status: RunStatus, name: str | None) -> tuple[str, StepStatus]:
    if status.status != "completed":
        raise run_failed(status)
    return step_named(status, name)


def status_of_state(state: RunState) -> RunStatus:
    stream = RUN_PREFIX + state.id
    run = RunFields._make((*run_row(stream, 0, state), state.version))
    tasks = [TaskFields._make(task_row(stream, 0, state, task)) for task in state.tasks.values()]
    return status_of(run, tasks, state.graph, in_words(run, tasks))


def status_of(
    run: RunFields,
    tasks: Iterable[TaskFields],
    graph: Graph,
    waiting_for: str | None,
    progress: dict[int, Progress] | None = None,
) -> RunStatus:
    """`tasks` are in the order of their ids. `progress` is by fence."""
    by_step: dict[str, list[TaskFields]] = defaultdict(list)
    for task in tasks:
        if task.role not in ("hook", "deadline"):
            by_step[task.step].append(task)
    return RunStatus(
        id=run.stream.removeprefix(RUN_PREFIX),
        saga=run.saga,
        saga_version=graph.plan.version,
        status=run.status,
        version=run.version,
        input=shown(run.input),
        labels=from_json(run.labels),
        parent=run.parent,
        created_at=to_datetime(run.created_us),
        ended_at=None if run.ended_us is None else to_datetime(run.ended_us),
        error=error_of(run.error, run.error_step),
        steps={
            name: step_status(by_step.get(name), progress or {}, each=node.plan.each)
            for name, node in graph.nodes.items()
        },
        waiting_for=waiting_for,
        unconsumed_signals=from_json(run.unconsumed) if run.unconsumed else {},
    )._keeping(run.input)
