"""Costs counted in commits and in SQLite's own instructions, which no machine's speed changes."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator import Queue
from tests.helpers import PATIENCE_S, chain, eventually, flood_under_policies, recording, saga_of, writer


def statements(app):
    seen = []
    writer(app).set_trace_callback(seen.append)
    return seen


def instructions(app, action):
    steps = []
    raw = writer(app)
    raw.set_progress_handler(lambda: steps.append(1), 1)
    action()
    raw.set_progress_handler(None, 1)
    return len(steps)


def test_callers_that_wait_together_share_one_commit(app):
    saga, engine = saga_of(lambda ctx: None), app._runtime.engine
    app.start(saga)
    seen, go = statements(app), threading.Event()
    with ThreadPoolExecutor(21) as callers:
        callers.submit(engine.commit, lambda transaction: transaction.stop_assuming() and go.wait(PATIENCE_S))
        eventually(lambda: seen)
        time.sleep(0.05)
        starts = [callers.submit(app.start, saga) for _ in range(20)]
        eventually(lambda: len(engine._waiting) == 20)
        go.set()

    assert (len({start.result().id for start in starts}), seen.count("COMMIT")) == (20, 2)


def test_under_load_many_steps_share_a_commit(app):
    app.start_many(recording([], chain("abc")), range(500))
    seen = statements(app)
    app.work(until_idle=True)

    assert not app.runs(status="running")
    assert seen.count("COMMIT") < 1_500 / 4


@pytest.mark.parametrize("analysed", [False, True])
def test_a_claim_costs_the_same_however_many_tasks_wait_or_are_done(app, analysed):
    """The file's owner may run ANALYZE while the tables are small, and never again."""

    def cost():
        app.enqueue("task")
        return instructions(app, lambda: app.claim(worker="agent", lease=3_600).complete())

    blocked, finished = saga_of(lambda ctx: 1, name="blocked", queue="other"), saga_of(lambda ctx: 1)
    costs = []
    for count in (10, 3_000):
        app.start_many(finished, range(count))
        app.work(until_idle=True, queues=["default"])
        app.start_many(blocked, range(count), priority=9)
        for _ in range(count // 10):
            app.enqueue("later", delay=3_600, priority=9)
        if analysed and not costs:
            writer(app).execute("ANALYZE")
        costs.append(cost())

    assert costs[1] < costs[0] * 1.1


def test_a_claim_and_a_steal_cost_the_same_however_many_tasks_a_policy_holds_back(make_app):
    app, costs = make_app(queues=[Queue("default", per_key=1)]), []
    app.enqueue("holder", key="full")
    app.claim(worker="other", lease=3_600)
    writer(app).execute("ANALYZE")
    for _ in range(2):
        flood_under_policies(app, 1_100)
        for _ in range(2):
            app.enqueue("task", key="free")
            cost = instructions(
                app, lambda: [app.claim(worker="agent", lease=3_600).complete() for _ in "12"]
            )
        costs.append(cost)

    assert costs[1] < costs[0] * 1.1
    assert app.workers()[0].steals == 4


def test_a_start_seldom_counts_a_deep_queue(make_app):
    app, saga = make_app(queues=[Queue("default", max_depth=10_000)]), saga_of(lambda ctx: 1)
    costs = []
    for count in (10, 3_000):
        app.start_many(saga, range(count))
        costs.append(min(instructions(app, lambda: app.start(saga)) for _ in range(2)))

    assert costs[1] < costs[0] * 1.1


def test_a_command_costs_the_same_late_in_a_long_run(make_app):
    app, other = make_app(), make_app()
    app.enqueue("task")

    def cost():
        # Another process has written, so the cached state must be checked against the log.
        other.enqueue("noise", delay=3_600)
        return instructions(app, lambda: app.claim(worker="agent").release())

    early = [cost(), cost()][-1]
    for _ in range(1_000):
        app.claim(worker="agent").release()

    assert cost() < early * 1.1


def test_a_worker_does_not_read_back_a_batch_that_its_process_has_started(app):
    saga = saga_of(lambda ctx: None)
    with app.worker():
        app.start(saga).wait(PATIENCE_S)
        seen = statements(app)
        app.start_many(saga, range(1_000))[-1].wait(PATIENCE_S)

    assert sum(sql.count('":0') for sql in seen if "json_each" in sql) < 100


def test_an_idle_worker_seldom_looks_at_or_locks_a_file_that_others_keep_writing(make_app):
    idle, busy, saga = make_app(), make_app(), saga_of(lambda ctx: None)
    busy.start(saga)
    with idle.worker(lease=600):
        eventually(idle.workers)
        time.sleep(0.1)
        seen, began = statements(idle), time.monotonic()
        while time.monotonic() - began < 1:
            busy.start(saga)
        polls, locks, seconds = seen.count("COMMIT"), seen.count("BEGIN IMMEDIATE"), time.monotonic() - began

    assert 0 < polls < 20 + 25 * seconds
    assert locks < 10


def test_a_caller_whose_run_sleeps_does_not_poll(app):
    seen = statements(app)

    app.run(saga_of(lambda ctx: ctx.sleep("nap", 1)))

    assert seen.count("COMMIT") < 20


def test_a_fan_out_of_a_hundred_thousand_joins_once_and_meets_no_limit(app):
    joins, saga = [], saga_of(lambda ctx: ctx.item, each=lambda ctx: range(100_000))
    saga.step(lambda ctx: joins.append(ctx.result("<lambda>")), name="join")

    with app.worker(concurrency=128):
        app.start(saga).wait(280)

    assert joins == [list(range(100_000))]
