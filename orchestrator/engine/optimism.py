"""This module decides when cached state has been stale too often for a process to rely on it."""

_MAX_PAUSE = 64
# Each optimistic transaction that commits shortens the next pause by this factor.
_RECOVERY = 0.95


class OptimismBackoff:
    """An `OptimismBackoff` makes some transactions lock and read first, after an optimistic one was stale.

    The pause is counted in transactions, and doubles with each loss. So however much the processes compete,
    only a few transactions in a hundred are decided in vain.
    """

    def __init__(self) -> None:
        self._next_pause = 1.0
        self._transactions_left = 0

    def allows_next(self) -> bool:
        """Returns whether the next transaction may be optimistic. Call it once for each transaction."""
        if self._transactions_left:
            self._transactions_left -= 1
            return False
        self._next_pause = max(self._next_pause * _RECOVERY, 1)
        return True

    def on_stale(self) -> None:
        self._transactions_left = int(self._next_pause) - 1
        self._next_pause = min(self._next_pause * 2, _MAX_PAUSE)
