"""This module generates the names under which a step's unnamed `ctx` calls and reads are stored.

A name is a stem (a prefix) and a number, such as "now 2" for the second `ctx.now()`. Each time the step runs
again, it must get the same name for the same call, even if it skips an error handler or runs its concurrent
tasks in another order.
"""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from orchestrator import current_attempt
from orchestrator.rules.checkpoints import ERROR_HANDLER_INFIX
from orchestrator.rules.lanes import shorten
from orchestrator.rules.seeds_and_hashes import digest
from orchestrator.saga import codec_metadata
from orchestrator.worker.context import calling_task, format_1_checkpoints
from orchestrator.worker.context.call_record import Call, CallRecord
from orchestrator.worker.context.function_identity import task_digest

# The suffix of a stem for a call in a `finally` block that an exception is passing through.
FINALLY = f"{ERROR_HANDLER_INFIX} finally"


class _StemCounter:
    """A `_StemCounter` hands out names such as "now 2": a stem (a prefix) and its lowest free number."""

    def __init__(self) -> None:
        # For each stem, all the numbers up to this one are taken.
        self._counts: Counter[str] = Counter()
        self._taken: set[str] = set()
        self._lock = threading.Lock()

    def peek(self, stem: str) -> str:
        with self._lock:
            return f"{stem} {self._lowest(stem)}"

    def take(self, stem: str, preferred: int | None = None) -> str:
        """Reserves and returns the name `stem` plus a number: `preferred` if free, or the lowest free one."""
        with self._lock:
            is_final = preferred is not None and f"{stem} {preferred}" not in self._taken
            self._taken.add(name := f"{stem} {preferred if is_final else self._lowest(stem)}")
        return name

    def release(self, name: str) -> None:
        with self._lock:
            self._taken.discard(name)
            del self._counts[name.rpartition(" ")[0]]

    def _lowest(self, stem: str) -> int:
        while f"{stem} {self._counts[stem] + 1}" in self._taken:
            self._counts[stem] += 1
        return self._counts[stem] + 1


