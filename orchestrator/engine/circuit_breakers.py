"""This module reads and updates the circuit breakers inside a transaction."""

from collections.abc import Callable
from typing import Literal

from orchestrator.engine.loaded_runs import LoadedRuns
from orchestrator.engine.non_run_streams import Registers
from orchestrator.events.decoding import Unreadable
from orchestrator.events.envelope import BREAKER_PREFIX, RUN_PREFIX
from orchestrator.events.types import BreakerHalfOpened, Payload
from orchestrator.rules import circuit_breaker
from orchestrator.rules.circuit_breaker import ClaimOutcome
from orchestrator.rules.state import RunState, TaskState
from orchestrator.rules.tasks import holds_claim

# `closed` lets all claims through, and `open` none. `probe` lets one through, to test whether the step works.
BreakerGate = Literal["closed", "probe", "open"]

# The actor of a breaker's events, since they result from the failures of many workers.
_ACTOR = "breaker"


class Breakers:
    """`Breakers` tells a transaction which tasks the circuit breakers let start, and records how they end."""

    def __init__(self, runs: LoadedRuns, registers: Registers, poll_again_at: Callable[[int], None]) -> None:
        self._runs = runs
        self._registers = registers
        self._poll_again_at = poll_again_at

    def gate(self, name: str) -> BreakerGate:
        """Returns whether a circuit breaker would now let all tasks start, none, or one as a trial.

        It neither locks nor changes the breaker.
        """
        try:
            latest = self._registers.read(BREAKER_PREFIX + name)
        except Unreadable as error:
            self._runs.cache.log_once(f"{error} The breaker counts as closed.")
            return "closed"
        if isinstance(latest.event, BreakerHalfOpened):
            return "open" if self._is_probe_running(latest.event) else "probe"
        probe_us = circuit_breaker.probe_at(latest.event, latest.at_us)
        if probe_us is None:
            return "closed"
        if probe_us <= self._runs.now_us:
            return "probe"
        self._poll_again_at(probe_us)
        return "open"

    def admit(self, name: str, state: RunState, task: TaskState) -> BreakerGate | None:
        """Returns whether a circuit breaker lets `task` start, or None if the breaker is locked elsewhere.

        The result `probe` means that the task has been recorded as the breaker's one trial attempt, so the
        caller must claim it at once.
        """
        if self.gate(name) == "probe" and self._registers.try_lock(BREAKER_PREFIX + name) is None:
            return None
        gate = self.gate(name)
        if gate == "probe":
            probe = BreakerHalfOpened(run=state.id, task=task.id, fence=state.fences + 1)
            self._registers.append(BREAKER_PREFIX + name, probe, _ACTOR)
        return gate

    def record(self, outcomes: list[ClaimOutcome]) -> list[ClaimOutcome]:
        """Counts the successes and failures of task attempts in their circuit breakers.

        Returns the outcomes that were not counted because their breaker was locked. A success on a healthy
        breaker appends nothing, and so needs no lock.
        """
        return [outcome for outcome in outcomes if not self._try_record(outcome)]

    def _try_record(self, outcome: ClaimOutcome) -> bool:
        def rule(latest: Payload | None) -> list[Payload]:
            return [event] if (event := circuit_breaker.record_outcome(latest, outcome)) else []

        try:
            return self._registers.try_update(BREAKER_PREFIX + outcome.breaker.name, rule, _ACTOR) is not None
        except Unreadable:
            return True

    def _is_probe_running(self, probe: BreakerHalfOpened) -> bool:
        """Returns whether the trial attempt of a half-open circuit breaker is still running.

        It asks that attempt's own run, so another task can become the trial however the attempt ends.
        """
        self._runs.load([RUN_PREFIX + probe.run], lock=False)
        stream = self._runs.streams.get(RUN_PREFIX + probe.run)
        if stream is None:
            return False
        # The run may have been read just before another transaction claimed the probe.
        task = stream.state.tasks.get(probe.task)
        return stream.state.fences < probe.fence or (task is not None and holds_claim(task, probe.fence))
