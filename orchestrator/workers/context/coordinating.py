"""An attempt's facts, markers and decisions. This is the whole `Context`."""

from collections.abc import Mapping
from functools import cached_property, partial

from orchestrator.coordination import arguments
from orchestrator.coordination.decision import Decision
from orchestrator.coordination.decisions import Decisions
from orchestrator.coordination.facts import Facts
from orchestrator.coordination.markers import Markers
from orchestrator.durations import Duration
from orchestrator.errors import Refused
from orchestrator.limits import MAX_COUNT, check_int, check_name
from orchestrator.projections.decisions import queries
from orchestrator.projections.decisions.status import DecisionStatus, status_of
from orchestrator.projections.facts import at_versions
from orchestrator.rules.lanes import brief
from orchestrator.saga.fact import Fact
from orchestrator.twins import awaitable
from orchestrator.workers.context.authoring import StepAuthor
from orchestrator.workers.context.outcomes import checking, outcome_of
from orchestrator.workers.context.waiting import Waiting


class AttemptContext(Waiting):
    # The versions of the facts that its result depends on.
    _expected: dict[str, int] | None = None

    @cached_property
    def facts(self) -> Facts:
        return Facts(self._author)

    @cached_property
    def markers(self) -> Markers:
        return Markers(self._author)

    @cached_property
    def decisions(self) -> Decisions:
        return Decisions(self._author)

    def expect(self, versions: Mapping[str, int]) -> None:
        with checking():
            self._expected = arguments.versions((self._expected or {}) | arguments.versions(versions))

    def wait_for_fact(
        self, key: str, after_version: int = 0, timeout: Duration | None = None, name: str | None = None
    ) -> Fact:
        with checking():
            key, after_version = arguments.key(key), check_int(after_version, "after_version", 0, MAX_COUNT)
        with self._record.numbering(f"fact {brief(key)}", name) as name:
            memo = self._wait(name, "fact", timeout, topic=key, after_version=after_version)
        with outcome_of(name):
            if memo.outcome == "timed_out":
                raise TimeoutError(f"Fact {key!r} did not pass version {after_version} in time.")
        stored = self._author.read(partial(at_versions, versions={key: memo.value}))[key]
        with outcome_of(name):
            return self._author.decode(stored)

    def decision(self, id: str | Decision, timeout: Duration | None = None) -> DecisionStatus:
        with checking():
            id = check_name(id.id if isinstance(id, Decision) else id, "A decision's id")
        while True:
            with self._record.numbering(f"decision {brief(id)}") as name:
                memo = self._wait(name, "decision", timeout, topic=id)
            with outcome_of(name):
                if memo.outcome == "timed_out":
                    raise TimeoutError(f"Decision {id!r} had no outcome in time.")
            if status := self._outcome(id, f"{name} read"):
                with outcome_of(name):
                    if status.state == "withdrawn":
                        raise Refused(f"The {status.kind} {id!r} is withdrawn, with no outcome. {status.why}")
                return status

    async def aexpect(self, versions: Mapping[str, int]) -> None:
        self.expect(versions)

    await_for_fact = awaitable(wait_for_fact)
    adecision = awaitable(decision)

    def _outcome(self, decision_id: str, name: str) -> DecisionStatus | None:
        """It is read only now, so it may have been overridden since the wait ended, or its award given up."""
        decision = Decision(self._author, decision_id)
        # Format 1 kept the version that it had read in a checkpoint.
        if memo := self._record.memos.get(name):
            fold = partial(queries.fold, decision_id=decision_id, version=memo.value)
            return status_of(self._author.read(fold)) if memo.value else None
        status = decision._answer("outcome", decision._settle)
        return status if status.kind != "auction" or status.state in ("decided", "withdrawn") else None

    @cached_property
    def _author(self) -> StepAuthor:
        return StepAuthor(self)
