"""One set-up from start to end: release orders and strike, let the work finish, and audit."""

import random
import shutil
import sys
from collections import Counter
from typing import NamedTuple

from orchestrator.clock import steady
from tests.chaos import faults
from tests.chaos.audit import Audit
from tests.chaos.express import express
from tests.chaos.receipts import Receipts
from tests.chaos.setup import APP, Stage, Stuck

# More would let the faults run ahead of the work, and leave most orders to finish in peace.
_MOST_OPEN_RUNS = 100
# Orders are kept back for this many more faults, since some miss.
_SPARE = 8


class Outcome(NamedTuple):
    figures: dict
    breaches: dict


def run_trial(setup, folder, seed, orders, fault_count):
    began, wanted, landed, stuck = steady(), faults.quotas(setup, fault_count), Counter(), []
    with Stage(setup, folder, seed, orders) as stage:
        try:
            _strike(stage, wanted, landed)
            _finish(stage)
        except Stuck as error:
            stuck.append(str(error))
        stage.kill_all()
        audit, (code, said) = Audit(stage.app, folder, seed, orders), stage.command("verify")
        breaches = audit.breaches() | {
            "verify passes": [said] if code else [],
            "nothing crashed or stuck": stage.crashes + stuck,
            "the faults landed": shortfalls(wanted, landed),
        }
        figures = _figures(stage, audit, {kind: landed[kind] for kind in wanted})
        if any(breaches.values()):
            _keep_log(stage)
    return Outcome(figures | {"seconds": round(steady() - began)}, breaches)


def shortfalls(wanted, landed):
    return [f"{landed[kind]} of {count} {kind}" for kind, count in wanted.items() if landed[kind] < count]


def _strike(stage, wanted, landed):
    chance = random.Random(stage.seed)
    plan = list(Counter(wanted).elements())
    chance.shuffle(plan)
    while plan and stage.released < stage.count:
        stage.wait_until(
            "the work caught up",
            lambda: stage.all_placed() and stage.open_runs(_MOST_OPEN_RUNS) < _MOST_OPEN_RUNS,
        )
        stage.release(max((stage.count - stage.released) // (len(plan) + _SPARE), 2))
        if faults.FAULTS[plan[-1]](stage, chance):
            landed[plan.pop()] += 1
            if landed.total() % 100 == 0:
                print(f"{stage.setup}: {landed.total()} faults, {stage.released} orders", file=sys.stderr)


def _finish(stage):
    stage.release(stage.count)
    stage.wait_for_thaws()
    # By the processes that lived through the faults, so that a fresh one cannot hide that they are stuck.
    stage.wait_until("every run had ended", stage.is_at_rest)
    for name in [name for name, member in stage.members.items() if member.role != "follower"]:
        stage.kill(name)
    # A late result may have reopened a run just now.
    code, said = stage.command("worker", APP, "--until-idle")
    if code:
        stage.crashes.append(f"the last worker ended with code {code}: {said}")
    receipts = Receipts(stage.folder, "follower")
    stage.wait_until(
        "the follower had read all", lambda: not stage.app.events(after=receipts.position(), limit=1)
    )


def _figures(stage, audit, landed):
    placed = [run for run in audit.runs.values() if run.id.startswith("order-")]
    ends = Counter(run.status for run in placed)
    types = Counter(event.type for event in audit.events)
    return {
        "starts acknowledged": len(audit.started),
        "cancels acknowledged": len(audit.cancelled),
        **{f"runs {end}": ends[end] for end in ("completed", "compensated", "cancelled")},
        "workflows among them": sum(run.saga == express.name for run in placed),
        "entity calls": len(audit.entity_calls),
        "events": len(audit.events),
        "leases expired": types["LeaseExpired"],
        "late results": types["LateResult"],
        "writes refused for room": faults.refusals(stage),
        **landed,
    }


def _keep_log(stage):
    """The disk goes with this process."""
    if stage.postgres:
        stage.postgres.stop()
    shutil.copytree(stage.disk.path, stage.folder / "database")
