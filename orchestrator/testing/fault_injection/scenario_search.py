"""This module chooses which scenarios (combinations of faults) a fault-injection test runs.

Each scenario that runs shows where a further fault could be injected, so no scenario aims at a point that the
run never reaches.
"""

from collections.abc import Iterator
from itertools import zip_longest
from random import Random

from orchestrator.testing.fault_injection.faults import (
    QUESTION_FAULTS,
    FaultOpportunity,
    PlannedFault,
    Scenario,
)
from orchestrator.testing.fault_injection.scenario_checker import ScenarioChecker, ScenarioResult

# The default limit grows with the number of executions in the run without faults, within these bounds.
_SCENARIOS_PER_EXECUTION = 70
_MIN_LIMIT, _MAX_LIMIT = 350, 700
# A very large saga gets fewer scenarios, so that together they have about this many executions.
_MAX_TOTAL_EXECUTIONS, _MIN_LARGE_LIMIT = 30_000, 40
# These faults find little that `dies` does not, so pairs that include them are tried last.
_MILD_FAULTS = "fails", "fails-after"
# The faults of steps first get only this share of the limit, to leave some for the faults of compensations.
_FIRST_SHARE = 0.5
_MAX_SHRINKS = 30

# Each scenario with its group: the kind and the step of its last fault. A sample draws from every group.
Candidates = dict[Scenario, tuple[str, str]]


class ScenarioFailed(Exception):
    """`ScenarioFailed` ends a fault-injection test, and carries the result of the scenario that failed."""

    def __init__(self, result: ScenarioResult) -> None:
        self.result = result


