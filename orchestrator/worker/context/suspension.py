"""This module lets a running function send commands to its worker, and suspends it while it waits.

A function that waits either stays alive, blocked where it is, or ends its pass with `Suspended` and is later
replayed from its first line. Its outcomes are the same either way, so staying alive only saves time.
"""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from orchestrator.async_wrappers import current_task
from orchestrator.rules.calls import CallStep, CancelCalls
from orchestrator.rules.checkpoints import CANCELLED_PREFIX
from orchestrator.rules.state import RecordedCall
from orchestrator.rules.waits import BeginWait
from orchestrator.scheduling.exchanges import Exchange, ExchangeCommand, Reply
from orchestrator.worker.context.call_record import Call, CallRecord
from orchestrator.worker.context.chunk_buffer import ChunkBuffer
from orchestrator.worker.context.control_flow_exceptions import Suspended
from orchestrator.worker.context.state import AttemptState
from orchestrator.worker.paused_passes import LONG_RECORD, MAX_PAUSE_S


class Suspension:
    """A `Suspension` holds the commands that a function has yet to send, and the exchange that it awaits."""

    def __init__(self, state: AttemptState, record: CallRecord) -> None:
        self._state, self._record = state, record
        # The commands that the next exchange sends, by the name of the call or wait that each concerns.
        self.unsent: dict[str, ExchangeCommand] = {}
        self._unsent_answers: dict[str, Any] = {}
        # The called steps and concurrent waits that have begun and have no outcome. A called step has True.
        self.open: dict[str, bool] = {}
        # The exchange whose wait is not over, if there is one, and an event that is set when it is.
        self.waiting: Exchange | None = None
        self._is_over: threading.Event | None = None
        # Gets each reply after the record has taken it in, in any thread.
        self.on_reply: Callable[[Reply], None] | None = None
        # Something has been sent, or a step's result received, that may not be committed yet.
        self._is_unconfirmed = False
        # This is None until the function has used a stream.
        self.chunks: ChunkBuffer | None = None
        self._lock = threading.Lock()
        self._note_open(Reply(record.stored_calls, record.answers, {}, None))

    def chunk_buffer(self) -> ChunkBuffer:
        """Returns the buffer for the function's chunks, which are sent before any of its later commands."""
        with self._lock:
            self.chunks = self.chunks or ChunkBuffer(self._state, self._has_claim)
            return self.chunks

    def _has_claim(self) -> bool:
        waiting = self.waiting
        return (waiting is None or waiting.is_busy) and not self._state.is_wait_recorded

    def add(self, call: Call, command: CallStep | BeginWait) -> None:
        """Queues the command that begins a called step or a concurrent wait."""
        self.keep_answers(call)
        with self._lock:
            self.unsent[call.name], self.open[call.name] = command, type(command) is CallStep

    def keep_answers(self, call: Call) -> None:
        """Has the next exchange store the values that the function read before a call."""
        if call.answers:
            with self._lock:
                self._unsent_answers |= call.answers
            self._record.mark_answers_stored(call)

    def cancel(self, name: str) -> bool:
        """Cancels a called step or a wait. Returns False if it was unsent, and so has left no trace."""
        self.open.pop(name, None)
        if self.unsent.pop(name, None) is not None:
            return False
        self.unsent[CANCELLED_PREFIX + name] = CancelCalls(0, 0, [name], {})
        return True

    def send(self) -> None:
        """Sends the queued commands, without waiting for their commit."""
        if commands := self._take_commands():
            self.send_now(commands)

    def send_now(self, commands: list[ExchangeCommand]) -> None:
        """Sends these commands. `confirm` waits for their commit."""
        claim, self._is_unconfirmed = self._state.claim, True
        self._state.services.deliver(claim, Exchange(claim.task.id, claim.fence, commands))

    def is_confirmed(self) -> bool:
        """Returns whether the task has its claim, and no call or read of the function awaits its commit."""
        return self.waiting is None and not (self._is_unconfirmed or self._unsent_answers)

    def confirm(self) -> None:
        """Blocks until the task has its claim, and all that the function has sent or seen is committed.

        Call it before any effect that does not go through an exchange. If the claim is lost, it just returns.
        """
        if self.waiting is not None and not self.waiting.is_busy:
            self.interrupt().wait()
        chunks = self.chunks
        sent = chunks.sent if chunks and chunks.sent > chunks.confirmed else 0
        if sent or ((self._is_unconfirmed or self._unsent_answers) and self._state.wait is None):
            claim, is_replied = self._state.claim, threading.Event()
            # A queued call has taken these reads with it, but the effect may depend on them too.
            with self._lock:
                answers, self._unsent_answers = self._unsent_answers, {}
            commands = [CancelCalls(claim.task.id, claim.fence, (), answers)] if answers else []

            def on_reply(reply: Reply | None) -> None:
                if reply is not None:
                    self._take_in(reply)
                is_replied.set()

            exchange = Exchange(claim.task.id, claim.fence, commands, on_reply, self._record.known)
            self._state.services.deliver(claim, exchange)
            is_replied.wait()
            self._is_unconfirmed = False
            if chunks and sent:
                chunks.confirmed = sent

    def outcome(self, name: str) -> RecordedCall:
        """Blocks until a called step or a concurrent wait has ended, or ends the pass, and returns how."""
        while (outcome := self._record.outcomes.get(name)) is None:
            self.block(self.wait_for_outcomes(name))
        return outcome

    def wait_for_outcomes(self, name: str | None = None) -> BeginWait:
        """Returns the wait for the named call or concurrent wait, or else for whichever ends next."""
        claim, names = self._state.claim, () if name is None else (name,)
        seen = len(self._record.outcomes)
        return BeginWait(
            claim.task.id, claim.fence, name or "any", "outcomes", after_version=seen, calls=names
        )

    def block(self, wait: BeginWait) -> None:
        """Blocks this thread until the wait is over. Raises `Suspended` if the pass must end instead."""
        state = self._state
        # The event loop must not be blocked, and other threads must not run on without a claim.
        is_alone = state.main_flow is threading.current_thread() and current_task() is None
        if is_alone and self.may_stay_alive(wait) and not any(each.is_running() for each in state.threads):
            (is_over := threading.Lock()).acquire()
            exchange = self.begin(wait, is_over.release)
            while not is_over.acquire(timeout=MAX_PAUSE_S):
                state.services.config.paused.end(state.claim, exchange)
        else:
            self.end_pass(wait)
        if state.wait is not None:
            raise Suspended

    def may_stay_alive(self, wait: BeginWait) -> bool:
        """Returns whether the function should stay where it is during this wait, if it is able to."""
        state = self._state
        is_long = len(self._record.used) >= LONG_RECORD
        if wait.kind == "sleep" and (wait.seconds or 0) > MAX_PAUSE_S and not is_long:
            return False
        if state.is_workflow:
            return True
        # Middleware may hold what other steps need too, such as a connection from a small pool.
        if state.services.config.middleware:
            return False
        # A step may hold a lock or a connection that a wait should release, so replay it if that is quick.
        return is_long or (wait.kind == "outcomes" and any(self.open.values()))

    def end_pass(self, wait: BeginWait) -> None:
        """Makes the pass end in this wait. The worker records the wait once the function has exited."""
        if self.waiting is not None and current_task() is None:
            self.interrupt().wait()
        if self._state.wait is None:
            self.send()
            self._state.wait = replace(wait, fence=self._state.claim.fence)

    def begin(self, wait: BeginWait, on_over: Callable[[], object], *, is_busy: bool = False) -> Exchange:
        """Sends the queued commands with a wait, during which the function stays alive.

        `on_over` is called in any thread when the wait is over, or when the pass must end.
        """
        state = self._state
        claim, commands = state.claim, self._take_commands()
        exchange = Exchange(claim.task.id, claim.fence, commands, None, self._record.known, wait, is_busy)
        self._is_unconfirmed |= is_busy and bool(commands)
        if state.is_workflow and wait.kind == "outcomes" and len(self.open) == 1:
            exchange.only_call = next(iter(self.open))
        exchange.on_reply, self.waiting = partial(self._on_over, exchange, on_over), exchange
        state.services.deliver(claim, exchange)
        return exchange

    def interrupt(self) -> threading.Event:
        """Asks for the current wait to end early. Returns an event that is set once it has ended."""
        state = self._state
        with self._lock:
            is_over = self._is_over = self._is_over or threading.Event()
            if (exchange := self.waiting) is None:
                self._is_over = None
                is_over.set()
                return is_over
            was_interrupted, exchange.is_interrupted = exchange.is_interrupted, True
        if not was_interrupted:
            state.services.interrupt(state.claim, exchange)
            if exchange.is_recorded:
                state.services.config.paused.interrupt(state.claim, exchange)
        return is_over

    def _on_over(self, exchange: Exchange, on_over: Callable[[], object], reply: Reply | None) -> None:
        if reply is None:
            self._state.wait, self._state.is_wait_recorded = exchange.wait, exchange.is_recorded
        else:
            self._take_in(reply)
            self._is_unconfirmed = reply.size is None
        with self._lock:
            self.waiting, is_over, self._is_over = None, self._is_over, None
        if is_over is not None:
            is_over.set()
        on_over()

    def _take_in(self, reply: Reply) -> None:
        self._record.add(reply)
        self._note_open(reply)
        if self.on_reply is not None:
            self.on_reply(reply)

    def _note_open(self, reply: Reply) -> None:
        record = self._record
        for name, stored in reply.calls.items():
            is_subtask = stored.outcome is None and stored.kind not in ("checkpoint", "child")
            if is_subtask and name not in record.used and name not in record.outcomes:
                self.open[name] = stored.kind == "step"
        for name in reply.outcomes:
            self.open.pop(name, None)
        for key in reply.answers:
            if key.startswith(CANCELLED_PREFIX):
                self.open.pop(key.removeprefix(CANCELLED_PREFIX), None)

    def _take_commands(self) -> list[ExchangeCommand]:
        """Returns the queued commands for the current claim, after one that stores the function's reads."""
        claim = self._state.claim
        if self.chunks is not None:
            self.chunks.send()
        with self._lock:
            commands, answers = list(self.unsent.values()), self._unsent_answers
            self.unsent, self._unsent_answers = {}, {}
        if answers := answers | self._record.take_own_answers():
            commands.insert(0, CancelCalls(0, 0, (), answers))
        for command in commands:
            command.task, command.fence = claim.task.id, claim.fence
        return commands
