import asyncio
import inspect
import threading
from contextlib import asynccontextmanager

import pytest

from orchestrator import Claim, Orchestrator, Permanent, Retry, Run, Saga
from tests.helpers import PATIENCE_S, saga_of


@pytest.mark.parametrize("facade", [Orchestrator, Run, Claim])
def test_every_method_has_a_twin_with_its_signature(facade):
    methods = {name for name, member in vars(facade).items() if callable(member) and not name.startswith("_")}
    # It only makes a handle, and does no I/O.
    methods -= {"entity"}
    # A run's two return iterators, and a claim's makes a handle.
    methods -= {"stream", "astream"}
    blocking = {
        name for name in methods - {"aworker"} if not inspect.iscoroutinefunction(getattr(facade, name))
    }
    twins = {name: "await_end" if name == "wait" else f"a{name}" for name in blocking}

    assert methods == {*twins, *twins.values()}
    for name, twin in twins.items():
        assert inspect.signature(getattr(facade, name)) == inspect.signature(getattr(facade, twin))
        assert inspect.iscoroutinefunction(getattr(facade, twin)) or twin == "aworker"


def test_async_steps_and_lifespan_share_one_loop(make_app):
    loops = []

    @asynccontextmanager
    async def lifespan():
        task = asyncio.current_task()
        yield asyncio.Barrier(3)
        loops.append(asyncio.get_running_loop() if asyncio.current_task() is task else None)

    async def meet(ctx):
        await ctx.deps.wait()
        loops.append(asyncio.get_running_loop())

    saga = saga_of(meet)
    app = make_app(saga, lifespan=lifespan)
    app.start_many(saga, range(3))
    app.work(until_idle=True)

    assert (len(loops), len(set(loops))) == (4, 1)


def test_an_async_step_is_cancelled_at_its_timeout(app):
    stopped = threading.Event()

    async def hang(ctx):
        try:
            await asyncio.sleep(PATIENCE_S * 2)
        finally:
            stopped.set()

    with app.worker():
        run = app.start(saga_of(hang, timeout=0.1, retry=Retry(1)))

        assert run.wait(PATIENCE_S).error.type == "TimeoutError"
        assert stopped.wait(PATIENCE_S)


def test_permanent_inside_a_task_group_is_permanent(app):
    async def refuse():
        raise Permanent("no")

    async def group(ctx):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(refuse())

    assert app.run(saga_of(group)).status().steps["group"].attempts == 1


def test_an_async_step_can_sleep_in_frozen_time(app, clock):
    assert app.run(saga_of(lambda ctx: asyncio.sleep(0.01, "woke"))).result() == "woke"


def test_the_twins_work_and_use_the_callers_loop(app):
    async def main():
        here = asyncio.get_running_loop()

        async def is_here(ctx):
            return asyncio.get_running_loop() is here

        saga = saga_of(is_here)
        results = [await (await app.arun(saga)).aresult()]
        for work in (app.adrain, lambda: app.awork(until_idle=True)):
            run = await app.astart(saga)
            await work()
            results.append(await run.aresult(0))
        async with app.aworker():
            results.append(await (await app.astart(saga)).aresult(PATIENCE_S))
        lone = await app.aenqueue("task")
        await (await app.aclaim(worker="agent")).acomplete(True)
        return [*results, await lone.aresult(0), await lone.areplay() == await lone.astatus()]

    assert asyncio.run(main()) == [True] * 6


def test_a_thousand_waiters_hold_no_thread(app):
    async def main():
        runs = await app.astart_many(saga_of(lambda ctx: ctx.input), range(1_000))
        waiters = asyncio.gather(*(run.aresult(PATIENCE_S) for run in runs))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(runs[0].await_end(), 0.2)
        await app.awork(until_idle=True)
        return await waiters

    assert asyncio.run(main()) == list(range(1_000))


def test_cancelling_awork_lets_its_steps_finish(app):
    async def main():
        began, saga = asyncio.Event(), Saga("saga")

        @saga.step
        async def slow(ctx):
            began.set()
            return await asyncio.sleep(0.2, "finished")

        run = await app.astart(saga)
        working = asyncio.create_task(app.awork())
        await began.wait()
        working.cancel()
        with pytest.raises(asyncio.CancelledError):
            await working
        return await run.aresult(0)

    assert asyncio.run(main()) == "finished"
