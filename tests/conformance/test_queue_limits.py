"""Rates, bulkheads, backpressure and pauses."""

import asyncio
import time
from itertools import pairwise

import pytest
from sqlalchemy.orm import Session

from orchestrator import Breaker, Conflict, Queue, QueueFull, Retry, RetryAfter, Saga
from tests.helpers import PATIENCE_S, chain, drained, eventually, one_step, recording, served, taken


def fill(app, *keys, **options):
    return [app.enqueue("task", key, key=key, **options) for key in keys]


def test_settings_bind_every_process_and_the_latest_to_start_wins(make_app):
    other = make_app()
    fill(other, *"abcd")
    assert taken(other) == "a"
    [queue] = make_app(queues=[Queue("default", concurrency=2)]).queues()
    assert (queue.concurrency, taken(other), taken(other)) == (2, "b", None)
    other.pause("default")
    for _ in range(2):
        [queue] = make_app(queues=[Queue("default", concurrency=3)]).queues()
    assert (queue.paused, queue.version) == (True, 3)
    other.resume("default")

    assert (taken(other), taken(other)) == ("c", None)


def test_a_slot_comes_back_however_its_claim_ends(make_app, clock):
    app = make_app(queues=[Queue("default", concurrency=3, per_key=2)])
    fill(app, *"aaab", None, None)
    first, *_ = [app.claim(worker="w", lease=lease) for lease in (60, 60, 5)]
    assert taken(app) is None
    first.complete()
    held = app.claim(worker="w")
    assert app.claim(worker="w") is None
    held.release()
    assert (app.claim(worker="w") is not None, app.claim(worker="w")) == (True, None)
    clock.tick(5)

    assert (app.claim(worker="w") is not None, app.claim(worker="w")) == (True, None)


def test_a_rate_spaces_claims_evenly_and_idle_time_earns_no_burst(make_app, clock):
    app = make_app(queues=[Queue("default", rate="20/m")])
    fill(app, *"abcde")
    counts = []
    for seconds in (0, 2.9, 0.1, 3_600, 3):
        clock.tick(seconds)
        counts.append(len(served(app)))

    assert counts == [1, 0, 1, 1, 1]


def test_a_rate_that_is_raised_takes_effect_at_once(make_app, clock):
    runs = fill(app := make_app(queues=[Queue("default", rate="1/day")]), *"abc")
    assert (served(app), runs[1].status().waiting_for) == (
        ["a"],
        "its turn under the rate of queue 'default'",
    )

    assert served(make_app(queues=[Queue("default", rate="5/10 seconds")])) == ["b"]


def test_a_throttled_task_holds_no_slot(make_app):
    order = []
    slow = one_step(lambda ctx: order.append("slow"), name="slow", queue="slow", key=lambda ctx: "k")
    app = make_app(queues=[Queue("slow", rate="4/s")])
    runs = app.start_many(slow, range(3))
    app.start(one_step(lambda ctx: order.append("quick")))
    app.work(until_idle=True, concurrency=1)

    times = [
        event.at
        for run in runs
        for event in run.events()
        if event.type == "TaskClaimed" and event.data["role"] == "do"
    ]
    assert order.index("quick") < order.count("slow") == 3
    assert min((later - earlier).total_seconds() for earlier, later in pairwise(sorted(times))) >= 0.25


@pytest.mark.parametrize(("scope", "ran"), [("task", "aab"), ("key", "ab"), ("queue", "a")])
def test_retry_after_holds_back_its_scope_for_every_worker(make_app, clock, scope, ran):
    calls = []

    def call(ctx):
        calls.append(ctx.input)
        if len(calls) == 1:
            raise RetryAfter(30, scope=scope)

    saga = one_step(call, key=lambda ctx: ctx.input)
    app, other = make_app(saga), make_app(saga)
    runs = app.start_many(saga, list("aab"))
    app.drain()
    clock.tick(29)
    other.drain()
    assert "".join(sorted(calls)) == ran
    assert (
        scope == "task"
        or "RetryAfter on queue 'default', at 2026-03-01T09:00:30Z" in runs[1].status().waiting_for
    )
    clock.tick(1)
    other.drain()

    assert [run.status().steps["step"].attempts for run in runs] == [1, 1, 1]


def test_throttle_is_shared_by_workers_and_counts_its_cost(make_app):
    async def call(ctx):
        await ctx.athrottle("api", "100/s", cost=5)
        await asyncio.to_thread(ctx.throttle, "api", "100/s")
        return time.monotonic()

    saga = one_step(call)
    app, other = make_app(saga), make_app(saga)
    with app.worker(concurrency=2), other.worker(concurrency=2):
        began = time.monotonic()
        ends = [run.result(PATIENCE_S) for run in app.start_many(saga, range(6))]

    assert max(ends) - began >= 6 * 0.06 - 0.015


