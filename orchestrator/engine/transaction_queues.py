"""This module holds what one transaction knows about the queues: their settings and their running tasks."""

from collections.abc import Callable
from functools import partial

from orchestrator.engine.loaded_runs import LoadedRuns
from orchestrator.engine.running_task_cache import TaskCache
from orchestrator.queries.index_scan_bounds import IndexFloors
from orchestrator.queries.queue_snapshot import (
    CHANGED_SETTINGS,
    POLICY_PROBE,
    SETTINGS_PROBE,
    QueueSettings,
    QueueSnapshot,
    build_snapshot,
)
from orchestrator.queries.ready_tasks import LANES


class TransactionQueues:
    """A `TransactionQueues` gives one transaction the queues' settings and running tasks.

    It starts from what the process has cached. An optimistic transaction assumes that the cached settings
    still hold. Any other transaction checks them, on PostgreSQL in its first round trip.
    """

    # The transaction has created something that `snapshot` does not show: a `RetryAfter` pause, or a task
    # with a fairness key, an affinity, a backlog or a limited queue.
    is_outdated = False
    has_added_hold = False
    # Nothing has been flushed since the task cache was refreshed.
    tasks_are_fresh = False
    _tasks: TaskCache | None = None
    _snapshot: QueueSnapshot | None = None
    _assumed: QueueSnapshot | None = None
    _has_searched = False
    _record_dead_entries: Callable[[], None] | None = None

    def __init__(self, runs: LoadedRuns) -> None:
        self._runs = runs
        connection, cache = runs.connection, runs.cache
        cached = cache.queue_snapshot
        # With index floors in use, probing the tasks would scan dead index entries. The probe then reads
        # only the settings, and a claim checks each lane itself, starting from the floors.
        skip_tasks = cached and (cached.routed or cached.settings.limited) and cache.dead_entries.are_many
        self._probe = connection.prefetch(SETTINGS_PROBE if skip_tasks else POLICY_PROBE)
        needs_lanes = cached and cached.settings.limited and not skip_tasks
        self._lanes = connection.prefetch(LANES) if needs_lanes else partial(connection.rows, LANES)

    @property
    def settings(self) -> QueueSettings:
        """The settings of all queues."""
        return (self._snapshot or self._assumed or self._assume_or_read()).settings

    @property
    def is_any_held(self) -> bool:
        """Whether a `RetryAfter` pause of a queue or a fairness key is in effect."""
        until_us = (self._snapshot or self._assumed or self._assume_or_read()).held_until_us
        return bool(until_us) and until_us > self._runs.now_us

    @property
    def snapshot(self) -> QueueSnapshot:
        """The queues' settings, and whether any ready task is subject to a limit or other queue policy.

        Unlike `settings`, this is always read from the database.
        """
        if self._snapshot is None:
            runs = self._runs
            self._snapshot = build_snapshot(
                runs.connection, self._probe(), self._lanes, runs.cache.queue_snapshot, runs.epoch
            )
        return self._snapshot

    def reload_snapshot(self) -> None:
        """Reads the queues' settings again. Call it after writing a change to them."""
        connection = self._runs.connection
        self._snapshot = build_snapshot(
            connection, connection.rows(POLICY_PROBE), partial(connection.rows, LANES), None, self._runs.epoch
        )

    def tasks(self, *, refresh: bool = False) -> TaskCache:
        """Returns the cache of running tasks, as of this transaction's last write to the database.

        With `refresh`, it also includes the latest commits of other transactions.
        """
        if refresh or not self.tasks_are_fresh:
            self.refresh_tasks()
        return self._take_tasks()

    def refresh_tasks(self) -> bool:
        """Brings the task cache up to date, and returns whether any task may have changed."""
        self.tasks_are_fresh = True
        return self._take_tasks().refresh(self._runs.connection, self._runs.now_us)

    @property
    def has_many_dead_entries(self) -> bool:
        """Whether the task indexes have so many dead entries that a search must begin at `floors`."""
        self._has_searched = True
        return self._runs.cache.dead_entries.are_many

    @property
    def floors(self) -> IndexFloors | None:
        """Where searches of the task indexes should begin to skip dead entries, or None for the front."""
        return self.tasks().floors if self.has_many_dead_entries else None

    def before_commit(self) -> None:
        """Queues a count of the task indexes' dead entries, if this transaction used them and one is due."""
        if self._has_searched:
            self._record_dead_entries = self._runs.cache.dead_entries.count_if_due(self._runs.connection)

    def return_to_cache(self) -> None:
        """Saves what this transaction has read about queues in the process's cache. Call it after commit."""
        cache = self._runs.cache
        cache.tasks = self._tasks or cache.tasks
        if self._record_dead_entries is not None:
            self._record_dead_entries()
        if self._snapshot is not None:
            cache.queue_snapshot = self._snapshot
        elif (
            (assumed := self._assumed) is cache.queue_snapshot
            and assumed
            and assumed.epoch != self._runs.epoch
        ):
            cache.queue_snapshot = assumed._replace(epoch=self._runs.epoch)
        if self.has_added_hold and cache.queue_snapshot:
            cache.queue_snapshot = cache.queue_snapshot._replace(epoch=None)

    def _assume_or_read(self) -> QueueSnapshot:
        runs = self._runs
        cached, connection = runs.cache.queue_snapshot, runs.connection
        if cached is None or cached.epoch is None or connection.has_begun or not connection.is_optimistic:
            return self.snapshot
        connection.assume(cached.epoch).add_empty_query(
            CHANGED_SETTINGS, version_sum=cached.settings.version_sum, held_until_us=cached.held_until_us
        )
        self._assumed = cached
        return cached

    def _take_tasks(self) -> TaskCache:
        if self._tasks is None:
            cache = self._runs.cache
            self._tasks, cache.tasks = cache.tasks or TaskCache(cache.dead_entries), None
        return self._tasks
