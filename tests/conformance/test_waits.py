"""Sleeps, signals, RetryAfter and a run's timeout."""

import asyncio
import threading

import pytest
from pydantic import BaseModel
from sqlalchemy.orm import Session

from orchestrator import Conflict, LimitExceeded, NotFound, Refused, Retry, RetryAfter, Run, Saga
from tests.helpers import agrees_with_its_log, drained, eventually, one_step, statuses, types

ONCE = Retry(max_attempts=1)


class Approval(BaseModel):
    by: str


def approval(**options):
    return one_step(lambda ctx: ctx.wait_for("approve", **options), retry=ONCE)


def test_a_sleep_holds_no_claim_uses_no_attempt_and_survives_its_worker(make_app, clock):
    seen = []

    def nap(ctx):
        seen.append(ctx.attempt)
        ctx.sleep("first", 3_600)
        ctx.sleep("second", 60)
        return "rested"

    saga = one_step(nap, retry=ONCE, timeout=5)
    run = drained(make_app(), saga)
    later = make_app(saga)

    assert statuses(run) == {"step": "waiting"}
    assert run.status().waiting_for == "the end of sleep 'first', at 2026-03-01T10:00:00Z"
    for seconds, passes in ((3_599, 1), (1, 2), (60, 3)):
        clock.tick(seconds)
        later.drain()
        assert seen == [1] * passes
    assert run.result(0) == "rested"


def test_time_between_waits_adds_up_to_the_timeout(app, clock):
    def slow(ctx):
        clock.tick(6)
        ctx.sleep("pause", 0)

    status = drained(app, one_step(slow, retry=ONCE, timeout=10)).status()

    assert (status.status, status.error.type) == ("compensated", "TimeoutError")


def test_signals_are_kept_in_order_counted_once_by_id_and_consumed_once(app):
    saga = one_step(lambda ctx: [ctx.wait_for("part", name=f"part {n}") for n in range(3)])
    run = app.start(saga)

    run.signal("part", 1, id="one")
    run.signal("part", 1, id="one")
    run.signal("other", "ignored")
    run.signal("part", 2, by="ana")
    app.drain()
    assert run.status().waiting_for == "part"
    assert [each.id for each in app.runs(waiting_for="part")] == [run.id]
    assert app.runs(waiting_for="other") == []
    run.signal("part", 3)
    app.drain()

    assert run.result(0) == [1, 2, 3]
    assert "ana" in [event.actor for event in run.events() if event.type == "SignalReceived"]
    assert app.runs(waiting_for="part") == []


def test_a_signal_for_an_ended_or_unknown_run_is_refused(app):
    run = drained(app, approval(type=Approval | None))
    with pytest.raises(Conflict) as conflict:
        run.signal("approve", expected_version=1)
    run.signal("approve", id="only", expected_version=conflict.value.current.version)
    app.drain()
    before = run.events()

    run.signal("approve", id="only")
    with pytest.raises(Refused, match="has ended as completed"):
        run.signal("approve")
    with pytest.raises(NotFound):
        Run(app._runtime, "nobody").signal("approve")
    assert run.events() == before


def test_a_signal_at_the_instant_of_its_wait_is_seen(make_app):
    saga, sender, arrived = Saga("saga"), make_app(), threading.Barrier(2)

    @saga.step
    def wait(ctx):
        ctx.checkpoint("meet", lambda: arrived.wait(30))
        return ctx.wait_for("go")

    with make_app(saga).worker():
        for number in range(15):
            run = sender.start(saga)
            arrived.wait(30)
            run.signal("go", number)
            assert run.result(30) == number


def test_one_signal_wakes_one_of_several_waits(app):
    run = drained(app, one_step(lambda ctx: ctx.wait_for("slot"), each=lambda ctx: range(3)))

    run.signal("slot", "a")
    app.drain()
    assert run.status().steps["step"].items == {"completed": 1, "waiting": 2}
    run.signal("slot", "b")
    run.signal("slot", "c")
    app.drain()
    assert run.result(0) == ["a", "b", "c"]


