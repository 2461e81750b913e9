"""Each engine with a database of its own on one PostgreSQL server."""

import os
from pathlib import Path

from benchmarks import agent_turns, coordination, forensics, growth, long_lived, serving, streams, workflows
from benchmarks.contender import SERVER_PID
from benchmarks.races import Options, report
from benchmarks.short import heats, tables
from benchmarks.short.delay_proxy import delayed
from tests.servers.brokers import Redis
from tests.servers.postgres import Postgres


def measure(folder: Path, options: Options) -> list[bool]:
    wanted, rounds, runs, met = options.tables, options.rounds, options.runs, []
    # The servers run as another user if we are root.
    folder.chmod(0o755)
    with Postgres(folder) as server:

        def empty() -> str:
            return server.url(server.new_database())

        os.environ[SERVER_PID] = (server.folder / "data/postmaster.pid").read_text().split()[0]
        [(number,)] = server.sql("SHOW server_version")
        if "network" in wanted:
            with delayed(server.url(), server.port, 0.001) as port:
                met += tables.beside_peers(
                    "network",
                    f"PostgreSQL {number.split()[0]}, 1 ms away",
                    heats.across_a_network(),
                    lambda: empty().replace(f":{server.port}/", f":{port}/"),
                    options,
                )[0]
        if "short" in wanted:
            with Redis(folder) as plain, Redis(folder) as synced:
                races = heats.on_postgres(folder, plain.url(), synced.url())
                met += tables.measure(f"PostgreSQL {number.split()[0]}", races, empty, options)
        met += workflows.measure("PostgreSQL", empty, rounds, runs) if "workflows" in wanted else []
        met += agent_turns.measure("PostgreSQL", empty, rounds) if "agents" in wanted else []
        met += streams.measure("PostgreSQL", empty) if "streams" in wanted else []
        met += long_lived.measure("PostgreSQL", empty, rounds, runs) if "long" in wanted else []
        met += growth.measure("PostgreSQL", empty, rounds) if "growth" in wanted else []
        met += coordination.measure("PostgreSQL", empty, rounds, runs) if "coordination" in wanted else []
        if runs and "forensics" in wanted:
            met += forensics.measure("PostgreSQL", empty, folder, rounds, runs)
        met += serving.measure("PostgreSQL", empty, rounds, runs) if "server" in wanted else []
        deadlocks = server.log().count("deadlock detected")
    return [*met, report("Deadlocks in the server's log", str(deadlocks), "", "", "none", met=not deadlocks)]
