"""Picks tasks where a policy is in play: limits, keys, or backlogs and stealing.

It reads only the tables, so the transaction must be flushed before each pick.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import islice

from orchestrator.durations import micros
from orchestrator.engine.allowance import Allowance
from orchestrator.engine.transaction import Transaction
from orchestrator.projections import ready, within_lanes
from orchestrator.projections.ready import Candidate, Ready, Wants
from orchestrator.projections.workers import Roster, can_run
from orchestrator.rules.lanes import Lane, brief, read_lane

# With `steal=False`, a backlog waits this long for an owner that has never come, or cannot run it.
_ABSENT_US = 30_000_000
# Backlogs that are longer than this count as equally long.
_LONG = 1_000
# Where some tasks may be passed over, this many are looked at.
_DEEP = 256


class Line:
    """`family` gives the best tasks of the one run that the claimant is confined to, if it is."""

    def __init__(
        self,
        transaction: Transaction,
        worker: str,
        lanes: list[str],
        family: Callable[[Wants, int], list[Candidate]] | None,
    ) -> None:
        self.allowance = Allowance(transaction)
        # Streams that cannot be read, or that another transaction holds.
        self._avoid = set(transaction.unclaimable)
        self._transaction = transaction
        self._worker = brief(worker)
        self.lanes = {text: read_lane(text) for text in lanes}
        self._family = family
        self._roster = Roster(transaction.connection)

    @property
    def has_policy(self) -> bool:
        return any(
            lane.keyed or lane.backlog or self.allowance.concerns(lane) for lane in self.lanes.values()
        )

    def pick(self, limit: int) -> list[Ready]:
        """Some of the next tasks, each with its room taken. An empty list means that none is left."""
        lanes = {text: lane for text, lane in self.lanes.items() if self.allowance.room_in(lane) > 0}
        others = {text: lane for text, lane in lanes.items() if not self._is_ours(lane)}
        own = [text for text in lanes if text not in others]
        if self._family is not None:
            waits = dict.fromkeys(own, 0) | self._open_to_theft(others)
            tasks = map(Ready._make, self._family(waits.__contains__, max(limit, _DEEP)))
            return self._in_turn([each for each in tasks if self._has_waited(each, waits[each.lane])], limit)
        return self._in_turn(self._fronts(own, limit), limit) or self._steal(
            self._open_to_theft(others), limit
        )

    def give_back(self, task: Ready) -> None:
        """It could not be had."""
        self.allowance.give_back(task)
        if self._transaction.find(task.stream) is None or task.stream in self._transaction.passed_over:
            self._avoid.add(task.stream)
            self._transaction.contended |= self._transaction.is_busy(task.stream)

    def is_theft(self, task: Ready) -> bool:
        return read_lane(task.lane).backlog not in (None, self._worker)

    def _is_ours(self, lane: Lane) -> bool:
        """The backlog of a worker that has gone is anybody's."""
        if lane.backlog is None or lane.backlog == self._worker:
            return True
        owner = self._roster.owner(lane.backlog)
        return owner is not None and owner.state in ("draining", "stopped", "dead")

    def _fronts(self, lanes: list[str], limit: int) -> list[Ready]:
        limits = {text: min(limit, self.allowance.room_in(self.lanes[text])) for text in lanes}
        found = ready.fronts(self._transaction.connection, limits, self._avoid, self._transaction.floors)
        for text in set(lanes) - {row[4] for row in found}:
            del self.lanes[text], limits[text]
        return list(map(Ready._make, found + self._by_key(limits)))

    def _by_key(self, limits: dict[str, int]) -> list[Candidate]:
        """So many of each lane, shared among the next of its keys that have room."""
        connection, turns, found = self._transaction.connection, self._transaction.memory.turns, []
        for text, most in limits.items():
            lane, pages = self.lanes[text], partial(self.allowance.next_keys, text)
            if lane.keyed and (
                keys := turns.keys(connection, text, pages, partial(self.allowance.admits_key, lane))
            ):
                found += within_lanes.of_keys(connection, text, keys, -(-most // len(keys)), self._avoid)
        return found

    def _in_turn(self, tasks: list[Ready], limit: int) -> list[Ready]:
        return self._transaction.memory.turns.pick(
            tasks, limit, self.allowance.take, self._transaction.now_us
        )

    def _open_to_theft(self, lanes: dict[str, Lane]) -> dict[str, int]:
        """Those of others' lanes that may be stolen from, each with how long a task must have waited."""
        waits = {}
        for text, lane in lanes.items():
            settings = self._transaction.survey.queues[lane.queue].settings
            owner = self._roster.owner(lane.backlog or "")
            if owner is None or not (owner.is_working and can_run(owner, lane)):
                waits[text] = micros(settings.steal_after) if settings.steal else _ABSENT_US
            elif settings.steal and self._roster.held[owner.name] >= owner.concurrency:
                waits[text] = micros(settings.steal_after)
        return waits

    def _steal(self, waits: dict[str, int], limit: int) -> list[Ready]:
        """From the back of the longest backlog: at most half of it, before lengths are compared again."""
        connection, lengths = self._transaction.connection, Counter[str | None]()
        for text, length in zip(waits, within_lanes.lengths(connection, list(waits), _LONG), strict=True):
            lengths[self.lanes[text].backlog] += length
        for victim, length in lengths.most_common():
            theirs = {text: wait for text, wait in waits.items() if self.lanes[text].backlog == victim}
            ripe = (
                each for each in self._from_back(theirs, limit) if self._has_waited(each, waits[each.lane])
            )
            if picks := list(islice(filter(self.allowance.take, ripe), min(limit, (length + 1) // 2))):
                return picks
        return []

    def _from_back(self, waits: dict[str, int], limit: int) -> list[Ready]:
        connection = self._transaction.connection
        choosy = {text: _DEEP for text, wait in waits.items() if wait or self.lanes[text].keyed}
        found = within_lanes.backs(connection, dict.fromkeys(waits, limit) | choosy, self._avoid)
        # The back may be all too fresh, or all of keys that are full.
        found += ready.fronts(connection, choosy, self._avoid, self._transaction.floors)
        found += self._by_key(dict.fromkeys(choosy, 1))
        return sorted(map(Ready._make, set(found)), reverse=True)

    def _has_waited(self, task: Ready, wait_us: int) -> bool:
        if wait_us and (from_us := task.since_us + wait_us) > self._transaction.now_us:
            self._transaction.look_again(from_us)
            return False
        return True
