"""This module finds the access token behind a claim that was made in someone else's name.

An access token may claim a task, or a marker (a key that agents compete for), under a name from its `acts_as`
list. The event then has the token as its actor, and statuses show the token in their `via` field. This module
calls such a claim *delegated*.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from sqlalchemy import and_, or_, select

from orchestrator.events.decoding import decode
from orchestrator.events.envelope import MARKER_PREFIX, Record
from orchestrator.events.snapshots import RunSnapshot
from orchestrator.events.types import TaskClaimed
from orchestrator.queries.run_status import RunStatus
from orchestrator.rules.state import RunState
from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Query, Statement, among, constant, has_text
from orchestrator.store.tables import EVENTS, MARKER_CLAIMS
from orchestrator.text import via

_own_worker = constant('"worker":"').concat(EVENTS.c.actor)
# Matching on the JSON text discards most claims in the token's own name. The function `via` checks the rest.
_is_claim = and_(
    EVENTS.c.type == constant("TaskClaimed"),
    *(~has_text(EVENTS.c.data, _own_worker.concat(constant(end))) for end in '"/'),
)
_is_snapshot = and_(
    EVENTS.c.type == constant("RunSnapshot"),
    has_text(EVENTS.c.data, constant('"via"')),
)
_POSSIBLY_DELEGATED = Query(
    Record, select(EVENTS).where(among(EVENTS.c.stream, "streams"), or_(_is_claim, _is_snapshot))
)
_first_claim = EVENTS.c.stream == MARKER_CLAIMS.c.stream, EVENTS.c.version == MARKER_CLAIMS.c.sequence
_MARKER_CLAIM_ACTORS = Statement(
    select(
        MARKER_CLAIMS.c.stream,
        MARKER_CLAIMS.c.sequence,
        select(EVENTS.c.actor).where(*_first_claim).scalar_subquery(),
    ).where(among(MARKER_CLAIMS.c.stream, "streams"))
)


class _DelegatedClaim(NamedTuple):
    """A `_DelegatedClaim` is a claim on a task that the access token `token` made in the name of `worker`."""

    step: str
    worker: str | None
    fence: int
    token: str


def delegation_events(connection: Connection, streams: list[str]) -> dict[str, list[Record]]:
    """Returns each run's events that may show an access token claiming a task in an agent's name.

    The result is keyed by stream. The query only matches text, so the caller must check each event.
    """
    found: dict[str, list[Record]] = {}
    for record in connection.fetch(_POSSIBLY_DELEGATED, streams=streams) if streams else ():
        found.setdefault(record.stream, []).append(record)
    return found


def token_of_claim(connection: Connection, stream: str, fence: int) -> str | None:
    """Returns the access token that claimed a task in an agent's name, or None if it used its own name.

    `fence` is the claim's fencing token.
    """
    for record in delegation_events(connection, [stream]).get(stream, ()):
        if isinstance(claim := decode(record), TaskClaimed) and claim.fence == fence:
            return via(claim.worker, record.actor)
    return None


def fences_by_step(state: RunState) -> dict[str, int]:
    """Returns the fencing token of the latest claim on each step of a run."""
    return {task.node.name: task.fence for task in state.tasks.values()}


def fill_via(status: RunStatus, fences: dict[str, int], records: Iterable[Record]) -> None:
    """Sets each step's `via` in `status` to the access token that claimed the step in an agent's name.

    `records` are the run's events, and `fences` has the fencing token of the latest claim on each step.
    """
    for name, worker, fence, token in _delegated_claims(records):
        if (step := status.steps.get(name)) and step.owner == worker and fences.get(name) == fence:
            status.steps[name] = replace(step, via=token)._with_stored_json(getattr(step, "_text", None))


def tokens_by_fence(state: RunState, records: Iterable[Record]) -> dict[int, str]:
    """Returns the access token behind each task's latest claim, if it claimed in an agent's name.

    The result is keyed by the claim's fencing token.
    """
    fences = {task.fence for task in state.tasks.values() if task.node.plan.remote}
    claims = _delegated_claims(records if fences else ())
    return {claim.fence: claim.token for claim in claims if claim.fence in fences}


def tokens_by_running_task(state: RunState, records: Iterable[Record]) -> dict[int, str]:
    """Returns, by task id, the access token that has claimed each running task in an agent's name."""
    running = [task for task in state.open.values() if task.phase == "running"]
    tokens = tokens_by_fence(state, records) if running else {}
    return {task.id: tokens[task.fence] for task in running if task.fence in tokens}


def _delegated_claims(records: Iterable[Record]) -> Iterator[_DelegatedClaim]:
    for record in records:
        event = decode(record) if record.type in ("TaskClaimed", "RunSnapshot") else None
        if isinstance(event, TaskClaimed) and (token := via(event.worker, record.actor)):
            yield _DelegatedClaim(event.step, event.worker, event.fence, token)
        elif isinstance(event, RunSnapshot):
            for task in event.tasks:
                if task.fence in event.via:
                    yield _DelegatedClaim(task.step, task.owner, task.fence, event.via[task.fence])


def marker_claim_actors(connection: Connection, keys: Iterable[str]) -> dict[tuple[str, int], str]:
    """Returns who made each claim on these markers (keys that agents compete for).

    The result is keyed by the marker's key and the claim's sequence number.
    """
    rows = connection.rows(_MARKER_CLAIM_ACTORS, streams=[MARKER_PREFIX + key for key in keys])
    return {(stream.removeprefix(MARKER_PREFIX), sequence): actor for stream, sequence, actor in rows}
