"""This module decides which ready tasks a worker or an external agent gets next, and claims them.

Every claim in the system is made by `claim`. A `Claimant` describes who asks and what it may take. `_pick`
proposes tasks, and `ClaimBatch.take` locks their runs, checks them again and appends `TaskClaimed`.

Usually the tasks are simply picked in order of rank, which combines priority and age. A `PolicyPicker` takes
over while some ready task is subject to a queue limit, has a fairness key, or is in a worker's own backlog of
tasks.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Literal, NamedTuple

from orchestrator.durations import micros
from orchestrator.engine.run_stream import Stream
from orchestrator.engine.transaction import Transaction
from orchestrator.events.plan import TaskPolicy
from orchestrator.queries import ready_tasks
from orchestrator.queries.index_scan_bounds import FRONT, IndexPosition
from orchestrator.queries.ready_tasks import LaneFilter, ReadyTask
from orchestrator.queries.token_restriction import ready_tasks_of_sagas
from orchestrator.queries.workers import WorkerDirectory, can_run
from orchestrator.rules.claims import ClaimTask
from orchestrator.rules.failures import FailByBreaker
from orchestrator.rules.lanes import Lane, read_lane, shorten
from orchestrator.rules.seeds_and_hashes import idempotency_key
from orchestrator.rules.state import RunState, TaskState
from orchestrator.rules.tasks import lane_of, may_crash_workers
from orchestrator.scheduling.fairness import KeyRotation
from orchestrator.scheduling.limits import QueueCapacity
from orchestrator.scheduling.lookahead import Lookahead, is_cached_as_ready
from orchestrator.scheduling.schedules import PlanLookup
from orchestrator.store import heartbeats

# The answer for a task that is suspected of crashing workers, and so must run alone in its process: claim it
# `now`, `wait` and claim nothing until the process is idle, or `pass` over it and claim other tasks.
Admission = Literal["now", "wait", "pass"]

# An open circuit breaker fails tasks without filling a slot, so one claim stops after this many such events.
_MAX_WASTED_EVENTS = 2_000
# These bound the search for other tasks when other transactions have locked the first picks.
_MAX_LANES_TRIED = 16
_MAX_ROUNDS_WITH_MISSES = 8
# A run without children, and with at most this many open tasks, is searched in memory.
_MAX_TASKS_IN_MEMORY = 64
# A search reads this many tasks when a policy may rule out some of them.
_SEARCH_DEPTH = 256
# With `steal=False`, a backlog waits this long for an owner that has never joined or cannot run its tasks.
_ABSENT_OWNER_WAIT_US = 30_000_000
# Backlogs longer than this count as equally long.
_MAX_COUNTED_LENGTH = 1_000


class Claimant(NamedTuple):
    """A `Claimant` describes a worker or an external agent that asks for tasks, and what it may claim."""

    name: str
    lease_s: float
    wants: LaneFilter
    # The stream of a run. If it is given, only tasks of that run and its descendants are claimed.
    only_run: str | None = None
    # If this is given, the claimant also fires the schedules of the sagas whose plans it finds.
    plans: PlanLookup | None = None
    # Decides about a task that must run alone, given the tasks that this batch has already claimed.
    admits_suspect: "Callable[[list[ClaimedTask]], Admission] | None" = None
    # For an external agent: the actor to record if that is not `name`, and the hash of the claim's secret.
    actor: str | None = None
    proof: str = ""
    # Returns the settings that a task follows from its claim on, or None to keep those that it has.
    policy_for: Callable[[RunState, TaskState], TaskPolicy | None] | None = None
    # For a restricted token: only tasks of these sagas are claimed.
    sagas: tuple[str, ...] | None = None


@dataclass(slots=True, eq=False)
class ClaimedTask:
    """A `ClaimedTask` is a task that a worker or an external agent has claimed, with its fencing token.

    Later transactions keep changing `state` and `task`. So the holder may read only what never changes,
    such as the run's input, its labels and the results of finished steps.
    """

    stream: str
    state: RunState
    task: TaskState
    fence: int
    attempt: int
    # The step's progress, as JSON. The holder sets it, and the next lease renewal stores it.
    progress: str | None = None
    # Whether the task is suspected of crashing workers, and so runs alone in its process.
    is_alone: bool = False
    # Whether the lease has been renewed in the same transaction as a heartbeat of its worker.
    was_renewed: bool = False
    # When the attempt gave its worker the latest report, by the steady clock.
    reported_at: float | None = None
    # For a called step: its caller's claim, if the caller got the step's result before that was committed.
    handed_to: "ClaimedTask | None" = None
    # For an entity's handler: what `entities.queries.stored_state` returns, if the claim's transaction knew.
    entity_state: list[Any] | None = None

    @property
    def may_run_again(self) -> bool:
        """Whether the task's retry policy allows more than one attempt."""
        return self.task.action.retry.max_attempts > 1

    @property
    def idempotency_key(self) -> str:
        return idempotency_key(self.state.seed, self.task.id)

    @property
    def forward_key(self) -> str:
        """The idempotency key of the step that this compensation or fallback is for, or else the task's."""
        return idempotency_key(self.state.seed, (self.task.of or self.task).id)


