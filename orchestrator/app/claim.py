"""This module lets an external agent claim a task, record its work on it, and report its outcome."""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from decimal import Decimal
from functools import cached_property, partial
from hashlib import sha256
from typing import Any, TypeVar

from pydantic_core import to_json

from orchestrator.app import claim_transactions
from orchestrator.app.claim_fields import ClaimAnswer, ClaimFields, FieldName
from orchestrator.app.claim_requester import ClaimRequester
from orchestrator.app.claim_transactions import ClaimRecord
from orchestrator.app.runtime import Runtime
from orchestrator.app.schema_references import check_references
from orchestrator.async_wrappers import awaitable
from orchestrator.coordination import arguments
from orchestrator.coordination.decisions.api import Decisions
from orchestrator.coordination.markers.api import Markers
from orchestrator.durations import Duration, timeout_or_none
from orchestrator.engine.run_stream import replay_records
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import InvalidInput, LeaseLost, NotFound, OrchestratorError, short_repr
from orchestrator.events.decoding import decode
from orchestrator.events.envelope import RUN_PREFIX, Record
from orchestrator.events.types import DeferralScope, Failure, RunStarted, TaskClaimed
from orchestrator.limits import MAX_COUNT, bounded, check_amounts, check_int, check_name, storable
from orchestrator.observability import tracing
from orchestrator.queries import workers
from orchestrator.queries.workers import Peer
from orchestrator.rules.budgets import Spend
from orchestrator.rules.claims import CompleteTask, DeferTask, ExpireClaim, ReleaseTask
from orchestrator.rules.failures import FailTask
from orchestrator.rules.lanes import read_lane
from orchestrator.rules.questions import question_id
from orchestrator.rules.seeds_and_hashes import digest, idempotency_key
from orchestrator.rules.state import RunState, TaskState
from orchestrator.rules.state_machine import TaskReport
from orchestrator.saga.answers import question_of, with_schema
from orchestrator.saga.chunks import encode_chunk
from orchestrator.saga.codec import ANY_JSON, check_depth, encode_plain_json
from orchestrator.saga.retry import RetryAfter
from orchestrator.scheduling import worker_transactions
from orchestrator.scheduling.claim import Claimant
from orchestrator.scheduling.worker_transactions import ExternalClaim
from orchestrator.store import heartbeats, log
from orchestrator.store.connection import Connection
from orchestrator.store.database import LOCK_WAIT_S, Busy, Database
from orchestrator.value_size import is_printable
from orchestrator.worker.failure_conversion import failure_of
from orchestrator.worker.settings import WorkerSettings, for_agent

