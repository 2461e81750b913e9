"""Starts many runs again, each at most once however often that is asked for.

MERGED: Cancels a run, or signals it. `lenient` is the weaker check of a version that `engine.steering` has.

MERGED: A weaker check of a command's version, for a run that moves too fast for anyone to catch its latest.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from orchestrator import current_attempt
from orchestrator.app import start
from orchestrator.app.arguments import name_or_none
from orchestrator.app.runtime import Runtime
from orchestrator.app.start import PreparedStarts
from orchestrator.engine.cache import Stream
from orchestrator.engine.external_transaction import ExternalTransaction
from orchestrator.engine.transaction import Transaction
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.limits import check_name, check_text, version_or_none
from orchestrator.queries import runs
from orchestrator.rules.commands import CancelRun, SignalRun
from orchestrator.rules.lanes import brief
from orchestrator.saga.codec import plain
from orchestrator.store import caller_session, log

# All that a person can do to a run, and what changes what there is to do.
_TURNS = ["UndoStarted", "EscalationResolved", "SignalReceived", "RunAbandoned", "RunEnded", "RunSnapshot"]


def despite_progress(transaction: Transaction, stream: Stream, seen: int | None) -> int | None:
    """The version to expect: none, if only tasks have moved on since `seen`."""
    if seen is None or seen > stream.state.version:
        return seen
    transaction.flush()
    return seen if log.has_any(transaction.connection, stream.id, seen, _TURNS) else None


def cancel(
    runtime: Runtime, run_id: str, reason: str, expected_version: int | None, *, lenient: bool = False
) -> None:
    command = CancelRun(check_text(reason, "reason"), version_or_none(expected_version))
    _send(runtime, run_id, command, runtime.actor, None, lenient=lenient)


def signal(
    runtime: Runtime,
    run_id: str,
    name: str,
    payload: Any,
    id: str | None,
    expected_version: int | None,
    *,
    by: str | None = None,
    session: object = None,
    lenient: bool = False,
) -> None:
    name = check_name(name, "A signal's name")
    stored = plain(payload, f"The payload of signal {name!r}", runtime.max_value_bytes)
    command = SignalRun(name, stored, name_or_none(id, "A signal's id"), version_or_none(expected_version))
    actor, asked = (
        name_or_none(by, "by") or runtime.actor,
        current_attempt.CallArguments([command.id, stored]),
    )
    stem = f"signal {brief(name)} to {brief(run_id)}"
    with current_attempt.requesting(
        stem, asked.now, lambda _: asked, in_session=session is not None
    ) as request:
        if request is not None and request.is_done:
            return
        send = partial(_send, runtime, run_id, actor=actor, session=session, lenient=lenient)
        if request is None or command.id is not None or command.expected_version is not None:
            send(replace(command, id=command.id or (request and request.token)))
        else:
            with request.sparing_own():
                send(replace(command, id=request.token))


def _send(
    runtime: Runtime,
    run_id: str,
    command: CancelRun | SignalRun,
    actor: str,
    session: object,
    *,
    lenient: bool,
) -> None:
    def job(transaction: Transaction) -> set[str]:
        stream, seen = transaction.get(RUN_PREFIX + run_id), command.expected_version
        expected = despite_progress(transaction, stream, seen) if lenient else seen
        transaction.execute(stream, replace(command, expected_version=expected), actor)
        return transaction.offered

    if session is None:
        runtime.engine.commit(job)
    else:
        lanes = ExternalTransaction(runtime.engine, session, None, actor).commit_patiently(job)
        caller_session.after_commit(session, runtime.announce, lanes)


def prepare(runtime: Runtime, ids: Sequence[str]) -> dict[str, PreparedStarts]:
    """By the id of the run that each repeats.

    It leaves out a run that has been rerun, and one that is itself a rerun and is open or has completed.
    """
    passed_over = runtime.read(lambda connection, _: runs.already_rerun(connection, ids))
    return {run: start.again(runtime, run, once=True) for run in ids if run not in passed_over}
