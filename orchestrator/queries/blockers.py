"""What holds a run's ready tasks up, from outside its own stream."""

from collections.abc import Iterator
from functools import cached_property

from orchestrator.queries import registers
from orchestrator.queries.queue_snapshot import QueueSettings
from orchestrator.queries.rows import TaskFields
from orchestrator.queries.run_status import moment
from orchestrator.queries.workers import WorkerDirectory
from orchestrator.rules.lanes import read_lane
from orchestrator.store import rate_limits
from orchestrator.store.connection import Connection

# An agent is heard only when it claims, so its absence says nothing at first.
_AGENT_GRACE_US = 30_000_000


class ExternalBlockers:
    """It reads each thing once, and only if asked."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._roster = WorkerDirectory(connection)

    def of(self, tasks: list[TaskFields]) -> Iterator[str]:
        ready = dict.fromkeys((task.lane, task.key) for task in tasks if task.phase == "ready" and task.lane)
        lanes = dict.fromkeys(lane for lane, _ in ready)
        if worker := self._roster.lacking(lanes) or self._lacking_agent(tasks):
            yield worker
        for lane in map(read_lane, lanes):
            if lane.held_by and registers.breaker(self._connection, lane.held_by).state != "closed":
                yield f"breaker {lane.held_by!r} to close"
            if self._queues[lane.queue].paused:
                yield f"queue {lane.queue!r} to be resumed"
            elif lane.has_effects and self._queues[lane.queue].settings.spacing:
                yield f"its turn under the rate of queue {lane.queue!r}"
            if lane.backlog and not self._roster.owner(lane.backlog):
                yield f"worker {lane.backlog!r}, who is not known, or another that may take its backlog"
        for text, key in ready:
            queue = read_lane(text).queue
            if until_us := max(self._holds.get((queue, each), 0) for each in ("", key or "")):
                yield f"the end of a RetryAfter on queue {queue!r}, at {moment(until_us)}"

    def _lacking_agent(self, tasks: list[TaskFields]) -> str | None:
        overdue = dict.fromkeys(
            task.lane
            for task in tasks
            if task.phase == "ready" and task.lane and self._now_us - task.since_us > _AGENT_GRACE_US
        )
        for lane in map(read_lane, overdue):
            if not self._roster.able(lane):
                return f"an agent on queue {lane.queue!r}"
        return None

    @cached_property
    def _now_us(self) -> int:
        return self._connection.now_us()

    @cached_property
    def _queues(self) -> QueueSettings:
        return QueueSettings(self._connection)

    @cached_property
    def _holds(self) -> dict[tuple[str, str], int]:
        return rate_limits.holds(self._connection, self._now_us)
