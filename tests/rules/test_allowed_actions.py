"""What a run says that it allows is exactly what `decide` accepts, in every state of seeded random runs."""

from contextlib import suppress
from random import Random
from typing import get_args

from orchestrator import LeaseLost, LimitExceeded, Refused
from orchestrator.events.types import Action
from orchestrator.rules import snapshots
from orchestrator.rules.claims import ClaimTask, CompleteTask, ExpireClaim
from orchestrator.rules.escalations import ResolveEscalation, allowed_resolutions
from orchestrator.rules.failures import FailTask
from orchestrator.rules.handler_registry import OPERATOR_ACTIONS
from orchestrator.rules.run import CancelRun
from orchestrator.rules.signals import SignalRun
from orchestrator.rules.state_machine import allowed_actions, decide, evolve
from orchestrator.rules.waits import BeginWait, WakeTask
from tests.rules.spec import BOOM, LEASE_S, Given, step

RESOLUTIONS = get_args(Action)
SIGNALS = "go", "other"
HASH = "0" * 64


def resolve(escalation, action):
    return ResolveEscalation(escalation, action, "ann", "test")


def commands_by_action(state):
    return {
        "cancel": [CancelRun()],
        "signal": [SignalRun(name) for name in SIGNALS],
        "resolve": [resolve(each, action) for each in state.escalations for action in RESOLUTIONS],
    }


def changes(run, command):
    try:
        return bool(decide(run.state, command, run.now_us))
    except (Refused, LimitExceeded):
        return False


def random_run(random):
    hook = random.choice([None, step("hook", attempts=1).do])
    steps = [
        step(
            name,
            *(earlier for earlier in "abc"[:index] if random.random() < 0.6),
            attempts=random.randint(1, 2),
            undo_attempts=1,
            pivot=random.random() < 0.2,
            on_failure=random.choice(["compensate", "skip", "escalate"]),
        )
        for index, name in enumerate("abc")
    ]
    return Given(*steps, timeout=random.choice([None, 100]), on_end=hook)


def move(run, random, claims):
    """Sends one random command, which may be refused, or compacts the run."""
    state = run.state
    if snapshots.can_snapshot(state) and not state.snapshot_version and random.random() < 0.5:
        evolve(state, snapshots.take_snapshot(state, run.now_us, HASH, HASH), run.now_us)
        return
    options = [random.choice(found) for found in commands_by_action(state).values() if found]
    options = options if random.random() < 0.3 else []
    for task in state.tasks.values():
        if task.phase == "ready":
            options.append(ClaimTask(task.id, "worker", LEASE_S))
        elif task.due_us is not None and task.phase != "running":
            options.append(WakeTask(task.id))
    for claim in claims[-3:]:
        wait = BeginWait(*claim, f"wait {state.version}", "signal", signal="go")
        reports = CompleteTask(*claim, 1), FailTask(*claim, BOOM), wait
        options.append(random.choice([*reports, ExpireClaim(*claim)]))
    command = random.choice(options or [SignalRun("other")])
    with suppress(Refused, LeaseLost, LimitExceeded):
        run.after(random.choice([0, 1, LEASE_S])).send(command)
    if type(command) is ClaimTask:
        claims.append((command.task, state.fences))


def test_the_allowed_actions_are_those_that_decide_accepts(monkeypatch):
    monkeypatch.setattr("orchestrator.rules.signals.MAX_BUFFERED_SIGNALS", 2)
    seen = set()
    for seed in range(200):
        random, claims = Random(seed), []
        run = random_run(random)
        for _ in range(50):
            move(run, random, claims)
            state = run.state
            candidates = commands_by_action(state)
            assert candidates.keys() == OPERATOR_ACTIONS.keys()
            accepted = [name for name in candidates if any(changes(run, each) for each in candidates[name])]
            assert allowed_actions(state) == sorted(accepted), f"seed {seed}"
            seen |= {(name, name in accepted) for name in candidates}
            for escalation, (task, _) in state.escalations.items():
                accepted = [action for action in RESOLUTIONS if changes(run, resolve(escalation, action))]
                assert allowed_resolutions(state, task) == accepted, f"seed {seed}"
                seen |= {(action, action in accepted) for action in RESOLUTIONS}
    for name in (*OPERATOR_ACTIONS, "complete", "compensate", "abandon"):
        assert {(name, True), (name, False)} <= seen
