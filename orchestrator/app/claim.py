"""This module lets an external agent claim a task, renew its lease, and report the task's outcome."""

import json
import re
import secrets
from collections.abc import Mapping
from functools import cached_property, partial
from hashlib import sha256
from typing import Any, NamedTuple

from pydantic_core import to_json

from orchestrator.app.runtime import Runtime
from orchestrator.async_wrappers import awaitable
from orchestrator.coordination import arguments
from orchestrator.engine.run_stream import replay_records
from orchestrator.errors import LeaseLost, NotFound, short_repr
from orchestrator.events.decoding import decode
from orchestrator.events.envelope import RUN_PREFIX, Record
from orchestrator.events.types import Failure, TaskClaimed
from orchestrator.limits import storable
from orchestrator.observability import tracing
from orchestrator.rules.claims import CompleteTask, ExpireClaim, ReleaseTask
from orchestrator.rules.failures import FailTask
from orchestrator.rules.lanes import read_lane
from orchestrator.rules.state import RunState, TaskState
from orchestrator.rules.state_machine import TaskReport
from orchestrator.saga import codec_metadata
from orchestrator.saga.codec import ANY_JSON, check_depth
from orchestrator.scheduling import worker_transactions
from orchestrator.scheduling.claim import Claimant
from orchestrator.scheduling.worker_transactions import ExternalClaim
from orchestrator.store import heartbeats, log
from orchestrator.store.connection import Connection
from orchestrator.store.database import LOCK_WAIT_S, Busy, Database
from orchestrator.value_size import is_printable
from orchestrator.worker.failure_conversion import failure_of
from orchestrator.worker.settings import WorkerSettings, for_agent

# A claim's id is "<origin>-<version>-<secret>": the position of the run's first event, the version of the
# `TaskClaimed` event, and a secret whose hash that event holds. The first two parts let any process find the
# claim. The secret means that nobody can forge an id, even with the whole log to read.
_CLAIM_ID = re.compile(r"([0-9]{1,18})-([1-9][0-9]{0,8})-([0-9a-f]{32})")


class Claim:
    """A `Claim` is an external agent's exclusive right to execute one task. `Orchestrator.claim` returns it.

    Only `heartbeat` renews the claim's lease. Once the claim has been lost, its methods raise `LeaseLost`.
    All values are plain JSON. If the task is a compensation, `forward_key` is the idempotency key of the
    action that the compensation undoes.
    """

    def __init__(self, runtime: Runtime, agent: WorkerSettings, granted: ExternalClaim, secret: str) -> None:
        claimed = self._claimed = granted.claimed
        state, task = claimed.state, claimed.task
        self.id = f"{granted.stream.origin}-{granted.version}-{secret}"
        self.run_id = claimed.stream.removeprefix(RUN_PREFIX)
        self.saga = state.graph.plan.saga
        self.step = task.node.name
        self.attempt = claimed.attempt
        self.fence = claimed.fence
        self.worker = agent.name
        self.labels = dict(state.labels)
        self.item: Any = codec_metadata.remove(state.item_of(task))
        self.idempotency_key = claimed.idempotency_key
        self.compensation = task.role == "undo"
        self.forward_key = claimed.forward_key if self.compensation else None
        self.traceparent = spans.traceparent(state) if (spans := tracing.spans()) else state.trace
        actor = runtime.requester.actor_for(agent.name)
        record = ClaimRecord(
            claimed.stream, task.id, self.step, self.fence, self.attempt, granted.at_us, actor
        )
        self._runtime = runtime
        self._reporter = ClaimReporter(runtime, agent, record)

    def __repr__(self) -> str:
        return (
            f"Claim(run_id={self.run_id!r}, step={self.step!r}, attempt={self.attempt}, fence={self.fence})"
        )

    # The next three values are copied only on demand. For a step with `each`, one of them may be as large as
    # all the items together.
    @cached_property
    def input(self) -> Any:
        """The run's input."""
        return codec_metadata.remove(self._claimed.state.input)

    @cached_property
    def result(self) -> Any:
        """For a compensation, the result of the step that it undoes, or None if that step returned none."""
        return self._runtime.load_result(self._claimed.task.subject)

    @cached_property
    def results(self) -> dict[str, Any]:
        """The results of the steps that this step directly follows, by their names."""
        steps = self._claimed.state.steps
        return {
            name: self._runtime.load_result(steps[name].result()) for name in self._claimed.task.node.after
        }

    @property
    def cancelled(self) -> bool:
        """Whether the latest `heartbeat` found that the run is being undone, so the agent should stop."""
        return self._reporter.cancelled

    def heartbeat(self) -> None:
        """Renews the lease, counting from now, and sets `cancelled` if the agent should stop the task."""
        self._reporter.heartbeat()

    def complete(self, result: Any = None, *, expect: Mapping[str, int] | None = None) -> None:
        """Records the task's result.

        `expect` maps the keys of the shared facts (versioned values) that you read to the versions that you
        saw. If any of those facts has changed, the call raises `Conflict`, whose `current` has the facts by
        key. You still hold the claim after a `Conflict`, and after passing a result that cannot be stored.
        """
        self._reporter.complete(result, expect=expect)

    def fail(self, message: str | BaseException, permanent: bool = False) -> None:
        """Records that this attempt failed. The task's retry policy applies unless `permanent` is true."""
        self._reporter.fail(message, permanent)

    def release(self) -> None:
        """Returns an unstarted task to its queue. That uses up no attempt, and leaves nothing to undo."""
        self._reporter.release()

    aheartbeat = awaitable(heartbeat)
    acomplete = awaitable(complete)
    afail = awaitable(fail)
    arelease = awaitable(release)


