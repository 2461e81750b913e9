"""A transaction that stays open is ended where that can be done, and named where it cannot."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from sqlalchemy import text

from orchestrator import Orchestrator, StoreError
from orchestrator.app.doctor import examine
from orchestrator.store.database import BLOCKING_S
from tests.helpers import PATIENCE_S, eventually, saga_of, write
from tests.servers.hangs import frozen
from tests.servers.postgres import USER

saga = saga_of(lambda ctx: "done")

SHOP = """
import os, pathlib, time
from sqlalchemy import text
from orchestrator import Retry, Saga

pay = Saga("pay")

@pay.step(retry=Retry(initial_delay=0))
def add(ctx):
    def update(session):
        session.execute(text(f"UPDATE {ctx.input}.account SET total = total + 1"))
        if os.environ.get("DAWDLE"):
            pathlib.Path("locked").touch()
            time.sleep(600)
    ctx.transaction("add", update)
"""


def locks(app):
    return [each for each in examine(app) if each.check == "locks" and each.status != "ok"]


def pid_of(connection):
    return connection.execute(text("SELECT pg_backend_pid()")).scalar()


@pytest.fixture
def schema(url, sql):
    sql("CREATE TABLE account AS SELECT 0 AS total")
    return url.partition("?schema=")[2]


@pytest.fixture
def freeze_worker(app, schema, spawn, postgres, monkeypatch, tmp_path):
    """Starts so many runs on a worker, and freezes it with one holding the row and the others waiting."""

    def freeze(count, lease):
        with monkeypatch.context() as patch:
            patch.setenv("DAWDLE", "1")
            worker = spawn("-m", "orchestrator", "worker", write("shop.py", SHOP), "--lease", lease)
        scope = {}
        exec(SHOP, scope)
        runs = app.start_many(scope["pay"], [schema] * count)
        eventually((tmp_path / "locked").exists)
        eventually(lambda: len(postgres.backends("wait_event_type = 'Lock'")) == count - 1)
        worker.send_signal(signal.SIGSTOP)
        return runs

    return freeze


def test_a_frozen_workers_transaction_ends_though_no_other_worker_runs(freeze_worker, sql):
    freeze_worker(1, "3s")
    with ThreadPoolExecutor() as pool:
        assert pool.submit(sql, "UPDATE account SET total = total RETURNING total").result(PATIENCE_S) == [
            (0,)
        ]


def test_all_of_a_frozen_workers_transactions_end_with_their_claims(app, freeze_worker, sql, postgres):
    """By their own silence, each would keep the row for a further lease."""
    runs = freeze_worker(6, "3s")
    with app.worker():
        assert [run.wait(PATIENCE_S).status for run in runs] == ["completed"] * 6

    assert sql("TABLE account") == [(6,)]
    assert postgres.log().count("terminating connection due to administrator command") >= 5


@pytest.mark.parametrize("backend", ["postgres", "pgbouncer"])
def test_an_open_signal_is_named_and_no_worker_is_blamed(app, engine):
    held, other = app.start(saga, id="held"), app.start(saga, id="other")
    with engine.connect() as earlier, engine.connect() as session, engine.connect() as later:
        app.start(saga, session=earlier)
        held.signal("paid", session=session)
        app.start(saga, session=later)
        time.sleep(BLOCKING_S)
        [finding] = [each for each in locks(app) if each.status == "fault"]
        why = str(held.explain())

        assert finding.runs == ["held"]
        assert f"Server process {pid_of(session)} " in finding.detail
        assert f"pg_terminate_backend({pid_of(session)})" in why
        assert "worker" not in why
        assert "Server process" not in str(other.explain())
    assert (locks(app), "Server process" in str(held.explain())) == ([], False)


def test_a_frozen_backend_is_named_to_a_role_that_may_only_read(app, url, postgres):
    run, schema = app.start(saga, id="held"), url.partition("?schema=")[2]
    postgres.sql(
        f"CREATE ROLE a_{schema} LOGIN PASSWORD 'x'; GRANT USAGE ON SCHEMA {schema} TO a_{schema}; "
        f"GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO a_{schema}"
    )
    as_auditor = f"postgresql://a_{schema}:x@{url.partition('@')[2]}"
    with postgres.connect() as holder, Orchestrator(as_auditor) as auditor:
        holder.execute(
            f"SELECT FROM {schema}.orchestrator_events WHERE stream = 'run:held' FOR NO KEY UPDATE"
        )
        with frozen([holder.info.backend_pid]):
            assert f"Server process {holder.info.backend_pid} (user {USER!r}" in str(
                auditor.get(run.id).explain()
            )
        # On PostgreSQL 18, the log would otherwise read as empty.
        for read in (auditor.events, auditor.verify):
            with pytest.raises(StoreError, match="permission denied for sequence"):
                read()


def test_whoever_keeps_a_steps_transaction_waiting_is_named(app, engine, schema):
    def add(ctx):
        ctx.transaction(
            "add", lambda session: session.execute(text(f"UPDATE {schema}.account SET total = 1"))
        )

    run = app.start(saga_of(add))
    with engine.connect() as holder:
        holder.execute(text("UPDATE account SET total = 5"))
        with app.worker(), closing(holder):
            [finding] = eventually(lambda: locks(app))

            assert (finding.runs, finding.status) == ([run.id], "fault")
            assert f"Server process {pid_of(holder)} " in finding.detail
            assert "`ctx.transaction` waits for" in str(run.explain())
    assert run.status().status == "completed"


def test_doctor_names_a_lock_on_a_whole_table_and_does_not_wait_for_it(app, engine):
    app.start(saga)
    with engine.connect() as holder:
        holder.execute(text("LOCK TABLE orchestrator_events"))
        time.sleep(BLOCKING_S)
        [finding] = locks(app)

        assert f"Server process {pid_of(holder)} " in finding.detail
