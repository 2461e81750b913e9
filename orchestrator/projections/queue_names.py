"""Finds which queues exist. A queue needs no declaration, so any of several things may name it."""

import json
from collections.abc import Iterator
from contextlib import suppress

from sqlalchemy import select

from orchestrator.events.envelope import PLAN_PREFIX, QUEUE_PREFIX, Record
from orchestrator.events.plan import Plan
from orchestrator.events.types import PlanRecorded
from orchestrator.events.upcasting import Unreadable, decode
from orchestrator.projections.survey import Recorded
from orchestrator.store import heartbeats, log
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, begins_with, bounds
from orchestrator.store.tables import EVENTS

_PAGE = 100
_PLANS = Statement(select(EVENTS).where(begins_with(EVENTS.c.stream)).order_by(EVENTS.c.stream).limit(_PAGE))


def with_tasks_or_settings(connection: Connection) -> Iterator[str]:
    """Those that were declared, or that a recorded plan names. A name may come more than once."""
    yield "default"
    for name in Recorded(connection).states:
        if log.has_any(connection, QUEUE_PREFIX + name, 0, ["QueueConfigured"]):
            yield name
    for plan in _plans(connection):
        actions = [plan.on_end, plan.on_escalation, *(each for s in plan.steps for each in (s.do, s.undo))]
        yield from (action.queue for action in actions if action)


def existing(connection: Connection) -> Iterator[str]:
    """Also those that are paused, or that a worker or an agent has asked for by name."""
    yield from Recorded(connection).paused
    for beat in heartbeats.read_present(connection):
        yield from json.loads(beat.queues) or ()
    yield from with_tasks_or_settings(connection)


def _plans(connection: Connection) -> Iterator[Plan]:
    after = None
    while rows := connection.rows(_PLANS, **bounds(PLAN_PREFIX, after=after)):
        for record in map(Record._make, rows):
            # A plan that cannot be read must not hide the queues of the others.
            with suppress(Unreadable):
                if isinstance(event := decode(record), PlanRecorded):
                    yield event.plan
        after = record.stream.removeprefix(PLAN_PREFIX)
