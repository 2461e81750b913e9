"""Measures scheduling, redraws docs/operate/tuning.md, and exits with 1 if a target is missed."""

import argparse
import logging
import sys
import tempfile
from itertools import count
from pathlib import Path

from benchmarks.swarm import claims, depth, leases, policies
from tests.servers.postgres import Postgres

PARTS = {
    "loads": policies.named_loads,
    "crossovers": policies.crossovers,
    "grain": policies.grain,
    "leases": leases.measure,
    "claims": claims.measure,
    "depth": depth.measure,
}


class Roomy(Postgres):
    def command(self):
        """64 workers need more connections than the default allows."""
        return [*super().command(), "-c", "max_connections=300"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", default="/var/tmp", help="where the databases go: a real disk, not tmpfs")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    logging.getLogger("orchestrator").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=options.folder) as name:
        folder, serial = Path(name).absolute(), count()
        # The server runs as another user if we are root.
        folder.chmod(0o755)
        with Roomy(folder) as server:
            databases = {
                "SQLite": lambda: f"sqlite:///{folder}/{next(serial)}.db",
                "PostgreSQL": lambda: server.url(server.new_database()),
            }
            met = [PARTS[part](databases, options.rounds) for part in options.parts or PARTS]
    return 0 if all(met) else 1


sys.exit(main())
