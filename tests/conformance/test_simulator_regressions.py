"""Faults that the simulator has found, each as a plain test."""

import threading
from contextlib import contextmanager, suppress

import pytest

from orchestrator import Conflict, LeaseLost, Permanent, Queue, QueueFull, Retry, Saga, StoreError
from orchestrator.app import run as run_module
from orchestrator.coordination import owned_resources as ownership
from orchestrator.store.database import Busy
from orchestrator.worker.attempt import RunningAttempt
from tests.helpers import PATIENCE_S, agrees_with_its_log, declined, drained, eventually, one_step, statuses

ANA = {"by": "ana", "reason": "checked by hand"}
AT_ONCE = Retry(initial_delay=0)


@contextmanager
def frozen_once(monkeypatch, role):
    """The first attempt of this role stops between its claim and its code, as in a paused process."""
    run_sync, thaw, frozen, over = RunningAttempt._run_sync, threading.Event(), [], threading.Event()

    def slow_to_begin(attempt):
        if attempt._claim.task.role != role or frozen:
            return run_sync(attempt)
        frozen.append(attempt)
        thaw.wait(PATIENCE_S)
        run_sync(attempt)
        return over.set()

    monkeypatch.setattr(RunningAttempt, "_run_sync", slow_to_begin)
    try:
        yield frozen
    finally:
        thaw.set()
    assert over.wait(PATIENCE_S)


def test_an_answer_with_a_version_is_refused_if_the_runs_timeout_comes_first(app, clock):
    saga = Saga("saga", timeout=60)
    saga.step(lambda ctx: None, name="charge", pivot=True)
    saga.step(declined, name="ship")
    drained(app, saga)
    [escalation] = app.escalations()
    clock.tick(61)

    with pytest.raises(Conflict) as refused:
        escalation.resolve("retry", **ANA, expected_version=escalation.version)

    assert refused.value.current.version == escalation.version + 1
    assert [each.report["failed"] for each in app.escalations()] == ["step", "run"]


def test_a_hook_that_wakes_after_its_run_was_compacted_is_not_told_that_it_is_running(
    app, clock, monkeypatch, tmp_path
):
    told, saga = [], one_step(lambda ctx: None)
    saga.on_end(lambda ctx, status: told.append(status.status), timeout=5, retry=AT_ONCE)
    app.start(saga)

    with frozen_once(monkeypatch, "hook") as frozen, app.worker():
        eventually(lambda: frozen)
        clock.tick(6)
        eventually(lambda: app.compact(0, archive=tmp_path / "archive").runs)

    assert set(told) == {"completed"}


def test_siblings_in_a_limited_queue_go_in_the_same_order_in_every_process(make_app):
    ran = []
    part = one_step(lambda ctx: ran.append(ctx.run_id), "part", queue="narrow")
    whole = one_step(lambda ctx: ctx.gather([ctx.spawn(f"part {n}", part) for n in range(8)]))

    drained(make_app(part, whole, queues=[Queue("narrow", concurrency=1)]), whole)

    assert len(ran) == 8
    assert ran == sorted(ran)


def test_an_item_that_begins_after_its_run_was_compacted_is_not_run_without_its_item(
    make_app, clock, monkeypatch, tmp_path
):
    items = []
    saga = one_step(lambda ctx: items.append(ctx.item), each=lambda ctx: ["only"], retry=AT_ONCE)
    stalled, other, resumed = make_app(saga), make_app(saga), threading.Event()
    run, engine = other.start(saga), stalled._runtime.engine

    with frozen_once(monkeypatch, "do") as frozen, stalled.worker():
        eventually(lambda: frozen)
        # The whole process stalls: its worker first, and its step for longer.
        with monkeypatch.context() as stall:
            turn, is_stalled = engine.run_hooks, threading.Event()
            stall.setattr(engine, "run_hooks", lambda: (is_stalled.set(), resumed.wait(PATIENCE_S), turn()))
            clock.tick(6)
            assert is_stalled.wait(PATIENCE_S)
            clock.tick(60)
            other.drain()
            assert other.compact(0, archive=tmp_path / "archive").runs == 1
        resumed.set()
        eventually(lambda: frozen[0].ctx.cancelled)

    assert run.status().status == "completed"
    assert set(items) == {"only"}


def test_a_run_has_a_status_if_it_is_cancelled_while_when_turns_down_a_step_with_items(app):
    def no(ctx):
        app.get(ctx.run_id).cancel()
        return False

    run = drained(app, one_step(lambda ctx: None, when=no, each=lambda ctx: [1]))

    assert run.status().status == "cancelled"
    assert statuses(run) == {"step": "pending"}


