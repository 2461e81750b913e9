import threading

import pytest

from orchestrator import Conflict, Permanent, Refused, Retry, RunFailed, Saga
from tests.helpers import PATIENCE_S, chain, eventually, recording, types


def test_a_failure_undoes_in_reverse(app):
    calls = []
    status = app.run(recording(calls, chain("abcd"), fail="c")).status()

    assert calls == [("do", name) for name in "abc"] + [("undo", name) for name in "cba"]
    assert (status.status, status.error.step) == ("compensated", "c")
    assert [step.status for step in status.steps.values()] == ["compensated"] * 3 + ["pending"]


def test_an_undo_gets_the_typed_result_or_none(app):
    got, saga = [], Saga("saga")

    @saga.step
    def pair(ctx) -> tuple[int, bytes]:
        return 1, b"\xff"

    @saga.step
    def refuse(ctx) -> int:
        raise Permanent("no")

    @pair.compensate
    async def undo_pair(ctx, result):
        got.append(result)

    refuse.compensate(
        lambda ctx, result: got.extend([result, ctx.result(refuse), ctx.result(pair)]) or object()
    )

    assert app.run(saga).status().status == "compensated"
    assert got == [None, None, (1, b"\xff"), (1, b"\xff")]


def test_an_undo_that_keeps_failing_escalates_across_a_restart(make_app, clock):
    undone, saga = [], Saga("saga")
    saga.step(lambda ctx: 1, name="a").compensate(lambda ctx, _: undone.append("a"))
    saga.step(lambda ctx: 2, name="b").compensate(lambda ctx, _: {}["refund"])
    saga.step(lambda ctx: 1 / 0, name="c", retry=Retry(1))
    run = make_app().start(saga)
    for _ in range(12):
        make_app(saga).drain()
        clock.tick(300)
    status = run.status()

    assert (status.status, status.ended_at, undone) == ("escalated", None, [])
    assert [step.status for step in status.steps.values()] == ["completed", "escalated", "failed"]
    assert (status.error.type, status.steps["b"].error.type) == ("ZeroDivisionError", "KeyError")
    assert types(run).count("TaskFailed") == 1 + 10
    with pytest.raises(RunFailed, match="escalated"):
        run.result()
    with pytest.raises(TimeoutError, match="still escalated"):
        run.wait(0)


def test_a_second_cancel_never_interrupts_the_undo(make_app):
    in_undo, go_on, saw = threading.Event(), threading.Event(), []
    saga = Saga("saga", grace=0)
    first = saga.step(lambda ctx: 1, name="first")
    saga.remote("second")

    @first.compensate
    def undo(ctx, _):
        in_undo.set()
        go_on.wait(PATIENCE_S)
        saw.append((ctx.attempt, ctx.cancelled))

    app = make_app(saga)
    run = app.run(saga)
    with app.worker():
        run.cancel("changed my mind")
        assert in_undo.wait(PATIENCE_S)
        version = run.status().version
        run.cancel("again")
        assert run.status().version == version
        go_on.set()
        status = run.wait(PATIENCE_S)

    assert (status.status, status.error.message, saw) == ("cancelled", "changed my mind", [(1, False)])
    assert status.steps["second"].status == "cancelled"


def test_a_cancel_from_elsewhere_reaches_a_running_step(make_app):
    undone, saga = [], Saga("saga", grace=PATIENCE_S * 2)
    saga.step(lambda ctx: eventually(lambda: ctx.cancelled) and "stopped", name="loop").compensate(
        lambda ctx, result: undone.append(result)
    )
    run = make_app().start(saga)
    with make_app(saga).worker(concurrency=1):
        eventually(lambda: run.status().steps["loop"].owner)
        run.cancel()

        assert (run.wait(PATIENCE_S).status, undone) == ("cancelled", ["stopped"])


def test_an_effect_that_lands_after_the_undo_is_undone_again(make_app):
    land, undone, saga = threading.Event(), [], Saga("saga")
    step = saga.step(lambda ctx: land.wait(PATIENCE_S) and "late", name="hang", timeout=0.1, retry=Retry(1))
    step.compensate(lambda ctx, result: undone.append((result, ctx.idempotency_key, ctx.forward_key)))
    app = make_app(saga)
    run = app.run(saga)
    assert run.status().status == "compensated"

    # The worker that ran the step has gone by now.
    land.set()
    eventually(lambda: run.status().status == "compensating")
    app.drain()

    results, keys, forward_keys = zip(*undone, strict=True)
    assert (results, len(set(keys)), len(set(forward_keys))) == ((None, "late"), 2, 1)
    assert (run.status().status, types(run).count("RunEnded")) == ("compensated", 2)


def test_a_stale_cancel_is_refused_with_the_current_state(app):
    run = app.start(recording([], chain("a")))
    read = run.status().version
    app.drain()

    with pytest.raises(Conflict) as conflict:
        run.cancel(expected_version=read)
    assert conflict.value.current == run.status()
    with pytest.raises(Refused):
        run.cancel(expected_version=conflict.value.current.version)
