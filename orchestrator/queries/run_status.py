"""A run's status, built from projection rows: stored ones, or those of a replayed state.

MERGED: A step's status, from the rows of its tasks.

MERGED: What a run waits for, in words. A signal is given by its bare name, which programs can compare.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal, Self, TypeAlias

from pydantic_core import from_json

from orchestrator.durations import to_datetime
from orchestrator.engine.projector import run_row, task_row
from orchestrator.errors import NotFound, RunFailed, nearest
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.queries.rows import RunFields, TaskFields
from orchestrator.queries.waiting_tasks import topic_in
from orchestrator.rules.graph import Graph
from orchestrator.rules.state import Phase, RunState, Status
from orchestrator.saga import codec_metadata

_FIXED = {
    "children": "its child runs",
    "siblings": "the runs that it comes after",
    "turn": "its turn in its parent's undo",
}
_TOPICS = {"fact": "a new version of fact {!r}", "decision": "the outcome of decision {!r}"}
_MAX_NAMED = 5


def in_words(run: RunFields, tasks: Iterable[TaskFields], others: Iterable[str] = ()) -> str | None:
    waits = [(task.awaits, task.due_us) for task in tasks if task.awaits]
    if run.awaits:
        waits.append((run.awaits, None))
    words = list(dict.fromkeys([*others, *(_word(*wait) for wait in waits)]))
    more = [f"{len(words) - _MAX_NAMED:,} more"] if len(words) > _MAX_NAMED else []
    return "; ".join(words[:_MAX_NAMED] + more) or None


def moment(at_us: int) -> str:
    return f"{to_datetime(at_us):%Y-%m-%dT%H:%M:%SZ}"


def _word(awaits: str, due_us: int | None) -> str:
    kind, _, name = awaits.partition(":")
    if kind == "sleep" and due_us is not None:
        return f"the end of sleep {name!r}, at {moment(due_us)}"
    if kind in _TOPICS:
        return _TOPICS[kind].format(topic_in(awaits))
    return _FIXED.get(kind, name)


StepPhase: TypeAlias = Phase | Literal["pending", "preparing", "compensating", "compensated"]
Progress: TypeAlias = tuple[float, float | None]

# A step with `each` has the first of these that any item has.
_MOST_TELLING: tuple[StepPhase, ...] = (
    *("escalated", "compensating", "running", "ready", "waiting", "delayed"),
    *("compensated", "failed", "cancelled", "pending"),
)


@dataclass(frozen=True, slots=True)
class ErrorInfo:
    """An error as plain data. A cancel has the type `Cancelled`, its reason as the message, and no step."""

    type: str
    message: str
    step: str | None
    traceback: str | None

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


class WithStored:
    """A status shows its input or result without notes. For a codec, it also keeps the text as stored."""

    __slots__ = ("_text",)

    def _keeping(self, text: str | None) -> Self:
        object.__setattr__(self, "_text", text)
        return self

    def _stored(self) -> Any:
        return from_json(getattr(self, "_text", None) or "null")


def shown(text: str | None) -> Any:
    value = None if text is None else from_json(text)
    return codec_metadata.remove(value) if text and codec_metadata.may_be_in(text.encode()) else value


@dataclass(frozen=True, slots=True)
class StepStatus(WithStored):
    """How one step of a run stands.

    `owner` holds the step, or held it last, and `via` is the token that claimed it in that name, if another.
    `error` is that of a failing undo, else the step's own.

    `disputed`: the run completed, but a lost claim on this step gave a different result.
    Under `each`, `items` counts the items by status, and `attempts` is the most that one took.
    """

    status: StepPhase = "pending"
    attempts: int = 0
    owner: str | None = None
    result: Any = None
    error: ErrorInfo | None = None
    disputed: bool = False
    items: dict[str, int] | None = None
    # What a running step last told `ctx.progress`, which is not in the log.
    progress: Progress | None = field(default=None, compare=False)
    via: str | None = field(default=None, compare=False)


_PENDING = StepStatus()


def step_status(tasks: list[TaskFields] | None, progress: dict[int, Progress], *, each: bool) -> StepStatus:
    """`tasks` are in the order of their ids, so a preparation comes first, and an item's own task next."""
    if not tasks:
        return _PENDING
    first = tasks[0]
    if first.role != "prepare":
        return _one(tasks, progress)
    # It completed by a fallback if it still has an error.
    if first.phase != "completed" or first.error is not None:
        status = _one(tasks, progress)
        preparing = len(tasks) == 1 and first.phase in ("ready", "running")
        status = replace(status, status="preparing" if preparing else status.status, attempts=0)
        return status._keeping(first.result)
    # `when` has said no, and the step is not skipped yet. In a run that is being undone, it never is.
    if each and first.result != "false":
        return _many(tasks[1:], int(first.result or 0), progress)
    return step_status(tasks[1:], progress, each=False)


