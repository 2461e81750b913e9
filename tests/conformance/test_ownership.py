"""Children, auctions and marker claims end or are undone with their task, unless it detached them."""

from contextlib import suppress

import pytest

from orchestrator import Conflict, Permanent, Refused, RunFailed, Saga
from tests.conformance.test_children import child, family, managing, part
from tests.helpers import agrees_with_its_log, declined, drained, one_step, saga_of


def timing_out(ctx, handles):
    with suppress(TimeoutError):
        ctx.gather(handles, timeout=0)


def test_the_losers_of_first_are_undone_even_if_they_have_completed(app):
    calls = []
    parts = part(calls)

    def manage(ctx):
        handles = [ctx.spawn(name, parts, name) for name in ("a", "b", "slow")]
        ctx.wait_for("go")
        return ctx.first(handles)

    run = drained(app, managing(calls, manage))
    run.signal("go")
    app.drain()

    assert (run.result(0), sorted(calls)) == ("A", ["a", "b", "undo b", "undo slow"])
    assert family(app) == {None: "completed", "a": "completed", "b": "cancelled", "slow": "cancelled"}
    assert "without its result" in child(app, "b").status().error.message


def test_children_that_outlast_a_failed_sibling_are_undone_and_those_before_it_stay(app):
    parts = part([])

    def manage(ctx):
        with suppress(RunFailed):
            ctx.gather([ctx.spawn(name, parts, name) for name in ("a", "bad", "slow")])

    drained(app, managing([], manage))

    assert family(app) == {None: "completed", "a": "completed", "bad": "compensated", "slow": "cancelled"}


def test_dropped_children_are_undone_in_reverse_order_before_the_parent_ends(app):
    calls = []
    parts = part(calls)

    def manage(ctx):
        a = ctx.spawn("a", parts, "a")
        b = ctx.spawn("b", parts, "stuck", after=a)
        timing_out(ctx, [a, b, ctx.spawn("c", parts, "slow", after=b)])
        ctx.wait_for("go")

    run = drained(app, managing(calls, manage))
    run.signal("go")
    app.drain()
    assert (run.status().status, calls) == ("running", ["a", "stuck", "undo slow"])

    app.escalations()[0].resolve("complete", by="ana", reason="by hand")
    app.drain()
    assert (agrees_with_its_log(run).status, calls[3:]) == ("completed", ["undo a"])


def test_a_child_stays_if_its_result_was_taken_later_or_one_that_stays_needs_it(app):
    parts = part([])

    def manage(ctx):
        taken, needed = ctx.spawn("taken", parts, "taken"), ctx.spawn("needed", parts, "needed")
        timing_out(ctx, [taken, needed])
        ctx.gather([taken, ctx.spawn("last", parts, "last", after=needed)])

    drained(app, managing([], manage))

    assert set(family(app).values()) == {"completed"}


@pytest.mark.parametrize("end", ["completed", "cancelled", "abandoned"])
def test_a_detached_child_outlives_its_parent_and_is_never_undone(app, end):
    calls = []
    parts = part(calls)

    def manage(ctx):
        done = ctx.spawn("done", parts, "done", detach=True)
        slow = ctx.spawn("slow", parts, "slow", after=done, detach=True)
        ctx.spawn("last", parts, "last", after=slow, detach=True)
        timing_out(ctx, [slow])
        if end != "completed":
            raise Permanent("stuck")

    run = drained(app, one_step(manage, on_failure="escalate"))
    if end == "cancelled":
        run.cancel()
    elif end == "abandoned":
        app.escalations()[0].resolve("abandon", by="ana", reason="enough")
    app.drain()
    assert run.status().status == end

    child(app, "slow").signal("go")
    app.drain()
    assert (calls, agrees_with_its_log(run).status) == (["done", "slow", "last"], end)


def test_a_detached_child_after_one_that_is_undone_is_cancelled(app):
    parts = part([])

    def manage(ctx):
        ctx.spawn("then", parts, "then", after=ctx.spawn("slow", parts, "slow"), detach=True)

    drained(app, managing([], manage)).cancel()
    app.drain()

    assert set(family(app).values()) == {"cancelled"}


