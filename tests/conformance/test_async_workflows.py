"""Async workflows: asyncio's own ways of running things at once, which give the same answers on each pass."""

import asyncio
import threading
from contextlib import suppress

import pytest

from orchestrator import Queue, StepFailed, step, workflow
from tests.conformance.booking import Booking, drain_elsewhere
from tests.helpers import agrees_with_its_log, drained, one_step


@pytest.fixture
def shop():
    return Booking()


def test_gather_runs_sync_and_async_steps_at_once(app, shop):
    arrived, both = [], asyncio.Event()

    @step
    async def meet(ctx, name):
        arrived.append(name)
        if len(arrived) == 2:
            both.set()
        await asyncio.wait_for(both.wait(), 30)
        return name

    @workflow
    async def trip(ctx):
        return await asyncio.gather(meet(ctx, "a"), meet(ctx, "b"), shop.book.acall(ctx, "c"))

    assert app.run(trip).result() == ["a", "b", "c"]


def test_a_failure_in_a_task_group_undoes_everything_and_is_the_runs_error(app, shop):
    @step
    async def hold(ctx):
        await ctx.await_for("never")

    hold.compensate(lambda ctx, result: shop.log.append("undo hold"))

    @workflow
    async def trip(ctx):
        await shop.abook(ctx, "flight")
        async with asyncio.TaskGroup() as group:
            group.create_task(hold(ctx))
            group.create_task(shop.abook(ctx, "bad"))

    status = agrees_with_its_log(app.run(trip))

    assert (status.status, status.error.message) == ("compensated", "bad")
    assert shop.log == ["flight", "undo bad", "undo hold", "undo flight"]


@pytest.mark.parametrize("kind", ["workflow", "graph"])
def test_the_first_of_two_waits_wins_and_the_other_signal_stays(make_app, kind):
    async def either(ctx):
        tasks = {asyncio.ensure_future(ctx.await_for(name)): name for name in ("approve", "reject")}
        done, pending = await asyncio.wait(tasks, return_when="FIRST_COMPLETED")
        for each in pending:
            each.cancel()
        await ctx.await_for("later")
        return [tasks[done.pop()], await ctx.await_for("approve", name="again")]

    saga = workflow(either) if kind == "workflow" else one_step(either)
    run = drained(make_app(), saga)
    assert run.status().waiting_for == "approve; reject"
    for name in ("reject", "approve", "later"):
        run.signal(name, name.upper())
        drain_elsewhere(make_app, saga)

    assert run.result(0) == ["reject", "APPROVE"]
    agrees_with_its_log(run)


@pytest.mark.parametrize("order", ["abc", "cab", "bca"])
def test_branches_go_on_in_the_same_order_in_every_pass(make_app, shop, order):
    passes = []

    @workflow
    async def branches(ctx):
        passes.append(seen := [])

        async def branch(name):
            await ctx.await_for(name)
            seen.append(name)
            await shop.abook(ctx, "".join(seen))

        await asyncio.gather(*map(branch, "abc"))
        await ctx.await_for("end")
        return seen

    run = drained(make_app(), branches)
    for name in (*order, "end"):
        run.signal(name)
        drain_elsewhere(make_app, branches)

    assert run.result(0) == list(order)
    assert shop.log == [order[:1], order[:2], order]
    assert len(passes) > 4 and all(order.startswith("".join(each)) for each in passes)


def test_as_completed_gives_the_same_order_after_a_replay(make_app):
    passes = []

    @step
    async def nap(ctx, n):
        await asyncio.sleep((5 - n) * 0.01)
        return n

    @workflow
    async def race(ctx):
        tasks = [asyncio.create_task(nap(ctx, n)) for n in range(5)]
        passes.append([await each for each in asyncio.as_completed(tasks)])
        await ctx.await_for("go")

    run = drained(make_app(), race)
    run.signal("go")
    drain_elsewhere(make_app, race)

    assert run.status().status == "completed"
    assert passes[0] == passes[-1] and sorted(passes[0]) == [0, 1, 2, 3, 4] and len(passes) > 1


