"""This module finds what keeps ready tasks from being claimed, apart from the state of their own run."""

from collections.abc import Iterator
from functools import cached_property

from orchestrator.queries import non_run_streams
from orchestrator.queries.projection_rows import TaskFields
from orchestrator.queries.queue_snapshot import QueueSettings
from orchestrator.queries.run_status import format_time
from orchestrator.queries.workers import WorkerDirectory
from orchestrator.rules.lanes import read_lane
from orchestrator.store import rate_limits
from orchestrator.store.connection import Connection

# An external agent is seen only when it claims, so it counts as missing only after this long.
_AGENT_GRACE_US = 30_000_000


class ExternalBlockers:
    """`ExternalBlockers` looks for missing workers, open breakers, paused queues and rate limits.

    It reads each of those from the database only when it is needed, and reads the workers and queues only
    once.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._directory = WorkerDirectory(connection)

    def of(self, tasks: list[TaskFields]) -> Iterator[str]:
        """Yields what keeps these ready tasks from being claimed, as phrases that can follow "waits for"."""
        ready = dict.fromkeys((task.lane, task.key) for task in tasks if task.phase == "ready" and task.lane)
        lanes = dict.fromkeys(lane for lane, _ in ready)
        if worker := self._directory.describe_missing_worker(lanes) or self._lacking_agent(tasks):
            yield worker
        for lane in map(read_lane, lanes):
            if lane.held_by and non_run_streams.breaker(self._connection, lane.held_by).state != "closed":
                yield f"breaker {lane.held_by!r} to close"
            if self._queues[lane.queue].paused:
                yield f"queue {lane.queue!r} to be resumed"
            elif lane.has_effects and self._queues[lane.queue].settings.spacing:
                yield f"its turn under the rate of queue {lane.queue!r}"
            if lane.backlog and not self._directory.owner(lane.backlog):
                yield f"worker {lane.backlog!r}, who is not known, or another that may take its backlog"
        for text, key in ready:
            queue = read_lane(text).queue
            if until_us := max(self._retry_after_ends.get((queue, each), 0) for each in ("", key or "")):
                yield f"the end of a RetryAfter on queue {queue!r}, at {format_time(until_us)}"

    def _lacking_agent(self, tasks: list[TaskFields]) -> str | None:
        overdue = dict.fromkeys(
            task.lane
            for task in tasks
            if task.phase == "ready" and task.lane and self._now_us - task.since_us > _AGENT_GRACE_US
        )
        for lane in map(read_lane, overdue):
            if not self._directory.able_to_run(lane):
                return f"an agent on queue {lane.queue!r}"
        return None

    @cached_property
    def _now_us(self) -> int:
        return self._connection.now_us()

    @cached_property
    def _queues(self) -> QueueSettings:
        return QueueSettings(self._connection)

    @cached_property
    def _retry_after_ends(self) -> dict[tuple[str, str], int]:
        return rate_limits.active_holds(self._connection, self._now_us)
