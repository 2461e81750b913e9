"""The inbox: work that has run out of options, with a report on each."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from orchestrator.app.answers import Verdict, id_of, place_of, resolve_one
from orchestrator.app.arguments import name_or_none
from orchestrator.app.runtime import Runtime
from orchestrator.durations import to_datetime
from orchestrator.engine.reports import Dossier, Report
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.types import Action
from orchestrator.events.upcasting import Unreadable
from orchestrator.limits import (
    MAX_PAGE,
    check_int,
    check_labels,
)
from orchestrator.projections import inbox
from orchestrator.projections.inbox import InboxFilter, Place
from orchestrator.projections.plans import Plans
from orchestrator.store.connection import Connection
from orchestrator.twins import awaitable


@dataclass(frozen=True, slots=True)
class Escalation:
    """An open one, as it was read. `version` is its run's then, for `expected_version`."""

    id: str
    run_id: str
    saga: str
    step: str | None
    at: datetime
    version: int
    report: Report
    _runtime: Runtime = field(repr=False, compare=False)

    def resolve(
        self, action: Action, *, by: str, reason: str, result: Any = None, expected_version: int | None = None
    ) -> None:
        """`retry`, `complete` with `result`, `skip`, `compensate` or `abandon`, in the name of `by`."""
        resolve_one(self._runtime, self.id, Verdict(action, by, reason, result, expected_version))

    aresolve = awaitable(resolve)


def inbox_filter(
    saga: object, step: object, labels: object, error_type: object, after: object, limit: int
) -> InboxFilter:
    return InboxFilter(
        saga=name_or_none(saga, "saga"),
        step=name_or_none(step, "step"),
        labels=check_labels(labels),
        error_type=name_or_none(error_type, "error_type"),
        after=None if after is None else place_of(after),
        limit=check_int(limit, "limit", 0, MAX_PAGE),
    )


def listed(runtime: Runtime, wanted: InboxFilter) -> list[Escalation]:
    def read(connection: Connection, plans: Plans) -> list[Escalation]:
        places, found = inbox.search(connection, wanted), dict[Place, Escalation]()
        versions: dict[str, list[int]] = {}
        for stream, version in places:
            versions.setdefault(stream, []).append(version)
        for stream in versions:
            try:
                dossier = Dossier(connection, plans, stream)
            except Unreadable as fault:
                runtime.engine.memory.complain(f"{fault} Its escalations are left out.")
                continue
            found |= {(stream, each): _escalation(runtime, dossier, each) for each in versions[stream]}
        return [found[place] for place in places if place in found]

    return runtime.read(read)


def _escalation(runtime: Runtime, dossier: Dossier, version: int) -> Escalation:
    state, report = dossier.state, dossier.report(version)
    at = to_datetime(state.escalations[version][0].due_us or 0)
    return Escalation(
        id_of((RUN_PREFIX + state.id, version)),
        state.id,
        report["saga"],
        report["step"],
        at,
        state.version,
        report,
        runtime,
    )
