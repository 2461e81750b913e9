"""This module implements the `ctx` methods that change the run itself, such as `commit` and `publish`."""

from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

from orchestrator.current_attempt import CallArguments
from orchestrator.limits import check_labels, check_name
from orchestrator.rules.checkpoints import CallTrace
from orchestrator.rules.lanes import shorten
from orchestrator.rules.progress import CommitWork, PublishValue, SetLabels
from orchestrator.rules.state_machine import CallCommand
from orchestrator.saga.codec import encode_untyped
from orchestrator.worker.context.calls import StepCalls
from orchestrator.worker.context.control_flow_exceptions import Continued, misuse, validating


class RunUpdates:
    """A `RunUpdates` changes the labels, published values and history of a function's own run, once each."""

    def __init__(self, calls: StepCalls) -> None:
        self._calls, self._state, self._record = calls, calls.state, calls.record
        self._changes: dict[str, bool] = {}

    def set_labels(self, labels: Mapping[str, Any]) -> dict[str, str]:
        """Sets labels of the run, and returns them as the text under which they are stored."""
        with validating():
            texts = check_labels(labels)
        numbers = [key for key, value in labels.items() if isinstance(value, int | float)]
        times = [key for key, value in labels.items() if isinstance(value, datetime)]
        if texts:
            self._store("set labels", texts, partial(SetLabels, labels=texts, numbers=numbers, times=times))
        return texts

    def publish(self, key: str, value: Any) -> None:
        with validating():
            key, max_bytes = (
                check_name(key, "A published value's name"),
                self._state.services.config.max_value_bytes,
            )
            stored = encode_untyped(value, f"The published value {key!r}", max_bytes)
        self._store(f"publish {shorten(key)}", stored, partial(PublishValue, key=key, value=stored))

    def commit(self) -> None:
        state = self._state
        if state.claim.task.purpose != "forward" or state.claim.task.role != "do":
            raise misuse("Only a workflow or a step can commit, and not a compensation, fallback or hook.")
        if state.program.workflow is not None and state.program.workflow.state is not None:
            raise misuse("An entity's handler cannot commit, since its state changes only if it completes.")
        blocks = self._record.scopes.beside_caller()
        calls = [name for each in blocks for name in each.calls]
        children = [child for each in blocks for child in each.children]
        self._store("commit", None, partial(CommitWork, calls=calls, children=children))

    def continue_as_new(self, input: Any) -> NoReturn:
        state, workflow = self._state, self._state.program.workflow
        self._calls.require_pass_active("continue_as_new")
        if not state.is_workflow or workflow is None or workflow.state is not None:
            raise misuse(
                "Only a workflow's own function can continue as new, and not a step or an entity's handler."
            )
        if self._record.current.outer is not None:
            raise misuse("A workflow cannot continue as new from inside a checkpoint.")
        with validating():
            max_bytes = state.services.config.max_value_bytes
            state.next_input = [state.program.input.store(input, "The input of continue_as_new", max_bytes)]
        raise Continued

    def changed(self, name: str) -> bool:
        """Returns False if the function first got past this point under older code, and otherwise True."""
        with validating():
            key, record = f"changed {shorten(check_name(name, 'The name of a change'))}", self._record
        if key in record.answers:
            return bool(record.answers[key].value)
        if key not in self._changes:
            # A record that goes on beyond this point, without this answer, was made by the older code.
            self._changes[key] = not record.expected
            record.add_own_answer(key, self._changes[key])
        return self._changes[key]

    def _store(
        self, stem: str, arguments: Any, command: Callable[[int, int, str, CallTrace], CallCommand]
    ) -> None:
        calls = self._calls
        with (
            calls.names.numbered_by_arguments(stem, arguments) as (name, must_match, _),
            calls.open(name, "checkpoint") as call,
        ):
            self._record.check_arguments(call, CallArguments(arguments), must_match=must_match)
            if call.stored is None:
                calls.check_order(call)
                claim = self._state.claim
                with validating():
                    calls.store(call, command(claim.task.id, claim.fence, name, call.trace()))
