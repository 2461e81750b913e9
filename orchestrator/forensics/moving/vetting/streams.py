"""Replays one stream of an export, of any kind, without a database."""

from collections.abc import Callable, Iterable, Iterator
from graphlib import CycleError, TopologicalSorter

from pydantic_core import from_json

from orchestrator.engine.streams import Stream, fold
from orchestrator.events import envelope, facts, types
from orchestrator.events.decisions import Opening
from orchestrator.events.envelope import Record
from orchestrator.events.snapshots import RunSnapshot
from orchestrator.events.types import Payload
from orchestrator.events.upcasting import decode, from_newer_release
from orchestrator.forensics.moving.vetting import decisions, fields, runs
from orchestrator.limits import check_name
from orchestrator.projections.plans import Graphs
from orchestrator.rules import markers
from orchestrator.rules.decisions.state import DecisionState, evolve, opened
from orchestrator.rules.graph import Graph
from orchestrator.saga.program import graph_of

Decoded = Iterable[tuple[Record, Payload]]

# How the names of each kind of stream's events begin. Runs and decisions know their own.
_TYPES = {
    envelope.RUN_PREFIX: "",
    envelope.DECISION_PREFIX: "",
    envelope.PLAN_PREFIX: "PlanRecorded",
    envelope.BREAKER_PREFIX: "Breaker",
    envelope.SCHEDULE_PREFIX: "Schedule",
    envelope.QUEUE_PREFIX: "Queue",
    envelope.WORKER_PREFIX: "Worker",
    envelope.FACT_PREFIX: "FactWritten",
    envelope.TYPE_PREFIX: "FactTypeSet",
    envelope.MARKER_PREFIX: "Marker",
    envelope.TRIGGER_PREFIX: "Trigger",
    envelope.TOKEN_PREFIX: "Token",
}
OUT_OF_PLACE = "it does not follow from the events before it"


def require(condition: object, otherwise: str = OUT_OF_PLACE) -> None:
    if not condition:
        raise ValueError(otherwise)


def decoded(stream: str, records: Iterable[Record]) -> Iterator[tuple[Record, Payload]]:
    """With the checks that need no other event."""
    kind, colon, name = stream.partition(":")
    begins = "ArchiveWritten" if stream == envelope.ARCHIVE_STREAM else _TYPES.get(kind + colon)
    for record in records:
        if begins is None:
            raise from_newer_release("its kind of stream")
        check_name(name, "its stream's name")
        event = decode(record, whole=True)
        require(record.type.startswith(begins), "it does not belong in this kind of stream")
        require("\0" not in record.actor, "its actor holds a NUL character")
        require((record.cause or 0) < record.version, "its cause does not come before it")
        if "NaN" in record.data or "Infinity" in record.data:
            from_json(record.data, allow_inf_nan=False)
        fields.check(event)
        yield record, event


def plan(events: Decoded) -> Graph:
    (record, event), *more = events
    require(not more)
    assert isinstance(event, types.PlanRecorded)
    steps, names = event.plan.steps, {step.name for step in event.plan.steps}
    require(len(names) == len(steps) > 0, "it has no steps, or two of one name")
    require(all(names.issuperset(step.after) for step in steps), "a step comes after one that it lacks")
    graph = graph_of(event.plan)
    require(record.stream == envelope.PLAN_PREFIX + graph.digest, "the plan is not named by its hash")
    try:
        TopologicalSorter({step.name: step.after for step in steps}).prepare()
    except CycleError:
        raise ValueError("its steps form a cycle") from None
    return graph


def run(
    events: Decoded,
    graphs: Graphs,
    at_gap: Callable[[Stream, Record, Record, RunSnapshot], None] | None = None,
) -> Stream:
    """`at_gap` is told of each snapshot that stands for events which are gone, and of the event before."""
    stream: Stream | None = None
    before: Record | None = None
    for record, event in events:
        require(runs.can_follow(stream.state, event) if stream else isinstance(event, types.RunStarted))
        stream = fold(graphs, stream, record)
        if at_gap and before and record.version > before.version + 1 and isinstance(event, RunSnapshot):
            at_gap(stream, before, record, event)
        before = record
    assert stream is not None
    require(runs.is_settled(stream.state, record.at_us), "the events that follow from it are missing")
    return stream


def decision(events: Decoded) -> DecisionState:
    state: DecisionState | None = None
    for record, event in events:
        if state is None:
            require(isinstance(event, Opening))
            state = opened(record.stream.removeprefix(envelope.DECISION_PREFIX), event, record.at_us)  # type: ignore[arg-type]
        else:
            require(decisions.can_follow(state, event))
            evolve(state, event, record.at_us)
    assert state is not None
    decisions.rehearse(state)
    return state


def marker(events: Decoded) -> None:
    state = markers.MarkerState("", 0, {})
    for record, event in events:
        assert isinstance(event, markers.MarkerEvent)
        if isinstance(event, facts.MarkerClaimed):
            own = state.stakes.get(event.agent)
            require(event.sequence == (own.sequence if own else record.version))
        state = markers.evolve(state, event, record.at_us)
