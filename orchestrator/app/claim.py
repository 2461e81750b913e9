"""A task that an outside agent has claimed, with all that it is given.

MERGED: A claim's id says where its TaskClaimed is, and has a secret whose hash that event holds.

So any process can act on one, and nobody can make one up, even with the whole log to read.

MERGED: What an outside agent can do with a claim that it holds.
"""

import json
import re
import secrets
from collections.abc import Mapping
from functools import cached_property, partial
from hashlib import sha256
from typing import Any, NamedTuple

from pydantic_core import to_json

from orchestrator.aio import awaitable
from orchestrator.app.runtime import Runtime
from orchestrator.coordination import arguments
from orchestrator.engine.claimed_task import Claimant
from orchestrator.engine.runs import replayed
from orchestrator.errors import LeaseLost, NotFound, shown
from orchestrator.events.catalog import decode
from orchestrator.events.envelope import RUN_PREFIX, Record
from orchestrator.events.types import Failure, TaskClaimed
from orchestrator.limits import storable
from orchestrator.observability import tracing
from orchestrator.rules.commands import CompleteTask, ExpireClaim, FailTask, ReleaseTask, Report
from orchestrator.rules.lanes import read_lane
from orchestrator.rules.state import RunState, TaskState
from orchestrator.saga import codec_errors, codec_metadata
from orchestrator.saga.codec import ANY_JSON
from orchestrator.scheduling import poll
from orchestrator.scheduling.poll import ExternalClaim
from orchestrator.store import heartbeats, log
from orchestrator.store.connection import Connection
from orchestrator.store.database import LOCK_WAIT_S, Busy, Database
from orchestrator.value_size import is_printable
from orchestrator.worker.attempt import failure_of
from orchestrator.worker.settings import Settings, for_agent


class ClaimRecord(NamedTuple):
    """What a TaskClaimed says, with its stream, its time and its actor."""

    stream: str
    task: int
    step: str
    fence: int
    attempt: int
    since_us: int
    actor: str


class ClaimActions:
    def __init__(self, runtime: Runtime, agent: Settings, hold: ClaimRecord) -> None:
        self.run_id = hold.stream.removeprefix(RUN_PREFIX)
        self.step = hold.step
        self.attempt = hold.attempt
        self.fence = hold.fence
        self.cancelled = False
        self._runtime = runtime
        self._agent = agent
        self._hold = hold
        self._patience_s: float = LOCK_WAIT_S
        self._actor = runtime.author.sign(agent.name)

    def heartbeat(self) -> None:
        """Renew the lease from now, and bring `cancelled` up to date."""
        stream, claim = self._hold.stream, ExpireClaim(self._hold.task, self.fence)
        heartbeat, lease_s = self._agent.heartbeat("working", []), self._agent.lease_s
        outcome = self._runtime.engine.commit(
            lambda transaction: poll.renew(transaction, stream, claim, heartbeat, lease_s, self._actor),
            self._patience_s,
        )
        self.cancelled = bool(outcome)
        if isinstance(outcome, LeaseLost):
            raise outcome

    def complete(self, result: Any = None, *, expect: Mapping[str, int] | None = None) -> None:
        """Record the task's result.

        `expect` has the versions of the facts that were read. A `Conflict` has those as they are, by key.
        After that, or a result that cannot be stored, the claim is still held.
        """
        host, what = self._runtime.host, f"The result of step {self.step!r}"
        self._complete(ANY_JSON.encode(result, what, host.max_result_bytes, "max_result_bytes"), expect)

    def fail(self, message: str | BaseException, permanent: bool = False) -> None:
        """Fail this attempt. The task is tried again by its policy, unless the failure is `permanent`."""
        redactor = self._runtime.host.redactor
        if isinstance(message, BaseException):
            error = failure_of(message, redactor, trace=False)
        else:
            text = redactor.text(
                str(message) if isinstance(message, str) or is_printable(message) else shown(message)
            )
            error = Failure(type="Permanent" if permanent else "Error", message=storable(text))
        self._report(FailTask(self._hold.task, self.fence, error, permanent=permanent))

    def release(self) -> None:
        """Hand the task back unstarted. That uses no attempt, and leaves nothing to undo."""
        self._report(ReleaseTask(self._hold.task, self.fence))

    aheartbeat = awaitable(heartbeat)
    acomplete = awaitable(complete)
    afail = awaitable(fail)
    arelease = awaitable(release)

    def _complete_parsed(self, result: Any, expect: Mapping[str, int] | None) -> None:
        """Records a result that was parsed from JSON, without the two copies that check a Python value."""
        text = to_json(result)
        # A number such as 1e999 is parsed as infinite.
        if len(text) > self._runtime.host.max_result_bytes or b"Infinity" in text:
            return self.complete(result, expect=expect)
        codec_errors.check_depth(result, text, f"The result of step {self.step!r}")
        return self._complete(result, expect)

    def _complete(self, encoded: Any, expect: Mapping[str, int] | None) -> None:
        versions = None if expect is None else arguments.versions(expect)
        stored = self._runtime.host.storage.artifacts.stow(encoded)
        took_us = max(self._runtime.database.now_us() - self._hold.since_us, 0)
        with self._runtime.author.decoding_conflicts():
            self._report(CompleteTask(self._hold.task, self.fence, stored, took_us=took_us, expect=versions))

    def _task(self) -> tuple[RunState, TaskState]:
        sources = self._runtime.sources
        state = replayed(sources.graphs, sources.history(self._hold.stream)).state
        return state, state.tasks[self._hold.task]

    def _escalate(self, error: Exception) -> None:
        """What the task needs is not there, and an undo would need it too."""
        failure = failure_of(error, self._runtime.host.redactor, trace=False)
        self._report(FailTask(self._hold.task, self.fence, failure, escalate=True))

    def _report(self, command: Report) -> None:
        hold = self._hold
        state, is_news, refusal = self._runtime.engine.commit(
            lambda transaction: poll.report(transaction, hold.stream, command, self._actor),
            self._patience_s,
        )
        if is_news and not isinstance(command, ReleaseTask) and (spans := tracing.spans()):
            redactor = self._runtime.host.redactor
            error = failure_of(refusal, redactor, trace=False) if refusal else getattr(command, "error", None)
            spans.reported(
                state, state.tasks[hold.task], hold.attempt, self._agent.name, hold.since_us, error
            )
        if refusal is not None:
            raise refusal


