"""The rows that a stream's events call for."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Table

from orchestrator.engine.runs import replayed
from orchestrator.errors import InvalidInput
from orchestrator.events import envelope
from orchestrator.events.envelope import Record
from orchestrator.events.facts import MarkerClaimed, MarkerExpired, MarkerReleased
from orchestrator.events.upcasting import Unreadable, decode, from_newer_release, misplaced
from orchestrator.projections import projector
from orchestrator.projections.decisions.queries import unfold
from orchestrator.projections.plans import Plans
from orchestrator.rules import markers
from orchestrator.rules.state import RunState
from orchestrator.store import log
from orchestrator.store.connection import Connection, Row
from orchestrator.store.tables import DECISIONS, LABEL_PAIRS, LABELS, REGISTERS, RUNS, STAKES, TASKS

Rows = dict[Table, list[Row]]

_REGISTERS = (
    *(envelope.BREAKER_PREFIX, envelope.SCHEDULE_PREFIX, envelope.QUEUE_PREFIX, envelope.WORKER_PREFIX),
    *(envelope.FACT_PREFIX, envelope.TYPE_PREFIX, envelope.TRIGGER_PREFIX, envelope.TOKEN_PREFIX),
)


class Derived(NamedTuple):
    """`root` is the stream whose lock covers it. `expects_news`: a reminder for it may have been lost."""

    rows: Rows
    version: int
    root: str
    expects_news: bool = False
    ended_as: str | None = None


class Deriver:
    """For one transaction."""

    def __init__(self, connection: Connection, plans: Plans) -> None:
        self._connection = connection
        self._graphs = plans.through(connection)
        self._origins: dict[str, int] = {}

    def of(self, stream: str, records: Iterable[Record]) -> Derived:
        """It reads all of `records`, unless it raises `Unreadable`."""
        if stream.startswith(envelope.RUN_PREFIX):
            return self._run(records)
        if stream.startswith(envelope.DECISION_PREFIX):
            [(_, _, state)] = deque(unfold(records), maxlen=1)
            has_award = state.award is not None and not state.award.ended
            return Derived({DECISIONS: [projector.decision_row(state)]}, state.version, stream, has_award)
        if stream.startswith(envelope.MARKER_PREFIX):
            return _marker(stream, records)
        [last] = deque(records, maxlen=1)
        if stream.startswith(_REGISTERS):
            return Derived({REGISTERS: [_register(last)]}, last.version, stream)
        if stream.startswith(envelope.PLAN_PREFIX) or stream == envelope.ARCHIVE_STREAM:
            return Derived({}, last.version, stream)
        raise from_newer_release(f"The stream {stream!r}")

    def _run(self, records: Iterable[Record]) -> Derived:
        stream = replayed(self._graphs, records)
        state = stream.state
        place = stream.origin if stream.root == stream.id else self._origin(stream.root, stream.id)
        waits = any(task.wait and task.wait.topic is not None for task in state.open.values())
        ended_as = None if state.ended_us is None else state.outcome
        return Derived(
            rows_of_run(stream.id, stream.origin, place, state), state.version, stream.root, waits, ended_as
        )

    def _origin(self, root: str, child: str) -> int:
        if root not in self._origins:
            if not (first := log.of_stream(self._connection, root, limit=1)):
                raise Unreadable(f"The log has {child!r}, but not its root, {root!r}.")
            self._origins[root] = first[0].position
        return self._origins[root]


def rows_of_run(stream: str, origin: int, place: int, state: RunState) -> Rows:
    return {
        RUNS: [projector.run_row(stream, origin, state)],
        TASKS: [projector.task_row(stream, place, state, task) for task in state.tasks.values()],
        LABELS: projector.label_rows(stream, origin, state),
        LABEL_PAIRS: projector.label_pair_rows(stream, origin, state),
    }


def _register(last: Record) -> Row:
    try:
        return projector.register_row(last.stream, last.version, decode(last, whole=True), last.at_us)
    except InvalidInput as error:
        raise Unreadable(f"The next time of {last.stream!r} cannot be found here. {error}") from error


def _marker(stream: str, records: Iterable[Record]) -> Derived:
    state = markers.MarkerState(stream.removeprefix(envelope.MARKER_PREFIX), 0, {})
    for record in records:
        event = decode(record, whole=True)
        if not (
            isinstance(event, MarkerClaimed)
            or (isinstance(event, MarkerReleased | MarkerExpired) and event.agent in state.stakes)
        ):
            raise misplaced(record)
        state = markers.evolve(state, event, record.at_us)
    return Derived({STAKES: [(stream, *stake) for stake in state.stakes.values()]}, state.version, stream)
