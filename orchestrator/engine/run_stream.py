"""This module defines `Stream`, which is one run in memory, and builds it from the run's stored events."""

from collections.abc import Iterable
from itertools import takewhile

from pydantic_core import to_json

from orchestrator.engine.projector import Replaced, status_of_state
from orchestrator.errors import LeaseLost
from orchestrator.events.decoding import decode, misplaced
from orchestrator.events.envelope import RUN_PREFIX, Record
from orchestrator.events.snapshots import RunSnapshot
from orchestrator.events.types import (
    InputReplaced,
    LabelsSet,
    Payload,
    RunContinued,
    RunStarted,
    ValuePublished,
)
from orchestrator.queries.run_status import RunStatus
from orchestrator.queries.saga_plans import Graphs, Plans
from orchestrator.rules.state import RunState, TaskState
from orchestrator.rules.state_machine import evolve
from orchestrator.store import log_scans
from orchestrator.store.connection import Connection

# Estimates of the memory that the Python objects of a run and of an event take, on top of the events' data.
_BYTES_PER_RUN = 3_500
BYTES_PER_EVENT = 150


class Stream:
    """A `Stream` holds one run in memory: its state, and the changes that have yet to be projected."""

    __slots__ = (
        *("changed_tasks", "ended_as", "epoch", "hash", "id", "is_contended", "is_in_doubt", "is_new"),
        *("origin", "root", "root_origin", "replaced", "run_changed", "size_bytes", "state"),
    )

    def __init__(self, stream_id: str, state: RunState, origin: int) -> None:
        self.id = stream_id
        self.state = state
        # The position of the run's first event in the log.
        self.origin = origin
        # The root run's stream, whose lock covers this one, and the root's origin (0 for the root itself).
        self.root = stream_id
        self.root_origin = 0
        # The hash of the latest event.
        self.hash = b""
        self.size_bytes = _BYTES_PER_RUN
        # The value of the database's change counter at which `state` was known to be the latest.
        self.epoch = -1
        # When this stream was last checked, another transaction had locked or changed it.
        self.is_contended = False
        # A check that covered this stream has failed, so the database may even have lost its latest event.
        self.is_in_doubt = False
        # The rest describes the events that have not been projected yet. See `projector.RunChange`.
        self.is_new = False
        self.run_changed = False
        self.ended_as: str | None = None
        self.changed_tasks: dict[int, TaskState] = {}
        self.replaced: Replaced | None = None

    def put_in_doubt(self) -> None:
        """Makes the next transaction that uses the run check that the database still has its latest event."""
        self.epoch, self.is_contended, self.is_in_doubt = -1, True, True

    def on_replacing(self, event: Payload) -> None:
        """Notes an event that replaces the run's input, its labels, a published value, or all its tasks."""
        replaced = self.replaced = self.replaced or Replaced()
        if type(event) is ValuePublished:
            replaced.published[event.key] = event.value
        elif type(event) is LabelsSet:
            replaced.labels = True
        else:
            replaced.input = True
            replaced.labels |= type(event) is InputReplaced
        if type(event) is RunContinued:
            replaced.tasks = True
            self.changed_tasks = dict(self.state.tasks)
            if event.stands_alone:
                self.size_bytes = _BYTES_PER_RUN + len(to_json(event))
        elif type(event) is InputReplaced:
            self.changed_tasks.update(self.state.open)

    @property
    def tree_origin(self) -> int:
        """The log position of the root run's first event, by which its and its descendants' tasks sort."""
        return self.root_origin or self.origin


def apply_record(graph_of: Graphs, stream: Stream | None, record: Record) -> Stream:
    """Applies a stored event to a run, and returns the run. `stream` is None before the run's first event."""
    event = decode(record, whole=True)
    if stream is None and isinstance(event, RunStarted):
        state = RunState(record.stream.removeprefix(RUN_PREFIX), graph_of(event.plan))
        stream = Stream(record.stream, state, record.position)
        if event.lineage is not None:
            stream.root = RUN_PREFIX + event.lineage.root
    try:
        if stream is None or not (
            # These events may skip versions, because they hold all that is needed of the events before them.
            record.version == event.through + 1 > stream.state.version
            if type(event) is RunSnapshot or (type(event) is RunContinued and event.stands_alone)
            else record.version == stream.state.version + 1
        ):
            raise LookupError(record.version)
        evolve(stream.state, event, record.at_us)
    except LookupError as error:
        raise misplaced(record) from error
    if type(event) is RunContinued and event.stands_alone:
        stream.size_bytes = _BYTES_PER_RUN
    stream.hash = record.hash
    stream.size_bytes += len(record.data) + BYTES_PER_EVENT
    return stream


def replay_records(graph_of: Graphs, records: Iterable[Record]) -> Stream:
    """Rebuilds a run from its stored events, which must begin with the run's first event."""
    stream: Stream | None = None
    for record in records:
        stream = apply_record(graph_of, stream, record)
    assert stream is not None
    return stream


def status_at(connection: Connection, plans: Plans, stream_id: str, version: int) -> RunStatus:
    """Returns the status that a run had at `version`, to pass to the saga's end or escalation hook.

    Compaction (moving events to the archive) removes that version only after the hook's task has ended. So if
    the version is gone, the caller has lost its claim, and this raises `LeaseLost`.
    """
    records = takewhile(lambda record: record.version <= version, log_scans.of_stream(connection, stream_id))
    state = replay_records(plans.lookup_with_connection(connection), records).state
    if state.version != version:
        raise LeaseLost(f"Run {state.id!r} has been compacted since this hook was claimed. Stop.")
    return status_of_state(state)