_ID = re.compile(r"([0-9]{1,18})-([1-9][0-9]{0,8})-([0-9a-f]{32})")


def new_secret() -> str:
    return secrets.token_hex(16)


def proof_of(secret: str) -> str:
    return sha256(secret.encode()).hexdigest()[:32]


def written(origin: int, version: int, secret: str) -> str:
    return f"{origin}-{version}-{secret}"


def find(runtime: Runtime, database: Database, claim_id: str) -> ClaimActions:
    """One that was lost is found too, so that its late result is kept."""
    unknown = NotFound("No claim has this id. Use the `id` that came with the claim, exactly as it was.")
    if (match := _ID.fullmatch(claim_id)) is None:
        raise unknown
    version = int(match[2])

    def read(connection: Connection) -> tuple[Record | None, str]:
        record = log.in_stream_of(connection, int(match[1]), version)
        worker = record and getattr(decode(record), "worker", None)
        beat = heartbeats.latest(connection, worker) if worker else None
        return record, beat.tags if beat else "[]"

    record, tags = database.read(read)
    if record is not None and record.version > version:
        record = runtime.host.storage.archive.covered_by(record)[version - 1]
    event = None if record is None else decode(record)
    if record is None or not isinstance(event, TaskClaimed) or event.proof != proof_of(match[3]):
        raise unknown
    hold = ClaimRecord(
        record.stream, event.task, event.step, event.fence, event.attempt, record.at_us, record.actor
    )
    return ClaimActions(runtime, for_agent(event.worker, event.queue, event.lease, json.loads(tags)), hold)


class Claim(ClaimActions):
    """A task that an outside agent holds, from `Orchestrator.claim`. A lost one raises `LeaseLost`.

    Nothing renews it but `heartbeat`, and `cancelled` is as of the latest one. All values are plain JSON. In
    a compensation, `forward_key` is the idempotency key of the action that it undoes.
    """

    def __init__(self, runtime: Runtime, agent: Settings, won: ExternalClaim, secret: str) -> None:
        grant = self._grant = won.grant
        state, task = grant.state, grant.task
        hold = ClaimRecord(
            grant.stream,
            task.id,
            task.node.name,
            grant.fence,
            grant.attempt,
            won.at_us,
            runtime.author.sign(agent.name),
        )
        super().__init__(runtime, agent, hold)
        self.id = written(won.stream.origin, won.version, secret)
        self.worker = agent.name
        self.saga = state.graph.plan.saga
        self.labels = dict(state.labels)
        self.item: Any = codec_metadata.remove(state.item_of(task))
        self.idempotency_key = grant.idempotency_key
        self.compensation = task.role == "undo"
        self.forward_key = grant.forward_key if self.compensation else None
        self.traceparent = spans.traceparent(state) if (spans := tracing.spans()) else state.trace

    # Copied only if asked for, since under `each` they may be as large as all the items together.
    @cached_property
    def input(self) -> Any:
        """The run's input."""
        return codec_metadata.remove(self._grant.state.input)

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
        return codec_metadata.remove(self._runtime.host.storage.artifacts.load(stored))


def can_take(agent: Settings, text: str) -> bool:
    return (lane := read_lane(text)).code is None and agent.serves(lane)


def take(runtime: Runtime, agent: Settings, sagas: tuple[str, ...] | None = None) -> Claim | None:
    secret, actor = new_secret(), runtime.author.sign(agent.name)
    claimant = Claimant(
        agent.name,
        agent.lease_s,
        partial(can_take, agent),
        sagas=sagas,
        actor=actor,
        proof=proof_of(secret),
        policy_for=runtime.registry.policy_for,
    )
    try:
        job = partial(poll.claim_one, claimant=claimant, heartbeat=agent.heartbeat("working", []))
        won = runtime.engine.commit(job, poll.CLAIM_PATIENCE_S)
    except Busy:
        return None
    return None if won is None else Claim(runtime, agent, won, secret)
