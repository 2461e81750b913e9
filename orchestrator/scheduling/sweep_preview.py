"""This module finds out whether a worker has any timer to fire or any task to stop, as part of a commit.

Usually it has none. Asking at the end of a commit then saves the round trips that a sweep would take.
"""

from collections.abc import Collection

from orchestrator.engine.run_stream import Stream
from orchestrator.engine.transaction import Transaction
from orchestrator.queries import timers
from orchestrator.rules.tasks import holds_claim, must_stop
from orchestrator.scheduling.claim import ClaimedTask


class SweepPreview:
    """A `SweepPreview` reads, after a transaction's writes, what a sweep would find.

    A sweep fires the due timers, and checks whether the worker's running tasks have been cancelled or lost.
    """

    def __init__(self, transaction: Transaction, held: Collection[ClaimedTask], now_us: int) -> None:
        connection, cache = transaction.connection, transaction.cache
        self._cache = cache
        self._timers = timers.due_after_commit(connection, now_us, cache.unreadable, cache.lease_check)
        heads = {claim.stream: _known(transaction, claim) for claim in held}
        self._new_events = connection.read_events_after_commit(
            {stream_id: stream.state.version for stream_id, stream in heads.items() if stream}
        )
        self._has_changed_claim = not all(_is_unchanged(_known(transaction, claim), claim) for claim in held)
        # When the next timer is due. `finds_nothing` sets it.
        self.next_due_us: int | None = None

    @staticmethod
    def is_worthwhile(transaction: Transaction, held: Collection[ClaimedTask]) -> bool:
        """Returns whether a preview is likely to find nothing, going by what the process has cached."""
        return not transaction.queues.has_many_dead_entries and all(
            _is_unchanged(_known(transaction, claim), claim) for claim in held
        )

    def finds_nothing(self) -> bool:
        """Returns whether a sweep is unnecessary. Call it after the commit."""
        due = self._timers()
        if due is None or self._has_changed_claim or self._new_events or not self._new_events.done:
            return False
        self._cache.lease_check, self.next_due_us = due.checked, due.next_us
        return True


def _known(transaction: Transaction, claim: ClaimedTask) -> Stream | None:
    return transaction.peek(claim.stream) or transaction.cache.streams.peek(claim.stream)


def _is_unchanged(stream: Stream | None, claim: ClaimedTask) -> bool:
    """Returns whether a run in memory shows a claim as still held, and is not shared with other workers."""
    if stream is None or stream.is_contended or (task := stream.state.tasks.get(claim.task.id)) is None:
        return False
    return holds_claim(task, claim.fence) and not must_stop(stream.state, task)
