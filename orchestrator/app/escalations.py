"""This module lists the problems that have escalated to an operator, and commits their resolutions.

An operator can resolve one escalation, or many at once.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, get_args

from orchestrator.app.argument_checks import name_or_none
from orchestrator.app.run import version_despite_progress
from orchestrator.app.runtime import Runtime
from orchestrator.async_wrappers import awaitable
from orchestrator.coordination import arguments
from orchestrator.coordination.decisions import queries as decision_queries
from orchestrator.coordination.decisions import rules as decision_rules
from orchestrator.coordination.decisions import writes as decision_writes
from orchestrator.coordination.decisions.api import close_overdue
from orchestrator.coordination.decisions.status import explain
from orchestrator.durations import seconds, spacing, to_datetime
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import InvalidInput, OrchestratorError, StoreError, short_repr
from orchestrator.events.decoding import Unreadable
from orchestrator.events.envelope import DECISION_PREFIX, RUN_PREFIX
from orchestrator.events.types import Action
from orchestrator.history.escalation_report import Report, ReportBuilder, decision_report
from orchestrator.limits import (
    MAX_COUNT,
    MAX_PAGE,
    MAX_RESOLVED,
    bounded,
    check_choice,
    check_expected_version,
    check_int,
    check_labels,
    check_name,
    check_text,
)
from orchestrator.queries import escalations, runs
from orchestrator.queries.escalations import EscalationFilter, EscalationKey, format_id, parse_id
from orchestrator.queries.saga_plans import Plans
from orchestrator.rules.escalations import ResolveEscalation
from orchestrator.rules.state import RunState, TaskState
from orchestrator.rules.state_machine import decide
from orchestrator.saga.codec import encode_untyped
from orchestrator.store.artifacts import KEY, names_in
from orchestrator.store.connection import Connection
from orchestrator.store.database import Busy, retry_while_locked

# How many escalations one transaction resolves.
BATCH = 250


@dataclass(frozen=True, slots=True)
class Escalation:
    """An `Escalation` is a problem that waits for an operator, as it was when you read it.

    It comes from a run, or from a group decision (a vote, consensus or auction). `version` is the version
    that the run or the decision had when you read it, which you can pass to `resolve` as `expected_version`.
    For a decision that a step opened, `run_id`, `saga` and `step` identify that step. For a call of a step,
    `step` is the call's name in the run, such as "charge#2".
    """

    id: str
    run_id: str | None
    decision_id: str | None
    saga: str | None
    step: str | None
    at: datetime
    version: int
    report: Report
    _runtime: Runtime = field(repr=False, compare=False)

    def resolve(
        self,
        action: Action,
        *,
        by: str,
        reason: str,
        result: Any = None,
        expected_version: int | None = None,
        despite_progress: bool = False,
    ) -> None:
        """Resolves the escalation, and records the operator's name (`by`) and `reason` in the event log.

        `action` is `retry`, `complete` (with `result`), `skip`, `compensate` or `abandon`. With
        `expected_version`, raises `Conflict` if the run, or the group decision, that escalated is at another
        version. For a run, `despite_progress` accepts an older version if the only events since then are the
        progress of the run's tasks, as opposed to a cancel, a signal or another resolution.
        """
        resolution = ResolutionInput(action, by, reason, result, expected_version, despite_progress)
        resolve_one(self._runtime, self.id, resolution)

    aresolve = awaitable(resolve)


@dataclass(frozen=True, slots=True)
class Resolutions:
    """`Resolutions` is the outcome of `resolve_many`, which resolves many escalations at once.

    `resolved` lists the ids of the escalations that were resolved. `refused` maps each other id to the
    reason.
    """

    resolved: list[str]
    refused: dict[str, str]


@dataclass(frozen=True, slots=True)
class ResolutionInput:
    """A `ResolutionInput` holds an operator's unchecked arguments for resolving escalations."""

    action: str
    by: str
    reason: str
    result: Any = None
    expected_version: int | None = None
    despite_progress: bool = False
    # When many escalations are resolved, this has the expected version for each.
    versions: Mapping[EscalationKey, int] | None = None
    # True if the operator gave no result at all, as opposed to the result null.
    is_result_omitted: bool = False


