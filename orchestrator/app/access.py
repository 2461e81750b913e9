"""Holds a caller to the sagas and queues of its token. The HTTP API, the console and MCP use this.

MERGED: Who is calling a server, and in whose names they may act.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any, NamedTuple, NoReturn

from orchestrator.app import escalations, tokens
from orchestrator.app.claim import ClaimActions
from orchestrator.app.escalations import Escalation
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.run import Run
from orchestrator.clock import steady
from orchestrator.coordination import arguments
from orchestrator.coordination.decisions import queries as decision_queries
from orchestrator.coordination.decisions.handle import Decision, close_overdue
from orchestrator.coordination.decisions.status import DecisionStatus
from orchestrator.errors import Conflict, OrchestratorError
from orchestrator.events.envelope import DECISION_PREFIX, RUN_PREFIX
from orchestrator.events.plan import Plan
from orchestrator.limits import check_name
from orchestrator.queries import runs
from orchestrator.queries.escalations import EscalationFilter
from orchestrator.queries.plans import Plans
from orchestrator.queries.run_search import RunFilter, no_such_run
from orchestrator.queries.run_status import RunStatus
from orchestrator.queries.token_scope import TokenScope
from orchestrator.store.connection import Connection


class Forbidden(OrchestratorError):
    """The caller's token does not allow this."""


class Caller(NamedTuple):
    """A token's holder. `hash` is the token's. A session has a `csrf`, which each of its writes must repeat.

    `acts_as` is None for the server's own token and for standard input, which may act in any name. `nested`
    are the other tokens whose names begin with this one's and a slash. `until` is by the steady clock.
    """

    name: str
    scopes: Collection[str] = tokens.SCOPES
    hash: str = ""
    acts_as: Collection[str] | None = None
    nested: Collection[str] = ()
    reach: TokenScope | None = None
    until: float = inf
    csrf: str | None = None

    @property
    def seconds_left(self) -> float:
        return max(self.until - steady(), 0)

    def require(self, scopes: Collection[str]) -> None:
        """Refuses a caller who has none of these scopes."""
        if not any(scope in self.scopes for scope in scopes):
            needs = " or ".join(map(repr, scopes))
            raise Forbidden(f"This needs the scope {needs}, which token {self.name!r} lacks.")

    def party(self, given: str | None) -> str:
        """Gives the name to vote, bid or decide in, or refuses it."""
        if given is None or self._is_granted(check_name(given, "The name to act in")):
            return self.name if given is None else given
        raise Forbidden(
            f"Token {self.name!r} cannot act as {given!r}. Leave the name out, or use a token that has it "
            "in acts_as."
        )

    def holder(self, given: str | None) -> str:
        """Gives the name to hold a marker in, which may also be one under the token's own, or refuses it."""
        return given if given is not None and self.owns(given) else self.party(given)

    def worker(self, given: str | None) -> str:
        """Gives the name to claim tasks in. One that is not the token's is put under the token's own."""
        if given is None or self.owns(check_name(given, "A worker's name")):
            return self.name if given is None else given
        name = f"{self.name}/{given.removeprefix(f'{self.name}/')}"
        if not self.owns(name):
            raise Forbidden(f"The worker name {name!r} belongs to another token. Choose another name.")
        return name

    def owns(self, name: str) -> bool:
        """Says whether the name is the token's own, one under that, or one that it acts as."""
        return self._is_granted(name) or (
            name.startswith(f"{self.name}/")
            and not any(f"{name}/".startswith(f"{each}/") for each in self.nested)
        )

    def _is_granted(self, name: str) -> bool:
        return self.acts_as is None or name == self.name or name in self.acts_as


def stored(connection: Connection, name: str) -> Caller | None:
    """Gives the holder of the stored token of this name, which may have expired."""
    if (token := tokens.find(connection, name)) is None:
        return None
    sagas, queues = (None if each is None else tuple(each) for each in (token.sagas, token.queues))
    return Caller(
        name,
        token.scopes,
        token.hash,
        frozenset(token.acts_as),
        list(tokens.unrevoked(connection, f"{name}/")),
        None if sagas is None and queues is None else TokenScope(sagas, queues),
        inf if token.expires_us is None else steady() + (token.expires_us - connection.now_us()) / 1e6,
    )