def test_a_semaphore_bounds_the_calls_in_flight(make_app):
    running, most = set(), []

    @step
    async def work(ctx, n):
        running.add(n)
        most.append(len(running))
        await asyncio.sleep(0.002 * (n % 3))
        running.remove(n)
        return n

    @workflow
    async def batch(ctx):
        slots = asyncio.Semaphore(3)

        async def one(n):
            async with slots:
                return await work(ctx, n)

        results = await asyncio.gather(*map(one, range(20)))
        await ctx.await_for("go")
        return results

    run = drained(make_app(), batch)
    run.signal("go")
    drain_elsewhere(make_app, batch)

    assert (run.result(0), len(most)) == (list(range(20)), 20)
    assert max(most) <= 3


def test_a_sleep_beside_a_wait_sends_reminders(make_app, shop, clock):
    @workflow
    async def approval(ctx):
        async def remind():
            while True:
                await ctx.asleep(3_600)
                await shop.abook(ctx, "reminder")

        reminders = asyncio.create_task(remind())
        answer = await ctx.await_for("approve")
        reminders.cancel()
        return answer

    run = drained(make_app(), approval)
    for _ in range(2):
        clock.tick(3_600)
        drain_elsewhere(make_app, approval)
    run.signal("approve", "yes")
    drain_elsewhere(make_app, approval)

    assert (run.result(0), shop.log) == ("yes", ["reminder"] * 2)
    agrees_with_its_log(run)


async def under_timeout(awaitable):
    async with asyncio.timeout(3_600):
        return await awaitable


async def under_wait(awaitable):
    done, pending = await asyncio.wait([asyncio.ensure_future(awaitable)], timeout=3_600)
    for each in pending:
        each.cancel()
        raise TimeoutError
    return done.pop().result()


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("limit", [under_timeout, under_wait, lambda each: asyncio.wait_for(each, 3_600)])
def test_asyncios_timeouts_are_durable_and_the_same_in_every_pass(make_app, shop, clock, limit, is_late):
    @step
    async def quote(ctx):
        return await ctx.await_for("quote")

    quote.compensate(lambda ctx, result: shop.log.append("undo quote"))

    @workflow
    async def patient(ctx):
        answers = []
        for ask in (lambda: quote(ctx), lambda: ctx.await_for("approve")):
            try:
                answers.append(await limit(ask()))
            except TimeoutError:
                answers.append("late")
        return [*answers, await asyncio.sleep(60, "rested")]

    run = drained(make_app(), patient)
    for signal in ("quote", "approve"):
        clock.tick(3_600) if is_late else run.signal(signal, signal)
        drain_elsewhere(make_app, patient)
    assert agrees_with_its_log(run).status == "running"
    clock.tick(60)
    drain_elsewhere(make_app, patient)

    assert run.result(0) == [*(["late", "late"] if is_late else ["quote", "approve"]), "rested"]
    assert shop.log == ["undo quote"] * is_late


def test_a_timeout_that_cancels_nothing_is_seen_again_in_a_replay(make_app, clock):
    @workflow
    async def remind(ctx):
        answer = asyncio.create_task(ctx.await_for("answer"))
        done, _ = await asyncio.wait([answer], timeout=60)
        return [bool(done), await answer, await ctx.await_for("end")]

    run = drained(make_app(), remind)
    clock.tick(60)
    for signal in ("other", "answer", "end"):
        run.signal(signal, signal)
        drain_elsewhere(make_app, remind)

    assert run.result(0) == [False, "answer", "end"]


def test_the_timers_of_a_checkpoint_stay_real_and_a_steps_timeout_around_a_call_is_refused(app, shop):
    @step
    async def impatient(ctx):
        return await under_timeout(shop.abook(ctx, "a"))

    @workflow
    async def both(ctx):
        await ctx.acheckpoint("nap", lambda: asyncio.sleep(0.001))
        await impatient(ctx)

    run = app.run(both)

    assert "Give the called step itself a timeout=" in run.status().error.message
    assert not shop.log and not any("timer" in str(event.data.get("name")) for event in run.events())


def test_a_task_that_outlives_its_failed_scope_begins_nothing_more(app, shop):
    @workflow
    async def group(ctx):
        slots = asyncio.Semaphore(2)

        async def seat(name):
            async with slots:
                await shop.abook(ctx, name)

        with suppress(StepFailed):
            async with ctx.scope():
                await asyncio.gather(*map(seat, ["a", "bad", *"cdefgh"]))
        await shop.abook(ctx, "waitlist")

    assert drained(app, group).status().status == "completed"
    assert [each for each in shop.log if "undo" not in each and f"undo {each}" not in shop.log] == [
        "waitlist"
    ]


