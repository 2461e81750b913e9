"""Runs seeds and judges them, in this process or in several."""

import gc
import signal
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tests.simulator.breaks import BREAKS
from tests.simulator.checker import OF_GRAPHS, OF_WORKFLOWS, Violation, judge
from tests.simulator.coverage import reached_in
from tests.simulator.environment.isolation import isolated
from tests.simulator.simulation import has_workflows, simulate

_BATCH = 250
_LONGEST_CPU_S = 20


class Spinning(BaseException):
    """One seed has used far more CPU time than any should."""


@dataclass
class Tally:
    """`failed` has each failing seed's violations. `tested` counts clauses, and `reached` all else."""

    seeds: int = 0
    events: int = 0
    failed: dict = field(default_factory=dict)
    tested: Counter = field(default_factory=Counter)
    reached: Counter = field(default_factory=Counter)

    def add(self, other):
        self.seeds, self.events = self.seeds + other.seeds, self.events + other.events
        self.failed |= other.failed
        self.tested += other.tested
        self.reached += other.reached


@contextmanager
def simulator(broken=None):
    """Gives a function from a seed to its evidence. `broken` names a fault to put into the engine."""
    engine = BREAKS[broken].apply() if broken else nullcontext()
    with tempfile.TemporaryDirectory() as folder, isolated() as isolation, engine, _rare_collections():
        yield partial(simulate, isolation=isolation, folder=Path(folder, "archive"))


def run_seeds(seeds, broken=None):
    tally = Tally()
    with simulator(broken) as evidence_of:
        for seed in seeds:
            tally.seeds += 1
            try:
                with _watchdog():
                    evidence = evidence_of(seed)
                    violations, tested = judge(evidence)
            except Spinning:
                tally.failed[seed] = [Violation("liveness", "no thread dies, spins or logs an error")]
                continue
            tally.events += len(evidence.tape)
            tally.tested.update(tested)
            tally.reached.update(reached_in(evidence))
            if violations:
                tally.failed[seed] = [each._replace(detail=str(each.detail)) for each in violations]
    return tally


def run_in_batches(seeds, jobs):
    """Gives a tally for each batch, in order."""
    batches = [seeds[at : at + _BATCH] for at in range(0, len(seeds), _BATCH)]
    if jobs == 1:
        yield from map(run_seeds, batches)
    else:
        with ProcessPoolExecutor(jobs) as pool:
            yield from pool.map(run_seeds, batches)


def first_to_catch(broken, seeds):
    """The first of these seeds on which the break's own check fails, and no thread dies."""
    with simulator(broken) as evidence_of:
        for seed in seeds:
            if BREAKS[broken].check not in (OF_WORKFLOWS if has_workflows(seed) else OF_GRAPHS):
                continue
            evidence = evidence_of(seed)
            if not evidence.mishaps and any(
                each.check == BREAKS[broken].check for each in judge(evidence)[0]
            ):
                return seed
    return None


@contextmanager
def _rare_collections():
    """Nearly all that a seed makes lives until its end, so looking for garbage before that is in vain."""
    before = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextmanager
def _watchdog():
    """A loop that never waits is beyond the scheduler's reach."""

    def interrupt(*_):
        raise Spinning

    if not hasattr(signal, "setitimer"):
        yield
        return
    before = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, _LONGEST_CPU_S, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
