"""Workflows beside graphs, long histories beside short ones, and an entity beside DBOS."""

from collections.abc import Callable
from contextlib import closing

from benchmarks import races
from benchmarks.contender import Contender
from benchmarks.races import Entry, Race, report

OURS, ENTITIES = "ours_workflows", "ours_entities"
TURNS, CALLS = 2_000, 10_000
# A round of these takes long enough to even out by itself.
FEW_ROUNDS = 3


def measure(database: str, empty: Callable[[], str], rounds: int, runs: int) -> list[bool]:
    races.heading(f"Workflows and entities on {database}", "compared with")
    met = [races.run(race, empty, rounds) for race in _races()]
    with closing(Contender(OURS, empty())) as ours:
        met += _long_histories(ours)
    return [*met, _sleeping(empty(), runs), *_idle_entities(empty, rounds, 10 * runs)] if runs else met


def _races() -> list[Race]:
    def beside_graph(title: str, measure: str, count: int, saga: str) -> Race:
        ours, graph = (Entry(OURS, count, (name,)) for name in (saga, "three_steps"))
        return Race(f"{title}; the three-step graph", measure, ours, (graph,), 0.8)

    def beside_dbos(title: str, measure: str) -> Race:
        dbos = Entry("peers.dbos", 300, (1,), "object_calls")
        return Race(f"{title}; a DBOS durable object", measure, Entry(ENTITIES, 1_000), (dbos,), 3)

    return [
        beside_graph("Three-call workflows a second, `start_many`", "in_bulk", 3_000, "three_calls"),
        beside_graph("the same, one by one", "one_by_one", 1_500, "three_calls"),
        beside_dbos("Calls of one entity a second, from one caller", "one_caller"),
        beside_dbos("the same, from 32 callers", "many_callers"),
    ]


def _long_histories(ours: Contender) -> list[bool]:
    def pairs(name: str, count: int) -> list[tuple[float, float]]:
        return [(ours.measure(name, count), ours.measure("baseline", 0)) for _ in range(FEW_ROUNDS)]

    met = [
        races.compared(
            f"ms for {what} {TURNS:,} in {where}; for {what} 10",
            pairs(f"{name}_in_{kind}", TURNS),
            "at most 1.5",
            lambda ratio: ratio <= 1.5,
            2,
        )
        for name, what in (("turn", "turn"), ("signal", "buffered signal"), ("child", "child"))
        for kind, where in (("workflow", "a workflow"), ("graph", "a graph's step"))
    ]
    title = f"ms to replay {CALLS:,} calls after a kill; to make them"
    return [*met, races.compared(title, pairs("replay", CALLS), "under 0.1", lambda ratio: ratio < 0.1, 0)]


def _sleeping(url: str, count: int) -> bool:
    with closing(Contender(OURS, url)) as starter:
        starter.measure("start_sleepers", count)
    with closing(Contender(OURS, url)) as worker:
        worker.measure("put_to_sleep", count)
        peak = worker.measure("peak_megabytes", 0)
    title = f"Peak MB of a worker that puts {count:,} workflows to sleep"
    return report(title, f"{peak:.0f}", "", "", "under 150", met=peak < 150)


def _idle_entities(empty: Callable[[], str], rounds: int, count: int) -> list[bool]:
    beside, alone = (Entry(ENTITIES, 1_000, (idle,)) for idle in (count, 0))
    calls = Race(
        f"Calls of an entity beside {count:,} idle ones; beside none", "one_caller", beside, (alone,), 0.9
    )
    sagas = calls._replace(title="Three-step sagas beside them; beside none", measure="sagas")
    with races.contenders(calls, empty) as running:
        return [races.judge(race, running, rounds) for race in (calls, sagas)]
