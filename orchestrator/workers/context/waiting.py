"""An attempt's children and waits."""

from collections.abc import Iterable
from functools import partial
from hashlib import sha256
from typing import Any

from orchestrator.durations import Duration, seconds, timeout_or_none
from orchestrator.errors import LimitExceeded, RunFailed
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.types import WaitKind
from orchestrator.limits import MAX_VALUE_BYTES, check_name
from orchestrator.projections import runs
from orchestrator.projections.status import run_failed
from orchestrator.rules import state
from orchestrator.rules.commands import Await, Spawn
from orchestrator.rules.state import Memo
from orchestrator.saga.codec import ANY_JSON, codec_of
from orchestrator.saga.context import Child
from orchestrator.saga.saga import Saga
from orchestrator.twins import awaitable
from orchestrator.workers.context.outcomes import Suspended, checking, hopeless, misuse, outcome_of
from orchestrator.workers.context.throttling import Throttling
from orchestrator.workers.context.values import decode


class Waiting(Throttling):
    def spawn(
        self, name: str, saga: Saga | str, input: Any = None, after: Iterable[Child] | Child = ()
    ) -> Child:
        self._require_effects("spawn")
        host = self._runner.host
        with self._naming(name, "child") as memo, checking():
            if isinstance(saga, Saga) and host.registry.was_left_out(saga):
                host.engine.memory.complain(
                    f"Saga {saga.name!r} is not in sagas=. Add it, or a restart will strand its runs."
                )
            # Even if the child exists: this registers the saga, and so its steps and its result's type.
            program = host.registry.find(saga) if memo is None or isinstance(saga, Saga) else None
            if memo is None and program is not None:
                stored = program.input.store(input, f"The input of child {name!r}", host.max_value_bytes)
                earlier = self._ids([after] if isinstance(after, Child) else after)
                command = Spawn(self._grant.task.id, self.fence, name, program.graph, stored, earlier)
                self._memos[name] = self._write(command)
            return Child(self._memos[name].value.id, name)

    def sleep(self, name: str, duration: Duration) -> None:
        with checking():
            duration = seconds(duration, f"The duration of sleep {name!r}")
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
            return decode(codec.decode_foreign, memo.value, f"The payload of signal {signal!r}")

    def gather(self, handles: Iterable[Child], timeout: Duration | None = None) -> list[Any]:
        ids = self._ids(handles)
        return self._join("gather", ids, timeout) if ids else []

    def first(self, handles: Iterable[Child], timeout: Duration | None = None) -> Any:
        ids = self._ids(handles)
        if not ids:
            raise misuse("first needs at least one child.")
        return self._join("first", ids, timeout)[0]

    def call(self, name: str, saga: Saga | str, input: Any = None, timeout: Duration | None = None) -> Any:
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
        with self._naming(name, kind) as memo, checking():
            if memo is None:
                limit = timeout_or_none(timeout)
                self._waiting = Await(
                    self._grant.task.id,
                    self.fence,
                    name,
                    kind,
                    limit,
                    signal,
                    list(children),
                    topic,
                    after_version,
                )
                raise Suspended
            return memo

    def _ids(self, handles: Iterable[Child]) -> list[str]:
        if not isinstance(handles, Iterable):
            raise misuse(f"Expected a list of handles from ctx.spawn, not {handles!r}.")
        listed = list(handles)
        for handle in listed:
            memo = self._memos.get(handle.name) if isinstance(handle, Child) else None
            if memo is None or memo.kind != "child" or memo.value.id != handle.id:
                raise misuse(f"{handle!r} is not a handle that this task got from ctx.spawn.")
        return [handle.id for handle in listed]

    def _join(self, kind: WaitKind, ids: list[str], timeout: Duration | None) -> list[Any]:
        """Named by its children in any order, and by how often this pass has waited for the same before."""
        digest = sha256("\0".join(sorted(ids)).encode()).hexdigest()[:12]
        with self._numbering(f"{kind} {digest}") as name:
            memo = self._wait(name, kind, timeout, children=ids)
        if memo.outcome != "completed":
            error = self._failure_of(memo.value[0]) if memo.outcome == "failed" else None
            with outcome_of(name):
                raise error or TimeoutError("The child runs did not end in time. They go on.")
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