class _ResolveRequest(NamedTuple):
    """A `_ResolveRequest` is an operator's validated command to resolve one escalation.

    `encode_result` returns the result that the operator supplied, in the form to store for the escalated
    task. It is None unless the operator's action is `complete`.
    """

    stream: str
    command: ResolveEscalation
    actor: str
    despite_progress: bool
    encode_result: Callable[[RunState, TaskState], Any] | None


def escalation_filter(
    saga: object, step: object, labels: object, error_type: object, after: object, limit: int
) -> EscalationFilter:
    """Checks the arguments of a search for open escalations, and returns them as a filter."""
    return EscalationFilter(
        saga=name_or_none(saga, "saga"),
        step=name_or_none(step, "step"),
        labels=check_labels(labels),
        error_type=name_or_none(error_type, "error_type"),
        after=None if after is None else parse_id(after),
        limit=check_int(limit, "limit", 0, MAX_PAGE),
    )


def list_open(runtime: Runtime, wanted: EscalationFilter) -> list[Escalation]:
    """Returns the matching problems that wait for an operator, oldest first, each with a report on it."""

    def read(connection: Connection, plans: Plans) -> list[Escalation]:
        keys, found = escalations.search(connection, wanted), dict[EscalationKey, Escalation]()
        versions_by_stream: dict[str, list[int]] = {}
        for stream, version in keys:
            versions_by_stream.setdefault(stream, []).append(version)
        for stream, versions in versions_by_stream.items():
            try:
                if stream.startswith(DECISION_PREFIX):
                    found[stream, versions[0]] = _of_decision(runtime, connection, plans, stream)
                else:
                    reports = ReportBuilder(connection, plans, stream)
                    found |= {(stream, version): _of_task(runtime, reports, version) for version in versions}
            except Unreadable as fault:
                runtime.engine.cache.log_once(f"{fault} Its escalations are left out.")
        return [found[key] for key in keys if key in found]

    close_overdue(runtime.requester)
    return runtime.read(read)


def _of_task(runtime: Runtime, reports: ReportBuilder, version: int) -> Escalation:
    state = reports.state
    task, _ = state.escalations[version]
    key = RUN_PREFIX + state.id, version
    return _escalation(runtime, key, task.due_us or 0, state.version, reports.report(version), None)


def _of_decision(runtime: Runtime, connection: Connection, plans: Plans, stream: str) -> Escalation:
    state, remarks = explain(connection, stream.removeprefix(DECISION_PREFIX))
    opener = runs.of_streams(connection, plans, [RUN_PREFIX + state.opening.run] if state.opening.run else [])
    report = decision_report(state, remarks, next(iter(opener), None))
    return _escalation(
        runtime, (stream, state.escalation or 0), state.since_us, state.version, report, state.id
    )


def _escalation(
    runtime: Runtime, key: EscalationKey, since_us: int, version: int, report: Report, decision_id: str | None
) -> Escalation:
    return Escalation(
        id=format_id(key),
        run_id=report["run_id"],
        decision_id=decision_id,
        saga=report["saga"],
        step=report["step"],
        at=to_datetime(since_us),
        version=version,
        report=report,
        _runtime=runtime,
    )


def versions_by_key(versions: Mapping[str, int] | None) -> dict[EscalationKey, int]:
    """Validates a mapping from escalations' ids to expected versions, and returns it with the ids parsed."""
    if not isinstance(versions, Mapping | None):
        raise InvalidInput(
            f"expected_versions must map escalations' ids to versions, not {short_repr(versions)}."
        )
    return {
        parse_id(escalation_id): check_int(
            version, f"The expected version of {escalation_id!r}", 0, MAX_COUNT
        )
        for escalation_id, version in (versions or {}).items()
    }


def resolve_one(runtime: Runtime, escalation_id: str, resolution: ResolutionInput) -> None:
    """Applies an operator's action to one escalation, or raises an error that says why it is not allowed."""
    request = _checked_request(runtime, parse_id(escalation_id), resolution)
    [refusal] = _commit(runtime, [request], dry_run=False)
    if refusal:
        raise refusal


