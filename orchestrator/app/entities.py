"""This module defines `EntityHandle`, through which a program calls one entity and reads its state."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Generic

from orchestrator import current_attempt
from orchestrator.app import start
from orchestrator.app.run import Run
from orchestrator.app.runtime import Runtime
from orchestrator.app.start import StartRequest
from orchestrator.async_wrappers import awaitable
from orchestrator.coordination.entities import queries, writes
from orchestrator.coordination.entities.queries import EntityStatus
from orchestrator.durations import Duration, timeout_or_none
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import NotFound, Refused
from orchestrator.events.decoding import decode
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.types import RunStarted, Source
from orchestrator.queries import non_run_streams, runs
from orchestrator.queries.run_status import awaited_run
from orchestrator.queries.saga_plans import Plans
from orchestrator.rules.state import OPEN_STATUSES
from orchestrator.saga.entity import Entity, S, check_entity_key
from orchestrator.saga.function_types import NO_INPUT, Fields, In, Key, Out
from orchestrator.saga.workflow import Workflow
from orchestrator.store import log
from orchestrator.store.connection import Connection
from orchestrator.worker.context.control_flow_exceptions import unretryable


class EntityHandle(Generic[S]):
    """An `EntityHandle` stands for one entity: the state under one `key`, and the handlers that change it.

    The calls of one key run one at a time, in the order in which they were accepted.
    """

    def __init__(self, runtime: Runtime, entity: Entity[S] | str, key: Key) -> None:
        self._runtime, self._entity, self.key = (
            runtime,
            runtime.registry.entity(entity),
            check_entity_key(key),
        )
        self._stream = queries.stream_of(self._entity.name, self.key)

    def __repr__(self) -> str:
        return f"EntityHandle({self._entity.name!r}, {self.key!r})"

    def call(
        self,
        handler: Workflow[In, Out] | str,
        input: In | Fields = NO_INPUT,
        *,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Out:
        """Queues a call of a handler, waits until a worker has executed it, and returns its result.

        Raises `RunFailed` if the handler fails, and `TimeoutError` after `timeout`, in which case the call
        stays queued. Repeating a call with the same `id` returns the first call's result.
        """
        return self._send_to_await(handler, input, id, timeout).result(timeout)

    async def acall(
        self,
        handler: Workflow[In, Out] | str,
        input: In | Fields = NO_INPUT,
        *,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Out:
        """The async counterpart of `call`."""
        run: Run[Out] = await self._asend_to_await(handler, input, id, timeout)
        return await run.aresult(timeout)

    def send(
        self,
        handler: Workflow[In, Out] | str,
        input: In | Fields = NO_INPUT,
        *,
        id: str | None = None,
        delay: Duration | None = None,
    ) -> Run[Out]:
        """Queues a call of a handler, and returns its run at once.

        With `delay`, the call joins the queue only after that time, and holds up no other call meanwhile.
        """
        program = self._runtime.registry.handler(self._entity, handler)
        prepared = start.prepare(self._runtime, program, [StartRequest(input, id, "The input")], delay=delay)
        prepared.new[0].command.source = Source(entity=self._entity.name, key=self.key, has_id=id is not None)
        return Run(self._runtime, *prepared.start())

    def state(self) -> S:
        """Returns the state that the last completed call left, without waiting for any handler."""
        stored, shape = (
            self._runtime.read(lambda connection, _: queries.stored_state(connection, self._stream)),
            self._entity._state(),
        )
        what = f"The stored state of entity {self._entity.name!r}"
        state: S = shape.codec.decode(stored[0], what) if stored else shape.first()
        return state

    def status(self) -> EntityStatus:
        """Returns which call is running, how many are queued, and the state as plain JSON."""
        return self._runtime.read(lambda connection, _: queries.status(connection, self._stream))

    def _send_to_await(
        self, handler: Workflow[Any, Out] | str, input: Any, id: str | None, timeout: Duration | None
    ) -> Run[Out]:
        """Does what `send` does. Inside a handler, it refuses a call that would close a cycle."""
        has_timeout, runtime = timeout_or_none(timeout) is not None, self._runtime
        run, attempt = self.send(handler, input, id=id), current_attempt.current.get()

        def job(transaction: Transaction) -> None:
            assert attempt is not None
            # The attempt's run may be in another database.
            with suppress(NotFound):
                writes.begin_to_await(
                    transaction, attempt.run_id, self._stream, run.id, runtime.actor, has_timeout=has_timeout
                )

        if attempt is not None and run._brief_status().status in OPEN_STATUSES:
            try:
                runtime.config.engine.commit(job)
            except Refused as cycle:
                run.cancel(str(cycle))
                raise unretryable(cycle) from None
        return run

    _asend_to_await = awaitable(_send_to_await, on_loop=True)
    asend = awaitable(send, on_loop=True)
    astate = awaitable(state)
    astatus = awaitable(status)


def runs_to_execute(runtime: Runtime, run_id: str, outer: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yields what `Orchestrator.run` must execute next, once the run `run_id` has got as far as it can.

    If the run waits for an entity, those are the entity's calls, and then the run again. `outer` has the runs
    that are waiting for this one.
    """
    while runtime.registry.entities():
        has_progressed = False
        for current in runtime.read(partial(_turns_awaited, run_id=run_id)) - outer - {run_id}:
            yield current
            yield from runs_to_execute(runtime, current, outer | {run_id})
            has_progressed |= Run[Any](runtime, current)._brief_status().status not in OPEN_STATUSES
        if not has_progressed:
            return
        yield run_id


def _turns_awaited(connection: Connection, plans: Plans, run_id: str) -> set[str]:
    """Returns the runs whose turn it is, in the entities that a run or its descendants are waiting for."""
    tasks = (
        task
        for stream in runs.run_tree(connection, run_id)
        for task in runs.failed_or_open_tasks(connection, stream)
    )
    found = set()
    for awaited in filter(None, (awaited_run(task.awaits) for task in tasks)):
        started = decode(log.of_stream(connection, RUN_PREFIX + awaited, limit=1)[0])
        assert isinstance(started, RunStarted) and started.source is not None
        entity = queries.stream_of(started.source.entity or "", started.source.key or "")
        found.add(queries.queue_of(non_run_streams.head(connection, entity)).current)
    return set(filter(None, found))
