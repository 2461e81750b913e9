import asyncio
import threading
from contextlib import suppress
from datetime import timedelta

import pytest
from sqlalchemy.orm import Session

from orchestrator import (
    Debounce,
    Entity,
    InvalidInput,
    LeaseLost,
    LimitExceeded,
    Orchestrator,
    Queue,
    Refused,
    Retry,
    Saga,
    step,
    workflow,
)
from orchestrator.testing import aadvance, advance
from orchestrator.worker.paused_passes import LONG_RECORD
from tests.helpers import PATIENCE_S, one_step, types

pytestmark = pytest.mark.parametrize("backend", ["sqlite", "postgres"])

HOUR = 3_600


def napping(*hours, **saga):
    return one_step(lambda ctx: [ctx.sleep(str(n), each * HOUR) for n, each in enumerate(hours)], saga=saga)


def test_timers_fire_in_their_order_and_none_early(app):
    run = app.start(napping(1, 2, timeout=4 * HOUR))

    advance(app, timedelta(hours=2, minutes=50))
    assert (run.status().status, types(run).count("WaitEnded")) == ("running", 1)
    advance(app, timedelta(days=1))

    status = run.status()
    assert status.status == "completed"
    assert (status.ended_at - status.created_at) // timedelta(hours=1) == 3
    assert app.verify().faults == []


def test_exactly_the_time_of_several_timers_is_enough(app):
    run = app.start(napping(1, 1, 1))

    advance(app, 3 * HOUR)

    assert run.status().status == "completed"


def test_retries_rates_schedules_leases_and_decisions_all_follow(make_app):
    flaky = one_step(lambda ctx: 1 / (ctx.attempt == 3), name="flaky", retry=Retry(initial_delay=HOUR / 4))
    rated, hourly = (
        one_step(lambda ctx: 1, name="rated", queue="slow"),
        one_step(lambda ctx: 1, name="hourly"),
    )
    app = make_app(flaky, rated, hourly, queues=[Queue("slow", rate="1/h")])
    retried, limited = app.start(flaky), app.start_many(rated, range(6))
    app.schedule("each hour", hourly, cron="0 * * * *")
    app.enqueue("lone")
    claim = app.claim(worker="agent", lease=HOUR)
    vote = app.decisions.vote("v", voters=["a"], timeout=HOUR, default="no")

    advance(app, 3 * HOUR)

    assert retried.result(0) == 1
    assert [run.status().status for run in limited] == ["completed"] * 4 + ["running"] * 2
    assert len(app.runs(saga="hourly", status="completed")) == 3
    assert vote.status().choice == "no"
    with pytest.raises(LeaseLost):
        claim.heartbeat()


def test_every_application_on_the_database_has_the_new_time(make_app, engine, cli, url):
    saga = napping(2)
    first, second = make_app(saga), make_app(saga)
    run = first.start(saga)
    advance(first, HOUR)
    with Session(engine) as session:
        joined = second.start(saga, session=session)
        session.commit()

    with second.worker():
        advance(make_app(), HOUR + 60)
        assert run.wait(PATIENCE_S).status == "completed"

    assert (joined.status().created_at - run.status().created_at) // timedelta(hours=1) == 1
    assert "moved this database's clock 2h ahead" in cli("doctor", "--db", url, "--json").out


def test_a_background_worker_finishes_its_step_first_unless_that_blocks(make_app, monkeypatch):
    monkeypatch.setattr("orchestrator.testing.advance_clock._STEP_S", PATIENCE_S)
    go = threading.Event()
    saga = one_step(lambda ctx: go.wait(ctx.input), timeout=HOUR / 2, retry=Retry(max_attempts=1))
    app = make_app(saga)

    with app.worker():
        brief = app.start(saga, 0.2)
        advance(app, HOUR)
        monkeypatch.setattr("orchestrator.testing.advance_clock._STEP_S", 0.05)
        blocking = app.start(saga, PATIENCE_S)
        advance(app, HOUR)
        outcomes = [run.status().status for run in (brief, blocking)]
        go.set()

    assert outcomes == ["completed", "compensated"]


def test_it_works_under_a_stopped_clock_and_on_an_event_loop(app, clock):
    saga, loops = Saga("saga"), []

    @saga.step
    async def nap(ctx):
        await ctx.asleep("nap", HOUR)
        loops.append(asyncio.get_running_loop())

    async def main():
        run = await app.astart(saga)
        await aadvance(app, HOUR - 0.001)
        assert loops == []
        await aadvance(app, 0.001)
        assert loops == [asyncio.get_running_loop()]
        return run.status()

    status = asyncio.run(main())
    assert status.ended_at - status.created_at == timedelta(hours=1)


@step
def echo(ctx, value):
    return value


def hours_since(began, ctx):
    return round((ctx.now() - began) / timedelta(hours=1))


