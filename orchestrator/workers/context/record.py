"""One pass of a step, held against what its earlier passes have stored.

A *call* is a checkpoint, a write, a child or a wait: it is stored under a name, and made once. An *answer* is
something that the step has read, or an error that it has caught. It is stored with the next call.
"""

import asyncio
import json
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

from orchestrator.clock import steady
from orchestrator.events.types import Emission
from orchestrator.rules.commands import Trace
from orchestrator.rules.keys import digest
from orchestrator.rules.lanes import brief
from orchestrator.rules.state import Memo, Task
from orchestrator.running import Asked
from orchestrator.workers.context import caught, flows
from orchestrator.workers.context.outcomes import StoredDataMismatch, causes_of, misuse, wait_behind

_ERROR = "error "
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

    record: "Record"
    outer: "Call | None" = None
    name: str = ""
    kind: str = ""
    memo: Memo | None = None
    # It comes from the step's own thread or task, and not from one beside it.
    is_main: bool = True
    # It is nested, handles an error or is made again after one, so the record's order says nothing of it.
    is_free: bool = False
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

    def trace(self) -> Trace:
        *place, own = [each.done for each in self.outwards()][:0:-1]
        required = not self.is_free and (self.is_main or self.is_wait)
        return Trace(self.answers, [*place, own + 1], required, self.asked)


_innermost: ContextVar[Call | None] = ContextVar("call", default=None)


