"""The inbox: work that has run out of options, with a report on each."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from orchestrator.app.answers import Verdict, id_of, place_of, resolve_one
from orchestrator.app.arguments import name_or_none
from orchestrator.app.runtime import Runtime
from orchestrator.coordination.decisions import close_overdue
from orchestrator.durations import to_datetime
from orchestrator.engine.reports import Dossier, Report, of_decision
from orchestrator.events.envelope import DECISION_PREFIX, RUN_PREFIX
from orchestrator.events.types import Action
from orchestrator.events.upcasting import Unreadable
from orchestrator.limits import (
    MAX_PAGE,
    check_int,
    check_labels,
)
from orchestrator.projections import inbox, runs
from orchestrator.projections.decisions.explaining import explain
from orchestrator.projections.inbox import InboxFilter, Place
from orchestrator.projections.plans import Plans
from orchestrator.store.connection import Connection
from orchestrator.twins import awaitable


@dataclass(frozen=True, slots=True)
class Escalation:
    """Work that waits for a person, as it was when it was read.

    `version` is its run's or its decision's then, for `expected_version`. A decision has the `run_id`, `saga`
    and `step` that opened it, if a step did.
    """

    id: str
    run_id: str | None
    decision_id: str | None
    saga: str | None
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
                if stream.startswith(DECISION_PREFIX):
                    found[stream, versions[stream][0]] = _of_decision(runtime, connection, plans, stream)
                else:
                    dossier = Dossier(connection, plans, stream)
                    found |= {(stream, each): _of_task(runtime, dossier, each) for each in versions[stream]}
            except Unreadable as fault:
                runtime.engine.memory.complain(f"{fault} Its escalations are left out.")
        return [found[place] for place in places if place in found]

    close_overdue(runtime.author)
    return runtime.read(read)


def _of_task(runtime: Runtime, dossier: Dossier, version: int) -> Escalation:
    state = dossier.state
    place, since_us = (RUN_PREFIX + state.id, version), state.escalations[version][0].due_us or 0
    return _escalation(runtime, place, since_us, state.version, dossier.report(version), None)


def _of_decision(runtime: Runtime, connection: Connection, plans: Plans, stream: str) -> Escalation:
    state, remarks = explain(connection, stream.removeprefix(DECISION_PREFIX))
    opener = runs.of_streams(connection, plans, [RUN_PREFIX + state.opening.run] if state.opening.run else [])
    report = of_decision(state, remarks, next(iter(opener), None))
    return _escalation(
        runtime, (stream, state.escalation or 0), state.since_us, state.version, report, state.id
    )


def _escalation(
    runtime: Runtime, place: Place, since_us: int, version: int, report: Report, decision_id: str | None
) -> Escalation:
    where = report["run_id"], decision_id, report["saga"], report["step"]
    return Escalation(id_of(place), *where, to_datetime(since_us), version, report, runtime)
