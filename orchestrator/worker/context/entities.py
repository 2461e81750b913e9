"""This module implements `ctx.entity`, and gives an entity's handler the state that it may change."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from orchestrator.async_wrappers import awaitable
from orchestrator.clock import now_us
from orchestrator.coordination import owned_resources
from orchestrator.coordination.entities import queries, writes
from orchestrator.coordination.facts.rules import Origin
from orchestrator.coordination.requester import AnswerCodec
from orchestrator.durations import Duration, seconds
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Refused
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.types import Owned, Source
from orchestrator.limits import check_name
from orchestrator.queries import non_run_streams, runs
from orchestrator.queries.run_status import run_failed, step_named
from orchestrator.rules.lanes import shorten
from orchestrator.rules.run import StartRun
from orchestrator.rules.seeds_and_hashes import digest, same_value
from orchestrator.saga import codec_metadata
from orchestrator.saga.compiler import EntityState
from orchestrator.saga.entity import Entity, check_entity_key
from orchestrator.saga.function_types import NO_INPUT, Fields, In, Out
from orchestrator.saga.workflow import Workflow
from orchestrator.worker.context.calls import StepCalls
from orchestrator.worker.context.control_flow_exceptions import (
    blame_wait,
    decode_stored,
    unretryable,
    validating,
)
from orchestrator.worker.context.coordination import StepRequester
from orchestrator.worker.context.results import load_artifacts
from orchestrator.worker.context.waits import StepWaits

if TYPE_CHECKING:
    from orchestrator.app.run import Run

S = TypeVar("S")

_AS_IT_IS = AnswerCodec[Any](lambda value: value, lambda stored: stored)


class EntityInRun(Generic[S]):
    """An `EntityInRun` is what `ctx.entity` returns. It has the methods of `EntityHandle`.

    Each call is made once, however often the function runs. If its caller is undone, a call that it was
    waiting for is cancelled. A call that has completed is final.
    """

    def __init__(
        self,
        calls: StepCalls,
        waits: StepWaits,
        requester: StepRequester,
        awaited: Callable[[Callable[[], Any]], Awaitable[Any]],
        entity: Entity[S] | str,
        key: object,
    ) -> None:
        self._calls, self._waits, self._requester, self._awaited = calls, waits, requester, awaited
        self._config = calls.state.services.config
        with validating():
            self._entity, self.key = self._config.registry.entity(entity), check_entity_key(key)
        self._stream = queries.stream_of(self._entity.name, self.key)

    def __repr__(self) -> str:
        return f"EntityInRun({self._entity.name!r}, {self.key!r})"

    def call(
        self,
        handler: Workflow[In, Out] | str,
        input: In | Fields = NO_INPUT,
        *,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Out:
        """Calls a handler, waits for it, and returns its result. Raises `RunFailed` if the handler fails."""
        run_id = self._start(handler, input, id, None, timeout, True)
        result: Out = self._result(handler, run_id, timeout)
        return result

    def acall(
        self,
        handler: Workflow[In, Out] | str,
        input: In | Fields = NO_INPUT,
        *,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Coroutine[Any, Any, Out]:
        """The async counterpart of `call`. Cancelling its task cancels the call, unless that has an `id`."""

        async def call() -> Out:
            started, start = list[str](), partial(self._start, handler, input, id, None, timeout, True)
            try:
                await awaitable(lambda: started.append(start()))()
                result: Out = await self._awaited(partial(self._result, handler, started[0], timeout))
            except asyncio.CancelledError:
                state = self._calls.state
                if started and id is None and not (state.wait or state.fatal_error or state.cancelled):
                    await awaitable(self._cancel)(started[0])
                raise
            return result

        return self._calls.unawaited.track(call(), "an entity")

    def send(
        self,
        handler: Workflow[In, Out] | str,
        input: In | Fields = NO_INPUT,
        *,
        id: str | None = None,
        delay: Duration | None = None,
    ) -> "Run[Out]":
        """Queues a call of a handler, after `delay` if that is given, and returns its `Run` at once."""
        run: Run[Out] = self._config.run_handle(self._start(handler, input, id, delay, None, False))
        return run

    def state(self) -> S:
        """Returns the entity's state, without waiting for any handler."""

        def read_version() -> int:
            head = self._config.engine.read(
                lambda connection, _: non_run_streams.head(connection, self._stream)
            )
            return queries.queue_of(head).state_version

        version = self._calls.answer(f"state of {shorten(self._stream)}", read_version)
        shape = self._entity._state()
        stored = self._config.engine.read(
            lambda connection, _: queries.state_at(connection, self._stream, version)
        )
        what = f"The stored state of entity {self._entity.name!r}"
        state: S = decode_stored(shape.codec.decode, stored[0], what) if stored else shape.first()
        return state

    asend = awaitable(send)
    astate = awaitable(state)

    def _start(
        self,
        handler: object,
        input: Any,
        id: str | None,
        delay: Duration | None,
        timeout: Duration | None,
        waits: bool,
    ) -> str:
        config, claim = self._config, self._calls.state.claim
        with validating():
            program = config.registry.handler(self._entity, handler)
            saga = program.graph.plan.saga
            stored = program.input.store(input, f"The input of handler {saga!r}", config.max_value_bytes)
            delay_s = 0.0 if delay is None else seconds(delay, "delay")
            entropy = os.urandom(24).hex()
            run_id = f"{now_us():013x}{entropy[32:43]}" if id is None else check_name(id, "The id")
        source = Source(
            entity=self._entity.name,
            key=self.key,
            caller=claim.state.id if waits else None,
            has_id=id is not None,
        )
        command = StartRun(
            saga, entropy[:32], stored, {}, delay=delay_s, source=source, trace=claim.state.trace
        )

        def job(transaction: Transaction, origin: Origin) -> str | Refused:
            transaction.load([RUN_PREFIX + run_id], lock=False)
            try:
                if waits:
                    caller, has_timeout = claim.state.id, timeout is not None
                    writes.begin_to_await(
                        transaction, caller, self._stream, run_id, origin.actor, has_timeout=has_timeout
                    )
            except Refused as cycle:
                return unretryable(cycle)
            writes.start_call(transaction, run_id, program.graph, command, origin.actor)
            # Other callers may be waiting for a call that has an id.
            if waits and id is None:
                owned_resources.take(transaction, origin, Owned(kind="entity call", id=run_id))
            return run_id

        verb, suffix = "call" if waits else "send", self._calls.names.handler_suffix()
        if not self._calls.record.is_main_flow():
            # Concurrent calls may come in any order.
            suffix = f" {digest(id, codec_metadata.only_set(stored))[:12]}{suffix}"
        stem = f"{verb} {shorten(saga)} of {shorten(self.key)}{suffix}"
        started: str = self._requester.request(stem, job, _AS_IT_IS, asked=[id, stored])
        return started

    def _cancel(self, run_id: str) -> None:
        # This read gives the cancel a name, by which it returns in the same order in every pass.
        self._calls.answer(f"end of {shorten(run_id)}", lambda: True)
        reason = f"Run {self._calls.state.claim.state.id!r}, which made this call, no longer waits for it."
        actor = self._calls.state.services.worker_name
        self._calls.commit(lambda transaction: writes.cancel_calls(transaction, [run_id], reason, actor))

    def _result(self, handler: object, run_id: str, timeout: Duration | None) -> Any:
        name = self._calls.names.for_wait(f"result of {shorten(run_id)}")
        if self._waits.wait(name, "entity", timeout, topic=run_id).outcome == "timed_out":
            raise blame_wait(TimeoutError(f"Run {run_id!r}, a call of an entity, did not end in time."), name)
        status = self._config.engine.read(partial(runs.status, stream=RUN_PREFIX + run_id))
        if status.status != "completed":
            raise blame_wait(run_failed(status), name)
        step, ended = step_named(status, None)
        program = self._config.registry.handler(self._entity, handler)
        stored = load_artifacts(self._calls.state, ended._stored())
        return decode_stored(program.results[step].decode, stored, f"The result of run {run_id!r}")


class HandlerState:
    """A `HandlerState` holds the state that one pass of a handler gets, and finds what has changed."""

    def __init__(
        self,
        calls: Callable[[], StepCalls],
        stream: str,
        stored: list[Any],
        shape: EntityState,
        max_bytes: int,
    ) -> None:
        self._what = f"The state of {stream.replace(':', ' ', 1)}"
        self._shape, self._max_bytes = shape, max_bytes
        if stored:
            self._before = stored[0]
        else:
            self._before = first = self._encode(shape.first())
            # A first state with a new id or the current time must be the same in every pass, and be stored.
            if not same_value(first, self._encode(shape.first())):
                self._before, stored = None, [calls().answer("first state", lambda: first)]
        self.value = decode_stored(shape.codec.decode, stored[0] if stored else self._before, self._what)

    def changes(self) -> list[Any]:
        """Returns a list of the one new state as JSON, or an empty list if the state is unchanged."""
        after = self._encode(self.value)
        return [] if same_value(after, self._before) else [after]

    def _encode(self, state: Any) -> Any:
        return self._shape.codec.encode(state, self._what, self._max_bytes)
