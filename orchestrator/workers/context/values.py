"""What an attempt reads of its run."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

from pydantic_core import to_json

from orchestrator.engine.patience import patiently
from orchestrator.engine.taking import Grant
from orchestrator.errors import InvalidInput, LeaseLost, nearest, shown
from orchestrator.events.references import names_in
from orchestrator.projections.steps import ErrorInfo
from orchestrator.rules.state import StepState
from orchestrator.saga.program import Program
from orchestrator.saga.step import Step, name_of
from orchestrator.store.shelf import Missing, Unavailable
from orchestrator.workers.context.outcomes import StoredDataMismatch, misuse
from orchestrator.workers.host import Runner

_INPUT = "The run's stored input"
_OUTAGE_S = 30
_UNREAD: Any = object()


class Values:
    _runner: Runner
    _grant: Grant
    _program: Program
    # Class attributes, since most attempts never change them.
    cancelled = False
    item: Any = None
    _input = _UNREAD

    @property
    def input(self) -> Any:
        if self._input is _UNREAD:
            self._input = decode(self._program.input.decode, self._grant.state.input, _INPUT)
        return self._input

    @property
    def deps(self) -> Any:
        return self._runner.deps

    @property
    def worker(self) -> str:
        return self._runner.worker

    @property
    def saga(self) -> str:
        return self._grant.state.graph.plan.saga

    @property
    def step(self) -> str:
        return self._grant.task.node.name

    @property
    def role(self) -> str:
        return self._grant.task.role

    @property
    def run_id(self) -> str:
        return self._grant.state.id

    @property
    def labels(self) -> Mapping[str, str]:
        return MappingProxyType(self._grant.state.labels)

    @property
    def fence(self) -> int:
        return self._grant.fence

    @property
    def idempotency_key(self) -> str:
        return self._grant.idempotency_key

    @property
    def forward_key(self) -> str:
        return self._grant.forward_key

    def result(self, step: Step[Any] | str) -> Any:
        name, state, own = name_of(step), self._grant.state, self._grant.task
        if name not in self._program.results:
            raise misuse(f"There is no step named {name!r}.{nearest(name, self._program.results)}")
        graph = state.graph
        # An undo may also read its own step, and a hook any. Those have no result if they are not done.
        if name not in graph.nodes or not (
            own.role == "hook"
            or graph.follows(own.node.name, name)
            or (own.role == "undo" and name == own.node.name)
        ):
            problem = f"Step {own.node.name!r} asks for the result of {name!r}, which it does not follow"
            if name not in graph.nodes or self._program.graph.follows(own.node.name, name):
                raise StoredDataMismatch(f"{problem} in the plan that this run started with.")
            raise misuse(f"{problem}. Add it to after=.")
        return self._result_of(name, state.steps.get(name))

    def progress(self, done: float, total: float | None = None) -> None:
        for figure in (done, 0 if total is None else total):
            if not isinstance(figure, int | float) or not -math.inf < figure < math.inf:
                raise misuse(f"progress takes finite numbers, not {shown(figure)}.")
        self._grant.progress = to_json([done + 0, total]).decode()
        self._runner.progressed()

    def _arguments(self) -> tuple[Any, ...]:
        """Decodes what the function is given, so that a mismatch shows before any effect."""
        task = self._grant.task
        name = task.node.name
        if task.index is None:
            self._input = decode(self._program.input.decode, self._grant.state.input, _INPUT)
        else:
            # The input may be as large as all the items together, so an item's task decodes it only if asked.
            item = self._grant.state.item_of(task)
            # A snapshot takes the place of a run's tasks, and keeps only the items that an undo may need.
            if self._grant.state.tasks.get(task.id) is not task:
                raise LeaseLost(f"Run {self.run_id!r} has been compacted since this item was claimed. Stop.")
            self.item = decode(self._decode_item, item, f"Stored item {task.index} of step {name!r}")
        if task.role == "undo":
            return self, None if task.subject is None else self._decode_result(name, task.subject)
        if task.role == "fallback" and task.of is not None and (error := task.of.error):
            return self, ErrorInfo(error.type, error.message, name, error.traceback)
        return (self,)

    def _decode_item(self, stored: Any, what: str) -> Any:
        return self._program.item_codec(self.step, self._grant.state.steps[self.step].model).decode(
            stored, what
        )

    def _result_of(self, name: str, step: StepState | None) -> Any:
        if step is None or step.unsettled > 0:
            return None
        if step.items is not None:
            what = f"A stored result of step {name!r}"
            own = name == self.step
            results = [None if own and task.error else task.result for task in step.tasks]
            return decode(self._program.results[name].decode_each, self._loaded(results), what)
        task = step.tasks[0] if step.tasks else step.preparation
        if task is None or task.phase != "completed":
            return None
        # A fallback's value may be None whatever the step's type, and never reaches the step's own undo.
        if task.error is not None and (task.result is None or name == self.step):
            return None
        return self._decode_result(name, task.result)

    def _decode_result(self, step: str, stored: Any) -> Any:
        what = f"The stored result of step {step!r}"
        return decode(self._program.results[step].decode, self._loaded(stored), what)

    def _loaded(self, stored: Any) -> Any:
        """A missing artifact is for a person, since an undo would need it too. A short outage is sat out."""
        load = partial(self._runner.host.storage.artifacts.load, stored)
        try:
            return patiently(load, _OUTAGE_S, through=Unavailable) if names_in(stored) else stored
        except Missing as error:
            raise StoredDataMismatch(str(error)) from None


def decode(decoder: Callable[[Any, str], Any], stored: Any, what: str) -> Any:
    try:
        return decoder(stored, what)
    except InvalidInput as error:
        raise StoredDataMismatch(str(error)) from None
    except Exception as error:
        raise StoredDataMismatch(f"{what} could not be decoded: {error!r}.") from error
