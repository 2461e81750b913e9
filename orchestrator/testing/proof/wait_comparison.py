"""Plays a scenario with its waits resumed in place and entered again, and says how the two ways differ."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from orchestrator.testing.run_history import short
from orchestrator.text import capital

# A value that is drawn by chance may differ between the ways too, but not in the same way so many times.
_CONFIRMATIONS = 12
_MAX_SHOWN = 5
_MAX_SUSPECTS = 20


class ObservedWait(NamedTuple):
    """`task` is in words, and the same for all items. So is `name` in all scenarios."""

    task: str
    name: str

    def __str__(self) -> str:
        return f"{self.name} of {self.task}"


class PlayResult(NamedTuple):
    """How one play went. `values` are its statuses and results, and `stayed` the waits resumed in place."""

    complaint: str | None
    values: dict[str, Any]
    effects: dict[str, float]
    stayed: set[ObservedWait]


class Difference(NamedTuple):
    what: str
    in_place: Any
    again: Any
    is_effect: bool = False

    def __str__(self) -> str:
        return (
            f"{capital(self.what)} is {short(self.in_place)} when resumed in place, "
            f"and {short(self.again)} when entered again."
        )


class Comparison:
    """`play` is given the waits to enter again, or None for all, and whether to call `check`."""

    def __init__(
        self,
        play: Callable[[set[ObservedWait] | None, bool], PlayResult],
        again: PlayResult,
        waits: list[ObservedWait],
    ) -> None:
        self.in_place = play(set(), True)
        self._play, self._again = play, again
        self._waits = [wait for wait in waits if wait in self.in_place.stayed]
        self.values: list[Difference] = []
        self.effects: list[Difference] = []
        if self._waits and not (again.complaint and self.in_place.complaint):
            self._confirm()

    def complaint(self, *, by_effects: bool) -> str | None:
        """`by_effects`: there is no `check` to say which effects matter."""
        again, in_place = self._again.complaint, self.in_place.complaint
        if not self._waits or (again and in_place):
            return again
        # A check that sees what earlier plays have left, or that depends on chance, says nothing of the ways.
        if (again or in_place) and not self._verdicts_repeat():
            return again
        shown = [*self.effects, *self.values]
        if again:
            wait = self._suspect(lambda way: bool(way.complaint))
            lines = [again, "It passes when each step goes on from its wait."]
        elif in_place:
            wait = self._suspect(lambda way: not way.complaint)
            lines = [
                in_place,
                "That is when each step goes on from its wait. It passes only by running again.",
            ]
        elif found := (self.effects if by_effects else []) + self.values:
            shown, first = found, found[0]
            wait = self._suspect(lambda way: _seen(way, first) != first.in_place)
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
            lines.append("If that is safe to repeat, give check=, which then judges effects.")
        return "\n".join(lines)

    def _verdicts_repeat(self) -> bool:
        ways = (None, self._again), (set[ObservedWait](), self.in_place)
        return all(bool(self._play(waits, True).complaint) == bool(way.complaint) for waits, way in ways * 2)

    def _confirm(self) -> None:
        """Ids, times and what earlier scenarios left differ in any two plays, so they are dropped."""
        in_place, again = self.in_place, self._again
        values = [
            Difference(what, in_place.values.get(what), again.values.get(what))
            for what in in_place.values | again.values
        ]
        effects = [
            Difference(what, in_place.effects.get(what, 0), count, True)
            for what, count in again.effects.items()
        ]
        found = [each for each in (*values, *effects) if each.in_place != each.again]
        # Each way follows itself and the other, so that a state which alternates is dropped too.
        for is_again in (False, True, True, False) * (_CONFIRMATIONS // 2):
            if found:
                way = self._play(None if is_again else set(), False)
                found = [
                    each for each in found if _seen(way, each) == (each.again if is_again else each.in_place)
                ]
        self.values = [each for each in found if not each.is_effect]
        self.effects = [each for each in found if each.is_effect]

    def _suspect(self, shows: Callable[[PlayResult], bool]) -> str:
        """The first wait that shows it when no other is entered again."""
        if len(self._waits) == 1:
            return str(self._waits[0])
        alone = (wait for wait in self._waits[:_MAX_SUSPECTS] if shows(self._play({wait}, True)))
        return str(next(alone, None) or " and ".join(map(str, self._waits[:_MAX_SHOWN])))


def leaves(what: str, value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each part by itself, so that an id in a result does not hide the rest."""
    if isinstance(value, dict | list) and value:
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(what, each, f"{path}[{key!r}]")
    else:
        yield f"{what}{path and ' at ' + path}", value


def _seen(way: PlayResult, difference: Difference) -> Any:
    return way.effects.get(difference.what, 0) if difference.is_effect else way.values.get(difference.what)
