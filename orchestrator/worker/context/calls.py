"""This module has the stages that every stored call on `ctx` goes through: open it, check it, commit it."""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from orchestrator.aio import current_task
from orchestrator.backoff import Backoff, retry
from orchestrator.clock import steady
from orchestrator.current_attempt import ArgumentsOf, NestedRequest
from orchestrator.engine.step_transaction import retry_unless_frozen
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import LeaseLost, Unreachable
from orchestrator.limits import check_name
from orchestrator.queries.runs import claim_is_current
from orchestrator.rules.checkpoints import StoreCheckpoint
from orchestrator.rules.derived_keys import digest
from orchestrator.rules.state import FORWARD_ROLES, RecordedCall
from orchestrator.rules.state_machine import CallCommand
from orchestrator.rules.tasks import require_may_begin_work
from orchestrator.store.database import LOCK_WAIT_S
from orchestrator.worker.context import call_origin
from orchestrator.worker.context.call_names import CallNames
from orchestrator.worker.context.call_record import Call, CallRecord
from orchestrator.worker.context.outcomes import Suspended, misuse, validating
from orchestrator.worker.context.state import AttemptState

T = TypeVar("T")

# How long a new call waits for the step's other tasks or threads to reach a wait that is already over.
_MAIN_FLOW_CATCH_UP_S = 1.0
_OTHER_FLOW_CATCH_UP_S = 10.0
_CATCH_UP_POLL_S = 0.005
_RECONNECT_PAUSE_S = 0.1


