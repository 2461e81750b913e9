"""Who races whom, with how many sagas a round, for which target.

Each peer has its best number of processes or threads for two cores. Where it has no faster way to start many,
or gains nothing from more callers, its rate one by one stands in.
"""

from pathlib import Path

from benchmarks.races import Entry
from benchmarks.short.field import Heat

BULK, SINGLY = "Sagas a second, `start_many`", "Sagas a second, started one by one"
LATENCY, UNDONE = "Start to result, idle, p50, ms", "Sagas a second, failed and undone"
LONE, ASYNC = "Standalone tasks a second, in bulk", "Sagas a second, from 64 async callers"


def ours(count: int) -> Entry:
    return Entry("short.ours", count)


def on_sqlite() -> list[Heat]:
    dbos = Entry("peers.dbos", 200, (1,), "one_by_one")
    huey = Entry("peers.huey", 400, (), "one_by_one")
    return [
        Heat(BULK, "in_bulk", ours(5_000), {"DBOS": dbos}, 25, {"Huey": huey}),
        Heat(SINGLY, "one_by_one", ours(2_000), {"DBOS": dbos}, 12, {"Huey": huey}),
        Heat(ASYNC, "from_async_callers", ours(3_200), {"DBOS": dbos}, 20),
        Heat(LATENCY, "latency", ours(400), _own(150, DBOS=dbos), 1 / 4, _own(60, Huey=huey)),
        Heat(UNDONE, "failing", ours(2_500), _own(120, DBOS=dbos), 15),
    ]


def on_postgres(folder: Path, broker: str, synced_broker: str) -> list[Heat]:
    absurd, pgqueuer = Entry("peers.absurd", 500, (3,)), Entry("peers.pgqueuer", 600)
    dbos = Entry("peers.dbos", 300, (4,), "one_by_one")
    temporal = Entry("peers.temporal", 100, (folder,), "one_by_one")
    dramatiq = Entry("peers.dramatiq", 400, (synced_broker,), "one_by_one")
    peers, queues = (
        {"Absurd": absurd, "DBOS": dbos, "Temporal": temporal},
        {"PgQueuer": pgqueuer, "Dramatiq": dramatiq},
    )
    singly = peers | {"Absurd": absurd._replace(measure="one_by_one")}
    hosted, quickest = Entry("short.ours_dramatiq", 800, (broker,)), {"Absurd": absurd, "DBOS": dbos}
    return [
        Heat(BULK, "in_bulk", ours(3_000), peers, 6, queues),
        Heat(SINGLY, "one_by_one", ours(800), peers, 2, queues),
        Heat(ASYNC, "from_async_callers", ours(2_560), singly, 5),
        Heat(LATENCY, "latency", ours(300), _own(80, **peers), 0.6, _own(60, **queues)),
        Heat("Sagas a second, from 32 threads", "concurrently", ours(2_400), singly, 3),
        Heat(UNDONE, "failing", ours(1_500), _own(200, **quickest) | _own(60, Temporal=temporal), 4),
        Heat(LONE, "lone_tasks", ours(6_000), _own(12_000, PgQueuer=pgqueuer), 1 / 3),
        Heat("Through Dramatiq on Redis, `start_many`", "in_bulk", hosted._replace(count=3_000), quickest, 1),
        Heat("Through Dramatiq on Redis, one by one", "one_by_one", hosted, quickest, 1),
    ]


def across_a_network() -> list[Heat]:
    """The peers gain from more threads here, and Absurd from separate starts.

    Temporal's development server uses no PostgreSQL.
    """
    absurd, dbos = Entry("peers.absurd", 400, (10,)), Entry("peers.dbos", 300, (16,), "one_by_one")
    peers = {"Absurd": absurd, "DBOS": dbos}
    singly = peers | {"Absurd": absurd._replace(measure="one_by_one")}
    return [
        Heat(BULK, "in_bulk", ours(3_000), singly, 8),
        Heat(SINGLY, "one_by_one", ours(600), peers, 2),
        Heat(ASYNC, "from_async_callers", ours(2_560), singly, 6),
        Heat(LATENCY, "latency", ours(150), _own(50, **peers), 0.6),
    ]


def _own(count: int, **entries: Entry) -> dict[str, Entry]:
    """With the heat's own measure."""
    return {name: entry._replace(count=count, measure=None) for name, entry in entries.items()}
