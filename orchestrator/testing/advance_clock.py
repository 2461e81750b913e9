"""Moves a database's clock forward, and does what falls due on the way."""

import asyncio
import time
from functools import partial

from orchestrator.app.orchestrator import Orchestrator
from orchestrator.clock import steady
from orchestrator.durations import MAX_SECONDS, Duration, micros, seconds
from orchestrator.engine.claimed_task import ClaimedTask
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import InvalidInput, LimitExceeded, Refused, shown
from orchestrator.queries import timers
from orchestrator.store import test_clock
from orchestrator.store.location import is_named_by_environment
from orchestrator.worker import crash_isolation
from orchestrator.worker.settings import for_drain
from orchestrator.worker.worker import Worker

# A step that polls each second must not make a year take days. After so many, the rest is one jump.
MAX_STOPS = 10_000
_STEP_S = 1.0


def advance(app: Orchestrator, duration: Duration) -> None:
    """Let this much time pass at once, for every process on the database. It drains at each timer.

    The clock stays ahead, so the database that `ORCHESTRATOR_DB` names is refused.
    """
    _advance(app, duration, None)


async def aadvance(app: Orchestrator, duration: Duration) -> None:
    """The awaitable twin of `advance`."""
    await asyncio.to_thread(_advance, app, duration, asyncio.get_running_loop())


def _advance(app: Orchestrator, duration: Duration, loop: asyncio.AbstractEventLoop | None) -> None:
    if not isinstance(app, Orchestrator):
        raise InvalidInput(f"advance takes an Orchestrator and then a duration, not {shown(app)}.")
    if is_named_by_environment(app._runtime.database, app._schema):
        raise Refused(
            f"advance would move the clock of {app._runtime.database.name} for good, and ORCHESTRATOR_DB "
            "names that database, so real runs may be in it. Give the test's Orchestrator a database of its "
            "own, as the saga_app fixture does."
        )
    host, left_us = app._runtime.host, micros(seconds(duration, "duration"))
    if app._runtime.database.read(test_clock.ahead_us) + left_us > micros(10 * MAX_SECONDS):
        raise LimitExceeded("That would put the clock over 1,000 years ahead, which is the limit.")
    stops, blocked = 0, set[ClaimedTask]()
    while True:
        (worker := Worker(host, for_drain(), loop)).run()
        if _waited_for_workers(blocked):
            continue
        if not left_us:
            return
        stops += 1
        move = partial(_move, most_us=left_us, claim_us=worker.next_claim_us, at_once=stops > MAX_STOPS)
        left_us -= host.engine.commit(move)


def _waited_for_workers(blocked: set[ClaimedTask]) -> bool:
    """A jump would take their leases from this process's workers. A step that blocks is awaited once."""

    def running() -> set[ClaimedTask]:
        return set(crash_isolation.PROCESS.claims()) - blocked

    if not (awaited := running()):
        return False
    until = steady() + _STEP_S
    while awaited & running() and steady() < until:
        time.sleep(0.002)
    blocked |= awaited & running()
    return True


def _move(transaction: Transaction, most_us: int, claim_us: int | None, at_once: bool) -> int:
    """To the next timer, if that is nearer. Gives by how much."""
    now_us = transaction.now_us
    due = timers.due(transaction.connection, now_us, transaction.memory.unreadable)
    # The clock has run on since the drain, so something may be due already.
    next_us = now_us if due.commands else min(filter(None, (due.next_us, claim_us)), default=None)
    by_us = most_us if at_once or next_us is None else min(max(next_us - now_us, 0), most_us)
    test_clock.move(transaction.connection, by_us)
    return by_us
