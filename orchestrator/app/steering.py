"""Cancels a run, or signals it. `lenient` is the weaker check of a version that `engine.steering` has."""

from dataclasses import replace
from functools import partial
from typing import Any

from orchestrator import running
from orchestrator.app.arguments import name_or_none
from orchestrator.app.runtime import Runtime
from orchestrator.engine.apart import Apart
from orchestrator.engine.steering import despite_progress
from orchestrator.engine.transaction import Transaction
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.limits import check_name, check_text, version_or_none
from orchestrator.rules.commands import Cancel, Signal
from orchestrator.rules.lanes import brief
from orchestrator.saga.codec import plain
from orchestrator.store import sessions


def cancel(
    runtime: Runtime, run_id: str, reason: str, expected_version: int | None, *, lenient: bool = False
) -> None:
    command = Cancel(check_text(reason, "reason"), version_or_none(expected_version))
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
    command = Signal(name, stored, name_or_none(id, "A signal's id"), version_or_none(expected_version))
    actor, asked = name_or_none(by, "by") or runtime.actor, running.Asked([command.id, stored])
    stem = f"signal {brief(name)} to {brief(run_id)}"
    with running.requesting(stem, asked.now, lambda _: asked, in_session=session is not None) as request:
        if request is not None and request.is_done:
            return
        send = partial(_send, runtime, run_id, actor=actor, session=session, lenient=lenient)
        if request is None or command.id is not None or command.expected_version is not None:
            send(replace(command, id=command.id or (request and request.token)))
        else:
            with request.sparing_own():
                send(replace(command, id=request.token))


def _send(
    runtime: Runtime, run_id: str, command: Cancel | Signal, actor: str, session: object, *, lenient: bool
) -> None:
    def job(transaction: Transaction) -> set[str]:
        stream, seen = transaction.get(RUN_PREFIX + run_id), command.expected_version
        expected = despite_progress(transaction, stream, seen) if lenient else seen
        transaction.execute(stream, replace(command, expected_version=expected), actor)
        return transaction.offered

    if session is None:
        runtime.engine.commit(job)
    else:
        lanes = Apart(runtime.engine, session, None, actor).commit_patiently(job)
        sessions.after_commit(session, runtime.announce, lanes)