class ClaimRecord(NamedTuple):
    """A `ClaimRecord` identifies one claim on a task, and says who made the claim and when."""

    stream: str
    task: int
    step: str
    fence: int
    attempt: int
    since_us: int
    actor: str


class ClaimReporter:
    """A `ClaimReporter` commits an external agent's heartbeats and outcome for one claimed task.

    `Claim` delegates to this class, and documents its methods. A server uses this class directly, because a
    request brings only the claim's id, and needs none of the task's data.
    """

    def __init__(self, runtime: Runtime, agent: WorkerSettings, record: ClaimRecord) -> None:
        self.agent = agent
        self.record = record
        self.run_id = record.stream.removeprefix(RUN_PREFIX)
        self.step = record.step
        self.cancelled = False
        # How long a commit waits for another transaction that has locked the run, before it raises `Busy`.
        self.lock_wait_s: float = LOCK_WAIT_S
        self._runtime = runtime
        self._actor = runtime.requester.actor_for(agent.name)

    def heartbeat(self) -> None:
        """Renews the lease, and sets `cancelled` if the run is being undone and the agent should stop."""
        stream, claim = self.record.stream, ExpireClaim(self.record.task, self.record.fence)
        heartbeat, lease_s = self.agent.heartbeat("working", []), self.agent.lease_s
        outcome = self._runtime.engine.commit(
            lambda transaction: worker_transactions.renew_for_agent(
                transaction, stream, claim, heartbeat, lease_s, self._actor
            ),
            self.lock_wait_s,
        )
        self.cancelled = bool(outcome)
        if isinstance(outcome, LeaseLost):
            raise outcome

    def complete(self, result: Any = None, *, expect: Mapping[str, int] | None = None) -> None:
        """Records the task's result, unless a shared fact (a versioned value) that it relies on has changed.

        `expect` maps the keys of those facts to the versions that the agent read.
        """
        what, max_bytes = f"The result of step {self.step!r}", self._runtime.config.max_result_bytes
        self._complete_encoded(ANY_JSON.encode(result, what, max_bytes, "max_result_bytes"), expect)

    def complete_parsed(self, result: Any, expect: Mapping[str, int] | None) -> None:
        """Records a task's result that was parsed from JSON, and so needs no conversion before it is stored.

        That saves the two copies which `complete` makes to check an arbitrary Python value.
        """
        text = to_json(result)
        # A number such as 1e999 is parsed as infinite.
        if len(text) > self._runtime.config.max_result_bytes or b"Infinity" in text:
            return self.complete(result, expect=expect)
        check_depth(result, text, f"The result of step {self.step!r}")
        return self._complete_encoded(result, expect)

    def fail(self, message: str | BaseException, permanent: bool = False) -> None:
        """Records that this attempt failed, with the message redacted."""
        redactor = self._runtime.config.redactor
        if isinstance(message, BaseException):
            error = failure_of(message, redactor, trace=False)
        else:
            text = redactor.text(
                str(message) if isinstance(message, str) or is_printable(message) else short_repr(message)
            )
            error = Failure(type="Permanent" if permanent else "Error", message=storable(text))
        self._report(FailTask(self.record.task, self.record.fence, error, permanent=permanent))

    def escalate(self, error: Exception) -> None:
        """Hands the task to an operator, because stored data that the task needs is missing.

        Failing the task would not help, since the run's compensations would need that data too.
        """
        failure = failure_of(error, self._runtime.config.redactor, trace=False)
        self._report(FailTask(self.record.task, self.record.fence, failure, escalate=True))

    def release(self) -> None:
        """Returns the unstarted task to its queue."""
        self._report(ReleaseTask(self.record.task, self.record.fence))

    def read_task(self) -> tuple[RunState, TaskState]:
        """Returns the current state of the run and of the claimed task, by replaying the run's events."""
        log_reader = self._runtime.log_reader
        state = replay_records(log_reader.graphs, log_reader.history(self.record.stream)).state
        return state, state.tasks[self.record.task]

    def _complete_encoded(self, encoded: Any, expect: Mapping[str, int] | None) -> None:
        record, versions = self.record, None if expect is None else arguments.versions(expect)
        stored = self._runtime.config.storage.artifacts.offload(encoded)
        took_us = max(self._runtime.database.now_us() - record.since_us, 0)
        with self._runtime.requester.decoding_conflicts():
            self._report(CompleteTask(record.task, record.fence, stored, took_us=took_us, expect=versions))

    def _report(self, command: TaskReport) -> None:
        record = self.record
        state, was_appended, refusal = self._runtime.engine.commit(
            lambda transaction: worker_transactions.report_for_agent(
                transaction, record.stream, command, self._actor
            ),
            self.lock_wait_s,
        )
        if was_appended and not isinstance(command, ReleaseTask) and (spans := tracing.spans()):
            redactor = self._runtime.config.redactor
            error = failure_of(refusal, redactor, trace=False) if refusal else getattr(command, "error", None)
            spans.reported(
                state, state.tasks[record.task], record.attempt, self.agent.name, record.since_us, error
            )
        if refusal is not None:
            raise refusal


