"""The inbox: work that has run out of options, with a report on each.

MERGED: A person's answers to escalations, checked and committed, singly or in bulk.

MERGED: Answers a batch of escalations in one transaction. A refusal of one leaves the others alone.
"""

import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, get_args

from orchestrator.aio import awaitable
from orchestrator.app.arguments import name_or_none
from orchestrator.app.run_commands import despite_progress
from orchestrator.app.runtime import Runtime
from orchestrator.coordination import arguments
from orchestrator.coordination.decisions import queries as decision_queries
from orchestrator.coordination.decisions import rules as decision_rules
from orchestrator.coordination.decisions import writes as decision_writes
from orchestrator.coordination.decisions.handle import close_overdue
from orchestrator.coordination.decisions.status import explain
from orchestrator.durations import seconds, spacing, to_datetime
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import InvalidInput, NotFound, OrchestratorError, StoreError, shown
from orchestrator.events.artifacts import KEY, names_in
from orchestrator.events.catalog import Unreadable
from orchestrator.events.envelope import DECISION_PREFIX, RUN_PREFIX
from orchestrator.events.types import Action
from orchestrator.history.escalation_report import Report, ReportBuilder, of_decision
from orchestrator.limits import (
    MAX_COUNT,
    MAX_PAGE,
    MAX_RESOLVED,
    bounded,
    check_choice,
    check_int,
    check_labels,
    check_name,
    check_text,
    version_or_none,
)
from orchestrator.queries import escalations, runs
from orchestrator.queries.escalations import EscalationFilter, Place
from orchestrator.queries.plans import Plans
from orchestrator.rules.commands import ResolveEscalation
from orchestrator.rules.decide import decide
from orchestrator.rules.state import RunState, TaskState
from orchestrator.saga.codec import plain
from orchestrator.store.connection import Connection
from orchestrator.store.database import Busy, retry_while_locked


class ResolveRequest(NamedTuple):
    """`stream` is a run's or a decision's. `encode` gives the result to store for a task, if it takes one.

    `lenient`: see `steering`.
    """

    stream: str
    command: ResolveEscalation
    actor: str
    lenient: bool
    encode: Callable[[RunState, TaskState], Any] | None = None


def resolve(
    transaction: Transaction, answers: Sequence[ResolveRequest], *, dry_run: bool
) -> list[OrchestratorError | None]:
    """For each, why it was refused, or that it is `Busy`. Nothing is raised, so the rest commit."""
    transaction.load(
        [each.stream for each in answers if each.stream.startswith(RUN_PREFIX)], lock=not dry_run
    )
    outcomes: list[OrchestratorError | None] = []
    for answer in [_against_now(transaction, each, dry_run) for each in answers]:
        try:
            (_resolve if answer.stream.startswith(RUN_PREFIX) else _decide)(transaction, answer, dry_run)
            outcomes.append(None)
        except OrchestratorError as refusal:
            if isinstance(refusal, StoreError) and type(refusal) not in (Busy, Unreadable):
                raise
            outcomes.append(refusal)
    return outcomes


def _against_now(transaction: Transaction, answer: ResolveRequest, dry_run: bool) -> ResolveRequest:
    """Versions are compared before any answer is taken, so that one does not outdate the next of its run."""
    stream, seen = transaction.find(answer.stream), answer.command.expected_version
    if stream is None or seen is None:
        return answer
    if not dry_run:
        # A timeout that is overdue comes before the answer, and so before its version is compared.
        transaction.catch_up(stream, answer.actor)
    if answer.lenient:
        seen = despite_progress(transaction, stream, seen)
    if seen is None or seen == stream.state.version:
        return answer._replace(command=replace(answer.command, expected_version=None))
    return answer


def _resolve(transaction: Transaction, answer: ResolveRequest, dry_run: bool) -> None:
    stream, command = transaction.get(answer.stream, lock=not dry_run), answer.command
    if answer.encode is not None and (found := stream.state.escalations.get(command.escalation)):
        command = replace(command, result=answer.encode(stream.state, found[0]))
    if dry_run:
        decide(stream.state, command, transaction.now_us)
    else:
        transaction.execute(stream, command, answer.actor)


def _decide(transaction: Transaction, answer: ResolveRequest, dry_run: bool) -> None:
    decision_id, command = answer.stream.removeprefix(DECISION_PREFIX), answer.command
    if dry_run:
        decision_rules.resolve(decision_queries.fold(transaction.connection, decision_id), command)
    elif refusal := decision_writes.send(transaction, decision_id, command, answer.actor):
        raise refusal


