"""The CPU time that a saga costs us, beside the last release, and that it costs PostgreSQL, beside Absurd."""

import io
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from benchmarks import races
from benchmarks.contender import Figure
from benchmarks.races import Entry, Race
from benchmarks.short.heats import ours

RELEASE = "941cd11"
ROOT = Path(__file__).resolve().parents[2]
WAYS = {"`start_many`": ("in_bulk", 2_000), "one by one": ("one_by_one", 500)}


def beside_release(empty: Callable[[], str], rounds: int) -> list[bool]:
    met = []
    with _checked_out(RELEASE) as folder:
        for way, (measure, count) in WAYS.items():
            race = Race(
                "", measure, ours(count), (Entry("short.ours", count, ("released",), folder=folder),), 0
            )
            with races.contenders(race, empty) as running:
                pairs = [(new.cpu_ms, old.cpu_ms) for new, old in races.measure(race, running, rounds)]
            title = f"CPU ms a saga, {way}; commit {RELEASE}"
            met.append(races.compared(title, pairs, "at most 0.5", lambda ratio: ratio <= 0.5, digits=2))
    return met


def of_server(figures: dict[str, dict[str, Sequence[Figure]]]) -> list[bool]:
    """`figures` has, for each way of starting and each engine, the rate of each round."""
    met = []
    for way, rates in figures.items():
        rounds = zip(rates["ours"], rates["Absurd"], strict=True)
        pairs = [(own.server_cpu_ms, other.server_cpu_ms) for own, other in rounds]
        title = f"PostgreSQL's CPU ms a saga, {way}; Absurd"
        met.append(races.compared(title, pairs, "at most 0.333", lambda ratio: ratio <= 1 / 3, digits=2))
        ceilings = [f"{1000 / median(column):,.0f}" for column in zip(*pairs, strict=True)]
        races.note("the estimated ceiling that follows, sagas a second for each core", *ceilings, "", "")
    return met


@contextmanager
def _checked_out(commit: str) -> Iterator[Path]:
    """Gives a folder that has the engine of that commit, and today's benchmarks."""
    archive = subprocess.run(
        ["git", "archive", commit, "orchestrator", "migrations"], cwd=ROOT, capture_output=True, check=True
    )
    with tempfile.TemporaryDirectory() as name, tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(name, filter="data")
        shutil.copytree(ROOT / "benchmarks", Path(name, "benchmarks"))
        # Today's package is installed, and makes Alembic import this module.
        Path(name, "orchestrator/store/alembic_plugin.py").write_text("def setup(plugin): pass\n")
        yield Path(name)
