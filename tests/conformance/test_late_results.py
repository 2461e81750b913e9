"""Code that ran on after its undo began is undone again, and a write made once is undone once."""

import asyncio
import threading

import pytest
from sqlalchemy import make_url, text

from orchestrator import LeaseLost, Permanent, Retry, RetryAfter, Saga
from tests.helpers import PATIENCE_S, agrees_with_its_log, declined, drained, eventually, served, types


def overrun(app, before, after, undo, **options):
    """A step that times out, and goes on with `after` once its run has been undone."""
    saga, is_undone = Saga("saga"), threading.Event()

    def pause():
        assert is_undone.wait(PATIENCE_S)

    def step(ctx):
        before(ctx)
        return after(ctx, pause)

    saga.step(step, timeout=2, retry=Retry(1)).compensate(undo, **options)
    with app.worker():
        run = app.start(saga)
        run.wait(PATIENCE_S)
        is_undone.set()
        eventually(lambda: {"LateResult", "LateEnding"} & set(types(run)))
        run.wait(PATIENCE_S)
    assert agrees_with_its_log(run).status == "compensated"
    return run


def raising(error):
    def end(ctx, pause):
        pause()
        raise error

    return end


def swallowing(ctx, pause):
    try:
        ctx.checkpoint("pay", lambda: pause() or "P1")
    except LeaseLost:
        return "done"


@pytest.mark.parametrize(
    ("after", "second"),
    [
        (raising(ConnectionError()), (None, {})),
        (raising(Permanent("no")), (None, {})),
        (raising(RetryAfter(1)), (None, {})),
        (lambda ctx, pause: pause() or ctx.wait_for("go"), (None, {})),
        (lambda ctx, pause: pause() or ctx.checkpoint("next", int), (None, {})),
        (lambda ctx, pause: ctx.checkpoint("pay", lambda: pause() or "P1"), (None, {"pay": "P1"})),
        (swallowing, ("done", {"pay": "P1"})),
    ],
)
def test_every_late_ending_is_undone_again(app, after, second):
    undos = []
    overrun(app, lambda ctx: None, after, lambda ctx, result: undos.append((result, dict(ctx.checkpoints))))

    assert undos == [(None, {}), second]


def test_an_undo_for_results_only_is_not_owed_a_late_error(app):
    undos = []
    overrun(app, lambda ctx: None, raising(OSError()), lambda ctx, result: undos.append(1), unfinished=False)

    assert undos == []


def test_the_undos_of_a_task_write_once_and_make_their_checkpoints_again(app, sql, url):
    app.facts.put("stock", 10, expected_version=0), app.facts.put("seats", 5, expected_version=0)
    sql("CREATE TABLE account (balance integer)"), sql("INSERT INTO account VALUES (100)")
    schema = make_url(url).query.get("schema", "main")
    refunds, statement = [], f"UPDATE {schema}.account SET balance = balance + :by"

    def change(ctx, by):
        ctx.transaction("bank", lambda db: db.execute(text(statement), {"by": by}))
        ctx.facts.update("stock", lambda stock: stock + by)
        seats = ctx.facts.get("seats")
        ctx.facts.put("seats", seats.value + by, expected_version=seats.version)

    def undo(ctx, result):
        change(ctx, 1)
        ctx.checkpoint("refund", lambda: refunds.append(result))

    overrun(app, lambda ctx: change(ctx, -1), lambda ctx, pause: pause() or "late", undo)

    assert [sql("SELECT balance FROM account")[0][0], *(fact.value for fact in app.facts.list())] == [
        100,
        5,
        10,
    ]
    assert refunds == [None, "late"]


def test_a_coroutine_that_stops_when_it_is_told_is_undone_once(app):
    saga, undos = Saga("saga"), []
    step = saga.step(lambda ctx: asyncio.sleep(60), name="step", timeout=0.2, retry=Retry(1))
    step.compensate(lambda ctx, result: undos.append(result))

    run = app.run(saga)

    assert (run.status().status, undos, types(run).count("LateEnding")) == ("compensated", [None], 1)


def test_an_agent_that_fails_too_late_is_refused_and_undone_again_after_a_compaction(make_app, clock):
    saga = Saga("saga")
    saga.remote("work", queue="agents", retry=Retry(1), compensate=True)
    app = make_app(saga, archive="archive")
    run, claim = app.start(saga), app.claim("agents", worker="agent", lease=5)
    clock.tick(6)
    assert len(served(app, queue="agents")) == 1
    app.compact(0)

    for _ in range(2):
        with pytest.raises(LeaseLost):
            claim.fail("crashed")

    assert len(served(app, queue="agents")) == 1
    assert (agrees_with_its_log(run).status, app.verify().faults) == ("compensated", [])


def test_an_undo_that_gives_a_generator_is_not_done(app):
    saga = Saga("saga")
    saga.step(declined).compensate(lambda ctx, result: (each for each in "ab"))

    status = drained(app, saga).status()

    assert (status.status, "generator" in status.steps["declined"].error.message) == ("escalated", True)
