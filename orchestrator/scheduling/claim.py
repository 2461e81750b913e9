"""Claims the best ready tasks: by one search, or through a `Picker` where a policy is in play.

MERGED: Picks tasks where a policy is in play: limits, keys, or backlogs and stealing.

It reads only the tables, so the transaction must be flushed before each pick.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import islice

from orchestrator.durations import micros
from orchestrator.engine.cache import Stream
from orchestrator.engine.claimed_task import Claimant, ClaimBatch, ClaimedTask
from orchestrator.engine.transaction import Transaction
from orchestrator.queries import ready_tasks, token_scope
from orchestrator.queries.ready_tasks import Candidate, ReadyTask, Wants
from orchestrator.queries.workers import WorkerDirectory, can_run
from orchestrator.rules import priority
from orchestrator.rules.lanes import Lane, brief, read_lane
from orchestrator.scheduling.limits import QueueCapacity
from orchestrator.store import heartbeats

# With `steal=False`, a backlog waits this long for an owner that has never come, or cannot run it.
_ABSENT_US = 30_000_000
# Backlogs that are longer than this count as equally long.
_LONG = 1_000
# Where some tasks may be passed over, this many are looked at.
_DEEP = 256


class Picker:
    """`family` gives the best tasks of the one run that the claimant is confined to, if it is."""

    def __init__(
        self,
        transaction: Transaction,
        worker: str,
        lanes: list[str],
        family: Callable[[Wants, int], list[Candidate]] | None,
    ) -> None:
        self.allowance = QueueCapacity(transaction)
        # Streams that cannot be read, or that another transaction holds.
        self._avoid = set(transaction.unclaimable)
        self._transaction = transaction
        self._worker = brief(worker)
        self.lanes = {text: read_lane(text) for text in lanes}
        self._family = family
        self._roster = WorkerDirectory(transaction.connection)

    @property
    def has_policy(self) -> bool:
        return any(
            lane.keyed or lane.backlog or self.allowance.concerns(lane) for lane in self.lanes.values()
        )

    def pick(self, limit: int) -> list[ReadyTask]:
        """Some of the next tasks, each with its room taken. An empty list means that none is left."""
        lanes = {text: lane for text, lane in self.lanes.items() if self.allowance.room_in(lane) > 0}
        others = {text: lane for text, lane in lanes.items() if not self._is_ours(lane)}
        own = [text for text in lanes if text not in others]
        if self._family is not None:
            waits = dict.fromkeys(own, 0) | self._open_to_theft(others)
            tasks = map(ReadyTask._make, self._family(waits.__contains__, max(limit, _DEEP)))
            return self._in_turn([each for each in tasks if self._has_waited(each, waits[each.lane])], limit)
        return self._in_turn(self._fronts(own, limit), limit) or self._steal(
            self._open_to_theft(others), limit
        )

    def give_back(self, task: ReadyTask) -> None:
        """It could not be had."""
        self.allowance.give_back(task)
        if self._transaction.find(task.stream) is None or task.stream in self._transaction.passed_over:
            self._avoid.add(task.stream)
            self._transaction.contended |= self._transaction.is_busy(task.stream)

    def is_theft(self, task: ReadyTask) -> bool:
        return read_lane(task.lane).backlog not in (None, self._worker)

    def _is_ours(self, lane: Lane) -> bool:
        """The backlog of a worker that has gone is anybody's."""
        if lane.backlog is None or lane.backlog == self._worker:
            return True
        owner = self._roster.owner(lane.backlog)
        return owner is not None and owner.state in ("draining", "stopped", "dead")

    def _fronts(self, lanes: list[str], limit: int) -> list[ReadyTask]:
        limits = {text: min(limit, self.allowance.room_in(self.lanes[text])) for text in lanes}
        found = ready_tasks.fronts(
            self._transaction.connection, limits, self._avoid, self._transaction.floors
        )
        for text in set(lanes) - {row[4] for row in found}:
            del self.lanes[text], limits[text]
        return list(map(ReadyTask._make, found + self._by_key(limits)))

    def _by_key(self, limits: dict[str, int]) -> list[Candidate]:
        """So many of each lane, shared among the next of its keys that have room."""
        connection, turns, found = self._transaction.connection, self._transaction.memory.turns, []
        for text, most in limits.items():
            lane, pages = self.lanes[text], partial(self.allowance.next_keys, text)
            if lane.keyed and (
                keys := turns.keys(connection, text, pages, partial(self.allowance.admits_key, lane))
            ):
                found += ready_tasks.of_keys(connection, text, keys, -(-most // len(keys)), self._avoid)
        return found

    def _in_turn(self, tasks: list[ReadyTask], limit: int) -> list[ReadyTask]:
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

    def _steal(self, waits: dict[str, int], limit: int) -> list[ReadyTask]:
        """From the back of the longest backlog: at most half of it, before lengths are compared again."""
        connection, lengths = self._transaction.connection, Counter[str | None]()
        for text, length in zip(waits, ready_tasks.lengths(connection, list(waits), _LONG), strict=True):
            lengths[self.lanes[text].backlog] += length
        for victim, length in lengths.most_common():
            theirs = {text: wait for text, wait in waits.items() if self.lanes[text].backlog == victim}
            ripe = (
                each for each in self._from_back(theirs, limit) if self._has_waited(each, waits[each.lane])
            )
            if picks := list(islice(filter(self.allowance.take, ripe), min(limit, (length + 1) // 2))):
                return picks
        return []

    def _from_back(self, waits: dict[str, int], limit: int) -> list[ReadyTask]:
        connection = self._transaction.connection
        choosy = {text: _DEEP for text, wait in waits.items() if wait or self.lanes[text].keyed}
        found = ready_tasks.backs(connection, dict.fromkeys(waits, limit) | choosy, self._avoid)
        # The back may be all too fresh, or all of keys that are full.
        found += ready_tasks.fronts(connection, choosy, self._avoid, self._transaction.floors)
        found += self._by_key(dict.fromkeys(choosy, 1))
        return sorted(map(ReadyTask._make, set(found)), reverse=True)

    def _has_waited(self, task: ReadyTask, wait_us: int) -> bool:
        if wait_us and (from_us := task.since_us + wait_us) > self._transaction.now_us:
            self._transaction.look_again(from_us)
            return False
        return True


_MAX_LANES_TRIED = 16
_MAX_RIVALS = 8
# Open breakers fail tasks without filling a slot, so one transaction stops after this many events.
_MAX_EVENTS_IN_VAIN = 2_000
# A run with no more open tasks than this, and no children, is searched in memory.
_FEW_TASKS = 64


def claim(
    transaction: Transaction, claimant: Claimant, limit: int, *, search: bool = True
) -> list[ClaimedTask]:
    """In the order of `rules/order.py`. Tasks that this transaction enqueued compete too.

    Without `search`, the caller knows that those are the only ones, unless a policy has held others back.
    """
    if transaction.verdicts:
        transaction.judge()
    haul, wants = ClaimBatch(claimant, limit), _claimable(transaction, claimant.wants)
    while haul.in_vain <= _MAX_EVENTS_IN_VAIN:
        in_vain = haul.in_vain
        _claim_some(transaction, haul, wants, search)
        if not haul.wanted or haul.in_vain == in_vain:
            return haul.grants
        # A breaker or a timeout has ended a pick, and what follows from that may be in any lane.
        transaction.flush()
    transaction.look_again(transaction.now_us)
    return haul.grants


def not_paused(transaction: Transaction, wants: Wants) -> Wants:
    paused = transaction.survey.queues.paused
    return (lambda lane: wants(lane) and read_lane(lane).queue not in paused) if paused else wants


def is_small(stream: Stream) -> bool:
    return len(stream.state.open) <= _FEW_TASKS and not (stream.state.children or stream.root_origin)


def _claimable(transaction: Transaction, wants: Wants) -> Wants:
    def claimable(lane: str) -> bool:
        held_by = read_lane(lane).held_by
        return wants(lane) and (held_by is None or transaction.breakers.passage(held_by) != "barred")

    return not_paused(transaction, claimable)


def _claim_some(transaction: Transaction, haul: ClaimBatch, wants: Wants, search: bool) -> None:
    (queues, held_until_us, routed, _), only = transaction.survey, haul.claimant.only
    is_held = held_until_us and held_until_us > transaction.now_us
    if queues.any_pushes:
        transaction.deal()
    limited = queues.limited
    if haul.claimant.sagas is not None:
        transaction.flush()
        lanes = [*filter(wants, ready_tasks.lanes(transaction.connection))]
        of_sagas = partial(_best_of_sagas, transaction, haul.claimant.sagas, lanes)
        _claim_in_line(transaction, haul, Picker(transaction, haul.claimant.name, lanes, of_sagas))
    elif routed or is_held or transaction.outgrew_survey or (limited and _has_changed(transaction, limited)):
        transaction.flush()
        family = None if only is None else partial(_best, transaction, only, True)
        lanes = ready_tasks.lanes(transaction.connection, transaction.floors)
        line = Picker(transaction, haul.claimant.name, [*filter(wants, lanes)], family)
        if line.has_policy:
            _claim_in_line(transaction, haul, line)
        elif line.lanes:
            # Any lane that has come since may be under a policy.
            _claim_best(transaction, haul, line.lanes.__contains__, True)
    elif limited:
        # A task that has come to one of those queues since the survey waits for the next claim.
        _claim_best(
            transaction, haul, lambda lane: wants(lane) and read_lane(lane).queue not in limited, search
        )
    else:
        _claim_best(transaction, haul, wants, search)


def _best_of_sagas(
    transaction: Transaction, sagas: tuple[str, ...], lanes: list[str], wants: Wants, limit: int
) -> list[Candidate]:
    found = token_scope.best_ready(
        transaction.connection, sagas, [*filter(wants, lanes)], limit, transaction.unclaimable
    )
    return [each for each in found if not transaction.is_busy(each[3])]


def _has_changed(transaction: Transaction, queues: set[str]) -> bool:
    """Whether a task of one of these queues has events that are not flushed."""
    tasks = (task for stream in transaction.changed.values() for task in stream.changed_tasks.values())
    return any(task.action.queue in queues for task in tasks)


def _claim_in_line(transaction: Transaction, haul: ClaimBatch, line: Picker) -> None:
    in_vain, misses, stolen = haul.in_vain, 0, 0
    while picks := line.pick(haul.wanted):
        missed = haul.take(transaction, picks)
        stolen += sum(map(line.is_theft, set(picks).difference(missed)))
        for pick in missed:
            line.give_back(pick)
        if not haul.wanted or haul.in_vain > in_vain:
            break
        if (misses := misses + bool(missed)) > _MAX_RIVALS:
            transaction.contended = True
            break
        transaction.flush()
    line.allowance.settle()
    if stolen:
        heartbeats.count_steals(transaction.connection, haul.claimant.name, stolen)


def _claim_best(transaction: Transaction, haul: ClaimBatch, wanted: Wants, search: bool) -> None:
    def wants(text: str) -> bool:
        """A task with a key or a backlog can have come since the survey. It waits for the next claim."""
        return wanted(text) and not ((lane := read_lane(text)).keyed or lane.backlog)

    only, in_vain = haul.claimant.only, haul.in_vain
    while True:
        avoided, appended, before = len(transaction.unclaimable), transaction.appended, haul.wanted
        missed = haul.take(transaction, _best(transaction, only, search, wants, haul.wanted))
        if not (missed and haul.wanted) or haul.in_vain > in_vain:
            return
        # This transaction has overtaken a row, changed a breaker, or just found a stream to avoid.
        if not (
            any(pick[3] in transaction.changed for pick in missed)
            or transaction.appended - appended > before - haul.wanted
            or len(transaction.unclaimable) > avoided
        ):
            break
        transaction.flush()
    if not transaction.connection.exclusive:
        if only is None:
            haul.take(transaction, _instead_of(transaction, wants, missed))
        transaction.contended |= haul.wanted > 0


def _best(
    transaction: Transaction, only: str | None, search: bool, wants: Wants, limit: int
) -> list[Candidate]:
    found: list[Candidate] = []
    connection, avoid = transaction.connection, transaction.unclaimable
    if only is None:
        if search or transaction.flushed:
            found = ready_tasks.best(connection, wants, limit, avoid, transaction.floors)
        fresh = [(stream, stream.changed_tasks) for stream in transaction.changed.values()]
    elif (own := transaction.peek_or_load(only)) is None or is_small(own):
        fresh = [(own, own.state.open)] if own else []
    else:
        transaction.flush()
        return ready_tasks.best_of_family(connection, wants, limit, avoid, own.place)[:limit]
    found += [
        ready_tasks.candidate(stream.id, stream.place, task)
        for stream, tasks in fresh
        if stream.id not in avoid
        for task in tasks.values()
        if task.phase == "ready" and wants(priority.lane_of(task))
    ]
    return sorted(set(found))[:limit]


def _instead_of(transaction: Transaction, wants: Wants, missed: list[Candidate]) -> list[Candidate]:
    """Rivals had our picks. A plain search says which lanes come next, and `SKIP LOCKED` what is free."""
    transaction.flush()
    connection, avoid, after = transaction.connection, transaction.unclaimable, missed[-1][:2]
    found: list[Candidate] = []
    tried: set[str] = set()
    while (limit := len(missed) - len(found)) and len(tried) < _MAX_LANES_TRIED:
        others = ready_tasks.best(
            connection,
            lambda lane: lane not in tried and wants(lane),
            limit,
            avoid,
            transaction.floors,
            after,
        )
        picks = sorted(others)[:limit]
        found += ready_tasks.lock_instead(connection, picks, avoid, after)
        tried.update(pick[4] for pick in picks)
        if len(others) < limit:
            break
    return sorted(found)
