"""An attempt's children and waits."""

import threading
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from hashlib import sha256
from typing import Any

from orchestrator.durations import Duration, seconds, timeout_or_none
from orchestrator.errors import DefinitionError, InvalidInput, LimitExceeded, RunFailed, shown
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.types import WaitKind
from orchestrator.limits import MAX_VALUE_BYTES, bounded, check_name
from orchestrator.projections import runs
from orchestrator.projections.status import run_failed
from orchestrator.rules import state
from orchestrator.rules.commands import Await, Spawn
from orchestrator.rules.state import Memo
from orchestrator.running import Asked
from orchestrator.saga.codec import ANY_JSON, codec_of
from orchestrator.saga.context import Child
from orchestrator.saga.saga import Saga
from orchestrator.twins import awaitable
from orchestrator.workers.context import flows
from orchestrator.workers.context.outcomes import Suspended, checking, hopeless, misuse, outcome_of
from orchestrator.workers.context.record import Call
from orchestrator.workers.context.throttling import Throttling
from orchestrator.workers.context.values import decode

_beginning = threading.Lock()


class Waiting(Throttling):
    # The thread or task that began the wait that ends this pass.
    _waiter: object = None

    def spawn(
        self,
        name: str,
        saga: Saga | str,
        input: Any = None,
        after: Iterable[Child] | Child = (),
        *,
        detach: bool = False,
    ) -> Child:
        self._require_effects("spawn")
        host = self._runner.host
        with self._calling(name, "child") as call, checking():
            if isinstance(saga, Saga) and host.registry.was_left_out(saga):
                host.engine.memory.complain(
                    f"Saga {saga.name!r} is not in sagas=. Add it, or a restart will strand its runs."
                )
            self._record.named()
            if call.memo is not None:
                self._compare_child(call, call.memo.value, saga, input)
                return Child(call.memo.value.id, name)
            program = host.registry.find(saga)
            stored = program.input.store(input, f"The input of child {name!r}", host.max_value_bytes)
            earlier = self._ids([after] if isinstance(after, Child) else after)
            self._record.compare(call, Asked({program.graph.plan.saga: stored}))
            self._check_order(call)
            task, trace = self._grant.task.id, call.trace()
            command = Spawn(task, self.fence, name, program.graph, stored, earlier, trace, bool(detach))
            return Child(self._write(call, command).value.id, name)

    def sleep(self, name: str, duration: Duration) -> None:
        self._wait(name, "sleep", duration)

    def wait_for(
        self, signal: str, timeout: Duration | None = None, name: str | None = None, type: Any = None
    ) -> Any:
        with checking():
            signal = check_name(signal, "A signal's name")
            codec = ANY_JSON if type is None else codec_of(type, f"Signal {signal!r}")
        name = signal if name is None else name
        memo = self._wait(name, "signal", timeout, signal=signal)
        with outcome_of(name):
            if memo.outcome == "timed_out":
                raise TimeoutError(f"Signal {signal!r} did not come in time.")
            # A pass that went on from here had accepted it.
            again = name != self._record.latest
            return decode(
                partial(codec.decode_foreign, again=again), memo.value, f"The payload of signal {signal!r}"
            )

    def gather(self, handles: Iterable[Child], timeout: Duration | None = None) -> list[Any]:
        ids = self._ids(handles)
        return self._join("gather", ids, timeout) if ids else []

    def first(self, handles: Iterable[Child], timeout: Duration | None = None) -> Any:
        ids = self._ids(handles)
        if not ids:
            raise misuse("first needs at least one child.")
        return self._join("first", ids, timeout)[0]

    def call(self, name: str, saga: Saga | str, input: Any = None, timeout: Duration | None = None) -> Any:
        self._refuse_second_wait(name)
        return self.gather([self.spawn(name, saga, input)], timeout)[0]

    aspawn = awaitable(spawn)
    asleep = awaitable(sleep)
    await_for = awaitable(wait_for)
    agather = awaitable(gather)
    afirst = awaitable(first)
    acall = awaitable(call)

    def _wait(
        self,
        name: str,
        kind: WaitKind,
        timeout: Duration | None,
        signal: str | None = None,
        children: Iterable[str] = (),
        topic: str | None = None,
        after_version: int = 0,
    ) -> Memo:
        self._refuse_second_wait(name)
        with self._calling(name, kind) as call, checking():
            self._record.named()
            if call.memo is not None:
                return call.memo
            limit, flow = _time_left(name, kind, timeout), flows.caller().flow
            if limit is None and flows.is_under_asyncio_timeout(flow, self._record.main.flow):
                raise DefinitionError(
                    f"An asyncio timeout cannot end the wait {name!r}, since the step does not run while it "
                    "waits. Give the wait itself a timeout=."
                )
            self._record.check_order(call)
            task, ids = self._grant.task.id, list(children)
            wait = Await(
                task, self.fence, name, kind, limit, signal, ids, topic, after_version, 0, call.trace()
            )
            with _beginning:
                self._refuse_second_wait(name)
                self._waiter, self._waiting = flow, self._waiting or wait
            raise Suspended

    def _refuse_second_wait(self, name: str) -> None:
        record, first = self._record, self._waiting
        if first is None or record.fault is not None or flows.caller().flow is self._waiter:
            return
        # One that is over is no second wait, and a `finally` block may come here as the first ends the pass.
        if name not in record.memos and record.handling() is None:
            record.fault = misuse(
                f"Step {self.step!r} waits for {first.name!r} and {name!r} at once, but a step has one wait "
                "at a time. Wait for them in turn, send one signal with the answer as its payload, or spawn "
                "children and use ctx.gather or ctx.first."
            )
            raise record.fault

    def _compare_child(self, call: Call, child: state.Child, saga: Saga | str, input: Any) -> None:
        host, name = self._runner.host, saga.name if isinstance(saga, Saga) else saga
        # Even though the child exists, this registers the saga, and so its steps and its result's type.
        program = host.registry.find(saga) if isinstance(saga, Saga) else host.registry.latest(saga)
        if program is None:
            return
        try:
            now = program.input.store(input, "The input", host.max_value_bytes)
        except InvalidInput:
            # A validator may depend on the moment.
            now = repr(input)
        read = partial(host.engine.read, partial(runs.one, stream=RUN_PREFIX + child.id))

        def same(earlier: dict[str, Any]) -> bool:
            return name in earlier and program.input.repeats(input, earlier[name])

        self._record.compare(call, Asked({name: now}, lambda: {child.saga: read()._stored()}, same))

    def _ids(self, handles: Iterable[Child]) -> list[str]:
        if not isinstance(handles, Iterable):
            raise misuse(f"Expected a list of handles from ctx.spawn, not {shown(handles)}.")
        with checking():
            listed = list(bounded(handles, "The handles"))
        for handle in listed:
            memo = self._record.memos.get(handle.name) if isinstance(handle, Child) else None
            if memo is None or memo.kind != "child" or memo.value.id != handle.id:
                raise misuse(f"{shown(handle)} is not a handle that this task got from ctx.spawn.")
        return [handle.id for handle in listed]

    def _join(self, kind: WaitKind, ids: list[str], timeout: Duration | None) -> list[Any]:
        """Named by its children in any order, and by how often this pass has waited for the same before."""
        digest = sha256("\0".join(sorted(ids)).encode()).hexdigest()[:12]
        with self._record.numbering(f"{kind} {digest}") as name:
            memo = self._wait(name, kind, timeout, children=ids)
        if memo.outcome != "completed":
            error = self._failure_of(memo.value[0]) if memo.outcome == "failed" else None
            with outcome_of(name):
                raise error or TimeoutError("The child runs did not end in time.")
        children = {child.id: child for child in memo.value}
        return [self._result_of_child(children[each]) for each in (ids if kind == "gather" else children)]

    def _failure_of(self, child: state.Child) -> RunFailed:
        return run_failed(self._runner.host.engine.read(partial(runs.one, stream=RUN_PREFIX + child.id)))

    def _result_of_child(self, child: state.Child) -> Any:
        what = f"The result of child {child.id!r}"
        if child.too_large:
            raise hopeless(
                LimitExceeded(f"{what} is over {MAX_VALUE_BYTES:,} bytes. End it with a step that sums up.")
            )
        program = self._runner.host.registry.program(child.saga, child.saga_version)
        result = self._loaded(child.result)
        if program is None or result is None:
            return decode(ANY_JSON.decode_foreign, result, what)
        last = program.graph.plan.steps[-1]
        codec = program.results[last.name]
        return decode(codec.decode_each if last.each else codec.decode, result, what)


def _time_left(name: str, kind: WaitKind, given: Duration | None) -> float | None:
    """A time that has passed is no error, since `due - now` comes to that by itself."""
    with suppress(TypeError):
        if given is not None and given < (timedelta() if isinstance(given, timedelta) else 0):  # type: ignore[operator]
            return 0
    return seconds(given, f"The duration of sleep {name!r}") if kind == "sleep" else timeout_or_none(given)
