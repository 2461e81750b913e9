import itertools
import logging
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from orchestrator import NotFound, Orchestrator, Retry, StoreError
from orchestrator.store.postgres.reconnect import ReconnectingConnection
from tests.helpers import PATIENCE_S, eventually, saga_of, types
from tests.servers.postgres import PASSWORD
from tests.servers.proxy import Proxy

saga = saga_of(lambda ctx: "done")
CRASH = getattr(signal, "SIGQUIT", None)


def listeners(postgres):
    return len(postgres.sql("SELECT FROM pg_stat_activity WHERE query ~ '^LISTEN orchestrator_(work|ready)'"))


@pytest.mark.parametrize("how", [None, CRASH])
def test_an_idle_worker_listens_again_after_a_restart(make_app, postgres, no_polling, how):
    client = make_app()
    with make_app(saga).worker(lease=3_600):
        assert client.start(saga).result(PATIENCE_S) == "done"
        postgres.restart(how)
        eventually(lambda: listeners(postgres) == 1)

        assert client.start(saga).result(PATIENCE_S) == "done"


@pytest.mark.parametrize("backend", ["postgres", "pgbouncer"])
def test_an_outage_longer_than_the_lease_costs_no_attempt(make_app, postgres, caplog, monkeypatch, backend):
    monkeypatch.setattr("orchestrator.store.postgres.reconnect.RECONNECT_S", 0.2)
    monkeypatch.setattr("orchestrator.worker.worker._GIVE_UP_S", 0.2)
    running, finish = threading.Semaphore(0), [threading.Event(), threading.Event()]
    saga = saga_of(lambda ctx: running.release() or finish[ctx.input].wait(PATIENCE_S))
    app = make_app(saga)
    runs = app.start_many(saga, [0, 1])
    with ThreadPoolExecutor() as pool, make_app().worker(lease=1), caplog.at_level(logging.WARNING):
        working = pool.submit(app.work, until_idle=True, lease=1)
        waiting = pool.submit(make_app().get(runs[1].id).result, PATIENCE_S)
        assert running.acquire(timeout=PATIENCE_S) and running.acquire(timeout=PATIENCE_S)
        postgres.stop()
        finish[0].set()
        time.sleep(2)
        postgres.start()
        runs[0].wait(PATIENCE_S)
        time.sleep(1.5)
        finish[1].set()

        assert (waiting.result(), working.result()) == (True, None)
    assert [types(run).count("TaskClaimed") for run in runs] == [1, 1]
    assert "again" in caplog.text
    assert PASSWORD not in caplog.text


def test_an_outage_does_not_time_out_a_step_that_has_finished(make_app, postgres):
    running, finish = threading.Event(), threading.Event()
    saga = saga_of(lambda ctx: running.set() or finish.wait(PATIENCE_S), timeout=3, retry=Retry(1))
    app = make_app(saga)
    with app.worker():
        run = app.start(saga)
        assert running.wait(PATIENCE_S)
        postgres.stop()
        finish.set()
        time.sleep(3)
        postgres.start()

        assert run.result(PATIENCE_S) is True and "TimeoutMoved" in types(run)


def test_a_result_whose_first_commit_was_lost_is_not_timed_out_either(postgres, url, monkeypatch):
    look_up = ReconnectingConnection.was_committed
    monkeypatch.setattr(
        ReconnectingConnection, "was_committed", lambda *arguments: time.sleep(1) or look_up(*arguments)
    )
    saga = saga_of(lambda ctx: "done", timeout=1, retry=Retry(1))
    with closing(Proxy(postgres)) as proxy, Orchestrator(proxy.reroute(url)) as app:
        proxy.cut_next_commit("dropped", b"TaskCompleted")
        run = app.run(saga)

        assert (run.result(), proxy.cuts) == ("done", 1) and "TimeoutMoved" in types(run)


def test_a_caller_is_told_of_a_server_that_stays_away_and_a_follower_waits(app, postgres, spawn, monkeypatch):
    monkeypatch.setattr("orchestrator.store.postgres.reconnect.RECONNECT_S", 0.2)
    app.enqueue("task")
    follower = spawn("-m", "orchestrator", "events", "--follow", stdout=subprocess.PIPE)
    assert b"PlanRecorded" in follower.stdout.readline()
    postgres.stop()
    try:
        for use in (app.runs, lambda: app.claim(worker="agent")):
            with pytest.raises(StoreError, match=r"refused.*that it runs"):
                use()
    finally:
        postgres.start()
    app.enqueue("task", id="after")

    assert any(b"after" in line for line in follower.stdout)


def test_each_dropped_connection_gets_its_own_time_to_come_back(app, postgres, monkeypatch):
    monkeypatch.setattr("orchestrator.store.postgres.reconnect.RECONNECT_S", 0)
    run = app.enqueue("task")
    run.status()
    for _ in range(2):
        postgres.restart()
        with pytest.raises(NotFound):
            run.replay(at=99)


def test_nothing_is_believed_of_a_database_that_went_back_in_time(postgres):
    live, running, finish = postgres.new_database(), threading.Event(), threading.Event()
    saga = saga_of(lambda ctx: 1, name="saga")
    saga.step(lambda ctx: running.set() or finish.wait(PATIENCE_S), name="second")
    with Orchestrator(postgres.url(live)) as app:
        run = app.start(saga)
        app.close()
        backup = postgres.new_database(f"TEMPLATE {live}")
        with app.worker():
            assert running.wait(PATIENCE_S)
            postgres.sql(f"DROP DATABASE {live} WITH (FORCE)")
            finish.set()
            postgres.sql(f"ALTER DATABASE {backup} RENAME TO {live}")

            assert run.result(PATIENCE_S) is True
        assert [event.version for event in run.events()] == list(range(1, 9))


def test_a_first_connection_that_is_lost_at_any_message_raises_only_our_error(app, postgres, url):
    app.runs()
    with closing(Proxy(postgres)) as proxy:
        for messages in itertools.count():
            proxy.cut_after(messages)
            with Orchestrator(proxy.reroute(url)) as fresh, suppress(StoreError):
                fresh.runs()
            if proxy.cuts == messages:
                break

    assert messages > 8


def test_a_caller_is_told_what_to_do_about_a_full_disk(app, sql):
    """The server's words, as `tests/chaos/` meets them on a disk that is really full."""
    app.runs()
    sql(
        "CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
        "RAISE disk_full USING MESSAGE = 'could not extend file: No space left on device'; END $$"
    )
    sql("CREATE TRIGGER no_room BEFORE INSERT ON orchestrator_events EXECUTE FUNCTION no_room()")

    with pytest.raises(StoreError, match="Free some space"):
        app.enqueue("task")
