"""This module verifies every hash chain, projection and stored file, and computes a hash of the log."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from typing import NamedTuple, cast

from orchestrator.engine.run_stream import apply_record, replay_records
from orchestrator.errors import InvalidInput
from orchestrator.events.decoding import Unreadable, decode
from orchestrator.events.envelope import ARCHIVE_STREAM, Record
from orchestrator.events.hash_chain import BrokenChain, check, checked
from orchestrator.events.snapshots import RunSnapshot
from orchestrator.history.log_reader import LogReader
from orchestrator.maintenance.projection_check import (
    CheckedBatch,
    Fault,
    FaultList,
    compare_batch,
    fault_of,
    rows_of_run,
)
from orchestrator.queries import run_counts
from orchestrator.queries.saga_plans import Graphs
from orchestrator.store import archive, log
from orchestrator.store import artifacts as store_artifacts
from orchestrator.store.connection import Connection
from orchestrator.store.content_store import MissingFile

_DIGEST_PATTERN = re.compile(r"1-(\d{1,18})-(\d{1,18})-(\d{1,18})-([0-9a-f]{64})", re.ASCII)
_REPAIR_ADVICE = "If the log is whole, `orchestrator rebuild` repairs that."


@dataclass(frozen=True, slots=True)
class Verification:
    """This is the result of `verify`, which checks the event log, its projections and its files for damage.

    `fault_count` counts the problems found, and `faults` lists at most 20, starting with the first damaged
    event. `digest` is a hash of the whole log, which only a log without faults has.

    `events` counts the events, including archived ones. `files` counts the files that were checked, which are
    in `folders`.
    """

    ok: bool
    events: int
    streams: int
    files: int
    folders: list[str]
    digest: str | None
    fault_count: int
    faults: list[Fault]


class Digest(NamedTuple):
    """A digest is one hash of the whole log up to a position, made from each stream's last hash there.

    A digest therefore stays valid after the log has grown, been archived, or been moved to another database.
    """

    position: int
    streams: int
    events: int
    hash: str

    def __str__(self) -> str:
        return "-".join(map(str, (1, *self)))


def parse_digest(text: object) -> Digest:
    """Parses the hash of the log that `verify` prints, and raises `InvalidInput` for anything else."""
    match = _DIGEST_PATTERN.fullmatch(text.strip().lower()) if isinstance(text, str) else None
    if match is None:
        raise InvalidInput(
            f"{text!r} is not a digest that this release's verify prints. It may be cut short."
        )
    return Digest(int(match[1]), int(match[2]), int(match[3]), match[4])


def _describe_difference(expected: Digest, now: Digest) -> str:
    had, has = (f"{each.events:,} events in {each.streams:,} streams" for each in (expected, now))
    if had == has:
        how = "as many events, but other hashes. A chain has been rewritten"
    else:
        how = f"{has}, not {had}. Some have been {'removed' if now.events < expected.events else 'inserted'}"
    return (
        f"The digest differs. Up to position {expected.position:,} the log has {how}, or this is another log."
    )


class DigestBuilder:
    """A digest builder computes one hash of the whole log up to a position.

    The streams must be added in order of name.
    """

    def __init__(self, position: int) -> None:
        self.position = position
        self._streams = self._events = 0
        self._hash = sha256()

    def add(self, version: int, last_hash: bytes) -> None:
        """Adds a stream to the hash of the log, given the version and hash of the stream's last event.

        That event's hash already covers the stream's name and all its earlier events.
        """
        self._streams += 1
        self._events += version
        self._hash.update(last_hash)

    def digest(self) -> Digest:
        return Digest(self.position, self._streams, self._events, self._hash.hexdigest())


class _BatchObserver:
    """A batch observer takes notes for `verify` while a batch of streams is replayed.

    `cutoffs` are the log positions up to which the whole log is being hashed, so it notes each stream's last
    event at each of them. It also notes which archive files and files of large values must exist.
    """

    def __init__(self, cutoffs: list[int]) -> None:
        # For each cutoff: each stream's last event up to that position, and the event after it, if any.
        self.heads: list[list[tuple[Record, Record | None]]] = [[] for _ in cutoffs]
        # The snapshots that stand for events that are no longer in the log.
        self.snapshots: list[Record] = []
        # Each artifact, with an event that names it.
        self.artifacts: dict[str, Record] = {}
        self._cutoffs = cutoffs

    def watch(self, records: Iterator[Record]) -> Iterator[Record]:
        """Yields one stream's events unchanged, and notes what `verify` needs from them.

        That is the last event at each position up to which the log is hashed, any snapshot of archived
        events, and the files of large values that the events refer to.
        """
        cutoffs, passed, previous = self._cutoffs, 0, None
        for record in records:
            while passed < len(cutoffs) and record.position > cutoffs[passed]:
                if previous is not None:
                    self.heads[passed].append((previous, record))
                passed += 1
            if previous is not None and record.version != previous.version + 1:
                self.snapshots.append(record)
            if store_artifacts.REFERENCE_SUBSTRING in record.data:
                self.artifacts |= dict.fromkeys(store_artifacts.named_by(record), record)
            yield (previous := record)
        if previous is not None:
            for heads in self.heads[passed:]:
                heads.append((previous, None))


class Verifier:
    """A verifier checks the log, its projections and its files for damage, for one call of `verify`.

    `expected` is a hash of the log from an earlier call, which the log up to that point must still match.
    """

    def __init__(self, log_reader: LogReader, expected: Digest | None, *, with_files: bool) -> None:
        self._log_reader = log_reader
        self._expected = expected
        self._with_files = with_files
        self._faults = FaultList()
        self._events = self._streams = 0
        # By the name of an archive file: its last position, and how many of the log's snapshots refer to it.
        self._last_positions: dict[str, int] = {}
        self._snapshot_counts = Counter[str]()
        self._artifacts: set[str] = set()

    def run(self) -> Verification:
        """Replays the whole log and checks its files. Returns the problems found, or else the log's hash."""
        database, storage = self._log_reader.database, self._log_reader.storage
        faults, expected = self._faults, self._expected
        end = database.read(log.last_safe_position, following=True)
        builders = {
            cutoff: DigestBuilder(cutoff) for cutoff in sorted({end, expected.position if expected else end})
        }
        self._list_files()
        after: str | None = ""
        while after is not None:
            batch, observed = database.read(partial(self._read_batch, after, list(builders)))
            self._record_batch(batch, observed, list(builders.values()))
            after = batch.last
        for status, shortfall in database.read(run_counts.shortfall).items():
            faults.add(
                Fault(
                    "projection", f"The count of {status} runs is off by {abs(shortfall):,}. {_REPAIR_ADVICE}"
                )
            )
        # The files are listed again, because a compaction may have run meanwhile.
        self._list_files()
        for name in sorted(self._snapshot_counts.keys() - self._last_positions.keys()):
            detail = (
                f"Snapshots name archive file {name}, but its event in {ARCHIVE_STREAM!r} has been removed."
            )
            faults.add(Fault("event", detail, ARCHIVE_STREAM))
        names = list({**self._last_positions, **self._snapshot_counts}) if self._with_files else []
        for name in names:
            self._check_file(name)
        if expected and (now := builders[expected.position].digest()) != expected:
            faults.add(Fault("digest", _describe_difference(expected, now)))
        digest = None if faults.count else str(builders[end].digest())
        folders = sorted(storage.archive.files.folders_read | storage.artifacts.files.folders_read)
        counts = self._events, self._streams, len(names) + len(self._artifacts)
        return Verification(not faults.count, *counts, folders, digest, faults.count, faults.listed)

    def _list_files(self) -> None:
        # Damage to the stream that lists the files is reported when that stream is replayed.
        with suppress(Unreadable):
            self._last_positions.update(
                (each.archive, each.last) for each in archive.list_files(self._log_reader.database)
            )

    def _read_batch(
        self, after: str, cutoffs: list[int], connection: Connection
    ) -> tuple[CheckedBatch, _BatchObserver]:
        observed = _BatchObserver(cutoffs)
        return compare_batch(connection, self._log_reader.plans, after, observed.watch), observed

    def _record_batch(
        self, batch: CheckedBatch, observed: _BatchObserver, builders: list[DigestBuilder]
    ) -> None:
        """Adds a checked batch of streams to the totals, the problems found and the hashes of the log.

        It also checks the files of large values that the batch's events refer to.
        """
        self._events += batch.events
        self._streams += batch.streams
        self._faults.add(*batch.damaged, *(_projection_fault(batch, stream) for stream in batch.wrong))
        self._snapshot_counts.update(
            cast(RunSnapshot, decode(record)).archive for record in observed.snapshots
        )
        for builder, heads in zip(builders, observed.heads, strict=True):
            for previous, following in heads:
                builder.add(*self._head_at(builder.position, previous, following))
        for name in observed.artifacts.keys() - self._artifacts if self._with_files else ():
            self._artifacts.add(name)
            stream = observed.artifacts[name].stream
            try:
                self._log_reader.storage.artifacts.files.get(name, repr(stream))
            except MissingFile as error:
                self._faults.add(Fault("artifact", str(error), stream))

    def _head_at(self, cutoff: int, previous: Record, following: Record | None) -> tuple[int, bytes]:
        """Returns the version and hash of a stream's last event up to the log position `cutoff`.

        That event may be in the archive by now. `previous` and `following` are the stream's events that are
        still in the log on either side of `cutoff`.
        """
        if following is None or following.version == previous.version + 1:
            return previous.version, previous.hash
        snapshot = cast(RunSnapshot, decode(following))
        if self._last_positions.get(snapshot.archive, cutoff + 1) <= cutoff:
            return snapshot.through, bytes.fromhex(snapshot.hash)
        try:
            covered = self._log_reader.storage.archive.covered_by(following)
        except MissingFile as error:
            self._faults.add(Fault("archive", str(error), following.stream))
            return previous.version, previous.hash
        head = max((record for record in covered if record.position <= cutoff), default=previous)
        return head.version, head.hash

    def _check_file(self, name: str) -> None:
        try:
            runs, faults = _check_archive_file(self._log_reader, name)
        except (MissingFile, Unreadable) as error:
            self._faults.add(Fault("archive", str(error)))
            return
        self._faults.add(*faults)
        if runs < self._snapshot_counts[name]:
            self._faults.add(Fault("archive", f"Archive file {name} lacks runs whose snapshots name it."))