def claim(
    transaction: Transaction,
    claimant: Claimant,
    limit: int,
    *,
    search: bool = True,
    lookahead: Lookahead | None = None,
) -> list[ClaimedTask]:
    """Claims up to `limit` ready tasks, including any that this transaction has just made ready.

    Pass `search=False` if the claimant knows that the database has no other task for it. That saves a query,
    except where a queue policy may have held tasks back. With a worker's `lookahead`, most claims need no
    query.
    """
    if transaction.claim_outcomes:
        transaction.update_breakers()
    batch = ClaimBatch(transaction, claimant, limit, lookahead)
    wants = _claimable_lanes(transaction, claimant.wants)
    while True:
        for picks in _pick(batch, wants, search):
            batch.take(picks)
        if not (batch.wanted and batch.must_start_over):
            break
        batch.must_start_over = False
        transaction.flush()
        if batch.wasted_events > _MAX_WASTED_EVENTS:
            transaction.poll_again_at(transaction.now_us)
            break
    if lookahead is not None and batch.lookahead is None:
        lookahead.on_full_search(transaction, {lane_of(each.task) for each in batch.claimed})
    return batch.claimed


class ClaimBatch:
    """A `ClaimBatch` tries to claim candidate tasks, and collects the claims of one call of `claim`."""

    def __init__(
        self, transaction: Transaction, claimant: Claimant, wanted: int, lookahead: Lookahead | None
    ) -> None:
        # The worker's lookahead, for as long as the batch relies on it.
        self.lookahead = lookahead
        self.worker_lookahead = lookahead
        # No other worker is likely to have taken the next picks, so their cached runs need not be read again.
        self.picks_are_reserved = False
        # Some of the latest picks were locked or changed by another transaction.
        self.has_lost_race = False
        self.transaction = transaction
        self.claimant = claimant
        # How many more tasks the claimant can take.
        self.wanted = wanted
        self.claimed: list[ClaimedTask] = []
        # The picks that the latest `take` could not claim.
        self.missed: list[ReadyTask] = []
        # A circuit breaker or a run's timeout can end a picked task. The tasks that follow from that may be
        # in any lane, so picking must then start over. `wasted_events` counts the events appended that way.
        self.must_start_over = False
        self.wasted_events = 0

    def take(self, picks: Sequence[ReadyTask]) -> None:
        """Locks the runs of these tasks, and claims the tasks that can still start.

        Afterwards, `missed` lists the tasks that it could not claim.
        """
        transaction, claimant = self.transaction, self.claimant
        self.missed, self.has_lost_race = [], False
        self._load(picks)
        for pick in picks:
            stream, appended_before = transaction.find(pick.stream), transaction.appended
            task = stream.state.tasks.get(pick.task) if stream else None
            # The row may be out of date, and its task may be in another backlog by now.
            if not (self.wanted and stream and task and task.phase == "ready" and lane_of(task) == pick.lane):
                self.missed.append(pick)
                if self.wanted and pick.stream not in transaction.changed:
                    self.has_lost_race |= task is not None or transaction.is_busy(pick.stream)
                continue
            admission = self._admit_suspect(stream, task) if task.has_lost_lease else None
            if admission in (None, "now") and _may_start(transaction, stream, task, claimant.name):
                state, is_alone = stream.state, admission is not None
                policy = claimant.policy_for(state, task) if claimant.policy_for else None
                command = ClaimTask(task.id, claimant.name, claimant.lease_s, claimant.proof, policy)
                transaction.execute(stream, command, claimant.actor or claimant.name)
                self.claimed.append(
                    ClaimedTask(stream.id, state, task, task.fence, task.attempts, None, is_alone)
                )
                if transaction.entity_states:
                    self.claimed[-1].entity_state = transaction.entity_states.get(state.id)
                self.wanted = 0 if is_alone else self.wanted - 1
            else:
                self.missed.append(pick)
                if transaction.appended > appended_before:
                    self.wasted_events += transaction.appended - appended_before
                    self.must_start_over = True

    def _load(self, picks: Sequence[ReadyTask]) -> None:
        transaction = self.transaction
        changed, loaded = transaction.changed, transaction.runs.streams
        stored = [
            pick
            for pick in picks
            if pick.stream not in changed or pick.task not in changed[pick.stream].changed_tasks
        ]
        if stored:
            if self.worker_lookahead is not None:
                self.worker_lookahead.on_picked(stored)
            are_current = self.picks_are_reserved and all(
                pick.stream in loaded or is_cached_as_ready(transaction.cache, pick) for pick in stored
            )
            transaction.runs.load([pick.stream for pick in stored], lock=True, are_current=are_current)
        self.picks_are_reserved = False

    def _admit_suspect(self, stream: Stream, task: TaskState) -> Admission | None:
        """Asks the worker whether to claim a task that is suspected of crashing workers.

        Such a task must run alone in its process. Returns None for any other task.
        """
        if not (self.claimant.admits_suspect and task.phase == "ready" and may_crash_workers(task)):
            return None
        admission = self.claimant.admits_suspect(self.claimed)
        if admission == "wait":
            self.wanted, self.transaction.contended = 0, True
        elif admission == "pass":
            self.transaction.skipped_runs.add(stream.id)
        return admission


