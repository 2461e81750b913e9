"""A task that an outside agent has claimed, with all that it is given."""

from functools import cached_property, partial
from typing import Any

from orchestrator.app import claim_ids
from orchestrator.app.held import Held, Hold
from orchestrator.app.runtime import Runtime
from orchestrator.engine import outside
from orchestrator.engine.outside import Won
from orchestrator.engine.taking import Claimant
from orchestrator.observing import tracing
from orchestrator.rules.lanes import read_lane
from orchestrator.saga import notes
from orchestrator.store.database import Busy
from orchestrator.workers.settings import Settings


class Claim(Held):
    """A task that an outside agent holds, from `Orchestrator.claim`. A lost one raises `LeaseLost`.

    Nothing renews it but `heartbeat`, and `cancelled` is as of the latest one. All values are plain JSON. In
    a compensation, `forward_key` is the idempotency key of the action that it undoes.
    """

    def __init__(self, runtime: Runtime, agent: Settings, won: Won, secret: str) -> None:
        grant = self._grant = won.grant
        state, task = grant.state, grant.task
        hold = Hold(
            grant.stream,
            task.id,
            task.node.name,
            grant.fence,
            grant.attempt,
            won.at_us,
            runtime.author.sign(agent.name),
        )
        super().__init__(runtime, agent, hold)
        self.id = claim_ids.written(won.stream.origin, won.version, secret)
        self.worker = agent.name
        self.saga = state.graph.plan.saga
        self.labels = dict(state.labels)
        self.item: Any = notes.remove(state.item_of(task))
        self.idempotency_key = grant.idempotency_key
        self.compensation = task.role == "undo"
        self.forward_key = grant.forward_key if self.compensation else None
        self.traceparent = spans.traceparent(state) if (spans := tracing.spans()) else state.trace

    # Copied only if asked for, since under `each` they may be as large as all the items together.
    @cached_property
    def input(self) -> Any:
        """The run's input."""
        return notes.remove(self._grant.state.input)

    @cached_property
    def result(self) -> Any:
        """In a compensation, the result that it undoes: None if the step gave none."""
        return self._loaded(self._grant.task.subject)

    @cached_property
    def results(self) -> dict[str, Any]:
        """The results of the steps that this one directly follows, by name."""
        return {
            name: self._loaded(self._grant.state.steps[name].result()) for name in self._grant.task.node.after
        }

    def __repr__(self) -> str:
        return (
            f"Claim(run_id={self.run_id!r}, step={self.step!r}, attempt={self.attempt}, fence={self.fence})"
        )

    def _loaded(self, stored: Any) -> Any:
        return notes.remove(self._runtime.host.storage.artifacts.load(stored))


def can_take(agent: Settings, text: str) -> bool:
    return (lane := read_lane(text)).code is None and agent.serves(lane)


def take(runtime: Runtime, agent: Settings, sagas: tuple[str, ...] | None = None) -> Claim | None:
    secret, actor = claim_ids.new_secret(), runtime.author.sign(agent.name)
    claimant = Claimant(
        agent.name,
        agent.lease_s,
        partial(can_take, agent),
        sagas=sagas,
        actor=actor,
        proof=claim_ids.proof_of(secret),
        policy_for=runtime.registry.policy_for,
    )
    try:
        job = partial(outside.claim_one, claimant=claimant, heartbeat=agent.heartbeat("working", []))
        won = runtime.engine.commit(job, outside.CLAIM_PATIENCE_S)
    except Busy:
        return None
    return None if won is None else Claim(runtime, agent, won, secret)