def test_a_commit_leaves_out_the_open_scope_of_another_task(app, shop):
    @workflow
    async def group(ctx):
        committed = asyncio.Event()

        async def ana():
            await shop.abook(ctx, "ana")
            await shop.abook(ctx, "ana pays")
            await ctx.acommit()
            committed.set()

        async def bo():
            async with ctx.scope():
                await shop.abook(ctx, "bo")
                await committed.wait()
                await shop.abook(ctx, "bad")

        await asyncio.gather(ana(), bo())

    assert agrees_with_its_log(drained(app, group)).status == "compensated"
    assert [each for each in shop.log if "undo" in each] == ["undo bad", "undo bo"]


def test_cancelling_a_task_undoes_the_child_that_it_awaits(make_app, shop):
    child = workflow(lambda ctx: [shop.book(ctx, "seat"), ctx.wait_for("never")], name="child")

    @workflow
    async def parent(ctx):
        task = asyncio.create_task(ctx.acall(child))
        await ctx.await_for("stop")
        task.cancel()
        await asyncio.wait([task])
        await shop.abook(ctx, "instead")
        return await ctx.await_for("end")

    run = drained(make_app(child), parent)
    for signal in ("stop", "end"):
        run.signal(signal, signal)
        drain_elsewhere(make_app, parent, child)

    assert (run.result(0), shop.log) == ("end", ["seat", "undo seat", "instead"])


def test_tasks_that_are_cancelled_just_before_the_return_are_undone(make_app, shop):
    def hold(ctx, what):
        shop.book(ctx, what)
        ctx.wait_for("never")

    held, child = step(hold), workflow(hold, name="child")

    @workflow
    async def parent(ctx):
        tasks = [asyncio.create_task(each) for each in (held.acall(ctx, "a"), ctx.acall(child, "b"))]
        await ctx.await_for("stop")
        for task in tasks:
            task.cancel()

    app = make_app(parent, child)
    run = drained(app, parent)
    run.signal("stop")
    app.drain()

    assert (run.status().status, sorted(shop.log)) == ("completed", ["a", "b", "undo a", "undo b"])


@pytest.mark.parametrize("turns", [1, 3, 8])
def test_a_cancel_that_races_the_start_of_children_is_the_same_in_every_pass(make_app, turns):
    child = workflow(lambda ctx: ctx.wait_for("never"), name="child")

    @workflow
    async def parent(ctx):
        tasks = [asyncio.create_task(ctx.acall(child)) for _ in range(3)]
        for _ in range(turns):
            await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await ctx.await_for("go")

    app = make_app(parent, child)
    run = drained(app, parent)
    run.signal("go")
    drain_elsewhere(make_app, parent, child)

    assert run.status().status == "completed"
    assert [each.status for each in app.runs(parent=run.id)] == ["compensated"] * 3


def test_a_side_task_in_a_sleep_ends_with_its_pass(app):
    ended = threading.Event()

    async def nap():
        try:
            await asyncio.sleep(3_600)
        finally:
            ended.set()

    @workflow
    async def patient(ctx):
        await asyncio.wait([asyncio.create_task(nap())])

    [wait] = [each for each in drained(app, patient).events() if each.type == "WaitStarted"]

    assert wait.data["seconds"] == 3_600 and ended.wait(30)


def test_new_effects_before_a_finished_concurrent_call_escalate_before_they_happen(make_app, shop):
    is_changed = []

    @workflow
    async def trip(ctx):
        await asyncio.gather(shop.abook(ctx, "a"), shop.abook(ctx, "b"))
        if is_changed:
            ctx.checkpoint("new", lambda: shop.log.append("new"))
        await shop.abook(ctx, "c")
        await ctx.await_for("go")

    run = drained(make_app(), trip)
    is_changed.append(True)
    run.signal("go")
    drain_elsewhere(make_app, trip)

    assert (run.status().status, sorted(shop.log)) == ("escalated", ["a", "b", "c"])


