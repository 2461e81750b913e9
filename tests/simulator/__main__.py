"""`python -m tests.simulator`: run many seeds, replay one, or watch the checker catch a broken engine."""

import argparse
import os
import sys
import time
from itertools import count, islice

from tests.simulator import campaign, report
from tests.simulator.breaks import BREAKS
from tests.simulator.checker import judge
from tests.simulator.simulation import has_workflows

_PROGRESS_EVERY = 5_000


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.simulator", description=__doc__.partition(": ")[2])
    parser.add_argument("--seeds", type=_at_least(1), default=1_000, metavar="N", help="how many (1,000)")
    parser.add_argument("--first", type=_at_least(0), default=0, metavar="SEED", help="where to begin (0)")
    parser.add_argument(
        "--seed", type=_at_least(0), metavar="S", help="replay this one, and show its history"
    )
    parser.add_argument(
        "--jobs", type=_at_least(1), default=os.cpu_count() or 1, metavar="J", help="processes (one a core)"
    )
    parser.add_argument(
        "--break", dest="broken", choices=BREAKS, metavar="NAME", help=f"one of {', '.join(BREAKS)}"
    )
    parser.add_argument("--only", choices=("graphs", "workflows"), help="skip the seeds of the other kind")
    options = parser.parse_args(arguments)
    seeds, seed = range(options.first, options.first + options.seeds), options.seed
    if options.only:
        of_kind = (each for each in count(options.first) if has_workflows(each) == (options.only != "graphs"))
        seeds = list(islice(of_kind, options.seeds))
    if options.broken and seed is None:
        seed = campaign.first_to_catch(options.broken, seeds)
        if seed is None:
            print(f"None of {len(seeds):,} seeds has caught {options.broken}.")
            return 0
    return _run_many(seeds, options.jobs) if seed is None else _replay(seed, options.broken)


def _replay(seed, broken):
    with campaign.simulator(broken) as evidence_of:
        evidence = evidence_of(seed)
    violations = judge(evidence)[0]
    if broken:
        violations.sort(key=lambda each: each.check != BREAKS[broken].check)
    print(report.story(evidence, violations, broken))
    return int(bool(violations))


def _run_many(seeds, jobs):
    total, began = campaign.Tally(), time.monotonic()
    for tally in campaign.run_in_batches(seeds, jobs):
        total.add(tally)
        for seed, violations in tally.failed.items():
            print(
                f"Seed {seed}: {report.headline(violations[0])}. Replay: {report.replay_command(seed)}",
                flush=True,
            )
        if total.seeds % _PROGRESS_EVERY == 0 and total.seeds < len(seeds):
            print(f"{total.seeds:,} seeds, {len(total.failed):,} failed.", file=sys.stderr, flush=True)
    if total.failed:
        print()
        _replay(min(total.failed), None)
        print()
    print(
        f"{total.seeds:,} seeds from {seeds[0]:,} in {time.monotonic() - began:,.0f} s: "
        f"{total.events:,} events, "
        f"{total.tested.total():,} checks of {len(total.tested)} clauses, {len(total.failed):,} seeds failed."
    )
    return int(bool(total.failed))


def _at_least(least):
    def number(text):
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be a whole number from {least}, not {text!r}")
        return int(text)

    return number


if __name__ == "__main__":
    sys.exit(main())
