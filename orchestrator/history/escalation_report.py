"""An escalation's report, from the events of its run or decision. It is plain JSON, for people and models."""

from collections import defaultdict
from typing import Any

from pydantic_core import to_json
from typing_extensions import TypedDict

from orchestrator.coordination.decisions.rules import OPEN_ACTIONS
from orchestrator.coordination.decisions.state import DecisionState
from orchestrator.coordination.decisions.status import Remark
from orchestrator.durations import to_datetime
from orchestrator.engine.cache import Stream, fold
from orchestrator.events import types as events
from orchestrator.events.catalog import decode
from orchestrator.events.envelope import Record
from orchestrator.events.snapshots import RunSnapshot
from orchestrator.events.types import Failure, Payload
from orchestrator.queries.escalations import UNDECIDED
from orchestrator.queries.plans import Plans
from orchestrator.queries.run_status import RunStatus
from orchestrator.rules.checkpoints import checkpoints_in
from orchestrator.rules.common import NOUNS, name_of
from orchestrator.rules.escalations import WHY, open_actions
from orchestrator.rules.state import RunState, StepState, TaskState
from orchestrator.store import log
from orchestrator.store.connection import Connection
from orchestrator.text import capital, via

# A report stays small whatever the run's size: lists keep their latest entries, and values are cut.
_MAX_ENTRIES = 50
_MAX_VALUE_CHARS = 500
_PAGE = 10_000

_THEN = {"skip": "is undone and skipped", "fallback": "is undone, and its fallback stands in"}


class Ruling(TypedDict):
    """`by` is a person, or None where the saga's policy decided. `via` is a token that acted for them."""

    at: str
    what: str
    by: str | None
    via: str | None
    reason: str


class Attempt(TypedDict):
    """An open breaker or a loop of triggers fails a step without an attempt or a worker."""

    at: str
    attempt: int | None
    worker: str | None
    via: str | None
    error: dict[str, Any]


class StandingEffect(TypedDict):
    """A step with effects that may still stand. `result` and `checkpoints` are JSON text, cut if long."""

    step: str
    status: str
    tasks: int
    result: str | None
    checkpoints: dict[str, str]
    children: list[str]


class Report(TypedDict):
    """`failed` is step, compensation, preparation, fallback, hook, run for its timeout, or decision."""

    run_id: str | None
    saga: str | None
    parent: str | None
    labels: dict[str, str]
    input: str
    failed: str
    step: str | None
    item: str | None
    error: dict[str, Any]
    why: str
    decided: list[Ruling]
    tried: list[Attempt]
    not_undone: list[StandingEffect]
    actions: list[str]


