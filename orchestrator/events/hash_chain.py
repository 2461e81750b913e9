"""Checks a stream's hash chain."""

from collections.abc import Iterable, Iterator

from orchestrator.events.catalog import Unreadable, decode
from orchestrator.events.envelope import Record, link
from orchestrator.events.snapshots import RunSnapshot

_NONE = Record(0, "", 0, "", 0, 0, "", None, "", b"")


class BrokenChain(Unreadable):
    """`version` is that of the first bad event. `record` is that event, or the one after it if it is gone."""

    def __init__(self, record: Record, version: int, problem: str) -> None:
        super().__init__(f"Event {version} of {record.stream!r} {problem}.")
        self.record = record
        self.version = version


def checked(records: Iterable[Record]) -> Iterator[Record]:
    """One stream's events from its first, each given only once it is seen to follow from the one before."""
    before = None
    for record in records:
        check(before, record)
        yield (before := record)


def check(before: Record | None, record: Record) -> None:
    position, _, version, _, _, _, _, _, _, previous = before or _NONE
    if record.version != version + 1:
        previous = _across_the_gap(record, version + 1)
    if link(previous, record[1:9]) != record.hash or type(record.data) is not str:
        problem = "does not match its hash: it has been edited, or put in another's place"
        raise BrokenChain(record, record.version, f"({record.type}, at position {record.position}) {problem}")
    if record.position <= position:
        raise BrokenChain(
            record, record.version, f"is at position {record.position}, before the event that it follows"
        )


def _across_the_gap(record: Record, wanted: int) -> bytes:
    if wanted > 1 and record.type == "RunSnapshot":
        try:
            snapshot = decode(record)
        except Unreadable:
            raise BrokenChain(record, record.version, "is a snapshot that cannot be read") from None
        if isinstance(snapshot, RunSnapshot) and snapshot.through + 1 == record.version > wanted:
            return bytes.fromhex(snapshot.hash)
    raise BrokenChain(record, wanted, f"is missing: event {record.version} stands in its place")
