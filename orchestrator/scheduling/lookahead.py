"""This module lets a worker choose its next tasks without asking the database first.

The worker reads what is ready at the end of an earlier commit, in that commit's round trip. It also notes the
tasks that its own process makes ready. A later transaction claims from this list, and assumes that no task
has overtaken the list in the meantime.
"""

from bisect import insort
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import islice

from orchestrator.clock import steady
from orchestrator.engine.cache import ProcessCache
from orchestrator.engine.transaction import Transaction
from orchestrator.limits import MAX_POSITION
from orchestrator.queries import ready_tasks
from orchestrator.queries.index_scan_bounds import IndexPosition
from orchestrator.queries.queue_snapshot import QueueSettings
from orchestrator.queries.ready_tasks import LaneFilter, ReadyTask
from orchestrator.rules.lanes import read_lane
from orchestrator.store import heartbeats
from orchestrator.store.connection import QueryResult
from orchestrator.store.statement_builders import PROVISIONAL_ORIGIN

# The list holds up to this many tasks for each of the worker's slots, within these bounds. It is read again
# once two thirds of it are gone.
_TASKS_PER_SLOT = 6
_MIN_TASKS, _MAX_TASKS = 48, 1_024
# With more lanes than this, one search of all ready tasks is cheaper than a list for each lane.
_MAX_LANES = 16
# The events of a run are read ahead only for one of its first tasks, since a run with many may be huge.
_MAX_TASK_ID = 32
# While other tasks fill its slots, a worker checks the tasks that a policy holds back only this often.
_POLICY_RECHECK_S = 0.05

# A point in the order in which tasks are claimed. See `ReadyTask.order`.
_Order = tuple[int, int, int]
_BEFORE_ALL: _Order = -MAX_POSITION, 0, 0
_AFTER_ALL: _Order = MAX_POSITION, 0, 0


@dataclass(slots=True)
class _Refresh:
    """A `_Refresh` holds the queries with which one transaction brings a `Lookahead` up to date."""

    transaction: Transaction
    epoch: int
    lanes: QueryResult
    # The other workers, if they were asked for.
    rivals: QueryResult | None
    # The first tasks of some lanes, and how many were asked for in each.
    fronts: dict[str, QueryResult]
    limit: int
    # The tasks that overlapping transactions have made ready, which the queries may have missed.
    added: list[ReadyTask] = field(default_factory=list)


