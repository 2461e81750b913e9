"""This module queues the calls of an entity, gives each its turn, and stores the state that it leaves.

Each call is a run of a handler. The entity's stream lists the calls in the order in which they were accepted.
A run's end, the entity's new state and the next run's start usually share one commit.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from orchestrator.coordination import wake_ups
from orchestrator.coordination.entities.queries import queue_of, state_in, stream_of
from orchestrator.engine.run_stream import Stream
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Conflict, Refused
from orchestrator.events.decoding import decode
from orchestrator.events.entities import EntityCallAwaited, EntityCalled, EntityCallEnded, EntityEvent
from orchestrator.events.envelope import ENTITY_PREFIX, RUN_PREFIX
from orchestrator.queries import runs
from orchestrator.queries.non_run_streams import Head
from orchestrator.rules.entity_turns import GiveTurn, JoinQueue, is_due_to_queue
from orchestrator.rules.graph import Graph
from orchestrator.rules.run import CancelRun, StartRun
from orchestrator.rules.state import OPEN_STATUSES, RunState
from orchestrator.store import log
from orchestrator.store.database import Busy


def entity_of(run: RunState | StartRun) -> str | None:
    """Returns the stream of the entity whose handler a run executes, or None for any other run."""
    source = run.source
    return None if source is None or source.entity is None else stream_of(source.entity, source.key or "")


def start_call(transaction: Transaction, run_id: str, graph: Graph, command: StartRun, actor: str) -> None:
    """Starts the run for a call of an entity, and queues it unless it is delayed. A repeat changes nothing.

    If a run with this id may exist, the transaction must have loaded it.
    """
    entity = entity_of(command)
    assert entity is not None
    if existing := transaction.runs.peek_or_raise(RUN_PREFIX + run_id):
        if entity_of(existing.state) != entity:
            raise Conflict(f"Run {run_id!r} exists, and is not a call of this entity. Use another id.")
        transaction.execute(existing, command, actor)
        return
    is_delayed = command.delay > 0
    is_gated = is_delayed or queue_of(transaction.registers.lock_and_read(entity)).current is not None
    stream = transaction.get_or_create(RUN_PREFIX + run_id, graph, actor)
    transaction.execute(stream, replace(command, gated=is_gated), actor)
    if not is_delayed:
        _accept(transaction, entity, run_id, actor)


def settle(transaction: Transaction, stream: Stream, actor: str) -> None:
    """Tells an entity that one of its runs has ended, or that the run's delay is over.

    Raises `Busy` if another transaction holds the entity. Calling it again changes nothing.
    """
    state = stream.state
    if (entity := entity_of(state)) is None or not (state.ended_us or is_due_to_queue(state)):
        return
    is_current = queue_of(transaction.registers.lock_and_read(entity)).current == state.id
    if is_due_to_queue(state):
        transaction.execute(stream, JoinQueue(), actor)
        _accept(transaction, entity, state.id, actor)
        is_current = queue_of(transaction.registers.read(entity)).current == state.id
    if is_current:
        try:
            advance(transaction, entity, actor)
        except Busy:
            transaction.defer_to_outbox(entity)
    if state.ended_us is not None and state.source and (state.source.caller or state.source.has_id):
        wake_ups.wake(transaction, stream.id, 1, actor)


def advance(transaction: Transaction, entity: str, actor: str) -> None:
    """Stores the outcome of the entity's current run if that has ended, and lets the next call begin.

    Raises `Busy` if another transaction holds the entity or the run whose turn it is.
    """
    while (queue := queue_of(head := transaction.registers.lock_and_read(entity))).current is not None:
        stream = transaction.get(RUN_PREFIX + queue.current)
        if (state := stream.state).ended_us is None:
            transaction.execute(stream, GiveTurn(), actor)
            _offer_state(transaction, state.id, head)
            return
        after: dict[str, Any] = {"state_version": queue.state_version}
        if state.new_state and state.outcome == "completed":
            after = {"state_version": head.version + 1, "state": state.new_state[0]}
        if queue.waiting:
            run_id, version = _next_call(transaction, entity, queue.current_version)
            after |= {"current": run_id, "current_version": version, "waiting": queue.waiting - 1}
        ended = EntityCallEnded(run=state.id, status=state.outcome, **after)
        transaction.registers.append(entity, ended, actor, quietly=True)


def cancel_calls(transaction: Transaction, run_ids: list[str], reason: str, actor: str) -> None:
    """Cancels those of these calls that can still be cancelled. Raises `Busy` if one of them is locked."""
    transaction.flush()
    statuses = runs.brief_statuses(transaction.connection, [RUN_PREFIX + each for each in run_ids])
    for stream in (each for each, found in statuses.items() if found.status in OPEN_STATUSES):
        with suppress(Refused):
            transaction.execute(transaction.get(stream), CancelRun(reason), actor)


def begin_to_await(
    transaction: Transaction, caller: str, target: str, run_id: str, actor: str, *, has_timeout: bool
) -> None:
    """Records that the run `caller` is about to wait for a call of `target`, if that holds up an entity.

    Raises `Refused` if that call could never begin, because `target` is itself waiting for that entity. Every
    entity on the way is locked, so two handlers cannot close a cycle at the same time.
    """
    if (own := _entity_held_up_by(transaction, caller)) is None:
        return
    queue, paths = queue_of(transaction.registers.lock_and_read(own)), [[own, target]]
    seen = {target}
    while paths:
        if (path := paths.pop())[-1] == own:
            names = " -> ".join(each.removeprefix(ENTITY_PREFIX) for each in path)
            raise Refused(
                f"These entities would wait for one another for ever, in a cycle: {names}. An entity runs "
                "one handler at a time, so use send instead of call for one of these calls."
            )
        for entity, _ in _open_calls(transaction, queue_of(transaction.registers.lock_and_read(path[-1]))):
            if entity not in seen:
                seen.add(entity)
                paths.append([*path, entity])
    if not has_timeout:
        fields: dict[str, Any] = _queue_fields(queue) | {
            "awaits": [*_open_calls(transaction, queue), (target, run_id)]
        }
        transaction.registers.append(own, EntityCallAwaited(**fields), actor, quietly=True)


def _entity_held_up_by(transaction: Transaction, run_id: str) -> str | None:
    """Returns the entity whose handler is this run, or waits for it through child runs, if there is one."""
    state = transaction.get(RUN_PREFIX + run_id).state
    while state.lineage is not None:
        parent = transaction.get(RUN_PREFIX + state.lineage.parent).state
        if (child := parent.children.get(state.id)) is None or (child.detached and not child.waiters):
            return None
        state = parent
    return entity_of(state) if state.ended_us is None else None


def _accept(transaction: Transaction, entity: str, run_id: str, actor: str) -> None:
    queue = queue_of(head := transaction.registers.read(entity))
    after: dict[str, Any] = {"waiting": queue.waiting + 1}
    if queue.current is None:
        after = {"current": run_id, "current_version": head.version + 1}
        _offer_state(transaction, run_id, head)
    called = EntityCalled(run=run_id, **_queue_fields(queue) | after)
    transaction.registers.append(entity, called, actor, quietly=True)


def _offer_state(transaction: Transaction, run_id: str, head: Head) -> None:
    """Saves the handler a read of its entity's state, if this transaction goes on to claim the handler."""
    if (stored := state_in(head)) is not None:
        transaction.entity_states[run_id] = stored


def _queue_fields(queue: EntityEvent) -> dict[str, Any]:
    return {name: getattr(queue, name) for name in EntityEvent.model_fields}


def _next_call(transaction: Transaction, entity: str, after_version: int) -> tuple[str, int]:
    """Returns the run and the version of the entity's first accepted call after this version."""
    if (record := log.next_of_type(transaction.connection, entity, after_version, "EntityCalled")) is None:
        transaction.flush()
        record = log.next_of_type(transaction.connection, entity, after_version, "EntityCalled")
    called = record and decode(record, whole=True)
    assert record is not None and isinstance(called, EntityCalled)
    return called.run, record.version


def _open_calls(transaction: Transaction, queue: EntityEvent) -> list[tuple[str, str]]:
    """Returns those of the calls that an entity's current run waits for which have not ended."""
    if not queue.awaits:
        return []
    transaction.flush()
    found = runs.brief_statuses(transaction.connection, [RUN_PREFIX + run for _, run in queue.awaits])
    return [each for each in queue.awaits if found[RUN_PREFIX + each[1]].status in OPEN_STATUSES]
