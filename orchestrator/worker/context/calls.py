"""This module has the logic common to the `ctx` calls whose outcomes are stored, such as checkpoints.

Each call is looked up among those that the step stored earlier, checked against their order, and committed.
"""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from orchestrator.async_wrappers import current_task, is_on_event_loop, off_event_loop
from orchestrator.backoff import Backoff, retry
from orchestrator.clock import steady
from orchestrator.current_attempt import ArgumentsOf, NestedRequest
from orchestrator.engine.step_transaction import retry_unless_frozen
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import LeaseLost, Unreachable
from orchestrator.limits import check_name
from orchestrator.queries.runs import claim_is_current
from orchestrator.rules.checkpoints import StoreCheckpoint
from orchestrator.rules.chunks import WriteChunks
from orchestrator.rules.seeds_and_hashes import digest
from orchestrator.rules.state import RecordedCall
from orchestrator.rules.state_machine import CallCommand
from orchestrator.rules.tasks import holds_claim, must_stop, require_may_begin_work
from orchestrator.store.database import LOCK_WAIT_S
from orchestrator.worker.context import calling_task
from orchestrator.worker.context.call_names import CallNames
from orchestrator.worker.context.call_record import Call, CallRecord
from orchestrator.worker.context.control_flow_exceptions import Suspended, misuse, validating
from orchestrator.worker.context.state import AttemptState
from orchestrator.worker.context.suspension import Suspension
from orchestrator.worker.context.unawaited_calls import UnawaitedCalls

T = TypeVar("T")

# How long a new call waits for the step's other tasks or threads to reach a wait that is already over.
_MAIN_FLOW_CATCH_UP_S = 1.0
_OTHER_FLOW_CATCH_UP_S = 10.0
_CATCH_UP_POLL_S = 0.005
_RECONNECT_PAUSE_S = 0.1
# A check of the claim takes about this long, so a newer one would not be much more current.
_STILL_ALLOWED_S = 0.01

# While an asyncio task awaits a blocking method, this collects the names of that method's calls and reads.
recorded_names: ContextVar[list[str] | None] = ContextVar("recorded_names", default=None)


