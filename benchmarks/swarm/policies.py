"""Round robin, pull and stealing, on the same loads and the same eight worker processes."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import groupby, pairwise
from statistics import median
from typing import NamedTuple

from benchmarks.swarm import ideal, loads, page
from benchmarks.swarm.crew import Crew, Databases, ended
from benchmarks.swarm.loads import MEAN_S, WORKERS, Load
from orchestrator import Context, Orchestrator, Queue, Saga

TARGET = 1.15
# The mean task time in the search for crossovers, which takes many more runs.
SWEPT_S = 0.12
QUEUES = [
    Queue("round robin", policy="round_robin", steal=False),
    Queue("pull"),
    Queue("stealing", policy="round_robin"),
]
POLICIES = [queue.name for queue in QUEUES]
SAGAS = {policy: Saga(policy) for policy in POLICIES}
# What this worker's process last worked on.
_warm: list[object] = [None]


def work(ctx: Context) -> None:
    seconds, slowdown, cold_s, topic = ctx.input
    was_warm, _warm[0] = _warm[0] == topic, topic
    time.sleep(seconds * (slowdown if int(ctx.worker[1:]) % 2 else 1) + (0 if was_warm else cold_s))


for name, saga in SAGAS.items():
    saga.step(work, queue=name)


class Figures(NamedTuple):
    """A makespan over its lower bound, and over that of the same policy with no overhead."""

    over_bound: float
    over_ideal: float


def named_loads(databases: Databases, rounds: int) -> bool:
    made = {
        "uniform": partial(loads.skewed, sigma=0),
        "bursty": loads.bursty,
        "heavy-tailed": partial(loads.skewed, sigma=1.5),
        "unequal speed": partial(loads.skewed, sigma=0.25, slowdown=4),
        "warm cache": partial(loads.skewed, sigma=0.25, cold_s=MEAN_S),
    }
    real = {path.stem: loads.workflow(path) for path in sorted(loads.WORKFLOWS.glob("*.csv"))}
    named = {name: list(map(make, range(rounds))) for name, make in made.items()}
    named |= {name: [load] for name, load in real.items()}
    if not real:
        print(f"{loads.WORKFLOWS} is absent, so the real task times are left out.")
    found = {}
    for database, empty in databases.items():
        with _working(empty()) as app:
            found[database] = {name: _compare(app, each) for name, each in named.items()}
    rows = [
        [
            name,
            *(
                " / ".join(f"{each[name][policy][kind]:.2f}" for each in found.values())
                for kind, policy in _COLUMNS
            ),
        ]
        for name in named
    ]
    page.table("loads", ["load", *POLICIES, "pull, over no overhead", "stealing, over no overhead"], rows)
    page.bars(
        "loads",
        list(named),
        {
            db: {policy: [each[name][policy].over_bound for name in named] for policy in POLICIES}
            for db, each in found.items()
        },
        "makespan / lower bound",
    )
    skewed = [
        each[name] for each in found.values() for name in named if name not in ("uniform", "warm cache")
    ]
    worst = max(figures[policy].over_ideal for figures in skewed for policy in POLICIES[1:])
    return page.verdict("loads-target", "On a skewed load, the worst ratio to the ideal time", worst, TARGET)


_COLUMNS = [*((0, policy) for policy in POLICIES), (1, "pull"), (1, "stealing")]


def crossovers(databases: Databases, rounds: int) -> bool:
    quick = partial(loads.skewed, mean_s=SWEPT_S)
    sweeps: dict[str, tuple[list[float], Callable[[float, int], Load]]] = {
        "spread of task times (sigma)": ([0, 0.1, 0.25, 0.5, 1, 1.5], lambda x, seed: quick(seed, x)),
        "slowdown of half the workers": (
            [1, 1.1, 1.5, 2, 4],
            lambda x, seed: quick(seed, 0, slowdown=x),
        ),
        "cold start, in mean task times": (
            [0, 0.1, 0.25, 0.5, 1, 2, 4],
            lambda x, seed: quick(seed, 0.5, cold_s=x * SWEPT_S),
        ),
    }
    panels, rows = {}, []
    with _working(databases["SQLite"]()) as app:
        for title, (xs, make) in sweeps.items():
            found = [_compare(app, [make(x, seed) for seed in range(rounds)]) for x in xs]
            lines = {policy: [each[policy].over_bound for each in found] for policy in POLICIES}
            panels[title] = xs, lines
            rows.append(
                [title, *(_where_no_worse(xs, lines["round robin"], lines[other]) for other in POLICIES[1:])]
            )
    page.lines("crossovers", panels, ["makespan / lower bound"] * 3)
    page.table("crossovers", ["as this grows", "round robin is as good as pull", "and as stealing"], rows)
    return True


def grain(databases: Databases, rounds: int) -> bool:
    sizes, panels = [0.0001, 0.001, 0.01, 0.08, 0.3, 1], {}

    def load(size: float) -> Load:
        count = WORKERS * min(max(round(1 / size), 2), 50)
        return Load([size] * count, [0] * count)

    for database, empty in databases.items():
        with _working(empty()) as app:
            found = [_compare(app, [load(size)] * rounds) for size in sizes]
        lines = {policy: [100 / each[policy].over_bound for each in found] for policy in POLICIES}
        panels[f"task time in ms, on {database}"] = [size * 1000 for size in sizes], lines
    page.lines("grain", panels, ["efficiency, %"] * 2, log=True)
    rows = [
        [
            policy,
            *(
                " / ".join(f"{lines[policy][at]:.1f}%" for _, lines in panels.values())
                for at in range(len(sizes))
            ),
        ]
        for policy in POLICIES
    ]
    page.table("grain", ["task time", *(f"{size * 1000:,g} ms" for size in sizes)], rows)
    pulled = {
        name: lines["pull"][sizes.index(0.01)]
        for name, (_, lines) in zip(databases, panels.values(), strict=True)
    }
    return page.verdicts(
        "grain-target",
        [
            (f"Pull with 10 ms tasks, {name}", f"{each:.0f}%", "at least 80%", each >= 80)
            for name, each in pulled.items()
        ],
    )


@contextmanager
def _working(url: str) -> Iterator[Orchestrator]:
    with (
        Orchestrator(url, queues=QUEUES) as app,
        closing(Crew(app, url, SAGAS.values(), concurrency=1)) as crew,
    ):
        crew.grow_to(WORKERS)
        for policy in POLICIES:
            _run(app, Load([0] * 4 * WORKERS, [0] * 4 * WORKERS), policy)
        yield app


def _compare(app: Orchestrator, rounds: list[Load]) -> dict[str, Figures]:
    """The policies take turns on each round's load."""
    found = {policy: [] for policy in POLICIES}
    for load in rounds:
        for policy in POLICIES:
            took_s, first = _run(app, load, policy)
            found[policy].append((took_s / load.lower_bound(), took_s / ideal.makespan(load, policy, first)))
    return {policy: Figures(*map(median, zip(*each, strict=True))) for policy, each in found.items()}


