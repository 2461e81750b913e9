"""The commands that callers send about runs, and reading a run's history."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from orchestrator.engine import queues
from orchestrator.engine.cache import Stream, fold
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import LeaseLost
from orchestrator.events.envelope import RUN_PREFIX, Record
from orchestrator.limits import MAX_NAME_CHARS
from orchestrator.queries.plans import Graphs, Plans
from orchestrator.queries.run_status import RunStatus, status_of_state
from orchestrator.rules.commands import StartRun
from orchestrator.rules.graph import Graph
from orchestrator.store import log_scans
from orchestrator.store.connection import Connection

CHUNK = 2_048


@dataclass(slots=True)
class NewRun:
    """A run whose id is new and random need not be looked for, until a transaction has tried to store it."""

    stream: str
    command: StartRun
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
        if any(run.may_exist and transaction.peek(run.stream) for run in chunk):
            transaction.connection.confirm()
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


def replayed(graph_of: Graphs, records: Iterable[Record]) -> Stream:
    """From a run's first event on."""
    stream: Stream | None = None
    for record in records:
        stream = fold(graph_of, stream, record)
    assert stream is not None
    return stream


def status_at(connection: Connection, plans: Plans, stream_id: str, version: int) -> RunStatus:
    """For a hook. A compaction takes that version only once the hook is over, and its claim lost."""
    records = takewhile(lambda record: record.version <= version, log_scans.of_stream(connection, stream_id))
    state = replayed(plans.through(connection), records).state
    if state.version != version:
        raise LeaseLost(f"Run {state.id!r} has been compacted since this hook was claimed. Stop.")
    return status_of_state(state)
