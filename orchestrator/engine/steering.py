"""A weaker check of a command's version, for a run that moves too fast for anyone to catch its latest."""

from orchestrator.engine.streams import Stream
from orchestrator.engine.transaction import Transaction
from orchestrator.store import log

# All that a person can do to a run, and what changes what there is to do.
_TURNS = ["UndoStarted", "EscalationResolved", "SignalReceived", "RunAbandoned", "RunEnded", "RunSnapshot"]


def despite_progress(transaction: Transaction, stream: Stream, seen: int | None) -> int | None:
    """The version to expect: none, if only tasks have moved on since `seen`."""
    if seen is None or seen > stream.state.version:
        return seen
    transaction.flush()
    return seen if log.has_any(transaction.connection, stream.id, seen, _TURNS) else None
