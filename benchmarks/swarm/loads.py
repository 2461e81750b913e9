"""The loads that policies are tried on. Times are in seconds."""

import csv
from pathlib import Path
from random import Random
from statistics import fmean
from typing import NamedTuple

WORKERS = 8
MEAN_S = 0.3
TASKS = 120
WORKFLOWS = Path(__file__).resolve().parents[3] / "shared" / "workflows"


class Load(NamedTuple):
    """Task i arrives at `arrivals[i]`. Half of the workers take `slowdown` times as long.

    Task i is on topic i modulo the number of workers, and takes `cold_s` more if its worker's last was not.
    """

    seconds: list[float]
    arrivals: list[float]
    slowdown: float = 1
    cold_s: float = 0

    def factor(self, worker: int) -> float:
        return self.slowdown if worker % 2 else 1

    def lower_bound(self) -> float:
        """No schedule ends before any one task can, or before the work that has yet to arrive can be done."""
        speed = sum(1 / self.factor(worker) for worker in range(WORKERS))
        tasks = list(zip(self.arrivals, self.seconds, strict=True))
        shared = (
            start + sum(took for at, took in tasks if at >= start) / speed for start in set(self.arrivals)
        )
        # Every worker begins cold.
        return max(*shared, *(at + took for at, took in tasks)) + self.cold_s


def at_once(seconds: list[float], mean_s: float = MEAN_S, **others: float) -> Load:
    scale = mean_s / fmean(seconds)
    return Load([each * scale for each in seconds], [0] * len(seconds), **others)


def skewed(seed: int, sigma: float, **others: float) -> Load:
    """Log-normal task times. With a sigma of 0 they are all the same."""
    random = Random(seed)
    return at_once([random.lognormvariate(0, sigma) for _ in range(TASKS)], **others)


def bursty(seed: int) -> Load:
    """Five bursts, each of which would keep the workers busy for nine tenths of the time until the next."""
    size = TASKS // 5
    gap_s = size * MEAN_S / WORKERS / 0.9
    return skewed(seed, 0.5)._replace(arrivals=[index // size * gap_s for index in range(TASKS)])


def workflow(path: Path) -> Load:
    with path.open(newline="", encoding="utf-8") as file:
        return at_once([float(row["seconds"]) for row in csv.DictReader(file)])
