"""Random families of runs, under random cancels, signals, timeouts and answers, judged by their effects."""

import os
import random
from contextlib import suppress

import pytest

from orchestrator import InvalidInput, Permanent, Refused, Retry, RetryAfter, RunFailed, Saga
from tests.helpers import agrees_with_its_log

SEEDS = range(int(os.environ.get("ORCHESTRATOR_TEST_SEEDS", "40")))
OPEN = ["running", "compensating", "escalated"]


class World:
    def __init__(self, seed):
        self.chance, self.healed, self.sagas = random.Random(seed), False, []
        # Key -> (run, step) of each effect that stands, and child -> the key of the task that spawned it.
        self.standing, self.spawners, self.faults, self.pivots = {}, {}, [], set()
        self.root = self.saga(depth=0)

    def saga(self, depth):
        pick = self.chance.choice
        saga = Saga(f"saga{len(self.sagas)}", timeout=pick([None, None, None, 25]))
        self.sagas.append(saga)
        names, later = "abc"[: pick([1, 2, 3])], {}
        for index, name in enumerate(names):
            after = [earlier for earlier in names[:index] if pick([True, True, False])]
            for earlier in after:
                later.setdefault(earlier, set()).add(name)
            options = {
                "each": pick([None, None, None, lambda ctx: range(self.chance.randrange(3))]),
                "when": pick([None, None, None, lambda ctx: self.stumble() or pick([True, False])]),
                "on_failure": pick(
                    ["compensate"] * 3 + ["skip", "escalate", lambda ctx, error: self.stumble()]
                ),
                "pivot": self.chance.random() < 0.06,
            }
            children = [self.saga(depth + 1) for _ in range(pick([0, 0, 1, 2]) if depth < 2 else 0)]
            do = self.action(
                children,
                pick(["gather", "first", "neither"]),
                pick([None, None, "sleep", "signal"]),
                options["pivot"],
            )
            step = saga.step(
                do, name=name, after=after, retry=Retry(2, initial_delay=pick([0, 10])), **options
            )
            step.compensate(self.compensation(later), retry=Retry(1))
        if pick([True, False]):
            saga.on_end(lambda ctx, status: self.stumble(), retry=Retry(1))
            saga.on_escalation(lambda ctx, status: None)
        return saga

    def stumble(self):
        if not self.healed and self.chance.random() < 0.15:
            raise self.chance.choice([OSError(), Permanent(), Permanent(), RetryAfter(10)])

    def action(self, children, join, wait, pivot):
        chained, timeout = self.chance.random() < 0.5, self.chance.choice([None, 15])

        def do(ctx):
            self.stumble()
            self.standing[ctx.idempotency_key] = ctx.run_id, ctx.step
            if pivot:
                ctx.checkpoint("charged", lambda: self.pivots.add(ctx.run_id))
            handles = []
            for child in children:
                handles.append(ctx.spawn(child.name, child, after=handles[-1:] if chained else []))
                self.spawners[handles[-1].id] = ctx.idempotency_key, ctx.run_id
            if handles and join != "neither":
                with suppress(TimeoutError, *([RunFailed] if timeout else [])):
                    getattr(ctx, join)(handles, timeout)
            if wait:
                ctx.sleep("nap", 10) if wait == "sleep" else ctx.wait_for("go", timeout)
            if not pivot:
                self.stumble()

        return do

    def compensation(self, later):
        def undo(ctx, result):
            self.stumble()
            for run, step in self.standing.values():
                spawner = self.spawners.get(run, [None])[0]
                if (run == ctx.run_id and step in later.get(ctx.step, ())) or spawner == ctx.forward_key:
                    self.faults.append((ctx.run_id, ctx.step, "was undone before", run, step))
            self.standing.pop(ctx.forward_key, None)

        return undo

    def ancestry(self, run):
        return [run, *self.ancestry(self.spawners[run][1])] if run in self.spawners else [run]


def meddle(app, world, waived):
    chance = world.chance
    for status in app.runs(status=OPEN, limit=1_000):
        with suppress(Refused):
            if (
                status.waiting_for
                and "go" in status.waiting_for.split("; ")
                and (world.healed or chance.random() < 0.5)
            ):
                app.get(status.id).signal("go")
            elif not world.healed and chance.random() < 0.05:
                app.get(status.id).cancel()
    for escalation in app.escalations():
        action = "retry" if world.healed else chance.choice(escalation.report["actions"])
        if world.healed and escalation.report["error"]["type"] in ("RunFailed", "TimeoutError"):
            action = "skip"
        with suppress(Refused, InvalidInput):
            escalation.resolve(action, by="fuzz", reason="chance")
            by_hand = escalation.report["failed"] == "compensation" and action != "retry"
            if action == "abandon" or by_hand or (action == "skip" and world.pivots):
                waived.append(escalation.id)


def play(world, make_app, clock, waived):
    apps = [make_app(*world.sagas) for _ in range(2)]
    apps[0].start(world.root)

    for turn in range(200):
        app, world.healed = apps[turn % 2], turn > 5
        app.drain()
        if not (app.runs(status=OPEN) or app.escalations()):
            break
        meddle(app, world, waived)
        clock.tick(10)
    return app


@pytest.mark.parametrize("seed", SEEDS)
def test_every_run_ends_and_what_reads_undone_is(make_app, clock, seed):
    world, waived = World(seed), []
    app = play(world, make_app, clock, waived)

    outcomes = {each.id: agrees_with_its_log(app.get(each.id)).status for each in app.runs(limit=10_000)}
    assert not set(outcomes.values()) & set(OPEN)
    undone = {run for run, outcome in outcomes.items() if outcome in ("compensated", "cancelled")}
    assert not undone & world.pivots
    if not waived:
        assert world.faults == []
        assert [run for run, _ in world.standing.values() if undone & set(world.ancestry(run))] == []
