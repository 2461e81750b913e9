"""This module implements `ctx.gather`, `ctx.first` and `ctx.select`, which wait for calls and child runs."""

from collections.abc import Iterable, Mapping
from functools import partial
from hashlib import sha256
from typing import Any

from orchestrator.durations import Duration
from orchestrator.errors import short_repr
from orchestrator.events.types import WaitKind
from orchestrator.limits import MAX_SELECTED_SIGNALS, bounded, check_count, check_name
from orchestrator.queries.run_status import run_failed
from orchestrator.rules.state import ChildState, StartedWork
from orchestrator.saga.called_step import Call
from orchestrator.worker.context.calls import StepCalls
from orchestrator.worker.context.children import StepChildren
from orchestrator.worker.context.control_flow_exceptions import blame_wait, misuse, validating
from orchestrator.worker.context.protocol import Child, Selected
from orchestrator.worker.context.step_calls import StepCaller
from orchestrator.worker.context.waits import StepWaits, payload_codec

Handle = Call[Any] | Child


class HandleWaits:
    """A `HandleWaits` waits for the called steps and child runs whose handles a function holds."""

    def __init__(
        self, calls: StepCalls, waits: StepWaits, caller: StepCaller, children: StepChildren
    ) -> None:
        self._calls, self._waits, self._caller, self._children = calls, waits, caller, children

    def gather(self, handles: Iterable[Handle], timeout: Duration | None) -> list[Any]:
        """Waits for all the handles, and returns their results in the order of `handles`."""
        listed = _listed(handles)
        ended = self._wait("gather", listed, timeout) if listed else {}
        return [self._result_of(handle, ended[handle.name]) for handle in listed]

    def first(self, handles: Iterable[Handle], timeout: Duration | None) -> Any:
        """Waits for the first of the handles to complete, and returns its result."""
        if not (listed := _listed(handles)):
            raise misuse("first needs at least one child or call.")
        [(name, winner)] = self._wait("first", listed, timeout).items()
        return self._result_of(next(each for each in listed if each.name == name), winner)

    def select(
        self, sources: Iterable[str | Handle], timeout: Duration | None, types: Mapping[str, Any]
    ) -> Selected:
        """Waits for the first of some signals and handles to end, and says which that was."""
        handles = [each for each in sources if not isinstance(each, str)]
        if any(isinstance(each, Iterable) and not isinstance(each, Child) for each in handles):
            raise misuse("select takes each source as an argument of its own. Write ctx.select(*handles).")
        with validating():
            signals = [
                *dict.fromkeys(
                    check_name(each, "A signal's name") for each in sources if isinstance(each, str)
                )
            ]
            check_count(len(signals), MAX_SELECTED_SIGNALS, "signals in this select")
            codecs = {signal: payload_codec(signal, types.get(signal)) for signal in signals}
        if unknown := types.keys() - codecs.keys():
            raise misuse(f"select has a type for {min(unknown)!r}, which is not one of its signals.")
        if not (signals or handles):
            raise misuse("select needs at least one signal or handle.")
        names, members = self._calls.names, self._members(handles)
        with names.numbered(f"select{names.handler_suffix()}") as name:
            stored = self._waits.wait(name, "select", timeout, signals=signals, **members)
        if stored.outcome == "timed_out":
            raise blame_wait(TimeoutError("None of the sources of select ended in time."), name)
        if stored.signal is not None:
            if (signal := stored.signal[0]) not in codecs:
                self._calls.record.fail_differs(
                    f"a select that got signal {signal!r}", "does not wait for that"
                )
            payload = self._waits.decode_payload(name, signal, stored.value, codecs[signal])
            return Selected(signal, lambda: payload)
        [winner] = stored.value
        if (handle := next((each for each in handles if each.name == winner.name), None)) is None:
            self._calls.record.fail_differs(f"a select that {winner.name!r} won", "does not wait for that")
        self._caller.unobserved.pop(handle.name if isinstance(handle, Call) else "", None)
        if stored.outcome == "completed":
            result = self._result_of(handle, winner)
            return Selected(handle, lambda: result)
        return Selected(handle, partial(_raise, self._failure_of(handle, winner, name)), failed=True)

    def _wait(
        self, kind: WaitKind, handles: list[Handle], timeout: Duration | None
    ) -> dict[str, StartedWork]:
        """Waits for the handles, and returns the work that the wait reports, by name. Raises if it failed."""
        members = self._members(handles)
        for name in members["calls"]:
            self._caller.unobserved.pop(name, None)
        # The wait's name depends on the set of its members, and not on their order.
        names = sorted([*members["children"], *members["calls"]])
        digest = sha256("\0".join(names).encode()).hexdigest()[:12]
        with self._calls.names.numbered(f"{kind} {digest}") as name:
            stored = self._waits.wait(name, kind, timeout, **members)
        if stored.outcome == "timed_out":
            what = "calls" if members["calls"] else "child runs"
            raise blame_wait(TimeoutError(f"The {what} did not end in time."), name)
        if stored.outcome == "failed":
            [failed] = stored.value
            raise self._failure_of(next(each for each in handles if each.name == failed.name), failed, name)
        return {each.name: each for each in stored.value}

    def _members(self, handles: list[Handle]) -> dict[str, list[str]]:
        """Returns the fields of `BeginWait` that name these handles, which must be this task's own."""
        calls = [each for each in handles if isinstance(each, Call)]
        for call in calls:
            if self._caller.handles.get(call.name) is not call:
                raise misuse(f"{short_repr(call)} is not a handle that this task got from a step's start.")
        children = self._children.run_ids([each for each in handles if not isinstance(each, Call)])
        return {"calls": [call.name for call in calls], "children": children}

    def _result_of(self, handle: Handle, work: StartedWork) -> Any:
        if isinstance(handle, Call):
            return self._caller.result_of(handle._step, handle.name)
        assert isinstance(work, ChildState)
        return self._children.result_of(work)

    def _failure_of(self, handle: Handle, work: StartedWork, wait: str) -> Exception:
        if isinstance(handle, Call):
            return self._caller.failure_of(handle._step, handle.name, caused_by=wait)
        assert isinstance(work, ChildState)
        return blame_wait(run_failed(self._children.status_of(work)), wait)


def _listed(handles: Iterable[Handle]) -> list[Handle]:
    if not isinstance(handles, Iterable):
        raise misuse(
            f"Expected a list of handles from ctx.spawn or a step's start, not {short_repr(handles)}."
        )
    with validating():
        return list(bounded(handles, "The handles"))


def _raise(error: Exception) -> None:
    raise error
