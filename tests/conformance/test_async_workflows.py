"""Async workflows: asyncio's own ways of running things at once, which give the same answers on each pass."""

import asyncio

import pytest

from orchestrator import StepFailed, step, workflow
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


def test_an_asyncio_timeout_cancels_and_undoes_a_call_in_every_pass(make_app, shop):
    @step
    async def hang(ctx):
        await ctx.await_for("never")

    hang.compensate(lambda ctx, result: shop.log.append("undo hang"))

    @workflow
    async def patient(ctx):
        try:
            async with asyncio.timeout(0.3):
                await hang(ctx)
        except TimeoutError:
            await shop.abook(ctx, "instead")
        return await ctx.await_for("go")

    run = drained(make_app(), patient)
    run.signal("go", 1)
    drain_elsewhere(make_app, patient)

    assert (run.result(0), sorted(shop.log)) == (1, ["instead", "undo hang"])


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


def test_a_call_that_is_not_awaited_is_an_error(app, shop):
    @workflow
    async def forgetful(ctx):
        shop.abook(ctx, "flight").close()

    assert "was never awaited" in app.run(forgetful).status().error.message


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
