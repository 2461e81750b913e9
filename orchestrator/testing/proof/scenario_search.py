"""Chooses the scenarios. Each trial shows where a further fault could strike, so none is tried in vain."""

from collections.abc import Iterator
from itertools import zip_longest
from random import Random

from orchestrator.testing.proof.checks import ScenarioChecker, Trial
from orchestrator.testing.proof.faults import FaultOpportunity, PlannedFault, Scenario

# The default budget is so many scenarios for each execution of the run without faults, within these bounds.
_EACH = 70
_FEWEST, _MOST = 350, 700
# A very large saga gets fewer, so that they have about this many executions, but at least so many.
_EXECUTIONS, _AT_LEAST = 30_000, 40
# Beside a death these add little, so their pairs come last.
_MILD = "fails", "fails-after"
# The faults of compensations are only found by those of steps, which must leave them some of the budget.
_FIRST_SHARE = 0.5
_MAX_SHRINKS = 30

# Each scenario with what makes it like others: a sample has some of every sort.
Choices = dict[Scenario, tuple[str, str]]


class ScenarioFailed(Exception):
    def __init__(self, trial: Trial) -> None:
        self.trial = trial


class Explorer:
    """A *single* fault is one alone, or one in a compensation together with a fault that starts the undo."""

    def __init__(self, judge: ScenarioChecker, seed: int) -> None:
        self.budget = 0
        self.tried: set[Scenario] = set()
        self.singles: set[Scenario] = set()
        self.pairs: set[Scenario] = set()
        self._judge = judge
        self._chance = Random(seed)
        self._alone: list[Trial] = []

    def explore(self, budget: int | None) -> Trial:
        """Gives the trial without faults. Raises `ScenarioFailed` with the shortest that fails."""
        __tracebackhide__ = True
        plain = self._try(())
        self.budget = budget or _default_budget(max(plain.length, 1))
        alone: Choices = {(fault,): (fault.kind, opening.step) for fault, opening in _further(plain)}
        behind: Choices = {}
        for share in (_FIRST_SHARE, 1):
            self._try_some(alone, int(self.budget * share))
            behind = self._behind_others(plain, behind)
            self._try_some(behind, self.budget)
        pairs: Choices = {
            (*trial.scenario, fault): (fault.kind, opening.step)
            for trial in self._alone
            for fault, opening in _further(trial)
            # Nothing comes of cancelling what is being undone, which the single faults have shown.
            if not (fault.kind == "cancel" and opening.step.endswith(" undo"))
        }
        harsh = {pair: sort for pair, sort in pairs.items() if all(each.kind not in _MILD for each in pair)}
        for choices in (harsh, pairs):
            self._try_some(choices, self.budget)
        self.singles = {*alone, *behind}
        self.pairs = pairs.keys() - self.singles
        return plain

    def _behind_others(self, plain: Trial, chosen: Choices) -> Choices:
        """Each fault that only another leads to, after the one that gets there soonest.

        An order of undos shows only if there is much to undo, so `last` goes after the one that gives most.
        """
        seen = {(fault, opening.undoes_result) for fault, opening in _further(plain)}
        seen |= {
            (fault, opening.undoes_result)
            for trial in self._alone
            for fault, opening in _further(trial)
            if (*trial.scenario, fault) in chosen
        }
        found = dict(chosen)
        for is_order, key in ((True, _undone), (False, _length)):
            for trial in sorted(self._alone, key=key):
                for fault, opening in _further(trial):
                    novelty = fault, opening.undoes_result
                    if (fault.kind == "last") == is_order and not opening.is_retry and novelty not in seen:
                        seen.add(novelty)
                        found[*trial.scenario, fault] = fault.kind, opening.step
        return found

    def _try_some(self, choices: Choices, up_to: int) -> None:
        __tracebackhide__ = True
        untried = [scenario for scenario in choices if scenario not in self.tried]
        if len(untried) > (room := max(up_to - len(self.tried), 0)):
            sample = self._sample(untried, choices, room)
            untried = [scenario for scenario in untried if scenario in sample]
        for scenario in untried:
            self._try(scenario)

    def _sample(self, scenarios: list[Scenario], choices: Choices, count: int) -> set[Scenario]:
        sorts: dict[tuple[str, str], list[Scenario]] = {}
        for scenario in self._chance.sample(scenarios, len(scenarios)):
            sorts.setdefault(choices[scenario], []).append(scenario)
        in_turn = [scenario for turn in zip_longest(*sorts.values()) for scenario in turn if scenario]
        return set(in_turn[:count])

    def _try(self, scenario: Scenario) -> Trial:
        __tracebackhide__ = True
        self.tried.add(scenario)
        trial = self._judge.try_out(scenario)
        if trial.complaint:
            raise ScenarioFailed(self._shrunk(trial))
        if len(scenario) == 1:
            self._alone.append(trial)
        return trial

    def _shrunk(self, failed: Trial) -> Trial:
        """Of a pair, the first is known to pass. The second may fail alone, or after a shorter way there."""
        if len(failed.scenario) < 2:
            return failed
        second = failed.scenario[1]
        leads = (each for each in sorted(self._alone, key=_length) if second in dict(_further(each)))
        others = [(second,), *((*lead.scenario, second) for lead in leads)]
        for scenario in [each for each in others if each not in self.tried][:_MAX_SHRINKS]:
            trial = self._judge.try_out(scenario)
            if trial.complaint and (len(trial.struck), trial.length) < (len(failed.struck), failed.length):
                failed = trial
        return failed


def _default_budget(length: int) -> int:
    return min(max(_EACH * length, _FEWEST), _MOST, max(_EXECUTIONS // length, _AT_LEAST))


def _further(trial: Trial) -> Iterator[tuple[PlannedFault, FaultOpportunity]]:
    return ((PlannedFault(kind, each.site), each) for each in trial.openings for kind in each.kinds)


def _length(trial: Trial) -> int:
    return trial.length


def _undone(trial: Trial) -> tuple[int, int]:
    return -len({opening.site for opening in trial.openings if opening.undoes_result}), trial.length