def _may_start(transaction: Transaction, stream: Stream, task: TaskState, actor: str) -> bool:
    """Applies overdue run timeouts and the task's circuit breaker, and returns whether the task may start."""
    if stream.state.deadline_us is not None:
        transaction.apply_run_timeout(stream, actor)
    if stream.root_origin and task.node.plan.pivot:
        transaction.apply_ancestor_timeouts(stream, actor)
    breaker = task.action.breaker
    if task.phase != "ready" or breaker is None:
        return task.phase == "ready"
    gate = transaction.breakers.admit(breaker.name, stream.state, task)
    if gate == "open" and breaker.when_open == "fail":
        transaction.execute(stream, FailByBreaker(task.id), actor)
    return gate in ("closed", "probe")


def without_paused(transaction: Transaction, wants: LaneFilter) -> LaneFilter:
    """Returns the task filter `wants`, narrowed so that it also rejects the tasks of paused queues."""
    paused = transaction.queues.settings.paused
    return (lambda lane: wants(lane) and read_lane(lane).queue not in paused) if paused else wants


def can_search_in_memory(stream: Stream) -> bool:
    """Returns whether a run has no parent or children, and so few open tasks that no query is needed."""
    return len(stream.state.open) <= _MAX_TASKS_IN_MEMORY and not (
        stream.state.children or stream.root_origin
    )


def _claimable_lanes(transaction: Transaction, wants: LaneFilter) -> LaneFilter:
    def is_claimable(lane: str) -> bool:
        breaker = read_lane(lane).held_by
        return wants(lane) and (breaker is None or transaction.breakers.gate(breaker) != "open")

    return without_paused(transaction, is_claimable)


