"""Books a call's turn under a rate that all workers share."""

from math import ceil
from typing import NamedTuple

from orchestrator.engine.transaction import Transaction
from orchestrator.limits import MAX_POSITION
from orchestrator.rules.lanes import brief
from orchestrator.store import rates
from orchestrator.store.database import Busy


class Turn(NamedTuple):
    """It begins in `wait_s`, and the next call's at `until_us`."""

    bucket: str
    wait_s: float
    until_us: int


def book(transaction: Transaction, name: str, span_s: float, timeout_us: int | None) -> Turn | None:
    """A turn after `timeout_us` could not be used, so it is not booked."""
    connection, bucket = transaction.connection, f"throttle:{brief(name)}"
    if not transaction.try_lock(bucket):
        raise Busy(f"Throttle {name!r} is held by another transaction.")
    turn_us = max(rates.next_us(connection, bucket), now_us := transaction.now_us)
    if timeout_us is not None and turn_us >= timeout_us:
        return None
    turn = Turn(bucket, (turn_us - now_us) / 1e6, min(turn_us + ceil(span_s * 1e6), MAX_POSITION))
    rates.book(connection, bucket, turn.until_us, now_us)
    return turn


def give_back(transaction: Transaction, turn: Turn) -> None:
    """The line shortens once all later turns are given back too. Those that stand are never moved."""
    rates.unbook(transaction.connection, turn.bucket, turn.until_us)