@pytest.mark.parametrize("is_async", [False, True])
def test_a_function_that_stays_alive_through_its_waits_sees_the_new_time(app, is_async):
    passes = []

    def plain(ctx):
        passes.append(began := ctx.now())
        ctx.gather([echo.start(ctx, n) for n in range(LONG_RECORD)])
        ctx.sleep(30)
        with suppress(TimeoutError):
            ctx.wait_for("never", timeout=HOUR)
        first = echo(ctx, hours_since(began, ctx))
        ctx.sleep_until(began + timedelta(hours=5))
        return [first, hours_since(began, ctx)]

    async def awaiting(ctx):
        passes.append(began := ctx.now())
        await ctx.agather([echo.start(ctx, n) for n in range(LONG_RECORD)])
        await asyncio.gather(ctx.asleep(30), ctx.asleep(HOUR))
        first = await echo.acall(ctx, hours_since(began, ctx))
        await ctx.asleep_until(began + timedelta(hours=5))
        return [first, hours_since(began, ctx)]

    run = app.start(workflow(awaiting if is_async else plain))
    advance(app, 4 * HOUR)
    assert (run.status().status, len(passes)) == ("running", 1)
    asyncio.run(aadvance(app, 4 * HOUR))

    assert run.result(0) == [1, 5]


def test_asyncio_timers_follow_and_do_not_fire_early(app):
    nap = step(lambda ctx, hours: ctx.sleep(hours * HOUR), name="nap")

    @workflow
    async def patient(ctx):
        began, ends = ctx.now(), []
        await asyncio.sleep(HOUR)
        for hours in (1, 5):
            with suppress(TimeoutError):
                async with asyncio.timeout(2 * HOUR):
                    await nap.acall(ctx, hours)
            ends.append(round((ctx.now() - began) / timedelta(hours=1)))
        return ends

    run = app.start(patient)
    advance(app, 3.9 * HOUR)
    assert run.status().status == "running"
    advance(app, 0.2 * HOUR)

    assert run.result(0) == [2, 4]


def test_debounces_and_delayed_calls_of_entities_follow(app):
    saga, counter = workflow(lambda ctx, text: text, name="index"), Entity("counter", state=dict)
    add = counter.handler(lambda ctx, state: state.update(n=state.get("n", 0) + 1), name="add")
    burst, own = Debounce("page", period=2 * HOUR), app.entity(counter, "a")
    run = app.start(saga, "first", debounce=burst)
    own.send(add, delay=2.5 * HOUR)

    advance(app, HOUR)
    assert app.start(saga, "second", debounce=burst) == run
    advance(app, 1.25 * HOUR)
    assert (run.status().status, own.state()) == ("running", {})
    advance(app, HOUR)

    assert (run.result(0), own.state()) == ("second", {"n": 1})


def test_a_monthly_subscription_runs_for_ten_years(app):
    charged = []
    charge = step(lambda ctx: charged.append(ctx.now()), name="charge")

    @workflow
    def subscription(ctx):
        charge(ctx)
        ctx.sleep(timedelta(days=30))
        ctx.continue_as_new()

    run = app.start(subscription)
    advance(app, timedelta(days=3_650))

    assert [(each - charged[0]).days for each in charged] == list(range(0, 3_650, 30))
    assert run.status().status == "running"


def test_a_step_that_polls_does_not_make_a_year_endless(app, monkeypatch):
    monkeypatch.setattr("orchestrator.testing.advance_clock.MAX_STOPS", 5)
    run = app.start(napping(*[1] * 100))

    advance(app, timedelta(days=365))

    assert types(run).count("WaitEnded") == 6


def test_bad_input(app):
    for duration in (-1, "1h", None):
        with pytest.raises(InvalidInput, match="duration must be"):
            advance(app, duration)
    with pytest.raises(InvalidInput, match="takes an Orchestrator"):
        advance(5, app)
    with pytest.raises(LimitExceeded, match="1,000 years"):
        for _ in range(11):
            advance(app, timedelta(days=36_500))


def test_the_database_that_the_environment_names_is_refused_and_no_other(app, url, backend, monkeypatch):
    run = app.run(one_step(lambda ctx: ctx.wait_for("paid", timeout=HOUR)))
    other_spelling = "orchestrator.db" if backend == "sqlite" else url.replace("127.0.0.1", "localhost")
    monkeypatch.setenv("ORCHESTRATOR_DB", other_spelling)

    for live in (app, Orchestrator()):
        with pytest.raises(Refused, match="ORCHESTRATOR_DB names that database"):
            advance(live, 2 * HOUR)
    app.drain()
    assert run.status().status == "running"

    monkeypatch.setenv("ORCHESTRATOR_DB", "live.db" if backend == "sqlite" else url + "_live")
    advance(app, 2 * HOUR)
    assert run.status().status == "compensated"
