"""A primary with a real standby: what is acknowledged, and what readers see after a promotion."""

import json
import logging
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing

import pytest
from sqlalchemy import create_engine

from orchestrator import Orchestrator, StoreError
from orchestrator.app.doctor import examine
from orchestrator.store.postgres import pipeline
from tests.helpers import PATIENCE_S, eventually, saga_of
from tests.http.servers import served
from tests.servers.fixtures import running
from tests.servers.hangs import Relay, frozen, processes_of
from tests.servers.postgres import Postgres, postgres_program
from tests.servers.standby import Standby, set_synchronous, url_of

saga = saga_of(lambda ctx: "done")


@pytest.fixture
def primary():
    with running(Postgres) as server:
        yield server


@pytest.fixture
def replication(primary):
    with closing(Relay(primary)) as relay:
        yield relay


@pytest.fixture
def standby(replication):
    with running(Standby, replication.port) as server:
        yield server


def places(events):
    return [(each.stream, each.version, each.hash) for each in events]


def test_readers_skip_nothing_after_a_failover_that_lost_commits(
    primary, standby, replication, spawn, caplog
):
    url = url_of(primary, standby)
    with Orchestrator(url) as app, served(app) as http, ExitStack() as stack:
        run = app.enqueue("task", id="open")
        kept = app.events()
        standby.catch_up(primary)
        stack.enter_context(replication.down())
        for number in range(5):
            app.enqueue("task", id=f"lost-{number}")
            run.signal("lost")
        cursor, version = app.events()[-1].position, run.events()[-1].version
        command = "-m", "orchestrator", "events", "--follow", "--json", "--db", url
        printed = [spawn(*command, *more, stdout=subprocess.PIPE).stdout for more in ([], ["open"])]
        streams = [map(json.loads, each) for each in printed]
        for path in ("/events", "/runs/open/events"):
            streams.append(frame["data"] for frame in stack.enter_context(http.follow(path)))
        for stream in streams:
            assert any(event["position"] == cursor for event in stream)

        primary.stop(signal.SIGQUIT)
        standby.promote()
        with Orchestrator(url) as other:
            # A session of the user's own is the first to append.
            with create_engine(standby.url()).begin() as session:
                other.get("open").signal("new", session=session)
            other.enqueue("task", id="new")
            new = other.events()[len(kept) :]
        with caplog.at_level(logging.WARNING):
            assert places(app.events(after=cursor)) == places(new)
        resumed = stack.enter_context(http.follow("/runs/open/events", {"Last-Event-ID": str(version)}))

        assert f"lost the event at position {cursor}" in caplog.text
        assert [next(stream)["hash"] for stream in streams] == [new[0].hash] * 4
        assert next(resumed)["data"]["hash"] == new[0].hash
        assert app.verify().ok
        caplog.clear()
        assert (places(app.events()), "lost the event" in caplog.text) == (places(kept + new), False)


def test_a_large_cached_run_forgets_what_a_failover_has_lost(primary, standby, replication):
    with Orchestrator(url_of(primary, standby)) as app:
        run = app.enqueue("task", queue="agents")
        claim = app.claim("agents", worker="ana", lease=600)
        claim.stream().write(kept := "x" * 20_000)
        standby.catch_up(primary)
        with replication.down():
            claim.stream().write("lost")
            primary.stop(signal.SIGQUIT)
            standby.promote()
        claim.stream().write("new")
        claim.complete()

        assert [chunk.value for chunk in run.stream()] == [kept, "new"]
        assert app.verify().ok


def test_a_restored_dump_issues_no_position_again(postgres):
    live, restored = postgres.new_database(), postgres.new_database()
    with Orchestrator(postgres.url(live)) as app:
        app.enqueue("task")
        dump = subprocess.check_output([postgres_program("pg_dump"), postgres.url(live)])
        app.enqueue("task")
        cursor = app.events()[-1].position
    subprocess.run([postgres_program("psql"), "-q", postgres.url(restored)], input=dump, check=True)
    with Orchestrator(postgres.url(restored)) as app:
        app.enqueue("task", id="new")
        app.enqueue("task", id="next")
        found = app.events(after=cursor)

        assert [each.stream for each in found] == ["run:new"] * 2 + ["run:next"] * 2
        assert found[-1].position == found[0].position + 3


def test_a_clean_restart_leaves_no_gap(app, postgres):
    app.enqueue("task")
    postgres.restart()
    app.enqueue("task")

    assert [each.position for each in app.events()] == [1, 2, 3, 4, 5]


