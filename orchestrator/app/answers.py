"""A person's answers to escalations, checked and committed, singly or in bulk."""

import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

from orchestrator.app.runtime import Runtime
from orchestrator.coordination import arguments
from orchestrator.durations import seconds, spacing
from orchestrator.engine import resolving
from orchestrator.engine.patience import patiently
from orchestrator.engine.resolving import Answer
from orchestrator.errors import InvalidInput, NotFound, OrchestratorError, shown
from orchestrator.events.envelope import DECISION_PREFIX, RUN_PREFIX
from orchestrator.events.references import KEY, names_in
from orchestrator.events.types import Action
from orchestrator.limits import (
    MAX_COUNT,
    MAX_RESOLVED,
    bounded,
    check_choice,
    check_name,
    check_text,
    version_or_none,
)
from orchestrator.projections.inbox import Place
from orchestrator.rules.commands import Resolve
from orchestrator.rules.state import RunState, Task
from orchestrator.saga.codec import plain
from orchestrator.store.database import Busy

BATCH = 250
_ID = re.compile(r"(.+)@(d?)([0-9]{1,10})", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Resolutions:
    """What `resolve_many` did: the ids that it `resolved`, and for each of the others why not."""

    resolved: list[str]
    refused: dict[str, str]


@dataclass(frozen=True, slots=True)
class Verdict:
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


def resolve_one(runtime: Runtime, escalation_id: str, verdict: Verdict) -> None:
    answer = _answer(runtime, place_of(escalation_id), verdict)
    if refusal := _commit(runtime, [answer], dry_run=False)[0]:
        raise refusal


def resolve_many(
    runtime: Runtime, ids: Iterable[object], verdict: Verdict, rate: object, *, dry_run: bool
) -> Resolutions:
    """A retry carries its own delay. For other actions, `rate` paces this call."""
    if isinstance(ids, str) or not isinstance(ids, Iterable):
        raise InvalidInput(f"ids must be a list of escalations' ids, not {type(ids).__name__}.")
    _answer(runtime, ("", 0), verdict)
    gap_s = 0 if rate is None else spacing(rate, "rate")
    places = list(
        dict.fromkeys(place_of(getattr(each, "id", each)) for each in bounded(ids, "ids", MAX_RESOLVED))
    )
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


def _answer(runtime: Runtime, place: Place, verdict: Verdict, delay: float = 0) -> Answer:
    action = check_choice(verdict.action, "The action", get_args(Action))
    by, reason = check_name(verdict.by, "by, the person's name,"), check_text(verdict.reason, "reason")
    if not (by.strip() and reason.strip()):
        raise InvalidInput("by and reason must say who decides, and why. Both are kept in the log.")
    if verdict.result is not None and action != "complete":
        raise InvalidInput(f"A result goes with the action 'complete', not {action!r}.")
    version = version_or_none((verdict.versions or {}).get(place, verdict.expected_version))
    command = Resolve(place[1], action, by, reason, None, version, delay)
    if place[0].startswith(DECISION_PREFIX) and verdict.result is not None:
        command.result = arguments.choice(verdict.result, "The decision's choice")
    encode = partial(_recordable, runtime, verdict.result) if action == "complete" else None
    return Answer(place[0], command, runtime.author.sign(by), verdict.lenient, encode)


def _recordable(runtime: Runtime, result: Any, state: RunState, task: Task) -> Any:
    """It goes into the log whatever its size, since no file can be written in a transaction."""
    stored = _encode(runtime, result, state, task)
    if task.role != "prepare" and names_in(stored):
        raise InvalidInput(f"A person's result cannot have the key {KEY!r}. Give the artifact's content.")
    return stored


def _encode(runtime: Runtime, result: Any, state: RunState, task: Task) -> Any:
    """By the step's type if this application has its code, so that later steps can read it."""
    plan, name = state.graph.plan, task.node.name
    program, what = runtime.registry.program(plan.saga, plan.version), f"The result of step {name!r}"
    if program is not None and name in program.results:
        if task.role in ("do", "fallback"):
            return program.results[name].store(result, what, runtime.max_value_bytes)
        if task.role == "prepare" and isinstance(result, list):
            return [program.items[name].store(item, what, runtime.max_value_bytes) for item in result]
    return plain(result, what, runtime.max_value_bytes)


def _commit(runtime: Runtime, answers: list[Answer], *, dry_run: bool) -> list[OrchestratorError | None]:
    """Those whose runs another transaction holds are tried again, without the rest."""
    outcomes: list[OrchestratorError | None] = [None] * len(answers)
    left = list(range(len(answers)))

    def attempt() -> None:
        job = partial(resolving.resolve, answers=[answers[index] for index in left], dry_run=dry_run)
        streams = {answers[index].stream for index in left if answers[index].stream.startswith(RUN_PREFIX)}
        for index, outcome in zip(left, runtime.engine.commit_on(streams, job), strict=True):
            outcomes[index] = outcome
        left[:] = [index for index in left if isinstance(outcomes[index], Busy)]
        if left:
            raise Busy(str(outcomes[left[0]]))

    patiently(attempt)
    return outcomes
