"""Checkpoints, transactions, emitted events, progress, hooks and middleware."""

import asyncio
import threading
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from decimal import Decimal

import pytest
from sqlalchemy import text
from sqlalchemy.orm import registry
from sqlmodel import Field, SQLModel

from orchestrator import LeaseLost, Permanent, Retry, Saga
from tests.helpers import agrees_with_its_log, declined, drained, eventually, one_step, types

AT_ONCE = Retry(initial_delay=0)


@pytest.fixture
def ledger(app, sql, url):
    """A user's table, by a name that a step's session finds too."""
    app.runs()
    sql("CREATE TABLE ledger (amount INTEGER)")
    return f"{url.partition('?schema=')[2]}.ledger".lstrip(".")


def test_a_task_that_moves_carries_its_checkpoints(make_app, clock):
    calls, stuck, release, refusals = [], threading.Event(), threading.Event(), []

    def agent(ctx):
        def ask(turn):
            calls.append((ctx.worker, turn))
            if (ctx.worker, turn) == ("first", 2):
                stuck.set()
                release.wait(60)
            return f"{ctx.worker} {turn}"

        try:
            return [ctx.checkpoint(f"turn {turn}", lambda turn=turn: ask(turn)) for turn in range(4)]
        except LeaseLost:
            refusals.append(ctx.cancelled)
            raise

    saga = one_step(agent, retry=AT_ONCE, timeout=10)
    first, second = make_app(saga), make_app(saga)
    run = first.start(saga)
    with first.worker(name="first") as worker:
        assert stuck.wait(60)
        worker.stop()
        clock.tick(10)
        second.work(name="second", until_idle=True)
        release.set()
        eventually(lambda: refusals)

    assert run.result(0) == ["first 0", "first 1", "second 2", "second 3"]
    assert (len(calls), refusals) == (5, [True])


def test_a_checkpoint_is_the_stored_value_by_its_type_or_annotation(app):
    seen = []

    def price() -> Decimal:
        return Decimal("1.10")

    async def later():
        return (1, 2)

    async def step(ctx):
        seen.append(
            [
                await ctx.acheckpoint("price", price),
                await ctx.acheckpoint("pair", later, type=tuple[int, int]),
            ]
        )
        return 1 // (ctx.attempt - 1)

    drained(app, one_step(step, retry=AT_ONCE))

    assert seen == [[Decimal("1.10"), (1, 2)]] * 2


def test_checkpoints_beside_a_wait_are_stored_before_the_claim_is_given_up(app):
    calls = []

    async def slow():
        calls.append(await asyncio.sleep(0.1, "model"))

    async def step(ctx):
        await asyncio.gather(ctx.acheckpoint("slow", slow), ctx.asleep("pause", 0))

    assert app.run(one_step(step)).status().status == "completed"
    assert calls == ["model"]


@pytest.mark.parametrize("backend", ["sqlite"])
@pytest.mark.parametrize(
    ("step", "said"),
    [
        (lambda ctx: [ctx.checkpoint("a", int), ctx.checkpoint("a", int)], "'a' twice"),
        (lambda ctx: ctx.checkpoint("a", lambda: float("nan")), "checkpoint 'a'"),
        (lambda ctx: ctx.checkpoint("a", lambda: asyncio.sleep(0)), "acheckpoint"),
        (lambda ctx: ctx.checkpoint("", int), "is empty"),
        (lambda ctx: ctx.transaction("a", lambda session: ctx.checkpoint("b", int)), "inside a transaction"),
        (lambda ctx: ctx.sleep("a", "soon"), "duration of sleep"),
        (lambda ctx: ctx.gather(["id"]), "not a handle"),
        (lambda ctx: ctx.first([]), "at least one"),
        (lambda ctx: ctx.spawn("a", "sega"), "Did you mean 'saga'"),
        (lambda ctx: ctx.emit("RunEnded", {}), "engine's own"),
        (lambda ctx: ctx.emit("Shipped", 3), "dict or a model"),
        (lambda ctx: ctx.progress("half"), "finite numbers"),
    ],
)
def test_a_misuse_is_named_and_not_retried(app, step, said):
    status = drained(app, one_step(step)).status()

    assert status.status == "compensated"
    assert said in status.error.message


