"""Keeps the bids of a round that has not closed out of the events that readers get.

MERGED: Folds a decision's stream, and finds decisions by their rows.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from sqlalchemy import BigInteger, ColumnElement, bindparam, func, select

from orchestrator.coordination.decisions.state import DecisionState, evolve, opened
from orchestrator.errors import NotFound
from orchestrator.events.catalog import decode, misplaced
from orchestrator.events.decisions import DecisionOpening
from orchestrator.events.envelope import DECISION_PREFIX, RUN_PREFIX, Event, Record
from orchestrator.events.types import Payload
from orchestrator.limits import MAX_COUNT
from orchestrator.queries.token_scope import TokenScope
from orchestrator.store import log
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, among, begins_with, bounds, constant, indexed
from orchestrator.store.tables import DECISIONS, EVENTS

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
    reach: TokenScope | None = None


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
            if state is None and isinstance(event, DecisionOpening):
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


_BID = "BidEntered"
# All that can follow a round's first bid while it is sealed. A round that is withdrawn never closes.
_WHILE_SEALED = _BID, "DecisionWithdrawn"
_CLOSING = "TermBegan", "DecisionMade", "DecisionEscalated", "DecisionResolved", "DecisionOverridden"


def _last(stream: ColumnElement[str], *types: str) -> ColumnElement[int]:
    of_type = EVENTS.c.type.in_([constant(each) for each in types])
    return (
        select(func.coalesce(func.max(EVENTS.c.version), 0))
        .where(EVENTS.c.stream == stream, of_type)
        .scalar_subquery()
    )


_LAST_BID_AND_CLOSE = Statement(
    select(_last(bindparam("stream"), _BID), _last(bindparam("stream"), *_CLOSING))
)
_OPEN_WITH_BIDS = Statement(
    indexed(select(DECISIONS.c.stream), DECISIONS, "by_state")
    .where(DECISIONS.c.state == constant("open"), DECISIONS.c.kind == constant("auction"))
    .where(_last(DECISIONS.c.stream, _BID) > _last(DECISIONS.c.stream, *_CLOSING))
    .limit(1)
)


def suspects(records: list[Record]) -> list[Record]:
    """Gives the records that may be sealed, which is told without the database."""
    return [each for each in records if each.type in _WHILE_SEALED]


def sealed_positions(connection: Connection, records: list[Record]) -> set[int]:
    """Gives the positions of those `suspects` that are sealed now."""
    closed_at = {}
    for stream in {each.stream for each in records}:
        [(last_bid, last_close)] = connection.rows(_LAST_BID_AND_CLOSE, stream=stream)
        if last_bid > last_close:
            closed_at[stream] = last_close
    return {each.position for each in records if each.version > closed_at.get(each.stream, each.version)}


def sealed(event: Event) -> Event:
    """Gives the event without the bid's terms, and without its hash, which would confirm a guess."""
    hidden = dict.fromkeys(("cost", "offers", "reason")) if event.type == _BID else {}
    return replace(event, data=event.data | hidden, hash="")


def open_auction_with_bids(connection: Connection) -> str | None:
    """Gives the id of an open auction that has a sealed bid, if there is one."""
    return next(
        (stream.removeprefix(DECISION_PREFIX) for (stream,) in connection.rows(_OPEN_WITH_BIDS)), None
    )