class ScenarioSearch:
    """A `ScenarioSearch` runs a saga with no fault, then single faults, then pairs, within a limit.

    A compensation runs only after another fault has started the undo, so those two faults count as a single
    one.
    """

    def __init__(self, checker: ScenarioChecker, seed: int) -> None:
        self.limit = 0
        self.tried: set[Scenario] = set()
        self.singles: set[Scenario] = set()
        self.pairs: set[Scenario] = set()
        self._checker = checker
        self._random = Random(seed)
        self._one_fault_results: list[ScenarioResult] = []

    def explore(self, limit: int | None) -> ScenarioResult:
        """Runs the saga under each chosen scenario of faults, and returns the result of the fault-free run.

        Raises `ScenarioFailed` with the shortest scenario that fails.
        """
        __tracebackhide__ = True
        baseline = self._try(())
        self.limit = limit or _default_limit(max(baseline.length, 1))
        direct: Candidates = {
            (fault,): (fault.kind, opportunity.step) for fault, opportunity in _next_faults(baseline)
        }
        indirect: Candidates = {}
        for share in (_FIRST_SHARE, 1):
            self._try_some(direct, int(self.limit * share))
            indirect = self._indirect_faults(baseline, indirect)
            self._try_some(indirect, self.limit)
        pairs: Candidates = {
            (*result.scenario, fault): (fault.kind, opportunity.step)
            for result in self._one_fault_results
            for fault, opportunity in _next_faults(result)
            # Cancelling a run that is being undone changes nothing, and the single faults cover that.
            if not (fault.kind == "cancel" and opportunity.step.endswith(" undo"))
        }
        harsh = {
            pair: group
            for pair, group in pairs.items()
            if all(each.kind not in _MILD_FAULTS for each in pair)
        }
        for candidates in (harsh, pairs):
            self._try_some(candidates, self.limit)
        self.singles = {*direct, *indirect}
        self.pairs = pairs.keys() - self.singles
        return baseline

    def _indirect_faults(self, baseline: ScenarioResult, chosen: Candidates) -> Candidates:
        """Returns `chosen` plus scenarios for faults in code that runs only after another fault.

        A compensation is such code. Each of these faults is paired with the first fault that reaches it
        soonest. The exception is `last`, the fault that reorders tasks. The order of compensations matters
        only if there is much to undo, so `last` is paired with the fault that leaves the most to undo.
        """
        seen = {(fault, opportunity.undoes_result) for fault, opportunity in _next_faults(baseline)}
        seen |= {
            (fault, opportunity.undoes_result)
            for result in self._one_fault_results
            for fault, opportunity in _next_faults(result)
            if (*result.scenario, fault) in chosen
        }
        found = dict(chosen)
        for is_order, key in ((True, _most_undone_first), (False, _length)):
            for result in sorted(self._one_fault_results, key=key):
                for fault, opportunity in _next_faults(result):
                    novelty = fault, opportunity.undoes_result
                    if (
                        (fault.kind == "last") == is_order
                        and not opportunity.is_retry
                        and novelty not in seen
                    ):
                        seen.add(novelty)
                        found[*result.scenario, fault] = fault.kind, opportunity.step
        return found

    def _try_some(self, candidates: Candidates, up_to: int) -> None:
        """Runs untried fault scenarios until `up_to` have run in all, sampling if there are too many."""
        __tracebackhide__ = True
        untried = [scenario for scenario in candidates if scenario not in self.tried]
        if len(untried) > (room := max(up_to - len(self.tried), 0)):
            sample = self._sample(untried, candidates, room)
            untried = [scenario for scenario in untried if scenario in sample]
        for scenario in untried:
            self._try(scenario)

    def _sample(self, scenarios: list[Scenario], candidates: Candidates, count: int) -> set[Scenario]:
        groups: dict[tuple[str, str], list[Scenario]] = {}
        for scenario in self._random.sample(scenarios, len(scenarios)):
            groups.setdefault(candidates[scenario], []).append(scenario)
        # A no and a timeout are everyday outcomes of a question, so even a small sample has them.
        in_order = [
            groups[group] for group in sorted(groups, key=lambda group: group[0] not in QUESTION_FAULTS)
        ]
        interleaved = [scenario for turn in zip_longest(*in_order) for scenario in turn if scenario]
        return set(interleaved[:count])

    def _try(self, scenario: Scenario) -> ScenarioResult:
        __tracebackhide__ = True
        self.tried.add(scenario)
        result = self._checker.check_scenario(scenario)
        if result.problem:
            raise ScenarioFailed(self._shrink(result))
        if len(scenario) == 1:
            self._one_fault_results.append(result)
        return result

    def _shrink(self, failed: ScenarioResult) -> ScenarioResult:
        """Returns the shortest failing variant of a failed pair of faults.

        The pair's first fault is known to pass alone. The second may fail alone, or after a first fault that
        reaches it sooner.
        """
        if len(failed.scenario) < 2:
            return failed
        second = failed.scenario[1]
        first_faults = (
            each
            for each in sorted(self._one_fault_results, key=_length)
            if second in dict(_next_faults(each))
        )
        others = [(second,), *((*first.scenario, second) for first in first_faults)]
        for scenario in [each for each in others if each not in self.tried][:_MAX_SHRINKS]:
            result = self._checker.check_scenario(scenario)
            if result.problem and (len(result.injected), result.length) < (
                len(failed.injected),
                failed.length,
            ):
                failed = result
        return failed


def _default_limit(length: int) -> int:
    return min(
        max(_SCENARIOS_PER_EXECUTION * length, _MIN_LIMIT),
        _MAX_LIMIT,
        max(_MAX_TOTAL_EXECUTIONS // length, _MIN_LARGE_LIMIT),
    )


def _next_faults(result: ScenarioResult) -> Iterator[tuple[PlannedFault, FaultOpportunity]]:
    return ((PlannedFault(kind, each.site), each) for each in result.opportunities for kind in each.kinds)


def _length(result: ScenarioResult) -> int:
    return result.length


def _most_undone_first(result: ScenarioResult) -> tuple[int, int]:
    return -len(
        {opportunity.site for opportunity in result.opportunities if opportunity.undoes_result}
    ), result.length
