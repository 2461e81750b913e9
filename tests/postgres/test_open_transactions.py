"""While a transaction stays open, the server keeps dead rows. Searches start past them, and miss nothing."""

from statistics import median

import pytest
from sqlalchemy.orm import Session

from orchestrator import Queue, Saga
from orchestrator.engine import running_task_cache as task_cache
from orchestrator.scheduling.claim import ClaimBatch
from orchestrator.store import heartbeats
from orchestrator.worker.settings import for_agent
from tests.costs import work_of_app
from tests.helpers import PATIENCE_S, chain, data_of, eventually, one_step, recording, served, taken

SAGA = recording([], chain("abc"))


@pytest.fixture(autouse=True)
def snapshot(postgres, no_other_transactions, monkeypatch):
    monkeypatch.setattr(task_cache, "MANY_DEAD", 20)
    monkeypatch.setattr(task_cache, "COUNT_EVERY", 2)
    monkeypatch.setattr(task_cache, "KEPT_S", 3_600)
    with postgres.connect() as connection:
        connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        connection.execute("SELECT 1")
        yield connection


def leave_dead_rows(app, count=20):
    app.start_many(SAGA, range(count))
    app.work(until_idle=True, queues=["default"], lease=3_600)
    renewals = [("run:gone", fence, 1, None) for fence in range(count)]
    beat = for_agent("old", "default", 1, ()).heartbeat("working", [])

    def renew_and_beat(transaction):
        heartbeats.renew_leases(transaction.connection, renewals, transaction.now_us)
        for number in range(count):
            heartbeats.save(transaction.connection, beat._replace(deadline_us=number))
        heartbeats.save(transaction.connection, beat._replace(state="stopped"))

    app._runtime.engine.commit(renew_and_beat)


def with_floors(app):
    leave_dead_rows(app)
    for _ in range(40):
        app.claim("none", worker="agent")
    assert app._runtime.engine.cache.tasks.floors
    return app


def as_an_agent(app):
    app.enqueue("task", 1)
    assert served(app) == [1]


def by_a_worker(app):
    run = app.start(SAGA)
    app.drain()
    assert run.status().status == "completed"


@pytest.mark.parametrize("queues", [[], [Queue("default", concurrency=100)]], ids=["plain", "limited"])
def test_a_run_reads_as_little_after_ten_times_the_runs(make_app, queues):
    app, costs = make_app(SAGA, queues=queues), []
    # Each is at the front of its index throughout.
    app.enqueue("unserved", queue="other", priority=9)
    app.enqueue("long", queue="long")
    app.claim("long", worker="holder", lease=3_600)
    for count in (40, 360):
        leave_dead_rows(app, count)
        ways = as_an_agent, by_a_worker, lambda app: app.run(SAGA)
        # Until the dead entries have been counted.
        for _ in range(40):
            app.claim("none", worker="agent")
        costs.append([median(work_of_app(app, lambda way=way: way(app)) for _ in range(5)) for way in ways])

    assert all(late <= early * 1.3 + 30 for early, late in zip(*costs, strict=True)), costs


def test_what_another_process_puts_at_the_front_is_claimed_first(app, make_app):
    other = make_app()
    with_floors(app)
    for name in ("first", "second", "third"):
        other.enqueue("task", name)
    first = other.claim(worker="other")
    assert taken(app) == "second"
    first.release()
    other.enqueue("task", "urgent", priority=5)

    assert served(app) == ["urgent", "first", "third"]


def test_a_worker_passes_over_a_locked_run_without_trying_to_claim_it(app, engine, monkeypatch):
    locked, free = with_floors(app).start_many(SAGA, range(2))
    tried, take = set(), ClaimBatch.take
    monkeypatch.setattr(
        ClaimBatch,
        "take",
        lambda batch, picks: tried.update(each.stream for each in picks) or take(batch, picks),
    )
    with Session(engine) as session:
        locked.signal("any", session=session)
        with app.worker():
            free.wait(PATIENCE_S)

    assert tried == {f"run:{free.id}"}


def test_a_task_that_commits_after_later_ones_is_claimed(app, engine):
    with_floors(app).enqueue("task", "before")
    with Session(engine) as session:
        app.enqueue("task", "slow", session=session)
        for number in range(8):
            with Session(engine) as undone:
                app.enqueue("task", "undone", session=undone)
            app.enqueue("task", number)
            assert served(app)[-1] == number
        session.commit()

    assert served(app) == ["slow"]


def test_gaps_that_rollbacks_leave_are_not_kept(app, engine):
    with_floors(app).enqueue("task")
    for _ in range(20):
        with Session(engine) as undone:
            app.enqueue("task", session=undone)
        app.enqueue("task")
        served(app)

    assert len(app._runtime.engine.cache.tasks._unseen) <= 5


def test_the_timers_of_another_process_fire(app, make_app):
    other, timed = make_app(), Saga("timed", timeout=0.2, grace=0.1)
    timed.remote("never", queue="timed")
    with_floors(app)
    other.enqueue("task", "delayed", delay=0.2)
    other.enqueue("task", "expired", queue="leased")
    other.claim("leased", worker="gone", lease=0.2)
    run = other.start(timed)
    other.claim("timed", worker="deaf", lease=3_600)

    eventually(lambda: taken(app) == "delayed")
    eventually(lambda: taken(app, queue="leased") == "expired")
    eventually(lambda: taken(app) is None and data_of(app, "WorkerDied"))
    eventually(lambda: taken(app) is None and run.status().steps["never"].status != "running")


def test_a_worker_is_idle_only_when_no_task_is_left(app, make_app):
    nap = one_step(lambda ctx: ctx.sleep("nap", 0.2), name="nap")
    app = with_floors(make_app(nap))
    run = make_app().start(nap, delay=0.2)
    app.work(until_idle=True)

    assert run.status().status == "completed"


def test_searches_start_at_the_front_again_once_the_transaction_has_ended(app, snapshot, monkeypatch):
    monkeypatch.setattr(task_cache, "KEPT_S", 0)
    with_floors(app)
    snapshot.rollback()

    eventually(
        lambda: taken(app) is None and app._runtime.engine.commit(lambda own: own.queues.floors) is None
    )


def test_ended_runs_are_counted_in_many_rows_so_that_none_has_many_versions(app, sql):
    for _ in range(20):
        app.run(SAGA)

    [(total, most)] = sql("SELECT sum(completed), max(completed) FROM orchestrator_tallies")
    assert (total, most <= 4) == (20, True)
