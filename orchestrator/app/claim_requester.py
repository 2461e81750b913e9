"""This module lets an external agent claim markers and open decisions in the name of its task."""

from typing import TypeVar

from orchestrator.app.claim_transactions import ClaimRecord, lock_task
from orchestrator.coordination.facts.rules import Origin
from orchestrator.coordination.requester import AnswerCodec, Job, Requester
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import OrchestratorError
from orchestrator.rules.tasks import require_claim, require_may_begin_work

T = TypeVar("T")


class ClaimRequester(Requester):
    """A `ClaimRequester` makes the writes of `outer` on behalf of a claimed task, which owns what they start.

    Each write checks the claim in its own transaction. Nothing is stored for a replay, since claiming a
    marker or opening a decision is safe to repeat.
    """

    def __init__(self, outer: Requester, claim: ClaimRecord, actor: str) -> None:
        super().__init__(outer.engine, actor, outer.types, outer.max_value_bytes)
        self._outer, self._claim = outer, claim

    def actor_for(self, name: str) -> str:
        return self._outer.actor_for(name)

    def commit(self, job: Job[T], *, has_effect: bool = True) -> T:
        return self._commit(job, is_new=True) if has_effect else super().commit(job)

    def request(
        self,
        stem: str,
        job: Job[T | OrchestratorError],
        stored: AnswerCodec[T],
        *,
        asked: object = None,
        is_new: bool = True,
    ) -> T:
        if isinstance(outcome := self._commit(job, is_new=is_new), OrchestratorError):
            raise outcome
        return outcome

    def _commit(self, job: Job[T], *, is_new: bool) -> T:
        """Runs `job` if the claim is held. `is_new` says that it begins work, which an undo forbids."""

        def checked(transaction: Transaction) -> T:
            stream, task = lock_task(transaction, self._claim, self.actor)
            require = require_may_begin_work if is_new else require_claim
            require(stream.state, task, self._claim.fence, transaction.now_us)
            return job(transaction, Origin(self.actor, stream.state.id, task.node.name, task.id))

        return self.engine().commit(checked)
