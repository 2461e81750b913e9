"""A snapshot and its tail give what a full replay does, for random families and their late results."""

import io
import random
from contextlib import suppress

import pytest

from orchestrator import LeaseLost, Orchestrator
from orchestrator.rules.claims import CompleteTask
from tests.maintenance.sample_database import statuses
from tests.sqlite.test_families import SEEDS, World, play


def deliver_late(app, claims):
    """As their holders would, if they had been frozen all this time."""
    for claim in claims:
        command = CompleteTask(claim.data["task"], claim.data["fence"], "late")
        with suppress(LeaseLost):
            app._runtime.engine.commit(lambda own: own.execute(own.get(claim.stream), command, "frozen"))  # noqa: B023
    for _ in range(3):
        app.drain()
        for escalation in app.escalations():
            escalation.resolve("skip", by="fuzz", reason="chance")


def tail(app, position):
    """An escalation is named by a version, to which a snapshot adds one."""
    events = app.events(after=position, limit=10_000)
    return [(event.stream, event.type, event.data | {"escalation": 0, "took_us": 0}) for event in events]


@pytest.mark.parametrize("backend", ["sqlite"])
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_a_compacted_family_and_its_whole_twin_go_on_alike(make_app, clock, monkeypatch, seed):
    monkeypatch.setattr("orchestrator.worker.settings.default_name", lambda: "worker")
    world, copy = World(seed), io.BytesIO()
    app = play(world, make_app, clock, [])
    world.healed = True
    clock.tick(10)
    app.drain()
    claims = app.events(type="TaskClaimed", limit=10_000)
    claims = random.Random(seed).sample(claims, min(len(claims), 25))
    app.export(copy)

    with Orchestrator("twin.db", sagas=world.sagas) as twin:
        twin.import_(io.BytesIO(copy.getvalue()))
        assert app.compact(0).runs > 0
        ends = [each.events(limit=10_000)[-1].position for each in (app, twin)]
        for each in (app, twin):
            deliver_late(each, claims)

        assert tail(app, ends[0]) == tail(twin, ends[1])
        assert statuses(app) == statuses(twin)
    assert app.verify().faults == []
