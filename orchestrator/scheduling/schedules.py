"""Sets, removes and fires schedules. A firing and its run share a commit, under the schedule's lock."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.durations import to_datetime
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import InvalidInput, NotFound
from orchestrator.events.catalog import Unreadable
from orchestrator.events.envelope import RUN_PREFIX, SCHEDULE_PREFIX
from orchestrator.events.types import ScheduleFired, ScheduleRemoved, ScheduleSet
from orchestrator.rules import cron
from orchestrator.rules.commands import StartRun
from orchestrator.rules.derived_keys import same_value
from orchestrator.rules.graph import Graph

# A saga's name to its plan, if this process has its code.
Plans = Callable[[str], Graph | None]

# A gap without workers that is shorter than this, as in a deploy, loses no firing.
_CATCH_UP_US = 3_600 * 1_000_000


def put(
    transaction: Transaction,
    name: str,
    wanted: ScheduleSet,
    graph: Graph,
    plan_for: Callable[[str, Any], Graph | None],
    actor: str,
) -> None:
    """The same settings again change nothing, so every process may declare its schedules as it starts.

    Other settings first fire what is due by the old ones. Those runs have the old saga and input if
    `plan_for` finds code for them, and otherwise the new ones, whose plan is `graph`.
    """
    head, mine = transaction.registers.hold_latest(SCHEDULE_PREFIX + name), wanted.model_dump()
    firings: list[ScheduleFired] = []
    if isinstance(old := head.event, ScheduleSet | ScheduleFired):
        if same_value(old.model_dump(include={*mine}), mine):
            return
        if (old_graph := plan_for(old.saga, old.input)) is None:
            old = old.model_copy(update={"saga": wanted.saga, "input": wanted.input})
        graph, firings = old_graph or graph, _due(name, old, head.at_us, transaction.now_us)
    _record(transaction, name, [*firings, wanted], graph, actor)


def remove(transaction: Transaction, name: str, actor: str) -> None:
    latest = transaction.registers.hold_latest(SCHEDULE_PREFIX + name).event
    if latest is None:
        raise NotFound(f"There is no schedule named {name!r}.")
    if not isinstance(latest, ScheduleRemoved):
        transaction.registers.append(SCHEDULE_PREFIX + name, ScheduleRemoved(), actor)


def fire(transaction: Transaction, stream: str, plans: Plans, actor: str) -> bool:
    """False if another transaction holds it. One that cannot fire here is reported, and left for others."""
    name = stream.removeprefix(SCHEDULE_PREFIX)
    try:
        seen = transaction.registers.read(stream)
        if not isinstance(seen.event, ScheduleSet | ScheduleFired):
            return True
        graph = plans(seen.event.saga)
        if graph is None:
            raise NotFound(f"This worker has no saga named {seen.event.saga!r}.")
        if transaction.registers.lock(stream) != seen:
            return False
        _record(transaction, name, _due(name, seen.event, seen.at_us, transaction.now_us), graph, actor)
    except (InvalidInput, NotFound, Unreadable) as error:
        transaction.memory.complain(f"Schedule {name!r} is due, and waits for another worker. {error}")
    return True


def _due(name: str, latest: ScheduleSet | ScheduleFired, since_us: int, now_us: int) -> list[ScheduleFired]:
    """One for each time that has come. After a long outage, one for the latest alone."""
    line, zone, times = latest.cron, latest.timezone, list[int]()
    time_us = cron.next_after(line, zone, since_us)
    missed = False
    if now_us - time_us >= _CATCH_UP_US:
        times.append(cron.latest_until(line, zone, time_us, now_us))
        missed = times[0] != time_us
    else:
        while time_us <= now_us:
            times.append(time_us)
            time_us = cron.next_after(line, zone, time_us)
    runs = (f"{name}-{to_datetime(each):%Y-%m-%dT%H:%MZ}" for each in times)
    return [
        ScheduleFired(run=run, missed=missed, saga=latest.saga, input=latest.input, cron=line, timezone=zone)
        for run in runs
    ]


def _record(
    transaction: Transaction,
    name: str,
    events: Sequence[ScheduleSet | ScheduleFired],
    graph: Graph,
    actor: str,
) -> None:
    """Append the events, and then start the runs that they name.

    Loading a run moves a server's clock on, and a time that passed before an event would never fire.
    """
    for event in events:
        transaction.registers.append(SCHEDULE_PREFIX + name, event, actor)
    for event in events:
        if isinstance(event, ScheduleFired) and transaction.peek_or_load(RUN_PREFIX + event.run) is None:
            start = StartRun(event.saga, os.urandom(16).hex(), event.input, {"schedule": name})
            transaction.execute(transaction.get_or_begin(RUN_PREFIX + event.run, graph, actor), start, actor)
