"""Finds the token that acted in another's name, so that a view can show both. Views call it `via`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from sqlalchemy import and_, or_, select

from orchestrator.coordination.markers.queries import Marker
from orchestrator.events.catalog import decode
from orchestrator.events.envelope import MARKER_PREFIX, Record
from orchestrator.events.snapshots import RunSnapshot
from orchestrator.events.types import TaskClaimed
from orchestrator.queries.run_status import RunStatus
from orchestrator.rules.state import RunState
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, among, constant, has_text
from orchestrator.store.tables import EVENTS, STAKES
from orchestrator.text import via

_worker = constant('"worker":"').concat(EVENTS.c.actor)
# The text leaves out most claims in the actor's own names, and `via` decides on the rest.
_is_claim = and_(
    EVENTS.c.type == constant("TaskClaimed"),
    *(~has_text(EVENTS.c.data, _worker.concat(constant(end))) for end in '"/'),
)
_is_snapshot = and_(
    EVENTS.c.type == constant("RunSnapshot"),
    has_text(EVENTS.c.data, constant('"via"')),
)
_CLAIMS_FOR_OTHERS = Statement(
    select(EVENTS).where(among(EVENTS.c.stream, "streams"), or_(_is_claim, _is_snapshot))
)
_first_claim = EVENTS.c.stream == STAKES.c.stream, EVENTS.c.version == STAKES.c.sequence
_STAKE_ACTORS = Statement(
    select(
        STAKES.c.stream, STAKES.c.sequence, select(EVENTS.c.actor).where(*_first_claim).scalar_subquery()
    ).where(among(STAKES.c.stream, "streams"))
)


def claims_for_others(connection: Connection, streams: list[str]) -> dict[str, list[Record]]:
    """Gives, by stream, the events of these runs that may tell of a claim in another's name."""
    found: dict[str, list[Record]] = {}
    for record in map(Record._make, connection.rows(_CLAIMS_FOR_OTHERS, streams=streams) if streams else ()):
        found.setdefault(record.stream, []).append(record)
    return found


def of_claim(connection: Connection, stream: str, fence: int) -> str | None:
    """Gives the token that made this claim in another's name, if one did."""
    for record in claims_for_others(connection, [stream]).get(stream, ()):
        if isinstance(claim := decode(record), TaskClaimed) and claim.fence == fence:
            return via(claim.worker, record.actor)
    return None


def fences_of(state: RunState) -> dict[str, int]:
    return {task.node.name: task.fence for task in state.tasks.values()}


def note_claims(status: RunStatus, fences: dict[str, int], records: Iterable[Record]) -> None:
    """Fills in the `via` of a run's steps from its events. `fences` has each step's latest claim."""
    for name, worker, fence, token in _for_others(records):
        if (step := status.steps.get(name)) and step.owner == worker and fences.get(name) == fence:
            status.steps[name] = replace(step, via=token)._keeping(getattr(step, "_text", None))


def of_last_claims(state: RunState, records: Iterable[Record]) -> dict[int, str]:
    """Gives, by fence, the tokens that made the latest claims on a run's tasks in another's name."""
    fences = {task.fence for task in state.tasks.values() if task.node.plan.remote}
    return {fence: token for _, _, fence, token in _for_others(records if fences else ()) if fence in fences}


def of_running(state: RunState, records: Iterable[Record]) -> dict[int, str]:
    """Gives, by task, the tokens that hold a run's tasks in another's name."""
    running = [task for task in state.open.values() if task.phase == "running"]
    tokens = of_last_claims(state, records) if running else {}
    return {task.id: tokens[task.fence] for task in running if task.fence in tokens}


def _for_others(records: Iterable[Record]) -> Iterator[tuple[str, str | None, int, str]]:
    """Yields the step, the worker, the fence and the token of each claim in another's name."""
    for record in records:
        event = decode(record) if record.type in ("TaskClaimed", "RunSnapshot") else None
        if isinstance(event, TaskClaimed) and (token := via(event.worker, record.actor)):
            yield event.step, event.worker, event.fence, token
        elif isinstance(event, RunSnapshot):
            for task in event.tasks:
                if task.fence in event.via:
                    yield task.step, task.owner, task.fence, event.via[task.fence]


def of_markers(connection: Connection, markers: list[Marker]) -> list[Marker]:
    """Gives the markers with the `via` of their claims filled in."""
    rows = connection.rows(_STAKE_ACTORS, streams=[MARKER_PREFIX + each.key for each in markers])
    actors = {(stream.removeprefix(MARKER_PREFIX), sequence): actor for stream, sequence, actor in rows}
    return [
        replace(
            marker,
            claims=[
                replace(each, via=via(each.agent, actors.get((marker.key, each.sequence))))
                for each in marker.claims
            ],
        )
        for marker in markers
    ]
