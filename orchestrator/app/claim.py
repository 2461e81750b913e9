"""A task that an outside agent holds."""

import time
from collections.abc import Mapping
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

from orchestrator.app.runtime import Runtime
from orchestrator.coordination import arguments
from orchestrator.durations import micros
from orchestrator.engine import outside
from orchestrator.engine.taking import Claimant, Grant
from orchestrator.errors import LeaseLost
from orchestrator.events.types import Failure
from orchestrator.limits import storable
from orchestrator.rules.commands import Complete, Fail, Release, Report
from orchestrator.rules.keys import derive
from orchestrator.rules.lanes import read_lane
from orchestrator.saga.codec import ANY_JSON
from orchestrator.store.database import Busy
from orchestrator.store.heartbeats import Heartbeat
from orchestrator.twins import awaitable
from orchestrator.workers.failures import failure_of
from orchestrator.workers.settings import Settings


class Claim:
    """Made by `Orchestrator.claim`. Nothing renews it but `heartbeat`. All values are plain JSON.

    `results` are those of the steps that this one directly follows. In a compensation, `result` is what it
    undoes and `forward_key` is that action's key. `cancelled` is as of the latest heartbeat.
    """

    def __init__(self, runtime: Runtime, claimant: Claimant, heartbeat: Heartbeat, grant: Grant) -> None:
        state, task = grant.state, grant.task
        self.id = derive(state.seed, f"claim:{grant.fence}")[:16].hex()
        self.run_id = state.id
        self.step = task.node.name
        self.labels = dict(state.labels)
        self.item: Any = deepcopy(state.item_of(task))
        self.attempt = grant.attempt
        self.fence = grant.fence
        self.idempotency_key = grant.idempotency_key
        self.compensation = task.role == "undo"
        self.forward_key = grant.forward_key if self.compensation else None
        self.cancelled = False
        self._runtime = runtime
        self._claimant = claimant
        self._heartbeat = heartbeat
        self._grant = grant
        self._began = time.monotonic()

    # Copied only if asked for, since under `each` they may be as large as all the items together.
    @cached_property
    def input(self) -> Any:
        return deepcopy(self._grant.state.input)

    @cached_property
    def result(self) -> Any:
        return self._loaded(self._grant.task.subject)

    @cached_property
    def results(self) -> dict[str, Any]:
        return {
            name: self._loaded(self._grant.state.steps[name].result()) for name in self._grant.task.node.after
        }

    def __repr__(self) -> str:
        return (
            f"Claim(run_id={self.run_id!r}, step={self.step!r}, attempt={self.attempt}, fence={self.fence})"
        )

    def heartbeat(self) -> None:
        """Renew the lease from now, and bring `cancelled` up to date."""
        outcome = self._runtime.engine.commit(
            lambda transaction: outside.renew(transaction, self._grant, self._claimant, self._heartbeat)
        )
        self.cancelled = bool(outcome)
        if isinstance(outcome, LeaseLost):
            raise outcome

    def complete(self, result: Any = None, *, expect: Mapping[str, int] | None = None) -> None:
        """`expect` has the versions of the facts that were read. A `Conflict` has those as they are, by key.

        After that, or a result that cannot be stored, the claim is still held.
        """
        host, what = self._runtime.host, f"The result of step {self.step!r}"
        versions = None if expect is None else arguments.versions(expect)
        stored = host.storage.artifacts.stow(
            ANY_JSON.encode(result, what, host.max_result_bytes, "max_result_bytes")
        )
        took_us = micros(max(time.monotonic() - self._began, 0))
        with self._runtime.author.decoding_conflicts():
            self._report(Complete(self._grant.task.id, self.fence, stored, took_us=took_us, expect=versions))

    def fail(self, message: str | BaseException, permanent: bool = False) -> None:
        if isinstance(message, BaseException):
            error = failure_of(message, trace=False)
        else:
            error = Failure(type="Permanent" if permanent else "Error", message=storable(str(message)))
        self._report(Fail(self._grant.task.id, self.fence, error, permanent=permanent))

    def release(self) -> None:
        """Hand the task back unstarted. That uses no attempt, and leaves nothing to undo."""
        self._report(Release(self._grant.task.id, self.fence))

    aheartbeat = awaitable(heartbeat)
    acomplete = awaitable(complete)
    afail = awaitable(fail)
    arelease = awaitable(release)

    def _loaded(self, stored: Any) -> Any:
        return self._runtime.host.storage.artifacts.load(deepcopy(stored))

    def _report(self, command: Report) -> None:
        refusal = self._runtime.engine.commit(
            lambda transaction: outside.report(transaction, self._grant, command, self._claimant.name)
        )
        if refusal is not None:
            raise refusal


def take(runtime: Runtime, agent: Settings) -> Claim | None:
    def wants(text: str) -> bool:
        return (lane := read_lane(text)).code is None and agent.serves(lane)

    claimant, heartbeat = Claimant(agent.name, agent.lease_s, wants), agent.heartbeat("working", [])
    try:
        job = partial(outside.claim_one, claimant=claimant, heartbeat=heartbeat)
        grant = runtime.engine.commit(job, outside.CLAIM_PATIENCE_S)
    except Busy:
        return None
    return None if grant is None else Claim(runtime, claimant, heartbeat, grant)
