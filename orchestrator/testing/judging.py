"""Tries one scenario, from `reset` to `check`, and says what is wrong with how it ended."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any

from orchestrator.projections.status import RunStatus
from orchestrator.testing.faults import Fault, Opening, Scenario
from orchestrator.testing.playing import Play, Subject
from orchestrator.testing.stage import Stage
from orchestrator.testing.telling import history


@dataclass(slots=True)
class Trial:
    """`length` counts executions. A failed one has a `complaint`, its `history`, and what `check` raised."""

    scenario: Scenario
    struck: dict[Fault, str]
    openings: list[Opening]
    length: int
    status: RunStatus
    # The run did not complete, and a step has raised an error of its own, other than `Permanent`.
    has_crashed: bool
    complaint: str | None = None
    history: str = ""
    error: BaseException | None = None


@dataclass(slots=True)
class Judge:
    stage: Stage
    subject: Subject
    check: Callable[[RunStatus], Any]
    reset: Callable[[], Any] | None
    # Over all scenarios so far. Steps are given with their sagas.
    outcomes: dict[str, int] = field(default_factory=dict)
    reached: set[tuple[str, str]] = field(default_factory=set)
    never_late: set[tuple[str, str]] = field(default_factory=set)
    signalled: set[str] = field(default_factory=set)
    retried: int = 0
    # Scenarios with a fault whose site never came.
    astray: int = 0

    def try_out(self, scenario: Scenario) -> Trial:
        __tracebackhide__ = True
        if self.stage.is_called_off():
            raise CancelledError
        host = self.stage.clear()
        if self.reset is not None:
            self.stage.call(self.reset)
        play = Play(self.stage, host, self.subject, scenario)
        play.to_its_end()
        injector, status = play.injector, play.run.status()
        length, has_crashed = (
            play.blame.executions.total(),
            play.blame.has_crashed and status.status != "completed",
        )
        trial = Trial(scenario, injector.struck, injector.openings, length, status, has_crashed)
        trial.complaint = play.blame.complaint or self._unfinished(play, status) or self._checked(trial)
        if trial.error and scenario and self.reset is None:
            trial.complaint = (
                f"{trial.complaint}\nThere is no reset=, so check sees what earlier scenarios left too."
            )
        if trial.complaint:
            trial.history = history(play.run)
        self.outcomes[status.status] = self.outcomes.get(status.status, 0) + 1
        self.reached |= play.reached
        self.never_late |= play.never_late
        self.signalled |= play.outsiders.signalled
        self.retried += play.outsiders.has_retried
        self.astray += len(injector.struck) < len(scenario)
        return trial

    def _unfinished(self, play: Play, status: RunStatus) -> str | None:
        if play.is_endless and status.ended_at is None:
            return "The run never ends: a step goes on waiting or trying again."
        if status.ended_at is None and not self.stage.app.escalations(limit=1):
            waits = {name for state in play.states.values() for name in state.listeners}
            if waits:
                names = ", ".join(map(repr, sorted(waits)))
                how = (
                    "a (name, payload) pair for each wait"
                    if waits <= play.outsiders.signalled
                    else "its payload"
                )
                return f"The run never ends: it waits for signal {names}. Give {how} in signals=."
            return f"The run never ends: it waits for {status.waiting_for or 'what never comes'}."
        return None

    def _checked(self, trial: Trial) -> str | None:
        ending = f"The run is {trial.status.status}, and check"
        try:
            if self.stage.call(self.check, trial.status) is False:
                return f"{ending} returns False."
        except (KeyboardInterrupt, SystemExit):
            raise
        # `pytest.fail` raises no `Exception`.
        except BaseException as error:
            trial.error = error
            return f"{ending} raises {type(error).__name__}{f': {error}' if str(error) else '.'}"
        return None
