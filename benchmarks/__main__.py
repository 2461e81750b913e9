"""Measures us beside our peers, and exits with 1 if a target is missed."""

import argparse
import os
import platform
import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.races import Options

DATABASES = ("sqlite", "postgres")
TABLES = (
    "short",
    "network",
    "workflows",
    "agents",
    "streams",
    "long",
    "coordination",
    "forensics",
    "server",
    "prove",
    "growth",
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=DATABASES)
    parser.add_argument(
        "--table",
        choices=TABLES,
        help="three-step sagas, the same across a network, workflows and entities, "
        "an agent's turns, streams, long-lived runs, decisions and views, "
        "a long history, the server, prove, or costs at ten times the size",
    )
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument(
        "--runs",
        type=int,
        default=100_000,
        help="runs, items or events for the figures on size, or 0; the long history is ten times that",
    )
    parser.add_argument(
        "--folder",
        default="/var/tmp" if os.name == "posix" else ".",
        help="where the databases go: a real disk, not tmpfs",
    )
    parser.add_argument(
        "--publish", action="store_true", help="write the three-step tables and plots into the docs"
    )
    flags = parser.parse_args()
    options = Options([flags.table] if flags.table else TABLES, flags.rounds, flags.runs, flags.publish)
    if "short" in options.tables and flags.only != "sqlite" and not shutil.which("temporal"):
        parser.error(
            "Temporal's command `temporal` is not on the PATH. conda-forge has it as temporalio-cli."
        )
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}")
    met = []
    for database in [flags.only] if flags.only else DATABASES:
        with tempfile.TemporaryDirectory(prefix="benchmark-", dir=flags.folder) as name:
            met += import_module(f"benchmarks.on_{database}").measure(Path(name).absolute(), options)
    return 0 if all(met) else 1


sys.exit(main())
