"""The archive: gzipped JSON Lines, each file with all the events of some runs, in the order of the log."""

import gzip
import io
import os
import zlib
from collections.abc import Iterable, Iterator

from pydantic_core import from_json

from orchestrator.events.envelope import RUN_PREFIX, Record
from orchestrator.events.lines import ascii_line, line_of, record_in
from orchestrator.events.snapshots import RunSnapshot
from orchestrator.events.upcasting import decode, from_newer_release, misplaced
from orchestrator.store.database import Database
from orchestrator.store.shelf import Missing, Shelf
from orchestrator.textfiles import json_lines

_FORMAT = 1


class Archive:
    def __init__(self, database: Database, given: str | None) -> None:
        self.shelf = Shelf(database, "archive", given)

    def write(self, records: Iterable[Record]) -> str:
        """Gives the file's name. The salt makes that its writer's own, to remove if it is not needed."""
        packed = io.BytesIO()
        with io.BufferedWriter(gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=4, mtime=0)) as file:
            file.write(
                ascii_line({"saga_orchestrator": "archive", "format": _FORMAT, "salt": os.urandom(8).hex()})
            )
            file.writelines(map(line_of, records))
        return self.shelf.put(packed.getvalue())

    def read(self, name: str, stream: str | None = None) -> Iterator[Record]:
        """All of a file's events, or one stream's."""
        owner = "" if stream is None else f"run {stream.removeprefix(RUN_PREFIX)!r}"
        yield from records_in(name, self.shelf.get(name, owner), stream)

    def whole(self, records: list[Record], after: int = 0) -> list[Record]:
        """A stream's events after this version as the log has them, with those that it lacks."""
        for index in range(len(records) - 1, -1, -1):
            record, before = records[index], records[index - 1].version if index else after
            if record.version != before + 1 and record.type == "RunSnapshot":
                return [*self.covered_by(record)[after:], *records[index:]]
        return records

    def covered_by(self, record: Record) -> list[Record]:
        """All the events before this snapshot."""
        snapshot = decode(record)
        if not isinstance(snapshot, RunSnapshot):
            raise misplaced(record)
        found = list(self.read(snapshot.archive, record.stream))
        if not found or found[-1].hash.hex() != snapshot.hash:
            raise Missing(f"Archive file {snapshot.archive} lacks the events of {record.stream!r}.")
        return found


def records_in(name: str, content: bytes, stream: str | None = None) -> Iterator[Record]:
    lines = json_lines(io.TextIOWrapper(gzip.GzipFile(fileobj=io.BytesIO(content)), "ascii"))
    wanted = "" if stream is None else '"stream":' + ascii_line(stream)[:-1].decode()
    try:
        if from_json(next(lines))["format"] != _FORMAT:
            raise from_newer_release(f"Archive file {name}")
        position = 0
        for line in lines:
            if wanted in line:
                # One line, repeated, would otherwise fill the memory from a small file.
                if position >= (position := (record := record_in(line)[0]).position):
                    raise ValueError("its events are not in the order of the log")
                yield record
    except (OSError, zlib.error, EOFError, ValueError, LookupError, TypeError, StopIteration) as error:
        raise Missing(f"Archive file {name} was not written by a compaction: {error}") from error
