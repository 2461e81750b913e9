"""This module reads which queue policies apply, before a transaction claims tasks or starts runs.

Most databases use no queue limit, no fairness key and no assignment of tasks to workers. One cheap query
shows that, and claims then skip those checks.
"""

from collections.abc import Callable
from typing import NamedTuple

from sqlalchemy import BigInteger, Text, and_, bindparam, cast, func, literal_column, select

from orchestrator.events.decoding import Unreadable, decode
from orchestrator.events.envelope import QUEUE_PREFIX, Record
from orchestrator.queries import non_run_streams
from orchestrator.rules.lanes import read_lane
from orchestrator.rules.queues import QueueState, state_of
from orchestrator.store.connection import Connection, Row
from orchestrator.store.statement_builders import Statement, constant, in_phase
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
# The sum of the queues' versions, the end of the last hold, and the lane of any task with a key or a backlog.
POLICY_PROBE = Statement(
    select(*_settings, _routed.order_by(TASKS.c.lane, TASKS.c.key).limit(1).scalar_subquery())
)
# This variant reads no tasks, and answers as if one had a key. A claim then checks each lane for a policy.
SETTINGS_PROBE = Statement(select(*_settings, cast(constant(""), Text)))
# This finds a row if any queue's settings have changed, or if a later hold has been added.
CHANGED_SETTINGS = Statement(
    select(constant("")).where(
        (func.coalesce(_settings[0], literal_column("0")) != bindparam("version_sum", type_=BigInteger))
        | (_settings[1] > bindparam("held_until_us", type_=BigInteger))
    )
)
_DEFAULT_STATE = QueueState()


class QueueSettings:
    """`QueueSettings` holds the recorded settings of all queues. Index it by a queue's name.

    A queue that has never been configured or paused has the default settings.
    """

    def __init__(self, connection: Connection | None) -> None:
        records = non_run_streams.latest_under(connection, QUEUE_PREFIX) if connection else ()
        latest = {record.stream.removeprefix(QUEUE_PREFIX): record for record in records}
        self.versions = {name: record.version for name, record in latest.items()}
        self.states = {name: _state(record) for name, record in latest.items()}
        # This rises with any change to any queue.
        self.version_sum = sum(self.versions.values())
        plans = {name: state.settings for name, state in self.states.items()}
        self.paused = {name for name, state in self.states.items() if state.paused}
        # The queues that limit how many tasks run at once, and those that limit that or the rate of starts.
        self.with_slots = {name for name, plan in plans.items() if plan.concurrency or plan.per_key}
        self.limited = self.with_slots | {name for name, plan in plans.items() if plan.spacing}
        self.any_round_robin = any(plan.policy == "round_robin" for plan in plans.values())
        self.any_max_depth = any(plan.max_depth for plan in plans.values())

    def __getitem__(self, queue: str) -> QueueState:
        return self.states.get(queue, _DEFAULT_STATE)


class QueueSnapshot(NamedTuple):
    """A `QueueSnapshot` holds the queues' settings, and says whether claims need any extra checks.

    They do while a limit, a fairness key, an assignment to a worker or a `RetryAfter` pause applies.
    """

    settings: QueueSettings
    # When the last hold ends. A `RetryAfter` can hold back the tasks of a key or of a whole queue.
    held_until_us: int
    # Whether some ready task has a key, or is in a backlog or a limited queue.
    routed: bool
    # The database's epoch at which the settings and the holds were last known to be current, or None if
    # they are known not to be.
    epoch: int | None


def build_snapshot(
    connection: Connection,
    probe: list[Row],
    lanes: Callable[[], list[Row]],
    earlier: QueueSnapshot | None,
    epoch: int,
) -> QueueSnapshot:
    """Builds a `QueueSnapshot`: the queues' settings, and whether any ready task is under a queue policy.

    `probe` has the rows of `POLICY_PROBE`, and `lanes` fetches those of `ready_tasks.LANES` if they are
    needed. The settings are read only if they have changed since the `earlier` snapshot.
    """
    [(version_sum, held_until_us, routed_lane)] = probe
    if earlier is not None and earlier.settings.version_sum == (version_sum or 0):
        settings = earlier.settings
    else:
        settings = QueueSettings(connection if version_sum else None)
    routed = routed_lane is not None
    if settings.limited and not routed:
        routed = any(read_lane(lane).queue in settings.limited for (lane,) in lanes())
    return QueueSnapshot(settings, held_until_us or 0, routed, epoch)


def _state(record: Record) -> QueueState:
    try:
        return state_of(decode(record, whole=True))
    except Unreadable:
        # A later release may have set a limit that this release would break, so the queue counts as paused.
        return QueueState(paused=True)
