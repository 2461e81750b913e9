"""Measures us beside DBOS in alternating rounds, and prints each figure against its target."""

import argparse
import os
import platform
import sqlite3
import sys
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.contender import Contender
from benchmarks.footprint import footprint


class Race(NamedTuple):
    """Each side is a measure's name and its count of sagas. `target` is for our figure over the peer's."""

    title: str
    ours: tuple[str, int]
    peer: tuple[str, int]
    target: float
    lower_is_better: bool = False


RACES = (
    Race("Sagas a second, started one by one", ("one_by_one", 2_000), ("rate", 200), 6),
    Race("Sagas a second, `start_many`", ("in_bulk", 5_000), ("rate", 200), 12),
    Race("Start to result, p50, ms", ("latency", 400), ("latency", 150), 1 / 3, lower_is_better=True),
)


def race(each: Race, folder: Path, rounds: int) -> bool:
    """Both sides begin with an empty database."""
    folder.mkdir()
    pairs = []
    with closing(Contender("ours", folder)) as ours, closing(Contender("peer_dbos", folder)) as peer:
        # The first round warms both up, and is left out. Who goes first alternates.
        for number in range(rounds + 1):
            order = [(ours, each.ours), (peer, each.peer)][:: 1 if number % 2 else -1]
            figures = {contender: contender.measure(*measure) for contender, measure in order}
            pairs.append((figures[ours], figures[peer]))
    ratios = [mine / theirs for mine, theirs in pairs[1:]]
    mine, theirs = (median(side) for side in zip(*pairs[1:], strict=True))
    digits = 2 if each.lower_is_better else 0
    met = median(ratios) <= each.target if each.lower_is_better else median(ratios) >= each.target
    ratio = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    target = f"{'at most' if each.lower_is_better else 'at least'} {each.target:.3g}"
    return report(each.title, f"{mine:,.{digits}f}", f"{theirs:,.{digits}f}", ratio, target, met=met)


def report(*cells: str, met: bool) -> bool:
    print(f"| {' | '.join(cells)} | {'met' if met else 'MISSED'} |", flush=True)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument(
        "--runs", type=int, default=100_000, help="runs for the memory figure; 0 leaves it out"
    )
    parser.add_argument("--folder", default=".", help="where the databases go: a real disk, not tmpfs")
    options = parser.parse_args()
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}\n")
    print(f"| | ours | DBOS {version('dbos')} | ratio (range) | target | |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=options.folder) as name:
        folder = Path(name).absolute()
        met = [race(each, folder / each.ours[0], options.rounds) for each in RACES]
        if options.runs:
            megabytes, percent = footprint(folder, options.runs)
            title = f"Worker's peak MB through {options.runs:,} runs"
            met.append(report(title, f"{megabytes:.0f}", "", "", "under 120", met=megabytes < 120))
            met.append(
                report("Idle worker, % of a core", f"{percent:.1f}", "", "", "under 2", met=percent < 2)
            )
    return 0 if all(met) else 1


sys.exit(main())
