"""What a long-lived run needs: continuing as new, labels, published values and debounced starts."""

from datetime import UTC, datetime

import pytest
from sqlalchemy.orm import Session

from orchestrator import Debounce, InvalidInput, NotFound, workflow
from tests.conformance.booking import Booking, drain_elsewhere
from tests.helpers import agrees_with_its_log, drained, one_step, types


@pytest.fixture
def shop():
    return Booking()


def test_a_run_continues_under_its_id_and_keeps_signals_labels_and_published_values(make_app, shop, sql):
    @workflow
    def counter(ctx, total: int) -> int:
        if not total:
            ctx.publish("first", "kept")
            ctx.set_labels(plan="gold")
        amount = ctx.wait_for("add")
        shop.book(ctx, str(amount))
        return total if amount is None else ctx.continue_as_new(total + amount)

    app = make_app(counter)
    run = app.start(counter, 0, id="c")
    for amount in range(1, 41):
        run.signal("add", amount, id=str(amount))
    drain_elsewhere(make_app, counter)
    run.signal("add", 40, id="40")
    drain_elsewhere(make_app, counter)

    status = agrees_with_its_log(run)
    assert (status.input, status.labels, list(status.steps)) == (820, {"plan": "gold"}, ["counter"])
    assert sql("SELECT count(*) FROM orchestrator_tasks") == [(1,)]
    assert app.start(counter, 0, id="c").id == "c"

    run.signal("add")
    drain_elsewhere(make_app, counter)
    assert (run.result(0), run.published("first"), len(shop.log)) == (820, "kept", 41)
    assert app.verify().ok


def test_continuing_commits_and_gives_each_round_new_keys(app, shop):
    keys = []

    @workflow
    def months(ctx, month: int):
        keys.append(ctx.idempotency_key)
        shop.book(ctx, f"month {month}")
        if month == 2:
            raise ValueError
        ctx.continue_as_new(month + 1)

    assert agrees_with_its_log(app.run(months, 0)).status == "compensated"
    assert shop.log == ["month 0", "month 1", "month 2", "undo month 2"]
    assert len(set(keys)) == 3


def test_a_child_that_continues_reports_only_its_last_result(make_app):
    @workflow
    async def count(ctx, n: int):
        return "done" if n == 3 else ctx.continue_as_new(n + 1)

    parent = workflow(lambda ctx: ctx.call(count, 0), name="parent")

    assert make_app(parent, count).run(parent).result() == "done"


def test_the_runs_timeout_spans_its_continuations(app, clock):
    @workflow(timeout=100)
    def loop(ctx):
        ctx.sleep(60)
        ctx.continue_as_new(None)

    run = drained(app, loop)
    for _ in range(2):
        clock.tick(60)
        app.drain()

    assert agrees_with_its_log(run).error.type == "TimeoutError"


def test_labels_set_on_the_way_are_found_and_replace_earlier_ones(app):
    due = datetime(2026, 5, 1, tzinfo=UTC)

    @workflow
    def order(ctx):
        ctx.set_labels(stage="packed", total=12, due=due)
        ctx.wait_for("go")
        ctx.set_labels(stage="sent")
        return dict(ctx.labels)

    def found(**labels):
        return [each.id for each in app.runs(labels=labels)]

    run = drained(app, order, labels={"shop": "a", "stage": "new"}, id="o")
    assert found(stage="packed", shop="a") == found(total=12.0) == found(due=due) == ["o"]
    run.signal("go")
    app.drain()

    assert (found(stage="sent", total=12), found(stage="packed"), found(stage="new")) == (["o"], [], [])
    assert run.result(0) == agrees_with_its_log(run).labels
    assert app.start(order, labels={"shop": "a", "stage": "new"}, id="o").id == "o"
    assert app.verify().ok


def test_a_published_value_is_the_latest_and_is_not_published_again_by_a_replay(make_app):
    @workflow
    def report(ctx):
        for done in (1, 2):
            ctx.publish("done", done)
            ctx.wait_for("go")

    run = make_app(report).start(report)
    with pytest.raises(TimeoutError):
        run.published("done", timeout=0)
    for done in (1, 2, 2):
        drain_elsewhere(make_app, report)
        assert run.published("done", 0) == done
        if run.status().ended_at is None:
            run.signal("go")

    assert types(run).count("ValuePublished") == 2
    with pytest.raises(NotFound, match="has not published 'other'"):
        run.published("other")


def test_a_burst_gives_one_run_with_the_latest_input(app, clock):
    echo, runs = workflow(lambda ctx, text: text, name="echo"), []
    for text in "abc":
        runs.append(app.start(echo, text, labels={"text": text}, debounce=Debounce("doc", 10)))
        clock.tick(9)
        app.drain()
    other = app.start(echo, "other", debounce=Debounce("other doc", 10))
    assert len({run.id for run in runs}) == 1 and runs[0].status().status == "running"

    clock.tick(1)
    later = app.start(echo, "d", debounce=Debounce("doc", 10))
    clock.tick(10)
    app.drain()

    assert [run.result(0) for run in (runs[0], other, later)] == ["c", "other", "d"]
    assert [each.id for each in app.runs(labels=agrees_with_its_log(runs[0]).labels)] == [runs[0].id]
    assert runs[0].status().labels == {"text": "c"}
    assert app.verify().ok


def test_max_wait_ends_a_burst_that_never_pauses(app, clock):
    echo, ids = workflow(lambda ctx, n: n, name="echo"), []
    for n in range(5):
        ids.append(app.start(echo, n, debounce=Debounce("doc", 10, max_wait=25)).id)
        clock.tick(9)
        app.drain()

    assert [ids.count(each) for each in dict.fromkeys(ids)] == [3, 2]
    assert app.get(ids[0]).result(0) == 2


def test_a_debounced_start_in_a_transaction_that_rolls_back_changes_nothing(app, engine):
    echo, debounce = workflow(lambda ctx, text: text, name="echo"), Debounce("doc", 3_600)
    run = app.start(echo, "first", debounce=debounce)
    for text, is_kept in (("kept", True), ("lost", False)):
        with Session(engine) as session:
            assert app.start(echo, text, debounce=debounce, session=session).id == run.id
            session.commit() if is_kept else session.rollback()

    assert agrees_with_its_log(run).input == "kept"


def test_a_steps_retry_does_not_repeat_its_debounced_start(app, clock):
    echo, debounce = workflow(lambda ctx, text: text, name="echo"), Debounce("doc", 100)

    def edit(ctx):
        run = app.start(echo, "older", debounce=debounce)
        return run.id if ctx.attempt > 1 else 1 / 0

    editing = drained(app, one_step(edit))
    newer = app.start(echo, "newer", debounce=debounce)
    for _ in range(2):
        clock.tick(60)
        app.drain()

    assert (editing.result(0), newer.result(0), app.verify().ok) == (newer.id, "newer", True)


def test_a_debounced_start_takes_no_id(app):
    with pytest.raises(InvalidInput, match="no id"):
        app.start(workflow(lambda ctx: None, name="w"), id="x", debounce=Debounce("doc", 1))


def test_a_backlog_of_signals_is_not_copied_at_every_continuation(make_app):
    @workflow
    def count(ctx, total: int) -> int:
        return total if (amount := ctx.wait_for("add")) is None else ctx.continue_as_new(total + amount)

    run = make_app(count).start(count, 0)
    for amount in range(100):
        run.signal("add", amount)
    drain_elsewhere(make_app, count)
    run.signal("add")
    drain_elsewhere(make_app, count)

    assert run.result(0) == sum(range(100))
    assert 0 < types(run).count("SignalKept") < 300