class StepCalls:
    """A `StepCalls` stores the outcomes of an attempt's `ctx` calls, and finds those stored before.

    Checkpoints, waits, child runs and writes of shared facts are all built on it.
    """

    def __init__(self, state: AttemptState, record: CallRecord) -> None:
        self.state = state
        self.record = record
        self.names = CallNames(record)
        self.suspension = Suspension(state, record)
        self.unawaited = UnawaitedCalls()
        self._allowed_at = 0.0
        # How many asyncio tasks are in `run_shielded`, even if their work has already ended.
        self.shielded = 0

    @contextmanager
    def open(self, name: str, kind: str) -> Iterator[Call]:
        """Begins the named `ctx` call and yields it. Its `stored` has any outcome that is already stored."""
        if kind in ("checkpoint", "child") and current_task() is None:
            self.suspension.confirm()
        self.require_pass_active(name)
        with validating():
            check_name(name, "The name of a checkpoint, child or wait")
        self.note_name(name)
        with self.record.open_call(name, kind) as call:
            yield call

    def note_name(self, name: str) -> None:
        """Has the async method that is running return in its turn among the function's concurrent calls."""
        # A later pass skips what is inside a stored call.
        if (names := recorded_names.get()) is not None and self.record.current.outer is None:
            names.append(name)

    def answer(
        self,
        stem: str,
        get: Callable[[], T],
        store: Callable[[T], Any] = lambda value: value,
        load: Callable[[Any], T] = lambda stored: stored,
    ) -> T:
        """Returns a value, such as the time, that must be the same each time the step runs again.

        The first execution calls `get`, and the value is stored with the step's next checkpoint or other
        `ctx` call.
        """
        key = self.names.next_name(stem + self.names.handler_suffix())
        self.note_name(key)
        if key in self.record.answers:
            return load(self.record.answers[key].value)
        self.record.add_answer(key, store(value := get()))
        return value

    @contextmanager
    def nested_request(
        self, stem: str, arguments: Any, arguments_of: ArgumentsOf, *, in_session: bool
    ) -> Iterator[NestedRequest | None]:
        """Wraps a step's request to start or signal a run, and yields an idempotency token for it.

        The request may go to another database. It is stored first, with the values that the step read before
        it, so that a rerun of the step makes the same request. Nothing is stored if the request is made in
        the user's own database session (`in_session`), because that session may hold the database's write
        lock.
        """
        state, record, claim = self.state, self.record, self.state.claim
        if state.has_reported or record.current.in_transaction:
            yield None
            return
        with self.names.numbered_by_arguments(stem, arguments) as (name, must_match, _):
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

    async def run_shielded(self, work: Callable[[], Awaitable[T]], *, always: bool = False) -> T:
        """Awaits `work`, and lets it finish even if it is cancelled because the step has begun to wait.

        A wait raises an exception, so an asyncio task group cancels the step's other tasks. If their work
        were cut short, it would not be stored, and the step would repeat it after the wait. With `always`,
        the work finishes whatever has cancelled it.
        """
        state = self.state
        self.shielded += 1
        try:
            return await calling_task.run_shielded(
                work, state.in_flight, lambda: (always or state.wait is not None) and not state.cancelled
            )
        finally:
            self.shielded -= 1

    def require_pass_active(self, name: str) -> None:
        """Raises if the step may not make a `ctx` call now.

        That is so after a fatal error, once the step has begun to wait, and inside `ctx.transaction`.
        """
        if self.state.fatal_error is not None:
            raise self.state.fatal_error
        if self.state.wait is not None:
            raise Suspended
        self.record.scopes.refuse_if_failed()
        self.require_no_transaction(name)

    def require_no_transaction(self, name: str) -> None:
        if self.record.current.in_transaction:
            raise misuse(f"{name!r} is asked for inside a transaction, which can only use its session.")

    def require_effects_allowed(self, action: str) -> None:
        """Raises if the task must have no side effects, because no compensation would reverse them.

        That applies to a fallback, and to a task that evaluates a step's `when`, `each`, `key` or `affinity`.
        """
        if self.state.claim.task.role in ("prepare", "fallback"):
            raise misuse(f"A preparation and a fallback are never undone, so they cannot {action}.")

    def require_not_cancelled(self) -> None:
        """Raises `LeaseLost` if the claim is lost, or if the run's undo forbids the task to begin new work.

        This asks the database, because the worker learns of a cancel only at its next poll.
        """
        self.suspension.confirm()
        claim, database = self.state.claim, self.state.services.config.engine.database
        is_current = partial(
            claim_is_current,
            stream=claim.stream,
            task=claim.task.id,
            fence=claim.fence,
            stops=claim.task.purpose == "forward",
            has_timeout=claim.task.action.timeout is not None and claim.task.call is None,
        )
        if not _retry_while_unreachable(partial(database.read, is_current)):
            self.commit(self._check_not_cancelled)

    def was_just_allowed(self) -> bool:
        """Returns whether the last commit, a moment ago, found that the task may begin new work.

        An agent's next call usually follows that closely, and then needs no `require_not_cancelled`. A cancel
        from this process is seen at once in any case.
        """
        state, claim = self.state, self.state.claim
        is_recent = steady() - self._allowed_at < _STILL_ALLOWED_S and self.suspension.is_confirmed()
        is_held = holds_claim(claim.task, claim.fence) and not must_stop(claim.state, claim.task)
        return is_recent and is_held and not state.cancelled

    def check_order(self, call: Call) -> None:
        """Fails a rerun step that makes a new `ctx` call before it has replayed the calls it has stored.

        A call from a thread that the step started first gives the step's other threads time to replay theirs.
        A call from an asyncio task that the step started is not checked, because it cannot block the event
        loop to wait.
        """
        if not call.is_main or call.is_required:
            if not call.is_main and current_task() is not None:
                return
            for pause_s in self.catch_up_pauses(call):
                time.sleep(pause_s)
        self.record.check_new_call(call)

    def catch_up_pauses(self, call: Call) -> Iterator[float]:
        """Yields short pauses while a rerun step's other tasks or threads replay its finished waits.

        It stops when they have replayed them all, or after a time limit. A call that every pass must make
        waits for all the stored calls, and not only the waits.
        """
        until = steady() + (_MAIN_FLOW_CATCH_UP_S if call.is_main else _OTHER_FLOW_CATCH_UP_S)
        record = self.record
        while not call.is_unordered and record.expected and steady() < until:
            if (
                self.state.fatal_error
                or self.state.wait
                or not (call.is_required or record.expects_finished_wait())
            ):
                return
            yield _CATCH_UP_POLL_S

    def store(self, call: Call, command: CallCommand, *, has_happened: bool = True) -> RecordedCall:
        """Commits the command that stores the outcome of a `ctx` call, and returns what was stored.

        If the call's effect has already happened (`has_happened`), it is stored even if the run has been
        cancelled.
        """
        write = partial(self.write, command=command, has_happened=has_happened)
        self.record.mark_stored(call, stored := self.commit(write))
        return stored

    def write(
        self, transaction: Transaction, command: CallCommand, *, has_happened: bool = True
    ) -> RecordedCall:
        """Does the part of `store` that is inside the transaction."""
        stream = transaction.get(self.state.claim.stream)
        task = stream.state.tasks[command.task]
        if not has_happened and command.name not in (task.calls or ()):
            self._check_not_cancelled(transaction)
        transaction.execute(stream, command, self.state.services.worker_name)
        self._allowed_at = 0 if must_stop(stream.state, task) else steady()
        return (task.calls or {})[command.name]

    def commit(self, work: Callable[[Transaction], T]) -> T:
        """Runs `work` in a transaction and returns its value, retrying while PostgreSQL restarts."""
        if is_on_event_loop():
            return off_event_loop(partial(self.commit, work))
        if (chunks := self.suspension.chunks) is None:
            self.suspension.confirm()
            return self._commit(work)
        with chunks.taken(self.suspension.confirm) as commands:
            return self._commit(partial(self._after_chunks, commands, work) if commands else work)

    def _after_chunks(
        self, commands: list[WriteChunks], work: Callable[[Transaction], T], transaction: Transaction
    ) -> T:
        stream = transaction.get(self.state.claim.stream)
        for command in commands:
            with suppress(LeaseLost):
                transaction.execute(stream, command, self.state.services.worker_name)
        return work(transaction)

    def _commit(self, work: Callable[[Transaction], T]) -> T:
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
