"""A step as the author of facts, markers and decisions."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import TypeVar

from orchestrator.coordination.author import Author, Job, Written
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import OrchestratorError
from orchestrator.projections.facts import at_versions
from orchestrator.rules.basics import require_claim
from orchestrator.rules.commands import Checkpoint
from orchestrator.rules.decisions.commands import Read
from orchestrator.rules.facts import Origin
from orchestrator.rules.state import Memo
from orchestrator.saga.fact import Fact
from orchestrator.workers.context.outcomes import Suspended, checking, misuse
from orchestrator.workers.context.storing import Storing
from orchestrator.workers.context.values import decode

T = TypeVar("T")


class StepAuthor(Author):
    """Each write checks the attempt's claim, under its run's lock and in the write's own commit."""

    def __init__(self, context: Storing) -> None:
        host = context._runner.host
        super().__init__(lambda: host.engine, context.worker, host.fact_types, host.max_value_bytes)
        self.reading = Read(context.run_id, context.step)
        self._context = context

    def checking(self) -> AbstractContextManager[None]:
        return checking()

    def refuse_blocking(self, call: str, instead: str) -> None:
        raise misuse(f"{call} would hold this step's slot while it waits. Use {instead}.")

    def decode(self, stored: Fact) -> Fact:
        fact: Fact = decode(lambda fact, _: self.types.decode(fact), stored, f"Fact {stored.key!r}")
        return fact

    def commit(self, job: Job[T], *, has_effect: bool = True) -> T:
        self._admit(has_effect)
        return self._context._commit(lambda transaction: job(transaction, self._origin(transaction)))

    def say(self, job: Job[OrchestratorError | None], stem: str) -> None:
        def said(transaction: Transaction) -> OrchestratorError | None:
            if (refusal := job(transaction, self._origin(transaction))) is None:
                self._note(transaction, name, None)
            return refusal

        self._admit(has_effect=True)
        with self._context._numbering(stem) as name, self._context._naming(name, "checkpoint") as memo:
            if memo is None and (refusal := self._context._commit(said)):
                raise refusal
            self._context._memos[name] = Memo("checkpoint", None)

    def write(self, job: Job[Written], name: str | None) -> Written:
        context, grant = self._context, self._context._grant
        assert name is not None

        def remembered(transaction: Transaction) -> Written:
            if memo := (transaction.get(grant.stream).state.tasks[grant.task.id].memos or {}).get(name):
                transaction.flush()
                return at_versions(transaction.connection, memo.value)
            written = job(transaction, self._origin(transaction))
            self._note(transaction, name, _versions(written))
            return written

        self._admit(has_effect=True)
        written = context._commit(remembered)
        context._memos[name] = Memo("checkpoint", _versions(written))
        return written

    def once(self, stem: str, name: str | None, attempt: Callable[[str | None], Written]) -> Written:
        with self._context._numbering(stem, name) as name, self._context._naming(name, "checkpoint") as memo:
            return attempt(name) if memo is None else self.read(partial(at_versions, versions=memo.value))

    def _note(self, transaction: Transaction, name: str, value: object) -> None:
        grant = self._context._grant
        transaction.execute(
            transaction.get(grant.stream), Checkpoint(grant.task.id, grant.fence, name, value), self.actor
        )

    def _admit(self, has_effect: bool) -> None:
        context = self._context
        if context._waiting is not None:
            raise Suspended
        context._refuse_in_transaction("ctx.facts, ctx.markers or ctx.decisions")
        if has_effect:
            context._require_effects("facts, ctx.markers or ctx.decisions to write")

    def _origin(self, transaction: Transaction) -> Origin:
        grant = self._context._grant
        stream = transaction.get(grant.stream)
        transaction.catch_up(stream, self.actor)
        task = stream.state.tasks[grant.task.id]
        require_claim(stream.state, task, grant.fence, transaction.now_us)
        source = (transaction.peek(stream.root) or stream).state.source
        depth = source.depth if source else 0
        return Origin(self.actor, stream.state.id, task.node.name, task.id, depth, task.role == "hook")


def _versions(written: Written) -> dict[str, int]:
    return {key: fact.version for key, fact in written.items()}
