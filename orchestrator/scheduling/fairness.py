"""Fairness between keys: the one that has gone longest without a claim goes next.

Each process keeps its own account, since a shared one would be a write that all claims compete for.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from itertools import count

from orchestrator.queries import queues
from orchestrator.queries.ready_tasks import ReadyTask
from orchestrator.rules.lanes import brief, read_lane
from orchestrator.store.connection import Connection

# A claim looks at this many keys of a lane, and the next claim at those that follow.
KEYS_AT_ONCE = 16
_REMEMBERED = 10_000

# A queue and a key. All tasks without a key share one turn.
_Party = tuple[str, str] | None
# It is always their turn. They find the keys, which a flood would otherwise hide behind its own.
_PREPARATIONS = "", ""


class KeyRotation:
    def __init__(self) -> None:
        self._served: OrderedDict[_Party, tuple[int, int]] = OrderedDict()
        self._serial = count(1)
        self._cursors: dict[str, str] = {}
        self._first_cursor = ""
        self._has_history = False

    def keys(
        self,
        connection: Connection,
        lane: str,
        pages: Callable[[str, int], list[str]],
        admits: Callable[[str], bool],
    ) -> list[str]:
        """The next of the lane's keys that may start a task, going round them all in turn.

        `pages` gives so many of the keys that follow one.
        """
        self._recall(connection)
        found: dict[str, None] = {}
        start = after = self._cursors.get(lane, self._first_cursor)
        has_wrapped = not start
        while len(found) < KEYS_AT_ONCE:
            page = pages(after, KEYS_AT_ONCE)
            found.update(dict.fromkeys(filter(admits, page)))
            if len(page) == KEYS_AT_ONCE and not (has_wrapped and start and page[-1] >= start):
                after = page[-1]
            elif has_wrapped:
                after = ""
                break
            else:
                after, has_wrapped = "", True
        if len(self._cursors) >= _REMEMBERED:
            self._cursors.clear()
        self._cursors[lane] = after
        return list(found)

    def pick(
        self, tasks: Iterable[ReadyTask], limit: int, take: Callable[[ReadyTask], bool], now_us: int
    ) -> list[ReadyTask]:
        """Keys take turns, among those whose best task is as urgent as the best of all.

        So age lifts a task over a higher priority, but never gives a flood the turns of its equals.
        """
        lines: dict[_Party, list[ReadyTask]] = defaultdict(list)
        for task in sorted(set(tasks), reverse=True):
            lines[_party_of(task)].append(task)
        picks: list[ReadyTask] = []
        while lines and len(picks) < limit:
            urgency = min((line[-1] for line in lines.values()), key=ReadyTask.in_line).urgency
            equals = (party for party, line in lines.items() if line[-1].urgency >= urgency)
            party = min(equals, key=lambda each: self._turn(each, lines[each][-1]))
            if take(task := lines[party].pop()):
                picks.append(task)
                self._serve(party, now_us)
            if not lines[party]:
                del lines[party]
        return picks

    def _turn(self, party: _Party, task: ReadyTask) -> tuple[int, ...]:
        if party == _PREPARATIONS:
            return ()
        at_us, serial = self._served.get(party, (0, 0))
        return max(at_us, task.since_us), serial, *task.in_line()

    def _serve(self, party: _Party, at_us: int) -> None:
        self._served[party] = at_us, next(self._serial)
        self._served.move_to_end(party)
        if len(self._served) > _REMEMBERED:
            self._served.popitem(last=False)

    def _recall(self, connection: Connection) -> None:
        """Or a process that lives for one claim would always serve the oldest key."""
        if not self._has_history:
            for at_us, claim in queues.recent_claims(connection):
                self._serve((claim.queue, brief(claim.key)) if claim.key else None, at_us)
                self._first_cursor = brief(claim.key) if claim.key else self._first_cursor
            self._has_history = True


def _party_of(task: ReadyTask) -> _Party:
    lane = read_lane(task.lane)
    if lane.code is not None and lane.code.part == "prepare":
        return _PREPARATIONS
    return (lane.queue, task.key) if task.key else None