def resolve_many(
    runtime: Runtime, ids: Iterable[object], resolution: ResolutionInput, rate: object, *, dry_run: bool
) -> Resolutions:
    """Applies an operator's action to many escalations, in batches. A refusal does not stop the others.

    `rate` limits how fast that takes effect. For the action `retry`, the retries get staggered delays and
    this call does not wait. For the other actions, this call sleeps between batches.
    """
    if isinstance(ids, str) or not isinstance(ids, Iterable):
        raise InvalidInput(f"ids must be a list of escalations' ids, not {type(ids).__name__}.")
    # This rejects invalid arguments even if `ids` is empty.
    _checked_request(runtime, ("", 0), resolution)
    gap_s = 0 if rate is None else spacing(rate, "rate")
    keys = list(
        dict.fromkeys(parse_id(getattr(each, "id", each)) for each in bounded(ids, "ids", MAX_RESOLVED))
    )
    if unknown := (resolution.versions or {}).keys() - keys:
        raise InvalidInput(f"A version is given for {format_id(min(unknown))!r}, which is not among the ids.")
    seconds(gap_s * len(keys), "The time that all would take at that rate")
    is_paced = gap_s > 0 and resolution.action != "retry" and not dry_run
    batch_size = min(max(int(0.1 / gap_s), 1), BATCH) if is_paced else BATCH
    done = Resolutions([], {})
    for offset in range(0, len(keys), batch_size):
        if is_paced and offset:
            time.sleep(batch_size * gap_s)
        batch = keys[offset : offset + batch_size]
        requests = [
            _checked_request(runtime, key, resolution, index * gap_s)
            for index, key in enumerate(batch, offset)
        ]
        for key, refusal in zip(batch, _commit(runtime, requests, dry_run=dry_run), strict=True):
            if refusal is None:
                done.resolved.append(format_id(key))
            else:
                done.refused[format_id(key)] = str(refusal)
    return done


def _checked_request(
    runtime: Runtime, key: EscalationKey, resolution: ResolutionInput, delay_s: float = 0
) -> _ResolveRequest:
    """Validates an operator's arguments for resolving one escalation, and builds the command.

    Whether the escalation allows the action is checked later, when the command is executed.
    """
    stream, escalation = key
    action = check_choice(resolution.action, "The action", get_args(Action))
    by, reason = (
        check_name(resolution.by, "by, the operator's name,"),
        check_text(resolution.reason, "reason"),
    )
    if not (by.strip() and reason.strip()):
        raise InvalidInput("by and reason must say who decides, and why. Both are kept in the log.")
    if resolution.result is not None and action != "complete":
        raise InvalidInput(f"A result goes with the action 'complete', not {action!r}.")
    version = check_expected_version((resolution.versions or {}).get(key, resolution.expected_version))
    command = ResolveEscalation(escalation, action, by, reason, None, version, delay_s)
    if stream.startswith(DECISION_PREFIX) and resolution.result is not None:
        command.result = arguments.choice(resolution.result, "The decision's choice")
    encode = partial(_result_to_store, runtime, resolution) if action == "complete" else None
    return _ResolveRequest(
        stream, command, runtime.requester.actor_for(by), resolution.despite_progress, encode
    )


def _result_to_store(runtime: Runtime, resolution: ResolutionInput, state: RunState, task: TaskState) -> Any:
    """Encodes the result that an operator has supplied for an escalated task.

    Even a large result is never moved to a file, because this runs in a transaction, which cannot write
    files.
    """
    plan, step = state.graph.plan, task.node.plan
    program = runtime.registry.program(plan.saga, plan.version)
    is_unchecked = not step.remote and (program is None or program.result_codec(task) is None)
    if resolution.is_result_omitted and is_unchecked and task.role in ("do", "fallback"):
        # Later steps would get null, and a stored result cannot be corrected.
        raise InvalidInput(
            f"Step {step.name!r} needs a result. Give --result (null is allowed), "
            "or give --app so that the step's type can be checked."
        )
    stored = _encode_result(runtime, resolution.result, state, task)
    if task.role != "prepare" and names_in(stored):
        raise InvalidInput(f"An operator's result cannot have the key {KEY!r}. Give the artifact's content.")
    return stored


