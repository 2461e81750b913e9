"""A process decides on what it has cached. What another process has changed meanwhile must still count."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from orchestrator import Conflict, Queue, QueueFull, RetryAfter
from orchestrator.engine.group_commit import CommitHook
from tests.helpers import PATIENCE_S, agrees_with_its_log, eventually, saga_of, types


class Interference(CommitHook):
    """Acts once, after a transaction has decided on an event of this type, and before it has written."""

    def __init__(self, event_type, action):
        self._event_type, self._action = event_type, action
        self.rollbacks = 0

    def before_commit(self, transaction):
        decided = any(record.type == self._event_type for record in transaction._unflushed)
        if decided and self._action and not transaction.connection.has_begun:
            action, self._action = self._action, None
            action()

    def after_rollback(self, transaction):
        self.rollbacks += self._action is None


@contextmanager
def interfering(app, event_type, action):
    app._runtime.engine.attach(hook := Interference(event_type, action))
    yield hook
    assert hook.rollbacks, "no transaction was found stale"


def warm(app, saga):
    """Until a process has committed a few times, it has too little cached to decide on."""
    for _ in range(15):
        app.start(saga, "warm").wait(PATIENCE_S)


def two_steps(calls, **second):
    saga = saga_of(lambda ctx: ctx.input, name="saga")
    saga.step(lambda ctx: calls.append(ctx.input), name="second", **second)
    return saga


def test_a_cancel_that_lands_just_before_a_result_stops_the_next_step(make_app):
    calls = []
    saga = two_steps(calls)
    app, other = make_app(saga), make_app()
    with app.worker(lease=3_600):
        warm(app, saga)
        with interfering(app, "TaskCompleted", lambda: other.get("run").cancel()):
            run = app.start(saga, "run", id="run")
            assert run.wait(PATIENCE_S).status == "cancelled"

    assert "run" not in calls and types(run).count("TaskCompleted") == 1
    agrees_with_its_log(run)


def test_a_pause_that_lands_just_before_a_claim_holds(make_app):
    saga = two_steps([], queue="later")
    app, other = make_app(saga), make_app()
    with app.worker(lease=3_600):
        warm(app, saga)
        with interfering(app, "TaskCompleted", lambda: other.pause("later")):
            run = app.start(saga)
            eventually(lambda: run.status().steps["second"].status != "pending")

        assert types(run).count("TaskClaimed") == 1
        other.resume("later")
        assert run.wait(PATIENCE_S).status == "completed"


def test_a_hold_that_lands_just_before_a_claim_holds(make_app):
    def busy(ctx):
        raise RetryAfter(3_600, scope="queue")

    saga, holder = two_steps([], queue="later"), saga_of(busy, name="holder", queue="later")
    app, other = make_app(saga), make_app(holder)
    with app.worker(lease=3_600):
        warm(app, saga)
        with interfering(app, "TaskCompleted", lambda: other.start(holder) and other.drain()):
            run = app.start(saga)
            eventually(lambda: run.status().steps["second"].status != "pending")

        assert types(run).count("TaskClaimed") == 1


def test_an_urgent_task_that_lands_just_before_a_claim_goes_first(make_app):
    calls = []
    saga = two_steps(calls)
    app, other = make_app(saga), make_app(saga)
    with app.worker(lease=3_600, concurrency=1):
        warm(app, saga)
        with interfering(app, "TaskCompleted", lambda: other.start(saga, "urgent", priority=5)):
            app.start_many(saga, ["first", "next"])[-1].wait(PATIENCE_S)

    assert calls[-3:] == ["urgent", "first", "next"]


def test_a_start_loses_to_one_with_the_same_id_and_to_a_new_limit(make_app):
    saga = saga_of(lambda ctx: 1)
    app, other = make_app(), make_app()
    for number in range(15):
        app.start(saga, id=f"warm-{number}")

    with (
        interfering(app, "RunStarted", lambda: other.start(saga, "theirs", id="run")),
        pytest.raises(Conflict),
    ):
        app.start(saga, "ours", id="run")
    make_app(queues=[Queue("default", max_depth=3)]).queues()
    with pytest.raises(QueueFull):
        app.start(saga)

    assert (app.get("run").status().input, len(app.runs())) == ("theirs", 16)


def test_a_refusal_is_not_made_on_an_outdated_copy_of_the_run(make_app):
    saga = saga_of(lambda ctx: 1)
    app, other = make_app(), make_app()
    for _ in range(15):
        run = app.start(saga)
        other.get(run.id).signal("first")
        run.signal("second", expected_version=3)

    assert types(run).count("SignalReceived") == 2


def test_times_in_the_log_follow_the_order_of_the_calls(make_app):
    apps = make_app(), make_app()
    for number in range(60):
        apps[number % 2].enqueue("task")

    times = [event.at for event in apps[0].events(type="RunStarted")]
    assert times == sorted(times) and len(times) == 60


def test_async_starts_share_commits_and_need_no_thread_of_the_loop(make_app):
    saga, app, commits = saga_of(lambda ctx: ctx.input), make_app(), []
    app.start(saga)
    app._runtime.engine.attach(counter := CommitHook())
    counter.after_commit = commits.append

    async def main():
        loop, go = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        blocked = loop.run_in_executor(None, go.wait, PATIENCE_S)
        cancelled = asyncio.create_task(app.astart(saga, -1))
        loop.call_soon(cancelled.cancel)
        runs = await asyncio.gather(*(app.astart(saga, number) for number in range(200)))
        assert not blocked.done() and cancelled.cancelled()
        go.set()
        await app.astart(saga, 1, id="taken")
        with pytest.raises(Conflict):
            await app.astart(saga, 2, id="taken")
        return runs

    runs = asyncio.run(main())
    assert [run.status().input for run in runs] == list(range(200)) and len(commits) < 50


def test_a_slow_read_delays_no_other(app):
    run, is_reading, go = app.enqueue("task"), threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as reader:
        slow = reader.submit(app._runtime.database.read, lambda _: is_reading.set() or go.wait(PATIENCE_S))
        is_reading.wait(PATIENCE_S)

        assert run.status().status == "running" and not slow.done()
        go.set()