@pytest.fixture
def skipped_past_its_pivot(app):
    """A person has skipped the step that spawned `child`, whose pivot an agent still holds."""
    part = Saga("part")
    part.remote("charge", pivot=True, compensate=True, retry=AT_ONCE)

    def manage(ctx):
        ctx.spawn("part", part)
        ctx.wait_for("fail")
        raise Permanent("declined")

    saga = one_step(manage)
    saga.step(lambda ctx: ctx.wait_for("go"), name="next")
    run = drained(app, saga)
    claim = app.claim(worker="agent")
    run.signal("fail")
    app.drain()
    app.escalations()[0].resolve("skip", **ANA)
    app.drain()
    return run, app.get(claim.run_id), claim


def test_a_child_that_a_skip_left_at_its_pivot_is_undone_once_that_is_lifted(app, skipped_past_its_pivot):
    run, child, claim = skipped_past_its_pivot

    claim.release()
    run.cancel()

    assert app.claim(worker="agent") is None
    assert (agrees_with_its_log(run).status, child.status().status) == ("cancelled", "compensated")


def test_a_child_left_past_its_pivot_does_not_hold_its_parent_once_a_late_result_reopens_it(app, clock):
    part = Saga("part")
    part.remote("book", compensate=True, on_failure="skip", retry=Retry(max_attempts=1))
    part.step(lambda ctx: None, name="charge", pivot=True)

    def manage(ctx):
        ctx.call("part", part)
        raise Permanent("declined")

    saga = one_step(manage)
    saga.step(lambda ctx: ctx.wait_for("go"), name="next")
    run = drained(app, saga)
    lost = app.claim(worker="slow", lease=1)
    clock.tick(2)
    app.claim(worker="agent").complete()
    app.drain()
    app.escalations()[0].resolve("skip", **ANA)

    with pytest.raises(LeaseLost):
        lost.complete("booked")
    app.claim(worker="agent").complete()
    run.signal("go")
    app.drain()

    assert agrees_with_its_log(run).status == "completed"


@pytest.mark.parametrize("order", [("part", "saga"), ("saga", "part")])
def test_a_skip_ends_the_same_whether_its_child_is_abandoned_past_its_pivot_before_or_after(app, order):
    part = one_step(lambda ctx: None, "part", pivot=True)
    part.step(declined, name="ship")

    def manage(ctx):
        ctx.spawn("part", part)
        ctx.wait_for("fail")
        raise Permanent("declined")

    run = drained(app, one_step(manage))
    run.signal("fail")
    app.drain()

    for saga in order:
        app.escalations(saga=saga)[0].resolve("abandon" if saga == "part" else "skip", **ANA)

    assert agrees_with_its_log(run).status == "completed"


def test_the_past_is_explained_although_the_clock_was_set_back(app, clock):
    part = one_step(lambda ctx: (ctx.wait_for("go"), declined(ctx)), "part")
    run = drained(app, one_step(lambda ctx: ctx.call("part", part)))
    clock.tick(-60)
    app.get(app.runs(parent=run.id)[0].id).signal("go")
    app.drain()

    assert "RunFailed" in str(run.explain(at=run.status().version - 1))


def test_an_abandoned_run_is_not_compacted_while_its_hooks_children_wait_for_each_other(app, tmp_path):
    first, second = one_step(lambda ctx: ctx.wait_for("go"), "first"), one_step(lambda ctx: None, "second")
    saga = one_step(declined, on_failure="escalate")
    saga.on_end(lambda ctx, status: ctx.spawn("second", second, after=ctx.spawn("first", first)))
    run = drained(app, saga)
    app.escalations()[0].resolve("abandon", **ANA)
    app.drain()

    app.compact(0, archive=tmp_path / "archive")
    app.get(app.runs(saga="first")[0].id).signal("go")
    app.drain()

    assert [child.status for child in app.runs(parent=run.id)] == ["completed", "completed"]


def test_a_pass_that_differs_claims_no_marker(app):
    passes = []

    def step(ctx):
        passes.append(None)
        if len(passes) > 1:
            ctx.markers.claim("spot", "me")
        ctx.wait_for("go")

    run = drained(app, one_step(step))
    run.signal("go")
    app.drain()

    status = agrees_with_its_log(run)
    assert status.status == "escalated"
    assert "the signal 'go' next, but this pass has the claim of 'spot'" in status.error.message
    assert app.markers.get("spot").winner is None


def test_a_later_pass_may_renew_its_marker_claim_more_often(app):
    passes = []

    def step(ctx):
        passes.append(None)
        for _ in passes:
            ctx.markers.claim("spot", "me")
        ctx.wait_for("go")

    run = drained(app, one_step(step))
    run.signal("go")
    app.drain()

    assert agrees_with_its_log(run).status == "completed"


