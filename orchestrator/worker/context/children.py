"""This module implements `ctx.spawn`, and reads the results of the child runs that it starts."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from orchestrator.current_attempt import CallArguments
from orchestrator.errors import InvalidInput, LimitExceeded, short_repr
from orchestrator.events.decoding import decode
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.types import RunStarted
from orchestrator.limits import MAX_VALUE_BYTES, bounded, check_budget
from orchestrator.queries import runs
from orchestrator.queries.run_status import RunStatus
from orchestrator.rules.children import SpawnChild
from orchestrator.rules.lanes import shorten
from orchestrator.rules.state import ChildState
from orchestrator.saga.called_step import CalledStep
from orchestrator.saga.saga import Saga
from orchestrator.store import log
from orchestrator.worker.context.call_record import Call
from orchestrator.worker.context.calls import StepCalls
from orchestrator.worker.context.control_flow_exceptions import (
    misuse,
    unretryable,
    validating,
)
from orchestrator.worker.context.protocol import Child
from orchestrator.worker.context.results import decode_run_result


class StepChildren:
    """A `StepChildren` starts the child runs of a step, and reads their results."""

    def __init__(self, calls: StepCalls) -> None:
        self._calls, self._state, self._record = calls, calls.state, calls.record
        self._config = calls.state.services.config

    def spawn(
        self,
        name: str | Saga,
        saga: Any,
        input: Any,
        after: Iterable[Child] | Child = (),
        *,
        detach: bool = False,
        budget: object = None,
    ) -> Child:
        """Returns the child run that is stored under `name`, or else starts it.

        The name may be left out, and the saga and its input are then the first two arguments.
        """
        self._calls.require_effects_allowed("use ctx.spawn")
        if isinstance(step := saga if isinstance(name, str) else name, CalledStep):
            raise misuse(f"{step.name!r} is a step, and not a saga. Call it as {step.name}(ctx, ...).")
        if not isinstance(name, Saga):
            child = self._spawn(name, saga, input, after, detach=detach, budget=budget)
        elif saga is not None and input is not None:
            raise misuse("A child run takes one input. Pass its name, if it has one, before its saga.")
        else:
            names, input = self._calls.names, saga if input is None else input
            with names.numbered(f"{shorten(name.name)}{names.handler_suffix()}") as numbered:
                child = self._spawn(numbered, name, input, after, detach=detach, budget=budget)
        for scope in self._record.scopes.around_caller():
            scope.children.append(child.id)
        return child

    def _spawn(
        self,
        name: str,
        saga: Saga | str,
        input: Any,
        after: Iterable[Child] | Child,
        *,
        detach: bool,
        budget: object,
    ) -> Child:
        config, claim = self._config, self._state.claim
        with self._calls.open(name, "child") as call, validating():
            if isinstance(saga, Saga) and config.registry.is_unlisted(saga):
                config.engine.cache.log_once(
                    f"Saga {saga.name!r} is not in sagas=. Add it, or a restart will strand its runs."
                )
            self._record.errors.on_named_call()
            if call.stored is not None:
                self._check_same_child(call, call.stored.value, saga, input)
                return Child(call.stored.value.id, name)
            program = config.registry.find(saga)
            stored = program.input.store(input, f"The input of child {name!r}", config.max_value_bytes)
            after_ids = self.run_ids([after] if isinstance(after, Child) else after)
            self._record.check_arguments(call, CallArguments({program.graph.plan.saga: stored}))
            self._calls.check_order(call)
            command = SpawnChild(
                claim.task.id, claim.fence, name, program.graph, stored, after_ids, call.trace(), bool(detach)
            )
            command.budget = check_budget(budget)
            return Child(self._calls.store(call, command).value.id, name)

    def _check_same_child(self, call: Call, child: ChildState, saga: Saga | str, input: Any) -> None:
        """Fails a rerun step that asks for a stored child run with a different saga or input."""
        registry, name = self._config.registry, saga.name if isinstance(saga, Saga) else saga
        # `find` also registers the saga, whose steps and result type are needed although the child exists.
        program = registry.find(saga) if isinstance(saga, Saga) else registry.latest(saga)
        if program is None:
            return
        try:
            current = program.input.store(input, "The input", self._config.max_value_bytes)
        except InvalidInput:
            # A validator that depends on the time may refuse what it accepted in the first pass.
            current = repr(input)

        def load_earlier() -> dict[str, Any]:
            # The child's status would not do, since a child that continues as new replaces its input.
            stream = RUN_PREFIX + child.id
            started = decode(self._config.engine.read(lambda each, _: log.of_stream(each, stream, 0, 1))[0])
            assert isinstance(started, RunStarted)
            return {child.saga: started.input}

        def matches(earlier: dict[str, Any]) -> bool:
            return name in earlier and program.input.is_same_input(input, earlier[name])

        self._record.check_arguments(call, CallArguments({name: current}, load_earlier, matches))

    def run_ids(self, handles: Iterable[Child]) -> list[str]:
        """Returns the handles' run ids, after checking that this task spawned each of them."""
        if not isinstance(handles, Iterable):
            raise misuse(f"Expected a list of handles from ctx.spawn, not {short_repr(handles)}.")
        with validating():
            listed = list(bounded(handles, "The handles"))
        for handle in listed:
            stored = self._record.stored_calls.get(handle.name) if isinstance(handle, Child) else None
            if stored is None or stored.kind != "child" or stored.value.id != handle.id:
                raise misuse(f"{short_repr(handle)} is not a handle that this task got from ctx.spawn.")
        return [handle.id for handle in listed]

    def status_of(self, child: ChildState) -> RunStatus:
        return self._config.engine.read(partial(runs.status, stream=RUN_PREFIX + child.id))

    def result_of(self, child: ChildState) -> Any:
        what = f"The result of child {child.id!r}"
        if child.too_large:
            raise unretryable(
                LimitExceeded(f"{what} is over {MAX_VALUE_BYTES:,} bytes. End it with a step that sums up.")
            )
        return decode_run_result(self._state, child.saga, child.saga_version, child.result, what)
