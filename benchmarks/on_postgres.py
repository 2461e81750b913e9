"""Beside Absurd and DBOS, each with a database of its own on one PostgreSQL server."""

from collections.abc import Callable, Collection
from importlib.metadata import version
from pathlib import Path

from benchmarks import coordination, forensics, long_lived, races, serving
from benchmarks.footprint import footprint
from benchmarks.races import Entry, Race, report
from benchmarks.scaling import rate_with
from tests.servers.brokers import Redis
from tests.servers.postgres import Postgres

# Each at its best number of processes or threads on two cores.
PEERS = Entry("peer_absurd", 500, (3,)), Entry("peer_dbos", 400, (4,))
FOR_LATENCY = tuple(peer._replace(count=150) for peer in PEERS)


def _races(broker: str) -> list[Race]:
    hosted = Entry("ours_dramatiq", 800, (broker,))
    return [
        Race("Sagas a second, started one by one", "one_by_one", Entry("ours", 800), PEERS, 1),
        Race("Sagas a second, `start_many`", "in_bulk", Entry("ours", 3_000), PEERS, 3),
        Race("Start to result, p50, ms", "latency", Entry("ours", 300), FOR_LATENCY, 1),
        Race("Through Dramatiq on Redis, one by one", "one_by_one", hosted, PEERS, 1),
        Race("Through Dramatiq on Redis, `start_many`", "in_bulk", hosted._replace(count=3_000), PEERS, 1),
    ]


def measure(folder: Path, rounds: int, runs: int, tables: Collection[str]) -> list[bool]:
    # The server runs as another user if we are root.
    folder.chmod(0o755)
    with Postgres(folder) as server, Redis() as redis:

        def empty() -> str:
            return server.url(server.new_database())

        met = _three_steps(server, redis.url(), empty, rounds, runs) if "short" in tables else []
        met += long_lived.measure("PostgreSQL", empty, rounds, runs) if "long" in tables else []
        met += coordination.measure("PostgreSQL", empty, rounds, runs) if "coordination" in tables else []
        if runs and "forensics" in tables:
            met += forensics.measure("PostgreSQL", empty, folder, rounds, runs)
        met += serving.measure("PostgreSQL", empty, rounds, runs) if "server" in tables else []
        deadlocks = server.log().count("deadlock detected")
    return [*met, report("Deadlocks in the server's log", str(deadlocks), "", "", "none", met=not deadlocks)]


def _three_steps(
    server: Postgres, broker: str, empty: Callable[[], str], rounds: int, runs: int
) -> list[bool]:
    [(number,)] = server.sql("SHOW server_version")
    peers = f"Absurd {version('absurd-sdk')}", f"DBOS {version('dbos')}"
    races.heading(f"PostgreSQL {number.split()[0]}", *peers)
    met = [races.run(race, empty, rounds) for race in _races(broker)]

    one, eight = rate_with(1, empty()), rate_with(8, empty())
    cells = f"{eight:.0f}; one worker, {one:.1f}", "", "", f"{eight / one:.2f}", "at least 7"
    met.append(report("50 ms steps a second, 8 workers of concurrency 1", *cells, met=eight >= 7 * one))
    if runs:
        megabytes, _, connections = footprint(empty(), runs)
        met.append(_at_most(f"Worker's peak MB through {runs:,} runs", megabytes, 120))
        met.append(_at_most("Worker's most connections", connections, 4))
    return met


def _at_most(title: str, found: float, target: int) -> bool:
    return report(title, f"{found:.0f}", "", "", "", f"at most {target}", met=found <= target)
