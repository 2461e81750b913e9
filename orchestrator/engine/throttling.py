"""Books a call's turn under a rate that all workers share."""

from math import ceil

from orchestrator.engine.transaction import Transaction
from orchestrator.limits import MAX_POSITION
from orchestrator.rules.lanes import brief
from orchestrator.store import rates
from orchestrator.store.database import Busy


def book(transaction: Transaction, name: str, span_s: float, until_us: int | None) -> float | None:
    """Returns the seconds until its turn. The next call's turn is `span_s` after that.

    A turn after `until_us` could not be used, so it is not booked: retries would lengthen the line for ever.
    """
    connection, bucket = transaction.connection, f"throttle:{brief(name)}"
    if not transaction.try_lock(bucket):
        raise Busy(f"Throttle {name!r} is held by another transaction.")
    turn_us = max(rates.next_us(connection, bucket), now_us := transaction.now_us)
    if until_us is not None and turn_us >= until_us:
        return None
    rates.set_next(connection, bucket, min(turn_us + ceil(span_s * 1e6), MAX_POSITION), now_us)
    return (turn_us - now_us) / 1e6
