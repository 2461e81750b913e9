"""This module shares a queue between its fairness keys, such as one key for each tenant.

The key that has waited longest for a claim goes next. Each process keeps its own history of claims, because a
shared history would be a write that all claims compete for.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable

from orchestrator.engine.cache import KeyHistory
from orchestrator.queries import queues
from orchestrator.queries.ready_tasks import ReadyTask
from orchestrator.rules.lanes import read_lane, shorten
from orchestrator.store.connection import Connection

# A claim considers this many keys of a lane, and the next claim continues with the keys that follow.
KEYS_AT_ONCE = 16
_MAX_REMEMBERED = 10_000

# The tasks that share a turn: a (queue, key) pair, or None for all the tasks without a key.
_Group = tuple[str, str] | None
# Preparations, the tasks that compute a step's key, always go first. Otherwise a flood of tasks with one key
# would keep the other keys from being discovered.
_PREPARATIONS = "", ""


class KeyRotation:
    """A `KeyRotation` chooses which of a queue's fairness keys goes next, and notes that in `history`."""

    def __init__(self, history: KeyHistory) -> None:
        self._history = history

    def next_keys(
        self,
        connection: Connection,
        lane: str,
        keys_after: Callable[[str, int], list[str]],
        has_room: Callable[[str], bool],
    ) -> list[str]:
        """Returns the next fairness keys that may start a task in a lane (one part of a queue).

        Repeated calls cycle through all the lane's keys. `keys_after(key, limit)` must return the lane's keys
        that follow `key`, in order.
        """
        self._read_recent_claims(connection)
        cursors = self._history.cursors
        found: dict[str, None] = {}
        start = after = cursors.get(lane, self._history.first_cursor)
        has_wrapped = not start
        while len(found) < KEYS_AT_ONCE:
            page = keys_after(after, KEYS_AT_ONCE)
            found.update(dict.fromkeys(filter(has_room, page)))
            if len(page) == KEYS_AT_ONCE and not (has_wrapped and start and page[-1] >= start):
                after = page[-1]
            elif has_wrapped:
                after = ""
                break
            else:
                after, has_wrapped = "", True
        if len(cursors) >= _MAX_REMEMBERED:
            cursors.clear()
        cursors[lane] = after
        return list(found)

    def pick(
        self, tasks: Iterable[ReadyTask], limit: int, reserve: Callable[[ReadyTask], bool], now_us: int
    ) -> list[ReadyTask]:
        """Picks up to `limit` tasks for which `reserve` succeeds, letting their fairness keys take turns.

        A key competes only if its first task has at least the priority of the first task overall. So an old
        task can still overtake a higher priority, but one busy key cannot starve keys of equal priority.
        """
        # Each group's tasks are in reverse order, so its first task is at the end.
        groups: dict[_Group, list[ReadyTask]] = defaultdict(list)
        for task in sorted(set(tasks), reverse=True):
            groups[_group_of(task)].append(task)
        picks: list[ReadyTask] = []
        while groups and len(picks) < limit:
            urgency = min((waiting[-1] for waiting in groups.values()), key=ReadyTask.order).urgency
            competing = (group for group, waiting in groups.items() if waiting[-1].urgency >= urgency)
            group = min(competing, key=lambda each: self._turn_order(each, groups[each][-1]))
            if reserve(task := groups[group].pop()):
                picks.append(task)
                self._note_claim(group, now_us)
            if not groups[group]:
                del groups[group]
        return picks

    def _turn_order(self, group: _Group, first: ReadyTask) -> tuple[int, ...]:
        if group == _PREPARATIONS:
            return ()
        claimed_us, serial = self._history.last_claims.get(group, (0, 0))
        return max(claimed_us, first.since_us), serial, *first.order()

    def _note_claim(self, group: _Group, at_us: int) -> None:
        last_claims = self._history.last_claims
        last_claims[group] = at_us, next(self._history.serials)
        last_claims.move_to_end(group)
        if len(last_claims) > _MAX_REMEMBERED:
            last_claims.popitem(last=False)

    def _read_recent_claims(self, connection: Connection) -> None:
        """Reads from the log which fairness keys were served recently, the first time that it is called.

        Otherwise every short-lived process would start with the same key, and serve only that key.
        """
        if not self._history.has_read_log:
            for at_us, claim in queues.recent_claims(connection):
                self._note_claim((claim.queue, shorten(claim.key)) if claim.key else None, at_us)
                if claim.key:
                    self._history.first_cursor = shorten(claim.key)
            self._history.has_read_log = True


def _group_of(task: ReadyTask) -> _Group:
    lane = read_lane(task.lane)
    if lane.code is not None and lane.code.part == "prepare":
        return _PREPARATIONS
    return (lane.queue, task.key) if task.key else None
