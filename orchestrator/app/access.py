"""This module decides what the caller of the HTTP API, the console or MCP may see and do."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from math import inf
from typing import Any, NamedTuple, NoReturn

from orchestrator.app import escalations, tokens
from orchestrator.app.arguments import run_filter
from orchestrator.app.claim import ClaimReporter
from orchestrator.app.escalations import Escalation
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.run import Run
from orchestrator.clock import steady
from orchestrator.coordination import arguments
from orchestrator.coordination.decisions import queries as decision_queries
from orchestrator.coordination.decisions.handle import Decision, close_overdue
from orchestrator.coordination.decisions.status import DecisionStatus
from orchestrator.durations import Duration
from orchestrator.errors import Conflict, OrchestratorError
from orchestrator.events.envelope import DECISION_PREFIX, RUN_PREFIX
from orchestrator.events.plan import Plan
from orchestrator.limits import check_name
from orchestrator.queries import run_search, runs
from orchestrator.queries.escalations import parse_id
from orchestrator.queries.plans import Plans
from orchestrator.queries.run_search import RunFilter, RunSummary, no_such_run
from orchestrator.queries.run_status import RunStatus
from orchestrator.queries.token_restriction import TokenRestriction
from orchestrator.store.connection import Connection


class Forbidden(OrchestratorError):
    """The caller's token does not allow what the caller asked for."""


class Caller(NamedTuple):
    """A caller is the holder of an access token, with the scopes and names that the token grants."""

    name: str
    scopes: Collection[str] = tokens.SCOPES
    # This is the hash of the token's secret.
    hash: str = ""
    # These are the other names that the caller may use. None allows any name, as for the admin token.
    acts_as: Collection[str] | None = None
    # These are the other tokens whose names start with this token's name and a slash.
    nested_tokens: Collection[str] = ()
    restriction: TokenRestriction | None = None
    # This is a time on the clock `steady`.
    expires_at: float = inf
    # In a console session, every request that changes something must send this value.
    csrf_token: str | None = None

    @property
    def seconds_left(self) -> float:
        """The time until the token expires, which is 0 once it has expired."""
        return max(self.expires_at - steady(), 0)

    def require_scope(self, scopes: Collection[str]) -> None:
        """Raises `Forbidden` unless the caller has at least one of `scopes`."""
        if not any(scope in self.scopes for scope in scopes):
            needs = " or ".join(map(repr, scopes))
            raise Forbidden(f"This needs the scope {needs}, which token {self.name!r} lacks.")

    def acting_name(self, requested: str | None) -> str:
        """Returns the name in which to vote, bid or resolve. Raises `Forbidden` if the token lacks it."""
        if requested is None or self._may_act_as(check_name(requested, "The name to act in")):
            return self.name if requested is None else requested
        raise Forbidden(
            f"Token {self.name!r} cannot act as {requested!r}. Leave the name out, or use a token that has "
            "it in acts_as."
        )

    def marker_agent_name(self, requested: str | None) -> str:
        """Returns the name in which to claim a marker. Unlike `acting_name`, this allows `TOKEN/name`."""
        return requested if requested is not None and self.owns(requested) else self.acting_name(requested)

    def worker_name(self, requested: str | None) -> str:
        """Returns the name in which to claim tasks. A name that the token lacks becomes `TOKEN/name`."""
        if requested is None or self.owns(check_name(requested, "A worker's name")):
            return self.name if requested is None else requested
        name = f"{self.name}/{requested.removeprefix(f'{self.name}/')}"
        if not self.owns(name):
            raise Forbidden(f"The worker name {name!r} belongs to another token. Choose another name.")
        return name

    def owns(self, name: str) -> bool:
        """Returns whether `name` is the token's name, is in `acts_as`, or has the form `TOKEN/name`."""
        return self._may_act_as(name) or (
            name.startswith(f"{self.name}/")
            and not any(f"{name}/".startswith(f"{each}/") for each in self.nested_tokens)
        )

    def _may_act_as(self, name: str) -> bool:
        return self.acts_as is None or name == self.name or name in self.acts_as


class RunCriteria(NamedTuple):
    """Run criteria are the filters that a caller has sent for a list of runs, before they are checked."""

    status: Iterable[str] | None
    saga: str | None
    labels: Mapping[str, str] | None
    since: datetime | Duration | None
    until: datetime | Duration | None
    waiting_for: str | None
    parent: str | None