def _pick(batch: ClaimBatch, wants: LaneFilter, search: bool) -> Iterator[list[ReadyTask]]:
    """Returns successive lists of candidate tasks to claim.

    Pass each list to `batch.take` before asking for the next.
    """
    transaction, queues = batch.transaction, batch.transaction.queues
    if _can_ignore_policies(batch):
        return _pick_by_rank(batch, _without_limited(wants, queues.settings.limited), search)
    batch.lookahead, snapshot = None, queues.snapshot
    if snapshot.settings.any_round_robin:
        transaction.assign_backlogs()
    limited = snapshot.settings.limited
    if batch.claimant.sagas is not None:
        transaction.flush()
        return PolicyPicker(batch, [*filter(wants, ready_tasks.lanes(transaction.connection))]).rounds()
    if (
        snapshot.routed
        or queues.is_any_held
        or queues.is_outdated
        or (limited and _has_unflushed(transaction, limited))
    ):
        transaction.flush()
        picker = PolicyPicker(
            batch, [*filter(wants, ready_tasks.lanes(transaction.connection, queues.floors))]
        )
        if picker.has_policy:
            return picker.rounds()
        # Keep to the lanes that were just checked, because a policy may apply to any lane that is newer.
        return _pick_by_rank(batch, picker.lanes.__contains__, True) if picker.lanes else iter(())
    # A task that has reached a limited queue since the snapshot is left for the next claim.
    return _pick_by_rank(batch, _without_limited(wants, limited), search)


def _can_ignore_policies(batch: ClaimBatch) -> bool:
    """Returns whether the cache shows that the claimant can start no task that has a queue policy."""
    transaction, queues = batch.transaction, batch.transaction.queues
    if batch.lookahead is not None:
        if not batch.lookahead.rules_out_policies(transaction):
            return False
        return not ((limited := queues.settings.limited) and _has_unflushed(transaction, limited))
    run = transaction.peek(batch.claimant.only_run) if batch.claimant.only_run else None
    if run is None or not can_search_in_memory(run) or queues.is_outdated or queues.is_any_held:
        return False
    limited = queues.settings.limited
    return not queues.settings.any_round_robin and not any(
        task.key or task.affinity or task.backlog or task.action.queue in limited
        for task in run.state.open.values()
    )


def _without_limited(wants: LaneFilter, limited: set[str]) -> LaneFilter:
    return (lambda lane: wants(lane) and read_lane(lane).queue not in limited) if limited else wants


def _has_unflushed(transaction: Transaction, queues: set[str]) -> bool:
    """Returns whether a task of one of these queues has events that are not yet written to the database."""
    tasks = (task for stream in transaction.changed.values() for task in stream.changed_tasks.values())
    return any(task.action.queue in queues for task in tasks)


def _pick_by_rank(batch: ClaimBatch, wanted_lanes: LaneFilter, search: bool) -> Iterator[list[ReadyTask]]:
    """Yields successive lists of the ready tasks that should go next, where no queue policy applies."""

    def wants(lane_id: str) -> bool:
        # A task with a key or a backlog may have appeared since the snapshot. It is left for the next claim.
        return wanted_lanes(lane_id) and not ((lane := read_lane(lane_id)).keyed or lane.backlog)

    transaction, only = batch.transaction, batch.claimant.only_run
    while True:
        unclaimable, appended, wanted = len(transaction.unclaimable), transaction.appended, batch.wanted
        if only is None:
            yield _best_of_all_runs(batch, wants, search)
        else:
            yield _best_in_tree(transaction, only, wants, wanted)
        if not (batch.missed and batch.wanted) or batch.must_start_over:
            return
        # The same search gives a new answer only if this transaction has changed a picked run or a circuit
        # breaker, or has found another run to skip.
        if not (
            any(pick.stream in transaction.changed for pick in batch.missed)
            or transaction.appended - appended > wanted - batch.wanted
            or len(transaction.unclaimable) > unclaimable
        ):
            break
        transaction.flush()
    if batch.has_lost_race:
        if only is None:
            yield _unlocked_replacements(transaction, wants, batch.missed)
        transaction.contended |= batch.wanted > 0


def _best_of_all_runs(batch: ClaimBatch, wants: LaneFilter, search: bool) -> list[ReadyTask]:
    """Returns the ready tasks that should go next, including those not yet written to the database."""
    transaction, limit = batch.transaction, batch.wanted
    lookahead = None if transaction.has_flushed else batch.lookahead
    unwritten = _unwritten_tasks(transaction, wants)
    if not (search or transaction.has_flushed):
        return sorted(unwritten)[:limit]
    if lookahead and (picks := lookahead.pick(transaction, unwritten, wants, limit)) is not None:
        batch.picks_are_reserved = True
        return picks
    found = _search(batch, wants)
    if lookahead:
        lookahead.on_search(found)
    return sorted({*found, *unwritten})[:limit]


