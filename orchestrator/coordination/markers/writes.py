"""This module changes the claims on a marker (a key that agents compete for), and updates their rows."""

from collections.abc import Callable

from sqlalchemy import bindparam, delete

from orchestrator.coordination.markers import queries as marker_queries
from orchestrator.coordination.markers import rules as marker_rules
from orchestrator.coordination.markers.queries import Marker
from orchestrator.coordination.markers.rules import MarkerEvent, MarkerState
from orchestrator.engine.transaction import Transaction
from orchestrator.events.envelope import MARKER_PREFIX
from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Insert, Statement, columns_from
from orchestrator.store.tables import MARKER_CLAIMS

_UPSERT_CLAIMS = Insert(MARKER_CLAIMS, replace=columns_from(MARKER_CLAIMS, "until_us"))
_DELETE_CLAIM = Statement(
    delete(MARKER_CLAIMS).where(
        MARKER_CLAIMS.c.stream == bindparam("marker"), MARKER_CLAIMS.c.sequence == bindparam("number")
    )
)


def change(
    transaction: Transaction, key: str, rule: Callable[[MarkerState], list[MarkerEvent]], actor: str
) -> Marker:
    """Changes the claims on a marker (a key that agents compete for), and returns the updated marker.

    It locks the marker, expires its overdue claims, and appends the events that `rule` returns. The marker's
    state is read from its rows, so the cost does not grow with the marker's history.
    """
    stream, registers = MARKER_PREFIX + key, transaction.registers
    version = registers.lock_and_read(stream).version
    claims = marker_queries.active_claims(transaction.connection, [key])[key]
    before = state = MarkerState(key, version, {claim.agent: claim for claim in claims})
    for decide in (lambda state: marker_rules.expire(state, transaction.now_us), rule):
        for event in decide(state):
            state = marker_rules.evolve(
                state, event, registers.append_unprojected(stream, event, actor).at_us
            )
    _project(transaction.connection, before, state)
    return marker_queries.marker_of(key, list(state.claims.values()))


def _project(connection: Connection, before: MarkerState, after: MarkerState) -> None:
    stream, old = MARKER_PREFIX + after.key, set(before.claims.values())
    for sequence in {each.sequence for each in old} - {each.sequence for each in after.claims.values()}:
        connection.send(_DELETE_CLAIM, marker=stream, number=sequence)
    connection.insert(_UPSERT_CLAIMS, [(stream, *each) for each in after.claims.values() if each not in old])
