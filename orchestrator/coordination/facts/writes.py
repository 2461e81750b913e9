"""This module writes shared facts (versioned values), and records their types and triggers.

A trigger starts a run when a fact is written. A write commits together with the runs that it starts and the
steps that it wakes. A trigger refers to the saga's plan in the log, so the writer needs none of the saga's
code.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import partial
from typing import NamedTuple

from orchestrator.coordination import wake_ups
from orchestrator.coordination.facts import queries as fact_queries
from orchestrator.coordination.facts import rules as fact_rules
from orchestrator.coordination.facts.rules import Origin, should_fire
from orchestrator.durations import to_datetime
from orchestrator.engine.transaction import Transaction, unused_stream
from orchestrator.errors import Conflict, NotFound, did_you_mean
from orchestrator.events.envelope import FACT_PREFIX, TRIGGER_PREFIX, TYPE_PREFIX
from orchestrator.events.facts_and_markers import TriggerRemoved, TriggerSet
from orchestrator.events.types import Source
from orchestrator.rules.failures import HaltTriggerLoop
from orchestrator.rules.graph import Graph
from orchestrator.rules.run import StartRun
from orchestrator.saga.fact import Fact, FactValue


class _ActiveTrigger(NamedTuple):
    """An `_ActiveTrigger` has the step graph of a saga that a write to a shared value is about to start."""

    graph: Graph
    max_depth: int


def declare_trigger(
    transaction: Transaction, graph: Graph, patterns: list[str], max_depth: int, actor: str
) -> None:
    """Records a trigger, which starts a saga when a shared value whose key matches `patterns` is written.

    An unchanged trigger appends nothing, so each process can do this at start-up.
    """
    stream = TRIGGER_PREFIX + graph.plan.saga
    wanted = TriggerSet(patterns=patterns, plan=graph.digest, max_depth=max_depth)
    if transaction.registers.update(stream, lambda latest: [] if latest == wanted else [wanted], actor):
        transaction.record_plan(graph, actor)
        transaction.flush()


def remove_trigger(transaction: Transaction, saga: str, actor: str) -> None:
    """Removes the trigger that starts a saga when a shared value is written.

    Raises `NotFound` if the saga has never had a trigger.
    """
    stream = TRIGGER_PREFIX + saga
    latest = transaction.registers.lock_and_read(stream).event
    if latest is None:
        hint = did_you_mean(saga, fact_queries.triggers(transaction.connection))
        raise NotFound(f"Saga {saga!r} has no trigger.{hint}")
    if isinstance(latest, TriggerSet):
        transaction.registers.append(stream, TriggerRemoved(), actor, quietly=True)
        transaction.flush()


def _triggers_fired_by(
    transaction: Transaction, keys: Iterable[str], origin: Origin
) -> dict[str, list[_ActiveTrigger]]:
    connection, plans = transaction.connection, transaction.cache.plans
    recorded = fact_queries.triggers(connection).values()
    return {
        key: [
            _ActiveTrigger(plans.executable_graph(connection, each.plan), each.max_depth)
            for each in recorded
            if should_fire(each, key, origin)
        ]
        for key in keys
    }


def _start_triggered_run(
    transaction: Transaction, trigger: _ActiveTrigger, fact: Fact, origin: Origin
) -> None:
    """Starts a run whose input is the shared fact (a versioned value) that has just been written.

    If more than `max_depth` runs in a row have triggered each other, the new run escalates to an operator at
    once.
    """
    saga, actor = trigger.graph.plan.saga, origin.actor
    source = Source(fact=fact.key, version=fact.version, depth=origin.depth + 1)
    run_input = asdict(fact) | {"at": fact.at and fact.at.isoformat()}
    stream_id = unused_stream(transaction, f"{saga}:{fact.key}:{fact.version}")
    stream = transaction.get_or_create(stream_id, trigger.graph, actor)
    transaction.execute(
        stream, StartRun(saga, os.urandom(16).hex(), run_input, {"fact": fact.key}, source=source), actor
    )
    if source.depth > trigger.max_depth:
        for task in list(stream.state.open):
            transaction.execute(stream, HaltTriggerLoop(task, trigger.max_depth), actor)


def declare_types(transaction: Transaction, patterns: Mapping[str, bool], actor: str) -> None:
    """Records which key patterns of shared values have a declared type.

    A writer that does not know the type is then refused, since it cannot check its value.
    """
    for pattern, typed in patterns.items():
        if transaction.registers.update(
            TYPE_PREFIX + pattern, partial(fact_rules.set_type, typed=typed), actor
        ):
            transaction.flush()


def expect(transaction: Transaction, versions: Mapping[str, int], own: tuple[str, int] | None = None) -> None:
    """Locks shared facts (versioned values), and raises `Conflict` unless each is at its expected version.

    The locks last until the commit. The `Conflict` has all these facts as they are now, by key. `own` is a
    run and a task, whose own writes since the expected version cause no conflict.
    """
    streams, connection = [FACT_PREFIX + key for key in versions], transaction.connection
    transaction.registers.lock_all(streams)
    found = {
        key: head.version for key, head in zip(versions, transaction.registers.read_all(streams), strict=True)
    }
    if found == versions:
        return
    transaction.flush()
    for key, version in versions.items():
        if own and version < found[key] and fact_queries.sole_writer(connection, key, version) == own:
            found[key] = version
    if problem := fact_rules.describe_stale(found, versions):
        raise Conflict(problem, fact_queries.latest(connection, versions))


def put(
    transaction: Transaction, origin: Origin, values: Mapping[str, FactValue], versions: Mapping[str, int]
) -> dict[str, Fact]:
    """Writes shared facts (versioned values) if all are at the expected `versions`.

    It also starts the runs that the writes trigger, and wakes the steps that wait for these facts.
    """
    own = (origin.run, origin.task) if origin.replaces_own and origin.run and origin.task else None
    expect(transaction, versions, own)
    registers, written = transaction.registers, {}
    typed = (
        []
        if all(each.is_checked for each in values.values())
        else fact_queries.typed_patterns(transaction.connection)
    )
    events = [fact_rules.write(key, value, origin, typed) for key, value in values.items()]
    fired = _triggers_fired_by(transaction, values, origin)
    for event in events:
        stream = FACT_PREFIX + event.key
        head = registers.append(stream, event, origin.actor, quietly=True)
        fact = Fact(event.key, event.value, head.version, to_datetime(head.at_us), origin.actor, origin.run)
        written[fact.key] = fact
        for trigger in fired[fact.key]:
            _start_triggered_run(transaction, trigger, fact, origin)
        wake_ups.wake(transaction, stream, head.version, origin.actor)
    return written
