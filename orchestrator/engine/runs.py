"""The commands that callers send about runs, and reading a run's history."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.engine import queues
from orchestrator.engine.streams import Stream, fold
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import NotFound
from orchestrator.events.envelope import RUN_PREFIX, Event, Record, present
from orchestrator.events.upcasting import decode
from orchestrator.limits import MAX_COUNT, MAX_NAME_CHARS
from orchestrator.projections.plans import Plans
from orchestrator.projections.runs import no_such_run
from orchestrator.projections.status import RunStatus, status_of_state
from orchestrator.rules.commands import Start
from orchestrator.rules.graph import Graph
from orchestrator.store import log
from orchestrator.store.connection import Connection

CHUNK = 2_048


@dataclass(slots=True)
class NewRun:
    """A run whose id is new and random need not be looked for, until a transaction has tried to store it."""

    stream: str
    command: Start
    may_exist: bool


def start(
    transaction: Transaction, graph: Graph, runs: Sequence[NewRun], actor: str, *, lock: bool = True
) -> None:
    """`lock` is that of `queues.make_room`."""
    for offset in range(0, len(runs), CHUNK):
        if offset:
            transaction.unload()
        chunk = runs[offset : offset + CHUNK]
        # Starting a run that exists changes nothing, so it needs no lock.
        transaction.load([run.stream for run in chunk if run.may_exist], lock=False)
        if transaction.survey.queues.any_depth and (
            new := {run.stream for run in chunk if not transaction.peek(run.stream)}
        ):
            queues.make_room(transaction, graph, len(new), lock=lock)
        for run in chunk:
            run.may_exist = True
            transaction.execute(transaction.get_or_begin(run.stream, graph, actor), run.command, actor)


def unused_stream(transaction: Transaction, run_id: str) -> str:
    """For a run that the engine names. If that id is too long or taken, it gets a random end."""
    stream_id = RUN_PREFIX + run_id
    if len(run_id) <= MAX_NAME_CHARS:
        transaction.load([stream_id], lock=False)
        if not (transaction.peek(stream_id) or stream_id in transaction.memory.unreadable):
            return stream_id
    return f"{stream_id[: MAX_NAME_CHARS // 2]}:{os.urandom(12).hex()}"


def readable(records: list[Record]) -> list[Event]:
    return [present(record, decode(record)) for record in records]


def replay(
    connection: Connection, plans: Plans, stream_id: str, *, version: int | None, at_us: int | None
) -> RunStatus:
    """The status after the event of this version, or at this time, from the log alone."""
    records = log.of_stream(connection, stream_id, limit=version or MAX_COUNT)
    if not records:
        raise no_such_run(stream_id)
    run_id = stream_id.removeprefix(RUN_PREFIX)
    if version is not None and version > len(records):
        raise NotFound(f"Run {run_id!r} has versions 1 to {len(records)}, not {version}.")
    stream: Stream | None = None
    for record in records:
        if at_us is not None and record.at_us > at_us:
            break
        stream = fold(connection, plans, stream, record)
    if stream is None:
        raise NotFound(f"Run {run_id!r} had not started yet at that time.")
    return status_of_state(stream.state)
