"""This module tracks the errors that a step's calls raise, and decides which ones a retry replays.

An error that the step caught is replayed, so that a later pass takes the same branch. An error that failed
the attempt is forgotten, with whatever the step did because of it, so that the retry can succeed.
"""

import asyncio
import threading
from collections.abc import Container, Iterable, Mapping
from typing import Any

from orchestrator.errors import Conflict
from orchestrator.observability.error_text import Redactor
from orchestrator.rules.checkpoints import CAUGHT_ERROR_PREFIX, SAME_PATH_PREFIX
from orchestrator.rules.state import RecordedAnswer
from orchestrator.worker.context import stored_errors
from orchestrator.worker.context.outcomes import StoredDataMismatch, causes_of, causing_wait


class CutShort(TimeoutError):
    """This error replays the cancellation, usually by an asyncio timeout, of a call in an earlier pass."""

    # How long the call had run when it was cancelled.
    after_s = 0.0


class CallErrors:
    """A `CallErrors` tracks one pass's failed calls, and lists what a retry should forget if the pass fails.

    Each error is stored as an answer, under a key made of the call's name and the number of its failure.
    """

    def __init__(self, step: str, answers: Mapping[str, RecordedAnswer], redactor: Redactor) -> None:
        self._step = step
        self._answers = answers
        self._redactor = redactor
        self._lock = threading.Lock()
        self._failure_counts: dict[str, int] = {}
        # The errors that calls have raised in this pass, by key.
        self._raised: dict[str, BaseException] = {}
        # The beginnings of the texts in replayed errors that differ from the originals through redaction.
        self._redacted_texts: list[str] = []
        # The keys of the errors, since the latest wait, for which no handler has made a call.
        self._unhandled: list[str] = []
        # The calls with generated names that came after the latest wait or call that the step named itself.
        self._trailing_calls: list[str] = []
        # The calls with generated names that were made in `except` or `finally` blocks.
        self._handler_calls: list[str] = []
        # The answers that only a handler's call has stored, each with the error that was being handled.
        self._handler_reads: dict[str, BaseException] = {}

    def next_key(self, name: str) -> str:
        """Returns the key under which the next failure of the named call is stored."""
        return f"{CAUGHT_ERROR_PREFIX}{self._failure_counts.get(name, 0) + 1} of {name}"

    def encode(self, error: BaseException, after_s: float) -> dict[str, Any]:
        """Returns an error as JSON. Of a cancellation, only how long the call had run is kept."""
        if isinstance(error, Exception):
            return stored_errors.store(error, self._redactor)
        return {"after": after_s}

    def decode(self, stored: dict[str, Any]) -> Exception:
        """Rebuilds an error that `encode` stored. Raises any exception if that is not possible."""
        if "after" in stored:
            error = CutShort()
            error.after_s = stored["after"]
            return error
        self._redacted_texts += stored.get("redacted", ())
        return stored_errors.restore(stored)

    def is_quoted_in(self, arguments: Any) -> bool:
        """Returns whether a call's JSON arguments contain redacted text from a replayed error."""
        return stored_errors.is_quoted(self._redacted_texts, arguments)

    def on_call_failed(self, name: str, key: str, error: BaseException) -> None:
        with self._lock:
            self._raised[key], self._failure_counts[name] = error, self._failure_counts.get(name, 0) + 1
            if not isinstance(error, Conflict | asyncio.CancelledError | CutShort):
                self._unhandled.append(key)

    def on_call_begun(self, handling: BaseException | None) -> None:
        """Counts the error that the calling code is `handling` as handled, since it has led to a call."""
        with self._lock:
            self._unhandled = [key for key in self._unhandled if self._raised[key] is not handling]

    def on_call_stored(self, answer_keys: Iterable[str], handling: BaseException | None) -> None:
        """Notes which answers were stored with a call, and the error that the caller was `handling`."""
        with self._lock:
            if handling is None:
                self._handler_reads.clear()
            else:
                self._handler_reads |= {key: handling for key in answer_keys if key not in self._raised}

    def on_wait_passed(self) -> None:
        self._unhandled = []

    def on_named_call(self) -> None:
        """Notes a wait, or a call that the step named itself. A retry keeps the calls made before it."""
        self._trailing_calls.clear()

    def on_unnamed_calls(self, names: Iterable[str], *, in_handler: bool) -> None:
        """Notes finished calls with generated names, which may be how the step reports a failure."""
        (self._handler_calls if in_handler else self._trailing_calls).extend(names)

    def to_forget(self, error: BaseException, unstored: Container[str], *, is_replaying: bool) -> list[str]:
        """Returns the calls and answers that belong to the failure `error`, which a retry may do differently.

        An error that a handler has dealt with is kept. Otherwise a retry could make both the failed call and
        the call that replaced it. `is_replaying` says that the pass had not reached the last stored call.
        """
        causes = causes_of(error)
        may_have_cancelled = any(
            isinstance(cause, BaseExceptionGroup | asyncio.CancelledError) for cause in causes
        )
        failed_calls = [
            key
            for key, raised in self._raised.items()
            if any(raised is cause for cause in causes)
            or (may_have_cancelled and isinstance(raised, asyncio.CancelledError))
        ]
        reads = [key for key, handled in self._handler_reads.items() if any(handled is c for c in causes)]
        if failed_calls or is_replaying or any(map(causing_wait, causes)):
            return [*(key for key in failed_calls if key not in unstored), *reads, *self._handler_calls]
        # The step raised the error itself. Its last writes may be how it reported the failure, and the
        # calls that failed may be the reason for it.
        again = [SAME_PATH_PREFIX + key for key in self._unhandled if key not in unstored]
        return [*again, *reads, *self._trailing_calls, *self._handler_calls]

    def explain(self, error: BaseException) -> BaseException:
        """Returns `error`, or a `StoredDataMismatch` if it came from reading what a replayed error lacks.

        The task then escalates, and an operator's retry makes the failed call again.
        """
        replayed = [raised for key, raised in self._raised.items() if key in self._answers]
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
