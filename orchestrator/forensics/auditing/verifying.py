"""Checks every chain, every projection and every file, and sums the log up in a digest."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import cast

from orchestrator.events import references
from orchestrator.events.envelope import ARCHIVE_STREAM, Record
from orchestrator.events.snapshots import RunSnapshot
from orchestrator.events.upcasting import Unreadable, decode
from orchestrator.forensics.auditing import archived, digests
from orchestrator.forensics.auditing.comparing import Batch, Fault, Faults, compare
from orchestrator.forensics.auditing.digests import Digest, Summing
from orchestrator.forensics.sources import Sources
from orchestrator.projections import tallies
from orchestrator.store import log, lookback
from orchestrator.store.connection import Connection
from orchestrator.store.shelf import Missing

_REPAIR = "If the log is whole, `orchestrator rebuild` repairs that."


@dataclass(frozen=True, slots=True)
class Verification:
    """What `verify` found.

    `faults` are 20 at most of `fault_count`, the first bad event in front. A sound log has a `digest`.

    `events` counts the archived ones too, and `files` those that were checked, in `folders`.
    """

    ok: bool
    events: int
    streams: int
    files: int
    folders: list[str]
    digest: str | None
    fault_count: int
    faults: list[Fault]


class _Notes:
    """What is seen of one batch in passing. For each cut, each stream's events on either side of it."""

    def __init__(self, cuts: list[int]) -> None:
        self.heads: list[list[tuple[Record, Record | None]]] = [[] for _ in cuts]
        self.snapshots: list[Record] = []
        self.artifacts: dict[str, Record] = {}
        self._cuts = cuts

    def watch(self, records: Iterator[Record]) -> Iterator[Record]:
        cuts, passed, before = self._cuts, 0, None
        for record in records:
            while passed < len(cuts) and record.position > cuts[passed]:
                if before is not None:
                    self.heads[passed].append((before, record))
                passed += 1
            if before is not None and record.version != before.version + 1:
                self.snapshots.append(record)
            if references.TRACE in record.data:
                self.artifacts |= dict.fromkeys(references.named_by(record), record)
            yield (before := record)
        if before is not None:
            for heads in self.heads[passed:]:
                heads.append((before, None))


class Verifier:
    def __init__(self, sources: Sources, kept: Digest | None, *, with_files: bool) -> None:
        self._sources = sources
        self._kept = kept
        self._with_files = with_files
        self._faults = Faults()
        self._events = self._streams = 0
        # By archive file: its last position, and how many of the log's snapshots need it.
        self._ends: dict[str, int] = {}
        self._needed = Counter[str]()
        self._artifacts: set[str] = set()

    def run(self) -> Verification:
        (database, _, storage), faults, kept = self._sources, self._faults, self._kept
        end = database.read(log.last_settled_position, following=True)
        sums = {cut: Summing(cut) for cut in sorted({end, kept.position if kept else end})}
        self._list_files()
        after: str | None = ""
        while after is not None:
            batch, notes = database.read(partial(self._read, after, list(sums)))
            self._note(batch, notes, list(sums.values()))
            after = batch.last
        for status, lack in database.read(tallies.shortfall).items():
            faults.add(Fault("projection", f"The count of {status} runs is off by {abs(lack):,}. {_REPAIR}"))
        # Again, since a compaction may have come between.
        self._list_files()
        for name in sorted(self._needed.keys() - self._ends.keys()):
            detail = (
                f"Snapshots name archive file {name}, but its event in {ARCHIVE_STREAM!r} has been removed."
            )
            faults.add(Fault("event", detail, ARCHIVE_STREAM))
        names = list({**self._ends, **self._needed}) if self._with_files else []
        for name in names:
            self._check_file(name)
        if kept and (now := sums[kept.position].digest()) != kept:
            faults.add(Fault("digest", digests.difference(kept, now)))
        digest = None if faults.count else str(sums[end].digest())
        folders = sorted(storage.archive.shelf.used | storage.artifacts.shelf.used)
        counts = self._events, self._streams, len(names) + len(self._artifacts)
        return Verification(not faults.count, *counts, folders, digest, faults.count, faults.first)

    def _list_files(self) -> None:
        # What is wrong with that stream is found with the others.
        with suppress(Unreadable):
            self._ends.update((each.archive, each.last) for each in lookback.files(self._sources.database))

    def _read(self, after: str, cuts: list[int], connection: Connection) -> tuple[Batch, _Notes]:
        notes = _Notes(cuts)
        return compare(connection, self._sources.plans, after, notes.watch), notes

    def _note(self, batch: Batch, notes: _Notes, sums: list[Summing]) -> None:
        self._events += batch.events
        self._streams += batch.streams
        self._faults.add(*batch.damaged, *(_mismatch(batch, stream) for stream in batch.wrong))
        self._needed.update(cast(RunSnapshot, decode(record)).archive for record in notes.snapshots)
        for summing, heads in zip(sums, notes.heads, strict=True):
            for before, beyond in heads:
                summing.add(*self._head(summing.position, before, beyond))
        for name in notes.artifacts.keys() - self._artifacts if self._with_files else ():
            self._artifacts.add(name)
            stream = notes.artifacts[name].stream
            try:
                self._sources.storage.artifacts.shelf.get(name, repr(stream))
            except Missing as error:
                self._faults.add(Fault("artifact", str(error), stream))

    def _head(self, cut: int, before: Record, beyond: Record | None) -> tuple[int, bytes]:
        """What was the stream's last event at the cut may have been archived since."""
        if beyond is None or beyond.version == before.version + 1:
            return before.version, before.hash
        snapshot = cast(RunSnapshot, decode(beyond))
        if self._ends.get(snapshot.archive, cut + 1) <= cut:
            return snapshot.through, bytes.fromhex(snapshot.hash)
        try:
            covered = self._sources.storage.archive.covered_by(beyond)
        except Missing as error:
            self._faults.add(Fault("archive", str(error), beyond.stream))
            return before.version, before.hash
        head = max((record for record in covered if record.position <= cut), default=before)
        return head.version, head.hash

    def _check_file(self, name: str) -> None:
        try:
            runs, faults = archived.examine(self._sources, name)
        except (Missing, Unreadable) as error:
            self._faults.add(Fault("archive", str(error)))
            return
        self._faults.add(*faults)
        if runs < self._needed[name]:
            self._faults.add(Fault("archive", f"Archive file {name} lacks runs whose snapshots name it."))


def _mismatch(batch: Batch, stream: str) -> Fault:
    if stream not in batch.derived:
        return Fault(
            "event", f"The log has no events of {stream!r}, but it has projections: it was removed.", stream
        )
    version = batch.derived[stream].version
    return Fault(
        "projection",
        f"The projections of {stream!r} differ from a replay: {batch.wrong[stream]}. Either that has been "
        f"changed, or events after version {version} have been removed. {_REPAIR}",
        stream,
    )
