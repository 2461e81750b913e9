"""What went wrong with a task, in sentences, with what the log knows of why."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import NamedTuple

from orchestrator.durations import in_words, micros, to_datetime
from orchestrator.events import types as events
from orchestrator.events.envelope import BREAKER_PREFIX, WORKER_PREFIX, Record
from orchestrator.events.types import Payload
from orchestrator.limits import storable
from orchestrator.projections.waiting import moment
from orchestrator.rules.naming import name_of
from orchestrator.rules.people import WHY
from orchestrator.rules.state import RunState
from orchestrator.store import scans
from orchestrator.store.connection import Connection
from orchestrator.store.database import Database
from orchestrator.wording import capital, signed

_MAX_QUOTED = 400
_THEN = {
    "skip": " Its policy is to be skipped.",
    "fallback": " Its policy is for a fallback to stand in.",
    "stop": " The run had turned back already.",
}
_ANSWERS = {
    "retry": "gave {} a fresh set of attempts",
    "complete": "declared {} done",
    "skip": "had the run go on without {}",
    "compensate": "gave up on {}, and had the run undone",
    "abandon": "gave up on {}, and ended the run as it stood",
}


@dataclass(frozen=True, slots=True)
class Cause:
    """One link in an explanation. `stream` and `version` name the event that it rests on."""

    at: datetime
    stream: str
    version: int
    text: str


class Incident(NamedTuple):
    """With its task's latest claim then."""

    record: Record
    event: events.TaskEvent
    claim: tuple[Record, events.TaskClaimed] | None


def is_incident(event: Payload) -> bool:
    if isinstance(event, events.WaitEnded):
        return event.outcome in ("timed_out", "failed")
    return isinstance(
        event,
        events.TaskFailed
        | events.LeaseExpired
        | events.TaskEscalated
        | events.EscalationResolved
        | events.LateResult
        | events.LateEnding
        | events.ResultDisputed,
    )


def cause(record: Record, text: str) -> Cause:
    return Cause(to_datetime(record.at_us), record.stream, record.version, text)


def quoted(text: object) -> str:
    """Cut short, and ended as a sentence."""
    cut = storable(str(text), _MAX_QUOTED)
    return cut if cut.endswith((".", "!", "?")) else f"{cut}."


def told(database: Database, state: RunState, incident: Incident) -> Iterator[Cause]:
    """The event, and then what lies behind it."""
    record, event, claim = incident
    name, attempt = name_of(event), claim[1].attempt if claim else 0
    match event:
        case events.TaskFailed():
            yield cause(record, _failure(event, claim[1] if claim else None) + _THEN.get(event.then, ""))
            if event.fault == "breaker" and (breaker := state.tasks[event.task].action.breaker):
                yield from database.read(partial(_opening, breaker.name, record.at_us))
        case events.LeaseExpired() if claim:
            yield cause(
                record,
                f"The lease on attempt {attempt} of {name} expired, unrenewed by worker {event.worker!r}.",
            )
            yield database.read(partial(_fate, *claim, record))
        case events.TaskEscalated():
            yield cause(record, f"{capital(name)} went to a person. {WHY[event.why]}")
        case events.EscalationResolved():
            by = signed(event.by, record.actor)
            yield cause(record, f"{by} {_ANSWERS[event.action].format(name)}: {quoted(event.reason)}")
        case events.LateResult():
            yield cause(
                record,
                f"{record.actor!r} gave a result for {name} after it had lost its claim.",
            )
        case events.LateEnding():
            yield cause(record, f"{record.actor!r} went on with {name} after it had lost its claim.")
        case events.ResultDisputed():
            yield cause(record, f"A late result of {name} differs from the recorded one.")
        case events.WaitEnded(outcome="failed"):
            yield cause(
                record, f"{capital(name)} waited for child run {event.child!r}, which did not complete."
            )
        case events.WaitEnded():
            yield cause(record, f"The wait {event.name!r} of {name} timed out.")


def _failure(event: events.TaskFailed, claim: events.TaskClaimed | None) -> str:
    name = name_of(event)
    if not event.fence or claim is None:
        return f"{capital(name)} was not tried: {quoted(event.error)}"
    if event.revoked and event.fault == "other":
        return f"{capital(name)} had no attempt left."
    how = "failed" if event.fault == "error" else "failed for good"
    last = ", its last," if event.then not in ("retry", "stop") and event.fault == "error" else ""
    return f"Attempt {event.attempt} of {name}{last} {how} on worker {claim.worker!r}: {quoted(event.error)}"


def _opening(breaker: str, at_us: int, connection: Connection) -> list[Cause]:
    found: list[Cause] = []
    for record in scans.of_stream(connection, BREAKER_PREFIX + breaker):
        if record.type == "BreakerOpened" and record.at_us <= at_us:
            found = [cause(record, f"Breaker {breaker!r} opened, after too many failures in a row.")]
    return found


def _fate(record: Record, claim: events.TaskClaimed, expiry: Record, connection: Connection) -> Cause:
    """Of the worker, between its claim and about when that expired."""
    who, until_us = f"Worker {claim.worker!r}", expiry.at_us + micros(claim.lease)
    life = [
        each
        for each in scans.of_stream(connection, WORKER_PREFIX + claim.worker)
        if each.position > record.position
    ]
    for index, each in enumerate(life):
        if each.type == "WorkerDied" and each.at_us <= until_us:
            back = next(
                (
                    f" It was heard from again at {moment(later.at_us)}."
                    for later in life[index + 1 : index + 2]
                ),
                "",
            )
            return cause(each, f"{who} died or lost touch, and was found silent.{back}")
        if each.type in ("WorkerStopped", "WorkerJoined") and each.position < expiry.position:
            did = "stopped" if each.type == "WorkerStopped" else "was restarted"
            return cause(each, f"{who} {did} while it held the claim.")
    return cause(
        record, f"{who} took a lease of {in_words(claim.lease)}, and died, hung or gave no heartbeat for it."
    )
