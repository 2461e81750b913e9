"""The server stops answering, and closes no connection. Whatever is not over by `PATIENCE_S` hangs."""

import logging
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from sqlalchemy import create_engine, make_url, text
from sqlalchemy.ext.asyncio import create_async_engine

from orchestrator import Orchestrator, Retry, StoreError, View
from orchestrator.scheduling import worker_transactions
from orchestrator.scheduling import worker_transactions as poll
from orchestrator.store.postgres import pipeline
from tests.helpers import PATIENCE_S, eventually, saga_of, types, write
from tests.http.servers import served
from tests.servers.hangs import Relay, frozen

saga = saga_of(lambda ctx: "done")


@pytest.fixture
def relay(request, backend):
    with closing(Relay(request.getfixturevalue(backend))) as relay:
        yield relay


@pytest.fixture
def app(relay, url):
    with Orchestrator(relay.reroute(url) + "&application_name=silenced&connect_timeout=2") as app:
        yield app


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(pipeline, "ANSWER_S", 1.5)


@pytest.fixture(params=["silent link", "frozen backends"])
def hang(request, relay, postgres):
    with ExitStack() as stack:
        if request.param == "silent link":
            yield relay.silence
        else:
            yield lambda: stack.enter_context(frozen(postgres.backends("application_name = 'silenced'")))


def soon(call, *arguments, **options):
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(call, *arguments, **options).result(PATIENCE_S)
    finally:
        pool.shutdown(wait=False)


def test_a_worker_and_its_callers_go_on_with_new_connections(app, hang, quick, caplog):
    running, finish = threading.Event(), threading.Event()
    slow = saga_of(lambda ctx: running.set() or finish.wait(PATIENCE_S), name="slow", retry=Retry(1))
    first = app.start(slow)
    with app.worker(), caplog.at_level(logging.WARNING):
        assert running.wait(PATIENCE_S)
        first.status()
        hang()
        finish.set()

        assert soon(lambda: app.start(saga).result()) == "done"
        assert soon(first.result) is True
    assert types(first).count("TaskClaimed") == 1
    assert "has not answered" in caplog.text


@pytest.mark.parametrize("backend", ["pgbouncer"])
def test_a_silent_link_to_a_pooler_is_replaced(app, relay, quick):
    app.start(saga).status()
    relay.silence()

    assert soon(app.run, saga).result() == "done"


def test_every_timeout_holds_though_the_server_gets_for_ever_to_answer(app, url, relay, monkeypatch):
    app.enqueue("task", id="open").status()
    vote = app.decisions.vote("vote", voters=["ana"], timeout=3_600, default="no")
    with Orchestrator(url, views=[View("idle")]) as other:
        other.view("idle").catch_up()
    run, view = app.get("open"), app.view("idle")
    waits = [
        run.wait,
        run.result,
        vote.wait,
        lambda timeout: app.facts.wait("never", timeout=timeout),
        lambda timeout: view.wait(timeout=timeout),
    ]
    monkeypatch.setattr(pipeline, "ANSWER_S", 3_600)
    with relay.down(), ThreadPoolExecutor(len(waits)) as pool:
        errors = [each.exception(PATIENCE_S) for each in [pool.submit(wait, 0.2) for wait in waits]]
    # The thread that watches for ended runs has no timeout of its own, so its read may still be waiting.
    relay.cut()

    assert all(isinstance(each, TimeoutError) and "database" in str(each) for each in errors), errors
    assert run.status().status == "running"


def test_a_call_behind_a_silent_one_gets_a_connection_once_one_can_be_opened(app, relay, monkeypatch):
    monkeypatch.setattr("orchestrator.store.postgres.pool._GROW_AGAIN_S", 0.2)
    monkeypatch.setattr(pipeline, "ANSWER_S", 3_600)
    app.runs()
    with ThreadPoolExecutor(2) as pool:
        try:
            with relay.down():
                pool.submit(app.runs)
                eventually(lambda: relay.dropped >= 1)
                behind = pool.submit(app.runs)
                # The pool's first try at another connection gets no answer.
                eventually(lambda: relay.dropped >= 2)

            assert behind.result(PATIENCE_S) == []
        finally:
            relay.cut()


def test_calls_that_queue_for_a_server_that_never_answers_are_told_together(app, relay, quick, monkeypatch):
    monkeypatch.setattr("orchestrator.store.postgres.reconnect.RECONNECT_S", 0.2)
    app.runs()
    with relay.down(), ThreadPoolExecutor(100) as pool:
        errors = [each.exception(PATIENCE_S) for each in [pool.submit(app.runs) for _ in range(100)]]

    assert all(isinstance(each, StoreError) for each in errors)
    assert app.runs() == []