BATCH = 250
_ID = re.compile(r"(.+)@(d?)([0-9]{1,10})", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Resolutions:
    """What `resolve_many` did: the ids that it `resolved`, and for each of the others why not."""

    resolved: list[str]
    refused: dict[str, str]


@dataclass(frozen=True, slots=True)
class ResolutionInput:
    """What a person says, before it is checked."""

    action: str
    by: str
    reason: str
    result: Any = None
    expected_version: int | None = None
    lenient: bool = False
    # In bulk: by escalation, the version that it was read at.
    versions: Mapping[Place, int] | None = None


def id_of(place: Place) -> str:
    """A decision may have the id of a run, so its escalation's number has a `d` in front."""
    kind, _, name = place[0].partition(":")
    return f"{name}@{'' if kind == 'run' else 'd'}{place[1]}"


def place_of(escalation_id: object) -> Place:
    match = _ID.fullmatch(escalation_id) if isinstance(escalation_id, str) else None
    if match is None or int(match[3]) > MAX_COUNT:
        raise NotFound(
            f"{shown(escalation_id)} is not an escalation's id, which is a run's id, an @ and a number."
        )
    name = check_name(match[1], "The run in an escalation's id")
    return (DECISION_PREFIX if match[2] else RUN_PREFIX) + name, int(match[3])


def versions_by_place(versions: Mapping[str, int] | None) -> dict[Place, int]:
    if not isinstance(versions, Mapping | None):
        raise InvalidInput(
            f"expected_versions must be a mapping of escalations' ids to versions, not {shown(versions)}."
        )
    return {place_of(escalation_id): version for escalation_id, version in (versions or {}).items()}


def resolve_one(runtime: Runtime, escalation_id: str, verdict: ResolutionInput) -> None:
    answer = _answer(runtime, place_of(escalation_id), verdict)
    if refusal := _commit(runtime, [answer], dry_run=False)[0]:
        raise refusal


def resolve_many(
    runtime: Runtime, ids: Iterable[object], verdict: ResolutionInput, rate: object, *, dry_run: bool
) -> Resolutions:
    """A retry carries its own delay. For other actions, `rate` paces this call."""
    if isinstance(ids, str) or not isinstance(ids, Iterable):
        raise InvalidInput(f"ids must be a list of escalations' ids, not {type(ids).__name__}.")
    _answer(runtime, ("", 0), verdict)
    gap_s = 0 if rate is None else spacing(rate, "rate")
    places = list(
        dict.fromkeys(place_of(getattr(each, "id", each)) for each in bounded(ids, "ids", MAX_RESOLVED))
    )
    if unknown := (verdict.versions or {}).keys() - places:
        raise InvalidInput(f"A version is given for {id_of(min(unknown))!r}, which is not among the ids.")
    seconds(gap_s * len(places), "The time that all would take at that rate")
    paced = gap_s > 0 and verdict.action != "retry" and not dry_run
    size = min(max(int(0.1 / gap_s), 1), BATCH) if paced else BATCH
    done = Resolutions([], {})
    for offset in range(0, len(places), size):
        if paced and offset:
            time.sleep(size * gap_s)
        batch = places[offset : offset + size]
        answers = [_answer(runtime, place, verdict, turn * gap_s) for turn, place in enumerate(batch, offset)]
        for place, refusal in zip(batch, _commit(runtime, answers, dry_run=dry_run), strict=True):
            if refusal is None:
                done.resolved.append(id_of(place))
            else:
                done.refused[id_of(place)] = str(refusal)
    return done


def _answer(runtime: Runtime, place: Place, verdict: ResolutionInput, delay: float = 0) -> ResolveRequest:
    action = check_choice(verdict.action, "The action", get_args(Action))
    by, reason = check_name(verdict.by, "by, the person's name,"), check_text(verdict.reason, "reason")
    if not (by.strip() and reason.strip()):
        raise InvalidInput("by and reason must say who decides, and why. Both are kept in the log.")
    if verdict.result is not None and action != "complete":
        raise InvalidInput(f"A result goes with the action 'complete', not {action!r}.")
    version = version_or_none((verdict.versions or {}).get(place, verdict.expected_version))
    command = ResolveEscalation(place[1], action, by, reason, None, version, delay)
    if place[0].startswith(DECISION_PREFIX) and verdict.result is not None:
        command.result = arguments.choice(verdict.result, "The decision's choice")
    encode = partial(_recordable, runtime, verdict.result) if action == "complete" else None
    return ResolveRequest(place[0], command, runtime.author.sign(by), verdict.lenient, encode)


def _recordable(runtime: Runtime, result: Any, state: RunState, task: TaskState) -> Any:
    """It goes into the log whatever its size, since no file can be written in a transaction."""
    stored = _encode(runtime, result, state, task)
    if task.role != "prepare" and names_in(stored):
        raise InvalidInput(f"A person's result cannot have the key {KEY!r}. Give the artifact's content.")
    return stored


def _encode(runtime: Runtime, result: Any, state: RunState, task: TaskState) -> Any:
    """By the step's type if this application has its code, so that later steps can read it."""
    plan, name = state.graph.plan, task.node.name
    program, what = runtime.registry.program(plan.saga, plan.version), f"The result of step {name!r}"
    if program is not None and name in program.results:
        if task.role in ("do", "fallback"):
            return program.results[name].store(result, what, runtime.max_value_bytes)
        if task.role == "prepare" and isinstance(result, list):
            return [program.items[name].store(item, what, runtime.max_value_bytes) for item in result]
    return plain(result, what, runtime.max_value_bytes)


def _commit(
    runtime: Runtime, answers: list[ResolveRequest], *, dry_run: bool
) -> list[OrchestratorError | None]:
    """Those whose runs another transaction holds are tried again, without the rest."""
    outcomes: list[OrchestratorError | None] = [None] * len(answers)
    left = list(range(len(answers)))

    def attempt() -> None:
        job = partial(resolve, answers=[answers[index] for index in left], dry_run=dry_run)
        streams = {answers[index].stream for index in left if answers[index].stream.startswith(RUN_PREFIX)}
        for index, outcome in zip(left, runtime.engine.commit_on(streams, job), strict=True):
            outcomes[index] = outcome
        left[:] = [index for index in left if isinstance(outcomes[index], Busy)]
        if left:
            raise Busy(str(outcomes[left[0]]))

    retry_while_locked(attempt)
    return outcomes


@dataclass(frozen=True, slots=True)
class Escalation:
    """Work that waits for a person, as it was when it was read.

    `version` is its run's or its decision's then, for `expected_version`. A decision has the `run_id`, `saga`
    and `step` that opened it, if a step did.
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
        """`retry`, `complete` with `result`, `skip`, `compensate` or `abandon`, in the name of `by`."""
        resolve_one(
            self._runtime,
            self.id,
            ResolutionInput(action, by, reason, result, expected_version, despite_progress),
        )

    aresolve = awaitable(resolve)


def inbox_filter(
    saga: object, step: object, labels: object, error_type: object, after: object, limit: int
) -> EscalationFilter:
    return EscalationFilter(
        saga=name_or_none(saga, "saga"),
        step=name_or_none(step, "step"),
        labels=check_labels(labels),
        error_type=name_or_none(error_type, "error_type"),
        after=None if after is None else place_of(after),
        limit=check_int(limit, "limit", 0, MAX_PAGE),
    )


def listed(runtime: Runtime, wanted: EscalationFilter) -> list[Escalation]:
    def read(connection: Connection, plans: Plans) -> list[Escalation]:
        places, found = escalations.search(connection, wanted), dict[Place, Escalation]()
        versions: dict[str, list[int]] = {}
        for stream, version in places:
            versions.setdefault(stream, []).append(version)
        for stream in versions:
            try:
                if stream.startswith(DECISION_PREFIX):
                    found[stream, versions[stream][0]] = _of_decision(runtime, connection, plans, stream)
                else:
                    dossier = ReportBuilder(connection, plans, stream)
                    found |= {(stream, each): _of_task(runtime, dossier, each) for each in versions[stream]}
            except Unreadable as fault:
                runtime.engine.memory.complain(f"{fault} Its escalations are left out.")
        return [found[place] for place in places if place in found]

    close_overdue(runtime.author)
    return runtime.read(read)


def _of_task(runtime: Runtime, dossier: ReportBuilder, version: int) -> Escalation:
    state = dossier.state
    place, since_us = (RUN_PREFIX + state.id, version), state.escalations[version][0].due_us or 0
    return _escalation(runtime, place, since_us, state.version, dossier.report(version), None)


def _of_decision(runtime: Runtime, connection: Connection, plans: Plans, stream: str) -> Escalation:
    state, remarks = explain(connection, stream.removeprefix(DECISION_PREFIX))
    opener = runs.of_streams(connection, plans, [RUN_PREFIX + state.opening.run] if state.opening.run else [])
    report = of_decision(state, remarks, next(iter(opener), None))
    return _escalation(
        runtime, (stream, state.escalation or 0), state.since_us, state.version, report, state.id
    )


def _escalation(
    runtime: Runtime, place: Place, since_us: int, version: int, report: Report, decision_id: str | None
) -> Escalation:
    where = report["run_id"], decision_id, report["saga"], report["step"]
    return Escalation(id_of(place), *where, to_datetime(since_us), version, report, runtime)
