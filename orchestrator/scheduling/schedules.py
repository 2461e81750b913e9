"""This module sets, removes and fires cron schedules.

A firing is committed together with the run that it starts, under the schedule's lock, so it happens once.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.durations import to_datetime
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import InvalidInput, NotFound
from orchestrator.events.decoding import Unreadable
from orchestrator.events.envelope import RUN_PREFIX, SCHEDULE_PREFIX
from orchestrator.events.types import ScheduleFired, ScheduleRemoved, ScheduleSet
from orchestrator.rules import cron
from orchestrator.rules.graph import Graph
from orchestrator.rules.run import StartRun
from orchestrator.rules.seeds_and_hashes import same_value

# Returns the plan of the saga with this name, or None if this process does not have the saga's code.
PlanLookup = Callable[[str], Graph | None]

# No firing is lost if workers are absent for less than this, as they may be during a deploy.
_CATCH_UP_US = 3_600 * 1_000_000


def put(
    transaction: Transaction,
    name: str,
    wanted: ScheduleSet,
    graph: Graph,
    plan_for: Callable[[str, Any], Graph | None],
    actor: str,
) -> None:
    """Creates or changes a schedule. Equal settings change nothing, so every process may declare them.

    A change first starts the runs that are due under the old settings. Those runs get the old saga and input
    if `plan_for` finds code for them. Otherwise they get the new saga and input, whose plan is `graph`.
    """
    head, settings = transaction.registers.lock_and_read(SCHEDULE_PREFIX + name), wanted.model_dump()
    firings: list[ScheduleFired] = []
    if isinstance(old := head.event, ScheduleSet | ScheduleFired):
        if same_value(old.model_dump(include={*settings}), settings):
            return
        if (old_graph := plan_for(old.saga, old.input)) is None:
            old = old.model_copy(update={"saga": wanted.saga, "input": wanted.input})
        graph, firings = old_graph or graph, _due_firings(name, old, head.at_us, transaction.now_us)
    _append_and_start(transaction, name, [*firings, wanted], graph, actor)


def remove(transaction: Transaction, name: str, actor: str) -> None:
    """Removes a schedule. Raises `NotFound` if no schedule has ever had this name."""
    latest = transaction.registers.lock_and_read(SCHEDULE_PREFIX + name).event
    if latest is None:
        raise NotFound(f"There is no schedule named {name!r}.")
    if not isinstance(latest, ScheduleRemoved):
        transaction.registers.append(SCHEDULE_PREFIX + name, ScheduleRemoved(), actor)


def fire(transaction: Transaction, stream: str, plans: PlanLookup, actor: str) -> bool:
    """Starts the runs that a schedule is due to start. Returns False if another transaction holds it.

    If this process cannot fire the schedule, it logs why, and leaves the schedule for another worker.
    """
    name = stream.removeprefix(SCHEDULE_PREFIX)
    try:
        latest = transaction.registers.read(stream)
        if not isinstance(latest.event, ScheduleSet | ScheduleFired):
            return True
        graph = plans(latest.event.saga)
        if graph is None:
            raise NotFound(f"This worker has no saga named {latest.event.saga!r}.")
        if transaction.registers.try_lock(stream) != latest:
            return False
        _append_and_start(
            transaction,
            name,
            _due_firings(name, latest.event, latest.at_us, transaction.now_us),
            graph,
            actor,
        )
    except (InvalidInput, NotFound, Unreadable) as error:
        transaction.cache.log_once(f"Schedule {name!r} is due, and waits for another worker. {error}")
    return True


def _due_firings(
    name: str, latest: ScheduleSet | ScheduleFired, since_us: int, now_us: int
) -> list[ScheduleFired]:
    """Returns an event for each scheduled time that has passed, or after a long outage only for the last."""
    expression, zone, times = latest.cron, latest.timezone, list[int]()
    time_us = cron.next_after(expression, zone, since_us)
    missed = False
    if now_us - time_us >= _CATCH_UP_US:
        times.append(cron.latest_until(expression, zone, time_us, now_us))
        missed = times[0] != time_us
    else:
        while time_us <= now_us:
            times.append(time_us)
            time_us = cron.next_after(expression, zone, time_us)
    runs = (f"{name}-{to_datetime(each):%Y-%m-%dT%H:%MZ}" for each in times)
    return [
        ScheduleFired(
            run=run, missed=missed, saga=latest.saga, input=latest.input, cron=expression, timezone=zone
        )
        for run in runs
    ]


def _append_and_start(
    transaction: Transaction,
    name: str,
    events: Sequence[ScheduleSet | ScheduleFired],
    graph: Graph,
    actor: str,
) -> None:
    """Appends a schedule's events, and then starts the runs that they name.

    The order matters. On PostgreSQL, loading a run moves the transaction's clock on, and a firing time that
    passed before an event's timestamp would be skipped.
    """
    for event in events:
        transaction.registers.append(SCHEDULE_PREFIX + name, event, actor)
    for event in events:
        if isinstance(event, ScheduleFired) and transaction.peek_or_load(RUN_PREFIX + event.run) is None:
            start = StartRun(event.saga, os.urandom(16).hex(), event.input, {"schedule": name})
            transaction.execute(transaction.get_or_create(RUN_PREFIX + event.run, graph, actor), start, actor)