def test_a_query_that_is_only_slow_gets_the_time_that_it_needs(app, sql, postgres, monkeypatch):
    app.runs()
    sql(
        "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN PERFORM pg_sleep(2); RETURN NULL; END'"
    )
    sql("CREATE TRIGGER slow BEFORE INSERT ON orchestrator_runs EXECUTE FUNCTION slow()")
    monkeypatch.setattr(pipeline, "ANSWER_S", 0.7)
    monkeypatch.setattr("orchestrator.store.postgres.reconnect.RECONNECT_S", 0.2)

    assert types(soon(app.start, saga)) == ["RunStarted", "TaskEnqueued"]


def test_health_is_bad_while_the_server_is_silent_and_good_after(app, hang):
    with served(app) as http:
        assert http.get(f"{http.root}/healthz").status_code == 200
        hang()

        assert http.get(f"{http.root}/healthz").status_code == 503
        eventually(lambda: http.get(f"{http.root}/healthz").status_code == 200)


def test_an_idle_worker_listens_again(app, relay, make_app, no_polling, quick, monkeypatch):
    monkeypatch.setattr("orchestrator.store.postgres.listener._CHECK_S", 0.3)
    app.run(saga)
    with app.worker(lease=3_600):
        assert make_app().start(saga).result(PATIENCE_S) == "done"
        relay.silence()

        assert make_app().start(saga).result(PATIENCE_S) == "done"


def test_sigterm_stops_a_worker_whose_server_never_answers(relay, url, spawn, make_app):
    write("shop.py", "from orchestrator import Saga\nsaga = Saga('saga')\nsaga.step(lambda ctx: 1, name='a')")
    worker = spawn(
        "-m", "orchestrator", "worker", "shop.py", "--db", relay.reroute(url) + "&connect_timeout=2"
    )
    eventually(make_app().workers)
    with relay.down():
        eventually(lambda: relay.dropped)
        worker.send_signal(signal.SIGTERM)

        assert worker.wait(PATIENCE_S) is not None


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_a_steps_own_transaction_is_given_up_and_written_once(relay, hang, url, sql, quick, driver):
    address, tries = make_url(relay.reroute(url)), []
    schema = address.query["schema"]
    make = create_async_engine if driver == "asyncpg" else create_engine
    named = {"application_name": "silenced"}
    engine = make(
        address.set(drivername=f"postgresql+{driver}", query={}),
        connect_args={"server_settings": named} if driver == "asyncpg" else named,
    )
    sql("CREATE TABLE ledger (amount INTEGER)")

    def pay(session):
        tries.append(session.execute(text(f"INSERT INTO {schema}.ledger VALUES (1)")))
        if len(tries) == 1:
            hang()

    with Orchestrator(engine, schema=schema) as app:
        run = soon(app.run, saga_of(lambda ctx: ctx.transaction("pay", pay), retry=Retry(1)))

        assert (run.status().status, len(tries), sql("TABLE ledger")) == ("completed", 2, [(1,)])


def test_a_steps_own_slow_statement_and_long_pause_are_left_alone(make_app):
    def slow(session):
        session.execute(text("SELECT pg_sleep(3.5)"))
        threading.Event().wait(3.5)
        return session.execute(text("SELECT 1")).scalar()

    app = make_app()
    run = app.start(saga_of(lambda ctx: ctx.transaction("slow", slow), retry=Retry(1)))
    app.work(until_idle=True, lease=3)

    assert run.result() == 1


def test_a_view_goes_on(relay, url, quick):
    view, seen = View("starts"), []

    @view.on("RunStarted")
    def note(event, session):
        seen.append(event.stream)
        if len(seen) == 1:
            relay.silence()

    with Orchestrator(relay.reroute(url), views=[view]) as app, app.worker():
        app.enqueue("task", id="one")

        assert app.view("starts").wait(timeout=PATIENCE_S).error is None
    assert seen == ["run:one", "run:one"]


def test_a_backend_that_freezes_with_a_workers_heartbeat_stops_no_other_work(
    app, postgres, quick, monkeypatch
):
    renew, has_frozen = worker_transactions._renew, threading.Event()
    running, finish = threading.Event(), threading.Event()
    slow = saga_of(lambda ctx: running.set() or finish.wait(PATIENCE_S), name="slow")
    app.run(saga)
    with ExitStack() as stack:

        def renew_and_freeze(transaction, claimant, held):
            renew(transaction, claimant, held)
            if held and not has_frozen.is_set():
                transaction.connection.wait()
                stack.enter_context(frozen([transaction.connection.pipeline.raw.info.backend_pid]))
                has_frozen.set()

        monkeypatch.setattr(poll, "_renew", renew_and_freeze)
        app.start(slow)
        stack.enter_context(app.worker(lease=3))
        stack.callback(finish.set)
        assert has_frozen.wait(PATIENCE_S)
        longer = saga_of(lambda ctx: threading.Event().wait(4), name="longer", retry=Retry(1))

        assert soon(lambda: app.start(longer).result()) is False


