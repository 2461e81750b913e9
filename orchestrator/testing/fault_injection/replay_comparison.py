"""This module finds code that misbehaves because a step runs again from its first line after a wait.

It runs a test scenario in two modes, and compares the outcomes. In one, each step resumes where it waited
("in place"). In the other, each step reruns from its first line ("entered again"). A worker may do either.
A call of a step counts as a wait, and so does the end of a workflow's function.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from orchestrator.events.descriptions import short_json
from orchestrator.text import capitalize_first

# A difference is reported only if it repeats this many times, which a random value would not.
_CONFIRMATIONS = 12
_MAX_SHOWN = 5
_MAX_VALUE_CHARS = 100
_MAX_WAITS_TRIED = 20
# This name of a wait stands for the return of a workflow's function, before its result is recorded.
THE_END = "the end"

_STEP_ADVICE = (
    "after a wait, a worker enters the function from its top, with time moved on. Put each effect before "
    "that wait in a checkpoint, as in ctx.checkpoint('name', function), and give its service "
    "ctx.idempotency_key. Read outside data in a checkpoint too, and the time with ctx.now()."
)
_WORKFLOW_ADVICE = (
    "after a crash or a wait, a worker replays the function from its top, with time moved on. Move each "
    "effect, and each read of outside data, into a step."
)


class ObservedWait(NamedTuple):
    """An `ObservedWait` names a wait in a step's code, identically for every fan-out item and test run."""

    task: str
    name: str
    is_in_workflow: bool = False

    def __str__(self) -> str:
        return f"{self.name} of {self.task}"


class Observation(NamedTuple):
    """An `Observation` holds what could be seen of one test run of a saga, for comparison with another.

    `values` are the statuses and results, and `effects` counts the side effects. `resumed` has the waits at
    which a step was paused and resumed, and not rerun from its first line.
    """

    problem: str | None
    values: dict[str, Any]
    effects: dict[str, float]
    resumed: set[ObservedWait]


class WaitDifference(NamedTuple):
    """A `WaitDifference` is a result or side effect that changes if a step reruns from the top after a wait.

    `in_place` is its value when the step resumes where it waited, and `again` its value when the step reruns.
    """

    what: str
    in_place: Any
    again: Any
    is_effect: bool = False

    def __str__(self) -> str:
        return (
            f"{capitalize_first(self.what)} is {short_json(self.in_place, _MAX_VALUE_CHARS)} "
            "when resumed in place, "
            f"and {short_json(self.again, _MAX_VALUE_CHARS)} when entered again."
        )


class WaitComparison:
    """A `WaitComparison` finds what changes in a test if steps resume at their waits instead of rerunning.

    `observe` does one such run. It takes the waits after which a step reruns from its first line (None for
    all), and whether to call the user's `check` function. `again` is what was observed when every step reran.
    """

    def __init__(
        self,
        observe: Callable[[set[ObservedWait] | None, bool], Observation],
        again: Observation,
        waits: list[ObservedWait],
    ) -> None:
        self.in_place = observe(set(), True)
        self._observe, self._again = observe, again
        self._waits = [wait for wait in waits if wait in self.in_place.resumed]
        self.values: list[WaitDifference] = []
        self.effects: list[WaitDifference] = []
        if self._waits and not (again.problem and self.in_place.problem):
            self._confirm()

    def problem(self, *, by_effects: bool) -> str | None:
        """Returns the message with which the test scenario fails, or None if it passes.

        With `by_effects`, any side effect that a step repeats after a wait is a failure. That is for tests
        which have no `check` function to say which effects matter.
        """
        again, in_place = self._again.problem, self.in_place.problem
        if not self._waits or (again and in_place):
            return again
        # A check that sees what earlier runs left, or that depends on chance, proves nothing about waits.
        if (again or in_place) and not self._verdicts_repeat():
            return again
        shown = [*self.effects, *self.values]
        if again:
            waits = self._find_responsible_waits(lambda observation: bool(observation.problem))
            lines = [again, "It passes when each step goes on from its wait."]
        elif in_place:
            waits = self._find_responsible_waits(lambda observation: not observation.problem)
            lines = [
                in_place,
                "That is when each step goes on from its wait. It passes only by running again.",
            ]
        elif found := (self.effects if by_effects else []) + self.values:
            shown, first = found, found[0]
            waits = self._find_responsible_waits(
                lambda observation: _observed(observation, first) != first.in_place
            )
            lines = ["The outcome depends on whether a step goes on from its wait, or is entered again."]
        else:
            return None
        lines += [f"  {each}" for each in shown[:_MAX_SHOWN]]
        advice = _WORKFLOW_ADVICE if waits[0].is_in_workflow else _STEP_ADVICE
        lines.append(f"The code before {' and '.join(map(str, waits))} ran again: {advice}")
        if by_effects and self.effects:
            lines.append("If that is safe to repeat, give check=, which then decides which effects matter.")
        return "\n".join(lines)

    def _verdicts_repeat(self) -> bool:
        """Returns whether the scenario's verdict is stable, both with steps resumed and with steps rerun.

        Each of the two modes runs twice more, and must pass or fail as it did before.
        """
        expected = (None, self._again), (set[ObservedWait](), self.in_place)
        return all(
            bool(self._observe(waits, True).problem) == bool(observation.problem)
            for waits, observation in expected * 2
        )

    def _confirm(self) -> None:
        """Finds how a saga's outcome differs if waiting steps continue in place, instead of running again
        from the top.

        Only differences that recur in many trials are kept. That rules out random ids, times, and state left
        by an earlier trial.
        """
        in_place, again = self.in_place, self._again
        values = [
            WaitDifference(what, in_place.values.get(what), again.values.get(what))
            for what in in_place.values | again.values
        ]
        effects = [
            WaitDifference(what, in_place.effects.get(what, 0), count, True)
            for what, count in again.effects.items()
        ]
        found = [each for each in (*values, *effects) if each.in_place != each.again]
        # Each mode runs after itself and after the other, so that a value which alternates is dropped too.
        for is_again in (False, True, True, False) * (_CONFIRMATIONS // 2):
            if found:
                observation = self._observe(None if is_again else set(), False)
                found = [
                    each
                    for each in found
                    if _observed(observation, each) == (each.again if is_again else each.in_place)
                ]
        self.values = [each for each in found if not each.is_effect]
        self.effects = [each for each in found if each.is_effect]

    def _find_responsible_waits(self, shows: Callable[[Observation], bool]) -> list[ObservedWait]:
        """Returns the wait that causes the problem, by rerunning after one wait at a time.

        `shows` tells whether a test run has the problem. If no single wait causes it, several are returned.
        """
        if len(self._waits) == 1:
            return self._waits
        alone = ([wait] for wait in self._waits[:_MAX_WAITS_TRIED] if shows(self._observe({wait}, True)))
        return next(alone, self._waits[:_MAX_SHOWN])


def leaf_values(what: str, value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each leaf of a nested value with its path, so that two results can be compared leaf by leaf.

    A leaf that differs in every run, such as an id, can then be ignored while the others are still compared.
    """
    if isinstance(value, dict | list) and value:
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaf_values(what, each, f"{path}[{key!r}]")
    else:
        yield f"{what}{path and ' at ' + path}", value


def _observed(observation: Observation, difference: WaitDifference) -> Any:
    return (
        observation.effects.get(difference.what, 0)
        if difference.is_effect
        else observation.values.get(difference.what)
    )
