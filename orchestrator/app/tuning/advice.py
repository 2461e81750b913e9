"""Turns what claims did into advice, each piece with its evidence."""

from collections import defaultdict
from collections.abc import Sized
from dataclasses import dataclass
from math import ceil
from statistics import fmean, median
from typing import Literal

from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.tuning.history import History, Presence, Stint
from orchestrator.app.tuning.replaying import Replay
from orchestrator.durations import in_words
from orchestrator.events.plan import QueuePlan
from orchestrator.projections.survey import Recorded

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
    history, recorded, by_queue = (
        History(app._runtime, last),
        app._runtime.database.read(Recorded),
        defaultdict(list),
    )
    for stint in history.stints():
        by_queue[stint.claim.queue].append(stint)
    found: list[Advice | None] = []
    for queue, stints in sorted(by_queue.items()):
        found += [
            _lease(queue, [each for each in stints if each.claim.outside]),
            _grain(queue, stints),
            _stealing(queue, stints, history.presences, recorded[queue].settings),
        ]
    return [each for each in found if each]


def _lease(queue: str, claims: list[Stint]) -> Advice | None:
    """Workers renew their own leases. An agent's must outlast its task, unless it sends heartbeats."""
    # A late result shows how long its task really took. Leaving those out would hide the long ones.
    times = sorted(
        (each.late or each.ended) - each.began for each in claims if each.late or each.work is not None
    )
    expired, wrongly = (
        sum(each.expired for each in claims),
        sum(each.expired and bool(each.late) for each in claims),
    )
    expiries = (
        f"Of {_count(len(claims), 'claim')}, {expired:,} expired, {wrongly:,} of them while still at work."
    )
    evidence: dict[str, float] = {"tasks": len(times), "expired": expired, "false_expiries": wrongly}
    if not times:
        advice = "No agent has finished a task. See whether they crash, or need a much longer lease."
        return Advice(queue, "lease", advice, expiries, evidence) if expired else None
    p99, used = times[ceil(len(times) * 0.99) - 1], claims[-1].claim.lease
    lease = max(ceil(2 * p99), 1)
    basis = f"twice the {'longest task' if p99 == times[-1] else '99th percentile'}"
    if p99 > used and not wrongly:
        advice = f"Tasks outlast the lease of {in_words(used)} and keep their claims. "
        advice += f"Keep it if the agents call heartbeat(). If not, use lease={lease}, {basis}."
    elif lease > used:
        advice = f"Agents should claim with lease={lease}, {basis}, "
        advice += f"or keep {in_words(used)} and call heartbeat()."
    else:
        advice = f"Agents should claim with lease={lease}, {basis}. "
        advice += f"With {in_words(used)}, a dead agent's task waits that long."
    return Advice(
        queue,
        "lease",
        advice,
        f"{_count(len(times), 'task')} took {in_words(median(times))} at the median, "
        f"{in_words(p99)} at the 99th percentile and {in_words(times[-1])} at most. "
        f"{expiries}{_caveat(times)}",
        evidence
        | {"median": median(times), "p99": p99, "longest": times[-1], "lease_used": used, "lease": lease},
    )


def _grain(queue: str, stints: list[Stint]) -> Advice | None:
    done = [(each.work, each.ended - each.began) for each in stints if each.work is not None]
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
        f"{_count(len(done), 'task')} worked for {in_words(work)} on average, and a claim held its slot for "
        f"{in_words(cost)} more at the median: {share:.0%} of the time.{_caveat(done)}",
        {"tasks": len(done), "work": work, "claim_cost": cost, "share": share},
    )


def _stealing(queue: str, stints: list[Stint], presences: list[Presence], settings: QueuePlan) -> Advice:
    placed = [each for each in stints if each.home]
    stolen = sum(each.home != each.claim.worker for each in placed)
    evidence: dict[str, float] = {"claims": len(stints), "from_backlogs": len(placed), "stolen": stolen}
    counts = f"Of {_count(len(stints), 'claim')}, {len(placed):,} came from a backlog"
    if not placed:
        return Advice(
            queue, "stealing", "Stealing would change nothing: workers pull.", f"{counts}.", evidence
        )
    replay = Replay(stints, presences, settings)
    alone, shared = replay.play(stealing=False), replay.play(stealing=True)
    if shared.mean >= alone.mean * (1 - _WORTHWHILE):
        advice = "Stealing would not have paid: tasks seldom waited while an able worker was free."
    elif stolen:
        advice = "Stealing has paid. Keep it."
    else:
        advice = "Stealing would have paid. Set steal=True, or a shorter steal_after."
    return Advice(
        queue,
        "stealing",
        advice,
        f"{counts} and {stolen:,} were stolen. Played again with the same times, tags and limits on "
        f"{_count(len(replay.slots), 'worker')}, a task is done {in_words(alone.mean)} after it is ready "
        f"without stealing, and {in_words(shared.mean)} with it. That leaves out what a cold cache costs a "
        f"thief.{_caveat(placed)}",
        evidence
        | {"workers": len(replay.slots), "mean_without": alone.mean, "mean_with": shared.mean}
        | {"makespan_without": alone.makespan, "makespan_with": shared.makespan},
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _caveat(sample: Sized) -> str:
    return " That is too few to be sure." if len(sample) < _FEW else ""
