"""This module builds the report that an operator gets about an escalated run, vote, consensus or auction.

A report is built from the events. It is plain JSON, so that a language model can read it too.
"""

from collections import defaultdict
from itertools import islice
from typing import Any

from typing_extensions import TypedDict

from orchestrator.coordination.decisions.rules import ALLOWED_RESOLUTIONS
from orchestrator.coordination.decisions.state import DecisionState
from orchestrator.coordination.decisions.status import Remark
from orchestrator.durations import to_datetime
from orchestrator.engine.run_stream import Stream, apply_record
from orchestrator.events import types as events
from orchestrator.events.decoding import decode
from orchestrator.events.descriptions import (
    ESCALATION_REASONS,
    ROLE_NOUNS,
    Description,
    EventDetails,
    describe,
    short_json,
)
from orchestrator.events.envelope import Record
from orchestrator.events.snapshots import RunSnapshot
from orchestrator.events.types import Failure, Payload
from orchestrator.history.log_reader import records_of_state
from orchestrator.history.questions_and_spending import OUTPUT_EVENTS, QuestionTracker
from orchestrator.history.task_names import workflow_of
from orchestrator.queries.escalations import UNDECIDED
from orchestrator.queries.run_status import RunStatus
from orchestrator.queries.saga_plans import Plans
from orchestrator.rules.checkpoints import checkpoints_in
from orchestrator.rules.escalations import allowed_resolutions
from orchestrator.rules.state import RunState, StepState, TaskState
from orchestrator.saga import codec_metadata
from orchestrator.store.connection import Connection
from orchestrator.text import capitalize_first, via

# A report stays small whatever the run's size: lists keep their latest entries, and values are cut.
_MAX_ENTRIES = 50
_MAX_VALUE_CHARS = 500
# These events are the most numerous or the largest, and the report needs none of them.
_NOT_NEEDED = {"TaskEnqueued", "StepCalled", "TaskCompleted", "ItemsListed", *OUTPUT_EVENTS}


class Ruling(TypedDict):
    """A `Ruling` is a choice, such as an undo, a retry or an answer, made before a failure was escalated.

    `by` is who chose, or None if the saga's policy did. `via` names the access token that acted on behalf of
    `by`, if the token has another name.
    """

    at: str
    what: str
    by: str | None
    via: str | None
    reason: str


class Attempt(TypedDict):
    """An `Attempt` is one failed try of a task that was then escalated to an operator.

    `attempt` and `worker` are None if the task failed without being claimed, because its circuit breaker was
    open or because runs were triggering one another in a loop.
    """

    at: str
    attempt: int | None
    worker: str | None
    via: str | None
    error: dict[str, Any]


class StandingEffect(TypedDict):
    """A `StandingEffect` is a step, or one call of a step, whose effects may not have been undone.

    A call's `arguments`, `result` and the values of `checkpoints` are JSON text, which is cut if it is long.
    """

    step: str
    status: str
    tasks: int
    arguments: str | None
    result: str | None
    checkpoints: dict[str, str]
    children: list[str]


class Report(TypedDict):
    """A `Report` gives an operator what is needed to resolve a failure that the engine has escalated.

    `failed` says what failed: `step`, `compensation`, `preparation` (of a step), `fallback`, `hook`,
    `workflow` (its own function), `decision` (such as a vote), or `run` for a run's timeout. For a call of a
    step, `step` is a name such as "charge#2", and `arguments` is JSON text. `actions` are what the operator
    may do. `spent` is what the run and its descendants have spent, and `budget` has the run's own limits.
    """

    run_id: str | None
    saga: str | None
    parent: str | None
    labels: dict[str, str]
    input: str
    failed: str
    step: str | None
    item: str | None
    arguments: str | None
    error: dict[str, Any]
    why: str
    decided: list[Ruling]
    tried: list[Attempt]
    not_undone: list[StandingEffect]
    actions: list[str]
    spent: dict[str, int | float]
    budget: dict[str, int | float]


