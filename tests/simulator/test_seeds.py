"""The engine keeps every rule on the first seeds, and those seeds reach what they are meant to."""

import ast
import os
import subprocess
import sys
from hashlib import sha256
from itertools import count, islice
from pathlib import Path
from typing import get_args

import pytest

from orchestrator.events import decoding, types
from tests.simulator import campaign, report
from tests.simulator.checker import CHECKS
from tests.simulator.simulation import generate

SEEDS = 200
# A change to the engine changes each seed's course, so what is rare may take more of them.
MOST_SEEDS = 5_000
ROOT = Path(__file__).parents[2]
CHECKER = sorted(Path(__file__).with_name("checker").glob("*.py"))

_NOT_SIMULATED = {
    *("FactTypeSet", "TriggerRemoved", "TokenIssued", "TokenRevoked"),
    *("ProposalMade", "TermBegan"),
    # A run would have to call steps thousands of times. `tests/conformance` reaches the limit.
    "TaskEscalated limit",
}
_PLACES = ("before a commit", "after a commit", "inside a transaction", "after a read", "in a step")
TO_REACH = {
    *(decoding.EVENT_TYPES.keys() - _NOT_SIMULATED),
    *(f"TaskEnqueued {role}" for role in ("undo", "prepare", "fallback", "hook", "wait")),
    *(f"TaskFailed {then}" for then in (*get_args(types.AfterFailure), "permanent", "breaker")),
    *({f"TaskEscalated {why}" for why in get_args(types.EscalationReason)} - _NOT_SIMULATED),
    *(f"TaskDeferred {scope}" for scope in ("key", "queue")),
    *(f"EscalationResolved {action}" for action in get_args(types.Action)),
    *(f"WaitStarted {kind}" for kind in get_args(types.WaitKind)),
    *(f"WaitEnded {outcome}" for outcome in get_args(types.WaitOutcome)),
    *(f"ChildTold {order}" for order in get_args(types.ChildOrder)),
    *(f"RunEnded {status}" for status in get_args(types.Outcome)),
    *(f"{fault} {place}" for fault in ("crash", "pause") for place in _PLACES),
    *(
        f"{fault} {what}"
        for fault in ("lost", "doubled", "delayed")
        for what in ("wake-up", "report", "signal", "start")
    ),
    *(
        f"{call}: {outcome}"
        for call in ("cancel", "signal", "resolve", "put")
        for outcome in ("ok", "Conflict")
    ),
    *(
        f"{call}: ok"
        for call in ("compact", "rebuild", "rebuild from nothing", "verify", "follow", "inspect")
    ),
    *(
        "clock forward",
        "clock back",
        "failed commit",
        "lost commit answer",
        "repeated transaction",
        "starved thread",
        "stale cache",
        "overlapping commits",
        "commit found after its answer was lost",
    ),
    *(
        f"{event} {place} a checkpoint"
        for event in ("ChunksWritten", "ChunksRetracted", "Spent")
        for place in ("inside", "outside")
    ),
    *(f"answer: {outcome}" for outcome in ("ok", "Refused", "InvalidInput")),
    *("Spent True", "concurrent question", "follow stream: ok"),
    *("server", "one writer", "lock held by a rival", "stranger's lock", "guest", "session", "stop worker"),
    *("cancel: Refused", "resolve: Refused", "report: LeaseLost", "LateResult after a snapshot"),
}


# About one seed in several hundred comes to these, so only longer runs are sure to.
_RARE = {
    *("TimeoutMoved", "ChildReopened", "TaskDeferred key", "LateResult after a snapshot"),
    "a running step is asked to stop",
    "only a commit lets a run be undone after its pivot",
    "the calls of a graph's step are undone after the steps that follow it",
    "a call that stands is not made again",
    "a call is undone before it is made again",
    "a retry does not get the result of a call that its scope has undone",
    "a child is started again only by a retry, once it is undone",
    "only a step that ended in time gets back the time that it had left",
    "a step's compensations make each write once",
    "a step that keeps deferring without progress is slowed",
    "a compensation is shown a checkpoint that came too late",
    "a child is spawned again only if undone, and for a person",
    "no pivot is claimed once an ancestor is undoing",
    "a failure that was held back undoes the run once the pivot is lifted",
}


def nodes_of_checker():
    return [node for path in CHECKER for node in ast.walk(ast.parse(path.read_text()))]


def test_every_rule_holds_and_every_feature_fault_and_clause_is_reached():
    calls = [node for node in nodes_of_checker() if isinstance(node, ast.Call)]
    clauses = {call.args[1].value for call in calls if getattr(call.func, "id", "") == "expect"}
    tally = campaign.run_seeds(range(SEEDS))

    def unreached():
        return (TO_REACH | clauses) - {*tally.reached, *(clause for _, clause in tally.tested), *_RARE}

    for first in count(SEEDS, 25):
        if tally.failed or not unreached() or first >= MOST_SEEDS:
            break
        tally.add(campaign.run_seeds(range(first, first + 25)))

    for seed in sorted(tally.failed)[:1]:
        with campaign.simulator() as evidence_of:
            pytest.fail(report.story(evidence_of(seed), tally.failed[seed]), pytrace=False)
    assert not unreached()
    assert {check for check, _ in tally.tested} == CHECKS >= {f"rule {n}" for n in range(1, 31)}


def test_the_checker_shares_no_code_with_the_engine():
    imported = {node.module for node in nodes_of_checker() if isinstance(node, ast.ImportFrom)}
    imported |= {
        name.name for node in nodes_of_checker() if isinstance(node, ast.Import) for name in node.names
    }

    foreign = {name for name in imported if not name.startswith("tests.simulator.checker")}

    assert foreign <= sys.stdlib_module_names - {"importlib"}


def digests(seeds):
    with campaign.simulator() as evidence_of:
        return {seed: sha256(repr(evidence_of(seed).tape).encode()).hexdigest() for seed in seeds}


def test_a_seed_gives_the_same_log_in_any_process_and_after_any_other_seed():
    # Siblings in a queue with a policy tie for their place, which is where a set's order would show.
    tying = (seed for seed in count(2) if {"children", "queue limits"} <= {*generate(seed)["features"]})
    # asyncio keeps its tasks in sets too.
    racing = (seed for seed in count(2) if {"async", "branches"} <= {*generate(seed)["features"]})
    # Chunks are sent by a timer's thread, and their readers wait in a set.
    streaming = (seed for seed in count(2) if {"stream", "checkpoint"} <= {*generate(seed)["features"]})
    seeds = [*dict.fromkeys([*range(2), *islice(tying, 4), *islice(racing, 3), *islice(streaming, 3)])]
    program = f"from {__name__} import digests; print(sorted(digests({seeds[::-1]}).items()))"
    other_hashes = os.environ | {"PYTHONHASHSEED": "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"}

    here = digests(seeds)
    there = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, env=other_hashes, capture_output=True, text=True
    )

    assert len(set(here.values())) == len(seeds)
    assert digests(range(2)).items() <= here.items()
    assert there.stdout.strip() == str(sorted(here.items())), there.stderr
