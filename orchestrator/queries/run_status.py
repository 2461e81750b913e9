"""This module defines `RunStatus` and `StepStatus`, and builds them from the rows of a run and its tasks."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal, Self, TypeAlias

from pydantic_core import from_json

from orchestrator.durations import to_datetime
from orchestrator.errors import NotFound, RunFailed, did_you_mean
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.queries.projection_rows import RunFields, TaskFields
from orchestrator.rules.graph import Graph
from orchestrator.rules.lanes import shorten
from orchestrator.rules.questions import question_id
from orchestrator.rules.state import Phase, Status
from orchestrator.saga import codec_metadata

_WAITS_WITHOUT_NAME = {
    "children": "its child runs",
    "siblings": "the runs that it comes after",
    "turn": "its turn in its parent's undo",
    "entity": "the earlier calls of its entity",
}
_WAITS_WITH_TOPIC = {
    "fact": "a new version of fact {!r}",
    "decision": "the outcome of decision {!r}",
    "run": "the result of run {!r}, a call of an entity",
}
_MAX_NAMED = 5
# The `awaits` column of a task that waits for the first of several signals begins with this.
SELECT_PREFIX = "signals:"
QUESTION_PREFIX = "question:"

StepPhase: TypeAlias = Phase | Literal["pending", "preparing", "compensating", "compensated"]
Progress: TypeAlias = tuple[float, float | None]

# The status of a step with `each` is the first of these that any of its items has.
_PHASE_PRECEDENCE: tuple[StepPhase, ...] = (
    *("escalated", "compensating", "running", "ready", "waiting", "delayed"),
    *("compensated", "failed", "cancelled", "pending"),
)


@dataclass(frozen=True, slots=True)
class ErrorInfo:
    """An `ErrorInfo` describes the error of a run or a step as plain data.

    For a cancelled run, `type` is `Cancelled`, `message` is the reason, and `step` is None.
    """

    type: str
    message: str
    step: str | None
    traceback: str | None

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


class _WithStoredJson:
    """This base class lets a status keep its input or result exactly as it was stored.

    The public field omits the metadata that serialization adds. That metadata is needed to decode the value
    as its declared type.
    """

    __slots__ = ("_text",)

    def _with_stored_json(self, text: str | None) -> Self:
        object.__setattr__(self, "_text", text)
        return self

    def _stored(self) -> Any:
        return from_json(getattr(self, "_text", None) or "null")


@dataclass(frozen=True, slots=True)
class StepStatus(_WithStoredJson):
    """A `StepStatus` describes one step of a run at one moment.

    `owner` is the worker that holds the step's claim, or held it last. `via` is the access token that made
    the claim in that worker's name, if the two differ. `error` is the error of a failing compensation if
    there is one, and otherwise the step's own error. `disputed` is true if the run completed, but a worker
    that had lost its claim on this step sent a result that differed from the accepted one.

    For a step that fans out over a list with `each`, `items` counts the list's items by status, and
    `attempts` is the most that any item took.
    """

    status: StepPhase = "pending"
    attempts: int = 0
    owner: str | None = None
    result: Any = None
    error: ErrorInfo | None = None
    disputed: bool = False
    items: dict[str, int] | None = None
    # What a running step last passed to `ctx.progress`. This is not in the event log.
    progress: Progress | None = field(default=None, compare=False)
    via: str | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class RunStatus(_WithStoredJson):
    """A `RunStatus` describes a run at one moment.

    `version` is the version of the run's latest event. `input` and the steps' results are plain JSON. Once
    the run has ended, `unconsumed_signals` counts, by name, the signals that the run accepted and no step
    consumed. `spent` has the sums that the run and its descendants have spent, and `budget` the run's own
    limits on those.

    `steps` also has each call of a step: "charge" is the first call of that step, and "charge#2" the second.
    The last entry always holds the run's result. In a workflow, that entry stands for the function itself.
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
    # This can depend on things outside the run's events, such as live workers. Comparisons ignore it, so
    # that a replayed status equals the current one.
    waiting_for: str | None = field(default=None, compare=False)
    unconsumed_signals: dict[str, int] = field(default_factory=dict)
    spent: dict[str, int | float] = field(default_factory=dict)
    budget: dict[str, int | float] = field(default_factory=dict)


_PENDING = StepStatus()