class ReportBuilder:
    """A `ReportBuilder` replays a run once, and can then report on each failure that awaits an operator."""

    def __init__(self, connection: Connection, plans: Plans, stream_id: str) -> None:
        self._decided: list[Ruling] = []
        self._tried: dict[int, list[Attempt]] = defaultdict(list)
        self._claims: dict[int, tuple[events.TaskClaimed, str]] = {}
        self._questions = QuestionTracker()
        stream: Stream | None = None
        for record in records_of_state(connection, stream_id):
            stream = apply_record(plans.lookup_with_connection(connection), stream, record)
            self.state: RunState = stream.state
            if record.type not in _NOT_NEEDED:
                self._add_event(decode(record), record)
        workflow = workflow_of(self.state.graph.plan)
        effects = (
            _effect_not_undone(name, step, is_workflow=name == workflow)
            for name, step in reversed(self.state.steps.items())
        )
        self._not_undone = list(islice(filter(None, effects), _MAX_ENTRIES))[::-1]

    def report(self, escalation: int) -> Report:
        """Returns the report of the open escalation whose `TaskEscalated` event has this version."""
        state = self.state
        task, why = state.escalations[escalation]
        is_workflow = task.role == "do" and task.node.name == workflow_of(state.graph.plan)
        return Report(
            run_id=state.id,
            saga=state.graph.plan.saga,
            parent=state.lineage.parent if state.lineage else None,
            labels=dict(state.labels),
            input=_short(state.input),
            failed="workflow" if is_workflow else ROLE_NOUNS[task.role],
            step=task.node.name or None,
            item=None if task.index is None else _short(state.item_of(task)),
            arguments=_arguments(task),
            error=task.error.model_dump() if task.error else {},
            why=ESCALATION_REASONS[why],
            decided=self._decided[-_MAX_ENTRIES:],
            tried=self._tried[task.id][-_MAX_ENTRIES:],
            not_undone=list(self._not_undone),
            actions=list(allowed_resolutions(state, task)),
            spent=dict(state.spent),
            budget=dict(state.budget or {}),
        )

    def _add_event(self, event: Payload, record: Record) -> None:
        if ending := self._questions.ending(record, event):
            self._add_described(record, ending)
        elif isinstance(event, events.TaskClaimed):
            self._claims[event.task] = event, record.actor
        elif isinstance(event, events.LeaseExpired):
            self._add_attempt(
                record, event.task, Failure(type="LeaseExpired", message="The worker died or lost touch.")
            )
        elif isinstance(event, events.TaskFailed):
            # If the lease of the last attempt expired, that attempt was added for its `LeaseExpired`.
            if not (event.revoked and event.fault == "other"):
                self._add_attempt(record, event.task, event.error, claimed=event.fence > 0)
            if event.then in ("skip", "fallback"):
                self._add_ruling(record, event)
        elif isinstance(event, events.UndoStarted):
            is_cancel = event.task is None and event.error is None
            self._add_ruling(record, event, None if is_cancel else self._state_error())
        elif isinstance(event, events.EscalationResolved | events.TaskEscalated):
            self._add_ruling(record, event)
        elif isinstance(event, events.RunContinued):
            self._decided, self._tried, self._claims = [], defaultdict(list), {}
        elif isinstance(event, RunSnapshot):
            self._add_ruling(record, event, self._state_error())

    def _state_error(self) -> str:
        state = self.state
        cause = str(state.error) if state.error else ""
        noun = "Workflow" if state.error_step == workflow_of(state.graph.plan) else "Step"
        return f"{noun} {state.error_step!r} failed with {cause}" if state.error_step else cause

    def _add_ruling(self, record: Record, event: Payload, reason: str | None = None) -> None:
        """Adds an event, such as an undo, to the report's list of choices made before the escalation.

        If `reason` is given, it replaces the event's own reason.
        """
        workflow = workflow_of(self.state.graph.plan)
        description = describe(event, EventDetails(record.stream, record.actor, workflow=workflow))
        self._add_described(record, description if reason is None else description._replace(reason=reason))

    def _add_described(self, record: Record, description: Description) -> None:
        self._decided.append(
            Ruling(
                at=to_datetime(record.at_us).isoformat(),
                what=f"{capitalize_first(description.what)}.",
                by=description.by,
                via=description.via,
                reason=description.reason,
            )
        )

    def _add_attempt(self, record: Record, task: int, error: Failure, *, claimed: bool = True) -> None:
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


def decision_report(state: DecisionState, remarks: list[Remark], run: RunStatus | None) -> Report:
    """Returns the operator's report on a vote, consensus or auction that reached no outcome.

    `run` is the run that opened it, if any.
    """
    rulings = [
        Ruling(at=each.at.isoformat(), what=each.what, by=each.by, via=each.via, reason=each.reason)
        for each in remarks
    ]
    return Report(
        run_id=state.opening.run,
        saga=run.saga if run else None,
        parent=run.parent if run else None,
        labels=run.labels if run else {},
        input=_short(state.opening.subject),
        failed="decision",
        step=state.opening.step,
        item=None,
        arguments=None,
        error={"type": UNDECIDED, "message": state.why, "traceback": None},
        why=f"The {state.name} has ended without an outcome.",
        decided=rulings[-_MAX_ENTRIES:],
        tried=[],
        not_undone=[],
        actions=list(ALLOWED_RESOLUTIONS),
        spent=run.spent if run else {},
        budget=run.budget if run else {},
    )


def _effect_not_undone(name: str, step: StepState, *, is_workflow: bool) -> StandingEffect | None:
    tasks = [task for task in step.tasks if _may_have_effect(task)]
    if not tasks:
        return None
    done = all(task.phase == "completed" for task in tasks)
    calls = (tasks[0].calls or {}) if step.items is None else {}
    children = (child for task in tasks if task.started for child in task.started.children)
    results = tasks[0].result if step.items is None else [task.result for task in tasks[:_MAX_VALUE_CHARS]]
    effect = StandingEffect(
        step=name,
        status="completed" if done else "unfinished",
        tasks=len(tasks),
        arguments=_arguments(tasks[0]),
        result=_short(results) if done else None,
        checkpoints={
            key: _short(value) for key, value in list(checkpoints_in(calls).items())[-_MAX_ENTRIES:]
        },
        children=[child.id for child in children if child.status not in ("compensated", "cancelled")][
            -_MAX_ENTRIES:
        ],
    )
    # A workflow's function has effects only through what it records, and its calls are listed by themselves.
    return None if is_workflow and not (effect["checkpoints"] or effect["children"]) else effect


def _arguments(task: TaskState) -> str | None:
    call = task.step_call
    return _short(call.arguments) if call and call.arguments else None


def _may_have_effect(task: TaskState) -> bool:
    """Returns whether the task's effect may remain. It does if it is committed or has no compensation."""
    pending_undo = task.pending_undo
    if pending_undo is None or pending_undo.is_final or "undo" not in task.node.actions:
        return task.starts > 0 or task.phase == "completed"
    return not pending_undo.is_done or pending_undo.waived


def _short(value: Any) -> str:
    return short_json(codec_metadata.remove(value), _MAX_VALUE_CHARS)
