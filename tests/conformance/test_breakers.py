from types import SimpleNamespace

import pytest

from orchestrator import Breaker, Permanent, Retry, Saga
from tests.helpers import drained, eventually, one_step

ONCE = Retry(max_attempts=1)


@pytest.fixture
def service():
    service = SimpleNamespace(calls=0, error=ConnectionError)

    def call(ctx):
        service.calls += 1
        if service.error:
            raise service.error("no")
        return "live"

    service.call = call
    return service


def changes(app):
    kinds = [event.type for event in app.events() if event.stream == "breaker:api"]
    return [kind.removeprefix("Breaker") for kind in kinds if kind != "BreakerCounted"]


def test_it_opens_for_all_workers_and_one_probe_reopens_or_closes_it(make_app, service, clock):
    breaker = Breaker("api", failure_threshold=3, recovery_timeout=30)
    saga = one_step(service.call, retry=ONCE, breaker=breaker, on_failure=lambda ctx, error: error.type)
    apps = make_app(saga), make_app(saga)

    def results(count):
        return [drained(apps[turn % 2], saga).result(0) for turn in range(count)]

    assert results(5) == ["ConnectionError"] * 3 + ["BreakerOpen"] * 2
    assert [(each.name, each.state) for each in apps[0].breakers()] == [("api", "open")]
    clock.tick(30)
    assert results(2) == ["ConnectionError", "BreakerOpen"]
    service.error = None
    clock.tick(30)
    assert results(2) == ["live"] * 2
    assert changes(apps[0]) == ["Opened", "HalfOpened", "Opened", "HalfOpened", "Closed"]


def test_only_failures_in_a_row_count_and_never_permanent_ones(app, service):
    saga = one_step(service.call, retry=ONCE, breaker=Breaker("api", failure_threshold=2))

    for service.error in (Permanent, Permanent, Permanent, OSError, None, OSError, None):
        drained(app, saga)

    assert (service.calls, changes(app)) == (7, [])


def test_a_step_that_the_breaker_kept_from_starting_is_not_undone(app, service):
    saga, undone = Saga("saga"), []
    step = saga.step(service.call, retry=ONCE, breaker=Breaker("api", failure_threshold=1))
    step.compensate(lambda ctx, result: undone.append(ctx.input))

    drained(app, saga, "tried")
    status = drained(app, saga, "barred").status()

    assert (undone, status.status, status.steps["call"].attempts) == (["tried"], "compensated", 0)


def test_a_held_step_spends_no_attempt_and_a_lost_probe_is_replaced(make_app, clock):
    saga, app = Saga("saga"), make_app()
    saga.remote("call", retry=ONCE, breaker=Breaker("api", 1, 30, when_open="wait"))
    runs = app.start_many(saga, range(5))
    app.claim(worker="agent").fail("down")

    assert (app.claim(worker="agent"), runs[1].status().waiting_for) == (None, "breaker 'api' to close")
    clock.tick(30)
    assert app.claim(worker="dies", lease=5) is not None
    assert make_app().claim(worker="agent") is None
    clock.tick(5)
    app.claim(worker="agent").complete()

    assert [app.claim(worker="agent").attempt for _ in range(2)] == [1, 1]
    assert changes(app) == ["Opened", "HalfOpened", "HalfOpened", "Closed"]


def test_real_workers_hold_a_backlog_through_an_outage_and_wake_by_themselves(make_app, service):
    breaker = Breaker("api", failure_threshold=2, recovery_timeout=0.1, when_open="wait")
    saga = one_step(service.call, retry=Retry(max_attempts=1_000, initial_delay=0), breaker=breaker)
    app = make_app(saga)

    with app.worker(concurrency=2), make_app(saga).worker(concurrency=2):
        runs = app.start_many(saga, range(50))
        eventually(lambda: changes(app).count("HalfOpened") >= 3)
        service.error = None
        assert {run.result(60) for run in runs} == {"live"}

    assert service.calls < 50 + 20 + changes(app).count("HalfOpened")


@pytest.mark.parametrize("backend", ["sqlite"])
def test_an_open_breaker_fails_a_backlog_larger_than_one_transaction_takes(app, service):
    saga = one_step(
        service.call, retry=ONCE, breaker=Breaker("api", 1), on_failure="skip", each=lambda ctx: range(1_500)
    )

    assert (drained(app, saga).result(0), service.calls) == ([None] * 1_500, 1)
