"""What a transaction knows of the queues' policies, and how it keeps that up to date."""

from functools import cached_property, partial

from orchestrator.durations import micros
from orchestrator.engine.holdings import Holdings, Memory
from orchestrator.engine.task_cache import TaskCache
from orchestrator.events.types import TaskDeferred
from orchestrator.projections.floors import Floors
from orchestrator.projections.ready import LANES
from orchestrator.projections.survey import GLANCE, GLANCE_AT_SETTINGS, Survey, survey
from orchestrator.rules import order
from orchestrator.rules.state import Task
from orchestrator.store import rates
from orchestrator.store.connection import Connection


class Surveying(Holdings):
    def __init__(self, connection: Connection, memory: Memory, epoch: int) -> None:
        super().__init__(connection, memory, epoch)
        self.has_declared = False
        # It has made what its survey cannot show: a hold, or a task with a key, affinity, backlog or limit.
        self.outgrew_survey = False
        self._tasks: TaskCache | None = None
        # Nothing has been flushed since the cache of tasks was refreshed.
        self._tasks_are_fresh = False
        known = memory.survey
        # A search for routed tasks would walk their dead entries. A claim has floors, and looks itself.
        skips = known and (known.routed or known.queues.limited) and memory.tasks and memory.tasks.floors
        self._glance = connection.ahead(GLANCE_AT_SETTINGS if skips else GLANCE)
        is_limited = known and known.queues.limited and not skips
        self._lanes = connection.ahead(LANES) if is_limited else partial(connection.rows, LANES)
        still_holds = connection.exclusive and known and known.epoch == epoch and not known.routed
        self._survey = known if still_holds else None

    @property
    def survey(self) -> Survey:
        if self._survey is None:
            # On a server, the clock's round trip brings the glance along.
            _ = self.now_us
            self._survey = survey(
                self.connection, self._glance(), self._lanes, self.memory.survey, self.epoch
            )
        return self._survey

    def tasks(self, *, again: bool = False) -> TaskCache:
        """As of the latest flush. With `again`, it has all that others have committed until now."""
        if again or not self._tasks_are_fresh:
            self.refresh_tasks()
        return self._take_tasks()

    def refresh_tasks(self) -> bool:
        """Returns whether any task may have changed."""
        self._tasks_are_fresh = True
        return self._take_tasks().refresh(self.connection, self.now_us)

    @property
    def floors(self) -> Floors | None:
        """Where searches of the tasks begin, if not at the front of their indexes."""
        return self.tasks().floors if self._has_many_dead else None

    @cached_property
    def _has_many_dead(self) -> bool:
        return not self.connection.exclusive and self._take_tasks().has_many_dead(self.connection)

    def _take_tasks(self) -> TaskCache:
        if self._tasks is None:
            self._tasks, self.memory.tasks = self.memory.tasks or TaskCache(), None
        return self._tasks

    def declare(self) -> None:
        """What the application says of its queues and triggers, ahead of its first write."""
        if self.memory.undeclared is not None:
            self.memory.undeclared(self)
            self.has_declared = True

    def survey_again(self) -> None:
        """Once a change to a queue's stream is flushed."""
        rows = self.connection.rows
        self._survey = survey(self.connection, rows(GLANCE), partial(rows, LANES), None, self.epoch)

    def _hold(self, task: Task, deferred: TaskDeferred) -> None:
        key = order.key_of(task) if deferred.scope == "key" else None
        until_us = self.now_us + micros(deferred.delay)
        rates.hold(self.connection, task.action.queue, key or "", until_us, self.now_us)
        self.outgrew_survey = True

    def _remember_survey(self) -> None:
        self.memory.tasks = self._tasks or self.memory.tasks
        if self.has_declared:
            self.memory.undeclared = None
        if known := self._survey or self.memory.survey:
            self.memory.survey = known._replace(epoch=-1) if self.outgrew_survey else known
