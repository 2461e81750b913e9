"""What one async step can and cannot do to the others on its event loop."""

import asyncio
import threading
import time
from contextlib import asynccontextmanager, suppress

import pytest

from orchestrator import Retry
from orchestrator.app.doctor import examine
from orchestrator.worker.event_loop import THREADS_PER_ATTEMPT
from tests.helpers import PATIENCE_S, agrees_with_its_log, data_of, eventually, one_step, types

ONCE = Retry(max_attempts=1)


class Blocker:
    """A saga whose async step blocks the loop until the end of a `with` block."""

    def __init__(self, *, in_a_task=False):
        self.inside, self.go = threading.Event(), threading.Event()

        async def block():
            self.inside.set()
            self.go.wait(PATIENCE_S)

        async def step(ctx):
            await (asyncio.create_task(block()) if in_a_task else block())

        self.saga = one_step(step, name="blocker")

    def start(self, app):
        self.run = app.start(self.saga, id="culprit")
        assert self.inside.wait(PATIENCE_S)
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.go.set()


async def worker_name(ctx):
    return ctx.worker


def attempts(runs):
    return {(status.status, status.steps["step"].attempts) for status in map(agrees_with_its_log, runs)}


@pytest.mark.parametrize("in_a_task", [False, True])
def test_neighbours_go_to_another_worker_and_the_culprit_is_named(make_app, caplog, in_a_task):
    blocker, quick = Blocker(in_a_task=in_a_task), one_step(worker_name, timeout=0.9, retry=ONCE)
    app = make_app(blocker.saga, quick, deps=object())

    with app.worker(name="blocked"), blocker.start(app):
        runs = app.start_many(quick, range(31))
        eventually(lambda: len(data_of(app, "TaskReleased")) == 31)
        assert app.start(one_step(lambda ctx: ctx.worker, name="sync")).result(PATIENCE_S) == "blocked"
        asyncio.run(make_app(quick).awork(name="other", until_idle=True))

    assert {run.result(0) for run in runs} == {"other"}
    assert attempts([*runs, blocker.run]) == {("completed", 1)}
    assert "Step 'step' of run 'culprit' has blocked the event loop of worker 'blocked'" in caplog.text
    assert "self.go.wait(PATIENCE_S)" in caplog.text


def test_neighbours_wait_for_the_loop_that_their_client_is_bound_to(make_app):
    @asynccontextmanager
    async def lifespan():
        yield asyncio.get_running_loop()

    async def is_at_home(ctx):
        return ctx.deps is asyncio.get_running_loop()

    blocker, quick = Blocker(), one_step(is_at_home, timeout=0.9, retry=ONCE)
    app = make_app(blocker.saga, quick, lifespan=lifespan)

    with app.worker():
        with blocker.start(app):
            runs = app.start_many(quick, range(3))
            eventually(lambda: len(data_of(app, "TaskReleased")) == 3)
        assert [run.result(PATIENCE_S) for run in runs] == [True] * 3

    assert attempts(runs) == {("completed", 1)}


def test_a_lock_that_steps_share_keeps_them_on_their_loop(make_app, caplog):
    lock, blocker = asyncio.Lock(), Blocker()
    app = make_app(blocker.saga)

    with app.worker(), blocker.start(app):
        eventually(lambda: "has blocked" in caplog.text)

    assert "Clients may be bound to that loop" in caplog.text
    assert not lock.locked()


def test_a_neighbour_in_mid_flight_keeps_its_own_time_and_no_more(make_app):
    blocker, calls = Blocker(), []

    async def neighbour(ctx):
        calls.append(ctx.input)
        while ctx.input == "endless" or not blocker.go.is_set():
            await asyncio.sleep(0.01)

    saga = one_step(neighbour, timeout=2, retry=ONCE)
    app = make_app(blocker.saga, saga, deps=object())

    with app.worker():
        brief, endless = app.start_many(saga, ["brief", "endless"])
        eventually(lambda: len(calls) == 2)
        with blocker.start(app):
            time.sleep(2.5)
            assert endless.status().error is None
        assert brief.wait(PATIENCE_S).status == "completed"
        assert endless.wait(PATIENCE_S).error.type == "TimeoutError"

    assert sorted(calls) == ["brief", "endless"]
    assert agrees_with_its_log(endless).steps["step"].attempts == 1
    assert app.verify().ok