def test_work_goes_on_when_a_hung_primarys_standby_is_promoted(primary, standby, monkeypatch):
    monkeypatch.setattr(pipeline, "ANSWER_S", 1.5)
    with Orchestrator(url_of(primary, standby) + "?connect_timeout=2", sagas=[saga]) as app, app.worker():
        assert app.start(saga).result(PATIENCE_S) == "done"
        standby.catch_up(primary)
        with frozen(processes_of(primary)), ThreadPoolExecutor() as pool:
            standby.promote()

            assert pool.submit(lambda: app.start(saga).result()).result(PATIENCE_S) == "done"


@pytest.mark.parametrize("how", ["pg_terminate_backend", "pg_cancel_backend"])
def test_a_commit_that_no_synchronous_standby_has_is_not_acknowledged(primary, monkeypatch, how):
    monkeypatch.setattr(pipeline, "ANSWER_S", 2)
    monkeypatch.setattr("orchestrator.store.postgres.reconnect.RECONNECT_S", 0.2)
    with Orchestrator(primary.url()) as app, ThreadPoolExecutor() as pool:
        app.enqueue("task")
        set_synchronous(primary, "absent")
        paying = pool.submit(app.enqueue, "task", id="pay")
        [pid] = eventually(lambda: primary.backends("wait_event = 'SyncRep'"))
        primary.sql(f"SELECT {how}({pid})")

        assert "may or may not have been stored" in str(paying.exception(PATIENCE_S))
        # The run can now be seen on the primary, and still a repeat is not acknowledged.
        for each in (app, Orchestrator(primary.url())):
            with pytest.raises(StoreError, match="synchronous standby"):
                each.enqueue("task", id="pay")
        assert len(primary.backends("wait_event = 'SyncRep'")) == 2
        assert any("synchronous standby" in each.detail for each in examine(app) if each.status == "fault")
        set_synchronous(primary, "")
        assert app.enqueue("task", id="pay").id == "pay"


def test_a_commit_is_acknowledged_once_a_late_standby_has_it(primary, standby, monkeypatch):
    monkeypatch.setattr(pipeline, "ANSWER_S", 1)
    set_synchronous(primary, "standby")
    with Orchestrator(primary.url()) as app, ThreadPoolExecutor() as pool:
        app.enqueue("task")
        with frozen(processes_of(standby)):
            paying = pool.submit(app.enqueue, "task", id="pay")
            assert not wait([paying], 2).done

        assert paying.result(PATIENCE_S).id == "pay"
        assert len(app.runs()) == 2


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_steps_own_transaction_waits_for_the_standby_though_that_wait_is_cancelled(primary, driver):
    calls, returned = [], threading.Event()

    def pay(ctx):
        set_synchronous(primary, "absent")
        ctx.transaction("pay", lambda session: calls.append(1))
        returned.set()

    engine = create_engine(primary.url().replace("postgresql", f"postgresql+{driver}"))
    with Orchestrator(engine) as app, ThreadPoolExecutor() as pool:
        running = pool.submit(app.run, saga_of(pay))
        [pid] = eventually(lambda: primary.backends("wait_event = 'SyncRep' AND query = 'COMMIT'"))
        primary.sql(f"SELECT pg_cancel_backend({pid})")
        is_early = returned.wait(1)
        set_synchronous(primary, "")

        assert (is_early, running.result(PATIENCE_S).status().status, calls) == (False, "completed", [1])


def test_after_a_crash_an_open_start_holds_up_no_other(primary):
    with Orchestrator(primary.url(), sagas=[saga]) as app, app.worker(lease=1):
        app.start(saga).wait(PATIENCE_S)
        primary.restart(signal.SIGQUIT)
        eventually(lambda: primary.sql("TABLE orchestrator_gaps"))
        with create_engine(primary.url()).connect() as session, ThreadPoolExecutor() as pool:
            app.start(saga, session=session)
            other = pool.submit(lambda: app.start(saga).result())
            is_done = wait([other], PATIENCE_S).done
            session.rollback()

        assert is_done


def test_without_a_primary_the_error_says_what_each_host_is(primary, standby):
    primary.stop()
    with Orchestrator(url_of(primary, standby)) as app, pytest.raises(StoreError) as raised:
        app.runs()

    assert f":{primary.port}: Connection refused; " in str(raised.value)
    assert f":{standby.port}: session is read-only)" in str(raised.value)
