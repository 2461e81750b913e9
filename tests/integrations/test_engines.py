"""`ctx.transaction` and views write with the settings of the user's engine, whatever its driver."""

import sqlite3
import threading
import time
from contextlib import closing

import psycopg
import pytest
from sqlalchemy import StaticPool, event, text

from orchestrator import Orchestrator, Retry, Saga, View
from tests.helpers import PATIENCE_S, eventually, one_step, types

ON_SQLITE = pytest.mark.parametrize("driver", ["pysqlite", "aiosqlite"])
ON_POSTGRES = pytest.mark.parametrize("driver", ["psycopg", "psycopg_async", "asyncpg", "psycopg2", "pg8000"])
ONCE = Retry(max_attempts=1)


def listen(engine, name, listener):
    event.listen(getattr(engine, "sync_engine", engine), name, listener)


def on_connect(engine, statement):
    def run(connection, _):
        connection.cursor().execute(statement)
        connection.commit()

    listen(engine, "connect", run)


def transacting(fn, name="saga"):
    return one_step(lambda ctx: ctx.transaction("write", fn), name=name, retry=ONCE)


def asking(*queries):
    return transacting(lambda session: [session.scalar(text(query)) for query in queries])


def in_file(script):
    with closing(sqlite3.connect("shop.db")) as connection, connection:
        return [connection.execute(statement).fetchall() for statement in script.split(";")][-1]


def on_server(url, statement):
    with psycopg.connect(url) as connection:
        cursor = connection.execute(statement)
        return cursor.description and cursor.fetchall()


@ON_SQLITE
def test_foreign_keys_hold_in_a_step_and_in_a_view(engine_on, driver):
    in_file(
        "CREATE TABLE parent (id integer PRIMARY KEY); INSERT INTO parent VALUES (1), (2);"
        "CREATE TABLE child (parent REFERENCES parent ON DELETE CASCADE); INSERT INTO child VALUES (1), (2)"
    )
    engine, view = engine_on(driver, "sqlite:///shop.db?timeout=30"), View("tidy")
    on_connect(engine, "PRAGMA foreign_keys = ON")
    view.on("*")(lambda event, session: session.execute(text("DELETE FROM parent WHERE id = 2")))
    deleting = transacting(lambda session: session.execute(text("DELETE FROM parent WHERE id = 1")))
    orphaning = transacting(lambda session: session.execute(text("INSERT INTO child VALUES (9)")), "orphan")

    with Orchestrator(engine, sagas=[deleting, orphaning], views=[view]) as app, app.worker():
        assert app.start(deleting).wait(PATIENCE_S).status == "completed"
        assert "FOREIGN KEY" in app.start(orphaning).wait(PATIENCE_S).error.message
        eventually(lambda: in_file("SELECT * FROM child") == [])


@ON_SQLITE
@pytest.mark.parametrize("begin", ["BEGIN", "BEGIN IMMEDIATE", None])
def test_no_update_is_lost_however_an_engine_begins_on_sqlite(engine_on, driver, begin):
    in_file("CREATE TABLE account (balance); INSERT INTO account VALUES (100)")
    url = "sqlite:///file:shop.db?uri=true"
    engine = engine_on(driver, url, isolation_level="AUTOCOMMIT", poolclass=StaticPool)
    on_connect(engine, "PRAGMA synchronous = OFF")
    if begin:
        listen(engine, "begin", lambda connection: connection.exec_driver_sql(begin))

    def take(session):
        balance = session.scalar(text("SELECT balance FROM account"))
        with pytest.raises(sqlite3.OperationalError, match="locked"):
            sqlite3.connect("shop.db", timeout=0).execute("BEGIN IMMEDIATE")
        session.execute(text(f"UPDATE account SET balance = {balance - 10}"))
        return session.scalar(text("PRAGMA synchronous"))

    saga = transacting(take)
    with Orchestrator(engine, sagas=[saga]) as app, app.worker():
        assert [run.result(PATIENCE_S) for run in app.start_many(saga, range(8))] == [2] * 8
    assert in_file("SELECT * FROM account") == [(20,)]


@ON_POSTGRES
def test_every_kind_of_setting_reaches_the_session(engine_on, empty, driver):
    on_server(empty, "CREATE SCHEMA theirs; CREATE TABLE theirs.note AS SELECT 'found' AS word")
    path = {"asyncpg": "server_settings", "pg8000": "startup_params"}.get(driver)
    arguments = {path: {"search_path": "theirs"}} if path else {"options": "-c search_path=theirs"}
    engine = engine_on(driver, empty, connect_args=arguments, pool_size=1, max_overflow=0)
    on_connect(engine, "SET shop.connect = 'yes'")
    listen(engine, "begin", lambda connection: connection.exec_driver_sql("SET LOCAL shop.begin = 'too'"))
    saga = asking(
        "SHOW transaction_isolation", "SHOW shop.connect", "SHOW shop.begin", "SELECT word FROM note"
    )

    with Orchestrator(engine.execution_options(isolation_level="REPEATABLE READ")) as app:
        for _ in range(2):
            assert app.run(saga).result() == ["repeatable read", "yes", "too", "found"]
    homes = on_server(empty, "SELECT schemaname FROM pg_tables WHERE tablename = 'orchestrator_events'")
    assert homes == [("theirs" if driver == "psycopg" else "public",)]