class CallNames:
    """A `CallNames` generates names for the `ctx` calls and reads that a step leaves unnamed.

    It serves one execution of the step. The next execution finds the stored outcomes by the same names.
    """

    def __init__(self, record: CallRecord) -> None:
        # The names under which the step's claims on markers are stored, by the stem of the release that ends
        # each claim. A retry that forgets the release must forget those claims too.
        self.marker_claims: dict[str, list[str]] = {}
        self._record = record
        self._counter = _StemCounter()
        self._task_digests: dict[object, str] = {}

    def handler_suffix(self) -> str:
        """Returns a suffix for a `ctx` call's generated name if it is in an error handler, or else "".

        The suffix numbers a handler's calls separately, because a retry that succeeds does not make them.
        """
        record = self._record
        if (error := record.handled_error()) is None:
            return ""
        if calling_task.is_in_finally(error):
            return FINALLY
        return f"{ERROR_HANDLER_INFIX} {digest(record.last_begun if record.is_main_flow() else '')[:6]}"

    def next_name(self, stem: str) -> str:
        """Returns the next numbered name with the prefix `stem`, such as "now 2" for a second `ctx.now()`."""
        record, stem = self._record, self._scoped(stem)
        flow = None if record.is_main_flow() else calling_task.caller().flow
        if flow is None or not (task := self._task_digests.get(flow) or task_digest(flow)):
            return self._counter.take(stem)
        # Concurrent tasks may reach the same stem in another order in each pass. So the number that a task
        # got is stored as an answer, and the task asks for that number again.
        self._task_digests[flow] = task
        key, earlier_number = self._counter.take(f"turn of {task} at {stem}"), None
        while key in record.answers:
            earlier_number, key = record.answers[key].value, f"{key}'"
        name = self._counter.take(stem, earlier_number)
        if (number := int(name.rpartition(" ")[2])) != earlier_number:
            record.add_answer(key, number)
        return name

    def by_identity(self, label: str, identity: Any) -> str:
        """Returns the name for a call that `identity` tells apart from the concurrent calls of its label."""
        return self._counter.take(self._scoped(f"{shorten(label)} {digest(identity)[:10]}"))

    def for_question(self, arguments: Any) -> str:
        """Returns the name for a question. `arguments` tell it apart from the concurrent ones."""
        suffix = self.handler_suffix()
        own = "" if self._record.is_main_flow() else f" {digest(arguments)[:12]}"
        return self.next_name(f"question{own}{suffix}")

    def for_wait(self, name: str) -> str:
        """Returns the name under which to store a wait that the step calls `name`, numbered if it repeats."""
        record = self._record
        # A pass skips the inside of a stored checkpoint, so a wait in there is always numbered, except that
        # event format 1 stored it under its own name.
        if name not in record.used and (not record.current.name or name in record.stored_calls):
            return name
        return self.next_name(f"{shorten(name)} again{self.handler_suffix()}")

    @contextmanager
    def numbered(
        self,
        stem: str,
        given: str | None = None,
        arguments_digest: str = "",
        suffix: str = "",
        *,
        may_differ: bool = True,
    ) -> Iterator[str]:
        """Yields the name under which to store a `ctx` call: the one `given`, or else a numbered one.

        A call that fails with nothing stored frees its number. A failed attempt may have left a call with
        other arguments under the same number. If `may_differ` is true and the retry need not replay that
        call, the new call gets a different name.
        """
        if given is not None:
            yield given
            return
        record, name = self._record, self.next_name(stem + suffix)
        taken, stored = [name], record.stored_calls.get(name)
        if arguments_digest and stored is None:
            if earlier_name := self._take_earlier_finally_name(stem, arguments_digest, suffix):
                taken.append(name := earlier_name)
        elif arguments_digest and stored is not None and may_differ and stored.forgotten:
            has_failed = record.errors.next_key(name) in record.answers
            if stored.asked not in ("", arguments_digest) and not has_failed:
                taken.append(name := self.next_name(f"{stem}{suffix} instead {arguments_digest[:12]}"))
        in_handler = record.handled_error() is not None
        try:
            yield name
        except Exception:
            if name not in record.used:
                for each in taken:
                    self._counter.release(each)
            raise
        record.errors.on_unnamed_calls([name, *self.marker_claims.pop(stem, ())], in_handler=in_handler)

    @contextmanager
    def numbered_by_arguments(self, stem: str, arguments: Any) -> Iterator[tuple[str, bool, str]]:
        """Yields a name for a `ctx` call, whether its JSON `arguments` must match on a rerun, and their hash.

        Concurrent calls come in any order, so their names include a hash of their arguments. The arguments of
        a call in an error handler need not match, because they may quote the error, and a replayed error has
        less detail than the original.
        """
        arguments_digest, suffix = digest(codec_metadata.only_set(arguments)), self.handler_suffix()
        if not self._record.is_main_flow():
            stem = f"{stem} {arguments_digest[:12]}"
        with self.numbered(stem, arguments_digest=arguments_digest, suffix=suffix) as name:
            yield name, not suffix, arguments_digest

    def repeat_in_sequence(self, stem: str, kind: str, arguments: Any) -> Call | None:
        """Replays a call in the usual case, or returns None. This is a quick `numbered_by_arguments`.

        In that case the function's own code makes a stored call that never failed, with the same arguments.
        """
        record, origin = self._record, calling_task.caller()
        name = self._counter.peek(stem)
        if (stored := record.expected.get(name)) is None or not record.is_plain(origin, name):
            return None
        if (stored.kind, stored.asked) != (kind, digest(codec_metadata.only_set(arguments))):
            return None
        return record.repeat(self._counter.take(stem), stored)

    def _scoped(self, stem: str) -> str:
        """Returns the prefix of a generated name, extended by the name of any enclosing checkpoint.

        A rerun skips the code inside a stored checkpoint, so the calls in there must be numbered separately.
        """
        if outer := self._record.current.name:
            return f"{stem} in {shorten(outer)}"
        # A thread without the step's context variables may or may not be inside a call.
        is_unknown = current_attempt.current.get() is None and not format_1_checkpoints.is_write(
            self._record.stored_calls.get(f"{stem} 1")
        )
        return f"{stem} in a thread" if is_unknown else stem

    def _take_earlier_finally_name(self, stem: str, arguments_digest: str, suffix: str) -> str | None:
        """Returns the other name under which a `ctx` call in a `finally` block was stored earlier, if any.

        Such a call's name has a suffix only when an exception passes through the block, which can vary
        between executions of the step.
        """
        if suffix not in ("", FINALLY):
            return None
        other = self._scoped(stem if suffix else stem + FINALLY)
        stored = self._record.stored_calls.get(self._counter.peek(other))
        return self._counter.take(other) if stored is not None and stored.asked == arguments_digest else None
