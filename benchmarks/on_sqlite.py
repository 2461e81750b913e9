"""Each engine on a SQLite file of its own."""

import itertools
import sqlite3
from pathlib import Path

from benchmarks import (
    agent_turns,
    coordination,
    forensics,
    growth,
    long_lived,
    proving,
    serving,
    streams,
    workflows,
)
from benchmarks.races import Options
from benchmarks.short import heats, tables


def measure(folder: Path, options: Options) -> list[bool]:
    empty = (f"sqlite:///{folder}/{number}.db" for number in itertools.count()).__next__
    wanted, rounds, runs, met = options.tables, options.rounds, options.runs, []
    if "short" in wanted:
        met += tables.measure(f"SQLite {sqlite3.sqlite_version}", heats.on_sqlite(), empty, options)
    met += workflows.measure("SQLite", empty, rounds, runs) if "workflows" in wanted else []
    met += agent_turns.measure("SQLite", empty, rounds) if "agents" in wanted else []
    met += streams.measure("SQLite", empty) if "streams" in wanted else []
    met += long_lived.measure("SQLite", empty, rounds, runs) if "long" in wanted else []
    met += growth.measure("SQLite", empty, rounds) if "growth" in wanted else []
    met += coordination.measure("SQLite", empty, rounds, runs) if "coordination" in wanted else []
    met += proving.measure(empty, rounds) if "prove" in wanted else []
    met += forensics.measure("SQLite", empty, folder, rounds, runs) if runs and "forensics" in wanted else []
    return met + (serving.measure("SQLite", empty, rounds, runs) if "server" in wanted else [])
