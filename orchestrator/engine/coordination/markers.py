"""Claims, releases and expires the claims on a marker."""

from collections.abc import Callable

from orchestrator.engine.transaction import Transaction
from orchestrator.events.envelope import MARKER_PREFIX
from orchestrator.projections import markers as queries
from orchestrator.projections.markers import Marker
from orchestrator.projections.projector import project_marker
from orchestrator.rules import markers
from orchestrator.rules.markers import MarkerEvent, MarkerState


def change(
    transaction: Transaction, key: str, rule: Callable[[MarkerState], list[MarkerEvent]], actor: str
) -> Marker:
    """Its rows are its state, so a command costs the same however many claims have come and gone."""
    stream, registers = MARKER_PREFIX + key, transaction.registers
    version = registers.hold_latest(stream).version
    stakes = {stake.agent: stake for stake in queries.stakes(transaction.connection, [key])[key]}
    before = state = MarkerState(key, version, stakes)
    for decide in (lambda state: markers.expire(state, transaction.now_us), rule):
        for event in decide(state):
            state = markers.evolve(state, event, registers.extend(stream, event, actor).at_us)
    project_marker(transaction.connection, before, state)
    return queries.marker(key, list(state.stakes.values()))
