"""Picks the runs to compact, a small batch at a time, and gives way to live work."""

import threading
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from time import thread_time

from pydantic_core import to_json

from orchestrator.clock import steady
from orchestrator.engine.patience import patiently
from orchestrator.engine.runs import replayed
from orchestrator.errors import InvalidInput
from orchestrator.events import references
from orchestrator.events.envelope import Record
from orchestrator.events.snapshots import RunSnapshot
from orchestrator.events.upcasting import Unreadable, decode
from orchestrator.forensics.chains import checked
from orchestrator.forensics.compacting import swapping
from orchestrator.forensics.compacting.swapping import Summed
from orchestrator.forensics.sources import Sources
from orchestrator.limits import MAX_POSITION, MAX_SNAPSHOT_BYTES
from orchestrator.projections import agency, ended
from orchestrator.projections.ended import Ended
from orchestrator.rules import snapshots
from orchestrator.store import checkpoints, log, scans
from orchestrator.store.connection import Connection
from orchestrator.store.shelf import Missing

_BATCH_EVENTS = 1_000
_BATCH_BYTES = 4 * 1024 * 1024
# While others write to the log, a batch is followed by a pause of so many times its length.
_PAUSE = 9
_MAX_PAUSE_S = 10
_DAMAGED = "its events are damaged, or from a newer release"
_HAS_PARENT = "its parent is open, or not compacted"


@dataclass(frozen=True, slots=True)
class Compaction:
    """What `compact` did.

    `events` have left the log for `files` in the folder `archive`.

    `spared` counts the runs that were old enough and were left as they are, by reason.
    """

    runs: int
    events: int
    files: int
    archive: str
    spared: dict[str, int]


class Compactor:
    """`views` are those that the application has, which may not have run yet."""

    def __init__(self, sources: Sources, views: Collection[str], stop: threading.Event) -> None:
        self._sources = sources
        self._views = views
        self._stop = stop
        self._runs = self._events = self._files = 0
        self._spared = Counter[str]()
        # The log's last position if nobody else has written, and when the latest pause ended.
        self._position = 0
        self._began = steady(), thread_time()

    def run(self, age_us: int, failure_age_us: int) -> Compaction:
        database, shelf = self._sources.database, self._sources.storage.archive.shelf
        folder = shelf.home().url
        if folder.startswith("memory://"):
            raise InvalidInput(
                f"The archive {folder} would be lost with this process, and its events with it."
            )
        now_us, self._position = database.read(lambda own: (own.now_us(), log.last_position(own)))
        before = -1
        # A child mostly ends before its parent, so each generation takes a pass.
        while before < 0 or (self._runs > before and self._spared[_HAS_PARENT]):
            before, self._spared = self._runs, Counter()
            self._pass(now_us - age_us, now_us - failure_age_us)
        return Compaction(self._runs, self._events, self._files, folder, dict(+self._spared))

    def _pass(self, until_us: int, failures_until_us: int) -> None:
        database, last = self._sources.database, None
        while not self._stop.is_set() and (
            page := database.read(partial(ended.after, last=last, until_us=max(until_us, failures_until_us)))
        ):
            last = page[-1]
            old = [
                run
                for run in page
                if run.ended_us <= (until_us if run.status == "completed" else failures_until_us)
            ]
            self._spared[_HAS_PARENT] += sum(not run.is_free for run in old)
            due = deque(run for run in old if run.is_free)
            while due and not self._stop.is_set():
                self._batch(due)

    def _batch(self, due: deque[Ended]) -> None:
        read, slowest = self._sources.database.read(partial(self._read, due))
        for _ in read:
            due.popleft()
        summed = [self._sum_up(records, *slowest) for records in read]
        self._spared.update(each for each in summed if isinstance(each, str))
        runs = [each for each in summed if isinstance(each, Summed) and not each.is_stored]
        done = swapping.swap(self._sources, runs) if runs else []
        self._spared["another transaction had it"] += len(runs) - len(done)
        self._runs, self._files = self._runs + len(done), self._files + bool(done)
        self._events += sum(len(run.versions) for run in done)
        self._give_way(len(done) + bool(done))
        for run in [*done, *(each for each in summed if isinstance(each, Summed) and each.is_stored)]:
            for part in run.parts()[0 if run.is_stored else 1 :]:
                remove = partial(self._sources.database.write, partial(swapping.remove_part, run, part))
                if self._stop.is_set() or not patiently(remove):
                    break
                self._give_way(0)

    def _read(self, due: deque[Ended], connection: Connection) -> tuple[list[list[Record]], tuple[int, str]]:
        """The events of the first few, and the view that is furthest behind."""
        read, events, size = [], 0, 0
        for run in due:
            read.append(records := list(scans.of_stream(connection, run.stream)))
            events, size = events + len(records), size + sum(len(record.data) for record in records)
            if events >= _BATCH_EVENTS or size >= _BATCH_BYTES:
                break
        positions = dict.fromkeys(self._views, 0) | {
            each.name: each.position for each in checkpoints.read_all(connection)
        }
        return read, min(
            ((position, name) for name, position in positions.items()), default=(MAX_POSITION, "")
        )

    def _sum_up(self, records: list[Record], read_until: int, view: str) -> Summed | str:
        """Or else why it is spared."""
        if not records:
            return _DAMAGED
        if records[-1].position > read_until and records[-1].type != "RunSnapshot":
            return f"view {view!r} has not read it"
        try:
            history = self._sources.storage.archive.whole(records)
            stream = replayed(self._sources.graphs, checked(history))
        except Missing:
            return "its earlier archive file is missing"
        except Unreadable:
            return _DAMAGED
        versions = [each.version for each in records[:0:-1]]
        if len(history) > len(records) and isinstance(last := decode(records[-1]), RunSnapshot):
            # An earlier compaction, or a rival, has not removed it all yet.
            return Summed(stream.id, stream.root, history, last, versions[1:] or [1], is_stored=True)
        if not snapshots.is_at_rest(stream.state):
            return "it has a hook or a child that is under way"
        snapshot = snapshots.take(stream.state, history[-1].at_us, stream.hash.hex(), "0" * 64)
        snapshot.via = agency.of_last_claims(stream.state, history)
        snapshot.artifacts = sorted({name for record in history for name in references.named_by(record)})
        if (
            stream.weight > MAX_SNAPSHOT_BYTES
            and len(to_json(snapshot, exclude_none=True)) > MAX_SNAPSHOT_BYTES
        ):
            return "its snapshot would be too large"
        return Summed(stream.id, stream.root, history, snapshot, versions, has_owned=stream.state.has_owned)

    def _give_way(self, appended: int) -> None:
        expected, self._position = self._position + appended, self._sources.database.read(log.last_position)
        if self._position != expected:
            # Time spent waiting for others was not taken from them. A server's share is about that of ours.
            took_s = min(steady() - self._began[0], 2 * (thread_time() - self._began[1]))
            self._stop.wait(min(took_s * _PAUSE, _MAX_PAUSE_S))
        self._began = steady(), thread_time()