def test_a_cancel_ends_a_wait_for_a_throttle_and_gives_its_turn_back(app, sql):
    calls = []
    saga = one_step(
        lambda ctx: [calls.append(ctx.throttle("api", "1/h")) for _ in range(2)], saga={"grace": 3_600}
    )
    with app.worker():
        run = app.start(saga)
        eventually(lambda: len(sql("SELECT * FROM orchestrator_buckets")) == 2)
        run.cancel()
        eventually(lambda: len(sql("SELECT * FROM orchestrator_buckets")) == 1)

        assert (run.wait(PATIENCE_S).status, len(calls)) == ("cancelled", 1)
    bad = drained(app, one_step(lambda ctx: ctx.throttle("api", "fast"), name="bad")).status()
    assert (bad.steps["step"].attempts, "In throttle 'api', rate 'fast'" in bad.error.message) == (1, True)


def test_a_full_queue_refuses_new_work_whole(make_app, engine):
    app, saga = make_app(queues=[Queue("default", max_depth=3)]), one_step(lambda ctx: 1)
    with Session(engine) as session, session.begin():
        app.enqueue("task", id="first", session=session)
    producer = make_app()
    producer.enqueue("later", delay=3_600)
    with pytest.raises(
        QueueFull, match="'default' has no room for all of these runs: its max_depth is 3, and 2 wait"
    ):
        producer.start_many(saga, range(2))
    with pytest.raises(QueueFull, match="Start at most 3 at a time"):
        producer.start_many(saga, range(4))
    producer.start(saga)
    with pytest.raises(QueueFull) as refusal, Session(engine) as session, session.begin():
        producer.start(saga, session=session)
    assert (refusal.value.queue, producer.enqueue("task", id="first").id, len(app.runs())) == (
        "default",
        "first",
        3,
    )
    taken(app)

    assert producer.start(saga).status().status == "running"


def test_a_full_queue_blocks_no_started_run_child_or_undo(make_app):
    calls, app = [], make_app(queues=[Queue("default", max_depth=1)])
    child, saga = recording(calls, chain("ab"), fail="b", name="child"), Saga("parent")
    saga.step(lambda ctx: None, name="wide", each=lambda ctx: range(3), queue="front")
    saga.step(lambda ctx: ctx.call("child", child), name="call")
    app.enqueue("filler")

    assert app.run(saga).status().status == "compensated"
    assert calls == [("do", "a"), ("do", "b"), ("undo", "b"), ("undo", "a")]


def test_a_paused_queue_holds_its_work_until_it_is_resumed(make_app):
    saga = one_step(lambda ctx: 1)
    app, operator = make_app(saga), make_app()
    app.run(saga)
    for _ in range(2):
        operator.pause("default")
    run = app.run(saga)
    app.work(until_idle=True)
    with app.worker():
        eventually(lambda: run.status().waiting_for == "queue 'default' to be resumed")
        with pytest.raises(Conflict, match="at version 1, not 0") as conflict:
            operator.resume("default", expected_version=0)
        operator.resume("default", expected_version=conflict.value.current.version)

        assert run.result(PATIENCE_S) == 1


def test_a_queue_shows_its_oldest_wait_rate_and_time_left(app, clock):
    fill(app, *"abcdefghi")
    for _ in range(3):
        served(app, 1)
        clock.tick(200)
    app.enqueue("urgent", priority=5)
    [queue] = app.queues()

    assert (queue.ready, queue.oldest_wait, queue.rate, queue.time_left) == (7, 600, 2 / 600, 2_100)


@pytest.mark.parametrize("limited", ["default", "unrelated"])
def test_what_follows_from_an_open_breaker_is_claimed_under_a_limit(make_app, limited):
    app = make_app(queues=[Queue(limited, concurrency=5)])
    breaker = Breaker("down", failure_threshold=1, recovery_timeout=3_600)
    saga = one_step(lambda ctx: 1 / 0, breaker=breaker, retry=Retry(1), on_failure=lambda ctx, error: "stale")
    runs = app.start_many(saga, range(30))
    app.drain()
    remote = Saga("remote")
    remote.remote("step", breaker=breaker)
    app.start_many(remote, range(12))
    fill(app, None)

    assert ({run.result(0) for run in runs}, served(app)) == ({"stale"}, [None])


def test_run_goes_on_with_one_branch_while_another_is_throttled(make_app, clock, monkeypatch):
    monkeypatch.setattr("orchestrator.scheduling.claim._SEARCH_DEPTH", 2)
    app, saga = make_app(queues=[Queue("slow", rate="1/d")]), Saga("saga")
    saga.step(lambda ctx: None, name="wide", each=lambda ctx: range(100), queue="slow", priority=1)
    saga.step(
        lambda ctx: eventually(lambda: "completed" in (app.runs()[0].steps["wide"].items or ())), after=[]
    )
    saga.step(lambda ctx: app.pause("slow"), name="quick")

    assert app.run(saga).status().steps["wide"].items == {"completed": 1, "ready": 99}


def test_a_turn_after_the_timeout_is_not_booked(app, clock):
    saga = one_step(lambda ctx: ctx.throttle("api", "1/m"), timeout=30, retry=Retry(3, initial_delay=0))
    first, second = drained(app, saga), drained(app, saga)
    clock.tick(60)

    assert "would come after this attempt's timeout" in second.status().error.message
    assert [run.status().status for run in (first, drained(app, saga))] == ["completed"] * 2
