"""Workflows and entities on real worker processes that are killed or stopped."""

import signal
from pathlib import Path

import pytest

from tests.helpers import PATIENCE_S, eventually, write

SHOP = """
    import os, signal, time
    from pathlib import Path
    from orchestrator import Entity, Retry, StepFailed, step, workflow

    @step(retry=Retry(max_attempts=2, initial_delay=0))
    def book(ctx, what):
        with open("effects", "a") as effects:
            print(what, file=effects)
        if what == "poison" or (what == "fatal" and ctx.attempt == 1):
            os.kill(os.getpid(), signal.SIGKILL)
        while what == "slow" and not Path("go").exists():
            time.sleep(0.01)

    @book.compensate
    def release(ctx, result, what):
        with open("effects", "a") as effects:
            print("undo", what, file=effects)

    @workflow
    def trip(ctx, middle):
        book(ctx, "first")
        try:
            book(ctx, middle)
        except StepFailed as failed:
            return failed.error.type
        book(ctx, "last")

    cart = Entity("cart", state=list)

    @cart.handler
    def add(ctx, items, what):
        items.append(what)
        book(ctx, what)
"""


@pytest.fixture(params=["sqlite", "postgres"])
def backend(request):
    return request.param


@pytest.fixture
def shop():
    write("shop.py", SHOP)
    exec(Path("shop.py").read_text(), names := {"__name__": "shop"})
    return names


@pytest.fixture
def worker(spawn, url):
    return lambda *flags: spawn("-m", "orchestrator", "worker", "shop.py", "--db", url, *flags)


def effects():
    return Path("effects").read_text().splitlines() if Path("effects").exists() else []


def work_through_kills(worker):
    """Returns how many workers were killed before one ran out of work."""
    kills = 0
    while worker("--until-idle", "--lease", 1).wait(PATIENCE_S):
        kills += 1
    return kills


def test_a_step_that_kills_every_worker_fails_alone_and_its_workflow_goes_on(app, shop, worker):
    run = app.start(shop["trip"], "poison")

    assert work_through_kills(worker) == 2
    assert (run.result(0), effects()) == ("LeaseExpired", ["first", "poison", "poison", "undo poison"])


def test_a_killed_handler_changes_its_state_once_and_keeps_its_turn(app, shop, worker):
    cart = app.entity(shop["cart"], "ana")
    for what in ("a", "fatal", "b"):
        cart.send("add", what)

    assert work_through_kills(worker) == 1
    assert (cart.state(), effects()) == (["a", "fatal", "b"], ["a", "fatal", "fatal", "b"])


def test_a_stopping_worker_finishes_its_call_and_leaves_the_workflow_to_the_next(app, shop, worker):
    run, stopping = app.start(shop["trip"], "slow"), worker()
    eventually(lambda: "slow" in effects())
    stopping.send_signal(signal.SIGTERM)
    eventually(lambda: app.workers()[0].state == "draining")
    Path("go").touch()

    assert (stopping.wait(PATIENCE_S), effects()) == (0, ["first", "slow"])
    app.drain()
    assert (run.status().status, effects()) == ("completed", ["first", "slow", "last"])
    assert not app.events(type="LeaseExpired")