def _search(batch: ClaimBatch, wants: LaneFilter) -> list[ReadyTask]:
    """Returns the first ready tasks in the database. For a worker, it locks their runs too if it can."""
    transaction, limit = batch.transaction, batch.wanted
    connection, avoid, floors = transaction.connection, transaction.unclaimable, transaction.queues.floors
    starts = [floor for lane, floor in floors.lanes.items() if wants(lane)] if floors else [FRONT]
    if batch.worker_lookahead and starts and not avoid:
        lanes = [*filter(wants, floors.lanes if floors else batch.worker_lookahead.plain_lanes)]
        if locked := ready_tasks.lock_best(connection, wants, limit, lanes, min(starts)):
            found, were_others_locked = locked
            batch.picks_are_reserved = True
            transaction.contended |= were_others_locked
            return found
    return ready_tasks.best(connection, wants, limit, avoid, floors)


def _best_in_tree(transaction: Transaction, root: str, wants: LaneFilter, limit: int) -> list[ReadyTask]:
    """Returns the ready tasks that should go next in the run `root` and in its descendants."""
    run, avoid = transaction.peek_or_load(root), transaction.unclaimable
    if run is None:
        return []
    if can_search_in_memory(run):
        ready = [task for task in run.state.open.values() if task.phase == "ready" and run.id not in avoid]
        found = [ready_tasks.from_state(run.id, run.origin, task) for task in ready]
        return sorted(_in_wanted_lanes(found, wants))[:limit]
    transaction.flush()
    return ready_tasks.best_in_tree(transaction.connection, wants, limit, avoid, run.tree_origin)[:limit]


def _unwritten_tasks(transaction: Transaction, wants: LaneFilter) -> list[ReadyTask]:
    """Returns the wanted tasks that the transaction has made ready, but has not yet written."""
    avoid = transaction.unclaimable
    found = [
        ready_tasks.from_state(stream.id, stream.tree_origin, task)
        for stream in transaction.changed.values()
        for task in stream.changed_tasks.values()
        if task.phase == "ready" and stream.id not in avoid
    ]
    return _in_wanted_lanes(found, wants)


def _in_wanted_lanes(tasks: list[ReadyTask], wants: LaneFilter) -> list[ReadyTask]:
    # The lanes are asked about in a fixed order, because an answer may need a query.
    unwanted = {lane for lane in {task.lane: None for task in tasks} if not wants(lane)}
    return [task for task in tasks if task.lane not in unwanted] if unwanted else tasks


def _unlocked_replacements(
    transaction: Transaction, wants: LaneFilter, missed: list[ReadyTask]
) -> list[ReadyTask]:
    """Locks and returns other ready tasks, to replace the `missed` tasks that were locked elsewhere.

    A plain search shows which lanes (groups of tasks that the same workers can claim) come next, and `SKIP
    LOCKED` then finds free tasks in those lanes.
    """
    transaction.flush()
    connection, avoid = transaction.connection, transaction.unclaimable
    after = IndexPosition(missed[-1].rank, missed[-1].origin)
    found: list[ReadyTask] = []
    tried: set[str] = set()
    while (limit := len(missed) - len(found)) and len(tried) < _MAX_LANES_TRIED:
        following = ready_tasks.best(
            connection,
            lambda lane: lane not in tried and wants(lane),
            limit,
            avoid,
            transaction.queues.floors,
            after,
        )
        picks = sorted(following)[:limit]
        found += ready_tasks.lock_replacements(connection, picks, avoid, after)
        tried.update(pick.lane for pick in picks)
        if len(following) < limit:
            break
    return sorted(found)


