"""Measures us beside our peers, and exits with 1 if a target is missed."""

import argparse
import os
import platform
import sys
import tempfile
from importlib import import_module
from pathlib import Path

DATABASES = ("sqlite", "postgres")
TABLES = ("short", "long", "coordination", "forensics", "server", "prove")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=DATABASES)
    parser.add_argument(
        "--table",
        choices=TABLES,
        help="three-step sagas, long-lived ones, decisions and views, a long history, the server, or prove",
    )
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument(
        "--runs",
        type=int,
        default=100_000,
        help="runs, items or events for the figures on size; 0 leaves them out",
    )
    parser.add_argument(
        "--folder",
        default="/var/tmp" if os.name == "posix" else ".",
        help="where the databases go: a real disk, not tmpfs",
    )
    options = parser.parse_args()
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}")
    met = []
    for database in [options.only] if options.only else DATABASES:
        with tempfile.TemporaryDirectory(prefix="benchmark-", dir=options.folder) as name:
            measure = import_module(f"benchmarks.on_{database}").measure
            met += measure(
                Path(name).absolute(),
                options.rounds,
                options.runs,
                [options.table] if options.table else TABLES,
            )
    return 0 if all(met) else 1


sys.exit(main())
