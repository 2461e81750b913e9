"""Races among several engines, as rows of one table and panels of one plot."""

from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks import publishing, races
from benchmarks.contender import Figure as Measured
from benchmarks.races import Entry, Race
from benchmarks.short import days

COLOURS = {"ours": "tab:blue", "peer": "tab:orange", "queue only": "silver"}


class Heat(NamedTuple):
    """The target is against the best of `peers`. `ceilings` are plain queues, which run beside them."""

    title: str
    measure: str
    ours: Entry
    peers: dict[str, Entry]
    target: float
    ceilings: dict[str, Entry] = {}  # noqa: RUF012


class Field:
    def __init__(self, title: str, peers: Sequence[str], ceilings: Sequence[str], *, publish: bool) -> None:
        self._title, self._publish = title, publish
        # For each race and each engine in it, the figure of each round.
        self.rounds: dict[str, dict[str, Sequence[Measured]]] = {}
        self.days: set[str] = set()
        self._names, self._ceilings = ["ours", *peers, *ceilings], ceilings
        self._medians: dict[str, dict[str, float]] = {}
        races.heading(title, *peers, *(f"*{name}*" for name in ceilings))

    def run(self, heat: Heat, empty: Callable[[], str], rounds: int) -> bool:
        entries = {"ours": heat.ours, **heat.peers, **heat.ceilings}
        race = Race(heat.title, heat.measure, heat.ours, tuple(entries.values())[1:], heat.target)
        with races.contenders(race, empty) as running:
            figures = races.measure(race, running, rounds)
        found = self.rounds[heat.title] = dict(zip(entries, zip(*figures, strict=True), strict=True))
        self._medians[heat.title] = {name: median(each) for name, each in found.items()}
        cells = [_cell(race, found[name]) if name in found else "" for name in self._names]
        ratios = races.ratios_to_best(race, [row[: len(heat.peers) + 1] for row in figures])
        if self._publish:
            by_day = days.add_today(self._title, heat.title, ratios)
            ratios, self.days = (
                [ratio for each in by_day.values() for ratio in each],
                self.days | by_day.keys(),
            )
        return races.verdict(race, cells, ratios)

    def plot(self, name: str, panels: int) -> None:
        """Of its first races."""
        figure = Figure(figsize=(9, (0.7 + 0.24 * len(self._names)) * panels / 2), layout="constrained")
        for axes, (title, medians) in zip(
            figure.subplots(panels // 2, 2).flat, self._medians.items(), strict=False
        ):
            kinds = ["ours", *("queue only" if each in self._ceilings else "peer" for each in [*medians][1:])]
            bars = axes.barh(list(medians), list(medians.values()), color=list(map(COLOURS.get, kinds)))
            axes.bar_label(bars, fmt=lambda value: f"{value:,.{0 if value > 99 else 1}f}", padding=3)
            axes.invert_yaxis()
            axes.margins(x=0.15)
            axes.set_title(title.replace("`", ""), fontsize=9)
        publishing.save(name, figure)


def _cell(race: Race, figures: Sequence[Measured]) -> str:
    """The median, and beside a rate the CPU milliseconds a saga."""
    cpu_ms = [each.cpu_ms for each in figures if isinstance(each, Measured)]
    return race.written(median(figures)) + (f" [{median(cpu_ms):.2f}]" if cpu_ms else "")
