import threading
from contextlib import contextmanager
from datetime import timedelta

import pytest
from pydantic import BaseModel

from orchestrator import (
    Conflict,
    InvalidInput,
    LimitExceeded,
    NotFound,
    Orchestrator,
    Permanent,
    Retry,
    RunFailed,
    Saga,
)
from tests.helpers import PATIENCE_S, chain, recording, saga_of, types


class Order(BaseModel):
    sku: str
    pallets: int
    tags: set[str] = set()


class Truck(BaseModel):
    id: int


def reserve(ctx) -> Truck:
    return Truck(id=ctx.input.pallets)


async def load(ctx) -> str:
    return f"{ctx.input.sku} on {ctx.result('reserve').id}"


@pytest.fixture
def shipment():
    return saga_of(reserve, load, name="shipment", input=Order)


ORDER = {"sku": "A1", "pallets": 3}


def test_a_run_completes_with_typed_results(app, shipment):
    run = app.run(shipment, Order(**ORDER), id="order/17")
    status = run.status()

    assert (status.id, status.saga, status.status, status.error) == (
        "order/17",
        "shipment",
        "completed",
        None,
    )
    assert status.input == ORDER | {"tags": []}
    assert status.created_at <= status.ended_at
    assert [(step.status, step.attempts) for step in status.steps.values()] == [("completed", 1)] * 2
    assert (run.result(), run.result(of="reserve")) == ("A1 on 3", Truck(id=3))
    assert types(run) == ["RunStarted", *["TaskEnqueued", "TaskClaimed", "TaskCompleted"] * 2, "RunEnded"]
    with pytest.raises(NotFound, match="Did you mean 'reserve'"):
        run.result(of="reserv")


def test_a_client_without_the_code_reads_plain_json(make_app, shipment):
    make_app().run(shipment, ORDER, id="one")

    assert make_app().get("one").result(of="reserve") == {"id": 3}


def test_the_same_id_and_input_give_the_same_run(app, shipment):
    run = app.run(shipment, ORDER, id="one")
    before = run.events()

    assert app.run(shipment, Order(**ORDER), id="one") == run
    with pytest.raises(Conflict, match="another input") as conflict:
        app.start(shipment, ORDER | {"pallets": 4}, id="one")
    assert conflict.value.current == run.status()
    assert run.events() == before


def test_an_equal_input_is_the_same_though_its_json_differs(make_app, shipment):
    class Older(BaseModel):
        sku: str
        pallets: int

    make_app().start(saga_of(reserve, name="shipment", input=Older), ORDER, id="one")

    assert make_app().start(shipment, ORDER, id="one").status().input == ORDER


def test_start_many_is_all_or_nothing(app, shipment):
    app.start(shipment, ORDER, id="taken")
    ids = [*map(str, range(3_000)), "taken"]

    with pytest.raises(InvalidInput, match=r"inputs\[1\].*'pallets'"):
        app.start_many(shipment, [ORDER, {"sku": "A1", "pallets": "many"}])
    with pytest.raises(Conflict):
        app.start_many(shipment, [ORDER | {"pallets": 4}] * len(ids), ids=ids)
    with pytest.raises(InvalidInput, match="2 inputs but 1 ids"):
        app.start_many(shipment, [ORDER, ORDER], ids=["one"])
    assert [status.id for status in app.runs()] == ["taken"]
    assert [run.id for run in app.start_many(shipment, [ORDER] * len(ids), ids=ids)] == ids
    assert app.start_many(shipment, []) == []


def test_ids_have_a_limit(app, shipment):
    assert app.get(app.start(shipment, ORDER, id="é" * 512).id).status().id == "é" * 512
    with pytest.raises(LimitExceeded, match="513 characters; the limit is 512"):
        app.start(shipment, ORDER, id="x" * 513)


def test_unknown_names_are_not_found(make_app, shipment):
    app = make_app(shipment)

    with pytest.raises(NotFound, match="Did you mean 'shipment'"):
        app.start("shipmnt")
    with pytest.raises(NotFound, match="no run with the id 'nope'"):
        app.get("nope")


def test_a_name_starts_the_highest_version_and_a_run_keeps_its_own(make_app):
    old, new = Saga("saga"), Saga("saga", version=2)
    old.step(lambda ctx: "old", name="only")
    new.step(lambda ctx: "new", name="only")
    app = make_app(new, old)
    runs = app.start(old), app.start("saga")
    app.drain()

    assert [run.result() for run in runs] == ["old", "new"]


def test_retries_back_off_under_one_key(app, clock):
    seen = []

    def flaky(ctx):
        seen.append((ctx.attempt, ctx.fence, ctx.idempotency_key))
        raise ConnectionError("down")

    run = app.start(saga_of(flaky, retry=Retry(initial_delay=2, jitter=False)))
    attempts = []
    for seconds in (0, 1.9, 0.1, 3.9, 0.1):
        clock.tick(seconds)
        app.drain()
        attempts.append(len(seen))

    assert attempts == [1, 1, 2, 2, 3]
    assert seen == [(number, number, seen[0][2]) for number in (1, 2, 3)]
    error = run.status().error
    assert (error.type, error.message, error.step) == ("ConnectionError", "down", "flaky")
    assert 'raise ConnectionError("down")' in error.traceback
    with pytest.raises(RunFailed, match="compensated: ConnectionError in step 'flaky': down"):
        run.result()


def test_an_error_without_a_message_makes_a_whole_sentence(app):
    run = app.start(saga_of(print), id="quiet")
    run.cancel()

    with pytest.raises(RunFailed, match=r"^Run 'quiet' is cancelled: Cancelled\.$"):
        run.result(PATIENCE_S)


