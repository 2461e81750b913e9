"""This module lets a step use state that is shared between runs, without repeating a write when it reruns.

That state is facts (versioned values), markers (keys that agents compete for) and group decisions (votes,
consensus and auctions).
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, TypeVar

from orchestrator.coordination import arguments
from orchestrator.coordination.decisions.api import Decision, Decisions
from orchestrator.coordination.decisions.commands import ReadOutcome
from orchestrator.coordination.decisions.status import DecisionStatus
from orchestrator.coordination.facts.api import Facts
from orchestrator.coordination.facts.queries import at_versions
from orchestrator.coordination.facts.rules import Origin
from orchestrator.coordination.markers.api import Markers
from orchestrator.coordination.markers.queries import Marker
from orchestrator.coordination.requester import (
    MARKER_CODEC,
    AnswerCodec,
    FactsByKey,
    Job,
    Requester,
    release_stem,
)
from orchestrator.current_attempt import CallArguments
from orchestrator.durations import Duration
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Conflict, OrchestratorError, Refused
from orchestrator.events.types import CheckpointKind
from orchestrator.limits import MAX_COUNT, check_int, check_name
from orchestrator.rules.checkpoints import MARKER_CLAIM_PREFIX, StoreCheckpoint
from orchestrator.rules.lanes import shorten
from orchestrator.rules.seeds_and_hashes import digest
from orchestrator.rules.state import RecordedCall
from orchestrator.rules.tasks import require_claim, require_may_begin_work
from orchestrator.saga.fact import Fact
from orchestrator.worker.context import calling_task, format_1_checkpoints
from orchestrator.worker.context.call_names import FINALLY
from orchestrator.worker.context.call_record import Call
from orchestrator.worker.context.calls import StepCalls
from orchestrator.worker.context.control_flow_exceptions import (
    caused_by_wait,
    decode_stored,
    misuse,
    validating,
)
from orchestrator.worker.context.function_identity import closure_digest, code_digest
from orchestrator.worker.context.waits import StepWaits

T = TypeVar("T")


class StepCoordination:
    """A `StepCoordination` gives a step access to the state that runs share, and lets it wait for changes.

    That state is facts (versioned values), markers (keys that agents compete for) and group decisions (votes,
    consensus and auctions).
    """

    def __init__(self, calls: StepCalls, waits: StepWaits) -> None:
        self._calls, self._waits = calls, waits
        self.requester = StepRequester(calls)
        self.facts = Facts(self.requester)
        self.markers = Markers(self.requester)
        self.decisions = Decisions(self.requester)

    def expect(self, versions: Mapping[str, int]) -> None:
        """Has the task's result accepted only if these shared facts (values) still have these versions."""
        state = self._calls.state
        with validating():
            merged = (state.expected_versions or {}) | arguments.versions(versions)
            state.expected_versions = arguments.versions(merged)

    def wait_for_fact(self, key: str, after_version: int, timeout: Duration | None, name: str | None) -> Fact:
        """Waits until a shared fact (a versioned value) is past `after_version`, and returns the fact.

        The fact is returned at the version that ended the wait, even if it has changed since.
        """
        with validating():
            key, after_version = arguments.key(key), check_int(after_version, "after_version", 0, MAX_COUNT)
        given = None if name is None else self._waits.name_for(name)
        with self._calls.names.numbered(f"fact {shorten(key)}", given) as name:
            wait = self._waits.wait(name, "fact", timeout, topic=key, after_version=after_version)
        with caused_by_wait(name):
            if wait.outcome == "timed_out":
                raise TimeoutError(f"Fact {key!r} did not pass version {after_version} in time.")
        stored = self.requester.read(partial(at_versions, versions={key: wait.value}))[key]
        with caused_by_wait(name):
            return self.requester.decode(stored)

    def wait_for_decision(self, id: str | Decision, timeout: Duration | None) -> DecisionStatus:
        """Waits until a vote, consensus or auction has an outcome, and returns its status."""
        with validating():
            id = check_name(id.id if isinstance(id, Decision) else id, "A decision's id")
        while True:
            with self._calls.names.numbered(f"decision {shorten(id)}") as name:
                wait = self._waits.wait(name, "decision", timeout, topic=id)
            with caused_by_wait(name):
                if wait.outcome == "timed_out":
                    raise TimeoutError(f"Decision {id!r} had no outcome in time.")
            if status := self._read_outcome(id, f"{name} read"):
                with caused_by_wait(name):
                    if status.state == "withdrawn":
                        raise Refused(f"The {status.kind} {id!r} is withdrawn, with no outcome. {status.why}")
                return status

    def _read_outcome(self, decision_id: str, name: str) -> DecisionStatus | None:
        """Returns the status of a vote, consensus or auction that the step has waited for.

        Returns None if an auction's winner has given up the award meanwhile. The outcome is read when the
        step resumes, so an override made after the wait ended takes effect.
        """
        decision = Decision(self.requester, decision_id)
        # Event format 1 stored the version that the step had read as a checkpoint with this name.
        if stored := self._calls.record.stored_calls.get(name):
            return decision._status_at(stored.value) if stored.value else None
        status = decision._read_outcome()
        return status if status.kind != "auction" or status.state in ("decided", "withdrawn") else None


