"""Samples a process, and says whether it has grown."""

from statistics import median
from typing import NamedTuple


class Sample(NamedTuple):
    memory: float
    threads: int
    handles: int


# How much each may rise; memory in MiB.
BOUNDS = Sample(memory=2, threads=2, handles=2)


def sample(process):
    with process.oneshot():
        return Sample(process.memory_info().rss / 2**20, process.num_threads(), process.num_fds())


def levels(samples):
    """The levels in the sixth that follows the warm-up, which is the first third, and in the last sixth."""
    width = max(len(samples) // 6, 1)
    windows = samples[len(samples) // 3 :][:width], samples[-width:]
    return [_level(*zip(*window, strict=True)) for window in windows]


def _level(memory, threads, handles):
    """Threads and connections come and go with the steps in flight. A leak raises the least of them."""
    return Sample(median(memory), min(threads), min(handles))


def grown(samples):
    """The names of the measures that rose by more than their bounds."""
    measures = zip(Sample._fields, *levels(samples), BOUNDS, strict=True)
    return [name for name, early, late, bound in measures if late - early > bound]
