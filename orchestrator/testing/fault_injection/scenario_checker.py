"""This module runs a saga under one scenario of injected faults, and decides whether the scenario passed.

It calls the user's `reset` function before the run, and the user's `check` function after it.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from orchestrator.queries.run_status import RunStatus
from orchestrator.testing.fault_injection.faults import FaultOpportunity, PlannedFault, Scenario
from orchestrator.testing.fault_injection.impure_calls import ImpureCall
from orchestrator.testing.fault_injection.replay_comparison import (
    Observation,
    ObservedWait,
    WaitComparison,
    WaitDifference,
    leaf_values,
)
from orchestrator.testing.fault_injection.sandbox import Sandbox, movable_clock
from orchestrator.testing.fault_injection.scenario_runner import ScenarioRunner
from orchestrator.testing.fault_injection.side_effects import EffectCounter
from orchestrator.testing.fault_injection.subject import ProofSubject
from orchestrator.testing.run_history import history_with
from orchestrator.text import capitalize_first

# Unless the test says otherwise, a saga may have the first number of rounds. If it needs more even without a
# fault, it counts as endless, and gets only the second.
_MAX_ROUNDS, _ROUNDS_IF_ENDLESS = 25, 3
_MAX_IMPURE_CALLS = 5


class _RoundsUnknown(Exception):
    """`_RoundsUnknown` discards a test run that was cut short before anyone knew whether its saga ends."""


@dataclass(slots=True)
class ScenarioResult:
    """A `ScenarioResult` records how a saga's run went under one scenario of injected faults.

    `length` is the number of task executions. If the scenario failed, `problem` says why, `history` has the
    run's events in words, and `error` is what the user's `check` function raised.
    """

    scenario: Scenario
    injected: dict[PlannedFault, str]
    opportunities: list[FaultOpportunity]
    length: int
    status: RunStatus
    # The run did not complete, and a step raised an error of its own that was not `Permanent`.
    has_crashed: bool
    problem: str | None = None
    history: str = ""
    error: BaseException | None = None


@dataclass(slots=True)
class ScenarioChecker:
    """A `ScenarioChecker` runs the scenarios of one fault-injection test, and keeps totals for its summary.

    After a wait, a step normally reruns from its first line. With `in_place`, a scenario that fails or is the
    first to reach a wait also runs with its steps resumed where they waited, and the two outcomes are
    compared.
    """

    sandbox: Sandbox
    subject: ProofSubject
    check: Callable[[RunStatus], Any] | None
    reset: Callable[[], Any] | None
    in_place: bool
    # How many rounds a saga may have. If this is None, it is chosen when a scenario first needs it.
    rounds: int | None
    # The rest accumulates over all scenarios so far. `reached` has pairs of a saga and a step.
    outcomes: dict[str, int] = field(default_factory=dict)
    reached: set[tuple[str, str]] = field(default_factory=set)
    signalled: set[str] = field(default_factory=set)
    # The words of the supplied answers that some question has had.
    answered: set[str] = field(default_factory=set)
    # Whether each wait has been resumed in place too.
    waits: dict[ObservedWait, bool] = field(default_factory=dict)
    # The effects that repeat after a wait, and that `check` has accepted.
    repeats: dict[str, WaitDifference] = field(default_factory=dict)
    # The I/O in workflows' own functions that `check` has accepted, each with its workflow.
    direct_io: dict[ImpureCall, str] = field(default_factory=dict)
    # The sagas whose runs were cancelled because they had had all their rounds.
    cut_short: set[str] = field(default_factory=set)
    # The number of scenarios in which an escalation was retried.
    retried: int = 0
    # The number of scenarios that never reached the site of one of their faults.
    diverged: int = 0

    def check_scenario(self, scenario: Scenario) -> ScenarioResult:
        """Runs the saga under one scenario of faults. The result has a `problem` if the scenario failed."""
        __tracebackhide__ = True
        runner, result, _ = self._run(scenario, None, count_effects=False)
        is_new = bool(runner.waits.keys() - self.waits.keys())
        self.waits = dict.fromkeys(runner.waits, False) | self.waits
        # An error from the saga's own code explains more than a comparison would.
        if self.in_place and runner.waits and not self._own_problem(runner) and (is_new or result.problem):
            self._compare(result, list(runner.waits))
        if result.error and (scenario or runner.waits) and self.reset is None:
            result.problem = (
                f"{result.problem}\nThere is no reset=, so check sees what earlier scenarios left too."
            )
        self.outcomes[result.status.status] = self.outcomes.get(result.status.status, 0) + 1
        self.reached |= runner.reached
        self.cut_short |= runner.cut_short
        self.direct_io |= {call: where for call, where in runner.impure_calls.items() if call.kind == "io"}
        self.signalled |= runner.external_parties.signalled
        self.answered |= runner.approvers.used
        self.retried += runner.external_parties.has_retried
        self.diverged += len(result.injected) < len(scenario)
        return result

    def _compare(self, result: ScenarioResult, waits: list[ObservedWait]) -> None:
        """Checks that a scenario ends alike whether steps resume at their waits or rerun from the top.

        A difference that matters is written to `result.problem`.
        """
        __tracebackhide__ = True
        failed = [result] if result.problem else []

        def observe(entered_again: set[ObservedWait] | None, is_checked: bool) -> Observation:
            _, other, observation = self._run(
                result.scenario, entered_again, count_effects=True, is_checked=is_checked
            )
            failed.extend([other] if other.problem else [])
            return observation

        again = observe(None, False)._replace(problem=result.problem)
        comparison = WaitComparison(observe, again, waits)
        self.waits |= dict.fromkeys(comparison.in_place.resumed, True)
        self.repeats = {each.what: each for each in comparison.effects} | self.repeats
        if problem := comparison.problem(by_effects=self.check is None):
            reported = failed[0] if again.problem or comparison.in_place.problem else result
            result.problem, result.history, result.error = problem, reported.history, reported.error

    def _run(
        self,
        scenario: Scenario,
        entered_again: set[ObservedWait] | None,
        *,
        count_effects: bool,
        is_checked: bool = True,
    ) -> tuple[ScenarioRunner, ScenarioResult, Observation]:
        __tracebackhide__ = True
        with suppress(_RoundsUnknown):
            return self._run_once(scenario, entered_again, count_effects, is_checked)
        self.rounds = self._choose_rounds()
        return self._run_once(scenario, entered_again, count_effects, is_checked)

    def _run_once(
        self,
        scenario: Scenario,
        entered_again: set[ObservedWait] | None,
        count_effects: bool,
        is_checked: bool,
    ) -> tuple[ScenarioRunner, ScenarioResult, Observation]:
        __tracebackhide__ = True
        if self.sandbox.is_cancelled():
            raise CancelledError
        with movable_clock() as self.sandbox.database.on_move:
            runner = self._start(scenario, entered_again, self.rounds or _ROUNDS_IF_ENDLESS)
            counter = EffectCounter(self.sandbox.user_objects() if count_effects else (), runner.keys)
            with counter.counting() if count_effects else nullcontext():
                runner.run_to_end()
            if runner.cut_short and self.rounds is None:
                raise _RoundsUnknown
            injector, status, length = (
                runner.injector,
                runner.run.status(),
                runner.classifier.executions.total(),
            )
            has_crashed = runner.classifier.has_crashed and status.status != "completed"
            result = ScenarioResult(
                scenario, injector.injected, injector.opportunities, length, status, has_crashed
            )
            result.problem = self._own_problem(runner) or self._why_unfinished(runner, status)
            if is_checked and not result.problem:
                result.problem = self._call_check(result)
        if result.problem or (entered_again is None and runner.waits.keys() - self.waits.keys()):
            result.history = history_with(runner.run, runner.runs.entity_calls(runner.states.values()))
        values = dict(_observed_values(runner, status)) if count_effects else {}
        return runner, result, Observation(result.problem, values, counter.effects, runner.resumed)

    def _start(
        self, scenario: Scenario, entered_again: set[ObservedWait] | None, rounds: int
    ) -> ScenarioRunner:
        config = self.sandbox.reset()
        if self.reset is not None:
            self.sandbox.call(self.reset)
        return ScenarioRunner(self.sandbox, config, self.subject, scenario, entered_again, rounds)

    def _choose_rounds(self) -> int:
        """Returns how many rounds the saga gets, after a run without faults has shown whether it ends."""
        with movable_clock() as self.sandbox.database.on_move:
            (runner := self._start((), None, _MAX_ROUNDS)).run_to_end()
        return _ROUNDS_IF_ENDLESS if runner.cut_short else _MAX_ROUNDS

    def _own_problem(self, runner: ScenarioRunner) -> str | None:
        """Returns what is wrong with the saga's own code, as far as that shows without calling `check`.

        I/O in a workflow's function may only serve the test, so a `check` function decides about that.
        """
        calls, problem = runner.impure_calls, runner.approvers.problem or runner.classifier.problem
        wrong = [each for each in calls if each.is_certain and (each.kind != "io" or self.check is None)]
        lines = [
            f"{capitalize_first(calls[each])} {each}. {each.advice}" for each in wrong[:_MAX_IMPURE_CALLS]
        ]
        if problem and runner.classifier.has_diverged and not wrong:
            suspects = list(calls)[:_MAX_IMPURE_CALLS]
            return "\n".join(
                [problem, *(f"The cause may be that {calls[each]} {each}." for each in suspects)]
            )
        return "\n".join(filter(None, [*lines, problem])) or None

    def _why_unfinished(self, runner: ScenarioRunner, status: RunStatus) -> str | None:
        if runner.is_endless and status.ended_at is None:
            if self.subject.program.workflow is None:
                return "The run never ends: a step goes on waiting or trying again."
            return (
                "The run never ends: it goes on calling steps, waiting or trying again. A workflow that is "
                "meant to be endless must use ctx.continue_as_new, or its history grows without bound."
            )
        if status.ended_at is None and not self.sandbox.app.escalations(limit=1):
            waits = {name for state in runner.states.values() for name in state.signal_waiters}
            if waits:
                names = ", ".join(map(repr, sorted(waits)))
                how = (
                    "a (name, payload) pair for each wait"
                    if waits <= runner.external_parties.signalled
                    else "its payload"
                )
                return f"The run never ends: it waits for signal {names}. Give {how} in signals=."
            return f"The run never ends: it waits for {status.waiting_for or 'what never comes'}."
        return None

    def _call_check(self, result: ScenarioResult) -> str | None:
        ending = f"The run is {result.status.status}, and check"
        try:
            if self.check is not None and self.sandbox.call(self.check, result.status) is False:
                return f"{ending} returns False."
        except (KeyboardInterrupt, SystemExit):
            raise
        # `pytest.fail` raises no `Exception`.
        except BaseException as error:
            result.error = error
            return f"{ending} raises {type(error).__name__}{f': {error}' if str(error) else '.'}"
        return None


def _observed_values(runner: ScenarioRunner, status: RunStatus) -> Iterator[tuple[str, Any]]:
    yield "the status of the run", status.status
    for name, step in status.steps.items():
        yield f"the status of step {name!r}", step.status
    for label, result in runner.results.items():
        yield from leaf_values(f"the result of step {unquote(label)!r}", result)