def test_a_name_is_free_again_after_its_function_failed(app):
    def step(ctx):
        with suppress(ZeroDivisionError):
            ctx.checkpoint("a", lambda: 1 / 0)
        return ctx.checkpoint("a", lambda: 2)

    assert drained(app, one_step(step)).result(0) == 2


def test_a_compensation_has_names_of_its_own_and_reads_those_of_its_step(app):
    saga, seen = Saga("saga"), []
    book = saga.step(lambda ctx: ctx.checkpoint("booking", lambda: "B1") and declined(ctx), name="book")

    @book.compensate
    def unbook(ctx, result):
        seen.extend([result, ctx.checkpoint("booking", lambda: "unbooked"), dict(ctx.checkpoints)])

    drained(app, saga)

    assert seen == [None, "unbooked", {"booking": "B1"}]


def test_a_fallback_makes_its_own_checkpoint_of_the_same_name(app):
    def ask(ctx, model):
        return ctx.checkpoint("answer", lambda: model)

    saga = one_step(
        lambda ctx: ask(ctx, "large") and declined(ctx), on_failure=lambda ctx, error: ask(ctx, "small")
    )

    assert drained(app, saga).result(0) == "small"


@pytest.mark.parametrize("backend", ["sqlite"])
def test_a_transaction_gives_a_new_row_with_its_key_and_nothing_for_a_bare_write(app, engine):
    class Base(SQLModel, registry=registry()):
        pass

    class Row(Base, table=True):
        id: int | None = Field(default=None, primary_key=True)

    def add(session) -> Row:
        session.add(row := Row())
        return row

    def step(ctx):
        return [
            ctx.transaction("add", add).id,
            ctx.transaction("clear", lambda s: s.execute(text("DELETE FROM row"))),
        ]

    Base.metadata.create_all(engine)

    assert drained(app, one_step(step)).result(0) == [1, None]


def test_a_transaction_commits_once_with_its_checkpoint_or_not_at_all(app, sql, ledger):
    def pay(ctx):
        def write(session):
            session.execute(text(f"INSERT INTO {ledger} VALUES ({ctx.attempt})"))
            session.commit()
            ctx.emit("Paid", {"attempt": ctx.attempt})
            return 6 // (ctx.attempt - 1)

        return ctx.transaction("pay", write) // (ctx.attempt - 2)

    run = drained(app, one_step(pay, retry=AT_ONCE))

    assert (run.result(0), sql("SELECT * FROM ledger")) == (6, [(2,)])
    assert [event.data for event in run.events() if event.type == "Paid"] == [{"attempt": 2}]


def test_a_lost_claims_transaction_is_rolled_back(app, sql, ledger, clock):
    def pay(ctx):
        clock.tick(10 if ctx.attempt == 1 else 0)
        ctx.transaction(
            "pay", lambda s: s.execute(text(f"INSERT INTO {ledger} VALUES ({ctx.attempt})")).rowcount
        )

    run = app.run(one_step(pay, retry=AT_ONCE, timeout=5))

    assert (run.status().status, sql("SELECT * FROM ledger")) == ("completed", [(2,)])


def test_many_transactions_of_one_run_on_two_workers_each_commit_once(make_app, sql, ledger):
    async def pay(ctx):
        await ctx.atransaction(
            "pay", lambda s: s.execute(text(f"INSERT INTO {ledger} VALUES ({ctx.item})")).rowcount
        )

    saga = one_step(pay, each=lambda ctx: range(40), retry=Retry(max_attempts=1))
    with make_app(saga).worker(concurrency=4), make_app(saga).worker(concurrency=4):
        status = make_app().start(saga).wait(60)

    assert status.error is None
    assert sorted(sql("SELECT * FROM ledger")) == [(item,) for item in range(40)]


