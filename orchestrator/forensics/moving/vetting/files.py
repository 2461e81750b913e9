"""Checks that an export's files are those that its events name, and that its snapshots sum them up."""

from array import array
from collections import defaultdict
from dataclasses import replace
from hashlib import sha256
from itertools import groupby
from operator import attrgetter

from orchestrator.engine.streams import Stream
from orchestrator.events.envelope import Record
from orchestrator.events.snapshots import ArchiveWritten, RunSnapshot
from orchestrator.forensics import chains
from orchestrator.forensics.auditing.deriving import rows_of_run
from orchestrator.forensics.moving.reading import Content
from orchestrator.forensics.moving.vetting import streams
from orchestrator.forensics.moving.vetting.streams import require
from orchestrator.projections.plans import Graphs
from orchestrator.store.archive import records_in


class Files:
    def __init__(self, graphs: Graphs) -> None:
        self.artifacts: set[str] = set()
        self._graphs = graphs
        self._listed: dict[str, ArchiveWritten] = {}
        self._watermark = 0
        # By archive file, hashes of what it must hold. There may be millions.
        self._summed: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))
        self._has_any = False

    def listed(self, record: Record, file: ArchiveWritten) -> None:
        require(file.first <= file.last <= file.watermark < record.position, "its positions are out of order")
        require(file.archive not in self._listed, "its file is listed twice")
        require(file.watermark >= self._watermark, "its watermark goes back")
        self._listed[file.archive], self._watermark = file, file.watermark

    def compacted(self, stream: Stream, before: Record, record: Record, snapshot: RunSnapshot) -> None:
        """`stream` has just come to this snapshot from `before`, across events that are gone."""
        require(snapshot.archive in self._listed, "its archive file is not listed")
        require(self._listed[snapshot.archive].last < record.position, "it comes before what it sums up")
        self._summed[snapshot.archive].extend((hash(before), _gist(stream, snapshot.hash)))

    def take(self, file: Content) -> None:
        name, self._has_any = sha256(file.content).hexdigest(), True
        if file.kind == "artifacts":
            self.artifacts.discard(name)
            return
        require(name in self._listed, "no event lists it")
        listed, records = self._listed.pop(name), list(records_in(name, file.content))
        require(
            (records[0].position, records[-1].position) == (listed.first, listed.last), "it is not as listed"
        )
        found, by_stream = set(map(hash, records)), attrgetter("stream")
        for stream_id, own in groupby(sorted(records, key=by_stream), by_stream):
            stream = streams.run(streams.decoded(stream_id, chains.checked(own)), self._graphs)
            found.add(_gist(stream, stream.hash.hex()))
        require(found.issuperset(self._summed.pop(name, ())), "a compacted run is not as this file has it")

    def finish(self) -> None:
        """An export has all of its files, or none."""
        for name in (*self._listed, *self.artifacts) if self._has_any else ():
            raise ValueError(f"it lacks the file {name}")


def _gist(stream: Stream, chain: str) -> int:
    rows = rows_of_run(stream.id, stream.origin, 0, replace(stream.state, cleared_at=0))
    return hash((chain, *map(tuple, rows.values())))