def test_abandon_reaches_a_run_below_a_child_that_has_completed(app):
    leaf = Saga("leaf")
    leaf.step(lambda ctx: None, name="commit", pivot=True)
    leaf.step(lambda ctx: ctx.wait_for("never"), name="wait")

    def middle(ctx):
        handle = ctx.spawn("leaf", leaf)
        ctx.call("pause", pause)
        timing_out(ctx, [handle])

    pause, between = one_step(lambda ctx: None, name="pause"), one_step(middle, name="middle")

    def top(ctx):
        ctx.call("middle", between)

    drained(app, saga_of(top, declined, on_failure="escalate"))
    app.escalations()[0].resolve("abandon", by="ana", reason="enough")

    ends = {each.saga: each.status for each in app.runs()}
    assert (ends["saga"], ends["middle"], ends["leaf"]) == ("abandoned", "completed", "abandoned")


@pytest.mark.parametrize("detach", [False, True])
def test_a_cancel_withdraws_the_auction_at_once_and_frees_the_marker_after_the_undo(app, detach):
    saga, holders = Saga("saga"), []

    @saga.step
    def opener(ctx):
        ctx.markers.claim("m", "ana", ttl=600, detach=detach)
        ctx.decision(ctx.decisions.auction("au", timeout=600, bidders=["x"], task="haul", detach=detach))

    opener.compensate(lambda ctx, _: holders.append(ctx.markers.get("m").winner))
    drained(app, saga).cancel()
    assert app.decisions.get("au").status().state == ("open" if detach else "withdrawn")

    app.drain()
    assert (holders, app.markers.get("m").winner) == (["ana"], "ana" if detach else None)
    assert app.verify().faults == []


def test_an_auction_belongs_to_the_first_of_the_peers_that_open_it(app):
    saga = one_step(lambda ctx: ctx.decision(ctx.decisions.auction("au", timeout=600)).choice)
    first, second = drained(app, saga), drained(app, saga)

    second.cancel()
    assert app.decisions.get("au").status().state == "open"
    first.cancel()
    assert app.decisions.get("au").status().state == "withdrawn"


def test_a_skipped_step_gives_up_its_marker(app):
    saga = Saga("saga")
    saga.step(lambda ctx: ctx.markers.claim("m", "ana") and declined(ctx), name="a", on_failure="skip")
    saga.step(lambda ctx: ctx.markers.get("m").winner or "free", name="b")

    assert drained(app, saga).result(0) == "free"


@pytest.mark.parametrize(("waited", "then"), [(10, "ana"), (100, "ben")])
def test_a_marker_lasts_through_a_wait_and_then_has_the_rest_of_its_ttl(app, clock, waited, then):
    run = drained(app, one_step(lambda ctx: ctx.markers.claim("m", "ana") and ctx.wait_for("go")))
    clock.tick(waited)
    marker = app.markers.claim("m", "ben", ttl=600)
    assert (marker.winner, marker.claims[0].held_by, app.markers.count()) == ("ana", run.id, 1)

    run.signal("go")
    app.drain()
    assert app.markers.get("m").winner == then
    clock.tick(21)
    assert (app.markers.get("m").winner, app.rebuild().faults) == ("ben", [])


def test_a_run_that_is_being_undone_takes_only_the_signals_that_an_undo_waits_for(app):
    saga = Saga("saga")
    saga.step(declined).compensate(lambda ctx, _: ctx.wait_for("refunded"))
    run = drained(app, saga)

    with pytest.raises(Refused, match="being undone"):
        run.signal("paid", 4_000)
    run.signal("refunded")
    app.drain()
    assert run.status().status == "compensated"


def test_signals_that_were_not_consumed_show_and_ids_outlast_a_compaction(make_app):
    saga, told = one_step(lambda ctx: ctx.wait_for("paid")), []
    saga.on_end(lambda ctx, status: told.append(status.unconsumed_signals))
    app = make_app(saga, archive="archive")
    run = app.start(saga)
    for number in range(102):
        run.signal("paid", number, id=f"p{number}")
    app.drain()
    assert "'paid' (101)" in str(run.explain())
    app.compact(0)

    run.signal("paid", 0, id="p0")
    with pytest.raises(Conflict, match="another payload"):
        run.signal("paid", 9_000, id="p0")
    assert told == [agrees_with_its_log(run).unconsumed_signals] == [{"paid": 101}]
