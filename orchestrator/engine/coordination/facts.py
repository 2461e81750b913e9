"""Writes facts. The runs that they start and the steps that they wake share the commit."""

from collections.abc import Mapping
from functools import partial

from orchestrator.durations import to_datetime
from orchestrator.engine.coordination import triggers, waking
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Conflict
from orchestrator.events.envelope import FACT_PREFIX, TYPE_PREFIX
from orchestrator.projections import facts as queries
from orchestrator.rules import facts
from orchestrator.rules.facts import Origin, Value
from orchestrator.saga.fact import Fact


def declare_types(transaction: Transaction, patterns: Mapping[str, bool], actor: str) -> None:
    for pattern, typed in patterns.items():
        if transaction.registers.insist(TYPE_PREFIX + pattern, partial(facts.set_type, typed=typed), actor):
            transaction.flush()


def expect(transaction: Transaction, versions: Mapping[str, int], own: tuple[str, int] | None = None) -> None:
    """Holds the facts at these versions until the commit. A `Conflict` has them all as they are, by key.

    What the run and task `own` has written since does not count.
    """
    streams, connection = [FACT_PREFIX + key for key in versions], transaction.connection
    transaction.registers.hold(streams)
    found = {
        key: head.version for key, head in zip(versions, transaction.registers.read_all(streams), strict=True)
    }
    if found == versions:
        return
    transaction.flush()
    for key, version in versions.items():
        if own and version < found[key] and queries.sole_writer(connection, key, version) == own:
            found[key] = version
    if problem := facts.moved_on(found, versions):
        raise Conflict(problem, queries.latest(connection, versions))


def put(
    transaction: Transaction, origin: Origin, values: Mapping[str, Value], versions: Mapping[str, int]
) -> dict[str, Fact]:
    own = (origin.run, origin.task) if origin.replaces_own and origin.run and origin.task else None
    expect(transaction, versions, own)
    registers, written = transaction.registers, {}
    typed = [] if all(each.is_checked for each in values.values()) else queries.typed(transaction.connection)
    events = [facts.write(key, value, origin, typed) for key, value in values.items()]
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
