"""Keeps the bids of a round that has not closed out of the events that readers get."""

from dataclasses import replace

from sqlalchemy import ColumnElement, bindparam, func, select

from orchestrator.events.envelope import DECISION_PREFIX, Event, Record
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, constant, indexed
from orchestrator.store.tables import DECISIONS, EVENTS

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
