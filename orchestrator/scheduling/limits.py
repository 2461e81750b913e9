"""Books a call's turn under a rate that all workers share.

MERGED: What the queues' limits leave room for, in one transaction.

Nothing is counted up or down: a slot is taken for as long as its task is running. So none can leak. On
PostgreSQL, those who claim from a limited queue take turns, by a lock that nobody waits for.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil
from typing import NamedTuple

from orchestrator.engine.task_cache import TaskCache
from orchestrator.engine.transaction import Transaction
from orchestrator.limits import MAX_COUNT, MAX_POSITION
from orchestrator.queries import ready_tasks
from orchestrator.queries.ready_tasks import ReadyTask
from orchestrator.rules import queues
from orchestrator.rules.lanes import Lane, brief, read_lane
from orchestrator.store import rate_limits
from orchestrator.store.database import Busy


@dataclass(slots=True)
class _Capacity:
    """`left` starts are allowed. With a rate, they count from `from_us`, and it allows `rated` of them.

    `by_key` counts the slots of the keys that have been asked about.
    """

    left: int = MAX_COUNT
    taken: int = 0
    per_key: int = MAX_COUNT
    by_key: Counter[str] = field(default_factory=Counter)
    tasks: TaskCache | None = None
    gap_us: float = 0
    from_us: int = 0
    rated: int = 0


class QueueCapacity:
    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._rooms: dict[str, _Capacity] = {}

    def concerns(self, lane: Lane) -> bool:
        return self._is_limited(lane) or (lane.queue, "") in self._holds

    def room_in(self, lane: Lane) -> int:
        if self._is_held(lane.queue, ""):
            return 0
        return self._room(lane.queue).left if self._is_limited(lane) else MAX_COUNT

    def admits_key(self, lane: Lane, key: str | None) -> bool:
        if not key:
            return True
        room = self._room(lane.queue)
        if room.tasks and key not in room.by_key:
            room.by_key[key] = room.tasks.taken_by_key[lane.queue, key]
        return room.by_key[key] < room.per_key and not self._is_held(lane.queue, key)

    def next_keys(self, lane: str, after: str, limit: int) -> list[str]:
        """The lane's keys that have a ready task, without those that were full or held before this claim."""
        transaction, room = self._transaction, self._room(read_lane(lane).queue)
        if not room.per_key:
            return []
        if not (room.tasks or self._holds):
            return ready_tasks.keys(transaction.connection, lane, after, limit)
        tasks = room.tasks or transaction.tasks()
        full = tasks.full_keys(lane, room.per_key)
        found = full.others(transaction.connection, after, limit)
        if full and tasks.next_hold_end_us:
            transaction.look_again(tasks.next_hold_end_us)
        return found

    def take(self, task: ReadyTask) -> bool:
        lane = read_lane(task.lane)
        fits = self.room_in(lane) > 0 and self.admits_key(lane, task.key)
        if fits:
            self._count(task, 1)
        return fits

    def give_back(self, task: ReadyTask) -> None:
        self._count(task, -1)

    def settle(self) -> None:
        """Charge the rates for what was taken."""
        transaction = self._transaction
        for name, room in self._rooms.items():
            if room.gap_us:
                next_us = queues.next_after(room.from_us, room.taken, room.gap_us, transaction.now_us)
                if room.taken:
                    rate_limits.book(transaction.connection, _bucket(name, room), next_us, transaction.now_us)
                if room.taken >= room.rated:
                    transaction.look_again(next_us)

    @cached_property
    def _holds(self) -> dict[tuple[str, str], int]:
        transaction = self._transaction
        if transaction.outgrew_survey or transaction.survey.held_until_us > transaction.now_us:
            return transaction.tasks().holds
        return {}

    def _is_held(self, queue: str, key: str) -> bool:
        if until_us := self._holds.get((queue, key)):
            self._transaction.look_again(until_us)
        return until_us is not None

    def _is_limited(self, lane: Lane) -> bool:
        settings = self._transaction.survey.queues[lane.queue].settings
        return lane.has_effects and bool(
            settings.concurrency or settings.spacing or (settings.per_key and lane.keyed)
        )

    def _count(self, task: ReadyTask, more: int) -> None:
        if self._is_limited(lane := read_lane(task.lane)):
            room = self._room(lane.queue)
            room.left, room.taken = room.left - more, room.taken + more
            room.by_key[task.key or ""] += more

    def _room(self, name: str) -> _Capacity:
        if name not in self._rooms:
            self._rooms[name] = self._measure(name)
        return self._rooms[name]

    def _measure(self, name: str) -> _Capacity:
        transaction, connection = self._transaction, self._transaction.connection
        recorded = transaction.survey.queues
        settings = recorded[name].settings
        room = _Capacity(per_key=settings.per_key or MAX_COUNT)
        if name not in recorded.limited:
            return room
        if not transaction.try_lock(f"claims:{name}"):
            transaction.contended = True
            return _Capacity(left=0, per_key=0)
        if name in recorded.with_slots:
            # The lock's last holder may have claimed since this transaction last looked.
            room.tasks = transaction.tasks(again=not connection.exclusive)
            room.left = (settings.concurrency or MAX_COUNT) - room.tasks.taken[name]
        if settings.spacing:
            room.gap_us = settings.spacing * 1e6
            next_us = rate_limits.next_us(connection, _bucket(name, room))
            room.from_us, room.rated = queues.allowed(next_us, room.gap_us, transaction.now_us)
            room.left = min(room.left, room.rated)
        return room


def _bucket(queue: str, room: _Capacity) -> str:
    """A new rate has a new bucket, or correcting "1/d" would take a day."""
    return f"queue:{room.gap_us}:{brief(queue)}"


class RateReservation(NamedTuple):
    """It begins in `wait_s`, and the next call's at `until_us`."""

    bucket: str
    wait_s: float
    until_us: int


def book(
    transaction: Transaction, name: str, span_s: float, timeout_us: int | None
) -> RateReservation | None:
    """A turn after `timeout_us` could not be used, so it is not booked."""
    connection, bucket = transaction.connection, f"throttle:{brief(name)}"
    if not transaction.try_lock(bucket):
        raise Busy(f"Throttle {name!r} is held by another transaction.")
    turn_us = max(rate_limits.next_us(connection, bucket), now_us := transaction.now_us)
    if timeout_us is not None and turn_us >= timeout_us:
        return None
    turn = RateReservation(bucket, (turn_us - now_us) / 1e6, min(turn_us + ceil(span_s * 1e6), MAX_POSITION))
    rate_limits.book(connection, bucket, turn.until_us, now_us)
    return turn


def give_back(transaction: Transaction, turn: RateReservation) -> None:
    """The line shortens once all later turns are given back too. Those that stand are never moved."""
    rate_limits.unbook(transaction.connection, turn.bucket, turn.until_us)
