"""Tries one scenario, from `reset` to `check`, and says what is wrong with how it ended."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from orchestrator.queries.run_status import RunStatus
from orchestrator.testing.proof import sandbox
from orchestrator.testing.proof.faults import FaultOpportunity, PlannedFault, Scenario
from orchestrator.testing.proof.sandbox import Sandbox
from orchestrator.testing.proof.scenario import ScenarioRunner, Subject
from orchestrator.testing.proof.side_effects import EffectCounter
from orchestrator.testing.proof.wait_comparison import (
    Comparison,
    Difference,
    ObservedWait,
    PlayResult,
    leaves,
)
from orchestrator.testing.run_history import history


@dataclass(slots=True)
class Trial:
    """`length` counts executions. A failed one has a `complaint`, its `history`, and what `check` raised."""

    scenario: Scenario
    struck: dict[PlannedFault, str]
    openings: list[FaultOpportunity]
    length: int
    status: RunStatus
    # The run did not complete, and a step has raised an error of its own, other than `Permanent`.
    has_crashed: bool
    complaint: str | None = None
    history: str = ""
    error: BaseException | None = None


@dataclass(slots=True)
class ScenarioChecker:
    """With `in_place`, a scenario is played both ways if it is the first to reach a wait, or fails."""

    stage: Sandbox
    subject: Subject
    check: Callable[[RunStatus], Any] | None
    reset: Callable[[], Any] | None
    in_place: bool
    # Over all scenarios so far. Steps are given with their sagas.
    outcomes: dict[str, int] = field(default_factory=dict)
    reached: set[tuple[str, str]] = field(default_factory=set)
    signalled: set[str] = field(default_factory=set)
    # Whether each wait has been resumed in place too.
    waits: dict[ObservedWait, bool] = field(default_factory=dict)
    # The effects that repeat after a wait, and that `check` has accepted.
    repeats: dict[str, Difference] = field(default_factory=dict)
    retried: int = 0
    # Scenarios with a fault whose site never came.
    astray: int = 0

    def try_out(self, scenario: Scenario) -> Trial:
        __tracebackhide__ = True
        play, trial, _ = self._play(scenario, None, is_watched=False)
        is_new = bool(play.waits.keys() - self.waits.keys())
        self.waits = dict.fromkeys(play.waits, False) | self.waits
        # What the saga's own code raises says more than a comparison would.
        if self.in_place and play.waits and not play.blame.complaint and (is_new or trial.complaint):
            self._compare(trial, list(play.waits))
        if trial.error and (scenario or play.waits) and self.reset is None:
            trial.complaint = (
                f"{trial.complaint}\nThere is no reset=, so check sees what earlier scenarios left too."
            )
        self.outcomes[trial.status.status] = self.outcomes.get(trial.status.status, 0) + 1
        self.reached |= play.reached
        self.signalled |= play.outsiders.signalled
        self.retried += play.outsiders.has_retried
        self.astray += len(trial.struck) < len(scenario)
        return trial

    def _compare(self, trial: Trial, waits: list[ObservedWait]) -> None:
        __tracebackhide__ = True
        failed = [trial] if trial.complaint else []

        def play(entered_again: set[ObservedWait] | None, is_checked: bool) -> PlayResult:
            _, other, way = self._play(trial.scenario, entered_again, is_watched=True, is_checked=is_checked)
            failed.extend([other] if other.complaint else [])
            return way

        again = play(None, False)._replace(complaint=trial.complaint)
        comparison = Comparison(play, again, waits)
        self.waits |= dict.fromkeys(comparison.in_place.stayed, True)
        self.repeats = {each.what: each for each in comparison.effects} | self.repeats
        if complaint := comparison.complaint(by_effects=self.check is None):
            told = failed[0] if again.complaint or comparison.in_place.complaint else trial
            trial.complaint, trial.history, trial.error = complaint, told.history, told.error

    def _play(
        self,
        scenario: Scenario,
        entered_again: set[ObservedWait] | None,
        *,
        is_watched: bool,
        is_checked: bool = True,
    ) -> tuple[ScenarioRunner, Trial, PlayResult]:
        __tracebackhide__ = True
        if self.stage.is_called_off():
            raise CancelledError
        with sandbox.movable() as self.stage.scratch.on_move:
            host = self.stage.clear()
            if self.reset is not None:
                self.stage.call(self.reset)
            play = ScenarioRunner(self.stage, host, self.subject, scenario, entered_again)
            watch = EffectCounter(self.stage.users_objects() if is_watched else (), play.keys)
            with watch.counting() if is_watched else nullcontext():
                play.to_its_end()
            injector, status, length = play.injector, play.run.status(), play.blame.executions.total()
            has_crashed = play.blame.has_crashed and status.status != "completed"
            trial = Trial(scenario, injector.struck, injector.openings, length, status, has_crashed)
            trial.complaint = play.blame.complaint or self._unfinished(play, status)
            if is_checked and not trial.complaint:
                trial.complaint = self._checked(trial)
        if trial.complaint or (entered_again is None and play.waits.keys() - self.waits.keys()):
            trial.history = history(play.run)
        values = dict(_values(play, status)) if is_watched else {}
        return play, trial, PlayResult(trial.complaint, values, watch.effects, play.stayed)

    def _unfinished(self, play: ScenarioRunner, status: RunStatus) -> str | None:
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
            if self.check is not None and self.stage.call(self.check, trial.status) is False:
                return f"{ending} returns False."
        except (KeyboardInterrupt, SystemExit):
            raise
        # `pytest.fail` raises no `Exception`.
        except BaseException as error:
            trial.error = error
            return f"{ending} raises {type(error).__name__}{f': {error}' if str(error) else '.'}"
        return None


def _values(play: ScenarioRunner, status: RunStatus) -> Iterator[tuple[str, Any]]:
    yield "the status of the run", status.status
    for name, step in status.steps.items():
        yield f"the status of step {name!r}", step.status
    for label, result in play.results.items():
        yield from leaves(f"the result of step {unquote(label)!r}", result)