def test_run_waits_through_a_retry_and_works_on_no_other_run(app):
    def flaky(ctx):
        return 1 / (ctx.attempt - 1)

    saga = saga_of(flaky, retry=Retry(initial_delay=timedelta(milliseconds=50)))
    other = app.start(saga)

    assert app.run(saga).status().steps["flaky"].result == 1
    assert other.status().steps["flaky"].attempts == 0


def test_keys_differ_between_tasks_runs_and_databases(make_app, tmp_path):
    keys, saga = [], Saga("saga")
    saga.step(lambda ctx: keys.append(ctx.idempotency_key), name="a").compensate(
        lambda ctx, _: keys.extend([ctx.idempotency_key, ctx.forward_key])
    )
    saga.step(lambda ctx: keys.append(ctx.idempotency_key) or 1 / 0, name="b", retry=Retry(1))
    make_app().run(saga, id="same")
    with Orchestrator(":memory:") as other:
        other.run(saga, id="same")

    assert (keys[3], keys[7]) == (keys[0], keys[4])
    assert len(set(keys)) == 6


def test_a_step_cannot_change_what_the_next_one_sees(app):
    def first(ctx):
        ctx.input.append("changed")
        return [1]

    def second(ctx):
        ctx.result("first").append(2)

    assert app.run(saga_of(first, second, lambda ctx: [ctx.input, ctx.result("first")]), []).result() == [
        [],
        [1],
    ]


@pytest.mark.parametrize(("name", "message"), [("side", "does not follow"), ("sid", "Did you mean 'side'")])
def test_a_result_outside_the_graph_fails_at_once(app, name, message):
    saga = Saga("saga")
    saga.step(lambda ctx: 1, name="side")
    saga.step(lambda ctx: ctx.result(name), name="reader", after=[])
    status = app.run(saga).status()

    assert message in status.error.message
    assert status.steps["reader"].attempts == 1


def test_a_skipped_step_gives_none(app):
    saga = Saga("saga")

    @saga.step(on_failure="skip")
    def weather(ctx) -> int:
        raise Permanent("down")

    saga.step(lambda ctx: [ctx.result(weather)], name="plan")
    run = app.run(saga)

    assert (run.result(), run.result(of=weather), run.status().steps["weather"].status) == (
        [None],
        None,
        "skipped",
    )


def test_a_step_sees_labels_deps_and_its_worker(make_app):
    saga = saga_of(lambda ctx: [ctx.run_id, dict(ctx.labels), ctx.deps, ctx.worker, ctx.cancelled])
    app = make_app(saga, deps="pool")
    run = app.start(saga, id="one", labels={"tenant": "acme"})
    app.work(until_idle=True, name="w1")

    assert run.result() == ["one", {"tenant": "acme"}, "pool", "w1", False]


def test_a_lifespan_is_entered_once_for_a_worker(make_app):
    calls = []

    @contextmanager
    def lifespan():
        calls.append("open")
        yield "pool"
        calls.append("close")

    saga = saga_of(lambda ctx: calls.append(ctx.deps))
    app = make_app(saga, lifespan=lifespan)
    app.start_many(saga, [1, 2])
    app.work(until_idle=True)

    assert calls == ["open", "pool", "pool", "close"]


def test_a_lifespan_that_fails_is_raised_to_whoever_starts_the_worker(make_app):
    with pytest.raises(ZeroDivisionError), make_app(lifespan=lambda: 1 / 0).worker():
        pass


def test_wait_times_out_and_says_why(app, shipment):
    with pytest.raises(TimeoutError, match=r"still running.*step 'reserve'"):
        app.start(shipment, ORDER).wait(0.05)


def test_wait_sees_another_application_end_the_run(make_app, shipment):
    run = make_app().start(shipment, ORDER)
    (other := threading.Timer(0.1, make_app(shipment).drain)).start()

    assert run.wait(PATIENCE_S).status == "completed"
    other.join()


def test_a_delayed_start_waits(app, clock):
    calls = []
    run = app.start(recording(calls, chain("ab")), delay=60)
    clock.tick(59)
    app.drain()

    assert (calls, app.queues()[0].delayed) == ([], 1)
    clock.tick(1)
    app.drain()
    assert run.status().status == "completed"


@pytest.mark.parametrize(
    "act", [lambda run, **given: run.cancel(**given), lambda run, **given: run.signal("go", **given)]
)
def test_despite_progress_accepts_a_version_that_only_tasks_have_outdated(app, act):
    run, signalled = app.enqueue("task"), app.enqueue("task", queue="other")
    seen = run.status().version
    app.claim(worker="agent")
    signalled.signal("earlier")

    with pytest.raises(Conflict):
        act(run, expected_version=seen)
    with pytest.raises(Conflict):
        act(signalled, expected_version=seen, despite_progress=True)
    before = run.status().version
    act(run, expected_version=seen, despite_progress=True)
    assert run.status().version > before


def test_allowed_actions_follow_the_run(app, tmp_path):
    run = app.enqueue("task", on_failure="escalate")
    assert run.allowed_actions() == ["cancel", "signal"]

    app.claim(worker="agent").fail("no", permanent=True)
    assert run.allowed_actions() == ["cancel", "resolve", "signal"]

    app.escalations()[0].resolve("skip", by="ana", reason="done by hand")
    assert run.allowed_actions() == []
    assert app.compact(0, archive=tmp_path / "archive").runs == 1
    assert run.allowed_actions() == []
