"""This module reads votes, consensus and auctions from their events and rows, and hides sealed bids."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from sqlalchemy import ColumnElement, bindparam, func, select

from orchestrator.coordination.decisions.state import DecisionState, evolve, opened
from orchestrator.errors import NotFound
from orchestrator.events.decisions import DecisionOpening
from orchestrator.events.decoding import decode, misplaced
from orchestrator.events.envelope import DECISION_PREFIX, RUN_PREFIX, Event, Record
from orchestrator.events.types import Payload
from orchestrator.limits import MAX_COUNT
from orchestrator.queries.timers import DUE_DECISIONS
from orchestrator.queries.token_restriction import TokenRestriction
from orchestrator.store import log
from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Statement, begins_with, bounds, constant, indexed
from orchestrator.store.tables import DECISIONS, EVENTS

_OPENER = Statement(select(DECISIONS.c.run).where(DECISIONS.c.stream == bindparam("stream")))
_DUE = Statement(DUE_DECISIONS.limit(bindparam("limit")))

_BID = "BidEntered"
# These are the only events that can follow a round's first bid while the round is sealed. A withdrawn
# round never closes.
_WHILE_SEALED = _BID, "DecisionWithdrawn"
_CLOSING = "TermBegan", "DecisionMade", "DecisionEscalated", "DecisionResolved", "DecisionOverridden"


def _last_version(stream: ColumnElement[str], *types: str) -> ColumnElement[int]:
    of_type = EVENTS.c.type.in_([constant(each) for each in types])
    return (
        select(func.coalesce(func.max(EVENTS.c.version), 0))
        .where(EVENTS.c.stream == stream, of_type)
        .scalar_subquery()
    )


_LAST_BID_AND_CLOSE = Statement(
    select(_last_version(bindparam("stream"), _BID), _last_version(bindparam("stream"), *_CLOSING))
)
_OPEN_WITH_BIDS = Statement(
    indexed(select(DECISIONS.c.stream), DECISIONS, "by_state")
    .where(DECISIONS.c.state == constant("open"), DECISIONS.c.kind == constant("auction"))
    .where(_last_version(DECISIONS.c.stream, _BID) > _last_version(DECISIONS.c.stream, *_CLOSING))
    .limit(1)
)


class DecisionFilter(NamedTuple):
    """A `DecisionFilter` selects one page of group decisions (votes, consensus and auctions).

    `restriction` limits the page to what a restricted access token may see.
    """

    prefix: str
    state: str | None
    kind: str | None
    after: str | None
    limit: int
    restriction: TokenRestriction | None = None


def no_such_decision(decision_id: str) -> NotFound:
    """Returns the error for an id that names no vote, consensus or auction."""
    return NotFound(f"There is no decision with the id {decision_id!r} in this database.")


def require(connection: Connection, decision_id: str) -> None:
    """Raises `NotFound` unless a vote, consensus or auction has this id."""
    if not connection.rows(_OPENER, stream=DECISION_PREFIX + decision_id):
        raise no_such_decision(decision_id)


def opener(connection: Connection, decision_id: str) -> str | None:
    """Returns the id of the run that opened a vote, consensus or auction, or None if no run did."""
    for (run,) in connection.rows(_OPENER, stream=DECISION_PREFIX + decision_id):
        return None if run is None else str(run).removeprefix(RUN_PREFIX)
    raise no_such_decision(decision_id)


def replay(records: Iterable[Record]) -> Iterator[tuple[Record, Payload, DecisionState]]:
    """Replays a vote, consensus or auction. Yields each stored record, its event, and the state after it.

    The state is one object, which each later event changes in place.
    """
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


def read_history(
    connection: Connection, decision_id: str, version: int = MAX_COUNT
) -> list[tuple[Record, Payload, DecisionState]]:
    """Returns the stored records and events of a vote, consensus or auction, up to `version`.

    Each comes with the same state object, which is the state after the last of the events.
    """
    found = list(replay(log.of_stream(connection, DECISION_PREFIX + decision_id, limit=version)))
    if not found:
        raise no_such_decision(decision_id)
    return found


def read_state(connection: Connection, decision_id: str, version: int = MAX_COUNT) -> DecisionState:
    """Returns the state of a vote, consensus or auction at `version`, or by default its latest state.

    Raises `NotFound` if none has this id.
    """
    _, _, state = read_history(connection, decision_id, version)[-1]
    return state


def due(connection: Connection, by_us: int, excluded: set[str], limit: int) -> list[str]:
    """Returns the stream of each vote, consensus or auction with a deadline by `by_us`, earliest first."""
    return [stream for (stream,) in connection.rows(_DUE, now_us=by_us, avoid=list(excluded), limit=limit)]


def search(connection: Connection, wanted: DecisionFilter) -> list[str]:
    """Returns the id of each vote, consensus or auction that matches the filter, in order."""
    query = select(DECISIONS.c.stream).where(begins_with(DECISIONS.c.stream))
    for column, value in ((DECISIONS.c.state, wanted.state), (DECISIONS.c.kind, wanted.kind)):
        if value is not None:
            query = query.where(column == value)
    if wanted.restriction is not None:
        query = query.where(wanted.restriction.condition_for_stream(DECISIONS.c.run))
    page = Statement(query.order_by(DECISIONS.c.stream).limit(wanted.limit), once=True)
    rows = connection.rows(page, **bounds(DECISION_PREFIX, wanted.prefix, wanted.after))
    return [stream.removeprefix(DECISION_PREFIX) for (stream,) in rows]


def possibly_sealed(records: list[Record]) -> list[Record]:
    """Returns the events that, judging by type alone, could be from an auction round with secret bids."""
    return [each for each in records if each.type in _WHILE_SEALED]


def sealed_positions(connection: Connection, records: list[Record]) -> set[int]:
    """Returns the log positions of the events that belong to an auction round whose bids are still secret.

    `records` must come from `possibly_sealed`.
    """
    closed_at = {}
    for stream in {each.stream for each in records}:
        [(last_bid, last_close)] = connection.rows(_LAST_BID_AND_CLOSE, stream=stream)
        if last_bid > last_close:
            closed_at[stream] = last_close
    return {each.position for each in records if each.version > closed_at.get(each.stream, each.version)}


def without_bid_terms(event: Event) -> Event:
    """Returns an auction's event without the bid's cost, offers and reason, which are still secret.

    It also drops the event's hash, with which a reader could confirm a guess at the bid.
    """
    hidden = dict.fromkeys(("cost", "offers", "reason")) if event.type == _BID else {}
    return replace(event, data=event.data | hidden, hash="")


def open_auction_with_bids(connection: Connection) -> str | None:
    """Returns the id of an open auction that has a sealed bid, if there is one."""
    return next(
        (stream.removeprefix(DECISION_PREFIX) for (stream,) in connection.rows(_OPEN_WITH_BIDS)), None
    )