def test_emitted_events_are_committed_with_the_result_and_only_then(app):
    def step(ctx):
        ctx.emit("Began", {"attempt": ctx.attempt})
        ctx.checkpoint("inner", lambda: ctx.emit("Inner"))
        ctx.sleep("pause", 0)
        return 1 // (ctx.attempt - 1)

    run = drained(app, one_step(step, retry=AT_ONCE))

    assert types(run)[-4:] == ["TaskCompleted", "Began", "Inner", "RunEnded"]
    assert [(e.type, e.data) for e in app.events() if e.emitted] == [("Began", {"attempt": 2}), ("Inner", {})]


def test_progress_shows_while_a_step_runs_and_is_no_event(app):
    seen = threading.Event()

    def step(ctx):
        for done in range(1, 501):
            ctx.progress(done, 1_000)
        seen.wait(60)

    with app.worker():
        run = app.start(one_step(step))
        eventually(lambda: run.status().steps["step"].progress == (500, 1_000))
        seen.set()
        assert run.wait(60).steps["step"].progress is None

    assert len(run.events()) == 5


def test_hooks_are_durable_tasks_that_get_the_status_of_their_moment(make_app):
    def declare(told):
        saga = one_step(declined, on_failure="escalate")

        @saga.on_escalation
        async def page(ctx, status):
            told.append((status.status, status.error.message))

        @saga.on_end(retry=AT_ONCE)
        def tell(ctx, status):
            told.append((status.status, ctx.result("step"), 1 // (ctx.attempt - 1)))

        return saga

    hookless, told = make_app(one_step(declined, on_failure="escalate")), []
    run = make_app().start(declare([]))
    hookless.drain()
    hookless.escalations()[0].resolve("complete", by="ana", reason="done", result=7)
    assert (run.status().status, "hook 'on_escalation'" in run.status().waiting_for) == ("completed", True)

    make_app(declare(told)).drain()

    assert told == [("escalated", "declined"), ("completed", 7, 1)]
    assert list(agrees_with_its_log(run).steps) == ["step"]


def test_a_failed_hook_goes_to_the_inbox_and_leaves_the_outcome_alone(app):
    saga = one_step(lambda ctx: 1)
    saga.on_end(lambda ctx, status: declined(ctx))

    run = app.run(saga)

    [escalation] = app.escalations()
    assert (run.result(0), escalation.report["actions"]) == (1, ["retry", "complete", "skip"])
    escalation.resolve("skip", by="ana", reason="not needed")
    assert (app.escalations(), run.status().status) == ([], "completed")


@pytest.mark.parametrize("backend", ["sqlite"])
def test_middleware_is_around_every_attempt_and_cannot_swallow_a_failure(make_app):
    seen, tenant = [], ContextVar("tenant")

    @contextmanager
    def outer(ctx):
        tenant.set(ctx.labels["tenant"])
        seen.append(f"{ctx.role} {ctx.step}")
        with suppress(Permanent):
            yield

    @asynccontextmanager
    async def inner(ctx):
        token = tenant.set(tenant.get().upper())
        try:
            yield
        except Permanent as error:
            seen.append(str(error))
            raise
        finally:
            tenant.reset(token)

    async def second(ctx):
        raise Permanent(tenant.get())

    saga = Saga("saga")
    saga.step(lambda ctx: tenant.get(), name="first").compensate(lambda ctx, result: declined(ctx))
    saga.step(second)

    run = drained(make_app(middleware=[outer, inner]), saga, labels={"tenant": "alder"})

    assert seen == ["do first", "do second", "ALDER", "undo first", "declined"]
    assert (run.status().status, run.status().steps["first"].result) == ("escalated", "ALDER")
