"""A later pass of a step sees what the first saw, repeats nothing, and stops if it goes another way."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import count
from subprocess import CalledProcessError
from types import SimpleNamespace
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field, ValidationError, field_validator
from sqlalchemy import text
from sqlmodel import Session

from orchestrator import Conflict, LeaseLost, NotFound, Retry, RetryAfter, Saga
from orchestrator.errors import WaitTimeout
from tests.helpers import agrees_with_its_log, drained, one_step, types

AT_ONCE = Retry(initial_delay=0)
ECHO = one_step(lambda ctx: ctx.input, name="echo")
LISTENER = one_step(lambda ctx: ctx.wait_for("never"), name="listener")


def resumed(app, run, payload=None):
    run.signal("go", payload)
    app.drain()
    return agrees_with_its_log(run)


def failing_once():
    errors = [ConnectionError("blip")]

    def call():
        if errors:
            raise errors.pop()

    return call


def test_every_answer_is_the_same_after_a_wait(app, clock):
    app.facts.put("quote", 40, expected_version=0)
    app.decisions.vote("vote", voters=["ana"], timeout=600, default="no")
    seen = []

    def step(ctx):
        facts, markers, decisions = ctx.facts, ctx.markers, ctx.decisions
        try:
            later = decisions.get("later").id
        except NotFound:
            later = None
        seen.append(
            [
                *(facts.get("quote"), facts.get_many(["quote", "new"]), facts.history("quote")),
                *(facts.list(), facts.count(), markers.get("job"), markers.list(), markers.count()),
                *(decisions.get("vote").status(), decisions.get("vote").explain(), decisions.list(), later),
                *(markers.claim("own", "me"), ctx.now()),
            ]
        )
        ctx.wait_for("go")
        return [facts.get("quote").value, (ctx.now() - seen[-1][-1]).total_seconds()]

    run = drained(app, one_step(step))
    clock.tick(60)
    app.facts.put_many({"quote": 9_000, "new": 1}, expect={"quote": 1, "new": 0})
    app.markers.claim("job", "ben"), app.markers.claim("own", "ben")
    app.decisions.get("vote").cast("ana", "yes")
    app.decisions.vote("later", voters=["ana"], timeout=600, default="no")

    assert resumed(app, run).steps["step"].result == [9_000, pytest.approx(60, abs=10)]
    assert seen[0] == seen[1] and seen[0][0].value == 40


def test_a_retry_reads_afresh_only_what_came_after_the_last_call(app):
    seen, blip = [], failing_once()

    def step(ctx):
        before = ctx.facts.get("n").version
        ctx.checkpoint("mark", int)
        seen.append((before, ctx.facts.get("n").version))
        app.facts.update("n", lambda _: 1)
        blip()

    drained(app, one_step(step, retry=AT_ONCE))

    assert seen == [(0, 0), (0, 1)]


def test_a_step_that_lost_a_marker_may_try_for_it_again(app):
    app.markers.claim("job", "ben")

    def step(ctx):
        if ctx.markers.claim("job", "me").winner != "me":
            app.markers.release("job", "ben")
            raise RetryAfter(0)

    assert drained(app, one_step(step)).status().status == "completed"


def test_a_result_that_rests_on_an_old_fact_fails_at_once_if_the_step_has_acted_on_it(app):
    paid = []

    def step(ctx):
        quote = ctx.facts.get("quote")
        ctx.expect({"quote": quote.version})
        ctx.wait_for("go")
        paid.append(quote.value)

    app.facts.put("quote", 40, expected_version=0)
    run = drained(app, one_step(step, retry=AT_ONCE))
    app.facts.put("quote", 9_000, expected_version=1)

    assert "cannot read again" in resumed(app, run).error.message
    assert paid == [40]


@pytest.mark.parametrize("is_async", [False, True])
def test_writes_starts_and_signals_happen_once_through_a_retry_and_a_wait(make_app, is_async):
    app, blip, started = make_app(ECHO, LISTENER), failing_once(), []
    other = app.start(LISTENER)
    app.facts.put("stock", 10, expected_version=0)

    def step(ctx):
        stock = ctx.facts.get("stock")
        ctx.facts.put("stock", stock.value - 1, expected_version=stock.version)
        other.signal("ping"), other.signal("ping")
        runs = [app.enqueue("mail"), app.enqueue("mail"), *app.start_many(ECHO, [1, 2]), app.run(ECHO, 3)]
        started.append([run.id for run in runs])
        blip()
        ctx.markers.claim("job", "me"), ctx.markers.release("job", "me")
        ctx.wait_for("go")

    async def astep(ctx):
        stock = await ctx.facts.aget("stock")
        await ctx.facts.aput("stock", stock.value - 1, expected_version=stock.version)
        await other.asignal("ping"), await other.asignal("ping")
        runs = [await app.aenqueue("mail"), await app.aenqueue("mail"), *await app.astart_many(ECHO, [1, 2])]
        started.append([run.id for run in (*runs, await app.astart(ECHO, 3))])
        blip()
        await ctx.markers.aclaim("job", "me"), await ctx.markers.arelease("job", "me")
        await ctx.await_for("go")

    status = resumed(app, drained(app, one_step(astep if is_async else step, retry=AT_ONCE)))

    assert (status.status, app.facts.get("stock").value) == ("completed", 9)
    assert (len(app.events(type="MarkerClaimed")), types(other).count("SignalReceived")) == (1, 2)
    assert started == [started[0]] * 3
    assert (len(app.runs(saga="mail")), len(app.runs(saga="echo"))) == (2, 3)


def test_a_start_in_a_session_of_the_step_happens_once(app, engine):
    def step(ctx):
        with Session(engine) as session:
            app.enqueue("mail", session=session)
            session.commit()
        ctx.transaction("within", lambda session: app.enqueue("mail", session=session).id)
        ctx.wait_for("go")

    app.enqueue("warm")

    assert resumed(app, drained(app, one_step(step))).status == "completed"
    assert len(app.runs(saga="mail")) == 2


class Mail(BaseModel):
    to: str
    id: UUID = Field(default_factory=uuid4)


class Trip(BaseModel):
    at: datetime
    id: UUID = Field(default_factory=uuid4)

    @field_validator("at")
    @classmethod
    def ahead(cls, at):
        assert at > datetime.now(UTC)
        return at


def test_an_input_with_a_fresh_default_or_a_validator_of_the_moment_is_the_same_input(app, clock):
    trip = one_step(lambda ctx: None, name="trip", saga={"input": Trip})
    soon = {"at": (datetime.now(UTC) + timedelta(seconds=30)).isoformat()}

    def step(ctx):
        ctx.spawn("child", trip, soon), app.start(trip, soon)
        ctx.wait_for("go", type=Trip)
        ctx.sleep("later", 60)

    run = drained(app, one_step(step))
    resumed(app, run, soon)
    clock.tick(61)
    app.drain()

    assert (run.status().status, len(app.runs(saga="trip"))) == ("completed", 2)


class Declined(Exception):
    def __init__(self, code, *, headers):
        super().__init__(f"declined with {code}")
        self.code, self.headers, self.response = code, headers, SimpleNamespace(status_code=402)


def test_an_error_that_the_step_caught_comes_again_without_the_call(app):
    calls = []

    def card():
        calls.append("card")
        raise Declined(51, headers={"Authorization": "hunter2"})

    def step(ctx):
        try:
            ctx.checkpoint("card", card)
        except Declined as error:
            reason = [error.code, error.response.status_code, str(error)]
            ctx.checkpoint("invoice", lambda: calls.append("invoice"))
        ctx.wait_for("go")
        return reason

    run = drained(app, one_step(step))

    assert resumed(app, run).steps["step"].result == [51, 402, "declined with 51"]
    assert calls == ["card", "invoice"]
    assert "hunter2" not in str([event.data for event in run.events()])


def test_a_conflict_that_the_step_caught_comes_again_with_its_fact(app):
    app.facts.put("seat", "ben", expected_version=0)

    def step(ctx):
        try:
            ctx.facts.put("seat", "me", expected_version=0)
        except Conflict as conflict:
            holder = conflict.current.value
        ctx.wait_for("go")
        return holder

    run = drained(app, one_step(step))
    app.facts.put("seat", "eva", expected_version=1)

    assert resumed(app, run).steps["step"].result == "ben"


@pytest.mark.parametrize("how", ["timeout", "wait_for"])
def test_a_checkpoint_that_asyncio_timed_out_is_not_made_again(app, how):
    calls = []

    async def slow():
        calls.append("slow")
        await asyncio.sleep(60)

    async def step(ctx):
        with suppress(TimeoutError):
            if how == "wait_for":
                await asyncio.wait_for(ctx.acheckpoint("slow", slow), 0.3)
            async with asyncio.timeout(0.3):
                await ctx.acheckpoint("slow", slow)
        await ctx.await_for("go")

    assert (resumed(app, drained(app, one_step(step))).status, calls) == ("completed", ["slow"])


@pytest.mark.parametrize("inside", [False, True])
def test_a_retry_leaves_out_what_reported_the_failure(app, inside):
    blip = failing_once()

    def step(ctx):
        try:
            ctx.checkpoint("work", blip) if inside else blip()
        except ConnectionError as error:
            ctx.checkpoint("alert", int)
            app.enqueue("mail", str(error))
            ctx.facts.put("state", "failed", expected_version=ctx.facts.get("state").version)
            raise
        ctx.checkpoint("ship", int)
        app.enqueue("mail", "shipped")
        ctx.facts.put("state", "shipped", expected_version=ctx.facts.get("state").version)

    assert drained(app, one_step(step, retry=AT_ONCE)).status().status == "completed"
    assert sorted(run.input for run in app.runs(saga="mail")) == ["blip", "shipped"]
    assert [fact.value for fact in app.facts.history("state")] == ["failed", "shipped"]


def test_a_retry_leaves_out_the_write_that_came_just_before_a_raise(app):
    busy = [True]

    def step(ctx):
        if busy and busy.pop():
            ctx.facts.update("rejections", lambda _: 1)
            raise RetryAfter(0)
        ctx.checkpoint("ship", int)

    assert drained(app, one_step(step)).status().status == "completed"


@pytest.mark.parametrize(
    ("first", "second", "shown"),
    [
        ("ctx.checkpoint('charge', effect)", "ctx.checkpoint('pay', effect)", ["'charge'", "'pay'"]),
        ("ctx.checkpoint('charge', effect)", "return", ["'charge'", "returns without it"]),
        ("pass", "ctx.transaction('new', lambda _: effect())", ["signal 'go'", "'new'"]),
        ("ctx.spawn('a', ECHO, 'one')", "ctx.spawn('a', ECHO, 'two')", ['"one"', '"two"']),
        ("ctx.spawn('a', ECHO)", "ctx.spawn('a', LISTENER)", ["echo", "listener"]),
        ("app.enqueue('mail', 40)", "app.enqueue('mail', 9000)", ["[40]", "[9000]"]),
        ("app.enqueue('mail', id='a')", "app.enqueue('mail', id='b')", ["as a", "as b"]),
        (
            "ctx.facts.put('k', 40, expected_version=0)",
            "ctx.facts.put('k', 9000, expected_version=0)",
            ["40", "9000"],
        ),
    ],
)
def test_a_pass_that_differs_stops_shows_both_sides_and_can_be_mended(make_app, first, second, shown):
    app, effects = make_app(ECHO, LISTENER), []

    def deploy(line):
        exec(f"def code(ctx):\n {line}\n ctx.wait_for('go')", names)

    names = {"app": app, "ECHO": ECHO, "LISTENER": LISTENER, "effect": lambda: effects.append(1)}
    deploy(first)
    run = drained(app, one_step(lambda ctx: names["code"](ctx)))
    before = len(effects), len(app.runs()), app.facts.get("k")
    deploy(second)

    status = resumed(app, run)
    assert (status.status, (len(effects), len(app.runs()), app.facts.get("k"))) == ("escalated", before)
    assert all(each in status.error.message for each in shown), status.error.message

    deploy(first)
    app.escalations()[0].resolve("retry", by="ana", reason="rolled back")
    app.drain()
    assert (run.status().status, len(effects)) == ("completed", before[0])


def test_a_renamed_checkpoint_beside_others_stops_too(app, monkeypatch):
    monkeypatch.setattr("orchestrator.worker.context.calls._OTHER_FLOW_CATCH_UP_S", 0.1)
    names, effects = ["a", "b"], []

    async def step(ctx):
        calls = (ctx.acheckpoint(name, lambda: effects.append(1)) for name in names)
        await asyncio.gather(*calls, return_exceptions=True)
        await ctx.await_for("go")

    run = drained(app, one_step(step))
    names[0] = "c"

    assert (resumed(app, run).status, effects) == ("escalated", [1, 1])


@pytest.mark.parametrize("asks", ["attempt", "checkpoints"])
def test_a_step_that_asks_where_it_stands_may_go_another_way(app, asks):
    blip = failing_once()

    def step(ctx):
        is_first = ctx.attempt == 1 if asks == "attempt" else "large" not in ctx.checkpoints
        model = (
            ctx.checkpoint("large", lambda: "large") if is_first else ctx.checkpoint("small", lambda: "small")
        )
        blip()
        return model

    assert drained(app, one_step(step, retry=AT_ONCE)).result(0) == "small"


def billing(blips, charged, **options):
    def charge(month):
        if month in blips:
            blips.remove(month)
            raise ConnectionError
        charged.append(month)

    def bill(ctx):
        for month in range(1, 13):
            ctx.checkpoint(f"charge {month}", lambda month=month: charge(month))
            ctx.sleep(f"month {month}", 0)

    return one_step(bill, **options)


@pytest.mark.parametrize(
    ("blips", "attempts", "months"), [([2, 2, 5, 5, 9, 9], 3, 12), ([2, 5, 5, 5], 3, 4), ([2], 1, 1)]
)
def test_attempts_count_since_the_last_progress(app, blips, attempts, months):
    charged = []
    run = drained(app, billing(list(blips), charged, retry=Retry(attempts, initial_delay=0)))

    assert charged == list(range(1, months + 1))
    assert agrees_with_its_log(run).status == ("completed" if months == 12 else "compensated")


def test_a_new_name_in_each_attempt_is_no_progress(app):
    def step(ctx):
        ctx.checkpoint(f"note {ctx.attempt}", int)
        raise ConnectionError

    assert drained(app, one_step(step, retry=AT_ONCE)).status().steps["step"].attempts == 3


def test_retry_after_no_time_backs_off(app, clock):
    calls = count()

    def step(ctx):
        next(calls)
        raise RetryAfter("0")

    run = drained(app, one_step(step))
    for _ in range(4):
        clock.tick(1)
        app.drain()

    delays = [event.data["delay"] for event in run.events() if event.type == "TaskDeferred"]
    assert delays == [0, 0, 0, 0.08, 0.16, 0.32, 0.64, 1.28]


def test_a_wait_that_has_ended_ignores_its_arguments_and_a_past_time_is_no_error(app, clock):
    due, durations = datetime.now(UTC) + timedelta(hours=1), iter([0, "no longer a duration"] * 2)

    def step(ctx):
        ctx.sleep("slot", due - datetime.now(UTC))
        ctx.sleep("past", timedelta(days=-1))
        with pytest.raises(TimeoutError):
            ctx.wait_for("late", timeout=-5)
        ctx.sleep("odd", next(durations))

    run = drained(app, one_step(step))
    clock.tick(3_700)
    app.drain()

    assert run.status().status == "completed"


@pytest.mark.parametrize("nested", [False, True])
def test_work_beside_a_wait_in_a_task_group_happens_once(app, nested):
    sent = []

    async def step(ctx):
        began = asyncio.Event()

        async def email():
            sent.append("began"), began.set()
            await asyncio.sleep(0.1)
            sent.append("sent")

        async def tools():
            await ctx.acheckpoint("email", email)
            await ctx.acheckpoint("next", lambda: sent.append("next"))

        async def approval():
            await (began.wait() if not sent else asyncio.sleep(0.05))
            await ctx.await_for("go")

        async with asyncio.TaskGroup() as group:
            group.create_task(tools())
            group.create_task(ctx.acheckpoint("ask", approval) if nested else approval())

    assert resumed(app, drained(app, one_step(step))).status == "completed"
    assert sent == ["began", "sent", "next"]


async def under_timeout(ctx):
    async with asyncio.timeout(60):
        await ctx.await_for("yes")


async def under_wait_for(ctx):
    await asyncio.wait_for(ctx.await_for("yes"), 60)


@pytest.mark.parametrize("step", [under_timeout, under_wait_for])
def test_a_wait_that_could_not_work_is_refused(app, step):
    status = drained(app, one_step(step)).status()

    assert (status.status, status.steps["step"].attempts) == ("compensated", 1)
    assert "timeout=" in status.error.message


def test_a_wait_after_an_asyncio_timeout_or_with_its_own_is_fine(app):
    async def step(ctx):
        async with asyncio.timeout(60) as limit:
            await ctx.asleep("own", 0)
        return [await ctx.await_for("go"), limit.expired()]

    assert resumed(app, drained(app, one_step(lambda ctx: step(ctx))), 7).steps["step"].result == [7, False]


@pytest.mark.parametrize(
    "call",
    [
        lambda ctx, app, effect: ctx.checkpoint("next", effect),
        lambda ctx, app, effect: asyncio.run(ctx.acheckpoint("next", effect)),
        lambda ctx, app, effect: ctx.transaction("next", lambda db: [effect(), db.scalar(text("SELECT 1"))]),
        lambda ctx, app, effect: ctx.facts.put("k", 1, expected_version=0),
        lambda ctx, app, effect: ctx.markers.claim("k", "me"),
        lambda ctx, app, effect: ctx.decisions.auction("a", timeout=60),
        lambda ctx, app, effect: ctx.spawn("next", ECHO),
        lambda ctx, app, effect: app.enqueue("mail"),
    ],
)
def test_nothing_new_begins_after_a_cancel(make_app, call):
    app, operator, effects, refusals = make_app(ECHO), make_app(), [], []

    def step(ctx):
        def cancel():
            canceller = threading.Thread(target=operator.get(ctx.run_id).cancel)
            canceller.start(), canceller.join()
            return "kept"

        ctx.checkpoint("begun", cancel)
        try:
            call(ctx, app, lambda: effects.append(1))
        except LeaseLost as error:
            refusals.append(str(error))

    saga, seen = Saga("saga"), []
    saga.step(step).compensate(lambda ctx, _: seen.append(dict(ctx.checkpoints)))

    assert drained(app, saga).status().status == "cancelled"
    assert (effects, len(refusals), seen) == ([], 1, [{"begun": "kept"}])
    assert (len(app.runs()), app.facts.count(), app.markers.count(), app.decisions.list()) == (1, 0, 0, [])


@pytest.mark.parametrize("rival_takes_it", [False, True])
def test_a_retry_claims_again_the_marker_that_its_failure_released(app, rival_takes_it):
    blip = failing_once()

    def step(ctx):
        if ctx.markers.claim("job", "me").winner != "me":
            return "not mine"
        try:
            if rival_takes_it:
                app.markers.claim("job", "ben")
            else:
                ctx.checkpoint("begun", int)
            blip()
            return ctx.markers.get("job").winner
        finally:
            ctx.markers.release("job", "me")

    run = drained(app, one_step(step, retry=AT_ONCE))

    assert run.result(0) == ("not mine" if rival_takes_it else "me")
    assert [claim.agent for claim in app.markers.get("job").claims] == ["ben"] * rival_takes_it


def test_a_loop_that_met_a_conflict_writes_once(app):
    app.facts.put("n", 0, expected_version=0)
    blip, rivals = failing_once(), [10]

    def step(ctx):
        while True:
            fact = ctx.facts.get("n")
            if rivals:
                app.facts.put("n", rivals.pop(), expected_version=1)
            with suppress(Conflict):
                ctx.facts.put("n", fact.value + 1, expected_version=fact.version)
                break
        blip()
        ctx.wait_for("go")

    assert resumed(app, drained(app, one_step(step, retry=AT_ONCE))).status == "completed"
    assert app.facts.get("n").value == 11


def test_a_retry_does_not_make_a_call_whose_fallback_is_done(app):
    paid, declined, blip = [], failing_once(), failing_once()

    def step(ctx):
        try:
            ctx.checkpoint("card", lambda: declined() or paid.append("card"))
        except ConnectionError:
            ctx.checkpoint("wallet", lambda: paid.append("wallet"))
        blip()

    assert (drained(app, one_step(step, retry=AT_ONCE)).status().status, paid) == ("completed", ["wallet"])


def test_what_a_handler_wrote_does_not_take_the_place_of_a_later_write(app):
    blips = [failing_once(), failing_once()]

    def step(ctx):
        for month, blip in enumerate(blips):
            try:
                ctx.checkpoint(f"charge {month}", blip)
            except ConnectionError:
                ctx.facts.update("account", lambda entries: [*(entries or ()), "failed"])
                app.enqueue("mail", "delayed")
                raise
            ctx.facts.update("account", lambda entries: [*entries, "paid"])

    drained(app, one_step(step, retry=AT_ONCE))

    assert (app.facts.get("account").value, len(app.runs(saga="mail"))) == (["failed", "paid"] * 2, 2)


def test_a_step_may_report_that_it_is_pending_and_then_that_it_is_done(app):
    states = ["done", "pending", "pending"]

    def step(ctx):
        state = states[-1] if len(states) == 1 else states.pop()
        ctx.facts.put("state", state, expected_version=ctx.facts.get("state").version)
        app.enqueue("mail", state)
        if state == "pending":
            raise RetryAfter(0)
        ctx.wait_for("go")

    assert resumed(app, drained(app, one_step(step))).status == "completed"
    assert [fact.value for fact in app.facts.history("state")] == ["pending", "done"]
    assert [run.input for run in app.runs(saga="mail")] == ["done", "pending"]


def test_tools_side_by_side_keep_their_own_answers_in_any_order(app):
    app.facts.put_many({"stock": 100, "tickets": 0}, expect={"stock": 0, "tickets": 0})
    seen, blip = [], failing_once()

    async def step(ctx):
        # The first to come differs from pass to pass.
        turns, first = asyncio.Event(), ["ana", "ben"][len(seen) % 2]
        seen.append({})

        async def tool(name, count):
            if name != first:
                await turns.wait()
                blip()
            ticket = await ctx.facts.aupdate("tickets", lambda last: last + 1)
            await ctx.facts.aupdate("stock", lambda stock: stock - count)
            await app.aenqueue("mail", name)
            seen[-1][name] = ticket.value
            turns.set()

        await asyncio.gather(tool("ana", 1), tool("ben", 5))
        await ctx.await_for("go")

    assert resumed(app, drained(app, one_step(step, retry=AT_ONCE))).status == "completed"
    assert (app.facts.get("stock").value, app.facts.get("tickets").value) == (94, 2)
    assert (seen[1], len(app.runs(saga="mail"))) == (seen[2], 2)


def test_a_pool_inside_a_checkpoint_takes_no_later_write_for_its_own(app):
    def step(ctx):
        def count(_):
            return ctx.facts.update("n", lambda n: (n or 0) + 1).value

        with ThreadPoolExecutor(2) as pool:
            ctx.checkpoint("pool", lambda: len(list(pool.map(count, range(3)))))
        ctx.wait_for("go")
        ctx.facts.update("n", lambda n: n + 100)

    resumed(app, drained(app, one_step(step)))

    assert app.facts.get("n").value == 103


class Short(Exception):
    def __init__(self, amount):
        self.amount, self.tokens_used, self.socket = amount, 7, threading.Lock()

    def __str__(self):
        return f"short, and locked: {self.socket.locked()}"


def invalid():
    try:
        Trip(at="soon")
    except ValidationError as error:
        return error


@pytest.mark.parametrize(
    ("error", "look"),
    [
        (Short(Decimal("9.99")), lambda error: (error.amount, error.tokens_used, str(error))),
        (CalledProcessError(3, "ls", stderr=b"\xff"), lambda error: (error.returncode, error.stderr)),
        (FileNotFoundError(2, "gone", "a.txt"), lambda error: (error.errno, error.filename, str(error))),
        (ExceptionGroup("all", [KeyError("k")]), repr),
        (invalid(), lambda error: [(each["loc"], each["msg"]) for each in error.errors()]),
    ],
    ids=["own", "process", "file", "group", "pydantic"],
)
def test_a_caught_error_keeps_what_handlers_look_at(app, error, look):
    seen, calls = [], []

    def fail():
        calls.append(1)
        raise error

    def step(ctx):
        try:
            ctx.checkpoint("call", fail)
        except type(error) as caught:
            seen.append(look(caught))
        ctx.wait_for("go")

    assert resumed(app, drained(app, one_step(step))).status == "completed"
    assert (seen, calls) == ([look(error)] * 2, [1])


def test_a_handler_that_needs_more_of_its_error_escalates_without_the_call(app):
    calls = []

    def fail():
        calls.append(1)
        raise Short(1)

    def step(ctx):
        try:
            ctx.checkpoint("call", fail)
        except Short as error:
            error.socket.locked()
        ctx.wait_for("go")

    status = resumed(app, drained(app, one_step(step, retry=AT_ONCE)))

    assert (status.status, calls, "'socket'" in status.error.message) == ("escalated", [1], True)


def test_models_with_fresh_defaults_serve_as_the_inputs_of_children_and_tasks(app):
    mail = one_step(lambda ctx: ctx.input.to, name="mail", saga={"input": Mail})
    blip = failing_once()

    def step(ctx):
        app.enqueue("task", Mail(to="ben"))
        blip()
        return ctx.call("child", mail, Mail(to="ana"))

    assert drained(app, one_step(step, retry=AT_ONCE)).result(0) == "ana"
    assert [run.input["to"] for run in app.runs(saga="task")] == ["ben"]


def test_a_put_that_format_1_made_before_a_wait_is_not_made_again(app):
    def step(ctx):
        if not app.facts.get("stock").version:
            # As format 1 stored it: by the digest of all that it said, and without the read.
            app.facts.put("stock", 9, expected_version=0)
            ctx.checkpoint("put " + "0" * 32, lambda: {"stock": 1})
        else:
            stock = ctx.facts.get("stock")
            ctx.facts.put("stock", stock.value - 1, expected_version=stock.version)
        assert "other" not in ctx.checkpoints
        ctx.wait_for("go")
        ctx.facts.put("stock", 100, expected_version=1)

    assert resumed(app, drained(app, one_step(step))).status == "completed"
    assert [fact.value for fact in app.facts.history("stock")] == [9, 100]


@pytest.mark.parametrize("failing", [["a"], ["a", "b"], ["after", "plain"]])
def test_a_finally_block_writes_and_starts_once(app, failing):
    left = list(failing)

    def blip(where):
        if left and left[0] == where:
            raise ConnectionError(left.pop(0))

    def step(ctx):
        ctx.facts.update("busy", lambda busy: (busy or 0) + 1)
        running = ctx.facts.put("state", "running", expected_version=0)
        try:
            blip("plain")
            for name in "ab":
                ctx.checkpoint(name, lambda name=name: blip(name))
        except ConnectionError:
            ctx.facts.put("state", "failed", expected_version=ctx.facts.get("state").version)
            raise
        finally:
            ctx.facts.update("busy", lambda busy: busy - 1)
            app.enqueue("report")
        blip("after")
        ctx.facts.put("state", "done", expected_version=running.version)

    assert drained(app, one_step(step, retry=AT_ONCE)).status().status == "completed"
    assert ([fact.value for fact in app.facts.list()], len(app.runs(saga="report"))) == ([0, "done"], 1)


def test_an_update_whose_code_was_mended_is_not_made_again(app):
    updates, blip = [lambda n: (n or 0) + 10, lambda total: 10 + int(total or 0)], failing_once()

    def step(ctx):
        ctx.facts.update("balance", updates.pop(0))
        blip()

    drained(app, one_step(step, retry=AT_ONCE))

    assert app.facts.get("balance").value == 10


def test_a_start_with_a_random_input_escalates_in_a_retry(app):
    def step(ctx):
        app.enqueue("mail", str(uuid4()))
        raise ConnectionError

    run = drained(app, one_step(step, retry=AT_ONCE))

    assert (run.status().status, len(app.runs(saga="mail"))) == ("escalated", 1)


def test_a_wrapper_that_counts_errors_does_not_keep_the_reads_before_them(app):
    def step(ctx):
        try:
            if not ctx.facts.get("ready").value:
                app.facts.update("ready", lambda _: True)
                raise ConnectionError
        except Exception:
            ctx.facts.update("errors", lambda errors: (errors or 0) + 1)
            raise

    assert drained(app, one_step(step, retry=AT_ONCE)).status().status == "completed"


def test_a_step_that_collects_failures_and_then_raises_tries_those_calls_again(app):
    sent, blip = [], failing_once()

    def step(ctx):
        failed = []
        for name in "abc":
            try:
                ctx.checkpoint(name, lambda name=name: (name == "b" and blip()) or sent.append(name))
            except ConnectionError:
                failed.append(name)
        if failed:
            raise RuntimeError(failed)

    assert (drained(app, one_step(step, retry=AT_ONCE)).status().status, sent) == ("completed", [*"acb"])


def test_a_step_that_waited_for_a_marker_and_failed_claims_it_again(app):
    app.markers.claim("lock", "ben")
    blip = failing_once()

    def step(ctx):
        for turn in count():
            if ctx.markers.claim("lock", "me").winner == "me":
                break
            ctx.checkpoint(f"nudge {turn}", lambda: app.markers.release("lock", "ben").winner)
            ctx.sleep(f"turn {turn}", 0)
        try:
            ctx.checkpoint("work", blip)
        finally:
            ctx.markers.release("lock", "me")

    assert drained(app, one_step(step, retry=AT_ONCE)).status().status == "completed"
    assert app.markers.get("lock").winner is None


def test_tasks_that_share_a_dict_or_are_given_lists_update_once_each(app):
    blips = {"late": failing_once(), "end": failing_once()}

    async def step(ctx):
        prices, is_first_done = {}, asyncio.Event()

        async def price(sku, cents):
            prices[sku] = cents
            prices[str(uuid4())] = 0
            await ctx.facts.aupdate("priced", lambda total: (total or 0) + prices[sku])

        async def load(rows):
            if rows == [1, 2] and not (await app.facts.aget("loaded")).value:
                await is_first_done.wait()
            if rows == [1, 2]:
                blips["late"]()
            else:
                await asyncio.sleep(0.1)
            await ctx.facts.aupdate("loaded", lambda total: (total or 0) + sum(rows))
            is_first_done.set()

        await asyncio.gather(price("a", 1), price("b", 100), load([1, 2]), load([100, 200]))
        blips["end"]()

    assert drained(app, one_step(step, retry=Retry(5, initial_delay=0))).status().status == "completed"
    assert [fact.value for fact in app.facts.list()] == [303, 101]


def test_an_update_in_a_handler_that_goes_on_to_wait_is_made_once(app):
    def step(ctx):
        try:
            ctx.wait_for("reply", timeout=0)
        except TimeoutError:
            note = str(uuid4())
            ctx.facts.update("notes", lambda notes: [*(notes or ()), note])
            ctx.wait_for("go")

    assert resumed(app, drained(app, one_step(step))).status == "completed"
    assert len(app.facts.get("notes").value) == 1


def test_a_pass_that_fails_on_its_way_back_to_a_wait_forgets_nothing(app):
    calls, passes = [], count()

    def step(ctx):
        with suppress(ZeroDivisionError):
            ctx.checkpoint("call", lambda: calls.append(1) or 1 / 0)
        ctx.markers.claim("job", "me"), ctx.markers.release("job", "me")
        if next(passes) == 1:
            raise ConnectionError
        ctx.wait_for("go")

    assert resumed(app, drained(app, one_step(step, retry=AT_ONCE))).status == "completed"
    assert (calls, len(app.events(type="MarkerClaimed"))) == ([1], 1)


def test_a_caught_error_of_this_package_is_stored_without_its_module(app):
    caught = []

    def step(ctx):
        try:
            ctx.checkpoint("peek", lambda: app.facts.wait("absent", timeout=0.01))
        except TimeoutError as error:
            caught.append(type(error))
        ctx.wait_for("go")

    run = app.run(one_step(step))
    run.signal("go")
    app.drain()

    assert run.status().status == "completed"
    assert caught == [WaitTimeout, WaitTimeout]
    assert "orchestrator:WaitTimeout" in str(run.events())
