"""Records triggers, and starts their runs. A trigger names a recorded plan, so writers need no code."""

import os
from collections.abc import Iterable
from dataclasses import asdict
from typing import NamedTuple

from orchestrator.engine.runs import unused_stream
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import NotFound, nearest
from orchestrator.events.envelope import TRIGGER_PREFIX
from orchestrator.events.facts import TriggerRemoved, TriggerSet
from orchestrator.events.types import Source
from orchestrator.projections import facts
from orchestrator.rules.commands import Halt, Start
from orchestrator.rules.facts import Origin, fires
from orchestrator.rules.graph import Graph
from orchestrator.saga.fact import Fact


class Armed(NamedTuple):
    graph: Graph
    max_depth: int


def declare(transaction: Transaction, graph: Graph, patterns: list[str], max_depth: int, actor: str) -> None:
    """The same again changes nothing, so every process may as it starts."""
    stream = TRIGGER_PREFIX + graph.plan.saga
    wanted = TriggerSet(patterns=patterns, plan=graph.digest, max_depth=max_depth)
    if transaction.registers.insist(stream, lambda latest: [] if latest == wanted else [wanted], actor):
        transaction.record_plan(graph, actor)
        transaction.flush()


def remove(transaction: Transaction, saga: str, actor: str) -> None:
    stream = TRIGGER_PREFIX + saga
    latest = transaction.registers.hold_latest(stream).event
    if latest is None:
        raise NotFound(
            f"Saga {saga!r} has no trigger.{nearest(saga, facts.triggers(transaction.connection))}"
        )
    if isinstance(latest, TriggerSet):
        transaction.registers.append(stream, TriggerRemoved(), actor, quietly=True)
        transaction.flush()


def set_off_by(transaction: Transaction, keys: Iterable[str], origin: Origin) -> dict[str, list[Armed]]:
    connection, plans = transaction.connection, transaction.memory.plans
    recorded = facts.triggers(connection).values()
    return {
        key: [
            Armed(plans.whole_graph(connection, each.plan), each.max_depth)
            for each in recorded
            if fires(each, key, origin)
        ]
        for key in keys
    }


def fire(transaction: Transaction, trigger: Armed, fact: Fact, origin: Origin) -> None:
    saga, actor = trigger.graph.plan.saga, origin.actor
    source = Source(fact=fact.key, version=fact.version, depth=origin.depth + 1)
    given = asdict(fact) | {"at": fact.at and fact.at.isoformat()}
    stream_id = unused_stream(transaction, f"{saga}:{fact.key}:{fact.version}")
    stream = transaction.get_or_begin(stream_id, trigger.graph, actor)
    transaction.execute(
        stream, Start(saga, os.urandom(16).hex(), given, {"fact": fact.key}, source=source), actor
    )
    if source.depth > trigger.max_depth:
        for task in list(stream.state.open):
            transaction.execute(stream, Halt(task, trigger.max_depth), actor)
