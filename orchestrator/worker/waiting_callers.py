"""This module tracks a worker's functions that wait for the steps they have called, and keep their claims.

Such a function takes no slot of its worker. Its exchange goes into another poll whenever one of those steps
stops running.
"""

from orchestrator.rules.claims import CompleteTask
from orchestrator.rules.state import RecordedCall
from orchestrator.scheduling.claim import ClaimedTask
from orchestrator.scheduling.exchanges import Exchange, Reply

_TaskKey = tuple[str, int]


class WaitingCallers:
    """`WaitingCallers` holds the committed exchanges that wait with their claims. It is safe in any thread.

    Whoever takes an exchange out must see that it gets its reply.
    """

    def __init__(self) -> None:
        self._waiting: dict[_TaskKey, tuple[ClaimedTask, Exchange]] = {}

    def add(self, claim: ClaimedTask, exchange: Exchange) -> None:
        self._waiting[claim.stream, claim.task.id] = claim, exchange

    def take(self, claim: ClaimedTask) -> tuple[ClaimedTask, Exchange] | None:
        """Takes out the exchange of this claim's task, if one is waiting."""
        return self._waiting.pop((claim.stream, claim.task.id), None)

    def take_caller_of(self, claim: ClaimedTask) -> tuple[ClaimedTask, Exchange] | None:
        """Takes out the exchange of the function that has called this claim's step, if one is waiting."""
        call = claim.task.step_call
        return self._waiting.pop((claim.stream, call.task.id), None) if call else None

    def take_all(self) -> list[tuple[ClaimedTask, Exchange]]:
        return [found for key in list(self._waiting) if (found := self._waiting.pop(key, None))]

    def take_for_result(self, claim: ClaimedTask, result: CompleteTask) -> tuple[Exchange, Reply] | None:
        """Takes out the exchange of a workflow that waits for this result alone, and gives its reply too.

        The workflow can then go on before the result is committed, so that the result and the next call share
        one commit. It can have no effect meanwhile, since each of its effects is committed after the result.
        """
        if (call := claim.task.call) is None or result.expect or result.late_checkpoints:
            return None
        waiting = self._waiting.get(key := (claim.stream, call.task.id))
        if waiting is None or waiting[1].only_call != call.name or not self._waiting.pop(key, None):
            return None
        claim.handed_to, exchange = waiting
        return exchange, Reply({}, {}, {call.name: RecordedCall("step", result.result, 0, "completed")}, None)