def test_a_signal_that_was_stored_but_not_sent_is_not_sent_after_a_cancel(app, monkeypatch):
    listener = drained(app, one_step(lambda ctx: ctx.wait_for("go"), "listener"))
    send, failures = run_module._send, [StoreError("The commit failed.")]

    def failing_once(*arguments, **options):
        if failures:
            raise failures.pop()
        send(*arguments, **options)

    def step(ctx):
        if not failures:
            app.get(ctx.run_id).cancel("no longer wanted")
        listener.signal("go")

    monkeypatch.setattr(run_module, "_send", failing_once)
    run = drained(app, one_step(step, retry=AT_ONCE))

    assert agrees_with_its_log(run).status == "cancelled"
    assert listener.status().status == "running"


def dropping_two_in_a_row(undone):
    """A hook's code. The undo of its second child waits for a signal, and that of its first comes after."""
    first, second = Saga("first"), Saga("second")
    first.step(lambda ctx: None, name="book").compensate(lambda ctx, _: undone.append("first"))
    second.step(lambda ctx: ctx.wait_for("never"), name="book").compensate(lambda ctx, _: ctx.wait_for("go"))

    def hook(ctx, status):
        earlier = ctx.spawn("first", first)
        with suppress(TimeoutError):
            ctx.first([earlier, ctx.spawn("second", second, after=earlier)], timeout=0)
        ctx.wait_for("finish")

    return hook


@pytest.mark.parametrize("end", ["completed", "abandoned", "compacted"])
def test_the_children_that_a_hook_drops_are_all_undone_whatever_has_become_of_its_run(app, tmp_path, end):
    undone = []
    saga = one_step(declined, on_failure="escalate")
    saga.on_end(dropping_two_in_a_row(undone))
    run = drained(app, saga)
    app.escalations()[0].resolve("abandon" if end == "abandoned" else "skip", **ANA)
    app.drain()
    run.signal("finish")
    app.drain()
    if end == "compacted":
        app.compact(0, archive=tmp_path / "archive")
    assert not undone

    app.get(app.runs(saga="second")[0].id).signal("go")
    app.drain()

    assert undone == ["first"]
    assert [child.status for child in app.runs(parent=run.id)] == ["cancelled", "cancelled"]


def test_a_child_is_still_detached_once_its_parent_is_compacted(app, clock, tmp_path):
    listener, saga = one_step(lambda ctx: ctx.wait_for("go"), "listener"), Saga("saga")
    saga.remote("book", compensate=True, retry=Retry(1), after=[])
    saga.step(lambda ctx: ctx.spawn("listener", listener, detach=True).id, name="launch", after=[])
    run = drained(app, saga)
    stalled = app.claim(worker="agent", lease=1)
    clock.tick(60)
    app.drain()
    app.claim(worker="agent").complete()
    assert app.compact(0, archive=tmp_path / "archive").runs == 1
    with pytest.raises(LeaseLost):
        stalled.complete("booked")
    app.claim(worker="agent").fail("It cannot be undone.", permanent=True)

    app.escalations()[0].resolve("abandon", **ANA)

    assert run.status().status == "abandoned"
    assert [child.status for child in app.runs(parent=run.id)] == ["running"]


def test_a_run_is_not_compacted_before_its_marker_claim_is_released(app, monkeypatch, tmp_path):
    def held(*_):
        raise Busy("Another transaction holds the marker.")

    run = drained(app, one_step(lambda ctx: (ctx.markers.claim("spot", "me"), ctx.wait_for("go"))))
    with monkeypatch.context() as patch:
        patch.setattr(ownership, "settle", held)
        run.cancel("no longer wanted")

    app.compact(0, archive=tmp_path / "archive")
    app.drain()

    assert app.markers.get("spot").winner is None
    assert app.compact(0, archive=tmp_path / "archive").runs == 1


def test_a_start_that_was_refused_is_made_by_the_retry_that_tries_it_again(make_app):
    app = make_app(queues=[Queue("mail", max_depth=1)])
    app.enqueue("earlier", queue="mail")

    def step(ctx):
        is_sent = False
        with suppress(QueueFull):
            is_sent = bool(app.enqueue("receipt", queue="mail"))
        ctx.checkpoint("after", int)
        if not is_sent:
            app.claim("mail", worker="agent").complete()
            raise ConnectionError

    run = drained(app, one_step(step, retry=Retry(initial_delay=0)))

    assert (run.status().status, len(app.runs(saga="receipt"))) == ("completed", 1)


def test_a_pass_that_differs_stops_before_a_failed_call_is_made_again(app):
    calls, first = [], [True]

    def step(ctx):
        if first:
            ctx.checkpoint("first", first.pop)
        with suppress(ZeroDivisionError):
            ctx.checkpoint("flaky", lambda: calls.append(1) or 1 / 0)
        app.enqueue("note")
        raise ConnectionError

    run = drained(app, one_step(step, retry=Retry(initial_delay=0)))

    assert (run.status().status, calls) == ("escalated", [1])
