"""Checks every chain, every projection and every file, and sums the log up in a digest.

MERGED: Checks one archive file: its chains, that the log agrees with it, and that each snapshot sums it up.

MERGED: A digest names a position, and sums up the hash that each stream had there.

So it still holds after the log has grown, been compacted, or been moved to another database.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import NamedTuple, cast

from orchestrator.engine.cache import fold
from orchestrator.engine.runs import replayed
from orchestrator.errors import InvalidInput
from orchestrator.events import artifacts
from orchestrator.events.catalog import Unreadable, decode
from orchestrator.events.envelope import ARCHIVE_STREAM, Record
from orchestrator.events.hash_chain import BrokenChain, check, checked
from orchestrator.events.snapshots import RunSnapshot
from orchestrator.history.sources import Sources
from orchestrator.maintenance.projection_check import (
    CheckedBatch,
    Fault,
    FaultList,
    compare,
    fault_of,
    rows_of_run,
)
from orchestrator.queries import run_counts
from orchestrator.queries.plans import Graphs
from orchestrator.store import archive, log
from orchestrator.store.connection import Connection
from orchestrator.store.files import MissingFile

_FORM = re.compile(r"1-(\d{1,18})-(\d{1,18})-(\d{1,18})-([0-9a-f]{64})", re.ASCII)


class Digest(NamedTuple):
    position: int
    streams: int
    events: int
    hash: str

    def __str__(self) -> str:
        return "-".join(map(str, (1, *self)))


def parse(text: object) -> Digest:
    match = _FORM.fullmatch(text.strip().lower()) if isinstance(text, str) else None
    if match is None:
        raise InvalidInput(
            f"{text!r} is not a digest that this release's verify prints. It may be cut short."
        )
    return Digest(int(match[1]), int(match[2]), int(match[3]), match[4])


def difference(kept: Digest, now: Digest) -> str:
    had, has = (f"{each.events:,} events in {each.streams:,} streams" for each in (kept, now))
    if had == has:
        how = "as many events, but other hashes. A chain has been rewritten"
    else:
        how = f"{has}, not {had}. Some have been {'removed' if now.events < kept.events else 'slipped in'}"
    return f"The digest differs. Up to position {kept.position:,} the log has {how}, or this is another log."


class DigestBuilder:
    """It is given the streams in the order of their names."""

    def __init__(self, position: int) -> None:
        self.position = position
        self._streams = self._events = 0
        self._hash = sha256()

    def add(self, version: int, head: bytes) -> None:
        """The hash covers its stream's name and all of its earlier events."""
        self._streams += 1
        self._events += version
        self._hash.update(head)

    def digest(self) -> Digest:
        return Digest(self.position, self._streams, self._events, self._hash.hexdigest())


def examine(sources: Sources, name: str) -> tuple[int, list[Fault]]:
    """Gives how many runs it has. It raises `Missing`."""
    archived, faults = _by_stream(sources.storage.archive.read(name)), []
    rows, _ = sources.database.read(lambda connection: connection.tails(dict.fromkeys(archived, 0), lock=()))
    live = _by_stream(sorted(map(Record._make, rows)))
    for stream, records in archived.items():
        try:
            _examine(sources.graphs, records, live[stream])
        except Unreadable as error:
            faults.append(fault_of(error, stream))
    return len(archived), faults


def _examine(graphs: Graphs, archived: list[Record], live: list[Record]) -> None:
    stream, last = replayed(graphs, checked(archived)), archived[-1]
    if not live or live[-1].version < last.version:
        raise BrokenChain(
            last, last.version, "is in the archive, but the log has lost its run or its snapshot"
        )
    for record in live:
        if 0 < record.version <= len(archived) and record != archived[record.version - 1]:
            raise BrokenChain(record, record.version, "is not as the archive has it")
        if record.version == last.version + 1 and record.type == "RunSnapshot":
            check(last, record)
            before = rows_of_run(stream.id, 0, 0, stream.state)
            if rows_of_run(stream.id, 0, 0, fold(graphs, stream, record).state) != before:
                raise BrokenChain(
                    record, record.version, "is a snapshot that differs from a replay of its run"
                )


def _by_stream(records: Iterable[Record]) -> dict[str, list[Record]]:
    found = defaultdict(list)
    for record in records:
        found[record.stream].append(record)
    return found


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
            if artifacts.TRACE in record.data:
                self.artifacts |= dict.fromkeys(artifacts.named_by(record), record)
            yield (before := record)
        if before is not None:
            for heads in self.heads[passed:]:
                heads.append((before, None))


class Verifier:
    def __init__(self, sources: Sources, kept: Digest | None, *, with_files: bool) -> None:
        self._sources = sources
        self._kept = kept
        self._with_files = with_files
        self._faults = FaultList()
        self._events = self._streams = 0
        # By archive file: its last position, and how many of the log's snapshots need it.
        self._ends: dict[str, int] = {}
        self._needed = Counter[str]()
        self._artifacts: set[str] = set()

    def run(self) -> Verification:
        (database, _, storage), faults, kept = self._sources, self._faults, self._kept
        end = database.read(log.last_settled_position, following=True)
        sums = {cut: DigestBuilder(cut) for cut in sorted({end, kept.position if kept else end})}
        self._list_files()
        after: str | None = ""
        while after is not None:
            batch, notes = database.read(partial(self._read, after, list(sums)))
            self._note(batch, notes, list(sums.values()))
            after = batch.last
        for status, lack in database.read(run_counts.shortfall).items():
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
            faults.add(Fault("digest", difference(kept, now)))
        digest = None if faults.count else str(sums[end].digest())
        folders = sorted(storage.archive.shelf.used | storage.artifacts.shelf.used)
        counts = self._events, self._streams, len(names) + len(self._artifacts)
        return Verification(not faults.count, *counts, folders, digest, faults.count, faults.first)

    def _list_files(self) -> None:
        # What is wrong with that stream is found with the others.
        with suppress(Unreadable):
            self._ends.update((each.archive, each.last) for each in archive.files(self._sources.database))

    def _read(self, after: str, cuts: list[int], connection: Connection) -> tuple[CheckedBatch, _Notes]:
        notes = _Notes(cuts)
        return compare(connection, self._sources.plans, after, notes.watch), notes

    def _note(self, batch: CheckedBatch, notes: _Notes, sums: list[DigestBuilder]) -> None:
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
            except MissingFile as error:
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
        except MissingFile as error:
            self._faults.add(Fault("archive", str(error), beyond.stream))
            return before.version, before.hash
        head = max((record for record in covered if record.position <= cut), default=before)
        return head.version, head.hash

    def _check_file(self, name: str) -> None:
        try:
            runs, faults = examine(self._sources, name)
        except (MissingFile, Unreadable) as error:
            self._faults.add(Fault("archive", str(error)))
            return
        self._faults.add(*faults)
        if runs < self._needed[name]:
            self._faults.add(Fault("archive", f"Archive file {name} lacks runs whose snapshots name it."))


def _mismatch(batch: CheckedBatch, stream: str) -> Fault:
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