T = TypeVar("T")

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
        claimed = granted.claimed
        state, task = claimed.state, claimed.task
        self.id = f"{granted.stream.origin}-{granted.version}-{secret}"
        self.run_id = claimed.stream.removeprefix(RUN_PREFIX)
        self.saga = state.graph.plan.saga
        self.step = task.node.name
        self.attempt = claimed.attempt
        self.fence = claimed.fence
        self.worker = agent.name
        self._fields = ClaimFields(runtime, state, task)
        self.labels = self._fields.labels()
        self.item: Any = self._fields.item()
        self.idempotency_key = claimed.idempotency_key
        self.compensation = task.role == "undo"
        self.forward_key = claimed.forward_key if self.compensation else None
        self.traceparent = spans.traceparent(state) if (spans := tracing.spans()) else state.trace
        actor = runtime.requester.actor_for(agent.name)
        record = ClaimRecord(
            claimed.stream,
            task.id,
            self.step,
            self.fence,
            self.attempt,
            granted.at_us,
            actor,
            granted.version,
        )
        self._runtime = runtime
        self._reporter = ClaimReporter(runtime, agent, record)

    def __repr__(self) -> str:
        return (
            f"Claim(run_id={self.run_id!r}, step={self.step!r}, attempt={self.attempt}, fence={self.fence})"
        )

    # The next values are copied only on demand. For a step with `each`, one of them may be as large as all
    # the items together.
    @cached_property
    def input(self) -> Any:
        """The run's input."""
        return self._fields.input()

    @cached_property
    def result(self) -> Any:
        """For a compensation, the result of the step that it undoes, or None if that step returned none."""
        return self._fields.result()

    @cached_property
    def results(self) -> dict[str, Any]:
        """The results of the steps that this step directly follows, by their names."""
        return self._fields.results()

    @cached_property
    def earlier_results(self) -> dict[str, Any]:
        """In a child run that comes `after` other children, their results by their names."""
        return self._fields.earlier_results()

    @cached_property
    def checkpoints(self) -> dict[str, Any]:
        """The checkpoints that the task has so far, by name. A compensation also has those of its step."""
        return self._fields.checkpoints()

    @cached_property
    def answers(self) -> list[ClaimAnswer]:
        """The questions that earlier claims of the task have asked, oldest first, with their outcomes."""
        return self._fields.answers()

    @property
    def markers(self) -> Markers:
        """The markers (keys that agents compete for). One that is claimed here belongs to the task."""
        return self._reporter.markers

    @property
    def decisions(self) -> Decisions:
        """The votes, consensus rounds and auctions. An auction opened here ends if the task is undone."""
        return self._reporter.decisions

    @property
    def cancelled(self) -> bool:
        """Whether the latest `heartbeat` found that the run is being undone, so the agent should stop."""
        return self._reporter.cancelled

    def heartbeat(self) -> None:
        """Renews the lease, counting from now, and sets `cancelled` if the agent should stop the task."""
        self._reporter.heartbeat()

    def checkpoint(self, name: str, value: Any) -> Any:
        """Stores a value for later claims of the task and for its compensation, and returns the stored value.

        A checkpoint never changes. If an earlier claim has stored one of this name, its value is returned. If
        this claim has stored another value under the name, the call raises `Refused`.
        """
        stored = self.checkpoints[name] = self._reporter.checkpoint(name, value)
        return stored

    def stream(self, name: str = "output") -> "ClaimStream":
        """Returns a writer for one of the run's output streams, which `Run.stream` reads.

        If the attempt fails or is lost, its chunks since the last checkpoint or question are retracted.
        """
        return ClaimStream(self._reporter, name)

    def ask(
        self,
        question: str,
        *,
        subject: Any = None,
        schema: dict[str, Any] | None = None,
        approvers: Iterable[str] | None = None,
        timeout: Duration | None = None,
    ) -> str:
        """Gives up the claim to ask a person a question about `subject`, and returns the question's id.

        The answer must fit the JSON Schema `schema`, and is by default true or false. After the answer or the
        `timeout`, any agent can claim the task, and finds the outcome in `answers`. That uses up no attempt.
        The call is safe to repeat.
        """
        return self._reporter.ask(question, subject, schema, approvers, timeout)

    def spend(
        self, name: str, amount: float | Decimal, *, upfront: bool = False, id: str | None = None
    ) -> None:
        """Adds `amount` to what the run has spent of `name`, as `Context.spend` does.

        With an `id`, the call is safe to repeat under this claim. After `BudgetExceeded` you still hold the
        claim, and may complete the task. If you fail it, it is not retried.
        """
        self._reporter.spend(name, amount, upfront=upfront, id=id)

    def peers(self, tag: str | Iterable[str] = (), *, queue: str | None = None) -> list[Peer]:
        """Returns the other live workers and agents that have this tag or these tags, and serve `queue`."""
        found = self._runtime.read(lambda connection, _: workers.peers(connection, tag, queue))
        return [each for each in found if each.name != self.worker]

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

    def retry_after(self, duration: Duration | str, scope: DeferralScope = "task") -> None:
        """Gives up the claim, and has the task tried again after `duration` without using up an attempt.

        The arguments are those of `RetryAfter`.
        """
        self._reporter.retry_after(duration, scope)

    def release(self) -> None:
        """Returns an unstarted task to its queue. That uses up no attempt, and leaves nothing to undo.

        If anything has been recorded under the claim, such as a chunk, this does as `retry_after(0)` does.
        """
        self._reporter.release()

    aheartbeat = awaitable(heartbeat)
    acheckpoint = awaitable(checkpoint)
    aask = awaitable(ask)
    aspend = awaitable(spend)
    apeers = awaitable(peers)
    acomplete = awaitable(complete)
    afail = awaitable(fail)
    aretry_after = awaitable(retry_after)
    arelease = awaitable(release)


