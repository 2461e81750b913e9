"""A trigger that raises, or a lock held from outside, makes the real database fail for a while."""

import logging
import sqlite3
import threading
import time
from contextlib import closing

import pytest

from orchestrator import StoreError
from orchestrator.store.sqlite.connection import WAL_BYTES
from tests.helpers import PATIENCE_S, eventually, saga_of, types, writer


def break_table(sql, table):
    sql(f"CREATE TRIGGER fault BEFORE INSERT ON orchestrator_{table} BEGIN SELECT RAISE(ABORT, 'fault'); END")


def test_commits_are_durable_and_the_wal_stays_small(app, tmp_path):
    sizes = []
    for _ in range(30):
        app.enqueue("task", "x" * 500_000)
        sizes.append((tmp_path / "orchestrator.db-wal").stat().st_size)
    settings = [
        writer(app).execute(f"PRAGMA {name}").fetchone()[0] for name in ("journal_mode", "synchronous")
    ]

    assert settings == ["wal", 2]
    assert max(sizes) < 2 * WAL_BYTES


def test_a_failed_renewal_is_logged_and_tried_again(app, sql, caplog):
    finish = threading.Event()
    with app.worker(lease=3), caplog.at_level(logging.WARNING):
        run = app.start(saga_of(lambda ctx: finish.wait(PATIENCE_S)))
        break_table(sql, "leases")
        eventually(lambda: "will keep trying" in caplog.text)
        sql("DROP TRIGGER fault")
        eventually(lambda: sql("SELECT * FROM orchestrator_leases"))
        finish.set()
        run.wait(PATIENCE_S)

    assert types(run).count("TaskClaimed") == 1


def test_a_result_outlasts_a_failing_database(app, sql, caplog):
    finish, calls = threading.Event(), []
    with app.worker():
        run = app.start(saga_of(lambda ctx: calls.append(finish.wait(PATIENCE_S)) or "kept"))
        break_table(sql, "runs")
        finish.set()
        eventually(lambda: "will keep trying" in caplog.text)
        with pytest.raises(StoreError, match="fault"):
            app.enqueue("task")
        sql("DROP TRIGGER fault")

        assert (run.result(PATIENCE_S), calls) == ("kept", [True])
    assert len(app.runs()) == 1
    assert run.replay() == run.status()


def test_a_worker_that_is_waited_for_gives_up_on_a_failing_database(app, sql):
    app.runs()

    with pytest.raises(StoreError, match="fault"):
        app.run(saga_of(lambda ctx: break_table(sql, "events")))


def test_losing_renewals_and_heartbeats_costs_only_an_early_expiry(app, sql, clock):
    run = app.enqueue("task")
    claim = app.claim(worker="first", lease=30)
    clock.tick(20)
    claim.heartbeat()
    sql("DELETE FROM orchestrator_leases")
    clock.tick(10)
    app.claim(worker="second").complete("done")

    assert run.result(0) == "done"


def test_a_lock_held_past_the_lease_costs_no_attempt(make_app, tmp_path):
    finish = threading.Event()
    saga = saga_of(lambda ctx: finish.wait(PATIENCE_S))
    app = make_app(saga)
    with make_app(saga).worker(lease=1, queues=["other"]), app.worker(lease=1):
        run = app.start(saga)
        with closing(sqlite3.connect(tmp_path / "orchestrator.db", timeout=PATIENCE_S)) as hog:
            hog.execute("BEGIN IMMEDIATE")
            time.sleep(2)
        time.sleep(1)
        finish.set()
        run.wait(PATIENCE_S)

    assert "LeaseExpired" not in types(run)
