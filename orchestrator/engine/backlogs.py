"""Chooses the backlog that a ready task goes to, by its affinity or its queue's round robin."""

import os
from hashlib import blake2b
from zlib import crc32

from orchestrator.queries.queue_snapshot import QueueSettings
from orchestrator.queries.workers import WorkerDirectory
from orchestrator.rules.lanes import read_lane
from orchestrator.rules.state import TaskState


class BacklogAssigner:
    """`dealt` counts the tasks that this process has dealt to each set of workers."""

    def __init__(self, roster: WorkerDirectory, queues: QueueSettings, dealt: dict[int, int]) -> None:
        self._roster = roster
        self._queues = queues
        self._dealt = dealt
        self._able: dict[str, tuple[str, ...]] = {}

    def worker_for(self, task: TaskState) -> str | None:
        """None leaves it for any worker to pull, as when no live one can run it."""
        if task.affinity is None and self._queues[task.action.queue].settings.policy == "pull":
            return None
        able = self._able_in(task.action.lane)
        if not able:
            return None
        if task.affinity is not None:
            # Rendezvous hashing: a worker that comes or goes moves only its own share of the values.
            return max(able, key=lambda name: blake2b(f"{name}\0{task.affinity}".encode()).digest())
        # From a random start, so that many short-lived processes deal evenly too.
        table = crc32(repr((task.action.queue, able)).encode()) % 1_024
        turn = self._dealt[table] = (self._dealt.get(table) or int.from_bytes(os.urandom(2))) + 1
        return able[turn % len(able)]

    def _able_in(self, text: str) -> tuple[str, ...]:
        if text not in self._able:
            lane = read_lane(text)
            beats = self._roster.able(lane) if lane.has_effects and lane.pin is None else []
            self._able[text] = tuple(beat.name for beat in beats if beat.kind != "guest")
        return self._able[text]
