"""The tables of three-step sagas: beside the peers, and ours alone under harder conditions."""

from collections.abc import Callable, Sequence
from importlib.metadata import version
from statistics import median

from benchmarks import publishing, races
from benchmarks.races import Entry, Race, report
from benchmarks.short import cpu, takeover
from benchmarks.short.field import Field, Heat
from benchmarks.short.footprint import bytes_a_saga, footprint
from benchmarks.short.heats import BULK, SINGLY, ours
from benchmarks.short.scaling import rate_with

PACKAGES = {"Absurd": "absurd-sdk", "Temporal": "temporalio"}
PAGE = "internals/performance.md"
KILLS = 3
Empty = Callable[[], str]


def beside_peers(
    name: str, title: str, heats: Sequence[Heat], empty: Empty, options: races.Options
) -> tuple[list[bool], Field]:
    """`name` is that of the table's place in the docs, and of its plot."""
    with races.recording() as lines:
        field = Field(title, [*heats[0].peers], [*heats[0].ceilings], publish=options.publish)
        met = [field.run(heat, empty, options.rounds) for heat in heats]
    if options.publish:
        engines = [*heats[0].peers, *heats[0].ceilings]
        versions = ", ".join(f"`{(each := PACKAGES.get(e, e.lower()))}` {version(each)}" for e in engines)
        covered = f"{len(field.days)} days" if len(field.days) > 1 else "one day"
        publishing.fill(PAGE, name, "\n".join([f"With {versions}. The ratios are from {covered}.", *lines]))
        field.plot(name, min(len(heats), 6) // 2 * 2)
    return met, field


def measure(title: str, heats: Sequence[Heat], empty: Empty, options: races.Options) -> list[bool]:
    database = title.split()[0]
    name, has_server = database.lower(), database != "SQLite"
    met, field = beside_peers(name, title, heats, empty, options)
    with races.recording() as lines:
        races.heading(f"Ours on {database}", "compared with")
        met += cpu.beside_release(empty, options.rounds)
        if has_server:
            met += cpu.of_server({"`start_many`": field.rounds[BULK], "one by one": field.rounds[SINGLY]})
        met += _beside_others(empty, options.rounds, options.runs * 10) + _takeovers(empty)
        met += _worker(empty, options.runs, has_server=has_server)
    if options.publish:
        publishing.fill(PAGE, f"{name}-alone", "\n".join(lines).lstrip())
    return met


def _beside_others(empty: Empty, rounds: int, history: int) -> list[bool]:
    def run(what: str, beside: tuple[object, ...], target: float) -> list[bool]:
        bulk = Race(
            f"`start_many` {what}", "in_bulk", Entry("short.ours", 3_000, beside), (ours(3_000),), target
        )
        with races.contenders(bulk, empty) as running:
            singly = {entry._replace(count=800): contender for entry, contender in running.items()}
            return [
                races.judge(bulk, running, rounds),
                races.judge(
                    bulk._replace(title="the same, one by one", measure="one_by_one"), singly, rounds
                ),
            ]

    met = run(f"beside {history:,} finished runs; beside none", ("history", history), 0.85) if history else []
    # Equal rates differ by this much between two processes.
    met += run("beside another saga's features; beside none", ("features",), 0.95)
    return met + run("beside tasks that limits hold back; beside none", ("held_back",), 0.95)


def _takeovers(empty: Empty) -> list[bool]:
    met = []
    for title, supervised, most in (
        (
            f"Seconds from a kill to its task's next start, lease {takeover.LEASE_S} s",
            False,
            takeover.LEASE_S + 1,
        ),
        ("the same under `--processes`, lease 15 s", True, 1),
    ):
        times = [takeover.seconds(empty(), supervised=supervised) for _ in range(KILLS)]
        found = f"{median(times):.2f}, at worst {max(times):.2f}"
        met.append(report(title, found, "", "", f"under {most}", met=max(times) < most))
    return met


def _worker(empty: Empty, runs: int, *, has_server: bool) -> list[bool]:
    met = []
    if runs:
        megabytes, percent, connections = footprint(empty(), runs)
        met.append(_under(f"A worker's peak MB through {runs:,} runs", f"{megabytes:.0f}", 100))
        met.append(_under("An idle worker, % of a core", f"{percent:.1f}", 1))
        if has_server:
            met.append(_under("A worker's most connections", str(connections), 5))
    if has_server:
        stored, of_events = bytes_a_saga(empty())
        title, cells = "Bytes a saga; of those, its events", (f"{stored:,.0f}", f"{of_events:,.0f}")
        met.append(report(title, *cells, "", "at most 2,500", met=stored <= 2_500))
        one, eight = rate_with(1, empty()), rate_with(8, empty())
        title, cells = "50 ms steps a second, 8 workers of concurrency 1; one", (f"{eight:.0f}", f"{one:.1f}")
        met.append(report(title, *cells, f"{eight / one:.2f}", "at least 7", met=eight >= 7 * one))
    return met


def _under(title: str, found: str, target: int) -> bool:
    return report(title, found, "", "", f"under {target}", met=float(found) < target)
