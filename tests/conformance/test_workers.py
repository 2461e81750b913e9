import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from orchestrator import Conflict, InvalidInput, Retry, Saga
from tests.helpers import PATIENCE_S, chain, eventually, recording, saga_of, types


def test_a_worker_that_starts_in_the_same_tick_as_a_run_runs_it_once(make_app, clock):
    calls = []
    saga = recording(calls, chain("ab"))
    run = make_app().start(saga)
    with make_app(saga).worker(), make_app(saga).worker():
        run.wait(PATIENCE_S)

    assert calls == [("do", "a"), ("do", "b")]


def test_many_workers_and_callers_run_each_step_once(make_app):
    calls = Counter()
    lock = threading.Lock()

    def count(ctx):
        with lock:
            calls[ctx.idempotency_key] += 1

    saga = Saga("saga")
    for name, queue in zip("abc", "xyx", strict=True):
        saga.step(count, name=name, queue=queue)
    shared, other = make_app(saga), make_app(saga)
    with ExitStack() as stack, ThreadPoolExecutor(8) as callers:
        for app, queues in ((shared, ["x"]), (shared, ["y"]), (other, None)):
            stack.enter_context(app.worker(queues=queues, concurrency=4))
        ends = list(callers.map(lambda n: shared.start(saga, n).wait(PATIENCE_S).status, range(300)))

    assert ends == ["completed"] * 300
    assert list(calls.values()) == [1] * 900


def test_a_refused_caller_spoils_nobody_who_shares_its_commit(app):
    saga = saga_of(lambda ctx: None)
    app.start(saga, "first", id="taken")

    def start(number):
        try:
            return len(
                app.start_many(saga, [number, "other"], ids=[str(number), "taken" if number % 2 else "same"])
            )
        except Conflict:
            return 0

    with ThreadPoolExecutor(16) as callers:
        assert list(callers.map(start, range(200))) == [2, 0] * 100
    assert {status.id for status in app.runs(limit=500)} == {"taken", "same", *map(str, range(0, 200, 2))}


def test_a_slow_step_keeps_its_lease_against_a_rival(make_app):
    def spin(ctx):
        end = time.monotonic() + 3
        while time.monotonic() < end:
            pass

    saga = saga_of(spin)
    app = make_app(saga)
    with app.worker(lease=1), make_app(saga).worker(lease=1):
        run = app.start(saga)

        assert run.wait(PATIENCE_S).steps["spin"].attempts == 1
    assert "LeaseExpired" not in types(run)


def test_more_hung_steps_than_slots_each_time_out_and_give_their_slot_back(app):
    never = threading.Event()
    hung = saga_of(
        lambda ctx: never.wait(PATIENCE_S), name="hung", timeout=0.2, retry=Retry(2, initial_delay=0)
    )
    runs = app.start_many(hung, range(5))
    healthy = app.start(saga_of(lambda ctx: "fine"))
    with app.worker(concurrency=2):
        assert healthy.result(PATIENCE_S) == "fine"
        assert [run.wait(PATIENCE_S).error.type for run in runs] == ["TimeoutError"] * 5
        never.set()
        eventually(lambda: all(types(run).count("LateResult") == 2 for run in runs))

    assert all("TaskCompleted" not in types(run) for run in runs)


def test_concurrency_is_used_and_not_exceeded(app):
    together, lock, running, most = threading.Barrier(3), threading.Lock(), set(), []

    def step(ctx):
        with lock:
            running.add(ctx.run_id)
            most.append(len(running))
        together.wait(PATIENCE_S)
        with lock:
            running.remove(ctx.run_id)

    app.start_many(saga_of(step), range(12))
    app.work(until_idle=True, concurrency=3)

    assert (max(most), len(most)) == (3, 12)


def test_higher_priority_goes_first_and_then_the_older_run(app):
    order, saga = [], Saga("saga")
    saga.step(lambda ctx: order.append(f"{ctx.input}1"), name="one")
    saga.step(lambda ctx: order.append(f"{ctx.input}2"), name="two")
    saga.step(lambda ctx: order.append(f"{ctx.input}3"), name="three", priority=-10)
    for name, priority in (("a", 0), ("b", 5), ("c", 0)):
        app.start(saga, name, priority=priority)
    app.drain()

    assert order == ["b1", "b2", "a1", "a2", "c1", "c2", "b3", "a3", "c3"]


def test_a_worker_serves_only_its_queues(app):
    saga = Saga("saga")
    saga.step(lambda ctx: 1, name="a", queue="cpu")
    saga.step(lambda ctx: 2, name="b", queue="gpu")
    run = app.start(saga)
    app.work(until_idle=True, queues="cpu")

    assert [(queue.name, queue.ready) for queue in app.queues()] == [("cpu", 0), ("gpu", 1)]
    app.work(until_idle=True, queues=["gpu"])
    assert run.result(0) == 2


def test_a_step_that_no_live_worker_knows_waits_visibly_and_blocks_nothing(make_app):
    old, renamed = recording([], chain("ab")), recording([], chain("ax"))
    stuck = make_app().start_many(old, range(40))
    fresh = make_app().start(renamed)
    with make_app(renamed).worker(concurrency=4):
        fresh.wait(PATIENCE_S)
        status = eventually(lambda: (status := stuck[-1].status()).steps["b"].status == "ready" and status)

    assert "step 'b' of saga 'saga', version 1" in status.waiting_for
    assert status.steps["b"].attempts == 0
    make_app(old).work(until_idle=True)
    assert {run.status().status for run in stuck} == {"completed"}


def test_a_reordering_deploy_leaves_open_runs_on_their_own_plan(make_app):
    calls = []
    run = make_app().start(recording([], chain("ab")))
    make_app(recording(calls, chain("ba"))).drain()

    assert (calls, run.status().status) == ([("do", "a"), ("do", "b")], "completed")


def test_heartbeats_show_who_is_alive_and_what_each_holds(make_app):
    finish = threading.Event()
    saga = saga_of(lambda ctx: finish.wait(PATIENCE_S))
    app, observer = make_app(saga), make_app()

    def seen():
        return [(worker.name, worker.state, worker.running) for worker in observer.workers()]

    with app.worker(name="w1", concurrency=1) as worker:
        assert seen() == [("w1", "idle", 0)]
        held, waiting = app.start_many(saga, [1, 2])
        assert seen() == [("w1", "busy", 1)]
        assert ([step.owner for step in held.status().steps.values()], waiting.status().waiting_for) == (
            ["w1"],
            None,
        )
        worker.stop()
        eventually(lambda: seen() == [("w1", "draining", 1)])
        finish.set()

    assert seen() == [("w1", "stopped", 0)]
    assert (held.status().status, types(waiting)[-1]) == ("completed", "TaskEnqueued")


def test_frozen_time_moves_a_background_worker(app, clock):
    run = app.start(saga_of(lambda ctx: 1 / (ctx.attempt - 1), retry=Retry(initial_delay=3_600)))
    with app.worker():
        eventually(lambda: "TaskFailed" in types(run))
        clock.tick(3_600)

        assert run.result(PATIENCE_S) == 1


@pytest.mark.parametrize("options", [{"concurrency": 0}, {"lease": 0}, {"queues": []}, {"name": ""}])
def test_bad_settings_are_named(app, options):
    with pytest.raises(InvalidInput, match=next(iter(options))):
        app.work(**options)
