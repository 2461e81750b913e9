"""Many writers at once. None waits for another, so one that is stuck holds up only its own runs."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager

import pytest

from orchestrator import Breaker, Conflict, Retry, Saga
from orchestrator.engine.circuit_breakers import Breakers
from orchestrator.engine.transaction import Transaction
from tests.helpers import PATIENCE_S, drained, eventually, saga_of, types
from tests.servers.postgres import POOL_SIZE

saga = saga_of(lambda ctx: ctx.input)


@contextmanager
def holding(engine, *runs):
    with engine.begin() as connection:
        for run in runs:
            lock = "SELECT FROM orchestrator_events WHERE stream = %s AND version = 1 FOR UPDATE"
            connection.exec_driver_sql(lock, (f"run:{run.id}",))
        yield


def test_a_claim_skips_any_number_of_held_runs_into_other_lanes_too(app, engine):
    held, free = app.start_many(saga, range(50)), app.start(saga, "free")
    other = app.start(saga_of(lambda ctx: "other", name="other"))
    with ExitStack() as stack:
        with holding(engine, *held):
            stack.enter_context(app.worker(concurrency=1))
            assert (free.result(PATIENCE_S), other.result(PATIENCE_S)) == ("free", "other")
            assert {types(run)[-1] for run in held} == {"TaskEnqueued"}

        assert [run.result(PATIENCE_S) for run in held] == list(range(50))


def test_an_agent_is_not_told_that_a_briefly_held_queue_is_empty(app, engine):
    run = app.enqueue("task")
    with ThreadPoolExecutor() as pool:
        with holding(engine, run):
            assert app.claim(worker="agent") is None
            claim = pool.submit(app.claim, worker="agent")
            time.sleep(0.05)

        assert claim.result().run_id == run.id


def test_a_result_for_a_held_run_keeps_its_lease_and_holds_up_no_other(make_app, engine):
    finish = threading.Event()
    slow = saga_of(lambda ctx: finish.wait(PATIENCE_S), name="slow")
    app = make_app(slow, saga)
    with app.worker(lease=1, concurrency=1), make_app().worker(lease=1):
        run = app.start(slow)
        with holding(engine, run):
            finish.set()
            assert app.start(saga, 1).result(PATIENCE_S) == 1
            time.sleep(1.5)
            assert types(run)[-1] == "TaskClaimed"

        assert run.result(PATIENCE_S) is True
    assert "LeaseExpired" not in types(run)


@pytest.mark.parametrize(("end", "outcome"), [("commit", Conflict), ("rollback", type(None))])
def test_a_start_waits_for_an_open_start_of_its_id_while_others_go_on(app, engine, end, outcome):
    with ThreadPoolExecutor() as pool, app.worker(), engine.connect() as connection:
        app.start(saga, "theirs", id="same", session=connection)
        rival = pool.submit(app.start, saga, "ours", id="same")
        assert not wait([rival], timeout=0.3).done
        assert app.start(saga, 1).result(PATIENCE_S) == 1
        getattr(connection, end)()

        assert isinstance(rival.exception(PATIENCE_S), outcome)


def test_many_blocked_starts_cost_their_process_no_lease(make_app, engine):
    finish = threading.Event()
    slow = saga_of(lambda ctx: finish.wait(PATIENCE_S), name="slow")
    app = make_app(slow, saga)
    with (
        ThreadPoolExecutor(32) as pool,
        app.worker(lease=1.5),
        make_app().worker(),
        engine.begin() as connection,
    ):
        run = app.start(slow)
        app.start(saga, id="same", session=connection)
        rivals = [pool.submit(app.start, saga, id="same") for _ in range(32)]
        time.sleep(3)
        finish.set()
        run.wait(PATIENCE_S)

    assert ({rival.result().id for rival in rivals}, types(run).count("TaskClaimed")) == ({"same"}, 1)


@pytest.mark.parametrize("backend", ["pgbouncer"])
def test_sessions_that_hold_a_poolers_every_connection_do_not_wait_for_one_more(make_app, engine):
    make_app().runs()
    cold, together = make_app(), threading.Barrier(POOL_SIZE)

    def order(number):
        with engine.begin() as connection:
            together.wait(PATIENCE_S)
            cold.start(saga, number, session=connection)

    with ThreadPoolExecutor(POOL_SIZE) as pool:
        list(pool.map(order, range(POOL_SIZE * 2), timeout=PATIENCE_S))

    assert len(cold.runs()) == POOL_SIZE * 2


@pytest.mark.parametrize("backend", ["pgbouncer"])
def test_nor_do_a_drivers_own_connections_in_a_new_process(make_app, pgbouncer):
    make_app().runs()
    app = make_app()
    with ExitStack() as stack:
        sessions = [stack.enter_context(pgbouncer.connect()) for _ in range(POOL_SIZE)]
        for session in sessions:
            session.execute("SELECT 1")
        app.start(saga, id="one", session=sessions[0])

    assert [run.id for run in app.runs()] == ["one"]


def test_a_snapshot_that_is_older_than_the_plan_can_repeat_its_start(make_app, engine):
    make_app().runs()
    app = make_app()
    with engine.execution_options(isolation_level="REPEATABLE READ").begin() as connection:
        connection.exec_driver_sql("SELECT 1")

        assert len({app.start(saga, id="same", session=connection) for _ in range(2)}) == 1


def test_a_session_that_loses_the_race_for_an_id_gets_the_winners_run(app, engine, postgres):
    with ThreadPoolExecutor() as pool, engine.connect() as winner, engine.begin() as loser:
        run = app.start(saga, 1, id="same", session=winner)
        second = pool.submit(app.start, saga, 1, id="same", session=loser)
        eventually(lambda: postgres.sql("SELECT FROM pg_locks WHERE NOT granted"))
        winner.commit()

        assert second.result(PATIENCE_S) == run
    assert len(run.events()) == 2


def test_batches_of_the_same_ids_in_opposite_orders_make_each_run_once(make_app):
    ids = list(map(str, range(3_000)))
    make_app().runs()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda order: make_app().start_many(saga, order, ids=order), (ids, ids[::-1])))

    assert make_app().queues()[0].ready == 3_000


def test_a_long_batch_keeps_no_worker_of_its_process_from_working(app):
    ids = list(map(str, range(3_000)))
    with ThreadPoolExecutor() as pool, app.worker(), pytest.MonkeyPatch.context() as patch:
        halfway, go = threading.Event(), threading.Event()
        patch.setattr(Transaction, "unload", lambda transaction: halfway.set() or go.wait(PATIENCE_S))
        batch = pool.submit(app.start_many, saga, ids)
        assert halfway.wait(PATIENCE_S)
        assert (app.start(saga, 1).result(PATIENCE_S), batch.done()) == (1, False)
        go.set()

        assert batch.result(PATIENCE_S)[0].result(PATIENCE_S) == "0"


def test_workers_share_one_wide_run_and_its_join_fires_once(make_app):
    calls, wide = Counter(), Saga("wide")
    for number in range(200):
        wide.step(lambda ctx: time.sleep(0.005), name=str(number), after=[])
    wide.step(lambda ctx: calls.update(["join"]), name="join", after=list(map(str, range(200))))
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(make_app(wide).worker(concurrency=2))
        status = make_app().start(wide).wait(PATIENCE_S)

    assert (calls, {step.attempts for step in status.steps.values()}) == ({"join": 1}, {1})
    assert len({step.owner for step in status.steps.values()}) > 1


def test_a_process_that_freezes_in_a_transaction_loses_its_locks(make_app):
    frozen, thaw, held = make_app(), threading.Event(), threading.Event()
    run = frozen.start(saga, 1)
    frozen._runtime.database.expect_lease(1)

    def freeze(transaction):
        transaction.get(f"run:{run.id}")
        held.set()
        thaw.wait(PATIENCE_S)
        return transaction.get(f"run:{run.id}").state.status, transaction.connection.now_us()

    with ThreadPoolExecutor() as pool:
        job = pool.submit(frozen._runtime.engine.commit, freeze)
        assert held.wait(PATIENCE_S)
        make_app(saga).work(until_idle=True)
        assert not job.done()
        thaw.set()

        assert job.result(PATIENCE_S)[0] == "completed"


def test_a_renewal_that_lands_after_a_sweepers_first_look_saves_the_claim(make_app, clock, monkeypatch):
    agent, sweeper, load = make_app(), make_app(), Transaction.load
    run = agent.enqueue("task")
    claim = agent.claim(worker="agent", lease=30)
    clock.tick(30)

    def renew_first(transaction, streams, **options):
        monkeypatch.undo()
        claim.heartbeat()
        load(transaction, streams, **options)

    monkeypatch.setattr(Transaction, "load", renew_first)

    assert sweeper.claim(worker="rival") is None
    assert types(run)[-1] == "TaskClaimed"


def test_a_rival_that_read_a_run_just_before_its_probe_sends_no_second(make_app, clock, monkeypatch):
    guarded, first, second = Saga("guarded"), make_app(), make_app()
    guarded.remote("call", retry=Retry(max_attempts=1), breaker=Breaker("api", 1, 30, when_open="wait"))
    first.start_many(guarded, range(3))
    first.claim(worker="first").fail("down")
    clock.tick(30)
    admit, picked, overtaken = Breakers.admit, threading.Event(), threading.Event()

    def in_turn(*arguments):
        if picked.is_set():
            overtaken.set()
            probe.result(PATIENCE_S)
        else:
            picked.set()
            overtaken.wait(PATIENCE_S)
        return admit(*arguments)

    monkeypatch.setattr(Breakers, "admit", in_turn)
    with ThreadPoolExecutor() as pool:
        probe = pool.submit(first.claim, worker="first")
        assert picked.wait(PATIENCE_S)
        assert (second.claim(worker="second"), probe.result().attempt) == (None, 1)


def test_a_held_root_holds_its_children_and_no_other_run(app, engine):
    part = Saga("part")
    part.remote("work")
    root = drained(
        app, saga_of(lambda ctx: ctx.gather([ctx.spawn(f"{n}", part) for n in range(40)]), name="root")
    )
    free = app.start(part)

    with holding(engine, root):
        assert (app.claim(worker="agent").run_id, app.claim(worker="agent")) == (free.id, None)

    assert app.claim(worker="agent").run_id.startswith(f"{root.id}/")