ENGINES = {
    "asyncpg": lambda address: create_async_engine(address.set(drivername="postgresql+asyncpg")),
    "pre-ping": lambda address: create_engine(address, pool_pre_ping=True),
}


@pytest.mark.parametrize("kind", ENGINES)
def test_a_kept_connection_that_went_silent_while_it_idled_is_replaced(relay, url, quick, kind):
    address = make_url(relay.reroute(url))
    one = saga_of(lambda ctx: ctx.transaction("one", lambda session: session.scalar(text("SELECT 1"))))

    with Orchestrator(ENGINES[kind](address.set(query={})), schema=address.query["schema"]) as app:
        assert app.run(one).result() == 1
        relay.silence()

        assert soon(app.run, one).result() == 1


@pytest.mark.parametrize("settings", [{"pool_pre_ping": True}, {"connect_args": {"options": "-c role=shop"}}])
def test_a_frozen_backend_is_noticed_whatever_the_engines_settings(postgres, settings):
    database, pids = postgres.new_database(), []
    if not postgres.sql("SELECT FROM pg_roles WHERE rolname = 'shop'"):
        postgres.sql("CREATE ROLE shop")
    postgres.sql("GRANT CREATE ON SCHEMA public TO shop", database=database)

    def ask(session):
        pids.append(session.scalar(text("SELECT pg_backend_pid()")))

    asking = saga_of(lambda ctx: ctx.transaction("ask", ask), retry=Retry(1))
    with Orchestrator(create_engine(postgres.url(database), **settings)) as app:
        app.run(asking)
        with frozen(pids[:1]):
            assert soon(app.run, asking).status().status == "completed"
    assert len(set(pids)) == 2


def test_a_copy_that_is_read_slowly_is_left_alone(make_app):
    tries = []

    def read(session):
        tries.append(cursor := session.connection().connection.driver_connection.cursor())
        with cursor.copy("COPY (SELECT generate_series(1, 9)) TO STDOUT") as rows:
            return sum(1 for _ in rows if not threading.Event().wait(0.5))

    run = make_app().run(saga_of(lambda ctx: ctx.transaction("read", read)))

    assert (run.result(), len(tries)) == (9, 1)


@pytest.mark.parametrize("call", ["checkpoint", "transaction"])
def test_steps_whose_runs_a_frozen_backend_holds_give_up_their_slots(app, quick, call):
    running, go = threading.Event(), threading.Event()

    def store(ctx):
        running.set()
        go.wait(PATIENCE_S)
        return getattr(ctx, call)("one", lambda *_: 1)

    held = app.start(saga_of(store, name="held"))
    with app.worker(concurrency=1), ExitStack() as thaw:
        assert running.wait(PATIENCE_S)

        def lock_and_freeze(transaction):
            if not go.is_set():
                transaction.get(f"run:{held.id}")
                thaw.enter_context(frozen([transaction.connection.pipeline.raw.info.backend_pid]))
                go.set()

        app._runtime.engine.commit(lock_and_freeze)
        assert app.start(saga).result(PATIENCE_S / 2) == "done"
        thaw.close()

        assert held.result(PATIENCE_S) == 1
    assert held.status().steps["store"].attempts == 1


def test_a_backend_that_freezes_as_it_stores_a_transaction_holds_up_no_other(app, sql, postgres):
    app.runs()
    sql(
        "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN PERFORM pg_sleep(1); RETURN NEW; END';"
        "CREATE TRIGGER slow BEFORE INSERT ON orchestrator_events FOR EACH ROW "
        "WHEN (NEW.stream = 'run:held' AND NEW.type = 'Checkpointed') EXECUTE FUNCTION slow()"
    )
    storing = saga_of(lambda ctx: ctx.transaction("one", lambda session: 1))
    held = app.start(storing, id="held")
    with app.worker():
        with frozen(eventually(lambda: postgres.backends("wait_event = 'PgSleep'"))):
            assert app.start(storing).result(PATIENCE_S / 2) == 1

        assert held.result(PATIENCE_S) == 1
    assert "TaskFailed" not in types(held)
