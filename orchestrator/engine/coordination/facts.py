"""Writes facts. The runs that they start and the steps that they wake share the commit."""

from collections.abc import Mapping

from orchestrator.durations import to_datetime
from orchestrator.engine.coordination import triggers, waking
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Conflict
from orchestrator.events.envelope import FACT_PREFIX
from orchestrator.projections import facts as queries
from orchestrator.rules import facts
from orchestrator.rules.facts import Origin, Value
from orchestrator.saga.fact import Fact


def expect(transaction: Transaction, versions: Mapping[str, int]) -> None:
    """Holds the facts at these versions until the commit. A `Conflict` has them all as they are, by key."""
    streams = [FACT_PREFIX + key for key in versions]
    transaction.registers.hold(streams)
    heads = dict(zip(versions, transaction.registers.read_all(streams), strict=True))
    if problem := facts.moved_on({key: head.version for key, head in heads.items()}, versions):
        transaction.flush()
        raise Conflict(problem, queries.latest(transaction.connection, versions))


def put(
    transaction: Transaction, origin: Origin, values: Mapping[str, Value], versions: Mapping[str, int]
) -> dict[str, Fact]:
    expect(transaction, versions)
    registers, written = transaction.registers, {}
    events = [
        facts.write(registers.read(FACT_PREFIX + key).event, key, values[key], origin) for key in values
    ]
    fired = triggers.set_off_by(transaction, values, origin)
    for event in events:
        stream = FACT_PREFIX + event.key
        head = registers.append(stream, event, origin.actor, quietly=True)
        fact = Fact(event.key, event.value, head.version, to_datetime(head.at_us), origin.actor, origin.run)
        written[fact.key] = fact
        for trigger in fired[fact.key]:
            triggers.fire(transaction, trigger, fact, origin)
        waking.wake(transaction, stream, head.version, origin.actor)
    return written
