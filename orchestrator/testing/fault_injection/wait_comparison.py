"""This module finds code that misbehaves because a step runs again from its top after a wait.

It runs a scenario in two modes, with the waits resumed in place and with the steps entered again, and
compares the outcomes.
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


class ObservedWait(NamedTuple):
    """An `ObservedWait` identifies a wait in words that are the same for all items and in all scenarios."""

    task: str
    name: str

    def __str__(self) -> str:
        return f"{self.name} of {self.task}"


class Observation(NamedTuple):
    """An `Observation` holds what could be seen of one run of a scenario.

    `values` are the statuses and results, `effects` counts the side effects, and `resumed` has the waits that
    were resumed in place.
    """

    problem: str | None
    values: dict[str, Any]
    effects: dict[str, float]
    resumed: set[ObservedWait]


class WaitDifference(NamedTuple):
    """A `WaitDifference` is a value or an effect that depends on whether a wait is resumed in place."""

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
    """A `WaitComparison` finds how a scenario differs when its waits are resumed in place.

    `observe` runs the scenario. It takes the waits after which to enter the step again, or None for all, and
    whether to call `check`. `again` is the observation with every step entered again.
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
        """Returns the message with which the scenario fails, or None if it passes.

        With `by_effects`, any repeated effect is a failure, because there is no `check` to say which effects
        matter.
        """
        again, in_place = self._again.problem, self.in_place.problem
        if not self._waits or (again and in_place):
            return again
        # A check that sees what earlier runs left, or that depends on chance, proves nothing about waits.
        if (again or in_place) and not self._verdicts_repeat():
            return again
        shown = [*self.effects, *self.values]
        if again:
            wait = self._find_responsible_wait(lambda observation: bool(observation.problem))
            lines = [again, "It passes when each step goes on from its wait."]
        elif in_place:
            wait = self._find_responsible_wait(lambda observation: not observation.problem)
            lines = [
                in_place,
                "That is when each step goes on from its wait. It passes only by running again.",
            ]
        elif found := (self.effects if by_effects else []) + self.values:
            shown, first = found, found[0]
            wait = self._find_responsible_wait(
                lambda observation: _observed(observation, first) != first.in_place
            )
            lines = ["The outcome depends on whether a step goes on from its wait, or is entered again."]
        else:
            return None
        lines += [f"  {each}" for each in shown[:_MAX_SHOWN]]
        lines.append(
            f"The code before {wait} ran again: after a wait, a worker enters the function from its top, "
            "with time moved on. Put each effect before that wait in a checkpoint, as in "
            "ctx.checkpoint('name', function), and give its service ctx.idempotency_key. Read outside data "
            "in a checkpoint too, and the time with ctx.now()."
        )
        if by_effects and self.effects:
            lines.append("If that is safe to repeat, give check=, which then decides which effects matter.")
        return "\n".join(lines)

    def _verdicts_repeat(self) -> bool:
        """Returns whether each mode passes or fails as before when it runs twice more."""
        expected = (None, self._again), (set[ObservedWait](), self.in_place)
        return all(
            bool(self._observe(waits, True).problem) == bool(observation.problem)
            for waits, observation in expected * 2
        )

    def _confirm(self) -> None:
        """Keeps only the differences that repeat, which drops ids, times and what earlier scenarios left."""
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

    def _find_responsible_wait(self, shows: Callable[[Observation], bool]) -> str:
        """Names the first wait that `shows` the problem when it alone makes its step run again."""
        if len(self._waits) == 1:
            return str(self._waits[0])
        alone = (wait for wait in self._waits[:_MAX_WAITS_TRIED] if shows(self._observe({wait}, True)))
        return str(next(alone, None) or " and ".join(map(str, self._waits[:_MAX_SHOWN])))


def leaf_values(what: str, value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each part of a nested value with its path, so that an id in a result does not hide the rest."""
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
