"""`session=` takes a driver's own connection."""

import asyncio
import sqlite3
from contextlib import closing

import psycopg
import psycopg2.extras
import pytest
from psycopg.rows import dict_row

from orchestrator import Conflict, InvalidInput, Orchestrator, StoreError
from orchestrator.engine.transaction import Transaction
from tests.helpers import one_step

saga = one_step(lambda ctx: [ctx.input, ctx.wait_for("go")])


@pytest.fixture(params=["sqlite3", "psycopg", "psycopg2"])
def opened(request):
    """An application, and a connection to its database whose rows are not tuples."""
    if request.param == "sqlite3":
        url, connection = "shop.db", sqlite3.connect("shop.db")
        connection.row_factory = lambda cursor, row: {"row": row}
    elif request.param == "psycopg":
        connection = psycopg.connect(url := request.getfixturevalue("empty"), row_factory=dict_row)
    else:
        url = request.getfixturevalue("empty")
        connection = psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor)
    with Orchestrator(url, sagas=[saga]) as app, closing(connection):
        yield app, connection


def test_runs_and_signals_share_the_fate_of_the_transaction(opened):
    app, connection = opened
    for end in ("rollback", "commit"):
        run = app.start(saga, f"{end} é%s", id="run", session=connection)
        run.signal("go", end, session=connection)
        with pytest.raises(Conflict):
            app.start(saga, "another", id="run", session=connection)
        assert app.runs() == []
        getattr(connection, end)()
    app.drain()

    assert run.result(0) == ["commit é%s", "commit"]


def test_an_interrupt_leaves_no_part_of_a_batch(opened, monkeypatch):
    app, connection = opened

    def interrupt(transaction):
        transaction.flush()
        raise KeyboardInterrupt

    monkeypatch.setattr(Transaction, "unload", interrupt)
    with pytest.raises(KeyboardInterrupt):
        app.start_many(saga, range(3_000), session=connection)
    connection.commit()

    assert app.runs() == []


def test_an_async_connection_of_psycopgs_does_the_same(empty):
    async def use():
        async with await psycopg.AsyncConnection.connect(empty, autocommit=True) as connection:
            for is_undone in (True, False):
                async with connection.transaction(force_rollback=is_undone):
                    await app.astart(saga, id=f"undone-{is_undone}", session=connection)
            with pytest.raises(InvalidInput, match="autocommit"):
                await app.astart(saga, session=connection)
            with pytest.raises(InvalidInput, match="astart"):
                app.start(saga, session=connection)

    with Orchestrator(empty) as app:
        asyncio.run(use())

        assert [run.id for run in app.runs()] == ["undone-False"]


def test_a_connection_to_another_database_is_refused(empty, postgres):
    with Orchestrator(empty) as app, postgres.connect() as other, closing(sqlite3.connect("x.db")) as file:
        for connection in (other, file):
            with pytest.raises(InvalidInput, match="not on this application's database"):
                app.start(saga, session=connection)


def test_a_snapshot_that_hides_a_runs_events_is_told_to_begin_again(empty):
    with Orchestrator(empty, sagas=[saga]) as app, psycopg.connect(empty) as connection:
        run, connection.isolation_level = app.start(saga), psycopg.IsolationLevel.REPEATABLE_READ
        connection.execute("SELECT 1")
        app.drain()

        with pytest.raises(StoreError, match="Roll it back, and run it again"):
            run.signal("go", session=connection)
