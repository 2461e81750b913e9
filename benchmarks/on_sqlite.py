"""Beside DBOS, each on a SQLite file."""

import itertools
import sqlite3
from collections.abc import Collection, Iterator
from importlib.metadata import version
from pathlib import Path

from benchmarks import coordination, forensics, long_lived, proving, races, serving
from benchmarks.footprint import footprint
from benchmarks.races import Entry, Race, report


def _race(title: str, measure: str, ours: int, theirs: int, target: float) -> Race:
    return Race(title, measure, Entry("ours", ours), (Entry("peer_dbos", theirs, (1,)),), target)


RACES = (
    _race("Sagas a second, started one by one", "one_by_one", 2_000, 200, 6),
    _race("Sagas a second, `start_many`", "in_bulk", 5_000, 200, 12),
    _race("Start to result, p50, ms", "latency", 400, 150, 1 / 3),
)


def measure(folder: Path, rounds: int, runs: int, tables: Collection[str]) -> list[bool]:
    urls = (f"sqlite:///{folder}/{number}.db" for number in itertools.count())
    met = _three_steps(urls, rounds, runs) if "short" in tables else []
    met += long_lived.measure("SQLite", urls.__next__, rounds, runs) if "long" in tables else []
    met += coordination.measure("SQLite", urls.__next__, rounds, runs) if "coordination" in tables else []
    met += proving.measure(urls.__next__, rounds) if "prove" in tables else []
    if runs and "forensics" in tables:
        met += forensics.measure("SQLite", urls.__next__, folder, rounds, runs)
    return met + (serving.measure("SQLite", urls.__next__, rounds, runs) if "server" in tables else [])


def _three_steps(urls: Iterator[str], rounds: int, runs: int) -> list[bool]:
    races.heading(f"SQLite {sqlite3.sqlite_version}", f"DBOS {version('dbos')}")
    met = [races.run(race, urls.__next__, rounds) for race in RACES]
    if runs:
        megabytes, percent, _ = footprint(next(urls), runs)
        title = f"Worker's peak MB through {runs:,} runs"
        met.append(report(title, f"{megabytes:.0f}", "", "", "under 120", met=megabytes < 120))
        met.append(report("Idle worker, % of a core", f"{percent:.1f}", "", "", "under 2", met=percent < 2))
    return met
