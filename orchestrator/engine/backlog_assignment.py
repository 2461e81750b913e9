"""This module assigns ready tasks to particular workers, by affinity or by round robin.

The tasks that are assigned to one worker are that worker's backlog.
"""

import os
from hashlib import blake2b
from zlib import crc32

from orchestrator.queries.queue_snapshot import QueueSettings
from orchestrator.queries.workers import WorkerDirectory
from orchestrator.rules.lanes import read_lane
from orchestrator.rules.state import TaskState

# Combinations of a queue and its workers share this many round-robin counters, which bounds their memory.
_COUNTERS = 1_024


class BacklogAssigner:
    """A `BacklogAssigner` chooses a worker for each ready task that has an affinity or a round-robin queue.

    Tasks with the same affinity value go to the same worker. The assigner advances `counters`, which are the
    process's round-robin counters.
    """

    def __init__(self, workers: WorkerDirectory, settings: QueueSettings, counters: dict[int, int]) -> None:
        self._workers = workers
        self._settings = settings
        self._counters = counters
        self._eligible_by_lane: dict[str, tuple[str, ...]] = {}

    def worker_for(self, task: TaskState) -> str | None:
        """Returns the name of the worker to assign a task to, or None to leave it for any worker to pull.

        The result is also None if no live worker can run the task.
        """
        if task.affinity is None and self._settings[task.action.queue].settings.policy == "pull":
            return None
        eligible = self._eligible(task.action.lane)
        if not eligible:
            return None
        if task.affinity is not None:
            # Rendezvous hashing: a worker that comes or goes moves only its own share of the affinity values.
            return max(eligible, key=lambda name: blake2b(f"{name}\0{task.affinity}".encode()).digest())
        # A counter starts at random, so that many short-lived processes spread their tasks evenly too.
        counter = crc32(repr((task.action.queue, eligible)).encode()) % _COUNTERS
        turn = self._counters[counter] = (self._counters.get(counter) or int.from_bytes(os.urandom(2))) + 1
        return eligible[turn % len(eligible)]

    def _eligible(self, lane_id: str) -> tuple[str, ...]:
        if lane_id not in self._eligible_by_lane:
            lane = read_lane(lane_id)
            workers = self._workers.able_to_run(lane) if lane.has_effects and lane.pin is None else []
            self._eligible_by_lane[lane_id] = tuple(each.name for each in workers if each.kind != "guest")
        return self._eligible_by_lane[lane_id]