def error_of(stored: str | None, step: str | None) -> ErrorInfo | None:
    if stored is None:
        return None
    failure = from_json(stored)
    return ErrorInfo(failure["type"], failure["message"], step, failure["traceback"])


def _one(tasks: list[TaskFields], progress: dict[int, Progress]) -> StepStatus:
    own, latest = tasks[0], tasks[-1]
    return StepStatus(
        status=_phase(own, latest),
        attempts=own.attempts,
        owner=latest.owner,
        result=shown(own.result),
        error=error_of(latest.error or own.error, own.step),
        disputed=bool(own.disputed),
        progress=progress.get(latest.fence) if latest.phase == "running" else None,
    )._keeping(own.result)


def _phase(own: TaskFields, latest: TaskFields) -> StepPhase:
    if latest.role != "undo" or latest.phase == "escalated":
        if own.phase == "skipped":
            return own.phase
        return "waiting" if latest.awaits else latest.phase
    if latest.phase in ("skipped", "cancelled"):
        # A person has left it as it stands.
        return own.phase
    if latest.phase != "completed":
        return "compensating"
    # One that keeps its error has gone on by a fallback.
    went_on = own.phase == "skipped" or (own.phase == "completed" and own.error is not None)
    return own.phase if went_on else "compensated"


def item_phases(tasks: list[TaskFields]) -> list[StepPhase]:
    """Of those items of one step that have a task, in order."""
    items = _by_item([task for task in tasks if task.item is not None])
    return [_phase(item[0], item[-1]) for item in items.values()]


def _by_item(tasks: list[TaskFields]) -> dict[int | None, list[TaskFields]]:
    by_item: dict[int | None, list[TaskFields]] = defaultdict(list)
    for task in tasks:
        by_item[task.item].append(task)
    return by_item


def _many(tasks: list[TaskFields], count: int, progress: dict[int, Progress]) -> StepStatus:
    by_item = _by_item(tasks)
    phases = [_phase(item[0], item[-1]) for item in by_item.values()]
    items = +Counter[str]([*phases, *["pending"] * (count - len(phases))])
    phase: StepPhase = next((each for each in _MOST_TELLING if each in items), "completed")
    if not by_item:
        return StepStatus(phase, result=None if count else [], items=dict(items))._keeping(
            None if count else "[]"
        )
    own = [item[0] for item in by_item.values()]
    telling = next(
        (item for item, each in zip(by_item.values(), phases, strict=True) if each == phase), own[:1]
    )
    errors = (task for task in (*reversed(telling), *own) if task.error is not None)
    done = sum(task.phase in ("completed", "skipped") for task in own)
    results = f"[{','.join(task.result or 'null' for task in own)}]" if done == count else None
    return StepStatus(
        status=phase,
        attempts=max(task.attempts for task in own),
        owner=telling[-1].owner,
        result=shown(results),
        error=next((error_of(task.error, task.step) for task in errors), None),
        disputed=any(task.disputed for task in own),
        items=dict(items),
        progress=(done, count) if done < count else None,
    )._keeping(results)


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
