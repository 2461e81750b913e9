"""The part of the application that finds runs, and answers those that wait for a person."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from orchestrator.app import answers, escalations
from orchestrator.app.answers import Resolutions, Verdict
from orchestrator.app.arguments import run_filter
from orchestrator.app.escalations import Escalation
from orchestrator.app.run import Run
from orchestrator.app.runtime import Runtime
from orchestrator.durations import Duration
from orchestrator.events.types import Action
from orchestrator.limits import check_name
from orchestrator.projections import runs
from orchestrator.projections.status import RunStatus
from orchestrator.saga.saga import Saga
from orchestrator.saga.step import Step
from orchestrator.twins import awaitable


class Overseeing:
    _runtime: Runtime

    def get(self, run_id: str) -> Run:
        """A handle on a run, or `NotFound`."""
        run = Run(self._runtime, check_name(run_id, "The id"))
        run._standing()
        return run

    def runs(
        self,
        *,
        status: str | Iterable[str] | None = None,
        saga: Saga | str | None = None,
        labels: Mapping[str, str] | None = None,
        waiting_for: str | None = None,
        parent: str | None = None,
        since: datetime | Duration | None = None,
        until: datetime | Duration | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> list[RunStatus]:
        """The runs that meet all the conditions, newest first. `after` is the last id of the page before.

        `since` and `until` are times or ages. `waiting_for` is a signal's name, and `parent` a run's id.
        """
        wanted = run_filter(
            self._runtime.database, status, saga, labels, (since, until), after, limit, waiting_for, parent
        )
        return self._runtime.read(lambda connection, plans: runs.search(connection, plans, wanted))

    def escalations(
        self,
        *,
        saga: Saga | str | None = None,
        step: Step[Any] | str | None = None,
        labels: Mapping[str, str] | None = None,
        error_type: str | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> list[Escalation]:
        """What waits for a person, oldest first. `after` is the last id of the page before."""
        return escalations.listed(
            self._runtime, escalations.inbox_filter(saga, step, labels, error_type, after, limit)
        )

    def resolve_many(
        self,
        ids: Iterable[str | Escalation],
        action: Action,
        *,
        by: str,
        reason: str,
        rate: str | float | None = None,
        dry_run: bool = False,
    ) -> Resolutions:
        """One action on many escalations, at a `rate` such as `"100/s"`. A refusal stops no other."""
        return answers.resolve_many(self._runtime, ids, Verdict(action, by, reason), rate, dry_run=dry_run)

    aget = awaitable(get)
    aruns = awaitable(runs)
    aescalations = awaitable(escalations)
    aresolve_many = awaitable(resolve_many)