class ReportBuilder:
    """One reading of a run's stream, for the reports of all its open escalations."""

    def __init__(self, connection: Connection, plans: Plans, stream_id: str) -> None:
        self._decided: list[Ruling] = []
        self._tried: dict[int, list[Attempt]] = defaultdict(list)
        self._claims: dict[int, tuple[events.TaskClaimed, str]] = {}
        stream: Stream | None = None
        while records := log.of_stream(connection, stream_id, stream.state.version if stream else 0, _PAGE):
            for record in records:
                stream = fold(plans.through(connection), stream, record)
                self.state: RunState = stream.state
                if record.type not in ("TaskEnqueued", "TaskCompleted", "ItemsListed"):
                    self._note(decode(record), record)
        standing = (_standing(name, step) for name, step in self.state.steps.items())
        self._not_undone = list(filter(None, standing))

    def report(self, escalation: int) -> Report:
        state = self.state
        task, why = state.escalations[escalation]
        return Report(
            run_id=state.id,
            saga=state.graph.plan.saga,
            parent=state.lineage.parent if state.lineage else None,
            labels=dict(state.labels),
            input=_cut(state.input),
            failed=NOUNS[task.role],
            step=task.node.name or None,
            item=None if task.index is None else _cut(state.item_of(task)),
            error=task.error.model_dump() if task.error else {},
            why=WHY[why],
            decided=self._decided[-_MAX_ENTRIES:],
            tried=self._tried[task.id][-_MAX_ENTRIES:],
            not_undone=self._not_undone[-_MAX_ENTRIES:],
            actions=list(open_actions(state, task)),
        )

    def _note(self, event: Payload, record: Record) -> None:
        if isinstance(event, events.TaskClaimed):
            self._claims[event.task] = event, record.actor
        elif isinstance(event, events.LeaseExpired):
            self._try(
                record, event.task, Failure(type="LeaseExpired", message="The worker died or lost touch.")
            )
        elif isinstance(event, events.TaskFailed):
            # The last attempt's expiry has its own event too.
            if not (event.revoked and event.fault == "other"):
                self._try(record, event.task, event.error, claimed=event.fence > 0)
            if event.then in _THEN:
                self._decide(record, f"{capital(name_of(event))} {_THEN[event.then]}.", str(event.error))
        elif isinstance(event, events.UndoStarted):
            cancelled = event.task is None and event.error is None
            reason = event.reason if cancelled else self._state_error()
            self._decide(record, "The run is undone.", reason, record.actor if cancelled else None)
        elif isinstance(event, events.EscalationResolved):
            self._decide(record, f"{capital(name_of(event))}: {event.action}.", event.reason, event.by)
        elif isinstance(event, events.TaskEscalated):
            self._decide(record, f"{capital(name_of(event))} goes to a person.", WHY[event.why])
        elif isinstance(event, RunSnapshot):
            self._decide(
                record,
                f"It had ended as {event.status}, and was compacted. `explain` has its past.",
                self._state_error(),
            )

    def _state_error(self) -> str:
        state = self.state
        cause = str(state.error) if state.error else ""
        return f"Step {state.error_step!r} failed with {cause}" if state.error_step else cause

    def _decide(self, record: Record, what: str, reason: str, by: str | None = None) -> None:
        self._decided.append(
            Ruling(
                at=to_datetime(record.at_us).isoformat(),
                what=what,
                by=by,
                via=via(by, record.actor),
                reason=reason,
            )
        )

    def _try(self, record: Record, task: int, error: Failure, *, claimed: bool = True) -> None:
        claim, actor = self._claims[task] if claimed else (None, None)
        self._tried[task].append(
            Attempt(
                at=to_datetime(record.at_us).isoformat(),
                attempt=claim.attempt if claim else None,
                worker=claim.worker if claim else None,
                via=via(claim.worker, actor) if claim else None,
                error={"type": error.type, "message": error.message},
            )
        )


def of_decision(state: DecisionState, remarks: list[Remark], run: RunStatus | None) -> Report:
    """`run` is the one that opened it."""
    said = [
        Ruling(at=each.at.isoformat(), what=each.what, by=each.by, via=each.via, reason=each.reason)
        for each in remarks
    ]
    return Report(
        run_id=state.opening.run,
        saga=run.saga if run else None,
        parent=run.parent if run else None,
        labels=run.labels if run else {},
        input=_cut(state.opening.subject),
        failed="decision",
        step=state.opening.step,
        item=None,
        error={"type": UNDECIDED, "message": state.why, "traceback": None},
        why=f"The {state.name} has ended without an outcome.",
        decided=said[-_MAX_ENTRIES:],
        tried=[],
        not_undone=[],
        actions=list(OPEN_ACTIONS),
    )


def _standing(name: str, step: StepState) -> StandingEffect | None:
    tasks = [task for task in step.tasks if _may_stand(task)]
    if not tasks:
        return None
    done = all(task.phase == "completed" for task in tasks)
    memos = (tasks[0].memos or {}) if step.items is None else {}
    children = (child for task in tasks if task.brood for child in task.brood.children)
    results = tasks[0].result if step.items is None else [task.result for task in tasks[:_MAX_VALUE_CHARS]]
    return StandingEffect(
        step=name,
        status="completed" if done else "unfinished",
        tasks=len(tasks),
        result=_cut(results) if done else None,
        checkpoints={key: _cut(value) for key, value in list(checkpoints_in(memos).items())[-_MAX_ENTRIES:]},
        children=[child.id for child in children if child.status not in ("compensated", "cancelled")][
            -_MAX_ENTRIES:
        ],
    )


def _may_stand(task: TaskState) -> bool:
    """A step without a compensation is never undone."""
    debt = task.debt
    if debt is None or "undo" not in task.node.actions:
        return task.starts > 0 or task.phase == "completed"
    return not debt.clear or debt.waived


def _cut(value: Any) -> str:
    text = to_json(value).decode()
    return text if len(text) <= _MAX_VALUE_CHARS else f"{text[: _MAX_VALUE_CHARS - 3]}..."
