"""One pass of a step, held against what its earlier passes have stored.

A *call* is a checkpoint, a write, a child or a wait: it is stored under a name, and made once. An *answer* is
something that the step has read, or an error that it has caught. It is stored with the next call.

MERGED: Names for the calls and answers that a step does not name: a stem, and a number.
"""

import asyncio
import json
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

from orchestrator import current_attempt
from orchestrator.clock import steady
from orchestrator.current_attempt import CallArguments
from orchestrator.errors import Conflict
from orchestrator.events.types import Emission
from orchestrator.observability.error_text import Redactor
from orchestrator.rules.checkpoints import AGAIN, ERROR, ON_ERROR
from orchestrator.rules.commands import CallTrace
from orchestrator.rules.derived_keys import digest
from orchestrator.rules.lanes import brief
from orchestrator.rules.state import Memo, TaskState
from orchestrator.saga import codec_metadata
from orchestrator.worker.context import call_origin, format_1, stored_errors
from orchestrator.worker.context.function_identity import label_of
from orchestrator.worker.context.outcomes import StoredDataMismatch, causes_of, misuse, wait_behind


class Names:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._taken: set[str] = set()
        self._lock = threading.Lock()

    def peek(self, stem: str) -> str:
        with self._lock:
            return f"{stem} {self._lowest(stem)}"

    def take(self, stem: str, wanted: int | None = None) -> str:
        """With the number that is `wanted` if that is free, and otherwise with the lowest."""
        with self._lock:
            is_free = wanted is not None and f"{stem} {wanted}" not in self._taken
            self._taken.add(name := f"{stem} {wanted if is_free else self._lowest(stem)}")
        return name

    def give_back(self, name: str) -> None:
        with self._lock:
            self._taken.discard(name)
            del self._counts[name.rpartition(" ")[0]]

    def _lowest(self, stem: str) -> int:
        while f"{stem} {self._counts[stem] + 1}" in self._taken:
            self._counts[stem] += 1
        return self._counts[stem] + 1


FINALLY = f"{ON_ERROR} finally"
_SHOWN_CHARS = 300
_ADVICE = (
    "If the code has changed, deploy the old code and retry. If it depends on the time, on chance or on "
    "outside data, get that through ctx.now() or a checkpoint."
)


class CutShort(TimeoutError):
    """In place of the cancel, mostly an asyncio timeout's, that ended this call in an earlier pass."""

    after_s = 0.0


@dataclass(slots=True, eq=False)
class Call:
    """A call under way. The step itself is the outermost, and has no `outer`."""

    record: "CallRecord"
    outer: "Call | None" = None
    name: str = ""
    kind: str = ""
    memo: Memo | None = None
    # It comes from the step's own thread or task, and not from one beside it.
    is_main: bool = True
    # It is nested or handles an error, so the record's order says nothing of it.
    is_free: bool = False
    handling: BaseException | None = None
    # An earlier pass went on after this call had failed.
    has_failed: bool = False
    in_transaction: bool = False
    asked: str = ""
    # The answers that were not stored when it began, and those that were got inside it.
    answers: dict[str, Any] = field(default_factory=dict)
    pending: dict[str, Any] = field(default_factory=dict)
    emitted: list[Emission] = field(default_factory=list)
    done: int = 0

    @property
    def is_wait(self) -> bool:
        return self.kind not in ("checkpoint", "child")

    def outwards(self) -> "Iterator[Call]":
        call: Call | None = self
        while call is not None:
            yield call
            call = call.outer

    def trace(self) -> CallTrace:
        *place, own = [each.done for each in self.outwards()][:0:-1]
        required = not self.is_free and (self.is_main or self.is_wait)
        return CallTrace(self.answers, [*place, own + 1], required, self.asked)


_innermost: ContextVar[Call | None] = ContextVar("call", default=None)


