"""Keeps workers and servers under a steady load on both databases, and fails if any of them grows."""

import argparse
import csv
import math
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.chaos.soak.judge import BOUNDS, Sample, grown, levels
from tests.chaos.soak.running import Soak
from tests.chaos.table import print_table
from tests.servers.base import Missing


def positive(text):
    if not 0 < float(text) < math.inf:
        raise ValueError
    return float(text)


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.soak", description=__doc__)
    add = parser.add_argument
    add("--minutes", type=positive, default=30, help="the first third is a warm-up (default: 30)")
    add("--rate", type=positive, default=1.5, help="errands a second on each database (default: 1.5)")
    return parser.parse_args()


def report(samples, figures):
    """Prints the tables, and gives the failures in words."""
    rows = [["", "memory, MiB", "threads", "handles"]]
    for name, series in samples.items():
        pairs = zip(*levels(series), strict=True)
        rows.append([name, *(f"{round(early, 1):g} -> {round(late, 1):g}" for early, late in pairs)])
    print_table([*rows, ["may rise by", *BOUNDS]])
    print()
    print_table(
        [["", *figures], *([what, *(each[what] for each in figures.values())] for what in figures["sqlite"])]
    )
    return [
        *(f"the {name} grew in {what}" for name, series in samples.items() for what in grown(series)),
        *(f"no {what} on {name}" for name, each in figures.items() for what in each if not each[what]),
    ]


def keep_samples(folder, samples):
    with (folder / "samples.csv").open("w", newline="") as file:
        rows = ([name, *each] for name, series in samples.items() for each in series)
        csv.writer(file).writerows([["process", *Sample._fields], *rows])


def main():
    options = parse()
    # So that the processes are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"Soaking for {options.minutes:g} minutes in {folder}, which is kept if it fails.", flush=True)
    try:
        with Soak(folder) as soak:
            samples = soak.run(options.minutes * 60, options.rate)
            figures = {name: load.figures() for name, load in soak.loads.items()}
    except Missing as error:
        shutil.rmtree(folder)
        print(f"This {error}", file=sys.stderr)
        return 2
    failures = report(samples, figures)
    for failure in failures:
        print(f"FAILED: {failure}")
    if failures:
        keep_samples(folder, samples)
    else:
        shutil.rmtree(folder)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
