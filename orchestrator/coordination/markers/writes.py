"""Claims, releases and expires the claims on a marker."""

from collections.abc import Callable

from orchestrator.coordination.markers import queries as marker_queries
from orchestrator.coordination.markers import rules as marker_rules
from orchestrator.coordination.markers.queries import Marker
from orchestrator.coordination.markers.rules import MarkerEvent, MarkerState
from orchestrator.engine.projector import project_marker
from orchestrator.engine.transaction import Transaction
from orchestrator.events.envelope import MARKER_PREFIX


def change(
    transaction: Transaction, key: str, rule: Callable[[MarkerState], list[MarkerEvent]], actor: str
) -> Marker:
    """Its rows are its state, so a command costs the same however many claims have come and gone."""
    stream, registers = MARKER_PREFIX + key, transaction.registers
    version = registers.hold_latest(stream).version
    stakes = {stake.agent: stake for stake in marker_queries.stakes(transaction.connection, [key])[key]}
    before = state = MarkerState(key, version, stakes)
    for decide in (lambda state: marker_rules.expire(state, transaction.now_us), rule):
        for event in decide(state):
            state = marker_rules.evolve(state, event, registers.extend(stream, event, actor).at_us)
    project_marker(transaction.connection, before, state)
    return marker_queries.marker(key, list(state.stakes.values()))