def status_of(
    run: RunFields,
    tasks: Iterable[TaskFields],
    graph: Graph,
    waiting_for: str | None,
    progress: dict[int, Progress] | None = None,
) -> RunStatus:
    """Builds a run's status from its rows.

    `tasks` must be ordered by id. `progress` has what running tasks last reported, by fencing token.
    """
    by_step: dict[str, list[TaskFields]] = defaultdict(list)
    for task in tasks:
        if task.role not in ("hook", "deadline", "wait"):
            by_step[task.step].append(task)
    nodes, progress = graph.nodes, progress or {}
    steps = {
        name: step_status(by_step.pop(name, None), progress, each=node.plan.each)
        for name, node in nodes.items()
    }
    if by_step:
        last, result = steps.popitem()
        steps |= {name: _status_of_single(of_call, progress) for name, of_call in by_step.items()}
        steps[last] = result
    return RunStatus(
        id=run.stream.removeprefix(RUN_PREFIX),
        saga=run.saga,
        saga_version=graph.plan.version,
        status=run.status,
        version=run.version,
        input=_public_value(run.input),
        labels=from_json(run.labels),
        parent=run.parent,
        created_at=to_datetime(run.created_us),
        ended_at=None if run.ended_us is None else to_datetime(run.ended_us),
        error=error_of(run.error, run.error_step),
        steps=steps,
        waiting_for=waiting_for,
        unconsumed_signals=from_json(run.unconsumed) if run.unconsumed else {},
        spent=from_json(run.spent) if run.spent else {},
        budget=from_json(run.budget) if run.budget else {},
    )._with_stored_json(run.input)


def step_status(tasks: list[TaskFields] | None, progress: dict[int, Progress], *, each: bool) -> StepStatus:
    """Returns a step's status from the rows of its tasks.

    `each` says whether the step fans out over a list of items. `tasks` must be in the order of their ids. The
    task that evaluates the step's `when` or `each` then comes first, and an item's own task comes before its
    fallback and compensation.
    """
    if not tasks:
        return _PENDING
    first = tasks[0]
    if first.role != "prepare":
        return _status_of_single(tasks, progress)
    # A completed preparation that still has an error was completed by a fallback.
    if first.phase != "completed" or first.error is not None:
        status = _status_of_single(tasks, progress)
        preparing = len(tasks) == 1 and first.phase in ("ready", "running")
        status = replace(status, status="preparing" if preparing else status.status, attempts=0)
        return status._with_stored_json(first.result)
    # "false" means that `when` returned false and the step has yet to be skipped. In a run that is being
    # undone, the step is never skipped.
    if each and first.result != "false":
        return _status_of_items(tasks[1:], int(first.result or 0), progress)
    return step_status(tasks[1:], progress, each=False)


def error_of(stored: str | None, step: str | None) -> ErrorInfo | None:
    """Parses the `error` column of a run's or a task's row."""
    if stored is None:
        return None
    failure = from_json(stored)
    return ErrorInfo(failure["type"], failure["message"], step, failure["traceback"])


def _status_of_single(tasks: list[TaskFields], progress: dict[int, Progress]) -> StepStatus:
    own, latest = tasks[0], tasks[-1]
    return StepStatus(
        status=_phase(own, latest),
        attempts=own.attempts,
        owner=latest.owner,
        result=_public_value(own.result),
        error=error_of(latest.error or own.error, own.step),
        disputed=bool(own.disputed),
        progress=progress.get(latest.fence) if latest.phase == "running" else None,
    )._with_stored_json(own.result)


def _phase(own: TaskFields, latest: TaskFields) -> StepPhase:
    """Returns the status of a step, or of one item of a fan-out step.

    `own` is the task that does the work, and `latest` is the last task created for it, such as its
    compensation.
    """
    if latest.role != "undo" or latest.phase == "escalated":
        if own.phase == "skipped":
            return own.phase
        return "waiting" if latest.awaits else latest.phase
    if latest.phase in ("skipped", "cancelled"):
        # An operator has dropped the compensation, so the step's effect remains.
        return own.phase
    if latest.phase != "completed":
        return "compensating"
    # A completed task that still has an error was completed by a fallback.
    continued = own.phase == "skipped" or (own.phase == "completed" and own.error is not None)
    return own.phase if continued else "compensated"


def item_phases(tasks: list[TaskFields]) -> list[StepPhase]:
    """Returns, in order, the status of each item of a fan-out step that has a task among `tasks`."""
    items = _by_item([task for task in tasks if task.item is not None])
    return [_phase(item[0], item[-1]) for item in items.values()]


def _by_item(tasks: list[TaskFields]) -> dict[int | None, list[TaskFields]]:
    by_item: dict[int | None, list[TaskFields]] = defaultdict(list)
    for task in tasks:
        by_item[task.item].append(task)
    return by_item


