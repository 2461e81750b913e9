"""A step's status, from the rows of its tasks."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypeAlias

from pydantic_core import from_json

from orchestrator.projections.rows import TaskFields
from orchestrator.rules.state import Phase
from orchestrator.saga import notes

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
    return notes.remove(value) if text and notes.may_be_in(text.encode()) else value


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