def test_a_sync_step_is_not_timed_out_while_its_async_middleware_waits(make_app):
    @asynccontextmanager
    async def layer(ctx):
        yield

    blocker, saga = Blocker(), one_step(lambda ctx: "done", timeout=1, retry=ONCE)
    app = make_app(blocker.saga, saga, deps=object(), middleware=[layer])

    with app.worker():
        with blocker.start(app):
            run = app.start(saga)
            time.sleep(1.5)
        assert run.result(PATIENCE_S) == "done"


def test_after_a_long_block_a_neighbour_is_run_again_unless_it_may_run_only_once(make_app, monkeypatch):
    monkeypatch.setattr("orchestrator.worker.blocked_loop._MIN_RELEASE_AFTER_S", 0)
    blocker, calls = Blocker(), []

    async def neighbour(ctx):
        calls.append((ctx.saga, ctx.worker))
        while ctx.worker == "blocked" and not blocker.go.is_set():
            await asyncio.sleep(0.01)

    again, once = one_step(neighbour, name="again"), one_step(neighbour, name="once", retry=ONCE)
    app = make_app(blocker.saga, again, once, deps=object())

    with app.worker(name="blocked", lease=2):
        runs = [app.start(again), app.start(once)]
        eventually(lambda: len(calls) == 2)
        with blocker.start(app):
            eventually(lambda: "TaskDeferred" in types(runs[0]))
            asyncio.run(make_app(again).awork(name="other", until_idle=True))

    assert sorted(calls) == [("again", "blocked"), ("again", "other"), ("once", "blocked")]
    assert attempts(runs) == {("completed", 1)}


@pytest.mark.parametrize(("most", "status", "count"), [(2, "completed", 2), (1, "compensated", 1)])
def test_a_timeout_of_a_neighbours_own_uses_no_attempt(make_app, caplog, most, status, count):
    blocker, calls = Blocker(), []

    async def impatient(ctx):
        calls.append(ctx.attempt)
        if len(calls) == 1:
            async with asyncio.timeout(1.5):
                await asyncio.sleep(PATIENCE_S)

    app = make_app(blocker.saga, saga := one_step(impatient, retry=Retry(most)), deps=object())

    with app.worker():
        run = app.start(saga)
        eventually(lambda: calls)
        with blocker.start(app):
            eventually(lambda: "has blocked" in caplog.text)
            time.sleep(0.7)
        assert run.wait(PATIENCE_S).status == status

    assert calls == [1] * count


def test_a_worker_that_ends_when_idle_waits_for_what_it_has_passed_over(make_app):
    async def block(ctx):
        time.sleep(2)

    blocker, quick = one_step(block, name="blocker", timeout=1.3, retry=ONCE), one_step(worker_name)
    app = make_app(blocker, quick, deps=object())
    culprit, run = app.start(blocker), app.start(quick)

    app.work(until_idle=True, name="only", concurrency=1)

    assert (culprit.status().error.type, run.result(0)) == ("TimeoutError", "only")


def raising(error):
    raise error


async def raising_async(error):
    raise error


ERRORS = [
    *(SystemExit(3), KeyboardInterrupt(), GeneratorExit(), asyncio.CancelledError()),
    BaseExceptionGroup("both", [SystemExit(), KeyboardInterrupt()]),
]


@pytest.mark.parametrize("backend", ["sqlite"])
@pytest.mark.parametrize("where", ["step", "task", "gather", "callback", "thread", "when", "middleware"])
def test_nothing_that_a_step_raises_closes_the_loop(make_app, where):
    over, began = threading.Event(), threading.Event()

    async def neighbour(ctx):
        began.set()
        while not over.is_set():
            await asyncio.sleep(0.01)

    async def rude(ctx):
        error, loop = ERRORS[ctx.input], asyncio.get_running_loop()
        if where == "task":
            await asyncio.wait([task := asyncio.create_task(raising_async(error))])
            with suppress(BaseException):
                task.result()
        elif where == "gather":
            await asyncio.gather(raising_async(error))
        elif where == "callback":
            loop.call_soon(raising, error)
            loop.call_soon(loop.stop)
            await asyncio.sleep(0.01)
        elif where == "thread":
            await asyncio.to_thread(raising, error)
        raise error

    @asynccontextmanager
    async def layer(ctx):
        if where == "middleware" and ctx.saga == "rude":
            await rude(ctx)
        yield

    step = (lambda ctx: None) if where == "middleware" else rude
    saga = one_step(step, name="rude", retry=ONCE, when=rude if where == "when" else None)
    app = make_app(saga, calm := one_step(neighbour, retry=ONCE), middleware=[layer])

    with app.worker():
        beside = app.start(calm)
        try:
            assert began.wait(PATIENCE_S)
            ends = [run.wait(PATIENCE_S).status for run in app.start_many(saga, range(len(ERRORS)))]
        finally:
            over.set()

    assert (ends, beside.status().status) == (["compensated"] * len(ERRORS), "completed")


