"""This module checks the hashes that link each event to the previous event in its stream."""

from collections.abc import Iterable, Iterator

from orchestrator.events.decoding import Unreadable, decode
from orchestrator.events.envelope import Record, chain_hash
from orchestrator.events.snapshots import RunSnapshot


class BrokenChain(Unreadable):
    """`BrokenChain` means that an event of a stream is missing, edited or out of order.

    `version` is the version of the first bad event. `record` is that event, or the next one if it is missing.
    """

    def __init__(self, record: Record, version: int, problem: str) -> None:
        super().__init__(f"Event {version} of {record.stream!r} {problem}.")
        self.record = record
        self.version = version


def checked(records: Iterable[Record]) -> Iterator[Record]:
    """Yields a stream's events in order, and raises `BrokenChain` if one is missing, edited or moved."""
    before = None
    for record in records:
        check(before, record)
        yield (before := record)


def check(before: Record | None, record: Record) -> None:
    """Raises `BrokenChain` unless `record` follows the event `before` in version, hash and log position.

    `before` is None at the start of a stream.
    """
    expected_version, previous = (before.version + 1, before.hash) if before else (1, b"")
    if record.version != expected_version:
        previous = _hash_before_snapshot(record, expected_version)
    _position, *hashed_columns, _hash = record
    if chain_hash(previous, hashed_columns) != record.hash or type(record.data) is not str:
        problem = "does not match its hash: it has been edited, or put in another's place"
        raise BrokenChain(record, record.version, f"({record.type}, at position {record.position}) {problem}")
    if record.position <= (before.position if before else 0):
        raise BrokenChain(
            record, record.version, f"is at position {record.position}, before the event that it follows"
        )


def _hash_before_snapshot(record: Record, expected_version: int) -> bytes:
    """Returns the hash of the archived event just before a snapshot, to continue the hash chain from it.

    Only a snapshot may follow a gap in a stream's versions. Any other gap raises `BrokenChain`.
    """
    if expected_version > 1 and record.type == "RunSnapshot":
        try:
            snapshot = decode(record)
        except Unreadable:
            raise BrokenChain(record, record.version, "is a snapshot that cannot be read") from None
        if isinstance(snapshot, RunSnapshot) and snapshot.through + 1 == record.version > expected_version:
            return bytes.fromhex(snapshot.hash)
    raise BrokenChain(record, expected_version, f"is missing: event {record.version} stands in its place")
