"""Sets, removes and fires schedules. A firing and its run share a commit, under the schedule's lock."""

import os
from collections.abc import Callable

from orchestrator.durations import to_datetime
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import InvalidInput, NotFound
from orchestrator.events.envelope import RUN_PREFIX, SCHEDULE_PREFIX
from orchestrator.events.types import ScheduleFired, ScheduleRemoved, ScheduleSet
from orchestrator.events.upcasting import Unreadable
from orchestrator.rules import cron
from orchestrator.rules.commands import Start
from orchestrator.rules.graph import Graph
from orchestrator.rules.keys import same_value

# A saga's name to its plan, if this process has its code.
Plans = Callable[[str], Graph | None]


def put(transaction: Transaction, name: str, wanted: ScheduleSet, actor: str) -> None:
    """The same settings again change nothing, so every process may declare its schedules as it starts."""
    latest, mine = transaction.registers.hold_latest(SCHEDULE_PREFIX + name).event, wanted.model_dump()
    if not (
        isinstance(latest, ScheduleSet | ScheduleFired)
        and same_value(latest.model_dump(include={*mine}), mine)
    ):
        transaction.registers.append(SCHEDULE_PREFIX + name, wanted, actor)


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
        _start(transaction, name, seen.event, seen.at_us, graph, actor)
    except (InvalidInput, NotFound, Unreadable) as error:
        transaction.memory.complain(f"Schedule {name!r} is due, and waits for another worker. {error}")
    return True


def _start(
    transaction: Transaction,
    name: str,
    latest: ScheduleSet | ScheduleFired,
    since_us: int,
    graph: Graph,
    actor: str,
) -> None:
    line, zone, now_us = latest.cron, latest.timezone, transaction.now_us
    first_us = cron.next_after(line, zone, since_us)
    if first_us > now_us:
        return
    time_us = cron.latest_until(line, zone, first_us, now_us)
    run = f"{name}-{to_datetime(time_us):%Y-%m-%dT%H:%MZ}"
    fired = ScheduleFired(
        run=run, missed=time_us != first_us, saga=latest.saga, input=latest.input, cron=line, timezone=zone
    )
    exists = transaction.peek_or_load(RUN_PREFIX + run) is not None
    transaction.registers.append(SCHEDULE_PREFIX + name, fired, actor)
    if not exists:
        start = Start(latest.saga, os.urandom(16).hex(), latest.input, {"schedule": name})
        transaction.execute(transaction.get_or_begin(RUN_PREFIX + run, graph, actor), start, actor)