@pytest.mark.parametrize("error", ERRORS, ids=repr)
def test_nothing_that_a_steps_task_raises_closes_the_callers_loop(app, error):
    async def rude(ctx):
        await asyncio.gather(raising_async(error))

    async def main():
        run = await app.arun(one_step(rude, retry=ONCE))
        return (await asyncio.create_task(run.astatus())).status

    assert asyncio.run(main()) == "compensated"


def test_a_steps_hung_threads_leave_others_theirs(make_app):
    go, hung = threading.Event(), []

    async def hog(ctx):
        await asyncio.gather(*(asyncio.to_thread(lambda: [hung.append(1), go.wait()]) for _ in range(50)))

    async def modest(ctx):
        return await asyncio.to_thread(str, 7)

    app = make_app()
    with app.worker():
        app.start(one_step(hog, name="hog"))
        try:
            eventually(lambda: len(hung) == THREADS_PER_ATTEMPT)
            assert app.start(one_step(modest)).result(PATIENCE_S) == "7"
            assert len(hung) == THREADS_PER_ATTEMPT
        finally:
            go.set()


def test_a_client_keeps_its_connection_across_runs_workers_and_applications(make_app):
    client = {}

    async def echo(reader, writer):
        while byte := await reader.read(1):
            writer.write(byte)
        writer.close()

    async def call(ctx):
        if not client:
            client["server"] = await asyncio.start_server(echo, "127.0.0.1", 0)
            client["ends"] = await asyncio.open_connection(*client["server"].sockets[0].getsockname())
        reader, writer = ctx.deps["ends"]
        writer.write(b"x")
        answer = await reader.readexactly(1)
        if ctx.input == "last":
            writer.close()
            client.pop("server").close()
        return answer.decode()

    app = make_app(saga := one_step(call, retry=ONCE), deps=client)
    runs = [app.run(saga), app.run(saga), app.start(saga)]
    app.drain()
    app.close()
    runs.append(app.start(saga))
    app.work(until_idle=True)
    runs.append(make_app(deps=client).run(saga, "last"))

    assert [run.result(0) for run in runs] == ["x"] * 5


def test_a_step_whose_callback_blocks_the_loop_is_named_and_timed_out(make_app, caplog):
    async def step(ctx):
        asyncio.get_running_loop().call_soon(time.sleep, 3)
        await asyncio.sleep(0.1)

    run = make_app(deps=object()).run(one_step(step, timeout=1.5, retry=ONCE))

    assert run.status().error.type == "TimeoutError"
    assert "outside any step" not in caplog.text


def test_an_async_step_may_call_the_blocking_run(make_app):
    async def inner(ctx):
        return "inner"

    async def outer(ctx):
        return app.run(one_step(inner, name="inner")).result(0)

    app = make_app(deps=object())

    assert app.run(one_step(outer, name="outer")).result(0) == "inner"


def test_steps_that_each_block_briefly_are_not_run_twice(make_app, monkeypatch):
    """Together they keep the loop from its next turn for longer than a step waits for it."""
    monkeypatch.setattr("orchestrator.worker.blocked_loop._MIN_RELEASE_AFTER_S", 0)
    monkeypatch.setattr("orchestrator.worker.blocked_loop.BLOCKED_S", 0.2)
    charged = []

    async def charge(ctx):
        await asyncio.sleep(0.1)
        time.sleep(0.4)
        charged.append(ctx.input)
        await asyncio.sleep(0.05)

    app = make_app()
    app.start_many(one_step(charge), range(10))
    app.work(until_idle=True, lease=2)

    assert sorted(charged) == list(range(10))


def test_doctor_and_explain_name_the_step_that_blocks_the_loop(make_app):
    blocker, quick = Blocker(), one_step(worker_name)
    app = make_app(blocker.saga, quick, deps=object())
    said = "Step 'step' of run 'culprit' has blocked the event loop of worker 'blocked'"

    def faults():
        return [each.detail for each in examine(app) if each.status == "fault"]

    with app.worker(name="blocked", lease=3):
        with blocker.start(app):
            [fault] = eventually(faults)
            waiting = app.start(quick)

            assert said in fault
            assert said in str(waiting.explain())
        eventually(lambda: not faults())
