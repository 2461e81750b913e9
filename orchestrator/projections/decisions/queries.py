"""Folds a decision's stream, and finds decisions by their rows."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sqlalchemy import BigInteger, bindparam, select

from orchestrator.errors import NotFound
from orchestrator.events.decisions import Opening
from orchestrator.events.envelope import DECISION_PREFIX, RUN_PREFIX, Record
from orchestrator.events.types import Payload
from orchestrator.events.upcasting import decode, misplaced
from orchestrator.limits import MAX_COUNT
from orchestrator.projections.reach import Reach
from orchestrator.rules.decisions.state import DecisionState, evolve, opened
from orchestrator.store import log
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, among, begins_with, bounds, indexed
from orchestrator.store.tables import DECISIONS

DUE = (
    indexed(select(DECISIONS.c.stream), DECISIONS, "due")
    .where(DECISIONS.c.due_us <= bindparam("now_us", type_=BigInteger), ~among(DECISIONS.c.stream, "avoid"))
    .order_by(DECISIONS.c.due_us)
)
_EXISTS = Statement(select(DECISIONS.c.run).where(DECISIONS.c.stream == bindparam("stream")))
_DUE = Statement(DUE.limit(bindparam("limit")))


class Listing(NamedTuple):
    prefix: str
    state: str | None
    kind: str | None
    after: str | None
    limit: int
    reach: Reach | None = None


def no_such_decision(decision_id: str) -> NotFound:
    return NotFound(f"There is no decision with the id {decision_id!r} in this database.")


def require(connection: Connection, decision_id: str) -> None:
    if not connection.rows(_EXISTS, stream=DECISION_PREFIX + decision_id):
        raise no_such_decision(decision_id)


def opener(connection: Connection, decision_id: str) -> str | None:
    """Gives the id of the run that opened the decision, if one did."""
    for (run,) in connection.rows(_EXISTS, stream=DECISION_PREFIX + decision_id):
        return None if run is None else str(run).removeprefix(RUN_PREFIX)
    raise no_such_decision(decision_id)


def unfold(records: Iterable[Record]) -> Iterator[tuple[Record, Payload, DecisionState]]:
    """Each event of one decision, with the one state that they all change."""
    state: DecisionState | None = None
    for record in records:
        event = decode(record, whole=True)
        try:
            if state is None and isinstance(event, Opening):
                state = opened(record.stream.removeprefix(DECISION_PREFIX), event, record.at_us)
            elif state is None or record.version != state.version + 1:
                raise LookupError(record.version)
            else:
                evolve(state, event, record.at_us, record.actor)
        except LookupError as error:
            raise misplaced(record) from error
        yield record, event, state


def story(
    connection: Connection, decision_id: str, version: int = MAX_COUNT
) -> list[tuple[Record, Payload, DecisionState]]:
    found = list(unfold(log.of_stream(connection, DECISION_PREFIX + decision_id, limit=version)))
    if not found:
        raise no_such_decision(decision_id)
    return found


def fold(connection: Connection, decision_id: str, version: int = MAX_COUNT) -> DecisionState:
    return story(connection, decision_id, version)[-1][2]


def due(connection: Connection, by_us: int, avoid: set[str], limit: int) -> list[str]:
    """Their streams."""
    return [stream for (stream,) in connection.rows(_DUE, now_us=by_us, avoid=list(avoid), limit=limit)]


def search(connection: Connection, wanted: Listing) -> list[str]:
    """Their ids, in order."""
    query = select(DECISIONS.c.stream).where(begins_with(DECISIONS.c.stream))
    for column, value in ((DECISIONS.c.state, wanted.state), (DECISIONS.c.kind, wanted.kind)):
        if value is not None:
            query = query.where(column == value)
    if wanted.reach is not None:
        query = query.where(wanted.reach.of_run(DECISIONS.c.run))
    page = Statement(query.order_by(DECISIONS.c.stream).limit(wanted.limit), once=True)
    rows = connection.rows(page, **bounds(DECISION_PREFIX, wanted.prefix, wanted.after))
    return [stream.removeprefix(DECISION_PREFIX) for (stream,) in rows]
