"""Measures contenders in alternating rounds, and prints each figure against its target."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.contender import Contender

_recorded: list[str] = []


class Options(NamedTuple):
    tables: Collection[str]
    rounds: int
    runs: int
    publish: bool


class Entry(NamedTuple):
    """`count` sagas make one round. `module` is given an empty database's URL, and then `arguments`.

    `measure` stands in for the race's. With `folder`, the module runs from there.
    """

    module: str
    count: int
    arguments: tuple[object, ...] = ()
    measure: str | None = None
    folder: Path | None = None


class Race(NamedTuple):
    """`target` is for our figure over that of the best peer in the same round."""

    title: str
    measure: str
    ours: Entry
    peers: tuple[Entry, ...]
    target: float

    @property
    def lower_is_better(self) -> bool:
        return self.measure == "latency"

    def written(self, figure: float) -> str:
        return f"{figure:,.{2 if self.lower_is_better else 0}f}"


@contextmanager
def recording() -> Iterator[list[str]]:
    """Gives the lines that are printed from now on."""
    _recorded.clear()
    yield _recorded


def _say(line: str) -> None:
    _recorded.append(line)
    print(line, flush=True)


def heading(title: str, *peers: str) -> None:
    columns = [title, "ours", *peers, "ratio (range)", "target", ""]
    _say(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def report(*cells: str, met: bool) -> bool:
    _say(f"| {' | '.join(cells)} | {'met' if met else '**missed**'} |")
    return met


def note(*cells: str) -> None:
    """A row that has no target."""
    _say(f"| {' | '.join(cells)} | |")


def spread(ratios: list[float]) -> str:
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def compared(
    title: str,
    pairs: list[tuple[float, float]],
    target: str,
    passes: Callable[[float], bool],
    digits: int = 0,
) -> bool:
    """Each pair is of one round, and `passes` judges the median of their ratios."""
    ratios = [first / second for first, second in pairs]
    medians = [f"{median(column):,.{digits}f}" for column in zip(*pairs, strict=True)]
    return report(title, *medians, spread(ratios), target, met=passes(median(ratios)))


def run(race: Race, empty_database: Callable[[], str], rounds: int) -> bool:
    with contenders(race, empty_database) as running:
        return judge(race, running, rounds)


@contextmanager
def contenders(race: Race, empty_database: Callable[[], str]) -> Iterator[dict[Entry, Contender]]:
    """Ours first."""
    with ExitStack() as stack:
        yield {
            entry: stack.enter_context(
                closing(Contender(entry.module, empty_database(), *entry.arguments, folder=entry.folder))
            )
            for entry in (race.ours, *race.peers)
        }


def judge(race: Race, running: dict[Entry, Contender], rounds: int) -> bool:
    figures = measure(race, running, rounds)
    cells = [race.written(median(column)) for column in zip(*figures, strict=True)]
    return verdict(race, cells, ratios_to_best(race, figures))


def ratios_to_best(race: Race, figures: list[list[float]]) -> list[float]:
    best = min if race.lower_is_better else max
    return [ours / best(peers) for ours, *peers in figures]


def verdict(race: Race, cells: list[str], ratios: list[float]) -> bool:
    met = median(ratios) <= race.target if race.lower_is_better else median(ratios) >= race.target
    target = f"{'at most' if race.lower_is_better else 'at least'} {race.target:.3g}"
    return report(race.title, *cells, spread(ratios), target, met=met)


def measure(race: Race, running: dict[Entry, Contender], rounds: int) -> list[list[float]]:
    """One row a round, ours first."""
    entries, figures = list(running), []
    for number in range(rounds + 1):
        order = entries[:: 1 if number % 2 else -1]
        found = {entry: running[entry].measure(entry.measure or race.measure, entry.count) for entry in order}
        figures.append([found[entry] for entry in entries])
    # The first round only warms them up.
    return figures[1:]