class StepCalls:
    """A `StepCalls` opens, checks and commits the calls that one attempt makes through `ctx`.

    Checkpoints, waits, child runs and fact writes are all built on it.
    """

    def __init__(self, state: AttemptState, record: CallRecord) -> None:
        self.state = state
        self.record = record
        self.names = CallNames(record)

    @contextmanager
    def open(self, name: str, kind: str) -> Iterator[Call]:
        """Yields the named call, whose `stored` is set if an earlier pass has made it."""
        self.require_pass_active(name)
        with validating():
            check_name(name, "The name of a checkpoint, child or wait")
        with self.record.open_call(name, kind) as call:
            yield call

    def answer(
        self,
        stem: str,
        get: Callable[[], T],
        store: Callable[[T], Any] = lambda value: value,
        load: Callable[[Any], T] = lambda stored: stored,
    ) -> T:
        """Returns the value that an earlier pass read here, or else calls `get` and keeps its value."""
        key = self.names.next_name(stem + self.names.handler_suffix())
        if key in self.record.answers:
            return load(self.record.answers[key].value)
        self.record.add_answer(key, store(value := get()))
        return value

    @contextmanager
    def nested_request(
        self, stem: str, arguments: Any, arguments_of: ArgumentsOf, *, in_session: bool
    ) -> Iterator[NestedRequest | None]:
        """Wraps a start or a signal that the step makes, and yields the token that makes it happen once.

        The request may go to another database. It is stored first, with the answers that led to it, so that
        a later pass makes the same request. Nothing is stored if the request is `in_session`, because the
        caller's session may hold the database's write lock.
        """
        state, record, claim = self.state, self.record, self.state.claim
        if state.has_reported or record.current.in_transaction:
            yield None
            return
        with self.names.numbered_by_arguments(stem, arguments) as (name, must_match):
            request = NestedRequest(digest(claim.idempotency_key, name), claim.state.created_us)
            if in_session:
                if state.wait is not None:
                    raise Suspended
                arguments_of(request)
                yield request
                return
            with self.open(name, "checkpoint") as call:
                stored = call.stored
                record.check_arguments(call, arguments_of(request), must_match=must_match)
                # A pass that reached a later call had finished this one, unless it had caught its error.
                is_done = bool(stored and stored.required and record.expected and not call.has_failed)
                if stored is None:
                    self.check_order(call)
                    trace = call.trace()
                    command = StoreCheckpoint(claim.task.id, claim.fence, name, None, (), trace, "request")
                    self.store(call, command, has_happened=False)
                elif not is_done:
                    # The pass that stored the request may have ended before making it.
                    self.require_not_cancelled()
                yield request._replace(is_repeat=stored is not None, is_done=is_done)

    async def run_shielded(self, work: Callable[[], Awaitable[T]]) -> T:
        """Awaits `work`, and lets it finish even if it is cancelled because the step has begun to wait.

        A wait raises, so a task group cancels the step's other tasks. The next pass would repeat their work.
        """
        state = self.state
        return await call_origin.run_shielded(
            work, state.in_flight, lambda: state.wait is not None and not state.cancelled
        )

    def require_pass_active(self, name: str) -> None:
        """Raises if the pass has failed or begun to wait, or if the caller is inside `ctx.transaction`."""
        if self.state.fatal_error is not None:
            raise self.state.fatal_error
        if self.state.wait is not None:
            raise Suspended
        self.require_no_transaction(name)

    def require_no_transaction(self, name: str) -> None:
        if self.record.current.in_transaction:
            raise misuse(f"{name!r} is asked for inside a transaction, which can only use its session.")

    def require_effects_allowed(self, method: str) -> None:
        """Raises if the task is a preparation or a fallback, whose effects no compensation would reverse."""
        if self.state.claim.task.role in ("prepare", "fallback"):
            raise misuse(f"A preparation and a fallback are never undone, so they cannot use ctx.{method}.")

    def require_not_cancelled(self) -> None:
        """Raises `LeaseLost` if the claim is lost, or if the run's undo forbids the task to begin new work.

        This asks the database, because the worker learns of a cancel only at its next poll.
        """
        claim, database = self.state.claim, self.state.services.config.engine.database
        is_current = partial(
            claim_is_current,
            stream=claim.stream,
            task=claim.task.id,
            fence=claim.fence,
            stops=claim.task.role in FORWARD_ROLES,
        )
        if not _retry_while_unreachable(partial(database.read, is_current)):
            self.commit(self._check_not_cancelled)

    def check_order(self, call: Call) -> None:
        """Stops the pass if a new call comes before a stored one, after letting concurrent calls catch up.

        A concurrent call on the event loop is not checked, because it cannot block to wait for the others.
        """
        if not call.is_main:
            if current_task() is not None:
                return
            for pause_s in self.catch_up_pauses(call):
                time.sleep(pause_s)
        self.record.check_new_call(call)

    def catch_up_pauses(self, call: Call) -> Iterator[float]:
        """Yields short pauses, for a limited time, until the pass has reached every wait that is over."""
        until = steady() + (_MAIN_FLOW_CATCH_UP_S if call.is_main else _OTHER_FLOW_CATCH_UP_S)
        while not call.is_unordered and self.record.expects_finished_wait() and steady() < until:
            yield _CATCH_UP_POLL_S

    def store(self, call: Call, command: CallCommand, *, has_happened: bool = True) -> RecordedCall:
        """Commits the command that stores a call. If its effect `has_happened`, a cancel does not stop it."""

        def write(transaction: Transaction) -> RecordedCall:
            stream = transaction.get(self.state.claim.stream)
            task = stream.state.tasks[command.task]
            if not has_happened and command.name not in (task.calls or ()):
                self._check_not_cancelled(transaction)
            transaction.execute(stream, command, self.state.services.worker_name)
            return (task.calls or {})[command.name]

        self.record.mark_stored(call, stored := self.commit(write))
        return stored

    def commit(self, work: Callable[[Transaction], T]) -> T:
        """Runs `work` in a group commit and returns its value, waiting out a restart of PostgreSQL."""
        engine, may_run_again = self.state.services.config.engine, self.state.claim.may_run_again
        try_once = partial(engine.commit, work, lock_wait_s=0)
        with self.cancel_on_lease_loss():
            return _retry_while_unreachable(
                partial(retry_unless_frozen, try_once, engine.database, may_run_again=may_run_again)
            )

    @contextmanager
    def cancel_on_lease_loss(self) -> Iterator[None]:
        """Sets `ctx.cancelled` if the block raises `LeaseLost`."""
        try:
            yield
        except LeaseLost:
            self.state.cancelled = True
            raise

    def _check_not_cancelled(self, transaction: Transaction) -> None:
        claim = self.state.claim
        run = transaction.get(claim.stream).state
        require_may_begin_work(run, run.tasks[claim.task.id], claim.fence, transaction.now_us)


def _retry_while_unreachable(work: Callable[[], T]) -> T:
    """Retries `work` while the database is unreachable, since the step's work so far may have been costly."""
    backoff = Backoff(LOCK_WAIT_S, shortest_s=_RECONNECT_PAUSE_S, longest_s=_RECONNECT_PAUSE_S)
    return retry(work, Unreachable, backoff)