class CallRecord:
    def __init__(self, task: TaskState, redactor: Redactor) -> None:
        """Just after the claim's commit, when the task holds only what is stored."""
        self.memos = task.memos.copy() if task.memos else {}
        self.answers = task.answers.copy() if task.answers else {}
        # Where the earlier passes had got to.
        self.latest = next(reversed(self.memos), None)
        # The required calls that this pass has yet to make.
        self.unmet = {name: memo for name, memo in self.memos.items() if memo.required} if self.memos else {}
        # Once this is raised, the pass has failed whatever the step does about it.
        self.fault: BaseException | None = None
        self.main = call_origin.CallOrigin(None, None)
        self._step = task.node.name
        self._redactor = redactor
        # The texts of replayed errors, where they are not as the first pass had them.
        self._redacted: list[str] = []
        self._outermost: Call | None = None
        self.used: dict[str, object] = {}
        self._names: Names | None = None
        self._labels: dict[object, str] = {}
        self._failures: dict[str, int] = {}
        self._errors: dict[str, BaseException] = {}
        # What a failure of this pass would make the next forget. The calls since the latest that the step
        # has named itself, and those of its handlers:
        self._latest: list[str] = []
        self._handled: list[str] = []
        # The errors since the latest wait for which no handler has made a call:
        self._open_errors: list[str] = []
        # The reads that only the handler of this error has stored:
        self._handled_reads: dict[str, BaseException] = {}
        # The answers to its claims on markers, by the stem of the release that ends each:
        self.claims: dict[str, list[str]] = {}
        self._has_sides = False
        # The latest call that the step's own flow has begun outside a handler.
        self._last_begun = ""
        self._lock = threading.Lock()

    @property
    def scope(self) -> Call:
        """The attempts of a `run` that a step calls inherit that step's variables."""
        if (call := _innermost.get()) is not None and call.record is self:
            return call
        with self._lock:
            self._outermost = self._outermost or Call(self)
            return self._outermost

    @property
    def names(self) -> Names:
        with self._lock:
            self._names = self._names or Names()
            return self._names

    def handling(self) -> BaseException | None:
        """The error that the calling code handles, in an `except` or a `finally` block."""
        error = call_origin.caller().handling
        return None if error is self.main.handling else error

    def is_main(self) -> bool:
        return call_origin.caller().flow is self.main.flow

    def path(self) -> str:
        """What a handler does is counted apart, since a retry that succeeds leaves it out."""
        if (error := self.handling()) is None:
            return ""
        if call_origin.is_in_finally(error):
            return FINALLY
        return f"{ON_ERROR} {digest(self._last_begun if self.is_main() else '')[:6]}"

    def next_name(self, stem: str) -> str:
        """The stem, and how often this pass has used it."""
        stem, flow = self._scoped(stem), call_origin.caller().flow
        if flow is self.main.flow or not (label := self._labels.get(flow) or label_of(flow)):
            return self.names.take(stem)
        # Like calls that run side by side may come in another order, so each task looks for its own.
        self._labels[flow], turn, own = label, self.names.take(f"turn of {label} at {stem}"), None
        while turn in self.answers:
            own, turn = self.answers[turn].value, f"{turn}'"
        name = self.names.take(stem, own)
        if (number := int(name.rpartition(" ")[2])) != own:
            self.note(turn, number)
        return name

    @contextmanager
    def numbering(
        self, stem: str, given: str | None = None, asked: str = "", path: str = "", *, may_differ: bool = True
    ) -> Iterator[str]:
        """For a call without a name. One that fails with nothing stored gives its number back.

        If it `may_differ`, one that has not `asked` the same as a forgotten call is another call.
        """
        if given is not None:
            yield given
            return
        names = [self.next_name(stem + path)]
        memo, has_failed = self.memos.get(names[0]), self._error_key(names[0]) in self.answers
        if memo is None and asked and (twin := self._twin(stem, asked, path)):
            names.append(twin)
        elif (
            may_differ
            and memo
            and memo.forgotten
            and asked
            and memo.asked not in ("", asked)
            and not has_failed
        ):
            names.append(self.next_name(f"{stem}{path} instead {asked[:12]}"))
        is_handling = self.handling() is not None
        try:
            yield names[-1]
        except Exception:
            for name in () if names[-1] in self.used else names:
                self.names.give_back(name)
            raise
        (self._handled if is_handling else self._latest).extend([names[-1], *self.claims.pop(stem, ())])

    def _scoped(self, stem: str) -> str:
        """A later pass leaves out what is within a call, so that is counted apart."""
        if outer := self.scope.name:
            return f"{stem} in {brief(outer)}"
        # Without the step's variables, there is no telling whether it is within a call.
        is_apart = current_attempt.current.get() is None and not format_1.is_write(
            self.memos.get(f"{stem} 1")
        )
        return f"{stem} in a thread" if is_apart else stem

    def _twin(self, stem: str, asked: str, path: str) -> str | None:
        """The same call of a `finally` block, as an earlier pass made it with an error or without."""
        if path not in ("", FINALLY):
            return None
        other = self._scoped(stem if path else stem + FINALLY)
        memo = self.memos.get(self.names.peek(other))
        return self.names.take(other) if memo is not None and memo.asked == asked else None

    @contextmanager
    def calling(self, name: str, kind: str) -> Iterator[Call]:
        """Raises the error that an earlier pass caught here. A call that fails leaves its name free."""
        if self.used.setdefault(name, mine := object()) is not mine:
            how = "give each wait its own name=" if kind == "signal" else "number it"
            raise misuse(f"Step {self._step!r} uses the name {name!r} twice in one pass. In a loop, {how}.")
        outer, began, handling = self.scope, steady(), self.handling()
        call = Call(self, outer, name, kind, self.memos.get(name), self.is_main())
        if call.memo is not None and call.memo.kind != kind:
            self.stop(f"{name!r} is stored as a {call.memo.kind}, but the code now has it as a {kind}.")
        call.is_free = outer.outer is not None or handling is not None
        self._has_sides |= not call.is_main
        if call.is_main and not call.is_free:
            self._last_begun = name
        self.unmet.pop(name, None)
        with self._lock:
            call.handling = handling
            self._open_errors = [key for key in self._open_errors if self._errors[key] is not handling]
            call.answers = {key: value for each in outer.outwards() for key, value in each.pending.items()}
        key = self._error_key(name)
        is_replayed = key in self.answers and self.answers[key].value is not None
        call.has_failed = key in self.answers
        if call.has_failed and not is_replayed and call.is_main and not call.is_free:
            self.check_place(key, f"the {kind} {name!r}")
        call.is_free |= call.has_failed
        token = _innermost.set(call)
        try:
            if is_replayed:
                raise self._restored(key, name)
            yield call
        except (Exception, asyncio.CancelledError) as error:
            self._errors[key], self._failures[name] = error, self._failures.get(name, 0) + 1
            self._open_errors += (
                [] if isinstance(error, Conflict | asyncio.CancelledError | CutShort) else [key]
            )
            if is_replayed:
                stored = self.answers[key].value
            else:
                stored = (
                    stored_errors.store(error, self._redactor)
                    if isinstance(error, Exception)
                    else {"after": steady() - began}
                )
                self.note(key, stored := stored | {"kept_name": call.memo is not None}, outer)
            if not stored["kept_name"]:
                del self.used[name]
            raise
        finally:
            _innermost.reset(token)
        outer.done += 1
        if call.is_wait:
            self._open_errors = []

    def named(self) -> None:
        """The step has made a call under a name of its own, or a wait."""
        self._latest.clear()

    def note(self, key: str, value: Any, scope: Call | None = None) -> None:
        scope = scope or self.scope
        with self._lock:
            scope.pending[key] = value

    def stored(self, call: Call, memo: Memo) -> None:
        call.memo = self.memos[call.name] = memo
        with self._lock:
            if call.handling is None:
                self._handled_reads.clear()
            else:
                self._handled_reads |= {key: call.handling for key in call.answers if key not in self._errors}
            for scope in call.outwards():
                for key in call.answers.keys() & scope.pending.keys():
                    del scope.pending[key]

    def compare(self, call: Call, asked: CallArguments, *, strictly: bool = True) -> None:
        call.asked = digest(codec_metadata.only_set(asked.now))
        if not strictly or call.memo is None or call.memo.asked in ("", call.asked):
            return
        if stored_errors.is_quoted(self._redacted, asked.now):
            return
        earlier = asked.earlier and asked.earlier()
        if earlier is None or asked.same is None or not asked.same(earlier):
            before = "other arguments" if earlier is None else _shown(earlier)
            self._differs(f"{call.name!r} with {before}", f"has it with {_shown(asked.now)}")

    def awaits_wait(self) -> bool:
        return any(memo.outcome for memo in list(self.unmet.values()))

    def check_order(self, call: Call) -> None:
        """Before a new call. Calls that run side by side come in any order, but never pass a wait."""
        if not self.unmet or call.is_free:
            return
        is_strict = call.is_main and (call.is_wait or not self._has_sides)
        for name, memo in list(self.unmet.items()):
            if is_strict or memo.outcome:
                self._differs(f"the {memo.kind} {name!r} next", f"has the {call.kind} {call.name!r}")

    def check_effect(self, what: str) -> None:
        """Before an answer that has an effect. An earlier pass would have stored it with its next call."""
        is_free = self.scope.outer is not None or self.handling() is not None
        if not is_free and self.is_main():
            for name, memo in list(self.unmet.items()):
                if memo.outcome or not self._has_sides:
                    self._differs(f"the {memo.kind} {name!r} next", f"has {what}")

    def check_place(self, key: str, what: str) -> None:
        """Before a call that had failed is made again. What was stored before it must have come first."""
        if self.unmet and not self._has_sides:
            for name in list(self.memos)[: self.answers[key].memos]:
                if name in self.unmet and name not in self.used:
                    self._differs(f"the {self.unmet[name].kind} {name!r} next", f"has {what}")

    def check_end(self) -> None:
        for name, memo in self.unmet.items():
            self._differs(f"the {memo.kind} {name!r} next", "returns without it")

    def excuse(self, names: Iterable[str]) -> None:
        """This pass need not make those calls."""
        for name in names:
            self.unmet.pop(name, None)

    def forgets(self, error: BaseException) -> list[str]:
        """What belongs to the failure of this pass, so that the next may go another way.

        An error that a handler has dealt with stays, or a retry could do both the call and its fallback.
        """
        causes = causes_of(error)
        cancels = any(isinstance(cause, BaseExceptionGroup | asyncio.CancelledError) for cause in causes)
        behind = [
            key
            for key, each in self._errors.items()
            if any(each is cause for cause in causes)
            or (cancels and isinstance(each, asyncio.CancelledError))
        ]
        reads = [
            key for key, handled in self._handled_reads.items() if any(handled is each for each in causes)
        ]
        unstored = {key for scope in self.scope.outwards() for key in scope.pending}
        # A pass that fails on its way back has not reached the end of the record.
        if behind or self.unmet or any(map(wait_behind, causes)):
            return [*(key for key in behind if key not in unstored), *reads, *self._handled]
        # The step has raised it itself. Its last writes may be how it reports that, and failed calls why.
        again = [AGAIN + key for key in self._open_errors if key not in unstored]
        return [*again, *reads, *self._latest, *self._handled]

    def explains(self, error: BaseException) -> BaseException:
        """A handler that needs more of an error than was stored is for a person, whose retry calls anew."""
        replayed = [each for key, each in self._errors.items() if key in self.answers]
        if isinstance(error, AttributeError) and (
            isinstance(error.obj, stored_errors.StoredResponse) or any(error.obj is each for each in replayed)
        ):
            mismatch = StoredDataMismatch(
                f"Step {self._step!r} asks for {error.name!r} of an error that an earlier pass caught, and "
                "that was not stored. Catch the error inside the checkpoint's function. A retry makes the "
                "call again."
            )
            mismatch.__cause__ = error
            return mismatch
        return error

    def _restored(self, key: str, name: str) -> Exception:
        if "after" in (stored := self.answers[key].value):
            error = CutShort()
            error.after_s = stored["after"]
            return error
        self._redacted += stored.get("redacted", ())
        try:
            return stored_errors.restore(stored)
        except Exception:
            self.stop(
                f"An earlier pass of step {self._step!r} caught a {stored['type']} from {name!r}, which "
                "cannot be raised again. Import that class at the top of the step's module, and retry."
            )

    def stop(self, problem: str) -> NoReturn:
        self.fault = StoredDataMismatch(problem)
        raise self.fault

    def _differs(self, recorded: str, now: str) -> NoReturn:
        self.stop(
            f"Step {self._step!r} differs from its earlier pass. The record has {recorded}, but this pass "
            f"{now}. {_ADVICE}"
        )

    def _error_key(self, name: str) -> str:
        """Of the next call of that name."""
        return f"{ERROR}{self._failures.get(name, 0) + 1} of {name}"


def _shown(value: Any) -> str:
    text = json.dumps(codec_metadata.remove(value), ensure_ascii=False)
    return text if len(text) <= _SHOWN_CHARS else f"{text[:_SHOWN_CHARS]}…"
