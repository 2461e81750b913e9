"""This module checks that a step which runs again makes the same `ctx` calls as it stored before.

A step that departs from its stored calls is stopped before it has any new effect.
"""

import asyncio
import json
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

from orchestrator.clock import steady
from orchestrator.current_attempt import CallArguments
from orchestrator.errors import StepFailed
from orchestrator.events.types import Amounts, Emission
from orchestrator.rules.checkpoints import INNER_CALLS_PREFIX, CallTrace
from orchestrator.rules.seeds_and_hashes import digest
from orchestrator.rules.state import CallState, RecordedAnswer, RecordedCall
from orchestrator.saga import codec_metadata
from orchestrator.scheduling.exchanges import RecordSize, Reply
from orchestrator.worker.context import calling_task
from orchestrator.worker.context.control_flow_exceptions import StoredDataMismatch, causes_of, misuse
from orchestrator.worker.context.error_replay import CallErrors
from orchestrator.worker.context.open_scopes import OpenScopes
from orchestrator.worker.context.state import AttemptState

_SHOWN_CHARS = 300
_ADVICE = (
    "If the code has changed, deploy the old code or guard the change with ctx.changed, and retry. If it "
    "depends on the time, on chance or on outside data, get that through ctx.now(), ctx.random(), "
    "ctx.uuid(), a step or a checkpoint."
)


@dataclass(slots=True, eq=False)
class Call:
    """A `Call` is a checkpoint, write, called step, child run or wait that a step has begun through `ctx`.

    Calls nest. The outermost `Call` stands for the step itself, and has no `outer`.
    """

    record: "CallRecord"
    outer: "Call | None" = None
    name: str = ""
    kind: str = ""
    # What is stored under this name, if anything is.
    stored: RecordedCall | None = None
    # The call comes from the task or thread that runs the step's function, and not from one that it started.
    is_main: bool = True
    # The call is nested, is in an error handler or has failed before, so it may come in any order.
    is_unordered: bool = False
    # Every later pass must make the call, even if it comes from a task or thread that the step started.
    is_required: bool = False
    # The exception that the calling code is handling.
    handling: BaseException | None = None
    # An earlier execution of the step continued after this call had failed.
    has_failed: bool = False
    in_transaction: bool = False
    arguments_digest: str = ""
    # The step's reads and caught errors that were unstored when the call began. The call stores them.
    answers: dict[str, Any] = field(default_factory=dict)
    # The reads and caught errors from inside this call that are not yet stored.
    pending: dict[str, Any] = field(default_factory=dict)
    emitted: list[Emission] = field(default_factory=list)
    # What the checkpoint's function has used, such as a model's tokens. It is spent when the checkpoint ends.
    usage: Amounts | None = None
    # The names of the calls that have begun inside this one, at any depth.
    inner: list[str] = field(default_factory=list)
    # How many calls have finished directly inside this one.
    finished_inner: int = 0
    # For a called step: its name and its arguments, as JSON.
    step: tuple[str, Any] | None = None

    def describe(self) -> str:
        return _describe_step_call(*self.step) if self.step else f"the {self.kind} {self.name!r}"

    @property
    def is_wait(self) -> bool:
        return self.kind not in ("checkpoint", "child")

    def outwards(self) -> "Iterator[Call]":
        """Yields this `ctx` call, and then each call that it is nested in, from the inside out."""
        call: Call | None = self
        while call is not None:
            yield call
            call = call.outer

    def trace(self) -> CallTrace:
        """Returns the data that is stored with this `ctx` call so that a rerun of the step can be checked.

        That is the values that the step read before the call, the call's position among the step's calls,
        whether a rerun must make the call too, and a hash of its arguments.
        """
        *position, own = [each.finished_inner for each in self.outwards()][:0:-1]
        # A function may return before a side task that it has cancelled gets as far as undoing its scope.
        is_certain = self.is_main or self.is_required or (self.is_wait and self.kind != "undo")
        required = is_certain and not self.is_unordered
        if self.inner:
            self.answers = self.answers | {INNER_CALLS_PREFIX + self.name: self.inner}
        return CallTrace(self.answers, [*position, own + 1], required, self.arguments_digest)


_innermost: ContextVar[Call | None] = ContextVar("call", default=None)


