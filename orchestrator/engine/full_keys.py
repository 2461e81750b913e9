"""Passes over the keys of a lane that are full or held, at a cost that does not grow with their number."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable

from orchestrator.projections import within_lanes
from orchestrator.store.connection import Connection

# It sorts after any key, since keys are indexed as printable text.
_END = "\U0010ffff"


class FullKeys:
    """Remembers the ranges of keys in which it has found none with both a ready task and room.

    Whoever keeps it must call `reopen` with each key that may have gained either.
    """

    def __init__(self, lane: str, is_full: Callable[[str], bool]) -> None:
        self._lane = lane
        self._is_full = is_full
        # In order, and apart. A range is after its low, and up to its high.
        self._lows: list[str] = []
        self._highs: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._lows)

    def others(self, connection: Connection, after: str, limit: int) -> list[str]:
        """The next keys that have a ready task and room."""
        found: list[str] = []
        while len(found) < limit and (after := self._past(after)) != _END:
            page = within_lanes.keys(connection, self._lane, after, limit)
            # A stretch without keys is kept only beside a range, or there would be one for each key.
            low, is_closed = after, self._ends_a_range(after)
            for key in page:
                if self._is_full(key):
                    is_closed = True
                    continue
                if is_closed:
                    self._close(low, _just_before(key))
                found.append(key)
                low, is_closed = key, False
            after = page[-1] if len(page) == limit else _END
            if is_closed:
                self._close(low, after)
        return found[:limit]

    def reopen(self, key: str) -> None:
        at = bisect_left(self._lows, key) - 1
        if at >= 0 and key <= self._highs[at] and not self._is_full(key):
            halves = (self._lows[at], _just_before(key)), (key, self._highs[at])
            self._lows[at : at + 1] = [low for low, high in halves if low < high]
            self._highs[at : at + 1] = [high for low, high in halves if low < high]

    def _past(self, after: str) -> str:
        at = bisect_right(self._lows, after) - 1
        return max(after, self._highs[at]) if at >= 0 else after

    def _ends_a_range(self, key: str) -> bool:
        at = bisect_left(self._highs, key)
        return self._highs[at : at + 1] == [key]

    def _close(self, low: str, high: str) -> None:
        """It is joined with the ranges that it meets."""
        if low < high:
            met = slice(bisect_left(self._highs, low), bisect_right(self._lows, high))
            self._lows[met] = [min([low, *self._lows[met]])]
            self._highs[met] = [max([high, *self._highs[met]])]


def _just_before(key: str) -> str:
    """No other key lies between the two."""
    return key[:-1] + chr(ord(key[-1]) - 1) + _END
