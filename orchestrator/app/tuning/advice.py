"""Turns what claims did into advice, each piece with its evidence."""

from collections import defaultdict
from dataclasses import dataclass
from math import ceil
from statistics import fmean, median
from typing import Literal

from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.tuning import history, replaying
from orchestrator.app.tuning.history import Stint
from orchestrator.durations import in_words

# With fewer tasks than this, the advice says that it is thin.
_FEW = 20
# The share of a slot's time that claims may take.
_FAIR_COST = 0.1
# Stealing has paid if it takes this much off a task's mean time.
_WORTHWHILE = 0.1


@dataclass(frozen=True, slots=True)
class Advice:
    """`because` gives the `evidence` in words. Its times are in seconds."""

    queue: str
    topic: Literal["lease", "grain", "stealing"]
    advice: str
    because: str
    evidence: dict[str, float]


def advise(app: Orchestrator, last: int) -> list[Advice]:
    by_queue = defaultdict(list)
    for stint in history.stints(app._runtime, last):
        if stint.ended is not None:
            by_queue[stint.claim.queue].append(stint)
    found = (
        topic(queue, stints)
        for queue, stints in sorted(by_queue.items())
        for topic in (_lease, _grain, _stealing)
    )
    return [each for each in found if each]


def _lease(queue: str, stints: list[Stint]) -> Advice | None:
    """Workers renew their own leases. An agent's must outlast its task, unless it sends heartbeats."""
    claims = [each for each in stints if each.claim.outside]
    # A late result shows how long its task really took. Leaving those out would hide the long ones.
    times = sorted(
        (each.late or each.ended or 0) - each.began for each in claims if each.late or each.work is not None
    )
    if not times:
        return None
    p99, used = times[ceil(len(times) * 0.99) - 1], claims[-1].claim.lease
    lease = max(ceil(2 * p99), 1)
    expired, wrongly = (
        sum(each.expired for each in claims),
        sum(each.expired and bool(each.late) for each in claims),
    )
    if p99 > used:
        effect = f"A lease of {in_words(used)} runs out under long tasks, unless they call heartbeat()."
    else:
        effect = f"With {in_words(used)}, a dead agent's task waits that long."
    return Advice(
        queue,
        "lease",
        f"Agents should claim with lease={lease}, twice the 99th percentile. {effect}",
        f"{_count(len(times))} took {in_words(median(times))} at the median, {in_words(p99)} at the 99th "
        f"percentile and {in_words(times[-1])} at most. {expired:,} claims expired, and {wrongly:,} of those "
        "were still at work.",
        {"tasks": len(times), "median": median(times), "p99": p99, "longest": times[-1], "lease_used": used}
        | {"lease": lease, "expired": expired, "false_expiries": wrongly},
    )


def _grain(queue: str, stints: list[Stint]) -> Advice | None:
    done = [(each.work, each.ended - each.began) for each in stints if each.work is not None and each.ended]
    if not done:
        return None
    work, cost = fmean(work for work, _ in done), median(max(held - work, 0) for work, held in done)
    share, enough = cost / (cost + work) if cost else 0, cost * (1 - _FAIR_COST) / _FAIR_COST
    advice = "Tasks are large enough for the cost of a claim."
    if share > _FAIR_COST:
        advice = f"Tasks are too small. Batch them, so that each takes {in_words(enough)} or more."
    return Advice(
        queue,
        "grain",
        advice,
        f"{_count(len(done))} worked for {in_words(work)} on average, and a claim held its slot for "
        f"{in_words(cost)} more at the median: {share:.0%} of the time.",
        {"tasks": len(done), "work": work, "claim_cost": cost, "share": share},
    )


def _stealing(queue: str, stints: list[Stint]) -> Advice:
    placed = [each for each in stints if each.home]
    stolen = sum(each.home != each.claim.worker for each in placed)
    evidence: dict[str, float] = {"tasks": len(stints), "in_backlogs": len(placed), "stolen": stolen}
    if not placed:
        because = f"{_count(len(stints))} went to whichever worker was free, and none into a backlog."
        return Advice(queue, "stealing", "Stealing would change nothing: workers pull.", because, evidence)
    slots = replaying.slots_of(stints)
    alone, shared = (replaying.replay(stints, slots, stealing=each) for each in (False, True))
    if shared.mean < alone.mean * (1 - _WORTHWHILE):
        advice = (
            "Stealing has paid. Keep it."
            if stolen
            else "Stealing would have paid. Set steal=True, or a shorter steal_after."
        )
    else:
        advice = "Stealing would not have paid: the backlogs were even."
    return Advice(
        queue,
        "stealing",
        advice,
        f"{_count(len(placed))} went into backlogs, and {stolen:,} were stolen. Played again with the same "
        f"times on {slots.total():,} slots, a task is done {in_words(alone.mean)} after it is ready without "
        f"stealing, and {in_words(shared.mean)} with it. That leaves out what a cold cache costs a thief.",
        evidence
        | {"slots": slots.total(), "mean_without": alone.mean, "mean_with": shared.mean}
        | {"makespan_without": alone.makespan, "makespan_with": shared.makespan},
    )


def _count(tasks: int) -> str:
    return f"{'Only ' if tasks < _FEW else ''}{tasks:,} task{'' if tasks == 1 else 's'}"