class StepRequester(Requester):
    """This class reads and writes shared state for a step, and stores the outcomes for the step's reruns.

    That state is facts (versioned values), markers (keys that agents compete for) and group decisions. Each
    write checks the attempt's claim in the write's own transaction, under the lock of the step's run.
    """

    def __init__(self, calls: StepCalls) -> None:
        services, claim = calls.state.services, calls.state.claim
        config = services.config
        super().__init__(
            lambda: config.engine, services.worker_name, config.fact_types, config.max_value_bytes
        )
        self.read_outcome_command = ReadOutcome(claim.state.id, claim.task.node.name)
        self._calls, self._record, self._names = calls, calls.record, calls.names
        # Whether the latest claim on each marker won, by the stem of that marker's release.
        self._has_won: dict[str, bool] = {}
        stored_calls = self._record.stored_calls.copy()
        self._has_forgotten_calls = any(stored.forgotten for stored in stored_calls.values())
        self._format_1_puts = format_1_checkpoints.puts_in(stored_calls)

    def checking(self) -> AbstractContextManager[None]:
        return validating()

    def refuse_blocking(self, call: str, instead: str) -> None:
        raise misuse(f"{call} would hold this step's slot while it waits. Use {instead}.")

    def decode(self, stored: Fact) -> Fact:
        fact: Fact = decode_stored(lambda fact, _: self.types.decode(fact), stored, f"Fact {stored.key!r}")
        return fact

    def answer(self, question: tuple[Any, ...], get: Callable[[], T], stored: AnswerCodec[T]) -> T:
        return self._calls.answer(f"{question[0]} {digest(*question)[:12]}", get, stored.store, stored.load)

    def claim(self, key: str, agent: str, job: Job[Marker]) -> Marker:
        record, names = self._record, self._names
        name = names.next_name(f"{MARKER_CLAIM_PREFIX}{digest(key, agent)[:12]}{names.handler_suffix()}")
        # Only the first claim is checked. The others renew it, which a step may do any number of times.
        if name not in record.answers and name.endswith(" 1"):
            record.check_new_effect(f"the claim of {key!r}")
        if name in record.answers and record.answers[name].value is not None:
            marker = MARKER_CODEC.load(record.answers[name].value)
        else:
            record.add_answer(name, MARKER_CODEC.store(marker := self.commit(job)))
        # A retry never forgets an earlier claim that lost, since the step has acted on that loss.
        release = release_stem(key, agent)
        earlier = names.marker_claims.get(release, []) if self._has_won.get(release) else []
        names.marker_claims[release], self._has_won[release] = [*earlier, name], marker.winner == agent
        return marker

    def commit(self, job: Job[T], *, has_effect: bool = True) -> T:
        self._require_allowed(has_effect)
        return self._calls.commit(
            lambda transaction: job(transaction, self._checked_origin(transaction, is_new=has_effect))
        )

    def has_made(self, stem: str) -> bool:
        return any(name.startswith(stem) for name in self._record.stored_calls.copy())

    def request(
        self,
        stem: str,
        job: Job[T | OrchestratorError],
        stored: AnswerCodec[T],
        *,
        asked: Any = None,
        is_new: bool = True,
    ) -> T:
        self._require_allowed(has_effect=True)
        with self._names.numbered(stem) as name, self._calls.open(name, "checkpoint") as call:
            if asked is not None:
                self._record.check_arguments(call, CallArguments(asked))
            if call.stored is not None:
                return stored.load(call.stored.value)
            self._calls.check_order(call)
            return self._commit_call(call, job, stored, "request", is_new=is_new)

    def put(self, stem: str, values: Any, by_content: str, attempt: Callable[[], FactsByKey]) -> FactsByKey:
        if (written := self._take_format_1_put(values, by_content)) is not None:
            return written
        try:
            with self._names.numbered_by_arguments(stem, values) as (name, must_match, _):
                return self._write_once(name, attempt, values, must_match=must_match)
        except Conflict as conflict:
            # A replayed conflict has only the versions of its facts.
            if not hasattr(conflict, "current"):
                conflict.current = self._facts_codec.load(dict(vars(conflict)["versions"]))
            raise

    def update(
        self, stem: str, name: str | None, fn: object, attempt: Callable[[], FactsByKey]
    ) -> FactsByKey:
        record = self._record
        # Event format 1 numbered all the updates of a key in one sequence.
        is_format_1 = format_1_checkpoints.is_write(record.stored_calls.get(f"{stem} 1"))
        suffix, fn_digest = "" if is_format_1 else self._names.handler_suffix(), code_digest(fn)
        flow = calling_task.caller().flow
        if not (is_format_1 or record.is_main_flow()):
            stem = f"{stem} {closure_digest(fn, flow)[:12]}"
        if suffix not in ("", FINALLY):
            fn_digest = closure_digest(fn, flow)
        with self._names.numbered(stem, name, fn_digest, suffix, may_differ=bool(suffix)) as numbered:
            written = self._write_once(numbered, attempt, arguments_digest=fn_digest)
        if name is not None:
            record.errors.on_named_call()
        return written

    def write(self, job: Job[FactsByKey]) -> FactsByKey:
        self._require_allowed(has_effect=True)
        # A failed attempt may have written the fact to report its failure. This write may be based on a
        # replayed read from before that one, and must be allowed to replace it.
        replaces_own = self._has_forgotten_calls
        return self._commit_call(
            self._record.current,
            lambda transaction, origin: job(transaction, origin._replace(replaces_own=replaces_own)),
            self._facts_codec,
            "write",
        )

    @property
    def _facts_codec(self) -> AnswerCodec[FactsByKey]:
        """The codec for the shared facts (versioned values) that a step has written.

        It stores only their version numbers, and reads the values back from the event log.
        """
        return AnswerCodec(
            lambda written: {key: fact.version for key, fact in written.items()},
            lambda versions: self.read(partial(at_versions, versions=versions)),
        )

    def _take_format_1_put(self, values: Any, name: str) -> FactsByKey | None:
        """Returns what this `facts.put` call wrote, if an old release stored the call (in event format 1).

        The call may be stored under `name`, or under another name if the step computed other values then.
        """
        if not (puts := self._format_1_puts):
            return None
        stored_calls = self._record.stored_calls.copy()
        found = (
            name
            if name in puts
            else format_1_checkpoints.put_before_a_wait(stored_calls, puts, values, self._record.used)
        )
        if not found:
            return None
        puts.remove(found)
        return self._facts_codec.load(stored_calls[found].value)

    def _write_once(
        self,
        name: str,
        write: Callable[[], FactsByKey],
        values: Any = None,
        arguments_digest: str = "",
        *,
        must_match: bool = True,
    ) -> FactsByKey:
        """Calls `write` to write shared facts (versioned values), unless the step has already done so.

        If an earlier execution of the step stored the write under `name`, this returns the facts that it
        wrote.
        """
        with self._calls.open(name, "checkpoint") as call:
            call.arguments_digest = arguments_digest
            if values is not None:
                given = CallArguments(values, partial(self._values_written_by, call.stored))
                self._record.check_arguments(call, given, must_match=must_match)
            if call.stored is not None:
                return self._facts_codec.load(call.stored.value)
            self._calls.check_order(call)
            try:
                return write()
            except Conflict as conflict:
                # If the step catches the conflict, a later pass gets the same facts from these versions.
                with suppress(AttributeError):
                    versions = self._facts_codec.store(conflict.current)
                    vars(conflict)["versions"] = [*map(list, versions.items())]
                raise

    def _values_written_by(self, stored: RecordedCall | None) -> dict[str, Any] | None:
        return stored and {key: fact.value for key, fact in self._facts_codec.load(stored.value).items()}

    def _commit_call(
        self,
        call: Call,
        job: Job[T | OrchestratorError],
        codec: AnswerCodec[T],
        effect: CheckpointKind,
        *,
        is_new: bool = True,
    ) -> T:
        """Runs `job`, and stores its outcome for the `ctx` call `call` in the same transaction.

        An error that the job returns is raised after the commit, so the job's other writes are kept.
        """
        claim = self._calls.state.claim

        def write(
            transaction: Transaction,
        ) -> tuple[RecordedCall | None, Callable[[], T | OrchestratorError]]:
            stream = transaction.get(claim.stream)
            task = stream.state.tasks[claim.task.id]
            # An earlier try may have committed although its reply was lost.
            if stored := (task.calls or {}).get(call.name):
                return stored, partial(codec.load, stored.value)
            outcome = job(transaction, self._checked_origin(transaction, is_new=is_new))
            if not isinstance(outcome, OrchestratorError):
                value, trace = codec.store(outcome), call.trace()
                command = StoreCheckpoint(task.id, claim.fence, call.name, value, (), trace, effect)
                transaction.execute(stream, command, self.actor)
            return (task.calls or {}).get(call.name), lambda: outcome

        stored, get_outcome = self._calls.commit(write)
        if stored is not None:
            self._record.mark_stored(call, stored)
        if isinstance(outcome := get_outcome(), OrchestratorError):
            raise outcome
        return outcome

    def _require_allowed(self, has_effect: bool) -> None:
        self._calls.require_pass_active("ctx.facts, ctx.markers or ctx.decisions")
        if has_effect:
            self._calls.require_effects_allowed("use ctx.facts, ctx.markers or ctx.decisions to write")

    def _checked_origin(self, transaction: Transaction, *, is_new: bool) -> Origin:
        """Checks that the attempt still holds its claim, and returns the worker, run and step of a write.

        `is_new` says that the write begins new work, which is refused once the run has been cancelled.
        """
        claim = self._calls.state.claim
        stream = transaction.get(claim.stream)
        transaction.apply_run_timeout(stream, self.actor)
        task = stream.state.tasks[claim.task.id]
        (require_may_begin_work if is_new else require_claim)(
            stream.state, task, claim.fence, transaction.now_us
        )
        source = (transaction.peek(stream.root) or stream).state.source
        depth = source.depth if source else 0
        return Origin(self.actor, stream.state.id, task.node.name, task.id, depth, task.purpose == "hook")
