"""Finds out what became of a commit whose answer was lost."""

import time
from collections.abc import Callable

import psycopg

from orchestrator.clock import steady
from orchestrator.errors import Unreachable
from orchestrator.events.envelope import Sealed
from orchestrator.store.postgres import errors, sql
from orchestrator.store.postgres.connection import PipelinedConnection
from orchestrator.store.postgres.pipeline import Silent
from orchestrator.store.postgres.reconnect import RETRY_S, ReconnectingConnection, StillCommitting

# How long we wait: for a server that is away, for a commit that waits for the disk or a standby, and for a
# server process that was told to end. The writes of the whole process wait meanwhile.
_AWAY_S = 60.0
_COMMITTING_S = 10.0
_ENDING_S = 2.0


def was_stored(
    link: ReconnectingConnection,
    begin: Callable[[PipelinedConnection], None],
    event: Sealed,
    error: psycopg.Error,
    name: str,
) -> bool:
    """Waits until the transaction has ended, and looks for its last event. Raises if that cannot be known."""
    deadline = steady() + _AWAY_S
    link.note_loss(error)
    while steady() < deadline:
        is_confirming = False
        try:
            found = link.end_abandoned(writer := link.get())
            if found.state == "over":
                begin(writer)
                is_confirming = bool(
                    writer.rows(sql.IS_STORED, stream=event[0], version=event[1], hash=event[8].hex())
                )
                if is_confirming:
                    writer.confirm()
                writer.commit()
                return is_confirming
            if found.state == "committing":
                error = StillCommitting(found)
            deadline = min(deadline, steady() + (_COMMITTING_S if found.state == "committing" else _ENDING_S))
        except psycopg.Error as failure:
            link.note_loss(failure)
            if is_confirming and isinstance(failure, Silent):
                error = psycopg.OperationalError("no synchronous standby or disk has confirmed it")
                break
        time.sleep(RETRY_S)
    raise Unreachable(
        f"The database {name} failed during a commit ({errors.cause(error)}), which may or may not have "
        "been stored. Send the same command again; a start needs the same id."
    ) from error
