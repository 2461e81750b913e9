"""This module decides what the caller of the HTTP API, the console or MCP may see and do."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from math import inf
from typing import Any, NamedTuple, NoReturn

from orchestrator.app import access_tokens, entity_operations, escalations, question_reports, questions
from orchestrator.app.argument_checks import run_filter
from orchestrator.app.claim import ClaimReporter
from orchestrator.app.entity_operations import EntityDetails
from orchestrator.app.escalations import Escalation
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.question_reports import QuestionReport
from orchestrator.app.run import Run
from orchestrator.clock import steady
from orchestrator.coordination import arguments
from orchestrator.coordination.decisions import queries as decision_queries
from orchestrator.coordination.decisions.api import Decision, close_overdue
from orchestrator.coordination.decisions.status import DecisionStatus
from orchestrator.coordination.entities.queries import EntityStatus
from orchestrator.durations import Duration
from orchestrator.errors import Conflict, OrchestratorError, Refused
from orchestrator.events.envelope import DECISION_PREFIX, RUN_PREFIX
from orchestrator.events.plan import Plan
from orchestrator.limits import check_name
from orchestrator.queries import run_search, runs
from orchestrator.queries.entity_calls import EntityCall
from orchestrator.queries.escalations import EscalationFilter, parse_id
from orchestrator.queries.escalations import search as search_escalations
from orchestrator.queries.questions import QuestionFilter
from orchestrator.queries.questions import parse_id as parse_question_id
from orchestrator.queries.run_search import RunFilter, RunSummary, no_such_run
from orchestrator.queries.run_status import RunStatus
from orchestrator.queries.saga_plans import Plans
from orchestrator.queries.token_restriction import TokenRestriction, readable_streams
from orchestrator.rules.questions import require_approver
from orchestrator.saga.compiler import Program
from orchestrator.store.connection import Connection


class Forbidden(OrchestratorError):
    """The caller's token does not allow what the caller asked for."""


class Caller(NamedTuple):
    """A caller is the holder of an access token, with the scopes and names that the token grants."""

    name: str
    scopes: Collection[str] = access_tokens.SCOPES
    # This is the hash of the token's secret.
    hash: str = ""
    # These are the other names that the caller may use. None allows any name, as for the admin token.
    acts_as: Collection[str] | None = None
    # These are the other tokens whose names start with this token's name and a slash. This caller may not use
    # their names.
    nested_tokens: Collection[str] = ()
    restriction: TokenRestriction | None = None
    # This is a time on the monotonic clock `steady`.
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
        """Returns the name under which the caller votes, bids, answers or resolves an escalation.

        That is `requested`, or by default the access token's own name. Raises `Forbidden` if the token may
        not use the requested name.
        """
        if requested is None or self._may_act_as(check_name(requested, "The name to act in")):
            return self.name if requested is None else requested
        raise Forbidden(
            f"Token {self.name!r} cannot act as {requested!r}. Leave the name out, or use a token that has "
            "it in acts_as."
        )

    def marker_agent_name(self, requested: str | None) -> str:
        """Returns the name under which the caller claims a marker (a key that agents compete for).

        Unlike `acting_name`, this also allows the access token's name followed by a slash and any suffix.
        """
        return requested if requested is not None and self.owns(requested) else self.acting_name(requested)

    def worker_name(self, requested: str | None) -> str:
        """Returns the worker name under which the caller claims tasks, by default its access token's name.

        If the token may not use the `requested` name, that name is prefixed with the token's name and a
        slash.
        """
        if requested is None or self.owns(check_name(requested, "A worker's name")):
            return self.name if requested is None else requested
        name = f"{self.name}/{requested.removeprefix(f'{self.name}/')}"
        if not self.owns(name):
            raise Forbidden(f"The worker name {name!r} belongs to another token. Choose another name.")
        return name

    def owns(self, name: str) -> bool:
        """Returns whether the caller's access token may act under `name`.

        It may use its own name, the aliases in `acts_as`, and its own name followed by a slash and a suffix,
        unless that longer name belongs to another token.
        """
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


