"""This module moves a test database's clock forward, and runs the work that falls due on the way."""

import asyncio
from functools import partial

from orchestrator.app.orchestrator import Orchestrator
from orchestrator.backoff import Backoff
from orchestrator.durations import MAX_SECONDS, Duration, micros, seconds
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import InvalidInput, LimitExceeded, Refused, short_repr
from orchestrator.queries import timers
from orchestrator.scheduling.claim import ClaimedTask
from orchestrator.store import test_clock
from orchestrator.store.database_url import is_named_by_environment
from orchestrator.worker import crash_isolation
from orchestrator.worker.settings import for_drain
from orchestrator.worker.worker import Worker

# After this many timers, the remaining time is one jump. Otherwise a step that polls each second would make
# a simulated year take days.
MAX_STOPS = 10_000
# How long a step that a background worker is running gets to finish before the clock moves.
_STEP_S = 1.0


def advance(app: Orchestrator, duration: Duration) -> None:
    """Moves the database's clock forward at once, for every process that uses the database.

    The clock stops at each timer on the way, and the tasks that are due there are run. The clock stays ahead
    afterwards, so the database that `ORCHESTRATOR_DB` names is refused.
    """
    _advance(app, duration, None)


async def aadvance(app: Orchestrator, duration: Duration) -> None:
    """Moves a test database's clock forward as `advance` does, without blocking the event loop."""
    await asyncio.to_thread(_advance, app, duration, asyncio.get_running_loop())


def _advance(app: Orchestrator, duration: Duration, loop: asyncio.AbstractEventLoop | None) -> None:
    if not isinstance(app, Orchestrator):
        raise InvalidInput(f"advance takes an Orchestrator and then a duration, not {short_repr(app)}.")
    if is_named_by_environment(app._runtime.database, app._schema):
        raise Refused(
            f"advance would move the clock of {app._runtime.database.name} permanently, and ORCHESTRATOR_DB "
            "names that database, so real runs may be in it. Give the test's Orchestrator a database of its "
            "own, as the saga_app fixture does."
        )
    config, left_us = app._runtime.config, micros(seconds(duration, "duration"))
    if app._runtime.database.read(test_clock.ahead_us) + left_us > micros(10 * MAX_SECONDS):
        raise LimitExceeded("That would put the clock over 1,000 years ahead, which is the limit.")
    stops, blocked = 0, set[ClaimedTask]()
    while True:
        (worker := Worker(config, for_drain(), loop)).run()
        if _wait_for_running_steps(blocked):
            continue
        if not left_us:
            return
        stops += 1
        move = partial(
            _move_to_next_timer, max_us=left_us, claim_us=worker.next_claim_us, skip_timers=stops > MAX_STOPS
        )
        left_us -= config.engine.commit(move)


def _wait_for_running_steps(blocked: set[ClaimedTask]) -> bool:
    """Waits briefly for the steps that are running in this process, and returns whether there were any.

    A jump of the test clock would expire their leases. A step that does not finish in time is added to
    `blocked`, and is not waited for again.
    """

    def running() -> set[ClaimedTask]:
        return set(crash_isolation.PROCESS.claims()) - blocked

    if not (awaited := running()):
        return False
    backoff = Backoff(_STEP_S, shortest_s=0.002, longest_s=0.002)
    while awaited & running() and not backoff.has_expired:
        backoff.pause()
    blocked |= awaited & running()
    return True


def _move_to_next_timer(
    transaction: Transaction, max_us: int, claim_us: int | None, skip_timers: bool
) -> int:
    """Moves the clock to the next timer, but by at most `max_us`, and returns how far it moved."""
    now_us = transaction.now_us
    due = timers.due(transaction.connection, now_us, transaction.cache.unreadable)
    # The clock has run on since the drain, so something may be due already.
    next_us = now_us if due.commands else min(filter(None, (due.next_us, claim_us)), default=None)
    by_us = max_us if skip_timers or next_us is None else min(max(next_us - now_us, 0), max_us)
    test_clock.move(transaction.connection, by_us)
    return by_us
