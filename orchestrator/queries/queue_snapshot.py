"""What a transaction must know before it claims or starts: whether any queue's policy is in play."""

from collections.abc import Callable
from typing import NamedTuple

from sqlalchemy import BigInteger, Text, and_, cast, func, select

from orchestrator.events.catalog import Unreadable, decode
from orchestrator.events.envelope import QUEUE_PREFIX, Record
from orchestrator.queries import registers
from orchestrator.rules.lanes import read_lane
from orchestrator.rules.queues import QueueState, state_of
from orchestrator.store.connection import Connection, Row
from orchestrator.store.statements import Statement, constant, in_phase
from orchestrator.store.tables import HOLDS, REGISTERS, TASKS

_is_queue = and_(
    REGISTERS.c.stream >= constant(QUEUE_PREFIX),
    REGISTERS.c.stream < constant(QUEUE_PREFIX.replace(":", ";")),
)
_routed = in_phase(select(TASKS.c.lane).where(TASKS.c.key.is_not(None)), "ready", "ready_by_key")
_settings = (
    select(cast(func.sum(REGISTERS.c.version), BigInteger)).where(_is_queue).scalar_subquery(),
    select(func.max(HOLDS.c.until_us)).scalar_subquery(),
)
POLICY_PROBE = Statement(
    select(*_settings, _routed.order_by(TASKS.c.lane, TASKS.c.key).limit(1).scalar_subquery())
)
# It reads no tasks, and answers as if one were routed. A claim then looks at each lane for a policy.
SETTINGS_PROBE = Statement(select(*_settings, cast(constant(""), Text)))
_PLAIN = QueueState()


class QueueSettings:
    """The queues that have a stream, with the version of each."""

    def __init__(self, connection: Connection | None) -> None:
        records = registers.latest_under(connection, QUEUE_PREFIX) if connection else ()
        latest = {record.stream.removeprefix(QUEUE_PREFIX): record for record in records}
        self.versions = {name: record.version for name, record in latest.items()}
        self.states = {name: _state(record) for name, record in latest.items()}
        self.total = sum(self.versions.values())
        settings = [state.settings for state in self.states.values()]
        self.paused = {name for name, state in self.states.items() if state.paused}
        self.with_slots = {
            name for name, (each, _) in self.states.items() if each.concurrency or each.per_key
        }
        self.any_pushes = any(each.policy == "round_robin" for each in settings)
        self.limited = self.with_slots | {name for name, (each, _) in self.states.items() if each.spacing}
        self.any_depth = any(each.max_depth for each in settings)

    def __getitem__(self, queue: str) -> QueueState:
        return self.states.get(queue, _PLAIN)


class QueueSnapshot(NamedTuple):
    """`routed`: some ready task has a key, or is in a backlog or a limited queue.

    `epoch` is the database's when it was made.
    """

    queues: QueueSettings
    held_until_us: int
    routed: bool
    epoch: int


def survey(
    connection: Connection,
    glance: list[Row],
    lanes: Callable[[], list[Row]],
    earlier: QueueSnapshot | None,
    epoch: int,
) -> QueueSnapshot:
    """From the rows of `POLICY_PROBE` and `ready.LANES`. The settings are read only if they have changed."""
    [(total, held_until_us, lane)] = glance
    unchanged = earlier is not None and earlier.queues.total == (total or 0)
    queues = earlier.queues if earlier and unchanged else QueueSettings(connection if total else None)
    routed = lane is not None
    if queues.limited and not routed:
        routed = any(read_lane(text).queue in queues.limited for (text,) in lanes())
    return QueueSnapshot(queues, held_until_us or 0, routed, epoch)


def _state(record: Record) -> QueueState:
    try:
        return state_of(decode(record, whole=True))
    except Unreadable:
        # A later release may have set a limit that this one would break.
        return QueueState(paused=True)
