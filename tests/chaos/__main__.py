"""Ships orders while processes are killed, servers restart or hang, and the disk fills. Then audits."""

import argparse
import logging
import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.chaos.disk import enter_private_mounts
from tests.chaos.faults import FAULTS
from tests.chaos.setup import SETUPS
from tests.chaos.table import print_table
from tests.chaos.trial import run_trial
from tests.servers.base import Missing

_BREACHES_SHOWN = 5


def positive(text):
    if int(text) < 1:
        raise ValueError
    return int(text)


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    add = parser.add_argument
    add("--setup", action="append", choices=SETUPS, help="may be repeated (default: all, in turn)")
    add("--orders", type=positive, default=10_000, help="for each set-up (default: 10000)")
    add("--faults", type=positive, default=500, help="kills and freezes of workers (default: 500)")
    add("--seed", type=int, default=random.randrange(10**6), help="of the orders and the faults' order")
    return parser.parse_args()


def try_setup(setup, options):
    folder = Path(tempfile.mkdtemp(prefix=f"chaos-{setup}-"))
    # Under root, the servers run as another user.
    folder.chmod(0o711)
    failed = False
    try:
        outcome = run_trial(setup, folder, options.seed, options.orders, options.faults)
        for check, breaches in outcome.breaches.items():
            for breach in breaches[:_BREACHES_SHOWN]:
                print(f"{setup}: FAILED: {check}: {breach}", flush=True)
                failed = True
        return outcome
    finally:
        if failed:
            print(f"{setup}: the database, receipts and each process's output are in {folder}")
        else:
            shutil.rmtree(folder)


def report(outcomes):
    columns = [
        outcome.figures | {check: "NO" if found else "yes" for check, found in outcome.breaches.items()}
        for outcome in outcomes.values()
    ]
    names = [name for name in dict.fromkeys([*FAULTS, *columns[0]]) if any(name in each for each in columns)]
    print_table([["", *outcomes], *([name, *(each.get(name, "-") for each in columns)] for name in names)])


def main():
    options = parse()
    # So that the servers are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Our own reads meet every outage, and would report each.
    logging.getLogger("orchestrator").setLevel(logging.ERROR)
    try:
        enter_private_mounts()
        print(f"Seed {options.seed}", flush=True)
        outcomes = {setup: try_setup(setup, options) for setup in options.setup or SETUPS}
    except Missing as error:
        print(f"This {error}", file=sys.stderr)
        return 2
    report(outcomes)
    return int(any(any(outcome.breaches.values()) for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