@dataclass(frozen=True, slots=True)
class Access:
    """An `Access` lets one caller use the application, within the sagas and queues that its token allows.

    A method raises `Forbidden` for what a restricted token may not use, and a list leaves such things out.
    `app` records the caller as the actor of its events, but checks no permissions.
    """

    caller: Caller
    app: Orchestrator

    def require_unrestricted(self, action: str) -> None:
        """Refuses a restricted token. `action` completes the message "… so it cannot"."""
        if self.caller.restriction is not None:
            self._refuse(action)

    def run(self, run_id: str, *, change: bool = False) -> Run:
        """Returns a run that the caller may read or, with `change`, may act on."""
        if self.caller.restriction is None:
            return self.app.get(run_id)
        if not self._allows(self._plan_of(check_name(run_id, "The id")), change=change):
            self._refuse(f"{'change' if change else 'read'} run {run_id!r}")
        return Run(self.app._runtime, run_id)

    def runs(self, criteria: RunCriteria, after: str | None, limit: int) -> list[RunStatus]:
        """Returns a page of the runs that match `criteria` and that the caller may read."""
        wanted = self._run_filter(criteria, after, limit)
        return self.app._runtime.read(lambda connection, plans: runs.search(connection, plans, wanted))

    def run_summaries(self, criteria: RunCriteria, after: str | None, limit: int) -> list[RunSummary]:
        """Returns the same page as `runs`, without the runs' inputs and steps."""
        wanted = self._run_filter(criteria, after, limit)
        return self.app._runtime.database.read(partial(run_search.summaries, run_filter=wanted))

    def sagas(self) -> list[str]:
        """Returns the names of the application's sagas that the caller may see."""
        registry, restriction = self.app._runtime.registry, self.caller.restriction
        return [
            name
            for name in registry.names()
            if restriction is None or restriction.allows_reading(registry.find(name).graph.plan)
        ]

    def check_saga(self, name: str, *, start: bool = True) -> None:
        """Refuses a saga that the caller may not start or, with `start=False`, may not see.

        Call this before looking the saga up, because the error for an unknown saga suggests other names.
        """
        if self.caller.restriction is not None and not (
            name in self.sagas()
            and self._allows(self.app._runtime.registry.find(name).graph.plan, change=start)
        ):
            self._refuse(f"{'start' if start else 'read'} saga {name[:100]!r}")

    def start(self, saga: str, **options: Any) -> Run:
        """Starts a run as `app.start` does, if the caller may start the saga."""
        self.check_saga(saga)
        return self._check_started(self.app.start(saga, **options))

    def enqueue(self, name: str, queue: str = "default", **options: Any) -> Run:
        """Creates a standalone task as `app.enqueue` does, if the caller may use the name and the queue."""
        restriction = self.caller.restriction
        if restriction is not None and not (restriction.has_saga(name) and restriction.has_queue(queue)):
            self._refuse(f"put a task named {name[:100]!r} in queue {queue[:100]!r}")
        return self._check_started(self.app.enqueue(name, queue=queue, **options))

    def rerun(self, run_id: str, new_id: str | None) -> Run:
        """Starts a run again, if the caller may also start the current version of the run's saga."""
        run = self.run(run_id, change=True)
        if self.caller.restriction is not None:
            saga = self._plan_of(run_id).saga
            if self.app._runtime.registry.latest(saga):
                self.check_saga(saga)
        return self._check_started(run.rerun(id=new_id))

    def may_read_queue(self, name: str) -> bool:
        """Returns whether the caller may read a queue's counts, which include the tasks of every saga."""
        return (restriction := self.caller.restriction) is None or name in (restriction.queues or ())

    def check_queue(self, name: str, *, change: bool = False) -> None:
        """Refuses a queue that the caller may not read or, with `change`, may not pause or resume."""
        restriction = self.caller.restriction
        is_limited_to_sagas = restriction is not None and restriction.sagas is not None
        if not self.may_read_queue(name) or (change and is_limited_to_sagas):
            self._refuse(f"{'pause or resume' if change else 'read'} queue {name[:100]!r}")

    def check_claiming(self, queue: str) -> None:
        """Refuses a queue from which the caller may not claim tasks."""
        if (restriction := self.caller.restriction) is not None and not restriction.has_queue(queue):
            self._refuse(f"claim from queue {queue[:100]!r}")

    def check_claim(self, claim: ClaimReporter) -> None:
        """Refuses a claim that another token has made, unless the claim is in one of the caller's names."""
        caller, agent = self.caller, claim.agent
        if claim.record.actor != caller.name and not caller.owns(agent.name):
            raise Forbidden(
                f"This claim is held by {agent.name!r}, and token {caller.name!r} cannot act as that."
            )
        if (restriction := caller.restriction) is not None:
            for queue in agent.queues or ():
                self.check_claiming(queue)
            if restriction.sagas is not None and not restriction.has_saga(self._plan_of(claim.run_id).saga):
                self._refuse(f"report on run {claim.run_id!r}")

    def check_expect(self, expect: Mapping[str, int] | None) -> None:
        """Refuses a restricted token that sends versions of facts, because a conflict would show them."""
        if expect:
            self.require_unrestricted("use facts")

    def decision(self, decision_id: str, *, change: bool = False) -> Decision:
        """Returns a decision if the caller may read the run that opened it or, with `change`, act on it."""
        decision = self.app.decisions.get(decision_id)
        if self.caller.restriction is not None:
            opener = self.app._runtime.database.read(
                lambda connection: decision_queries.opener(connection, decision_id)
            )
            if opener is None or not self._allows(self._plan_of(opener), change=change):
                self._refuse(f"{'change' if change else 'take part in'} decision {decision_id!r}")
        return decision

    def decisions(
        self, prefix: str, state: Any, kind: Any, after: str | None, limit: int
    ) -> list[DecisionStatus]:
        """Returns a page of the decisions that the caller may read."""
        if (restriction := self.caller.restriction) is None:
            return self.app.decisions.list(prefix, state=state, kind=kind, after=after, limit=limit)
        wanted = decision_queries.DecisionFilter(
            state=state, kind=kind, restriction=restriction, **arguments.page(prefix, after, limit)
        )
        close_overdue(self.app._runtime.requester)
        ids = self.app._runtime.database.read(lambda connection: decision_queries.search(connection, wanted))
        return [self.app.decisions.get(each).status() for each in ids]

    def check_escalation(self, escalation_id: str, *, change: bool = False) -> None:
        """Refuses an escalation whose run or decision does not exist, or is not open to the caller."""
        stream, _ = parse_id(escalation_id)
        if stream.startswith(DECISION_PREFIX):
            self.decision(stream.removeprefix(DECISION_PREFIX), change=change)
        else:
            self.run(stream.removeprefix(RUN_PREFIX), change=change)

    def escalations(
        self,
        saga: str | None,
        step: str | None,
        labels: Mapping[str, str] | None,
        error_type: str | None,
        after: str | None,
        limit: int,
    ) -> list[Escalation]:
        """Returns a page of the open escalations that the caller may read."""
        wanted = escalations.escalation_filter(saga, step, labels, error_type, after, limit)
        return escalations.list_open(self.app._runtime, replace(wanted, restriction=self.caller.restriction))

    def check_conflict(self, conflict: Conflict) -> None:
        """Raises `Forbidden` if a conflict would show a run that the caller may not read.

        That happens when the caller starts a run with an id that such a run already has.
        """
        if self.caller.restriction is not None and isinstance(conflict.current, RunStatus):
            self.run(conflict.current.id)

    def _refuse(self, action: str) -> NoReturn:
        raise Forbidden(
            f"Token {self.caller.name!r} is restricted to {self.caller.restriction}, so it cannot {action}."
        )

    def _allows(self, plan: Plan, *, change: bool) -> bool:
        if (restriction := self.caller.restriction) is None:
            return True
        return restriction.allows_changing(plan) if change else restriction.allows_reading(plan)

    def _check_started(self, run: Run) -> Run:
        """Checks the run itself, because a repeated start returns an earlier run, whose queues may differ."""
        return run if self.caller.restriction is None else self.run(run.id)

    def _run_filter(self, criteria: RunCriteria, after: str | None, limit: int) -> RunFilter:
        checked = run_filter(
            self.app._runtime.database,
            criteria.status,
            criteria.saga,
            criteria.labels,
            (criteria.since, criteria.until),
            after,
            limit,
            criteria.waiting_for,
            criteria.parent,
        )
        return replace(checked, restriction=self.caller.restriction)

    def _plan_of(self, run_id: str) -> Plan:
        stream = RUN_PREFIX + run_id

        def read(connection: Connection, plans: Plans) -> Plan:
            for digest, _ in runs.plans_and_children(connection, [stream]).values():
                return plans.graph(connection, digest).plan
            raise no_such_run(stream)

        return self.app._runtime.read(read)