@dataclass(frozen=True, slots=True)
class Access:
    """`app` acts in the caller's name. A method gives what was asked for, or raises `Forbidden`."""

    caller: Caller
    app: Orchestrator

    def refuse(self, what: str) -> NoReturn:
        raise Forbidden(
            f"Token {self.caller.name!r} is narrowed to {self.caller.reach}, so it cannot {what}."
        )

    def require_all(self, what: str) -> None:
        """Refuses a narrowed token, for what belongs to no one saga or queue."""
        if self.caller.reach is not None:
            self.refuse(what)

    def run(self, run_id: str, *, change: bool = False) -> Run:
        if (reach := self.caller.reach) is None:
            return self.app.get(run_id)
        plan = self._plan_of(check_name(run_id, "The id"))
        if not (reach.allows_changing(plan) if change else reach.allows_reading(plan)):
            self.refuse(f"{'change' if change else 'read'} run {run_id!r}")
        return Run(self.app._runtime, run_id)

    def runs(self, wanted: RunFilter) -> list[RunStatus]:
        return self.app._runtime.read(
            partial(runs.search, wanted=replace(wanted, restriction=self.caller.reach))
        )

    def sagas(self) -> list[str]:
        """Gives the names of the application's sagas that the caller may see."""
        registry, reach = self.app._runtime.registry, self.caller.reach
        return [
            name
            for name in registry.names()
            if reach is None or reach.allows_reading(registry.find(name).graph.plan)
        ]

    def check_saga(self, name: str, *, start: bool = True) -> None:
        """Refuses another's saga before it is looked up, since that error suggests the names of others."""
        if (reach := self.caller.reach) is not None and not (
            name in self.sagas()
            and (not start or reach.allows_changing(self.app._runtime.registry.find(name).graph.plan))
        ):
            self.refuse(f"{'start' if start else 'read'} saga {name[:100]!r}")

    def start(self, saga: str, **options: Any) -> Run:
        self.check_saga(saga)
        return self._started(self.app.start(saga, **options))

    def enqueue(self, name: str, queue: str = "default", **options: Any) -> Run:
        self._check_task(name, queue)
        return self._started(self.app.enqueue(name, queue=queue, **options))

    def _started(self, run: Run) -> Run:
        """Checks the run itself. A start that is repeated gives the earlier run, whose queues may differ."""
        return run if self.caller.reach is None else self.run(run.id)

    def _check_task(self, name: str, queue: str) -> None:
        if (reach := self.caller.reach) is not None and not (reach.has_saga(name) and reach.has_queue(queue)):
            self.refuse(f"put a task named {name[:100]!r} in queue {queue[:100]!r}")

    def rerun(self, run_id: str, new_id: str | None) -> Run:
        """Starts a run again, if the token allows_changing today's version of its saga too."""
        run = self.run(run_id, change=True)
        if self.caller.reach is not None and self.app._runtime.registry.latest(
            saga := self._plan_of(run_id).saga
        ):
            self.check_saga(saga)
        return self._started(run.rerun(id=new_id))

    def sees_queue(self, name: str) -> bool:
        """Says whether the caller may read a queue's figures, which count the tasks of every saga."""
        return (reach := self.caller.reach) is None or name in (reach.queues or ())

    def check_queue(self, name: str, *, change: bool = False) -> None:
        reach = self.caller.reach
        if not self.sees_queue(name) or (change and reach is not None and reach.sagas is not None):
            self.refuse(f"{'pause or resume' if change else 'read'} queue {name[:100]!r}")

    def check_claiming(self, queue: str) -> None:
        if (reach := self.caller.reach) is not None and not reach.has_queue(queue):
            self.refuse(f"claim from queue {queue[:100]!r}")

    def check_claim(self, held: ClaimActions) -> None:
        """Refuses a claim that another token has made, unless it is in a name of this one's."""
        caller, agent = self.caller, held._agent
        if held._hold.actor != caller.name and not caller.owns(agent.name):
            raise Forbidden(
                f"This claim is held by {agent.name!r}, and token {caller.name!r} cannot act as that."
            )
        if (reach := caller.reach) is not None:
            for queue in agent.queues or ():
                self.check_claiming(queue)
            if reach.sagas is not None and not reach.has_saga(self._plan_of(held.run_id).saga):
                self.refuse(f"report on run {held.run_id!r}")

    def check_expect(self, expect: Any) -> None:
        """Refuses a narrowed token's `expect`, since a conflict answers with the facts."""
        if expect:
            self.require_all("use facts")

    def decision(self, decision_id: str, *, change: bool = False) -> Decision:
        """A decision counts as part of the run that opened it."""
        decision = self.app.decisions.get(decision_id)
        if (reach := self.caller.reach) is not None:
            opener = self.app._runtime.database.read(
                partial(decision_queries.opener, decision_id=decision_id)
            )
            if opener is None or not (reach.allows_changing if change else reach.allows_reading)(
                self._plan_of(opener)
            ):
                self.refuse(f"{'change' if change else 'take part in'} decision {decision_id!r}")
        return decision

    def decisions(
        self, prefix: str, state: Any, kind: Any, after: str | None, limit: int
    ) -> list[DecisionStatus]:
        if (reach := self.caller.reach) is None:
            return self.app.decisions.list(prefix, state=state, kind=kind, after=after, limit=limit)
        wanted = decision_queries.Listing(
            state=state, kind=kind, reach=reach, **arguments.page(prefix, after, limit)
        )
        close_overdue(self.app._runtime.author)
        ids = self.app._runtime.database.read(partial(decision_queries.search, wanted=wanted))
        return [self.app.decisions.get(each).status() for each in ids]

    def check_escalation(self, escalation_id: str, *, change: bool = False) -> None:
        """Refuses an escalation whose run or decision is unknown, or is another's."""
        stream, _ = escalations.place_of(escalation_id)
        if stream.startswith(DECISION_PREFIX):
            self.decision(stream.removeprefix(DECISION_PREFIX), change=change)
        else:
            self.run(stream.removeprefix(RUN_PREFIX), change=change)

    def escalations(self, wanted: EscalationFilter) -> list[Escalation]:
        return escalations.listed(self.app._runtime, replace(wanted, reach=self.caller.reach))

    def check_conflict(self, conflict: Conflict) -> None:
        """Refuses in place of a conflict that would show another's run, as when a start reuses its id."""
        if self.caller.reach is not None and isinstance(conflict.current, RunStatus):
            self.run(conflict.current.id)

    def _plan_of(self, run_id: str) -> Plan:
        stream = RUN_PREFIX + run_id

        def read(connection: Connection, plans: Plans) -> Plan:
            for digest, _ in runs.plans_and_children(connection, [stream]).values():
                return plans.graph(connection, digest).plan
            raise no_such_run(stream)

        return self.app._runtime.read(read)
