import threading
from datetime import date
from decimal import Decimal

import pytest

from orchestrator import Permanent, Refused, Retry, RunFailed, Saga, StoreError, workflow
from orchestrator.events.decoding import decode, from_newer_release
from tests.helpers import agrees_with_its_log, declined, drained, eventually, one_step, types


def part(calls, **options):
    """Its input is its name, which also says how it behaves."""
    saga = Saga("part", input=str)

    @saga.step(**options)
    def work(ctx) -> str:
        if ctx.input.startswith("slow"):
            ctx.wait_for("go")
        calls.append(ctx.input)
        if "bad" in ctx.input:
            raise Permanent(f"{ctx.input} failed")
        return ctx.input.upper()

    @work.compensate
    def unwork(ctx, result):
        if ctx.input == "stuck":
            raise Permanent("cannot undo")
        calls.append(f"undo {ctx.input}")

    return saga


def managing(calls, manage, then=None):
    saga = Saga("manager")
    saga.step(manage, name="manage").compensate(lambda ctx, result: calls.append("undo manage"))
    if then:
        saga.step(then, name="then").compensate(lambda ctx, result: calls.append("undo then"))
    return saga


def family(app):
    return {each.input: agrees_with_its_log(app.get(each.id)).status for each in app.runs(limit=1_000)}


def child(app, input):
    return app.get(next(each.id for each in app.runs() if each.input == input))


def test_a_manager_lays_out_a_graph_and_its_death_stalls_nothing(make_app):
    calls = []
    parts = part(calls)

    def manage(ctx):
        a = ctx.spawn("a", parts, "slow a")
        b, c = ctx.spawn("b", parts, "b", after=[a]), ctx.spawn("c", parts, "c", after=a)
        return ctx.gather([ctx.spawn("d", parts, "d", after=[b, c]), c, b, a])

    manager, others = managing(calls, manage), make_app(parts)
    run = drained(make_app(), manager, labels={"goal": "x"})
    assert (calls, child(others, "d").status().waiting_for) == ([], "the runs that it comes after")
    child(others, "slow a").signal("go")
    others.drain()
    assert calls == ["slow a", "b", "c", "d"]
    make_app(manager, parts).drain()

    assert run.result(0) == ["D", "C", "B", "SLOW A"]
    assert [(each.parent, each.labels) for each in others.runs(parent=run.id)] == [
        (run.id, {"goal": "x"})
    ] * 4