def claim_next(runtime: Runtime, agent: WorkerSettings, sagas: tuple[str, ...] | None = None) -> Claim | None:
    """Claims the next ready task that an external agent may execute, optionally only from `sagas`.

    Returns None if there is no such task, or if the database stays locked for too long.
    """
    secret = secrets.token_hex(16)
    claimant = Claimant(
        agent.name,
        agent.lease_s,
        partial(_can_claim_from, agent),
        sagas=sagas,
        actor=runtime.requester.actor_for(agent.name),
        proof=_hash_of(secret),
        policy_for=runtime.registry.policy_for,
    )
    try:
        job = partial(
            worker_transactions.claim_for_agent, claimant=claimant, heartbeat=agent.heartbeat("working", [])
        )
        granted = runtime.engine.commit(job, worker_transactions.AGENT_LOCK_WAIT_S)
    except Busy:
        return None
    return None if granted is None else Claim(runtime, agent, granted, secret)


def find(runtime: Runtime, database: Database, claim_id: str) -> ClaimReporter:
    """Looks up a task's claim by its id, and returns the object that records heartbeats and results for it.

    A claim that the agent has lost is found too, so that a result which arrives late is still logged.
    """
    unknown = NotFound("No claim has this id. Use the `id` that came with the claim, exactly as it was.")
    if (match := _CLAIM_ID.fullmatch(claim_id)) is None:
        raise unknown
    origin, version, secret = int(match[1]), int(match[2]), match[3]

    def read(connection: Connection) -> tuple[Record | None, str]:
        record = log.in_stream_of(connection, origin, version)
        worker = record and getattr(decode(record), "worker", None)
        heartbeat = heartbeats.latest(connection, worker) if worker else None
        return record, heartbeat.tags if heartbeat else "[]"

    record, tags = database.read(read)
    if record is not None and record.version > version:
        # The run has been compacted, so this is its snapshot, and the claim's event is in the archive.
        record = runtime.config.storage.archive.covered_by(record)[version - 1]
    event = None if record is None else decode(record)
    if record is None or not isinstance(event, TaskClaimed) or event.proof != _hash_of(secret):
        raise unknown
    claim = ClaimRecord(
        record.stream, event.task, event.step, event.fence, event.attempt, record.at_us, record.actor
    )
    return ClaimReporter(runtime, for_agent(event.worker, event.queue, event.lease, json.loads(tags)), claim)


def _can_claim_from(agent: WorkerSettings, lane_text: str) -> bool:
    return (lane := read_lane(lane_text)).code is None and agent.serves(lane)


def _hash_of(secret: str) -> str:
    return sha256(secret.encode()).hexdigest()[:32]
