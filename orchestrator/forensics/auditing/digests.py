"""A digest names a position, and sums up the hash that each stream had there.

So it still holds after the log has grown, been compacted, or been moved to another database.
"""

import re
from hashlib import sha256
from typing import NamedTuple

from orchestrator.errors import InvalidInput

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


class Summing:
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