class CallRecord:
    """A `CallRecord` holds a task's stored `ctx` calls and reads, and checks that a rerun follows them."""

    def __init__(self, state: AttemptState, stored: Reply) -> None:
        self.stored_calls: dict[str, RecordedCall] = {}
        self.answers: dict[str, RecordedAnswer] = {}
        # How the called steps and concurrent waits have ended, in the order in which they did.
        self.outcomes: dict[str, RecordedCall] = {}
        # How much of the task's record the three mappings above have been given.
        self.known = RecordSize()
        # The name of the last call that the earlier passes stored.
        self.last_stored: str | None = None
        # The stored calls that this pass must make, and has not made yet.
        self.expected: OrderedDict[str, RecordedCall] = OrderedDict()
        # The stored calls that the function has learnt of in another way, and so may leave out.
        self.skipped: set[str] = set()
        # The calls that were cancelled before they were sent, and so are in no record.
        self.withdrawn: set[str] = set()
        # The scopes that have been undone in this pass, by name, each with the error that left it.
        self.undone_scopes: dict[str, BaseException] = {}
        # The names that this pass has used. Each value is a unique object, so `setdefault` finds a reuse.
        self.used: dict[str, object] = {}
        # The name of the step's latest call from its own task or thread, outside any handler or other call.
        self.last_begun = ""
        self.scopes = OpenScopes()
        self._state = state
        self._step = state.claim.task.node.name
        self.errors = CallErrors(self._step, self.answers, state.services.config.redactor)
        self._outermost = Call(self)
        # A task or thread that the step started has made a call, so calls may come in any order.
        self._is_concurrent = False
        self._lock = threading.Lock()
        self.add(stored)

    def add(self, reply: Reply) -> None:
        """Takes in what the task's record has gained, from this pass or from passes on other workers."""
        for name, stored in reply.calls.items():
            self.stored_calls[name], self.last_stored = stored, name
            if stored.required and name not in self.used:
                self.expected[name] = stored
        self.answers.update(reply.answers)
        for key, answer in reply.answers.items():
            if key.startswith(INNER_CALLS_PREFIX):
                self.skipped.update(answer.value)
        self.outcomes.update(reply.outcomes)
        if reply.size is not None:
            self.known = max(self.known, reply.size)

    def outcome_of(self, name: str) -> RecordedCall | None:
        """Returns how the named wait or called step has ended, or None if it has not."""
        stored = self.outcomes.get(name) or self.stored_calls.get(name)
        return stored if stored is not None and stored.outcome else None

    @property
    def current(self) -> Call:
        """The innermost `ctx` call in progress, such as a checkpoint, or else the step's own root `Call`."""
        # If a step calls `app.run`, that run's attempts inherit the step's context variables.
        call = _innermost.get()
        return call if call is not None and call.record is self else self._outermost

    def handled_error(self) -> BaseException | None:
        """Returns the error that the step's calling code is handling in an `except` or `finally` block.

        An error does not count if every pass is sure to get it too. That is so for a called step's failure,
        and in a workflow for every error but a checkpoint's.
        """
        error = calling_task.handling()
        if error is None or error is self._state.outer_error or isinstance(error, StepFailed):
            return None
        return None if self._state.is_workflow and not self.errors.is_from_call(error) else error

    def is_main_flow(self) -> bool:
        """Returns whether the caller is the task or thread that runs the step's function."""
        return calling_task.caller().flow is self._state.main_flow

    @contextmanager
    def open_call(self, name: str, kind: str) -> Iterator[Call]:
        """Yields a new `ctx` call, and keeps any error that the block raises, to replay it on a rerun.

        If an earlier execution of the step caught an error from this call, that error is raised and the block
        does not run. A call that fails with nothing stored leaves its name free, so the step can try it
        again.
        """
        began, call = steady(), self._new_call(name, kind)
        key = self.errors.next_key(name)
        earlier = self.answers.get(key)
        replayed = None if earlier is None else earlier.value
        if earlier is not None:
            if replayed is None and call.is_main and not call.is_unordered:
                self._check_retried_call(call, earlier)
            call.has_failed = call.is_unordered = True
        outer, token = self.current, _innermost.set(call)
        try:
            if replayed is not None:
                self._pass_over(replayed.get("inner", ()), outer)
                raise self._replayed_error(name, replayed)
            if call.stored is not None and (inner := self.answers.get(INNER_CALLS_PREFIX + name)):
                self._pass_over(inner.value, outer)
            yield call
        except (Exception, asyncio.CancelledError) as error:
            self.errors.on_call_failed(name, key, error)
            if (stored := replayed) is None:
                stored = self.errors.encode(error, steady() - began) | {"kept_name": call.stored is not None}
                if call.inner:
                    stored["inner"] = call.inner
                self.add_answer(key, stored, outer)
            if not stored["kept_name"]:
                del self.used[name]
            raise
        finally:
            _innermost.reset(token)
        outer.finished_inner += 1
        if call.is_wait:
            self.errors.on_wait_passed()

    def _pass_over(self, names: Sequence[str], outer: Call) -> None:
        """Adds the calls inside a checkpoint that this pass skips to the calls and scopes around it."""
        self.skipped.update(names)
        self._add_inner(names, outer)
        stored = [(name, found) for name in names if (found := self.stored_calls.get(name))]
        for scope in self.scopes.around_caller():
            scope.calls += [name for name, each in stored if each.kind == "step"]
            scope.children += [each.value.id for _, each in stored if each.kind == "child"]

    def _add_inner(self, names: Sequence[str], outer: Call) -> None:
        while outer.outer is not None:
            outer.inner += names
            outer = outer.outer

    def is_plain(self, origin: calling_task.CallOrigin, name: str) -> bool:
        """Returns whether a call is the function's own, outside any call or handler, and has never failed."""
        is_in_sequence = origin.flow is self._state.main_flow and origin.handling is None
        has_failed = self.errors.next_key(name) in self.answers
        return is_in_sequence and self.current is self._outermost and not (has_failed or name in self.used)

    def repeat(self, name: str, stored: RecordedCall) -> Call:
        """Does what `open_call` does, for an expected call for which `is_plain` holds."""
        self.used[name], self.last_begun = stored, name
        del self.expected[name]
        self.errors.on_call_begun(None)
        self.errors.on_wait_passed()
        self._outermost.finished_inner += 1
        return Call(self, self._outermost, name, stored.kind, stored)

    def add_answer(self, key: str, value: Any, within: Call | None = None) -> None:
        """Keeps a value that the step has read, or an error, until its next `ctx` call stores it.

        The value belongs to the enclosing call `within`, which defaults to the innermost call in progress.
        """
        within = within or self.current
        with self._lock:
            within.pending[key] = value

    def add_own_answer(self, key: str, value: Any) -> None:
        """Does what `add_answer` does, for a value that belongs to the step itself and not to any call."""
        self.add_answer(key, value, self._outermost)

    def take_own_answers(self) -> dict[str, Any]:
        """Returns the step's unstored values that belong to no call. The caller must have them stored."""
        with self._lock:
            taken, self._outermost.pending = self._outermost.pending, {}
        return taken

    def mark_stored(self, call: Call, stored: RecordedCall) -> None:
        """Notes that a `ctx` call has been committed, along with the values that the step read before it."""
        call.stored = self.stored_calls[call.name] = stored
        self.mark_answers_stored(call)

    def mark_answers_stored(self, call: Call) -> None:
        """Notes that the values which the step read before a `ctx` call are stored, or are about to be."""
        self.errors.on_call_stored(call.answers, call.handling)
        with self._lock:
            for each in call.outwards():
                for key in call.answers.keys() & each.pending.keys():
                    del each.pending[key]

    def make_optional(self, names: Iterable[str]) -> None:
        """Lets this execution of the step skip the named `ctx` calls, which an earlier one stored."""
        for name in names:
            self.expected.pop(name, None)
            self.skipped.add(name)

    def expects_finished_wait(self) -> bool:
        """Returns whether the step, as it runs again, has yet to reach a stored wait that has ended."""
        return any(map(self.outcome_of, list(self.expected)))

    def to_forget(self, error: BaseException) -> list[str]:
        """Names the stored `ctx` calls and reads that a retry after `error` must not replay."""
        unstored = {key for call in self.current.outwards() for key in call.pending}
        causes = causes_of(error)
        scopes = [name for name, left in self.undone_scopes.items() if any(left is each for each in causes)]
        return [*scopes, *self.errors.to_forget(error, unstored, is_replaying=bool(self.expected))]

    def check_arguments(self, call: Call, arguments: CallArguments, *, must_match: bool = True) -> None:
        """Fails the step if an earlier execution stored this `ctx` call with other arguments.

        It also puts a hash of the arguments on `call`, to be stored for the next such check.
        """
        call.arguments_digest = digest(codec_metadata.only_set(arguments.current))
        if not must_match or call.stored is None or call.stored.asked in ("", call.arguments_digest):
            return
        if self.errors.is_quoted_in(arguments.current):
            return
        earlier = arguments.load_earlier and arguments.load_earlier()
        if earlier is None or arguments.matches is None or not arguments.matches(earlier):
            before = "other arguments" if earlier is None else _excerpt(earlier)
            recorded = (
                _describe_step_call(call.step[0], earlier) if call.step else f"{call.name!r} with {before}"
            )
            self.fail_differs(recorded, f"has it with {_excerpt(arguments.current)}")

    def check_new_call(self, call: Call) -> None:
        """Fails a rerun step that makes a new `ctx` call before it has replayed the calls it has stored.

        Concurrent calls may come in any order, except that none may come before a stored wait that has ended.
        """
        if self.expected and not call.is_unordered:
            is_sequential = call.is_required or (call.is_main and (call.is_wait or not self._is_concurrent))
            hint = ", as happens if an agent's prompt has changed" if call.is_required else ""
            self._check_nothing_skipped(f"has {call.describe()}{hint}", only_waits=not is_sequential)

    def check_new_effect(self, what: str) -> None:
        """Fails a rerun step that has a new effect before it has replayed the `ctx` calls it has stored.

        This is for effects that are not stored as calls, such as claiming a marker (a key that agents compete
        for).
        """
        if self.current.outer is None and self.handled_error() is None and self.is_main_flow():
            self._check_nothing_skipped(f"has {what}", only_waits=self._is_concurrent)

    def check_all_repeated(self, instead: str, line: str) -> None:
        """Fails a rerun step that has not repeated all its stored calls. It does `instead` at `line`."""
        for name, stored in list(self.expected.items()):
            self.fail_differs(f"{_describe_stored(name, stored)} next", instead, line)

    def _check_retried_call(self, call: Call, failure: RecordedAnswer) -> None:
        """Fails a rerun step that retries a failed `ctx` call earlier in its sequence of calls than before.

        The calls that were stored before the failure must be replayed first.
        """
        if self.expected and not self._is_concurrent:
            before = [
                name for name in list(self.stored_calls)[: failure.calls_before] if name not in self.used
            ]
            self._check_nothing_skipped(f"has {call.describe()}", before)

    def _check_nothing_skipped(
        self, instead: str, names: Iterable[str] | None = None, *, only_waits: bool = False
    ) -> None:
        """Fails a rerun step that has not yet replayed one of the stored `ctx` calls in `names`.

        `names` defaults to all the calls that the step must repeat. `instead` says what the step did in their
        place.
        """
        for name in list(self.expected) if names is None else names:
            stored = self.expected.get(name)
            if stored is not None and (not only_waits or self.outcome_of(name)):
                self.fail_differs(f"{_describe_stored(name, stored)} next", instead)

    def _new_call(self, name: str, kind: str) -> Call:
        if self.used.setdefault(name, unique := object()) is not unique:
            raise misuse(
                f"Step {self._step!r} uses the name {name!r} twice in one pass. In a loop, number it."
            )
        outer = self.current
        call = Call(self, outer, name, kind, self.stored_calls.get(name), self.is_main_flow())
        if call.stored is not None and call.stored.kind != kind:
            self._fail(f"{name!r} is stored as a {call.stored.kind}, but the code now has it as a {kind}.")
        self._add_inner([name], outer)
        self.skipped.discard(name)
        call.handling = self.handled_error()
        call.is_unordered = outer.outer is not None or call.handling is not None
        if not call.is_main:
            self._is_concurrent = True
        elif not call.is_unordered:
            self.last_begun = name
        self.expected.pop(name, None)
        self.errors.on_call_begun(call.handling)
        with self._lock:
            call.answers = {key: value for each in outer.outwards() for key, value in each.pending.items()}
        return call

    def _replayed_error(self, name: str, stored: dict[str, Any]) -> Exception:
        try:
            return self.errors.decode(stored)
        except Exception:
            self._fail(
                f"An earlier pass of step {self._step!r} caught a {stored['type']} from {name!r}, which "
                "cannot be raised again. Import that class at the top of the step's module, and retry."
            )

    def fail_differs(self, recorded: str, instead: str, line: str = "") -> NoReturn:
        """Fails a rerun step whose record has `recorded` where this pass does `instead`."""
        what, line = "Workflow" if self._state.is_workflow else "Step", line or calling_task.user_line()
        self._fail(
            f"{what} {self._step!r} differs from its earlier pass. The record has {recorded}, but this pass "
            f"{instead}{f' ({line})' if line else ''}. {_ADVICE}"
        )

    def _fail(self, problem: str) -> NoReturn:
        self._state.fatal_error = StoredDataMismatch(problem)
        raise self._state.fatal_error


def _describe_stored(name: str, stored: RecordedCall) -> str:
    if type(call := stored.value) is CallState:
        return _describe_step_call(call.own.node.plan.name, call.arguments)
    return f"the {'call' if stored.effect == 'request' else stored.kind} {name!r}"


def _describe_step_call(step: str, arguments: Any) -> str:
    return f"a call of step {step!r}" + (f" with {_excerpt(arguments)}" if arguments else "")


def _excerpt(value: Any) -> str:
    text = json.dumps(codec_metadata.remove(value), ensure_ascii=False)
    return text if len(text) <= _SHOWN_CHARS else f"{text[:_SHOWN_CHARS]}…"