def test_a_sync_function_may_run_one_event_loop_after_another(app, shop):
    def loops(ctx):
        async def ask(what):
            return [await ctx.acheckpoint(what, lambda: what), await shop.abook(ctx, what)]

        return [asyncio.run(ask(what)) for what in "ab"]

    assert app.run(one_step(loops)).result() == [["a", "a"], ["b", "b"]]


def test_a_step_with_a_background_task_leaves_the_only_slot_to_its_call(make_app, shop):
    async def busy(ctx):
        beat = asyncio.create_task(asyncio.sleep(3_600))
        try:
            return await shop.abook(ctx, "a")
        finally:
            beat.cancel()

    assert make_app(queues=[Queue("default", concurrency=1)]).run(one_step(busy)).result() == "a"


def test_a_scope_in_one_branch_leaves_the_other_branch_alone(app, shop):
    @workflow
    async def trip(ctx):
        async def leg(*parts):
            async with ctx.scope():
                return [await shop.abook(ctx, part) for part in parts]

        good, bad = await asyncio.gather(leg("a", "b"), leg("c", "bad"), return_exceptions=True)
        return [good, isinstance(bad, StepFailed)]

    assert app.run(trip).result() == [["a", "b"], True]
    assert [each for each in shop.log if "undo" in each] == ["undo bad", "undo c"]


def test_children_and_calls_can_be_gathered_together(make_app, shop):
    child = workflow(lambda ctx, what: shop.book(ctx, what), name="child")

    @workflow
    async def parent(ctx):
        return await asyncio.gather(ctx.acall(child, "a"), ctx.acall(child, "b"), shop.abook(ctx, "c"))

    assert make_app(parent, child).run(parent).result() == ["a", "b", "c"]


async def drops_a_wait(ctx, shop):
    ctx.await_for("approve")
    await shop.abook(ctx, "paid")


async def checks_a_wait(ctx, shop):
    if ctx.await_for("approve"):
        await shop.abook(ctx, "paid")


async def keeps_a_call(ctx, shop):
    _ = shop.abook(ctx, "paid")


@pytest.mark.parametrize("body", [drops_a_wait, checks_a_wait, keeps_a_call])
def test_a_call_that_is_not_awaited_is_an_error(app, shop, body):
    run = app.run(workflow(lambda ctx: body(ctx, shop), name="forgetful"))

    assert "was never awaited" in run.status().error.message and not shop.log


def test_a_task_that_is_cancelled_before_it_begins_is_no_error(app, shop):
    @workflow
    async def hasty(ctx):
        asyncio.create_task(shop.abook(ctx, "never")).cancel()
        return await shop.abook(ctx, "a")

    assert (app.run(hasty).result(), shop.log) == ("a", ["a"])


def test_a_workflow_runs_on_the_callers_own_loop(app, shop):
    @workflow
    async def trip(ctx):
        return await asyncio.gather(shop.abook(ctx, "a"), shop.book.acall(ctx, "b"))

    async def main():
        return await (await app.arun(trip)).aresult()

    assert asyncio.run(main()) == ["a", "b"]


def test_awaiting_a_sync_step_is_refused_before_it_runs_and_a_plain_call_works(app, shop):
    @workflow
    async def trip(ctx):
        ctx.publish("got", shop.book(ctx, "plain"))
        await shop.book(ctx, "awaited")

    run = app.run(trip)

    assert "await book.acall(ctx" in run.status().error.message
    assert (run.published("got"), shop.log) == ("plain", ["plain", "undo plain"])


def test_checkpoints_that_end_together_keep_their_order_in_a_replay(make_app):
    @step
    def use(ctx, order: list[str]) -> None: ...

    @workflow
    async def pair(ctx):
        order = []

        async def one(name, seconds):
            order.append(await ctx.acheckpoint(name, lambda: asyncio.sleep(seconds, name), type=str))

        await asyncio.gather(one("a", 0.0205), one("b", 0.02))
        await use.acall(ctx, order)
        await ctx.await_for("go")

    app = make_app(pair)
    runs = [app.start(pair) for _ in range(20)]
    app.drain()
    for run in runs:
        run.signal("go")
    drain_elsewhere(make_app, pair)
    assert {run.status().status for run in runs} == {"completed"}