def _projection_fault(batch: CheckedBatch, stream: str) -> Fault:
    if stream not in batch.expected:
        return Fault(
            "event", f"The log has no events of {stream!r}, but it has projections: it was removed.", stream
        )
    version = batch.expected[stream].version
    return Fault(
        "projection",
        f"The projections of {stream!r} differ from a replay: {batch.wrong[stream]}. Either that has been "
        f"changed, or events after version {version} have been removed. {_REPAIR_ADVICE}",
        stream,
    )


def _check_archive_file(log_reader: LogReader, name: str) -> tuple[int, list[Fault]]:
    """Checks an archive file against the log, and returns its number of runs and the problems found.

    Raises `MissingFile` or `Unreadable` if the file cannot be read.
    """
    archived, faults = _by_stream(log_reader.storage.archive.read(name)), []
    rows, _ = log_reader.database.read(
        lambda connection: connection.lock_and_read(dict.fromkeys(archived, 0), lock=())
    )
    live = _by_stream(sorted(map(Record._make, rows)))
    for stream, records in archived.items():
        try:
            _check_archived_run(log_reader.graphs, records, live[stream])
        except Unreadable as error:
            faults.append(fault_of(error, stream))
    return len(archived), faults


def _check_archived_run(graphs: Graphs, archived: list[Record], live: list[Record]) -> None:
    """Raises `Unreadable` unless a run's archived events agree with its events and snapshot in the log."""
    stream, last = replay_records(graphs, checked(archived)), archived[-1]
    if not live or live[-1].version < last.version:
        raise BrokenChain(
            last, last.version, "is in the archive, but the log has lost its run or its snapshot"
        )
    for record in live:
        if 0 < record.version <= len(archived) and record != archived[record.version - 1]:
            raise BrokenChain(record, record.version, "is not as the archive has it")
        if record.version == last.version + 1 and record.type == "RunSnapshot":
            check(last, record)
            before = rows_of_run(stream.id, 0, 0, replace(stream.state, readable_from=0))
            if rows_of_run(stream.id, 0, 0, apply_record(graphs, stream, record).state) != before:
                raise BrokenChain(
                    record, record.version, "is a snapshot that differs from a replay of its run"
                )


def _by_stream(records: Iterable[Record]) -> dict[str, list[Record]]:
    found = defaultdict(list)
    for record in records:
        found[record.stream].append(record)
    return found
