"""A decision against its budget, and a view against the engine that writes what it reads."""

from collections.abc import Callable
from contextlib import closing

from benchmarks import races
from benchmarks.contender import Contender
from benchmarks.races import Entry, Race, report

OURS = "ours_coordination"
BUDGET_MS = 500
DECISIONS = 1_000


def measure(database: str, empty: Callable[[], str], rounds: int, runs: int) -> list[bool]:
    races.heading(f"Coordination on {database}", "compared with")
    writers = Entry(OURS, 3_000, (), "written_by_workers"), Entry(OURS, 10_000, (), "written_by_starts")
    race = Race(
        "Events a second that a view reads; that workers write; that starts write",
        "viewed",
        Entry(OURS, 3_000),
        writers,
        3,
    )
    return [
        _decision("Three threads decide, p99, ms; the budget", "decided_by_threads", empty()),
        _decision("Three steps decide for a fourth, p99, ms; the budget", "decided_by_steps", empty()),
        races.run(race, empty, rounds),
        *([_memory(runs, empty())] if runs else []),
    ]


def _decision(title: str, name: str, url: str) -> bool:
    with closing(Contender(OURS, url)) as ours:
        ours.measure(name, 50)
        p50, p99 = ours.measure(name, DECISIONS)
    cells = f"{p99:.1f} (p50 {p50:.1f})", str(BUDGET_MS), f"{p99 / BUDGET_MS:.3f}", "under 0.1"
    return report(title, *cells, met=p99 < BUDGET_MS / 10)


def _memory(runs: int, url: str) -> bool:
    found = []
    for count in (runs // 10, runs - runs // 10):
        with closing(Contender(OURS, url)) as writer:
            writer.measure("written_by_workers", count)
        with closing(Contender(OURS, url)) as reader:
            found.append(reader.measure("peak_megabytes_of_a_rebuild", 0))
    (few, small), (many, large) = found
    title = f"A view's peak MB through {many:,} events; through {few:,}"
    return report(
        title, f"{large:.0f}", f"{small:.0f}", f"{large / small:.2f}", "at most 1.1", met=large <= 1.1 * small
    )
