"""This module enforces the limits that all workers share: a queue's concurrency and rate, and `ctx.throttle`.

Slots are not counted up and down. A slot is in use for exactly as long as its task is running, so none can
leak. On PostgreSQL, a claim from a limited queue takes that queue's lock, and skips the queue if it is held.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil
from typing import NamedTuple

from orchestrator.engine.running_task_cache import TaskCache
from orchestrator.engine.transaction import Transaction
from orchestrator.limits import MAX_COUNT, MAX_POSITION
from orchestrator.queries import ready_tasks
from orchestrator.queries.ready_tasks import ReadyTask
from orchestrator.rules import queues
from orchestrator.rules.lanes import Lane, read_lane, shorten
from orchestrator.store import rate_limits
from orchestrator.store.database import Busy


@dataclass(slots=True)
class _Capacity:
    """A `_Capacity` says how many more tasks of one queue the current batch of claims may start."""

    left: int = MAX_COUNT
    reserved: int = 0
    per_key: int = MAX_COUNT
    # The slots in use by each key that has been asked about, including those reserved by this claim.
    by_key: Counter[str] = field(default_factory=Counter)
    # The running tasks, if the queue limits concurrency.
    tasks: TaskCache | None = None
    # For a rate: the gap between starts, the time from which starts are counted, and how many it allows now.
    gap_us: float = 0
    from_us: int = 0
    allowed_by_rate: int = 0


class QueueCapacity:
    """`QueueCapacity` tracks how many tasks one batch of claims may start in each queue.

    It applies the limits on concurrency and rate, and the holds (pauses) that a `RetryAfter` asked for.
    """

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._by_queue: dict[str, _Capacity] = {}

    def applies_to(self, lane: Lane) -> bool:
        """Returns whether a queue limit, or a queue-wide `RetryAfter` pause, applies to a group of tasks."""
        return self._is_limited(lane) or (lane.queue, "") in self._holds

    def room_in(self, lane: Lane) -> int:
        """Returns how many more tasks of a group may start, ignoring the limits on single fairness keys."""
        if self._is_held(lane.queue, ""):
            return 0
        return self._capacity(lane.queue).left if self._is_limited(lane) else MAX_COUNT

    def key_has_room(self, lane: Lane, key: str | None) -> bool:
        """Returns whether a fairness key is under its `per_key` limit, and not paused by a `RetryAfter`."""
        if not key:
            return True
        capacity = self._capacity(lane.queue)
        if capacity.tasks and key not in capacity.by_key:
            capacity.by_key[key] = capacity.tasks.running_by_key[lane.queue, key]
        return capacity.by_key[key] < capacity.per_key and not self._is_held(lane.queue, key)

    def keys_after(self, lane: str, after: str, limit: int) -> list[str]:
        """Returns the fairness keys after `after` that have a ready task in a lane (one part of a queue).

        It skips the keys that were paused or at their limit before this batch of claims began.
        """
        transaction, capacity = self._transaction, self._capacity(read_lane(lane).queue)
        if not capacity.per_key:
            return []
        if not (capacity.tasks or self._holds):
            return ready_tasks.keys(transaction.connection, lane, after, limit)
        tasks = capacity.tasks or transaction.queues.tasks()
        full_keys = tasks.full_keys(lane, capacity.per_key)
        found = full_keys.keys_with_room(transaction.connection, after, limit)
        if full_keys and tasks.next_hold_end_us:
            transaction.poll_again_at(tasks.next_hold_end_us)
        return found

    def reserve(self, task: ReadyTask) -> bool:
        """Reserves capacity for a task, or returns False if there is none."""
        lane = read_lane(task.lane)
        fits = self.room_in(lane) > 0 and self.key_has_room(lane, task.key)
        if fits:
            self._add_reserved(task, 1)
        return fits

    def release(self, task: ReadyTask) -> None:
        """Undoes `reserve`, for a task that could not be claimed."""
        self._add_reserved(task, -1)

    def charge_rates(self) -> None:
        """Counts the reserved tasks against the queues' rate limits. Call it once, after the last claim."""
        transaction = self._transaction
        for name, capacity in self._by_queue.items():
            if capacity.gap_us:
                now_us = transaction.now_us
                next_us = queues.next_start_after(
                    capacity.from_us, capacity.reserved, capacity.gap_us, now_us
                )
                if capacity.reserved:
                    rate_limits.reserve(transaction.connection, _bucket(name, capacity), next_us, now_us)
                if capacity.reserved >= capacity.allowed_by_rate:
                    transaction.poll_again_at(next_us)

    @cached_property
    def _holds(self) -> dict[tuple[str, str], int]:
        view = self._transaction.queues
        if view.is_outdated or view.is_any_held:
            return view.tasks().holds
        return {}

    def _is_held(self, queue: str, key: str) -> bool:
        if until_us := self._holds.get((queue, key)):
            self._transaction.poll_again_at(until_us)
        return until_us is not None

    def _is_limited(self, lane: Lane) -> bool:
        settings = self._transaction.queues.settings[lane.queue].settings
        return lane.has_effects and bool(
            settings.concurrency or settings.spacing or (settings.per_key and lane.keyed)
        )

    def _add_reserved(self, task: ReadyTask, change: int) -> None:
        if self._is_limited(lane := read_lane(task.lane)):
            capacity = self._capacity(lane.queue)
            capacity.left -= change
            capacity.reserved += change
            capacity.by_key[task.key or ""] += change

    def _capacity(self, queue: str) -> _Capacity:
        if queue not in self._by_queue:
            self._by_queue[queue] = self._measure(queue)
        return self._by_queue[queue]

    def _measure(self, queue: str) -> _Capacity:
        """Returns a queue's free capacity, after locking the queue if it has a limit.

        The capacity is zero if another transaction has the lock.
        """
        transaction, connection = self._transaction, self._transaction.connection
        all_settings = transaction.queues.settings
        settings = all_settings[queue].settings
        capacity = _Capacity(per_key=settings.per_key or MAX_COUNT)
        if queue not in all_settings.limited:
            return capacity
        if not transaction.runs.try_lock(f"claims:{queue}"):
            transaction.contended = True
            return _Capacity(left=0, per_key=0)
        if queue in all_settings.with_slots:
            # The lock's last holder may have claimed tasks since this transaction last read them.
            capacity.tasks = transaction.queues.tasks(refresh=True)
            capacity.left = (settings.concurrency or MAX_COUNT) - capacity.tasks.running_by_queue[queue]
        if settings.spacing:
            capacity.gap_us = settings.spacing * 1e6
            next_us = rate_limits.reserved_until_us(connection, _bucket(queue, capacity))
            capacity.from_us, capacity.allowed_by_rate = queues.allowed_starts(
                next_us, capacity.gap_us, transaction.now_us
            )
            capacity.left = min(capacity.left, capacity.allowed_by_rate)
        return capacity


