"""This module reads the data that comes with a claimed task, such as its input and its checkpoints."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from orchestrator.app import questions
from orchestrator.app.claim_transactions import QUESTION_PREFIX
from orchestrator.app.runtime import Runtime
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.queries import runs
from orchestrator.queries.run_status import step_named
from orchestrator.rules.checkpoints import checkpoints_in
from orchestrator.rules.state import RecordedCall, RunState, TaskState
from orchestrator.saga import codec_metadata

FieldName = Literal[
    "input", "item", "labels", "result", "results", "earlier_results", "checkpoints", "answers"
]


@dataclass(frozen=True, slots=True)
class ClaimAnswer:
    """A `ClaimAnswer` is a question that an external agent has asked for its task, with the outcome.

    The person named `by` gave `value`, for this `reason`. If the question `timed_out`, `value` and `by` are
    None. It is true if its value is, like an `Answer`.
    """

    question_id: str
    question: str
    subject: Any
    value: Any
    by: str | None
    reason: str
    timed_out: bool

    def __bool__(self) -> bool:
        return bool(self.value)


class ClaimFields:
    """`ClaimFields` has a method for each field of a claimed task, which returns it as `Claim` describes it.

    The run's state may change later, so the task's record is copied at once. Values are copied on demand.
    """

    def __init__(self, runtime: Runtime, state: RunState, task: TaskState) -> None:
        self._runtime, self._state, self._task = runtime, state, task
        self._calls: Mapping[str, RecordedCall] = (task.calls or {}).copy()

    def input(self) -> Any:
        return codec_metadata.remove(self._state.input)

    def item(self) -> Any:
        return codec_metadata.remove(self._state.item_of(self._task))

    def labels(self) -> dict[str, str]:
        return dict(self._state.labels)

    def result(self) -> Any:
        return self._runtime.load_result(self._task.subject)

    def results(self) -> dict[str, Any]:
        steps = self._state.steps
        return {name: self._runtime.load_result(steps[name].result()) for name in self._task.node.after}

    def earlier_results(self) -> dict[str, Any]:
        lineage = self._state.lineage
        return {name: self._result_of_run(run_id) for name, run_id in (lineage.after if lineage else ())}

    def checkpoints(self) -> dict[str, Any]:
        task, found = self._task, {}
        if task.of is not None:
            found = checkpoints_in((task.of.calls or {}).copy())
            found |= (task.of.late_checkpoints or {}).get(task.undoes or 0, {})
        found |= checkpoints_in(self._calls)
        return {name: codec_metadata.remove(value) for name, value in found.items()}

    def answers(self) -> list[ClaimAnswer]:
        return [self._answer(name, call) for name, call in self._calls.items() if call.kind == "question"]

    def _answer(self, name: str, ended: RecordedCall) -> ClaimAnswer:
        stream, version = RUN_PREFIX + self._state.id, int(name.removeprefix(QUESTION_PREFIX))
        asked, given = questions.asked_at(self._runtime, stream, version), ended.value
        outcome = (deepcopy(given.value), given.by, given.reason, False) if given else (None, None, "", True)
        return ClaimAnswer(asked.id, asked.question, asked.subject, *outcome)

    def _result_of_run(self, run_id: str) -> Any:
        status = self._runtime.read(partial(runs.status, stream=RUN_PREFIX + run_id))
        return self._runtime.load_result(step_named(status, None)[1]._stored())
