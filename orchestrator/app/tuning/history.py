"""Reads the latest events as a list of what each claim did."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from orchestrator.app.runtime import Runtime
from orchestrator.events import types as events
from orchestrator.events.envelope import Record
from orchestrator.events.upcasting import decode
from orchestrator.store import log

# Small, since each event may hold megabytes.
_PAGE = 500
# After these, a task may be ready.
_READYING = (events.TaskEnqueued, events.TaskDue, events.WaitEnded, events.EscalationResolved)
_ENDING = (
    *(events.TaskCompleted, events.TaskFailed, events.TaskReleased, events.TaskDeferred),
    *(events.WaitStarted, events.LeaseExpired),
)


@dataclass(slots=True)
class Stint:
    """One claim. `home` is the backlog that its task was first in. Times are in seconds.

    `work` is its holder's own time, if it completed. A `late` one gave its result after it had expired.
    """

    claim: events.TaskClaimed
    home: str | None
    ready: float
    began: float
    ended: float | None = None
    work: float | None = None
    expired: bool = False
    late: float | None = None


def stints(runtime: Runtime, last: int) -> list[Stint]:
    """In the order of their claims. Preparations and fallbacks are left out, since users cannot size them."""
    found: dict[tuple[str, int], Stint] = {}
    ready: dict[tuple[str, int], float] = {}
    homes: dict[tuple[str, int], str] = {}
    for record in _latest(runtime, last):
        event, at = decode(record), record.at_us / 1e6
        if isinstance(event, events.RunStarted) and event.assign:
            homes[record.stream, 1] = event.assign
        if not isinstance(event, events.TaskEvent) or event.role in ("prepare", "fallback"):
            continue
        task, stint = (record.stream, event.task), found.get((record.stream, getattr(event, "fence", 0)))
        if isinstance(event, _READYING + _ENDING):
            ready[task] = at
        if isinstance(event, events.TaskAssigned | events.TaskStolen):
            homes[task] = event.victim if isinstance(event, events.TaskStolen) else event.worker
        elif isinstance(event, events.TaskClaimed):
            found[record.stream, event.fence] = Stint(event, homes.pop(task, None), ready.pop(task, at), at)
        elif stint and isinstance(event, events.LateResult):
            stint.late = at
        elif stint and stint.ended is None and isinstance(event, _ENDING):
            stint.ended, stint.expired = at, isinstance(event, events.LeaseExpired)
            stint.work = event.took_us / 1e6 if isinstance(event, events.TaskCompleted) else None
    return list(found.values())


def _latest(runtime: Runtime, count: int) -> Iterator[Record]:
    """Up to the event that is the last now, however fast others append."""
    end = runtime.database.read(log.last_position)
    after = max(end - count, 0)
    while after < end and (
        page := runtime.database.read(partial(log.from_position, after=after, limit=_PAGE), following=True)
    ):
        yield from page
        after = page[-1].position