def _status_of_items(tasks: list[TaskFields], count: int, progress: dict[int, Progress]) -> StepStatus:
    by_item = _by_item(tasks)
    phases = [_phase(item[0], item[-1]) for item in by_item.values()]
    items = +Counter[str]([*phases, *["pending"] * (count - len(phases))])
    phase: StepPhase = next((each for each in _PHASE_PRECEDENCE if each in items), "completed")
    if not by_item:
        return StepStatus(phase, result=None if count else [], items=dict(items))._with_stored_json(
            None if count else "[]"
        )
    own = [item[0] for item in by_item.values()]
    representative = next(
        (item for item, each in zip(by_item.values(), phases, strict=True) if each == phase), own[:1]
    )
    errors = (task for task in (*reversed(representative), *own) if task.error is not None)
    done = sum(task.phase in ("completed", "skipped") for task in own)
    results = f"[{','.join(task.result or 'null' for task in own)}]" if done == count else None
    return StepStatus(
        status=phase,
        attempts=max(task.attempts for task in own),
        owner=representative[-1].owner,
        result=_public_value(results),
        error=next((error_of(task.error, task.step) for task in errors), None),
        disputed=any(task.disputed for task in own),
        items=dict(items),
        progress=(done, count) if done < count else None,
    )._with_stored_json(results)


def run_failed(status: RunStatus) -> RunFailed:
    """Returns the `RunFailed` error to raise for a run that has not completed."""
    error = status.error
    where = f" in step {error.step!r}" if error and error.step else ""
    message = f": {error.message}" if error and error.message else "."
    cause = f": {error.type}{where}{message}" if error else "."
    return RunFailed(f"Run {status.id!r} is {status.status}{cause}", status)


def step_named(status: RunStatus, name: str | None) -> tuple[str, StepStatus]:
    """Returns the name and the status of a step. If `name` is None, that is the last step declared."""
    name = next(reversed(status.steps)) if name is None else name
    if name not in status.steps:
        raise NotFound(f"Run {status.id!r} has no step named {name!r}.{did_you_mean(name, status.steps)}")
    return name, status.steps[name]


def step_with_result(status: RunStatus, name: str | None) -> tuple[str, StepStatus]:
    """Does the same as `step_named`, but raises `RunFailed` unless the run has completed."""
    if status.status != "completed":
        raise run_failed(status)
    return step_named(status, name)


def _public_value(text: str | None) -> Any:
    """Parses stored JSON, and removes the metadata that serialization added to it."""
    value = None if text is None else from_json(text)
    return codec_metadata.remove(value) if text and codec_metadata.may_be_in(text.encode()) else value


def describe_waits(run: RunFields, tasks: Iterable[TaskFields], others: Iterable[str] = ()) -> str | None:
    """Returns the text that says what a run is waiting for, with the phrases in `others` first.

    A signal appears as its bare name, so that programs can compare the text with the name.
    """
    waits = [(task.awaits or "", task.due_us) for task in tasks if task.awaits not in (None, "calls:")]
    if run.awaits:
        waits.append((run.awaits, None))
    phrases = list(dict.fromkeys([*others, *(_describe_wait(run, *wait) for wait in waits)]))
    more = [f"{len(phrases) - _MAX_NAMED:,} more"] if len(phrases) > _MAX_NAMED else []
    return "; ".join(phrases[:_MAX_NAMED] + more) or None


def selected_signals(names: Iterable[str]) -> str:
    """Returns the `awaits` column of a task that waits for the first of these signals."""
    return SELECT_PREFIX + "".join(f"\n{shorten(name)}" for name in names) + "\n"


def question_entry(asked_us: int, version: int) -> str:
    """Returns the `awaits` column of a task that waits for an answer. The oldest question sorts first."""
    return f"{QUESTION_PREFIX}{asked_us:019}:{version:010}"


def asked_version(awaits: str) -> int:
    """Returns the version of the event that asked a question, given its task's `awaits` column."""
    return int(awaits.rpartition(":")[2])


def format_time(at_us: int) -> str:
    """Formats a timestamp in microseconds as an ISO time in UTC, to the second."""
    return f"{to_datetime(at_us):%Y-%m-%dT%H:%M:%SZ}"


def _describe_wait(run: RunFields, awaits: str, due_us: int | None) -> str:
    kind, _, name = awaits.partition(":")
    if awaits.startswith(QUESTION_PREFIX):
        id = question_id(run.stream.removeprefix(RUN_PREFIX), asked_version(awaits))
        return f"an answer to question {id!r}"
    if kind == "sleep" and due_us is not None:
        return f"the end of sleep {name!r}, at {format_time(due_us)}"
    if awaits.startswith(SELECT_PREFIX):
        return " or ".join(name.strip("\n").split("\n"))
    if kind in _WAITS_WITH_TOPIC:
        return _WAITS_WITH_TOPIC[kind].format(_topic_of(awaits))
    return _WAITS_WITHOUT_NAME.get(kind, name)


def awaited_run(awaits: str | None) -> str | None:
    """Returns the id of the entity's run that a task waits for, given its `awaits` column, or else None."""
    return _topic_of(awaits) if awaits and awaits.startswith(RUN_PREFIX) else None


def _topic_of(awaits: str) -> str:
    # The value is KIND:LENGTH:TOPIC:VERSION, and the topic may itself contain colons.
    return awaits.split(":", 2)[2].rpartition(":")[0]