def _run(app: Orchestrator, load: Load, policy: str) -> tuple[float, int]:
    """The makespan, from just before the first start, and the worker that was dealt the first task."""
    runs, began = [], time.time()
    for at, tasks in groupby(range(len(load.seconds)), load.arrivals.__getitem__):
        inputs = [[load.seconds[task], load.slowdown, load.cold_s, [began, task % WORKERS]] for task in tasks]
        time.sleep(max(began + at - time.time(), 0))
        runs += app.start_many(SAGAS[policy], inputs)
    took_s = ended(app, runs) - began
    return took_s, int(next(event.data["worker"] for event in runs[0].events() if "worker" in event.data)[1:])


def _where_no_worse(xs: list[float], ours: list[float], theirs: list[float]) -> str:
    """To within 2%, which is the noise. A crossing is interpolated."""
    leads = [other * 1.02 - own for own, other in zip(ours, theirs, strict=True)]
    words = [
        f"{'up to' if before >= 0 else 'from'} {x0 + (x1 - x0) * before / (before - after):.2g}"
        for (x0, before), (x1, after) in pairwise(zip(xs, leads, strict=True))
        if (before >= 0) != (after >= 0)
    ]
    return ", ".join(words) or ("throughout" if leads[0] >= 0 else "nowhere")
