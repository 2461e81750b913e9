"""This module implements `ctx.spawn`, `ctx.gather`, `ctx.first` and `ctx.call`, which manage child runs."""

from collections.abc import Iterable
from functools import partial
from hashlib import sha256
from typing import Any

from orchestrator.current_attempt import CallArguments
from orchestrator.durations import Duration
from orchestrator.errors import InvalidInput, LimitExceeded, short_repr
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.types import WaitKind
from orchestrator.limits import MAX_VALUE_BYTES, bounded
from orchestrator.queries import runs
from orchestrator.queries.run_status import RunStatus, run_failed
from orchestrator.rules.children import SpawnChild
from orchestrator.rules.state import ChildState
from orchestrator.saga.codec import ANY_JSON
from orchestrator.saga.saga import Saga
from orchestrator.worker.context.call_record import Call
from orchestrator.worker.context.calls import StepCalls
from orchestrator.worker.context.control_flow_exceptions import (
    caused_by_wait,
    decode_stored,
    misuse,
    unretryable,
    validating,
)
from orchestrator.worker.context.protocol import Child
from orchestrator.worker.context.results import load_artifacts
from orchestrator.worker.context.waits import StepWaits


class StepChildren:
    """A `StepChildren` starts the child runs of a step, and waits for their results."""

    def __init__(self, calls: StepCalls, waits: StepWaits) -> None:
        self._calls, self._state, self._record = calls, calls.state, calls.record
        self._config = calls.state.services.config
        self._waits = waits

    def spawn(
        self,
        name: str,
        saga: Saga | str,
        input: Any,
        after: Iterable[Child] | Child = (),
        *,
        detach: bool = False,
    ) -> Child:
        """Returns the child run that is stored under `name`, or else starts it."""
        self._calls.require_effects_allowed("spawn")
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
            after_ids = self._run_ids([after] if isinstance(after, Child) else after)
            self._record.check_arguments(call, CallArguments({program.graph.plan.saga: stored}))
            self._calls.check_order(call)
            command = SpawnChild(
                claim.task.id, claim.fence, name, program.graph, stored, after_ids, call.trace(), bool(detach)
            )
            return Child(self._calls.store(call, command).value.id, name)

    def gather(self, handles: Iterable[Child], timeout: Duration | None) -> list[Any]:
        """Waits for all the children, and returns their results in the order of `handles`."""
        ids = self._run_ids(handles)
        return self._wait_for_results("gather", ids, timeout) if ids else []

    def first(self, handles: Iterable[Child], timeout: Duration | None) -> Any:
        """Waits for the first of the children to complete, and returns its result."""
        if not (ids := self._run_ids(handles)):
            raise misuse("first needs at least one child.")
        return self._wait_for_results("first", ids, timeout)[0]

    def call(self, name: str, saga: Saga | str, input: Any, timeout: Duration | None) -> Any:
        """Starts one child run, and waits for its result."""
        self._waits.refuse_concurrent_wait(name)
        return self.gather([self.spawn(name, saga, input)], timeout)[0]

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
            return {child.saga: self._status_of(child)._stored()}

        def matches(earlier: dict[str, Any]) -> bool:
            return name in earlier and program.input.is_same_input(input, earlier[name])

        self._record.check_arguments(call, CallArguments({name: current}, load_earlier, matches))

    def _run_ids(self, handles: Iterable[Child]) -> list[str]:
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

    def _wait_for_results(self, kind: WaitKind, ids: list[str], timeout: Duration | None) -> list[Any]:
        # The wait's name depends on the set of children, and not on their order.
        digest = sha256("\0".join(sorted(ids)).encode()).hexdigest()[:12]
        with self._calls.names.numbered(f"{kind} {digest}") as name:
            stored = self._waits.wait(name, kind, timeout, children=ids)
        if stored.outcome != "completed":
            error = run_failed(self._status_of(stored.value[0])) if stored.outcome == "failed" else None
            with caused_by_wait(name):
                raise error or TimeoutError("The child runs did not end in time.")
        children = {child.id: child for child in stored.value}
        return [self._result_of(children[each]) for each in (ids if kind == "gather" else children)]

    def _status_of(self, child: ChildState) -> RunStatus:
        return self._config.engine.read(partial(runs.status, stream=RUN_PREFIX + child.id))

    def _result_of(self, child: ChildState) -> Any:
        what = f"The result of child {child.id!r}"
        if child.too_large:
            raise unretryable(
                LimitExceeded(f"{what} is over {MAX_VALUE_BYTES:,} bytes. End it with a step that sums up.")
            )
        program = self._config.registry.program(child.saga, child.saga_version)
        result = load_artifacts(self._state, child.result)
        if program is None or result is None:
            return decode_stored(ANY_JSON.decode_foreign, result, what)
        last = program.graph.plan.steps[-1]
        codec = program.results[last.name]
        return decode_stored(codec.decode_each if last.each else codec.decode, result, what)