class QuestionCriteria(NamedTuple):
    """Question criteria are the filters that a caller has sent for a list of open questions, unchecked."""

    saga: str | None = None
    run: str | None = None
    labels: Mapping[str, str] | None = None
    approver: str | None = None


@dataclass(frozen=True, slots=True)
class Access:
    """An `Access` lets one caller use the application, within the sagas and queues that its token allows.

    If the access token is restricted to certain sagas or queues, a method raises `Forbidden` for anything
    else, and a method that returns a list leaves such things out. The attribute `app` is the application
    without these checks, which still records the caller as the actor of its events.
    """

    caller: Caller
    app: Orchestrator

    def require_unrestricted(self, action: str) -> None:
        """Raises `Forbidden` if the caller's access token is restricted to certain sagas or queues.

        `action` says what was refused, and completes the error message "… so it cannot".
        """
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
        """Returns a page of the matching runs that the caller may read, without their inputs and steps."""
        wanted = self._run_filter(criteria, after, limit)
        return self.app._runtime.database.read(partial(run_search.summaries, run_filter=wanted))

    def sagas(self, *, with_handlers: bool = False) -> list[str]:
        """Returns the names of the application's sagas that the caller may see.

        The handlers of entities are left out unless `with_handlers`, because they cannot be started as sagas.
        """
        registry = self.app._runtime.registry
        return [
            program.graph.plan.saga
            for program in filter(None, map(registry.latest, registry.names()))
            if (with_handlers or program.workflow is None or program.workflow.state is None)
            and self._allows(program.graph.plan, change=False)
        ]

    def check_saga(self, name: str, *, start: bool = True) -> None:
        """Raises `Forbidden` unless the caller may start the saga or, with `start=False`, may see it.

        Call this before looking the saga up. The error for an unknown saga suggests similar names, which
        could reveal sagas that the caller may not see.
        """
        if self.caller.restriction is None:
            return
        program = self.app._runtime.registry.latest(name)
        if program is None or not self._allows(program.graph.plan, change=start):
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
        """Starts a new run with an existing run's input, if the caller may act on the existing run.

        The caller must also be allowed to start the saga's current version, which the new run uses.
        """
        run = self.run(run_id, change=True)
        if self.caller.restriction is not None:
            saga = self._plan_of(run_id).saga
            if self.app._runtime.registry.latest(saga):
                self.check_saga(saga)
        return self._check_started(run.rerun(id=new_id))

    def handlers(self, *, call: bool = False) -> dict[str, dict[str, Program]]:
        """Returns the handlers that the caller may see or, with `call`, may call, by entity and by name."""
        allowed = {
            entity: {name: each for name, each in own.items() if self._allows(each.graph.plan, change=call)}
            for entity, own in entity_operations.handlers(self.app).items()
        }
        return {entity: own for entity, own in allowed.items() if own}

    def readable_entities(self) -> list[str]:
        """Returns the application's kinds of entity whose keys, states, calls and events the caller may read.

        Any handler may have written an entity's state, so the caller must be allowed to read them all.
        """
        known = entity_operations.handlers(self.app)
        return [entity for entity, own in self.handlers().items() if len(own) == len(known[entity])]

    def check_entity(self, entity: str) -> None:
        """Raises `Forbidden` unless the caller may read the entities of this kind."""
        if self.caller.restriction is not None and entity not in self.readable_entities():
            self._refuse(f"read entity {entity[:100]!r}, which takes all of that entity's handlers")

    def check_handler(self, entity: str, handler: str | None = None) -> None:
        """Raises `Forbidden` unless the caller may call this handler or, given None, any of the entity's.

        Call this before looking the handler up, for the same reason as `check_saga`.
        """
        if self.caller.restriction is not None:
            allowed = self.handlers(call=True).get(entity, {})
            if not allowed or (handler is not None and handler not in allowed):
                what = "" if handler is None else f"handler {handler[:100]!r} of "
                self._refuse(f"call {what}entity {entity[:100]!r}")

    def send(self, entity: str, key: str, handler: str, **options: Any) -> Run:
        """Queues a call of an entity's handler as `EntityHandle.send` does, if the caller may call it."""
        self.check_handler(entity, handler)
        return self._check_started(self.app.entity(entity, key).send(handler, **options))

    def entities(self, entity: str | None, prefix: str, after: str | None, limit: int) -> list[EntityStatus]:
        """Returns a page of the entities that the caller may read. `after` has the form `NAME:KEY`."""
        last, kinds = entity_operations.parse_id(after, "after"), [entity]
        if entity is not None:
            self.check_entity(entity)
            entity_operations.require_kind(self.app, entity)
        elif self.caller.restriction is not None and not prefix:
            # Entities are listed in the order of their streams, in which a colon follows the name.
            kinds = [*sorted(self.readable_entities(), key="{}:".format)]
        found: list[EntityStatus] = []
        for kind in kinds:
            found += self.app.entities(kind, prefix=prefix, after=last, limit=limit - len(found))
        return [entity_operations.with_first_state(self.app, each) for each in found]

    def entity(self, entity: str, key: str, limit: int) -> EntityDetails:
        """Returns an entity's status with `limit` queued and recent calls, if the caller may read it."""
        self.check_entity(entity)
        found = entity_operations.details(self.app, entity, key, limit)
        return replace(found, queue=self._masked(found.queue), recent=self._masked(found.recent))

    def entity_calls(self, entity: str, key: str, before: int | None, limit: int) -> list[EntityCall]:
        """Returns a page of an entity's calls, newest first, if the caller may read the entity."""
        self.check_entity(entity)
        return self._masked(entity_operations.calls(self.app, entity, key, before, limit))

    def event_restriction(self) -> TokenRestriction | None:
        """Returns the caller's restriction for a search of the log, which also finds entities' events."""
        restriction = self.caller.restriction
        return restriction and replace(restriction, entities=tuple(self.readable_entities()))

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
        """Raises `Forbidden` unless the caller may send heartbeats and results for this claimed task.

        The caller's access token must have made the claim, or be allowed to act as the agent that holds it. A
        token that is restricted to certain sagas or queues must also cover the task's saga and queue.
        """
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
        """Raises `Forbidden` if a caller restricted to certain sagas or queues sends `expect` with a result.

        `expect` has the versions at which the caller read shared facts (versioned values). Such a caller may
        not read facts, and the error for an outdated version would show their values.
        """
        if expect:
            self.require_unrestricted("use facts")

    def decision(self, decision_id: str, *, change: bool = False) -> Decision:
        """Returns a vote, consensus or auction, if the caller may read the run that opened it.

        With `change`, the caller must also be allowed to act on that run.
        """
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
        """Returns a page of the votes, consensus rounds and auctions that the caller may read."""
        if (restriction := self.caller.restriction) is None:
            return self.app.decisions.list(prefix, state=state, kind=kind, after=after, limit=limit)
        wanted = decision_queries.DecisionFilter(
            state=state, kind=kind, restriction=restriction, **arguments.page(prefix, after, limit)
        )
        close_overdue(self.app._runtime.requester)
        ids = self.app._runtime.database.read(lambda connection: decision_queries.search(connection, wanted))
        return [self.app.decisions.get(each).status() for each in ids]

    def check_escalation(self, escalation_id: str, *, change: bool = False) -> None:
        """Raises unless the caller may read an escalation to an operator or, with `change`, may resolve it.

        That depends on the run, or the group decision such as a vote, that escalated. It must exist too.
        """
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
        """Returns a page of the problems that are waiting for an operator and that the caller may read."""
        wanted = escalations.escalation_filter(saga, step, labels, error_type, after, limit)
        return escalations.list_open(self.app._runtime, replace(wanted, restriction=self.caller.restriction))

    def check_question(self, question_id: str, *, change: bool = False) -> None:
        """Raises unless the caller may read the run that asked a question or, with `change`, act on it."""
        self.run(parse_question_id(question_id)[0].removeprefix(RUN_PREFIX), change=change)

    def questions(self, criteria: QuestionCriteria, after: str | None, limit: int) -> list[QuestionReport]:
        """Returns a page of the open questions that match `criteria` and that the caller may read."""
        found = questions.list_open(self.app._runtime, self._question_filter(criteria, after), limit)
        return list(map(question_reports.report_of, found))

    def count_questions(self, criteria: QuestionCriteria) -> int:
        """Returns how many of the open questions that the caller may read match `criteria`."""
        return question_reports.count_open(self.app, self._question_filter(criteria, None))

    def inbox_counts(self, limit: int) -> tuple[int, int]:
        """Counts the open escalations, up to `limit`, and the open questions that the caller may read."""
        wanted = EscalationFilter(limit=limit, restriction=self.caller.restriction)
        escalated = self.app._runtime.database.read(lambda connection: search_escalations(connection, wanted))
        return len(escalated), self.count_questions(QuestionCriteria())

    def answer(self, question_id: str, value: Any, by: str | None, reason: str) -> str:
        """Answers a question under the name `by`, which defaults to the token's, and returns that name.

        An external agent cannot approve what it has asked itself, unless its token is also an operator's.
        """
        self.check_question(question_id, change=True)
        by, asked = self.caller.acting_name(by), question_reports.stored_question(self.app, question_id)
        if by == self.caller.name == asked.record.actor and "operate" not in self.caller.scopes:
            raise Forbidden(
                f"Token {by!r} has asked question {question_id!r}, so someone else must answer it."
            )
        try:
            require_approver(question_id, asked.question, by)
        except Refused as error:
            raise Forbidden(str(error)) from None
        questions.answer(self.app._runtime, question_id, value, by, reason)
        return by

    def check_conflict(self, conflict: Conflict) -> None:
        """Raises `Forbidden` if a `Conflict` error would reveal a run that the caller may not read.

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
        if not change:
            return restriction.allows_reading(plan)
        registry, queue = self.app._runtime.registry, plan.steps[0].do.queue
        program = registry.program(plan.saga, plan.version) if restriction.queues is not None else None
        called = program.called.all() if program and program.called else []
        return restriction.allows_changing(
            plan, (registry.call_plan(plan.saga, each, queue) for each in called)
        )

    def _masked(self, calls: list[EntityCall]) -> list[EntityCall]:
        """Removes the error from each call whose run the caller may not read, such as a removed handler's."""
        if (restriction := self.caller.restriction) is None or not calls:
            return calls
        streams = [RUN_PREFIX + each.id for each in calls]
        readable = self.app._runtime.read(
            lambda connection, _: readable_streams(connection, restriction, streams)
        )
        return [each if RUN_PREFIX + each.id in readable else replace(each, error=None) for each in calls]

    def _check_started(self, run: Run) -> Run:
        """Returns the run that a start returned, or raises `Forbidden` if the caller may not read that run.

        A start with an existing id returns the earlier run, which may use other queues than its saga does
        now.
        """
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

    def _question_filter(self, criteria: QuestionCriteria, after: str | None) -> QuestionFilter:
        if criteria.run is not None:
            self.run(criteria.run)
        if after is not None:
            self.check_question(after)
        checked = questions.question_filter(self.app._runtime, *criteria, after)
        return replace(checked, restriction=self.caller.restriction)

    def _plan_of(self, run_id: str) -> Plan:
        stream = RUN_PREFIX + run_id

        def read(connection: Connection, plans: Plans) -> Plan:
            for digest, _ in runs.plans_and_children(connection, [stream]).values():
                return plans.graph(connection, digest).plan
            raise no_such_run(stream)

        return self.app._runtime.read(read)