def test_a_wait_has_one_outcome_whoever_looks_first(app, clock):
    def patient(ctx):
        try:
            return ctx.wait_for("approve", timeout=60)
        except TimeoutError:
            return ["late", 1 // (ctx.attempt - 1), ctx.wait_for("approve", name="again")]

    run = drained(app, one_step(patient, retry=Retry(initial_delay=0)))
    clock.tick(60)
    run.signal("approve", "yes")
    app.drain()

    assert run.result(0) == ["late", 1, "yes"]
    assert [e.data["outcome"] for e in run.events() if e.type == "WaitEnded"] == ["timed_out", "signalled"]


def test_a_timeout_that_is_not_caught_is_not_retried(app):
    status = drained(app, one_step(lambda ctx: ctx.wait_for("never", timeout=0))).status()

    assert (status.status, status.error.type, status.steps["step"].attempts) == (
        "compensated",
        "TimeoutError",
        1,
    )


def test_a_payload_has_its_type_or_escalates(app):
    saga = one_step(lambda ctx: ctx.wait_for("approve", type=Approval).by)
    good, bad = app.start_many(saga, [None, None])

    good.signal("approve", Approval(by="ana"))
    bad.signal("approve", {"who": "ana"})
    app.drain()

    assert good.result(0) == "ana"
    assert (bad.status().status, "'by'" in bad.status().error.message) == ("escalated", True)


def test_buffered_signals_are_limited(app, monkeypatch):
    monkeypatch.setattr("orchestrator.rules.signals.MAX_BUFFERED_SIGNALS", 2)
    run = drained(app, approval())
    run.signal("aprove")
    run.signal("aprove")

    with pytest.raises(LimitExceeded, match="no step has consumed"):
        run.signal("aprove")
    run.signal("approve", "in")
    app.drain()
    assert run.result(0) == "in"


def test_a_signal_in_the_callers_transaction_exists_once_that_commits(app, engine):
    run = drained(app, approval())

    with Session(engine) as session:
        run.signal("approve", "rolled back", session=session)
        session.rollback()
        run.signal("approve", "kept", session=session)
        session.commit()
    app.drain()

    assert run.result(0) == "kept"


def test_many_async_waits_hold_no_slot_or_thread(app):
    async def wait(ctx):
        return await ctx.await_for("go")

    saga = one_step(wait)
    with app.worker(concurrency=4):
        runs = app.start_many(saga, range(1_000))
        assert app.start(one_step(lambda ctx: "other", "other")).result(60) == "other"
        eventually(lambda: [(q.ready, q.running) for q in app.queues()] == [(0, 0)])
        assert len(app.runs(waiting_for="go", limit=2_000)) == len(runs)
        assert sum(thread.name == "orchestrator-step" for thread in threading.enumerate()) < 40
        asyncio.run(runs[7].asignal("go", 7))
        assert runs[7].result(60) == 7


def test_a_step_that_swallows_its_wait_still_waits(app):
    def careless(ctx):
        try:
            return ctx.wait_for("approve")
        except BaseException:
            return "swallowed"

    run = app.run(one_step(careless))
    assert run.status().status == "running"
    run.signal("approve", "real")
    app.work(until_idle=True)

    assert run.result(0) == "real"


def test_a_cancel_ends_a_wait_and_a_compensation_may_wait_too(app):
    saga = Saga("saga")
    saga.step(lambda ctx: ctx.wait_for("approve"), name="ask").compensate(
        lambda ctx, _: ctx.wait_for("withdrawn")
    )
    run = drained(app, saga)

    run.cancel()
    app.drain()
    assert (agrees_with_its_log(run).status, run.status().waiting_for) == ("compensating", "withdrawn")
    run.cancel()
    run.signal("withdrawn")
    app.drain()

    assert run.status().status == "cancelled"


def test_retry_after_uses_no_attempt(app, clock):
    attempts = []

    def limited(ctx):
        attempts.append(ctx.attempt)
        if len(attempts) < 4:
            raise RetryAfter(30)

    run = drained(app, one_step(limited, retry=ONCE))
    for seconds, calls in ((29, 1), (1, 2), (30, 3), (30, 4)):
        clock.tick(seconds)
        app.drain()
        assert attempts == [1] * calls

    assert agrees_with_its_log(run).status == "completed"


def test_a_runs_timeout_counts_from_the_end_of_its_delay_and_undoes_it(app, clock):
    run = drained(app, one_step(lambda ctx: ctx.wait_for("never"), saga={"timeout": 60}), delay=100)

    clock.tick(159)
    app.drain()
    assert run.status().status == "running"
    clock.tick(1)
    app.drain()

    status = agrees_with_its_log(run)
    assert (status.status, status.error.type, status.error.step) == ("compensated", "TimeoutError", None)


def test_an_effect_before_the_deadline_and_one_after_the_undo_are_both_compensated(app, clock):
    saga, undone = Saga("saga", timeout=60), []
    saga.remote("book", compensate=True)
    run = app.start(saga)
    hung = app.claim(worker="hung", lease=3_600)

    def undo_all():
        while undo := app.claim(worker="other"):
            undone.append(undo.result)
            undo.complete()

    for seconds in (60, 10):
        clock.tick(seconds)
        undo_all()
    assert (undone, run.status().status) == ([None], "compensated")
    with pytest.raises(Exception, match="was lost"):
        hung.complete("booking")
    undo_all()

    assert (undone, types(run).count("RunEnded")) == ([None, "booking"], 2)


def test_a_result_after_the_deadline_does_not_complete_the_run(app, clock):
    run = drained(app, one_step(lambda ctx: clock.tick(61) and None, saga={"timeout": 60}))

    assert run.status().status == "compensated"
