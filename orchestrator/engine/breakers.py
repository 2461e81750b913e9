"""The circuit breakers, as one transaction reads and changes them."""

from collections.abc import Callable
from typing import Literal

from orchestrator.engine.loaded_runs import LoadedRuns
from orchestrator.engine.registers import Registers
from orchestrator.events.catalog import Unreadable
from orchestrator.events.envelope import BREAKER_PREFIX, RUN_PREFIX
from orchestrator.events.types import BreakerHalfOpened, Payload
from orchestrator.rules import breaker
from orchestrator.rules.breaker import ClaimOutcome
from orchestrator.rules.common import holds
from orchestrator.rules.state import RunState, TaskState

# `probe`: the next claim may go through, and no other until that has ended.
Passage = Literal["closed", "probe", "barred"]

# No one worker makes a breaker change.
_ACTOR = "breaker"


class Breakers:
    def __init__(self, holdings: LoadedRuns, registers: Registers, look_again: Callable[[int], None]) -> None:
        self._holdings = holdings
        self._registers = registers
        self._look_again = look_again

    def passage(self, name: str) -> Passage:
        try:
            event, _, at_us, _ = self._registers.read(BREAKER_PREFIX + name)
        except Unreadable as fault:
            self._holdings.memory.complain(f"{fault} The breaker counts as closed.")
            return "closed"
        if isinstance(event, BreakerHalfOpened):
            return "barred" if self._is_probing(event) else "probe"
        probe_us = breaker.probe_at(event, at_us)
        if probe_us is None:
            return "closed"
        if probe_us <= self._holdings.now_us:
            return "probe"
        self._look_again(probe_us)
        return "barred"

    def admit(self, name: str, state: RunState, task: TaskState) -> Passage | None:
        """On `probe`, the caller must claim the task at once. None: a rival is changing the breaker."""
        if self.passage(name) == "probe" and self._registers.lock(BREAKER_PREFIX + name) is None:
            return None
        passage = self.passage(name)
        if passage == "probe":
            probe = BreakerHalfOpened(run=state.id, task=task.id, fence=state.fences + 1)
            self._registers.append(BREAKER_PREFIX + name, probe, _ACTOR)
        return passage

    def hear(self, verdicts: list[ClaimOutcome]) -> list[ClaimOutcome]:
        """Returns those whose breaker another transaction holds. A healthy one is only read."""
        return [verdict for verdict in verdicts if not self._tell(verdict)]

    def _tell(self, verdict: ClaimOutcome) -> bool:
        def rule(latest: Payload | None) -> list[Payload]:
            return [event] if (event := breaker.judge(latest, verdict)) else []

        try:
            return self._registers.apply(BREAKER_PREFIX + verdict.breaker.name, rule, _ACTOR) is not None
        except Unreadable:
            return True

    def _is_probing(self, probe: BreakerHalfOpened) -> bool:
        """Asked of the probe's own run, so however its claim ends, another task can take its place."""
        self._holdings.load([RUN_PREFIX + probe.run], lock=False)
        stream = self._holdings.peek(RUN_PREFIX + probe.run)
        if stream is None:
            return False
        # We may have read the run just before a rival claimed the probe.
        return stream.state.fences < probe.fence or holds(stream.state.tasks[probe.task], probe.fence)
