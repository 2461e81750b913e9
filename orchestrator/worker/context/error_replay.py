"""This module tracks the errors that a step's `ctx` calls raise, and decides which ones a retry replays.

An error that the step caught is raised again each time the step reruns, so that the step takes the same
branch. An error that failed the attempt is forgotten, with whatever the step did because of it, so that the
retry can succeed.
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
from orchestrator.worker.context.control_flow_exceptions import StoredDataMismatch, causes_of, causing_wait


class CutShort(TimeoutError):
    """This error is raised when a rerun step reaches a `ctx` call that was cancelled in an earlier execution.

    The usual cause of that cancellation is an asyncio timeout.
    """

    # How long the call had run when it was cancelled.
    after_s = 0.0


class CallErrors:
    """A `CallErrors` tracks the `ctx` calls, such as checkpoints, that fail during one execution of a step.

    If the step then fails, it lists the stored calls and errors that a retry must not replay. Each error is
    stored under a key made of the call's name and the number of times that the call has failed.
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
        # The calls with generated names since the latest wait, or the latest call that the step named.
        self._trailing_calls: list[str] = []
        # The calls with generated names that were made in `except` or `finally` blocks.
        self._handler_calls: list[str] = []
        # The reads that only a call in an error handler has stored, each with the error being handled.
        self._handler_reads: dict[str, BaseException] = {}

    def next_key(self, name: str) -> str:
        """Returns the key under which to store the error if the named `ctx` call fails (once more)."""
        return f"{CAUGHT_ERROR_PREFIX}{self._failure_counts.get(name, 0) + 1} of {name}"

    def encode(self, error: BaseException, after_s: float) -> dict[str, Any]:
        """Returns an error as JSON. A cancellation is stored only as `after_s`, the time the call ran."""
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
        """Returns whether a `ctx` call's JSON arguments quote a stored error whose secrets were redacted.

        Such arguments cannot match those of the step's first execution, which quoted the original error.
        """
        return stored_errors.is_quoted(self._redacted_texts, arguments)

    def is_from_call(self, error: BaseException) -> bool:
        """Returns whether a `ctx` call, such as a checkpoint, has raised this error or one that led to it."""
        raised = list(self._raised.values())
        return bool(raised) and any(cause is each for cause in causes_of(error) for each in raised)

    def on_call_failed(self, name: str, key: str, error: BaseException) -> None:
        with self._lock:
            self._raised[key], self._failure_counts[name] = error, self._failure_counts.get(name, 0) + 1
            if not isinstance(error, Conflict | asyncio.CancelledError | CutShort):
                self._unhandled.append(key)

    def on_call_begun(self, handling: BaseException | None) -> None:
        """Marks the error `handling` as dealt with, since the code that caught it has begun a `ctx` call."""
        with self._lock:
            self._unhandled = [key for key in self._unhandled if self._raised[key] is not handling]

    def on_call_stored(self, answer_keys: Iterable[str], handling: BaseException | None) -> None:
        """Notes which of the step's reads were stored by a `ctx` call in an `except` or `finally` block.

        `answer_keys` identifies the reads, and `handling` is the error that the block is handling, if any. If
        that error fails the step, the retry reads those values afresh.
        """
        with self._lock:
            if handling is None:
                self._handler_reads.clear()
            else:
                self._handler_reads |= {key: handling for key in answer_keys if key not in self._raised}

    def on_wait_passed(self) -> None:
        self._unhandled = []

    def on_named_call(self) -> None:
        """Notes that the step has reached a wait, or a `ctx` call that it named itself.

        The writes made before this point no longer count as a report of a failure, so a retry will replay
        them.
        """
        self._trailing_calls.clear()

    def on_unnamed_calls(self, names: Iterable[str], *, in_handler: bool) -> None:
        """Notes finished `ctx` calls that the step did not name, such as writes of shared values.

        If the step fails next, it may have made them to report its failure, so a retry need not repeat them.
        """
        (self._handler_calls if in_handler else self._trailing_calls).extend(names)

    def to_forget(self, error: BaseException, unstored: Container[str], *, is_replaying: bool) -> list[str]:
        """Returns the names of the stored `ctx` calls and reads that a retry after `error` must not replay.

        These led to the failure or came from it. An error that an `except` block has dealt with is still
        replayed. Otherwise a retry could make both the failed call and the call that replaced it.
        `is_replaying` says that the step failed before it reached its last stored call.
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
        """Returns `error`, or a clearer one if the step read an attribute that a replayed error lacks.

        An error that a step has caught is stored without some of its attributes. The clearer error is a
        `StoredDataMismatch`, so the task escalates to an operator, whose retry makes the failed call again.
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