class Record:
    def __init__(self, task: Task) -> None:
        """Just after the claim's commit, when the task holds only what is stored."""
        self.memos = task.memos.copy() if task.memos else {}
        self.answers = task.answers.copy() if task.answers else {}
        # Where the earlier passes had got to.
        self.latest = next(reversed(self.memos), None)
        # The required calls that this pass has yet to make.
        self.unmet = {name: memo for name, memo in self.memos.items() if memo.required} if self.memos else {}
        # Once this is raised, the pass has failed whatever the step does about it.
        self.fault: BaseException | None = None
        self.main = flows.Caller(None, None)
        self._step = task.node.name
        self._outermost: Call | None = None
        self._used: dict[str, object] = {}
        self._counts: dict[str, int] = {}
        self._errors: dict[str, BaseException] = {}
        self._stored_errors: list[str] = []
        # The latest calls, back to one that the step has named itself.
        self._unnamed: list[str] = []
        self._has_sides = False
        self._lock = threading.Lock()

    @property
    def scope(self) -> Call:
        """A thread that leads a commit may begin another attempt, which then inherits its variables."""
        if (call := _innermost.get()) is not None and call.record is self:
            return call
        with self._lock:
            self._outermost = self._outermost or Call(self)
            return self._outermost

    def is_handling_error(self) -> bool:
        handling = flows.caller().handling
        return handling is not None and handling is not self.main.handling

    def next_name(self, stem: str) -> str:
        """The stem, and how often this pass has used it. A later pass leaves out what is within a call."""
        stem = f"{stem} in {brief(outer)}" if (outer := self.scope.name) else stem
        return f"{stem} {self._count(stem)}"

    @contextmanager
    def numbering(self, stem: str, given: str | None = None) -> Iterator[str]:
        """For a call without a name. One that fails with nothing stored gives its number back."""
        if given is not None:
            yield given
            return
        name = self.next_name(stem)
        try:
            yield name
        except Exception:
            stem, _, number = name.rpartition(" ")
            with self._lock:
                self._counts[stem] -= name not in self.memos and self._counts[stem] == int(number)
            raise
        self._unnamed.append(name)

    @contextmanager
    def calling(self, name: str, kind: str) -> Iterator[Call]:
        """Raises the error that an earlier pass caught here. A call that fails leaves its name free."""
        if self._used.setdefault(name, mine := object()) is not mine:
            raise misuse(
                f"Step {self._step!r} uses the name {name!r} twice in one pass. In a loop, number it."
            )
        outer, began = self.scope, steady()
        call = Call(self, outer, name, kind, self.memos.get(name), flows.caller().flow is self.main.flow)
        if call.memo is not None and call.memo.kind != kind:
            self.stop(f"{name!r} is stored as a {call.memo.kind}, but the code now has it as a {kind}.")
        call.is_free = outer.outer is not None or self.is_handling_error()
        self._has_sides |= not call.is_main
        self.unmet.pop(name, None)
        with self._lock:
            call.answers = {key: value for each in outer.outwards() for key, value in each.pending.items()}
        key = f"{_ERROR}{self._count(_ERROR + name)} of {name}"
        token = _innermost.set(call)
        try:
            if key in self.answers:
                call.is_free = True
                if error := _restore(self.answers[key].value):
                    raise error
            yield call
        except (Exception, asyncio.CancelledError) as error:
            self._errors[key] = error
            if key not in self.answers:
                is_error = isinstance(error, Exception)
                self.note(key, caught.store(error) if is_error else {"after": steady() - began}, outer)  # type: ignore[arg-type]
            if call.memo is None or key in self.answers:
                del self._used[name]
            raise
        finally:
            _innermost.reset(token)
        outer.done += 1

    def named(self) -> None:
        """The step has made a call under a name of its own."""
        self._unnamed.clear()

    def note(self, key: str, value: Any, scope: Call | None = None) -> None:
        scope = scope or self.scope
        with self._lock:
            scope.pending[key] = value

    def stored(self, call: Call, memo: Memo) -> None:
        call.memo = self.memos[call.name] = memo
        with self._lock:
            self._stored_errors += [key for key in call.answers if key.startswith(_ERROR)]
            for scope in call.outwards():
                for key in call.answers.keys() & scope.pending.keys():
                    del scope.pending[key]

    def compare(self, call: Call, asked: Asked) -> None:
        call.asked = digest(asked.now)
        if call.memo is None or call.memo.asked in ("", call.asked):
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
        is_free = self.scope.outer is not None or self.is_handling_error()
        if not is_free and flows.caller().flow is self.main.flow:
            for name, memo in list(self.unmet.items()):
                if memo.outcome or not self._has_sides:
                    self._differs(f"the {memo.kind} {name!r} next", f"has {what}")

    def check_end(self) -> None:
        for name, memo in self.unmet.items():
            self._differs(f"the {memo.kind} {name!r} next", "returns without it")

    def excuse(self, names: Iterable[str]) -> None:
        """This pass need not make those calls."""
        for name in names:
            self.unmet.pop(name, None)

    def forgets(self, error: BaseException) -> list[str]:
        """What belongs to the failure of this pass, so that the next may go another way.

        If no call or wait is behind the error, the step has raised it itself. Any error that it has caught
        since its last wait may then be why, and its last writes may be how it reports that.
        """
        causes, calls = causes_of(error), list(self.memos.values())
        behind = [key for key, each in self._errors.items() if any(each is cause for cause in causes)]
        waited = max((at for at, memo in enumerate(calls) if memo.outcome), default=-1)
        earlier = (key for key, each in self.answers.items() if each.memos > waited)
        recent = [*(key for key in earlier if key.startswith(_ERROR)), *self._stored_errors]
        if behind or any(map(wait_behind, causes)):
            cut = (key for key in recent if isinstance(self._errors.get(key), asyncio.CancelledError))
            return [key for key in behind if key in self.answers or key in recent] + [*cut]
        return [*dict.fromkeys(recent), *self._unnamed]

    def stop(self, problem: str) -> NoReturn:
        self.fault = StoredDataMismatch(problem)
        raise self.fault

    def _differs(self, recorded: str, now: str) -> NoReturn:
        self.stop(
            f"Step {self._step!r} differs from its earlier pass. The record has {recorded}, but this pass "
            f"{now}. {_ADVICE}"
        )

    def _count(self, stem: str) -> int:
        with self._lock:
            number = self._counts[stem] = self._counts.get(stem, 0) + 1
        return number


def _restore(stored: dict[str, Any]) -> Exception | None:
    if "after" not in stored:
        return caught.restore(stored)
    error = CutShort()
    error.after_s = stored["after"]
    return error


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN_CHARS else f"{text[:_SHOWN_CHARS]}…"
