"""Workflows as functions: calls of steps, their undo, scopes, commits, and passes that differ."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest
from pydantic import BaseModel

from orchestrator import (
    Breaker,
    DefinitionError,
    Permanent,
    Queue,
    Retry,
    RunFailed,
    Saga,
    StepFailed,
    step,
    workflow,
)
from orchestrator.rules import calls
from orchestrator.worker.paused_passes import LONG_RECORD
from tests.conformance.booking import ONCE, Booking, drain_elsewhere
from tests.helpers import agrees_with_its_log, drained, eventually, one_step, statuses, types


class Order(BaseModel):
    total: int
    note: str = ""


@pytest.fixture
def shop():
    return Booking()


# Calls


def test_a_call_gets_typed_arguments_and_gives_a_typed_result(app):
    @step
    def double(ctx, order: Order, *, note: str = "none") -> Order:
        return Order(total=order.total * 2, note=note)

    @workflow
    def twice(ctx, order: Order) -> Order:
        return double(ctx, double(ctx, order), note="again")

    run = app.run(twice, {"total": 3})

    assert run.result() == Order(total=12, note="again")
    assert run.result(of="double") == Order(total=6, note="none")
    assert statuses(run) == {"double": "completed", "double#2": "completed", "twice": "completed"}


def test_each_call_has_a_key_of_its_own_that_its_retries_and_its_undo_share(app):
    keys, undone = [], []

    @step(retry=Retry(max_attempts=2, initial_delay=0))
    def charge(ctx):
        keys.append(ctx.idempotency_key)
        if ctx.attempt == 1:
            raise ConnectionError

    charge.compensate(lambda ctx, result: undone.append(ctx.forward_key))

    @workflow
    def pay(ctx):
        charge(ctx)
        charge(ctx)
        raise ValueError("no stock")

    status = agrees_with_its_log(app.run(pay))

    assert keys[0] == keys[1] != keys[2] == keys[3]
    assert undone == [keys[2], keys[0]]
    assert (status.status, status.error.type) == ("compensated", "ValueError")


def test_a_failure_undoes_the_calls_in_reverse_and_names_the_step(app, shop):
    @workflow
    def trip(ctx):
        for what in ("flight", "hotel", "bad car"):
            shop.book(ctx, what)

    run = app.run(trip)

    assert shop.log == ["flight", "hotel", "undo bad car", "undo hotel", "undo flight"]
    error = agrees_with_its_log(run).error
    assert (error.type, error.message, error.step) == ("Permanent", "bad car", "book#3")
    with pytest.raises(RunFailed, match="bad car"):
        run.result()


def test_a_caught_failure_has_been_undone_and_the_run_goes_on(app, shop):
    @workflow
    def trip(ctx):
        shop.book(ctx, "flight")
        try:
            return shop.book(ctx, "bad hotel")
        except StepFailed as failed:
            return shop.book(ctx, f"hostel after {failed.error.type}")

    assert app.run(trip).result() == "hostel after Permanent"
    assert shop.log == ["flight", "undo bad hotel", "hostel after Permanent"]


def test_calls_that_overlapped_are_undone_side_by_side(app):
    both_undoing, log = threading.Barrier(2, timeout=30), []

    @step
    def book(ctx, what):
        pass

    @book.compensate(retry=ONCE)
    def release(ctx, result, what):
        if what in "bc":
            both_undoing.wait()
        log.append(what)

    @workflow
    def trip(ctx):
        book(ctx, "a")
        ctx.gather([book.start(ctx, "b"), book.start(ctx, "c")])
        book(ctx, "d")
        raise ValueError

    assert app.run(trip).status().status == "compensated"
    assert (log[0], set(log[1:3]), log[3]) == ("d", {"b", "c"}, "a")


def test_a_step_and_a_graph_may_call_steps_whose_undo_comes_before_their_own(app, shop):
    @step
    def package(ctx):
        shop.book(ctx, "inner 1")
        shop.book(ctx, "inner 2")

    package.compensate(lambda ctx, result: shop.log.append("undo package"))
    saga = Saga("graph")
    saga.step(lambda ctx: package(ctx), name="first").compensate(lambda *_: shop.log.append("undo first"))
    saga.step(lambda ctx: shop.book(ctx, "bad"), name="second")

    assert agrees_with_its_log(app.run(saga)).status == "compensated"
    assert shop.log[2:] == ["undo bad", "undo inner 2", "undo inner 1", "undo package", "undo first"]


def test_a_compensation_and_a_hook_may_call_steps(app, shop):
    @step
    def outer(ctx):
        pass

    outer.compensate(lambda ctx, result: shop.book(ctx, "apology"))

    @workflow
    def trip(ctx):
        outer(ctx)
        raise ValueError

    trip.on_end(lambda ctx, status: shop.book(ctx, f"mail {status.status}"))

    assert agrees_with_its_log(app.run(trip)).status == "compensated"
    assert shop.log == ["apology", "mail compensated"]


def test_a_failed_call_may_be_skipped_or_replaced_by_its_fallback(app):
    def fail(ctx, n: int) -> int:
        raise Permanent("down")

    skipped = step(fail, name="skipped", on_failure="skip")
    replaced = step(fail, name="replaced", on_failure=lambda ctx, error: 7)

    assert app.run(workflow(lambda ctx: [skipped(ctx, 1), replaced(ctx, 1)], name="w")).result() == [None, 7]


@pytest.mark.parametrize(("action", "result"), [("complete", "by hand"), ("retry", "fixed")])
def test_an_escalated_call_waits_for_a_person(app, action, result):
    is_down = [True]

    @step(on_failure="escalate", retry=ONCE)
    def ship(ctx) -> str:
        if is_down:
            raise ConnectionError
        return "fixed"

    run = app.run(workflow(lambda ctx: ship(ctx), name="w"))
    [escalation] = app.escalations()
    assert (run.status().status, escalation.step) == ("escalated", "ship")

    is_down.clear()
    escalation.resolve(action, by="ana", reason="checked", result=result if action == "complete" else None)
    app.drain()

    assert run.result(0) == result


def test_a_failure_past_a_pivot_escalates_and_undoes_nothing(app, shop):
    send = step(lambda ctx: None, name="send", pivot=True)

    @workflow
    def trip(ctx):
        shop.book(ctx, "flight")
        send(ctx)
        shop.book(ctx, "bad")

    assert agrees_with_its_log(app.run(trip)).status == "escalated"
    assert shop.log == ["flight", "undo bad"]


def test_a_call_that_outlives_its_timeout_is_undone_again_when_it_ends(make_app):
    may_end, undone = threading.Event(), []

    @step(timeout=0.05, retry=ONCE)
    def slow(ctx):
        may_end.wait(30)
        return "late"

    slow.compensate(lambda ctx, result: undone.append(result))
    flow = workflow(lambda ctx: slow(ctx), name="w")
    app = make_app(flow)
    with app.worker():
        run = app.start(flow)
        assert run.wait(30).error.type == "TimeoutError"
        may_end.set()
        eventually(lambda: undone == [None, "late"] and run.status().status == "compensated")


def test_an_open_breaker_fails_a_call_without_trying_it(app):
    tries = []

    @step(retry=ONCE, breaker=Breaker("bank", failure_threshold=1))
    def charge(ctx):
        tries.append(1)
        raise ConnectionError

    @workflow
    def pay(ctx):
        errors = []
        for _ in range(2):
            try:
                charge(ctx)
            except StepFailed as failed:
                errors.append(failed.error.type)
        return errors

    assert (app.run(pay).result(), tries) == (["ConnectionError", "BreakerOpen"], [1])


def test_a_call_runs_on_its_queue_and_on_the_worker_that_its_pin_chooses(make_app):
    where = step(lambda ctx: ctx.worker, name="where", queue="gpu")
    there = step(lambda ctx, worker: ctx.worker, name="there", pin=lambda ctx, worker: worker)
    flow = workflow(lambda ctx: [there(ctx, where(ctx)), there(ctx, "cpu")], name="w")
    one, other = make_app(flow), make_app(flow)

    with one.worker(name="cpu", queues=["default"]), other.worker(name="gpu", queues=["gpu", "default"]):
        assert one.start(flow).result(30) == ["gpu", "cpu"]


def test_workflows_and_their_calls_share_one_slot_without_a_deadlock(make_app, shop):
    flow = workflow(lambda ctx, n: [shop.book(ctx, f"{n}{x}") for x in "ab"], name="w")
    app = make_app(flow, queues=[Queue("default", concurrency=1)])
    runs = app.start_many(flow, range(3))

    with app.worker(concurrency=1):
        assert [run.result(30) for run in runs] == [[f"{n}a", f"{n}b"] for n in range(3)]


def test_a_cancel_undoes_the_calls_on_a_worker_that_never_ran_the_function(make_app, shop):
    @workflow
    def trip(ctx):
        shop.book(ctx, "flight")
        ctx.wait_for("go")
        shop.book(ctx, "hotel")

    run = drained(make_app(), trip)
    run.cancel()
    drain_elsewhere(make_app, trip)

    assert (agrees_with_its_log(run).status, shop.log) == ("cancelled", ["flight", "undo flight"])


@pytest.mark.parametrize("is_selected", [False, True])
def test_a_started_call_whose_outcome_nobody_takes_still_fails_the_run(app, shop, is_selected):
    @workflow
    def trip(ctx):
        handles = [shop.book.start(ctx, what) for what in ("good", "bad")]
        return is_selected and ctx.select(*handles).value

    assert drained(app, trip).status().error.message == "bad"


def test_a_short_function_is_replayed_by_each_drain_so_that_a_test_finds_its_chance(app, shop):
    flow = workflow(lambda ctx: [shop.book(ctx, str(uuid4())), ctx.wait_for("go")], name="w")
    run = drained(app, flow)
    run.signal("go")
    app.drain()

    assert "differs from its earlier pass" in run.status().error.message


def test_a_large_argument_and_result_go_to_files(make_app, tmp_path):
    echo = step(lambda ctx, text: text + "!", name="echo")
    flow = workflow(lambda ctx: len(echo(ctx, echo(ctx, "x" * 2_000_000))), name="w")

    run = make_app(artifacts=tmp_path / "files").run(flow)

    assert run.result() == 2_000_002
    assert max(len(str(event.data)) for event in run.events()) < 10_000


# Waiting for several things


def test_select_names_its_winner_and_reports_a_failure_as_an_outcome(app, shop):
    @workflow
    def window(ctx):
        running, done, failed = {}, [], []
        todo = [f"bad {n}" if n in (2, 4, 6) else str(n) for n in range(12)]
        while todo or running:
            while todo and len(running) < 3:
                what = todo.pop(0)
                running[shop.book.start(ctx, what)] = what
            ended = ctx.select(*running)
            what = running.pop(ended.source)
            try:
                done.append(ended.value)
            except StepFailed:
                failed.append(what)
        return [len(done), sorted(failed)]

    assert app.run(window).result() == [9, ["bad 2", "bad 4", "bad 6"]]
    assert sorted(each for each in shop.log if "undo" in each) == ["undo bad 2", "undo bad 4", "undo bad 6"]


def test_select_takes_the_earliest_signal_leaves_the_others_and_times_out(make_app, clock):
    @workflow
    def choose(ctx):
        seen = []
        try:
            while True:
                chosen = ctx.select("yes", "no", timeout=60)
                seen.append([chosen.source, chosen.value])
        except TimeoutError:
            return seen

    app = make_app(choose)
    run = drained(app, choose)
    assert run.status().waiting_for == "yes or no"
    assert [each.id for each in app.runs(waiting_for="no")] == [run.id]
    for name, payload in (("no", 1), ("yes", 2), ("no", 3)):
        run.signal(name, payload)
    app.drain()
    clock.tick(60)
    drain_elsewhere(make_app, choose)

    assert run.result(0) == [["no", 1], ["yes", 2], ["no", 3]]


def test_the_losers_of_first_are_undone(app, shop):
    @step
    def wait(ctx):
        ctx.wait_for("never")

    wait.compensate(lambda ctx, result: shop.log.append("undo wait"))

    @workflow
    def race(ctx):
        loser = wait.start(ctx)
        return ctx.first([loser, shop.book.start(ctx, "quick")])

    run = app.run(race)

    assert (run.result(), agrees_with_its_log(run).status) == ("quick", "completed")
    assert shop.log == ["quick", "undo wait"]


def test_a_loser_that_had_completed_by_a_commit_is_undone_all_the_same(app, shop):
    @workflow
    def race(ctx):
        handles = [shop.book.start(ctx, what) for what in "ab"]
        shop.book(ctx, "meanwhile")
        ctx.first(handles)
        ctx.commit()

    assert drained(app, race).status().status == "completed"
    assert shop.log == ["a", "b", "meanwhile", "undo b"]


# Scopes and commits


def test_an_exception_that_leaves_a_scope_undoes_only_that_block(make_app, shop):
    child = workflow(lambda ctx: shop.book(ctx, "child"), name="child")

    @workflow
    def trip(ctx):
        shop.book(ctx, "flight")
        try:
            with ctx.scope():
                shop.book(ctx, "hotel")
                ctx.call(child)
                shop.book(ctx, "bad car")
        except StepFailed:
            shop.book(ctx, "tent")
        ctx.wait_for("go")
        raise ValueError

    run = drained(make_app(trip, child), trip)
    assert shop.log == ["flight", "hotel", "child", "undo bad car", "undo child", "undo hotel", "tent"]

    run.signal("go")
    drain_elsewhere(make_app, trip, child)

    assert shop.log[7:] == ["undo tent", "undo flight"]
    assert agrees_with_its_log(run).status == "compensated"


def test_a_scope_covers_the_calls_of_its_threads(app, shop):
    @workflow
    def trip(ctx):
        with suppress(ValueError), ctx.scope(), ThreadPoolExecutor(1) as pool:
            pool.submit(shop.book, ctx, "a").result()
            raise ValueError

    assert (app.run(trip).status().status, shop.log) == ("completed", ["a", "undo a"])


def test_a_step_gives_up_its_middleware_however_many_calls_it_has_made(make_app, shop):
    connection = threading.Lock()

    @contextmanager
    def pooled(ctx):
        assert connection.acquire(timeout=30)
        try:
            yield
        finally:
            connection.release()

    saga = one_step(lambda ctx: len([shop.book(ctx, "a") for _ in range(LONG_RECORD + 2)]), retry=ONCE)

    assert make_app(middleware=[pooled]).run(saga).result() == LONG_RECORD + 2


def test_a_commit_is_never_undone_and_lets_a_run_past_its_pivot_be_cancelled(app, shop):
    send = step(lambda ctx: None, name="send", pivot=True)

    @workflow
    def months(ctx):
        shop.book(ctx, "january")
        send(ctx)
        ctx.commit()
        shop.book(ctx, "february")
        ctx.wait_for("go")

    run = drained(app, months)
    run.cancel()
    app.drain()

    assert shop.log == ["january", "february", "undo february"]
    assert statuses(run)["book"] == "completed"


def test_a_detached_child_outlives_its_parent_and_is_not_undone(make_app, shop):
    @workflow
    def child(ctx):
        shop.book(ctx, "child")
        return ctx.wait_for("go")

    @workflow
    def parent(ctx):
        ctx.spawn(child, detach=True)
        raise ValueError

    app = make_app(parent, child)
    run = drained(app, parent)
    [kept] = app.runs(parent=run.id)

    assert (run.status().status, kept.status, shop.log) == ("compensated", "running", ["child"])


# Later passes


def test_a_later_pass_gets_the_same_time_and_chance_and_repeats_no_call(make_app, shop, clock):
    passes = []

    @workflow
    def draw(ctx):
        passes.append((ctx.now(), ctx.uuid(), ctx.random(), shop.book(ctx, "ticket")))
        for _ in range(2):
            ctx.sleep(timedelta(days=1))
        ctx.sleep_until(datetime(2026, 3, 4, 9, tzinfo=UTC))
        return (ctx.now() - passes[0][0]) / timedelta(days=1)

    run = drained(make_app(), draw)
    for _ in range(3):
        clock.tick(86_400)
        drain_elsewhere(make_app, draw)

    assert run.result(0) == pytest.approx(3, abs=0.01)
    assert (len(passes), len(set(passes)), shop.log) == (4, 1, ["ticket"])


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        (lambda ctx, shop: shop.abook(ctx, "flight"), "this pass has a call of step 'abook'"),
        (lambda ctx, shop: shop.book(ctx, "train"), 'this pass has it with {"what": "train"}'),
        (lambda ctx, shop: None, "this pass has the signal 'go'"),
        (lambda ctx, shop: 1 / 0, "this pass raises ZeroDivisionError"),
    ],
)
def test_a_pass_that_differs_escalates_before_any_effect_and_shows_both(make_app, shop, change, shown):
    code = [lambda ctx, shop: shop.book(ctx, "flight")]

    @workflow
    def trip(ctx):
        code[-1](ctx, shop)
        ctx.wait_for("go")
        return shop.book(ctx, "hotel")

    run = drained(make_app(), trip)
    code.append(change)
    run.signal("go")
    drain_elsewhere(make_app, trip)

    status = agrees_with_its_log(run)
    assert (status.status, shop.log) == ("escalated", ["flight"])
    assert """The record has a call of step 'book' with {"what": "flight"}""" in status.error.message
    assert "test_workflows.py:" in status.error.message
    if "signal" not in shown:
        assert shown in status.error.message

    code.pop()
    app = make_app(trip)
    app.escalations()[0].resolve("retry", by="ana", reason="rolled back")
    app.drain()
    assert run.result(0) == "hotel"


def test_changed_is_false_only_for_runs_that_passed_it_under_the_old_code(make_app, shop):
    def old(ctx):
        shop.book(ctx, "old")
        ctx.wait_for("go")

    def new(ctx):
        shop.book(ctx, "new" if ctx.changed("newer") else "old")
        ctx.wait_for("go")
        return ctx.changed("newer")

    before = drained(make_app(), workflow(old, name="w"))
    flow = workflow(new, name="w")
    after = drained(make_app(), flow)
    for run in (before, after):
        run.signal("go")
    drain_elsewhere(make_app, flow)

    assert (before.result(0), after.result(0), shop.log) == (False, True, ["old", "new"])


def connections_made(app):
    """A new connection may lead to a standby that has taken over, so waiting functions are then replayed."""
    return app._runtime.config.engine.cache.generation


def test_a_function_stays_alive_across_its_calls_and_its_signals(make_app, shop):
    passes = []

    @workflow
    def chat(ctx):
        passes.append(connections_made(app))
        for _ in range(5):
            ctx.publish("reply", shop.book(ctx, ctx.wait_for("say")))

    app = make_app(chat)
    with app.worker():
        run = app.start(chat)
        for n in range(5):
            run.signal("say", str(n))
            eventually(lambda n=n: run.published("reply", 30) == str(n))
        run.result(30)

    assert len(set(passes)) == len(passes)


def test_busy_functions_are_not_replayed_or_stranded_by_commits_that_overlap(make_app, shop):
    passes = []

    @workflow
    def busy(ctx, n):
        passes.append((n, connections_made(app)))
        for _ in range(4):
            ctx.gather([shop.book.start(ctx, "a"), shop.book.start(ctx, "b")])
            ctx.sleep(0.001)
            shop.book(ctx, "c")

    app = make_app(busy)
    with app.worker(concurrency=8):
        for run in [app.start(busy, n) for n in range(50)]:
            run.result(60)

    assert (len(set(passes)), len(shop.log)) == (len(passes), 600)


# Bad input and limits


def test_an_argument_that_cannot_be_stored_fails_before_the_step_runs(app):
    tries = []
    keep = step(lambda ctx, value: tries.append(value), name="keep")

    run = app.run(workflow(lambda ctx: keep(ctx, threading.Lock()), name="w"))

    assert "The argument 'value' of step 'keep'" in run.status().error.message
    assert not tries and "StepCalled" not in types(run)


@pytest.mark.parametrize(
    ("slip", "advice"),
    [
        (lambda ctx, book: ctx.sleep("5m"), "not '5m'"),
        (lambda ctx, book: ctx.call(book, "a"), "Call it as book(ctx, ...)"),
        (lambda ctx, book: ctx.select([book.start(ctx, "a")]), "ctx.select(*handles)"),
        (lambda ctx, book: book.start(ctx, "a").result(), "Pass it to ctx.gather"),
    ],
)
def test_a_slip_is_answered_with_what_to_write(app, shop, slip, advice):
    assert advice in app.run(workflow(lambda ctx: slip(ctx, shop.book), name="w")).status().error.message


def test_a_step_cannot_be_called_outside_a_run(shop):
    with pytest.raises(DefinitionError, match="only inside a run"):
        shop.book(None, "flight")
    assert not shop.log


def test_the_limit_on_calls_escalates_and_undoes_nothing(app, shop, monkeypatch):
    monkeypatch.setattr(calls, "MAX_CALLS", 3)

    @workflow
    def endless(ctx):
        while True:
            try:
                shop.book(ctx, "again")
            except Exception:
                shop.log.append("caught")

    status = agrees_with_its_log(app.run(endless))

    assert (status.status, shop.log) == ("escalated", ["again"] * 3)
    assert "continue_as_new" in status.error.message


# Values that fail their validation, and calls inside checkpoints


@pytest.mark.parametrize("in_checkpoint", [False, True])
def test_an_answer_that_does_not_fit_its_type_is_not_stored_and_is_asked_for_again(app, in_checkpoint):
    answers = iter([{"totl": 1}, {"total": 1}])

    @step(retry=Retry(initial_delay=0))
    def ask(ctx) -> Order:
        return ctx.checkpoint("model", lambda: next(answers), Order) if in_checkpoint else next(answers)

    run = app.run(workflow(lambda ctx: ask(ctx).total, name="asking"))
    assert (run.result(0), run.status().steps["ask"].attempts) == (1, 2)


def test_a_scope_undoes_the_calls_inside_checkpoints_that_a_replay_skips(make_app, shop):
    @workflow
    def trip(ctx) -> str:
        with suppress(LookupError), ctx.scope():
            ctx.checkpoint("outer", lambda: ctx.checkpoint("inner", lambda: shop.book(ctx, "flight")))
            try:
                ctx.checkpoint("failing", lambda: [shop.book(ctx, "car"), shop.book(ctx, "bad hotel")])
            except StepFailed as failed:
                ctx.wait_for("go")
                message = failed.error.message
            raise LookupError
        return message

    run = drained(make_app(), trip)
    run.signal("go")
    drain_elsewhere(make_app, trip)
    assert run.result(0) == "bad hotel"
    assert (statuses(run)["book"], statuses(run)["book#2"]) == ("compensated", "compensated")


def test_a_workflows_retry_applies_to_its_checkpoints(app):
    attempts = []

    @workflow(retry=Retry(5, initial_delay=0))
    def patient(ctx):
        ctx.checkpoint("down", lambda: attempts.append(ctx.attempt) or 1 / 0)

    assert (drained(app, patient).status().status, attempts) == ("compensated", [1, 2, 3, 4, 5])
