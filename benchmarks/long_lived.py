"""Fan-outs beside DBOS, and size against ourselves: many items, many waiting runs, many escalations."""

from collections.abc import Callable

from benchmarks import races
from benchmarks.races import Entry, Race, report

OURS = "ours_long_lived"
# A round of the largest takes long enough to even out by itself.
FEW_ROUNDS = 3


def measure(database: str, empty: Callable[[], str], rounds: int, runs: int) -> list[bool]:
    races.heading(f"Long-lived workflows on {database}", "compared with")
    small, plain, dbos = (
        Entry(OURS, 1_000, (0,)),
        Entry(OURS, 4_000, (0,), "in_bulk"),
        Entry("peers.dbos", 1_000, (1,)),
    )
    retried = plain._replace(measure="retried")
    met = [
        races.run(
            Race("Items a second, 1,000-way fan-out; DBOS", "items_a_second", small, (dbos,), 5),
            empty,
            rounds,
        ),
        races.run(
            Race("Escalations retried a second, of 4,000; plain runs", "", retried, (plain,), 1),
            empty,
            rounds,
        ),
    ]
    return [*met, *_many_items(small, runs, empty), *_many_waiting(runs, empty, rounds)] if runs else met


def _many_items(small: Entry, count: int, empty: Callable[[], str]) -> list[bool]:
    large = small._replace(count=count)
    race = Race(f"Items a second, of {count:,}; of 1,000", "items_a_second", large, (small,), 1 / 1.5)
    with races.contenders(race, empty) as running:
        quick = races.judge(race, running, FEW_ROUNDS)
        peak = running[large].measure("peak_megabytes", 0)
    return [
        quick,
        report(f"Peak MB through {count:,} items", f"{peak:.0f}", "", "", "under 400", met=peak < 400),
    ]


def _many_waiting(count: int, empty: Callable[[], str], rounds: int) -> list[bool]:
    beside, alone = (Entry(OURS, 2_000, (waiting,)) for waiting in (count, 0))
    race = Race(
        f"Sagas a second beside {count:,} waiting runs; beside none", "in_bulk", beside, (alone,), 0.9
    )
    with races.contenders(race, empty) as running:
        quick = races.judge(race, running, rounds)
        many, none = (contender.measure("idle_threads", 0) for contender in running.values())
    title = "An idle worker's threads beside them; beside none"
    return [quick, report(title, str(many), str(none), "", "no more", met=many <= none)]
