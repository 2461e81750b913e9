"""This module has the operations of external agents that HTTP and MCP share, with their permission checks."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from orchestrator import durations
from orchestrator.app.authorization import Access
from orchestrator.app.claim import ClaimReporter
from orchestrator.app.server_resources import Service
from orchestrator.coordination.decisions.api import Decisions
from orchestrator.coordination.markers.api import Markers
from orchestrator.errors import InvalidInput
from orchestrator.events.types import DeferralScope
from orchestrator.queries import workers
from orchestrator.queries.workers import Peer
from orchestrator.saga.retry import RetryAfter

T = TypeVar("T")


async def apply(service: Service, access: Access, claim_id: str, action: Callable[[ClaimReporter], T]) -> T:
    """Applies `action` to a claim as `Service.report` does, and returns the action's value."""
    values: list[T] = []
    await service.report(access, claim_id, lambda claim: values.append(action(claim)))
    return values[0]


def retry_after(access: Access, claim: ClaimReporter, duration: float | str, scope: DeferralScope) -> None:
    """Defers a claimed task. A `duration` in text is like `30s`, or comes from a `Retry-After` header."""
    restriction = access.caller.restriction
    if scope != "task" and restriction is not None and restriction.sagas is not None:
        access.require_unrestricted(f"delay the tasks of other sagas with the scope {scope!r}")
    claim.retry_after(_seconds_in(duration) if isinstance(duration, str) else duration, scope)


def decisions(service: Service, access: Access, claim_id: str | None) -> Decisions:
    """Returns the object with which the caller opens a decision, for a claimed task if it names one."""
    return access.app.decisions if claim_id is None else _held(service, access, claim_id).decisions


def markers_and_agent(
    service: Service, access: Access, claim_id: str | None, requested: str | None
) -> tuple[Markers, str]:
    """Returns the object with which the caller claims or releases a marker, and the agent's name to use.

    For a claimed task, the name is by default the task's idempotency key. Any agent that continues the task
    then finds the marker its own, and one agent's other tasks do not.
    """
    if claim_id is None:
        return access.app.markers, access.caller.marker_agent_name(requested)
    key = (claim := _held(service, access, claim_id)).read_idempotency_key()
    return claim.markers, key if requested in (None, key) else access.caller.marker_agent_name(requested)


def peers(access: Access, tags: Iterable[str], queue: str | None, after: str | None) -> list[Peer]:
    """Returns the live peers that have all these tags and serve `queue`, whose names sort after `after`.

    A restricted token sees those that serve a queue which it may read, and those that work in its own name.
    """
    found = access.app._runtime.read(lambda connection, _: workers.peers(connection, tags, None))
    if (restriction := access.caller.restriction) is not None:
        visible = []
        for peer in found:
            served = (restriction.queues or ()) if peer.queues is None else peer.queues
            may_see = restriction.has_queue if access.caller.owns(peer.name) else access.may_read_queue
            if queues := list(filter(may_see, served)):
                visible.append(replace(peer, queues=queues))
        found = visible
    return [each for each in workers.serving(found, queue) if each.name > (after or "")]


def _held(service: Service, access: Access, claim_id: str) -> ClaimReporter:
    access.caller.require_scope(("work",))
    return service.find_claim(access, claim_id)


def _seconds_in(text: str) -> float:
    try:
        return durations.parse(text, "duration")
    except InvalidInput:
        with suppress(InvalidInput):
            return RetryAfter(text).duration
        raise