class PolicyPicker:
    """A `PolicyPicker` picks tasks to claim under queue limits, fairness keys and assignments to workers.

    It prefers the tasks in the claimant's own backlog and those assigned to nobody, and steals from other
    workers only if there are none. It reads only the tables, so the transaction must be flushed before the
    picker is created.
    """

    def __init__(self, batch: ClaimBatch, lanes: list[str]) -> None:
        transaction = self._transaction = batch.transaction
        self.lanes = {lane_id: read_lane(lane_id) for lane_id in lanes}
        self._batch = batch
        self._own_backlog = shorten(batch.claimant.name)
        self._capacity = QueueCapacity(transaction)
        self._rotation = KeyRotation(transaction.cache.key_history)
        self._workers = WorkerDirectory(transaction.connection)
        # The runs that cannot be read, or that another transaction holds.
        self._avoid = set(transaction.unclaimable)

    @property
    def has_policy(self) -> bool:
        """Whether any candidate task has a fairness key, an assigned worker, or a limited or paused queue.

        Here a pause is one that a `RetryAfter` asked for.
        """
        return any(
            lane.keyed or lane.backlog or self._capacity.applies_to(lane) for lane in self.lanes.values()
        )

    def rounds(self) -> Iterator[list[ReadyTask]]:
        """Yields successive lists of candidate tasks to claim.

        At the end it counts the claims against the queues' rate limits, and records how many tasks were
        stolen from other workers.
        """
        transaction, batch = self._transaction, self._batch
        rounds_with_misses = stolen = 0
        while picks := self._next_round(batch.wanted):
            yield picks
            stolen += sum(map(self._is_stolen, set(picks).difference(batch.missed)))
            for task in batch.missed:
                self._release(task)
            if not batch.wanted or batch.must_start_over:
                break
            rounds_with_misses += bool(batch.missed)
            if rounds_with_misses > _MAX_ROUNDS_WITH_MISSES:
                transaction.contended = True
                break
            transaction.flush()
        self._capacity.charge_rates()
        if stolen:
            heartbeats.count_steals(transaction.connection, batch.claimant.name, stolen)

    def _next_round(self, limit: int) -> list[ReadyTask]:
        """Returns up to `limit` tasks to claim next, and reserves queue capacity for each.

        The list is empty if no task is left.
        """
        lanes = {lane_id: lane for lane_id, lane in self.lanes.items() if self._capacity.room_in(lane) > 0}
        foreign = {lane_id: lane for lane_id, lane in lanes.items() if self._belongs_to_another(lane)}
        own = [lane_id for lane_id in lanes if lane_id not in foreign]
        claimant = self._batch.claimant
        if claimant.sagas is None and claimant.only_run is None:
            picks = self._take_turns(self._fronts(own, limit), limit)
            return picks or self._steal(self._stealable(foreign), limit)
        waits_us = dict.fromkeys(own, 0) | self._stealable(foreign)
        tasks = self._best_in_scope(waits_us.__contains__, max(limit, _SEARCH_DEPTH))
        return self._take_turns(
            [task for task in tasks if self._has_waited(task, waits_us[task.lane])], limit
        )

    def _best_in_scope(self, wants: LaneFilter, limit: int) -> list[ReadyTask]:
        """Returns the next tasks for a claimant that is limited to some sagas, or to one tree of runs."""
        transaction, claimant = self._transaction, self._batch.claimant
        if claimant.sagas is None:
            return _best_in_tree(transaction, claimant.only_run or "", wants, limit)
        rows = ready_tasks_of_sagas(
            transaction.connection,
            claimant.sagas,
            [*filter(wants, self.lanes)],
            limit,
            transaction.unclaimable,
        )
        return [task for task in rows if not transaction.is_busy(task.stream)]

    def _release(self, task: ReadyTask) -> None:
        """Frees the queue capacity that was reserved for a task that could not be claimed.

        If the task's run is locked elsewhere, unreadable or to be skipped, later searches leave that run out.
        """
        self._capacity.release(task)
        if self._transaction.find(task.stream) is None or task.stream in self._transaction.skipped_runs:
            self._avoid.add(task.stream)
            self._transaction.contended |= self._transaction.is_busy(task.stream)

    def _is_stolen(self, task: ReadyTask) -> bool:
        return read_lane(task.lane).backlog not in (None, self._own_backlog)

    def _belongs_to_another(self, lane: Lane) -> bool:
        """Returns whether a group of ready tasks is assigned to another worker.

        The tasks of a worker that is draining, stopped or dead are open to all.
        """
        if lane.backlog is None or lane.backlog == self._own_backlog:
            return False
        owner = self._workers.owner(lane.backlog)
        return owner is None or owner.state not in ("draining", "stopped", "dead")

    def _fronts(self, lanes: list[str], limit: int) -> list[ReadyTask]:
        """Returns the first tasks of each lane, and of the fairness keys whose turn it is in that lane.

        A lane is a group of tasks that the same workers can claim. Empty lanes are not searched again.
        """
        transaction = self._transaction
        limits = {lane_id: min(limit, self._capacity.room_in(self.lanes[lane_id])) for lane_id in lanes}
        found = ready_tasks.first_in_lanes(
            transaction.connection, limits, self._avoid, transaction.queues.floors
        )
        for lane_id in set(lanes) - {task.lane for task in found}:
            del self.lanes[lane_id], limits[lane_id]
        return found + self._fronts_of_keys(limits)

    def _fronts_of_keys(self, limits: dict[str, int]) -> list[ReadyTask]:
        """Returns tasks of the fairness keys whose turn it is, and that have room to start a task.

        `limits` gives a number of tasks for each lane (one part of a queue), which the lane's keys share.
        """
        connection, found = self._transaction.connection, []
        for lane_id, limit in limits.items():
            lane = self.lanes[lane_id]
            if not lane.keyed:
                continue
            keys_after = partial(self._capacity.keys_after, lane_id)
            has_room = partial(self._capacity.key_has_room, lane)
            if keys := self._rotation.next_keys(connection, lane_id, keys_after, has_room):
                found += ready_tasks.first_for_keys(
                    connection, lane_id, keys, -(-limit // len(keys)), self._avoid
                )
        return found

    def _take_turns(self, tasks: list[ReadyTask], limit: int) -> list[ReadyTask]:
        return self._rotation.pick(tasks, limit, self._capacity.reserve, self._transaction.now_us)

    def _stealable(self, lanes: dict[str, Lane]) -> dict[str, int]:
        """Returns the lanes (groups of tasks) of other workers from which tasks may be stolen.

        Each comes with how long a task must have waited before it is stolen.
        """
        waits_us = {}
        for lane_id, lane in lanes.items():
            settings = self._transaction.queues.settings[lane.queue].settings
            owner = self._workers.owner(lane.backlog or "")
            if owner is None or not (owner.is_working and can_run(owner, lane)):
                waits_us[lane_id] = micros(settings.steal_after) if settings.steal else _ABSENT_OWNER_WAIT_US
            elif settings.steal and self._workers.running_counts[owner.name] >= owner.concurrency:
                waits_us[lane_id] = micros(settings.steal_after)
        return waits_us

    def _steal(self, waits_us: dict[str, int], limit: int) -> list[ReadyTask]:
        """Steals tasks from the back of the longest backlog of another worker, at most half of it at once."""
        lengths = ready_tasks.lengths(self._transaction.connection, list(waits_us), _MAX_COUNTED_LENGTH)
        backlogs = Counter[str | None]()
        for lane_id, length in zip(waits_us, lengths, strict=True):
            backlogs[self.lanes[lane_id].backlog] += length
        for backlog, length in backlogs.most_common():
            lanes = {each: wait for each, wait in waits_us.items() if self.lanes[each].backlog == backlog}
            tasks = (
                task for task in self._backs(lanes, limit) if self._has_waited(task, waits_us[task.lane])
            )
            if picks := list(islice(filter(self._capacity.reserve, tasks), min(limit, (length + 1) // 2))):
                return picks
        return []

    def _backs(self, waits_us: dict[str, int], limit: int) -> list[ReadyTask]:
        """Returns candidate tasks to steal from other workers, starting with the task that would run last."""
        connection = self._transaction.connection
        deep = {each: _SEARCH_DEPTH for each, wait in waits_us.items() if wait or self.lanes[each].keyed}
        found = ready_tasks.last_in_lanes(connection, dict.fromkeys(waits_us, limit) | deep, self._avoid)
        # All the tasks at the back may be too new to steal, or may belong to keys that are full.
        found += ready_tasks.first_in_lanes(connection, deep, self._avoid, self._transaction.queues.floors)
        found += self._fronts_of_keys(dict.fromkeys(deep, 1))
        return sorted(set(found), reverse=True)

    def _has_waited(self, task: ReadyTask, wait_us: int) -> bool:
        if wait_us and (stealable_us := task.since_us + wait_us) > self._transaction.now_us:
            self._transaction.poll_again_at(stealable_us)
            return False
        return True