def test_a_retry_finds_the_same_child_and_gets_its_typed_result(app):
    def price(ctx) -> Decimal:
        return Decimal("1.10")

    quote = one_step(price, "quote")

    async def manage(ctx):
        return str(await ctx.acall("quote", quote) * (2 // (ctx.attempt - 1)))

    assert app.run(one_step(manage, retry=Retry(initial_delay=0))).result(0) == "2.20"
    assert len(app.runs(saga="quote")) == 1


def test_children_are_undone_after_later_steps_before_their_own_and_in_reverse(app):
    calls = []
    parts = part(calls)

    def manage(ctx):
        a = ctx.spawn("a", parts, "a")
        ctx.gather([ctx.spawn("b", parts, "b", after=[a])])
        ctx.call("c", parts, "c")

    app.run(managing(calls, manage, declined), "root")

    assert calls == ["a", "b", "c", "undo then", "undo c", "undo b", "undo a", "undo manage"]
    assert set(family(app).values()) == {"compensated"}


def test_a_failed_child_fails_the_gather_and_cancels_those_after_it(app):
    calls, caught = [], []
    parts = part(calls)

    def manage(ctx):
        slow = ctx.spawn("slow", parts, "slow")
        ctx.wait_for("begun")
        bad = ctx.spawn("bad", parts, "bad")
        try:
            ctx.gather([ctx.spawn("next", parts, "next", after=[bad]), slow, bad])
        except RunFailed as failure:
            caught.append(failure.status.error.message)
            raise

    run = drained(app, managing(calls, manage), "root")
    run.signal("begun")
    app.drain()

    assert (caught, run.status().error.type) == (["bad failed"], "RunFailed")
    assert calls == ["bad", "undo bad", "undo slow", "undo manage"]
    assert family(app) == {
        "root": "compensated",
        "bad": "compensated",
        "next": "cancelled",
        "slow": "compensated",
    }


def test_first_gives_the_first_to_complete(app):
    parts = part([])
    saga = one_step(lambda ctx: ctx.first([ctx.spawn(name, parts, name) for name in ctx.input]))

    run = app.run(saga, ["slow", "bad", "good"])
    assert run.result(0) == "GOOD"
    assert (child(app, "slow").status().status, types(run)[-1]) == ("cancelled", "RunEnded")

    assert "is compensated" in app.run(saga, ["bad 1", "bad 2"]).status().error.message


def test_a_gather_may_time_out_and_be_made_again(app, clock):
    parts = part([])

    def manage(ctx):
        handles = [ctx.spawn("slow", parts, "slow")]
        for tries in range(9):
            try:
                return [tries, *ctx.gather(handles, timeout=10)]
            except TimeoutError:
                continue
        return None

    run = drained(app, one_step(manage))
    clock.tick(10)
    app.drain()
    child(app, "slow").signal("go")
    app.drain()

    assert run.result(0) == [1, "SLOW"]


def test_a_run_ends_only_after_the_children_that_it_never_waited_for(app):
    parts = part([])
    run = app.run(
        one_step(lambda ctx: [ctx.spawn(name, parts, name).name for name in ("slow", "quick")]), "root"
    )

    assert family(app) == {"root": "running", "slow": "running", "quick": "completed"}
    assert run.status().waiting_for == "its child runs"
    child(app, "slow").signal("go")
    app.drain()
    assert run.status().status == "completed"


def test_a_skipped_manager_has_its_children_undone_first(app):
    calls = []
    parts = part(calls)
    saga = Saga("manager")
    manage = saga.step(
        lambda ctx: ctx.call("a", parts, "a") and declined(ctx), name="manage", on_failure="skip"
    )
    manage.compensate(lambda ctx, result: calls.append("undo manage"))
    saga.step(lambda ctx: calls.append("then"), name="then")

    app.run(saga, "root")

    assert calls == ["a", "undo a", "undo manage", "then"]
    assert family(app) == {"root": "completed", "a": "compensated"}


@pytest.mark.parametrize("spawned", [False, True])
def test_a_cancel_while_a_child_starts_a_grandchild_lets_no_descendant_go_on(make_app, spawned):
    calls, there, cancelled = [], threading.Event(), threading.Event()
    leaf = part(calls)

    def pause():
        there.set()
        cancelled.wait(60)

    def middle(ctx):
        if not spawned:
            pause()
        handle = ctx.spawn("leaf", leaf, "slow leaf")
        pause()
        return ctx.gather([handle])

    child_saga = one_step(middle, "middle")
    root = one_step(lambda ctx: ctx.call("middle", child_saga, "middle"), "root")
    app, other = make_app(root, child_saga, leaf), make_app()
    with app.worker():
        run = other.start(root, "root")
        assert there.wait(60)
        run.cancel("changed my mind")
        cancelled.set()
        run.wait(60)

    assert family(other) == dict.fromkeys(["root", "middle", "slow leaf"][: 2 + spawned], "cancelled")
    assert "slow leaf" not in calls


def test_a_childs_escalation_holds_its_parents_undo(app):
    calls = []
    parts = part(calls)
    run = app.run(managing(calls, lambda ctx: ctx.call("stuck", parts, "stuck"), declined), "root")

    [escalation] = app.escalations()
    assert (calls, escalation.report["parent"]) == (["stuck", "undo then"], run.id)
    assert family(app) == {"root": "compensating", "stuck": "escalated"}
    assert f"an operator to resolve child run {escalation.run_id!r}" in run.status().waiting_for
    escalation.resolve("skip", by="ana", reason="lost cause")
    app.drain()

    assert (calls[-1], family(app)) == ("undo manage", {"root": "abandoned", "stuck": "abandoned"})


def test_a_grandchilds_pivot_is_every_ancestors(app):
    leaf = part([], pivot=True)
    middle = one_step(lambda ctx: ctx.call("leaf", leaf, ctx.input), "middle")
    root = managing([], lambda ctx: ctx.call("middle", middle, ctx.input), declined)

    assert app.run(root, "bad card").status().status == "compensated"
    run = app.run(root, "paid")

    assert (run.status().status, run.status().error.step) == ("escalated", "then")
    with pytest.raises(Refused, match="pivot"):
        run.cancel()


def test_a_childs_pivot_is_not_claimed_once_its_parent_is_undoing(app):
    pay = Saga("pay")
    pay.remote("charge", pivot=True)
    run = drained(app, one_step(lambda ctx: ctx.call("pay", pay)))

    run.cancel()

    assert (app.claim(worker="agent"), run.status().status) == (None, "cancelled")


def test_a_childs_late_result_reopens_its_undone_parent(app, clock):
    book = Saga("book", grace=0)
    book.remote("book", compensate=True)
    run = drained(app, one_step(lambda ctx: ctx.call("book", book)))
    hung = app.claim(worker="hung")
    run.cancel()
    app.claim(worker="other").complete()
    assert run.status().status == "cancelled"

    with pytest.raises(Exception, match="was lost"):
        hung.complete("late")
    assert agrees_with_its_log(run).status == "compensating"
    app.claim(worker="other").complete()
    assert run.status().status == "cancelled"


def test_abandoning_a_run_abandons_its_open_children(app):
    parts = part([])
    saga = one_step(lambda ctx: ctx.spawn("slow", parts, "slow") and declined(ctx), on_failure="escalate")
    drained(app, saga, "root")

    app.escalations()[0].resolve("abandon", by="ana", reason="obsolete")

    assert family(app) == {"root": "abandoned", "slow": "abandoned"}


@pytest.mark.parametrize("backend", ["sqlite"])
def test_endless_recursion_stops_at_the_limit_and_is_undone(app):
    run = app.run(one_step(lambda ctx: ctx.call("again", "saga", ctx.input + 1)), 0)

    assert family(app) == dict.fromkeys(range(33), "compensated")
    assert "limit on depth, 32" in run.status().error.message


def test_two_workers_share_a_large_family(make_app):
    calls = []
    parts = part(calls)
    saga = one_step(lambda ctx: ctx.call("part", parts, f"p{ctx.item}"), each=lambda ctx: range(40))
    saga.step(declined)

    with make_app(saga, parts).worker(), make_app(saga, parts).worker():
        run = make_app().start(saga)
        eventually(lambda: run.status().status == "compensated")

    assert sorted(calls) == sorted(f"{undo}p{n}" for n in range(40) for undo in ("", "undo "))


def test_a_hook_may_call_a_child_after_its_run_has_ended(app):
    calls = []
    parts, saga = part(calls), one_step(lambda ctx: 1)
    saga.on_end(lambda ctx, status: calls.append(ctx.call("mail", parts, "mail")))

    app.run(saga)

    assert calls == ["mail", "MAIL"]


def test_a_parents_timeout_comes_before_its_childs_pivot_whoever_looks_first(app, clock):
    calls = []
    pay = one_step(lambda ctx: clock.tick(60) and None, "pay")
    pay.step(lambda ctx: calls.append("charged"), name="charge", pivot=True)

    run = drained(app, one_step(lambda ctx: ctx.call("pay", pay), saga={"timeout": 60}))

    assert (calls, run.status().status) == ([], "compensated")


def test_a_release_that_cannot_read_a_child_leaves_its_parent_alone(make_app, monkeypatch, clock):
    parts = part([])
    saga = one_step(lambda ctx: ctx.call("slow", parts, "slow"), saga={"timeout": 60})
    new, old = make_app(), make_app(saga, parts)
    run = drained(new, saga, "root")
    slow, before = child(new, "slow"), run.events()

    def older(record, **how):
        if record.stream == f"run:{slow.id}":
            raise from_newer_release("It")
        return decode(record, **how)

    with monkeypatch.context() as patched:
        patched.setattr("orchestrator.engine.run_stream.decode", older)
        with pytest.raises(StoreError, match="relative"):
            make_app().get(run.id).cancel()
        clock.tick(60)
        assert drained(old, parts, "other").result(0) == "OTHER"
    assert run.events() == before
    new.drain()

    assert family(new) == {"root": "compensated", "slow": "compensated", "other": "completed"}


def test_a_child_reads_the_typed_results_of_those_that_it_comes_after(app):
    @workflow
    def research(ctx, day: int) -> date:
        return date(2026, 3, day)

    @workflow
    def write_up(ctx) -> list[int]:
        return [ctx.result("first").day, *(each.day for each in ctx.earlier_results.values())]

    @workflow
    def plan(ctx) -> list[int]:
        first, second = ctx.spawn("first", research, 1), ctx.spawn(research, 2)
        return ctx.gather([ctx.spawn(write_up, after=[second, first])])[0]

    assert app.run(plan).result(0) == [1, 2, 1]