class Lookahead:
    """A `Lookahead` holds what one worker knows about the ready tasks in the database.

    It knows the lanes (groups of tasks that the same workers can claim) that have ready tasks. A lane is
    *plain* if no queue limit, fairness key, backlog or circuit breaker applies to it. If no other worker is
    alive, the lookahead also lists the first tasks of the plain lanes. Several workers would all list the
    same tasks, so they lock their tasks as they search instead.

    Only the thread that runs a group commit may call its methods.
    """

    def __init__(self, worker: str, wants: LaneFilter, concurrency: int) -> None:
        self._worker = worker
        self._wants = wants
        self._capacity = min(max(_TASKS_PER_SLOT * concurrency, _MIN_TASKS), _MAX_TASKS)
        # The worker's counter of changes by other processes, and whether a notification of ready tasks has
        # just raised it.
        self._epoch = 0
        self._is_announced = False
        self._refresh: _Refresh | None = None
        self._event_reads: dict[Transaction, tuple[dict[str, int], QueryResult]] = {}
        self._is_alone = False
        # The plain lanes that the worker serves, and in which it last saw ready tasks.
        self.plain_lanes: list[str] = []
        # The latest stored tasks that were claimed. An overlapping query may still see them as ready.
        self._claimed: deque[ReadyTask] = deque(maxlen=self._capacity)
        # The latest full search has claimed a task under a policy, so the next one probably will too.
        self._is_under_policy = False
        # The epoch and the time of the latest full search, if a policy held back every task that it applied
        # to.
        self._held_back: tuple[int, float] | None = None
        # The current transaction has searched the database for ready tasks.
        self._has_searched = False
        self.forget()

    def forget(self) -> None:
        """Drops all knowledge of the ready tasks, so that the next claim makes a full search."""
        # The queues' settings under which the lanes were sorted into kinds, or None if they are unknown.
        self._settings: QueueSettings | None = None
        self._has_policy_lanes = False
        self._other_lanes: list[str] = []
        # The epochs at which the lanes and the tasks were read.
        self._lanes_epoch = self._tasks_epoch = -1
        # The list has every ready task of the worker's plain lanes up to the horizon, in order.
        self._tasks: list[ReadyTask] = []
        self._horizon = _BEFORE_ALL
        # The rank of the tasks that the latest search has found.
        self._searched_rank = -MAX_POSITION
        # The listed tasks whose runs are not in the cache, or are out of date there.
        self._uncached: list[ReadyTask] = []
        self._refresh = None

    # During a transaction

    def begin(self, epoch: int, *, is_announced: bool) -> None:
        """Notes a new transaction of the process. `epoch` rises when other processes may have added tasks."""
        self._epoch, self._is_announced = epoch, is_announced
        self._has_searched = False

    def rules_out_policies(self, transaction: Transaction) -> bool:
        """Returns whether the worker can leave out the ready tasks that are subject to a queue policy."""
        queues = transaction.queues
        if self._settings is None or queues.is_outdated or transaction.has_flushed or transaction.unclaimable:
            return False
        if queues.settings is not self._settings or queues.has_many_dead_entries:
            return False
        return not (self._settings.any_round_robin or queues.is_any_held or self._is_policy_search_due())

    def pick(
        self, transaction: Transaction, unwritten: list[ReadyTask], wants: LaneFilter, limit: int
    ) -> list[ReadyTask] | None:
        """Returns the next tasks to claim, or None if the database must be searched for them.

        `unwritten` has the tasks that this transaction has made ready.
        """
        if not transaction.connection.is_optimistic:
            return None
        in_flight = transaction.runs.in_flight
        free = (task for task in self._tasks if task.stream not in in_flight) if in_flight else self._tasks
        listed = list(islice(free, limit))
        picks = sorted({*unwritten, *listed})[:limit]
        if not (
            self._are_next(transaction, picks, bool(listed), limit)
            and all(map(wants, {task.lane for task in listed}))
        ):
            return None
        # The commit that is on its way claims tasks that would seem to have overtaken these.
        if in_flight is None and (listed or len(picks) == limit):
            last = min(listed[0], picks[-1]) if listed else picks[-1]
            epoch = self._tasks_epoch if last.order() <= self._horizon else -1
            # Among several workers, tasks of equal rank are claimed in no exact order.
            before = IndexPosition(last.rank, last.origin if self._is_alone else 0)
            ready_tasks.assume_none_before(transaction.connection.assume(epoch), before, self._other_lanes)
        return picks

    def on_search(self, found: list[ReadyTask]) -> None:
        """Notes that the transaction has searched the plain lanes in the database, and not in the list."""
        self._has_searched, self._tasks, self._uncached, self._horizon = True, [], [], _BEFORE_ALL
        self._searched_rank = max(found).rank if found else -MAX_POSITION

    def on_full_search(self, transaction: Transaction, claimed_lanes: Collection[str]) -> None:
        """Notes that the transaction has considered all lanes, and has claimed tasks from `claimed_lanes`."""
        settings, refresh = transaction.queues.settings, self._refresh
        self.forget()
        self._refresh, self._has_searched = refresh, True
        self._is_under_policy = not all(_is_plain(lane, settings) for lane in claimed_lanes)
        is_held_back = not (self._is_under_policy or transaction.contended)
        self._held_back = (self._epoch, steady()) if is_held_back else None
        self.plain_lanes = [lane for lane in claimed_lanes if _is_plain(lane, settings)] or self.plain_lanes

    def on_picked(self, picks: list[ReadyTask]) -> None:
        """Takes stored tasks off the list, because the transaction is about to claim them."""
        self._claimed += picks
        if self._tasks[: len(picks)] == picks:
            del self._tasks[: len(picks)]
        elif self._tasks:
            picked = set(picks)
            self._tasks = [task for task in self._tasks if task not in picked]

    def read_ahead(self, transaction: Transaction) -> bool:
        """Queues the queries that keep the list full. Returns whether this transaction has searched."""
        connection = transaction.connection
        # Runs are read only shortly before they are needed, so that the garbage collector can free them
        # young.
        if self._uncached and len(self._tasks) - len(self._uncached) < self._capacity // 4:
            count = self._capacity // 6
            wanted, self._uncached = self._uncached[:count], self._uncached[count:]
            cached = transaction.cache.streams.peek
            heads = {
                task.stream: stream.state.version if (stream := cached(task.stream)) else 0
                for task in wanted
                if not transaction.peek(task.stream)
            }
            self._event_reads[transaction] = heads, connection.read_events_after_commit(heads)
        is_outdated = self._settings is None or self._lanes_epoch != self._epoch
        is_low = self._is_alone and len(self._tasks) < self._capacity // 3
        is_due = is_outdated or (
            is_low and self._horizon != _AFTER_ALL and len(self.plain_lanes) <= _MAX_LANES
        )
        if (is_due or self._has_searched) and not (self._refresh or self._is_under_policy):
            self._refresh = self._queue_refresh(transaction, is_outdated=is_outdated, is_low=is_low)
        return self._has_searched

    # After a transaction

    def after_commit(self, transaction: Transaction) -> None:
        """Takes in what the transaction has read ahead, and the tasks that it has left ready."""
        if transaction in self._event_reads:
            heads, rows = self._event_reads.pop(transaction)
            transaction.cache.catch_up(heads, rows if rows.done else [])
        if (refresh := self._refresh) is not None and refresh.transaction is transaction:
            self._refresh = None
            self._apply(refresh)
        elif transaction.ready_tasks != []:
            self._add_left_ready(transaction)
        if transaction.affects_policies or transaction.queues.is_outdated:
            self._has_policy_lanes, self._held_back = True, None

    def after_rollback(self, transaction: Transaction) -> None:
        self._event_reads.pop(transaction, None)
        self._held_back = None
        self.forget()

    def may_have_tasks(self, *, has_searched: bool, is_only_poll: bool) -> bool:
        """Returns whether a worker that has free slots should poll again, without waiting for any change.

        `has_searched` says whether its last poll has searched the database, and so has found all it could.
        """
        if self._settings is None:
            return not has_searched
        # An overlapping commit may have taken note of a change after the lanes were read.
        is_incomplete = self._horizon != _AFTER_ALL or (self._lanes_epoch != self._epoch and is_only_poll)
        return (not has_searched and (bool(self._tasks) or is_incomplete)) or self._is_policy_search_due()

    def _is_policy_search_due(self) -> bool:
        if not self._has_policy_lanes:
            return False
        if self._held_back is None:
            return True
        epoch, searched_at = self._held_back
        has_other_tasks = bool(self._tasks) or self._horizon != _AFTER_ALL
        return epoch != self._epoch and not (has_other_tasks and steady() - searched_at < _POLICY_RECHECK_S)

    def _are_next(
        self, transaction: Transaction, picks: list[ReadyTask], any_listed: bool, limit: int
    ) -> bool:
        """Returns whether the list is unlikely to lack a task that goes first, or fills a free slot."""
        if self._horizon == _AFTER_ALL:
            # A transaction with something to write goes ahead, and reads what is new as it commits.
            return len(picks) == limit or bool(transaction.appended) or not self._is_announced
        if len(picks) < limit:
            return False
        # Beyond the horizon, a worker may still go on with the runs that it has just advanced.
        last = picks[-1]
        return last.order() <= self._horizon or (
            not any_listed and last.rank <= self._searched_rank and last.origin < PROVISIONAL_ORIGIN
        )

    def _queue_refresh(self, transaction: Transaction, *, is_outdated: bool, is_low: bool) -> _Refresh | None:
        connection, cache = transaction.connection, transaction.cache
        if cache.dead_entries.are_many:
            return None
        wants_tasks = (is_low or self._settings is None) and len(self.plain_lanes) <= _MAX_LANES
        lanes = self.plain_lanes if wants_tasks else []
        limit = self._capacity // max(len(lanes), 1)
        all_lanes, rivals = connection.read_after_commit(ready_tasks.LANES), None
        if is_outdated:
            rivals = connection.read_after_commit(heartbeats.ANY_OTHER_WORKER, worker=self._worker)
        fronts = {lane: ready_tasks.first_in_lane_after_commit(connection, lane, limit) for lane in lanes}
        return _Refresh(transaction, self._epoch, all_lanes, rivals, fronts, limit)

    def _apply(self, refresh: _Refresh) -> None:
        rivals, fronts, cache = refresh.rivals, refresh.fronts, refresh.transaction.cache
        is_done = (
            refresh.lanes.done and (rivals is None or rivals.done) and all(f.done for f in fronts.values())
        )
        if not is_done or cache.queue_snapshot is None:
            self.forget()
            return
        if rivals is not None:
            self._is_alone = not rivals
        settings = cache.queue_snapshot.settings
        if settings is not self._settings:
            self.forget()
        self._settings, self._lanes_epoch = settings, refresh.epoch
        plain = self._sort_lanes([lane for (lane,) in refresh.lanes], settings)
        if not plain or (self._is_alone and fronts.keys() >= set(plain)):
            self._replace_tasks([fronts[lane] for lane in plain], refresh)
        elif self._is_alone and self._tasks and refresh.transaction.ready_tasks is not None:
            self._horizon = min(self._horizon, self._tasks[-1].order())
            self._add_left_ready(refresh.transaction)
        else:
            self._tasks, self._uncached, self._horizon = [], [], _BEFORE_ALL
        self.plain_lanes = plain or self.plain_lanes

    def _sort_lanes(self, lanes: list[str], settings: QueueSettings) -> list[str]:
        """Returns the plain lanes that the worker serves, and remembers the rest of these lanes."""
        served = [lane for lane in lanes if self._serves(lane, settings)]
        plain = [lane for lane in served if _is_plain(lane, settings)]
        self._has_policy_lanes = len(plain) < len(served)
        self._other_lanes = list(set(lanes).difference(plain))
        return plain

    def _serves(self, lane: str, settings: QueueSettings) -> bool:
        return self._wants(lane) and read_lane(lane).queue not in settings.paused

    def _replace_tasks(self, fronts: list[QueryResult], refresh: _Refresh) -> None:
        by_lane = [list(map(ReadyTask._make, rows)) for rows in fronts]
        # A lane that has given as many tasks as were asked for may have more after its last.
        ends = [tasks[-1].order() for tasks in by_lane if len(tasks) == refresh.limit]
        horizon = self._horizon = min(ends, default=_AFTER_ALL)
        found = {task for tasks in (*by_lane, refresh.added) for task in tasks if task.order() <= horizon}
        if claimed := found.intersection(self._claimed):
            # Under a frozen clock, a task that is ready again looks like the one that was claimed.
            self._horizon = min(horizon, max(found).order())
        self._tasks, self._tasks_epoch = sorted(found - claimed), refresh.epoch
        cache = refresh.transaction.cache
        self._uncached = [
            t for t in self._tasks if t.task <= _MAX_TASK_ID and not is_cached_as_ready(cache, t)
        ]

    def _add_left_ready(self, transaction: Transaction) -> None:
        """Lists the tasks that a transaction has made ready, and has not claimed."""
        settings, left = self._settings, transaction.ready_tasks
        if left is None or any(stream.tree_origin >= PROVISIONAL_ORIGIN for stream, _ in left):
            self.forget()
            return
        for stream, task in left:
            if task.phase != "ready":
                continue
            ready = ready_tasks.from_state(stream.id, stream.tree_origin, task)
            if settings is None:
                self._refresh = None
            elif not (self._serves(ready.lane, settings) and _is_plain(ready.lane, settings)):
                self._note_other_lane(ready.lane, settings)
            elif not self._is_alone:
                self._horizon, self._refresh = _BEFORE_ALL, None
            else:
                self._add(ready)
        if len(self._tasks) > self._capacity:
            del self._tasks[self._capacity :]
            self._horizon = self._tasks[-1].order()

    def _add(self, task: ReadyTask) -> None:
        if task.lane not in self.plain_lanes:
            self.plain_lanes = [*self.plain_lanes, task.lane]
        if self._refresh is not None:
            self._refresh.added.append(task)
        if task.order() > self._horizon:
            return
        if task in self._claimed:
            # The list cannot tell whether this task is ready again, so it no longer counts as complete.
            self._horizon = max([task, *self._tasks[-1:]]).order()
        else:
            insort(self._tasks, task)

    def _note_other_lane(self, lane: str, settings: QueueSettings) -> None:
        if lane not in self._other_lanes:
            self._other_lanes = [*self._other_lanes, lane]
        if self._serves(lane, settings):
            self._has_policy_lanes, self._held_back, self._refresh = True, None, None


def is_cached_as_ready(cache: ProcessCache, task: ReadyTask) -> bool:
    """Returns whether the process's cache has a task's run, in a state that agrees with the task's row."""
    stream = cache.streams.peek(task.stream)
    cached = stream.state.tasks.get(task.task) if stream else None
    return cached is not None and cached.phase == "ready" and cached.since_us == task.since_us


def _is_plain(lane_text: str, settings: QueueSettings) -> bool:
    lane = read_lane(lane_text)
    return not (lane.keyed or lane.backlog or lane.held_by or lane.queue in settings.limited)