def _bucket(queue: str, capacity: _Capacity) -> str:
    """Returns the name under which the state of a queue's rate limit is stored.

    The name includes the rate, so a new rate starts afresh. Otherwise, after a mistaken rate of one task a
    day was corrected, the next task would still wait for a day.
    """
    return f"queue:{capacity.gap_us}:{shorten(queue)}"


class RateReservation(NamedTuple):
    """A `RateReservation` is the time slot that one call has reserved under a `ctx.throttle` rate limit.

    The call may proceed after `wait_s` seconds, and the next call's slot begins at `until_us`.
    """

    bucket: str
    wait_s: float
    until_us: int


def reserve_throttle(
    transaction: Transaction, name: str, span_s: float, timeout_us: int | None
) -> RateReservation | None:
    """Reserves the next time slot, of `span_s` seconds, under a `ctx.throttle` rate limit.

    Returns None, and reserves nothing, if the slot would not begin before `timeout_us`.
    """
    connection, bucket = transaction.connection, f"throttle:{shorten(name)}"
    if not transaction.runs.try_lock(bucket):
        raise Busy(f"Throttle {name!r} is held by another transaction.")
    begin_us = max(rate_limits.reserved_until_us(connection, bucket), now_us := transaction.now_us)
    if timeout_us is not None and begin_us >= timeout_us:
        return None
    until_us = min(begin_us + ceil(span_s * 1e6), MAX_POSITION)
    rate_limits.reserve(connection, bucket, until_us, now_us)
    return RateReservation(bucket, (begin_us - now_us) / 1e6, until_us)


def release_throttle(transaction: Transaction, turn: RateReservation) -> None:
    """Gives back an unused time slot of a `ctx.throttle` rate limit.

    Later reservations never move forward, so the slot is reused only if they are all given back too.
    """
    rate_limits.cancel_reservation(transaction.connection, turn.bucket, turn.until_us)
