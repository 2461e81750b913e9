"""Plays those whom a run may wait for: the senders of signals, outside agents, and the person on call."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from orchestrator.engine.taking import Grant
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import InvalidInput, shown
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.limits import bounded, check_name
from orchestrator.observing.redaction import Redactor
from orchestrator.rules.commands import Command, Complete, Fail, Resolve, Signal
from orchestrator.rules.state import RunState
from orchestrator.saga.codec import plain
from orchestrator.testing.blaming import Blame
from orchestrator.testing.executing import Outcome, injected
from orchestrator.testing.faults import Kind
from orchestrator.workers.failures import failure_of

Signals = Mapping[str, Any] | Iterable[tuple[str, Any]]

_MAX_RETRIES = 3
_PERSON = "a person"


class Script(NamedTuple):
    """What outsiders say. With `to_each`, every task that waits for a signal gets it; else each goes once."""

    signals: list[tuple[str, Any]]
    to_each: bool
    results: dict[str, Any]


def script_of(signals: Signals | None, remote: Mapping[str, Any] | None, max_bytes: int) -> Script:
    given: Any = signals.items() if isinstance(signals, Mapping) else signals or ()
    pairs: list[Any] = list(bounded(given, "signals")) if isinstance(given, Iterable) else [None]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise InvalidInput(
            f"signals must map names to payloads, or list (name, payload) pairs, not {shown(signals)}."
        )
    if not isinstance(remote, Mapping | None):
        raise InvalidInput(
            f"remote must map the names of remote steps to their results, not {shown(remote)}."
        )
    return Script(
        [
            (
                check_name(name, "A signal's name"),
                plain(payload, f"The payload of signal {name!r}", max_bytes),
            )
            for name, payload in pairs
        ],
        isinstance(signals, Mapping),
        {
            name: plain(result, f"The result of step {name!r}", max_bytes)
            for name, result in (remote or {}).items()
        },
    )


class Outsiders:
    def __init__(self, script: Script) -> None:
        self.signalled: set[str] = set()
        self.has_retried = False
        self._script = script
        self._unsent = list(script.signals)
        self._told: set[tuple[str, int, str]] = set()
        self._retries: dict[tuple[str, int], int] = {}

    def agent(self, grant: Grant, fault: Kind | None) -> Outcome:
        task = grant.task
        if fault in (None, "cancel"):
            result = self._script.results.get(task.node.name) if task.role == "do" else None
            return Outcome(Complete(task.id, grant.fence, result))
        error = failure_of(injected(fault), Redactor(), trace=False)
        return Outcome(Fail(task.id, grant.fence, error, hopeless=True), was_injected=True)

    def signal(self, state: RunState) -> Signal | None:
        for name, payload in self._unsent:
            for task in state.listeners.get(name, ()):
                if not self._script.to_each:
                    self._unsent.remove((name, payload))
                elif (state.id, task.id, name) in self._told:
                    continue
                self._told.add((state.id, task.id, name))
                self.signalled.add(name)
                return Signal(name, payload)
        return None

    def retry(self, state: RunState, blame: Blame) -> Resolve | None:
        """Only what an injected fault has sent to a person. Other escalations are the saga's own."""
        for version, (task, _) in state.escalations.items():
            tries = self._retries.get((state.id, task.id), 0)
            if tries < _MAX_RETRIES and not blame.is_own(state, task):
                self._retries[state.id, task.id], self.has_retried = tries + 1, True
                delay = task.action.breaker.recovery_timeout if task.action.breaker else 0
                return Resolve(version, "retry", _PERSON, "the fault has passed", delay=delay)
        return None


def sending(run_id: str, command: Command) -> partial[None]:
    return partial(_send, RUN_PREFIX + run_id, command)


def _send(stream_id: str, command: Command, transaction: Transaction) -> None:
    transaction.execute(transaction.get(stream_id), command, _PERSON)