@pytest.mark.parametrize("driver", ["psycopg", "psycopg_async", "asyncpg", "psycopg2", "pg8000", None])
def test_a_serialization_failure_is_tried_again_and_costs_no_attempt(engine_on, empty, driver):
    on_server(empty, "CREATE TABLE account AS SELECT 100 AS balance")
    have_read, saga, calls = threading.Barrier(4), Saga("saga"), []

    @saga.step(retry=ONCE)
    def charge(ctx):
        def take(session):
            balance = session.scalar(text("SELECT balance FROM account"))
            ctx.emit("shop.Charged", {"from": balance})
            calls.append(ctx.input)
            if calls.count(ctx.input) == 1:
                have_read.wait(PATIENCE_S)
            session.execute(text(f"UPDATE account SET balance = {balance - 10}"))
            return balance

        return ctx.transaction("take", take)

    by_default = f"{empty}?options=-c default_transaction_isolation%3Dserializable"
    database = engine_on(driver, empty, isolation_level="SERIALIZABLE") if driver else by_default
    with Orchestrator(database, sagas=[saga]) as app, app.worker(concurrency=4):
        runs = app.start_many(saga, range(4))

        assert sorted(run.result(PATIENCE_S) for run in runs) == [70, 80, 90, 100]
        assert [types(run).count("shop.Charged") for run in runs] == [1] * 4
    assert (on_server(empty, "SELECT * FROM account"), len(calls) > 4) == ([(60,)], True)


def test_a_slow_transaction_ends_although_its_run_keeps_gaining_events(engine_on, empty):
    on_server(empty, "CREATE TABLE charge (id int)")
    saga, is_done, gained = Saga("saga"), threading.Event(), []

    @saga.step(after=[], retry=ONCE)
    def busy(ctx):
        while not is_done.wait(0.05):
            gained.append(ctx.checkpoint(f"at-{len(gained)}", lambda: 1))

    @saga.step(after=[], retry=ONCE)
    def slow(ctx):
        def write(session):
            session.execute(text("INSERT INTO charge VALUES (1)"))
            seen, until = len(gained), time.monotonic() + 0.7
            while len(gained) < seen + 2 and time.monotonic() < until:
                time.sleep(0.01)

        try:
            ctx.transaction("write", write)
        finally:
            is_done.set()

    engine = engine_on("psycopg", empty, isolation_level="REPEATABLE READ")
    with Orchestrator(engine, sagas=[saga]) as app, app.worker():
        run = app.start(saga)

        assert run.wait(PATIENCE_S).status == run.replay().status == "completed"
    assert on_server(empty, "SELECT * FROM charge") == [(1,)]


def test_a_view_is_not_stopped_by_a_serialization_failure(engine_on, empty, caplog):
    on_server(empty, "CREATE TABLE tally AS SELECT 0 AS total")
    view, calls = View("tally"), []

    @view.on("RunStarted")
    def add(event, session):
        total = session.scalar(text("SELECT total FROM tally"))
        calls.append(total)
        if len(calls) == 1:
            on_server(empty, "UPDATE tally SET total = total + 10")
        session.execute(text(f"UPDATE tally SET total = {total + 1}"))

    engine = engine_on("psycopg", empty, isolation_level="REPEATABLE READ")
    with Orchestrator(engine, views=[view]) as app, app.worker():
        app.enqueue("task")
        eventually(lambda: on_server(empty, "SELECT * FROM tally") == [(11,)])
    assert (calls, "has stopped" in caplog.text) == ([0, 10], False)


@ON_POSTGRES
def test_an_engine_in_autocommit_still_gets_one_transaction(engine_on, empty, driver):
    on_server(empty, "CREATE TABLE charge (id int)")
    saga = transacting(lambda session: 1 / session.scalar(text("INSERT INTO charge VALUES (0) RETURNING id")))

    with Orchestrator(engine_on(driver, empty, isolation_level="AUTOCOMMIT")) as app:
        assert [app.run(saga).status().error.type for _ in range(2)] == ["ZeroDivisionError"] * 2
    assert on_server(empty, "SELECT * FROM charge") == []


@ON_POSTGRES
def test_a_connection_is_kept_and_replaced_once_it_is_lost(engine_on, empty, postgres, driver):
    saga = asking("SELECT pg_backend_pid()")
    with Orchestrator(engine_on(driver, empty)) as app:
        [first] = app.run(saga).result()
        assert app.run(saga).result() == [first]
        postgres.sql("SELECT pg_terminate_backend(%s, 60000)", first)

        assert app.run(saga).result() != [first]


@pytest.mark.parametrize("driver", ["asyncpg", "aiosqlite"])
def test_an_async_step_starts_a_run_in_its_transaction_on_an_async_engine(engine_on, request, driver):
    url = request.getfixturevalue("empty") if driver == "asyncpg" else "sqlite:///shop.db"
    saga, child = Saga("saga"), one_step(lambda ctx: 1, name="child")

    @saga.step(retry=ONCE)
    async def begin(ctx):
        return await ctx.atransaction("a", lambda session: app.start(child, id="child", session=session).id)

    with Orchestrator(engine_on(driver, url), sagas=[saga, child]) as app, app.worker():
        assert app.get(app.start(saga).result(PATIENCE_S)).result(PATIENCE_S) == 1


def test_an_engines_creator_and_encoding_are_respected(engine_on, empty):
    def create():
        return psycopg.connect(empty, application_name="made", client_encoding="latin1")

    saga = transacting(lambda session: session.scalar(text("SHOW application_name")) + "😀")
    with Orchestrator(engine_on("psycopg", "postgresql://", creator=create)) as app:
        assert app.run(saga).result() == "made😀"
