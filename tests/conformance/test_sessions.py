"""`session=`: a run is part of the caller's own transaction."""

import asyncio

import pytest
from sqlalchemy import NullPool, create_engine, make_url, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlmodel import Session

from orchestrator import Conflict, InvalidInput, Orchestrator
from orchestrator.engine.transaction import Transaction
from tests.helpers import PATIENCE_S, saga_of

ORDER = text("INSERT INTO orders VALUES (1)")
saga = saga_of(lambda ctx: ctx.input)


@pytest.fixture
def orders(sql):
    sql("CREATE TABLE orders (id integer)")
    return lambda: len(sql("SELECT * FROM orders"))


@pytest.mark.parametrize("written_first", [False, True])
@pytest.mark.parametrize("kind", ["session", "connection"])
def test_a_rollback_leaves_no_run_and_a_commit_one_even_on_first_use(
    app, engine, orders, kind, written_first
):
    for end in ("rollback", "commit"):
        with Session(engine) if kind == "session" else engine.connect() as session:
            if written_first:
                session.execute(ORDER)
            run = app.start(saga, end, id="order-1", labels={"a": "b"}, session=session)
            assert app.start(saga, end, id="order-1", session=session) == run
            if not written_first:
                assert app.runs() == []
                session.execute(ORDER)
            getattr(session, end)()
    app.drain()

    assert (orders(), [each.id for each in app.runs(labels={"a": "b"})]) == (1, ["order-1"])
    assert (run.result(0), run.replay()) == ("commit", run.status())


def test_an_async_session_does_the_same_with_each_driver(make_app, url, backend):
    drivers = ["sqlite+aiosqlite"] if backend == "sqlite" else ["postgresql+psycopg"]
    # asyncpg always prepares its statements, which this PgBouncer cannot carry.
    drivers += ["postgresql+asyncpg"] if backend == "postgres" else []

    async def use(driver):
        options = {"prepare_threshold": None} if "psycopg" in driver else {}
        engine = create_async_engine(make_url(url).set(drivername=driver, query={}), connect_args=options)
        app = make_app()

        async def order(number):
            async with AsyncSession(engine) as session:
                await app.astart(saga, f"{driver} é\n", id=f"{driver}-{number}", session=session)
                await (session.commit() if number % 2 else session.rollback())

        await asyncio.gather(*map(order, range(4)))
        async with engine.begin() as connection:
            await app.astart_many(saga, [1], ids=[f"{driver}-many"], session=connection)
            with pytest.raises(InvalidInput, match="astart"):
                app.start(saga, session=connection)
        await engine.dispose()

    for driver in drivers:
        asyncio.run(use(driver))
    app = make_app(saga)
    app.drain()

    assert {run.id for run in app.runs(status="completed")} == {
        f"{driver}-{end}" for driver in drivers for end in (1, 3, "many")
    }
    assert app.get(f"{drivers[-1]}-1").result(0) == f"{drivers[-1]} é\n"


def test_a_refusal_leaves_the_callers_transaction_as_it_was(app, engine, orders):
    app.start(saga, "first", id="taken")
    with Session(engine) as session, session.begin():
        session.execute(ORDER)
        with pytest.raises(Conflict):
            app.start_many(saga, range(3_000), ids=[*map(str, range(2_999)), "taken"], session=session)
        app.enqueue("task", id="kept", session=session)

    assert (orders(), [run.id for run in app.runs()]) == (1, ["kept", "taken"])


def test_an_interrupt_leaves_no_part_of_a_batch(app, engine, monkeypatch):
    def interrupt(transaction):
        transaction.flush()
        raise KeyboardInterrupt

    monkeypatch.setattr(Transaction, "unload", interrupt)
    with Session(engine) as session, session.begin(), pytest.raises(KeyboardInterrupt):
        app.start_many(saga, range(3_000), session=session)

    assert app.runs() == []


def test_a_savepoint_that_is_rolled_back_takes_its_run_along(app, engine, orders):
    with Session(engine) as session, session.begin():
        session.execute(ORDER)
        with session.begin_nested() as savepoint:
            app.start(saga, id="undone", session=session)
            savepoint.rollback()
        app.start(saga, id="kept", session=session)
    app.drain()

    assert [(run.id, run.status) for run in app.runs()] == [("kept", "completed")]


def test_a_worker_takes_the_run_once_it_is_committed(make_app, engine):
    app = make_app(saga)
    with app.worker():
        with Session(engine) as session, session.begin():
            run = app.start(saga, 7, session=session)

        assert run.result(PATIENCE_S) == 7


def test_a_session_that_cannot_carry_the_run_is_refused(app, url, backend, tmp_path, request):
    others = [f"sqlite:///{tmp_path}/other.db", "sqlite://"]
    if backend != "sqlite":
        others.append(request.getfixturevalue("postgres").url("template1"))
    for other in others:
        with (
            Session(create_engine(other, poolclass=NullPool)) as session,
            pytest.raises(InvalidInput, match="not on this application's database"),
        ):
            app.start(saga, session=session)
    unbound = create_engine(make_url(url).set(query={}), isolation_level="AUTOCOMMIT", poolclass=NullPool)
    with Session(unbound) as session, pytest.raises(InvalidInput, match="autocommit"):
        app.start(saga, session=session)
    with pytest.raises(InvalidInput, match="no default database"):
        app.start(saga, session=Session())
    with pytest.raises(InvalidInput, match="not Engine"):
        app.start(saga, session=unbound)

    assert app.runs() == []


def test_a_users_own_engine_names_the_database(make_app, engine, url):
    with Orchestrator(engine, schema=make_url(url).query.get("schema")) as app:
        run = app.run(saga, 5)

    assert make_app().get(run.id).result(0) == 5