class ClaimStream:
    """A `ClaimStream` writes to one output stream of a claimed task's run. `Claim.stream` returns it."""

    def __init__(self, reporter: "ClaimReporter", name: str) -> None:
        self.name = check_name(name, "A stream's name")
        self._reporter = reporter

    def __repr__(self) -> str:
        return f"ClaimStream({self.name!r})"

    def write(self, value: Any, *, offset: int | None = None) -> int:
        """Commits one chunk, and returns the offset of the next.

        `offset` is the number of chunks that this claim has written to the stream before. With it, the call
        is safe to repeat.
        """
        return self.write_many([value], offset=offset)

    def write_many(self, values: Iterable[Any], *, offset: int | None = None) -> int:
        """Writes several chunks in one commit, and otherwise does as `write` does."""
        return self._reporter.write(self.name, values, offset)

    awrite = awaitable(write)
    awrite_many = awaitable(write_many)


class ClaimReporter:
    """A `ClaimReporter` commits an external agent's heartbeats, work and outcome for one claimed task.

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

    @property
    def markers(self) -> Markers:
        return Markers(ClaimRequester(self._runtime.requester, self.record, self._actor))

    @property
    def decisions(self) -> Decisions:
        return Decisions(ClaimRequester(self._runtime.requester, self.record, self._actor))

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

    def checkpoint(self, name: str, value: Any) -> Any:
        """Stores a checkpoint unless the task has one of this name, and returns the stored value."""
        name = check_name(name, "A checkpoint's name")
        encoded = encode_plain_json(value, f"The value of checkpoint {name!r}", self._runtime.max_value_bytes)
        return deepcopy(self._commit(claim_transactions.store_checkpoint, name, encoded))

    def write(self, stream: str, values: Iterable[Any], offset: int | None) -> int:
        """Writes chunks to an output stream, and returns the offset of the chunk that follows them."""
        name = check_name(stream, "A stream's name")
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            raise InvalidInput(f"The chunks must be a list, not {type(values).__name__}.")
        chunks = [encode_chunk(each, name) for each in bounded(values, "The chunks of one write")]
        offset = None if offset is None else check_int(offset, "offset", 0, MAX_COUNT)
        return self._commit(claim_transactions.write_chunks, name, chunks, offset)

    def ask(
        self, text: str, subject: Any, schema: Any, approvers: Iterable[str] | None, timeout: Duration | None
    ) -> str:
        """Gives up the claim to ask a question, and returns the question's id."""
        max_bytes, timeout_s = self._runtime.max_value_bytes, timeout_or_none(timeout)
        question = question_of(text, subject, approvers, max_bytes)
        question = with_schema(question, {"type": "boolean"} if schema is None else schema, max_bytes)
        check_references(question.answer_schema)
        return question_id(self.run_id, self._commit(claim_transactions.ask, question, timeout_s))

    def spend(self, name: str, amount: float | Decimal, *, upfront: bool, id: str | None) -> None:
        """Counts some spending, unless this claim has spent the same amount under the same `id`."""
        amounts = check_amounts({name if isinstance(name, str) else None: amount}, "The amount")
        given = secrets.token_hex(16) if id is None else check_name(id, "The id of some spending")
        key = digest(self.record.fence, given, name, float(amounts[name]), bool(upfront))
        command = Spend(self.record.task, self.record.fence, key, amounts, upfront=bool(upfront))
        self._commit(claim_transactions.spend, command)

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

    def retry_after(self, duration: Duration | str, scope: DeferralScope) -> None:
        """Gives up the claim, and delays the task without using up an attempt."""
        asked = RetryAfter(duration, scope)
        self._report(DeferTask(self.record.task, self.record.fence, asked.duration, asked.scope))

    def release(self) -> None:
        """Returns the unstarted task to its queue."""
        self._report(ReleaseTask(self.record.task, self.record.fence))

    def read_task(self) -> tuple[RunState, TaskState]:
        """Returns the current state of the run and of the claimed task, by replaying the run's events."""
        log_reader = self._runtime.log_reader
        state = replay_records(log_reader.graphs, log_reader.history(self.record.stream)).state
        return state, state.tasks[self.record.task]

    def read_field(self, name: FieldName) -> Any:
        """Returns one of the fields that come with a claimed task, as it is now."""
        return getattr(ClaimFields(self._runtime, *self.read_task()), name)()

    def read_idempotency_key(self) -> str:
        """Returns the task's idempotency key, which it derives from the run's first event."""
        started = decode(self._runtime.log_reader.page(self.record.stream, 0, 1)[0])
        assert isinstance(started, RunStarted)
        return idempotency_key(started.seed, self.record.task)

    def _commit(self, job: Callable[..., T | OrchestratorError], *arguments: Any) -> T:
        """Commits one of the `claim_transactions`, and raises the error that it returns, if any."""

        def run(transaction: Transaction) -> T | OrchestratorError:
            return job(transaction, self.record, *arguments, self._actor)

        if isinstance(outcome := self._runtime.engine.commit(run, self.lock_wait_s), OrchestratorError):
            raise outcome
        return outcome

    def _complete_encoded(self, encoded: Any, expect: Mapping[str, int] | None) -> None:
        record, versions = self.record, None if expect is None else arguments.versions(expect)
        stored = self._runtime.config.storage.artifacts.offload(encoded)
        took_us = max(self._runtime.database.now_us() - record.since_us, 0)
        with self._runtime.requester.decoding_conflicts():
            self._report(CompleteTask(record.task, record.fence, stored, took_us=took_us, expect=versions))

    def _report(self, command: TaskReport) -> None:
        record = self.record
        command, state, was_appended, refusal = self._commit(claim_transactions.report, command)
        if was_appended and isinstance(command, CompleteTask | FailTask) and (spans := tracing.spans()):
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
    secret, actor = secrets.token_hex(16), runtime.requester.actor_for(agent.name)
    claimant = Claimant(
        agent.name,
        agent.lease_s,
        partial(_can_claim_from, agent),
        sagas=sagas,
        actor=actor,
        proof=_hash_of(secret),
        policy_for=runtime.registry.policy_for,
    )

    def take(transaction: Transaction) -> tuple[ExternalClaim | None, bool]:
        granted = worker_transactions.claim_for_agent(transaction, claimant, agent.heartbeat("working", []))
        return granted, bool(granted and claim_transactions.fail_if_past_budget(transaction, granted, actor))

    while True:
        try:
            granted, has_failed = runtime.engine.commit(take, worker_transactions.AGENT_LOCK_WAIT_S)
        except Busy:
            return None
        if not has_failed:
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
        record.stream, event.task, event.step, event.fence, event.attempt, record.at_us, record.actor, version
    )
    return ClaimReporter(runtime, for_agent(event.worker, event.queue, event.lease, json.loads(tags)), claim)


def _can_claim_from(agent: WorkerSettings, lane_text: str) -> bool:
    return (lane := read_lane(lane_text)).code is None and agent.serves(lane)


def _hash_of(secret: str) -> str:
    return sha256(secret.encode()).hexdigest()[:32]