def _encode_result(runtime: Runtime, result: Any, state: RunState, task: TaskState) -> Any:
    """Encodes the result that an operator has supplied for a step, so that later steps can decode it.

    It uses the step's return type if this application has the saga's code, and plain JSON otherwise.
    """
    plan, name = state.graph.plan, task.node.name
    program, what = runtime.registry.program(plan.saga, plan.version), f"The result of step {name!r}"
    if program is not None and (codec := program.result_codec(task)) is not None:
        if task.role in ("do", "fallback"):
            return codec.store(result, what, runtime.max_value_bytes)
        if task.role == "prepare" and isinstance(result, list):
            return [program.items[name].store(item, what, runtime.max_value_bytes) for item in result]
    return encode_untyped(result, what, runtime.max_value_bytes)


def _commit(
    runtime: Runtime, requests: list[_ResolveRequest], *, dry_run: bool
) -> list[OrchestratorError | None]:
    """Commits requests to resolve escalations. Returns, for each, the error that refused it or None.

    A request is retried if another transaction has locked its run.
    """
    outcomes: list[OrchestratorError | None] = [None] * len(requests)
    pending = list(range(len(requests)))

    def attempt() -> None:
        batch = [requests[index] for index in pending]
        streams = {request.stream for request in batch if request.stream.startswith(RUN_PREFIX)}
        job = partial(_resolve_batch, requests=batch, dry_run=dry_run)
        for index, outcome in zip(pending, runtime.engine.preload_and_commit(streams, job), strict=True):
            outcomes[index] = outcome
        pending[:] = [index for index in pending if isinstance(outcomes[index], Busy)]
        if pending:
            raise Busy(str(outcomes[pending[0]]))

    retry_while_locked(attempt)
    return outcomes


def _resolve_batch(
    transaction: Transaction, requests: Sequence[_ResolveRequest], *, dry_run: bool
) -> list[OrchestratorError | None]:
    """Resolves escalations in one transaction, and returns an error or None for each request.

    The error for a refused request or a locked run is not raised, so that the other requests still commit.
    """
    transaction.load(
        [request.stream for request in requests if request.stream.startswith(RUN_PREFIX)], lock=not dry_run
    )
    outcomes: list[OrchestratorError | None] = []
    # All versions are compared first, so that one resolution does not outdate the next one of the same run.
    for request in [_with_version_compared(transaction, each, dry_run) for each in requests]:
        resolve = _resolve_in_run if request.stream.startswith(RUN_PREFIX) else _resolve_in_decision
        try:
            resolve(transaction, request, dry_run)
            outcomes.append(None)
        except OrchestratorError as refusal:
            if isinstance(refusal, StoreError) and type(refusal) not in (Busy, Unreadable):
                raise
            outcomes.append(refusal)
    return outcomes


def _with_version_compared(
    transaction: Transaction, request: _ResolveRequest, dry_run: bool
) -> _ResolveRequest:
    """Compares the run's version with the one that the operator expects, ahead of resolving an escalation.

    If the check passes, the request is returned without its expected version, so it is not checked again.
    Otherwise the request is returned unchanged, and executing it will raise `Conflict`.
    """
    stream, expected = transaction.find(request.stream), request.command.expected_version
    if stream is None or expected is None:
        return request
    if not dry_run:
        # An overdue timeout takes effect before the resolution, and so before the version is compared.
        transaction.apply_run_timeout(stream, request.actor)
    if request.despite_progress:
        expected = version_despite_progress(transaction, stream, expected)
    if expected is None or expected == stream.state.version:
        return request._replace(command=replace(request.command, expected_version=None))
    return request


def _resolve_in_run(transaction: Transaction, request: _ResolveRequest, dry_run: bool) -> None:
    stream, command = transaction.get(request.stream, lock=not dry_run), request.command
    if request.encode_result is not None and (found := stream.state.escalations.get(command.escalation)):
        task, _ = found
        command = replace(command, result=request.encode_result(stream.state, task))
    if dry_run:
        decide(stream.state, command, transaction.now_us)
    else:
        transaction.execute(stream, command, request.actor)


def _resolve_in_decision(transaction: Transaction, request: _ResolveRequest, dry_run: bool) -> None:
    decision_id, command = request.stream.removeprefix(DECISION_PREFIX), request.command
    if dry_run:
        decision_rules.resolve(decision_queries.read_state(transaction.connection, decision_id), command)
    elif refusal := decision_writes.send(transaction, decision_id, command, request.actor):
        raise refusal
