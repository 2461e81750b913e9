"""What an outside agent can do with a claim that it holds."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic_core import to_json

from orchestrator.app.runtime import Runtime
from orchestrator.coordination import arguments
from orchestrator.engine import outside
from orchestrator.engine.runs import replayed
from orchestrator.errors import LeaseLost, shown
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.types import Failure
from orchestrator.limits import storable
from orchestrator.observing import tracing
from orchestrator.rules.commands import Complete, Expire, Fail, Release, Report
from orchestrator.rules.state import RunState, Task
from orchestrator.saga import faults
from orchestrator.saga.codec import ANY_JSON
from orchestrator.sizes import is_printable
from orchestrator.store.database import LOCK_WAIT_S
from orchestrator.twins import awaitable
from orchestrator.workers.failures import failure_of
from orchestrator.workers.settings import Settings


class Hold(NamedTuple):
    """What a TaskClaimed says, with its stream, its time and its actor."""

    stream: str
    task: int
    step: str
    fence: int
    attempt: int
    since_us: int
    actor: str


class Held:
    def __init__(self, runtime: Runtime, agent: Settings, hold: Hold) -> None:
        self.run_id = hold.stream.removeprefix(RUN_PREFIX)
        self.step = hold.step
        self.attempt = hold.attempt
        self.fence = hold.fence
        self.cancelled = False
        self._runtime = runtime
        self._agent = agent
        self._hold = hold
        self._patience_s: float = LOCK_WAIT_S
        self._actor = runtime.author.sign(agent.name)

    def heartbeat(self) -> None:
        """Renew the lease from now, and bring `cancelled` up to date."""
        stream, claim = self._hold.stream, Expire(self._hold.task, self.fence)
        heartbeat, lease_s = self._agent.heartbeat("working", []), self._agent.lease_s
        outcome = self._runtime.engine.commit(
            lambda transaction: outside.renew(transaction, stream, claim, heartbeat, lease_s, self._actor),
            self._patience_s,
        )
        self.cancelled = bool(outcome)
        if isinstance(outcome, LeaseLost):
            raise outcome

    def complete(self, result: Any = None, *, expect: Mapping[str, int] | None = None) -> None:
        """Record the task's result.

        `expect` has the versions of the facts that were read. A `Conflict` has those as they are, by key.
        After that, or a result that cannot be stored, the claim is still held.
        """
        host, what = self._runtime.host, f"The result of step {self.step!r}"
        self._complete(ANY_JSON.encode(result, what, host.max_result_bytes, "max_result_bytes"), expect)

    def fail(self, message: str | BaseException, permanent: bool = False) -> None:
        """Fail this attempt. The task is tried again by its policy, unless the failure is `permanent`."""
        redactor = self._runtime.host.redactor
        if isinstance(message, BaseException):
            error = failure_of(message, redactor, trace=False)
        else:
            text = redactor.text(
                str(message) if isinstance(message, str) or is_printable(message) else shown(message)
            )
            error = Failure(type="Permanent" if permanent else "Error", message=storable(text))
        self._report(Fail(self._hold.task, self.fence, error, permanent=permanent))

    def release(self) -> None:
        """Hand the task back unstarted. That uses no attempt, and leaves nothing to undo."""
        self._report(Release(self._hold.task, self.fence))

    aheartbeat = awaitable(heartbeat)
    acomplete = awaitable(complete)
    afail = awaitable(fail)
    arelease = awaitable(release)

    def _complete_parsed(self, result: Any, expect: Mapping[str, int] | None) -> None:
        """Records a result that was parsed from JSON, without the two copies that check a Python value."""
        text = to_json(result)
        # A number such as 1e999 is parsed as infinite.
        if len(text) > self._runtime.host.max_result_bytes or b"Infinity" in text:
            return self.complete(result, expect=expect)
        faults.check_depth(result, text, f"The result of step {self.step!r}")
        return self._complete(result, expect)

    def _complete(self, encoded: Any, expect: Mapping[str, int] | None) -> None:
        versions = None if expect is None else arguments.versions(expect)
        stored = self._runtime.host.storage.artifacts.stow(encoded)
        took_us = max(self._runtime.database.now_us() - self._hold.since_us, 0)
        with self._runtime.author.decoding_conflicts():
            self._report(Complete(self._hold.task, self.fence, stored, took_us=took_us, expect=versions))

    def _task(self) -> tuple[RunState, Task]:
        sources = self._runtime.sources
        state = replayed(sources.graphs, sources.history(self._hold.stream)).state
        return state, state.tasks[self._hold.task]

    def _escalate(self, error: Exception) -> None:
        """What the task needs is not there, and an undo would need it too."""
        failure = failure_of(error, self._runtime.host.redactor, trace=False)
        self._report(Fail(self._hold.task, self.fence, failure, escalate=True))

    def _report(self, command: Report) -> None:
        hold = self._hold
        state, is_news, refusal = self._runtime.engine.commit(
            lambda transaction: outside.report(transaction, hold.stream, command, self._actor),
            self._patience_s,
        )
        if is_news and not isinstance(command, Release) and (spans := tracing.spans()):
            redactor = self._runtime.host.redactor
            error = failure_of(refusal, redactor, trace=False) if refusal else getattr(command, "error", None)
            spans.reported(
                state, state.tasks[hold.task], hold.attempt, self._agent.name, hold.since_us, error
            )
        if refusal is not None:
            raise refusal
