"""Who is woken, by what, and whose clock counts."""

import threading
from contextlib import closing

import pytest
from freezegun import freeze_time
from sqlalchemy import make_url
from sqlalchemy.orm import Session

from orchestrator.store.postgres import listener
from tests.helpers import PATIENCE_S, chain, eventually, recording, saga_of, types


def listening(app):
    return eventually(lambda: app._runtime.database._listener._subscribed)


def test_notifications_alone_carry_a_start_a_cancel_and_an_end(make_app, engine, no_polling):
    saga = saga_of(lambda ctx: ctx.input or eventually(lambda: ctx.cancelled))
    client, host = make_app(), make_app(saga)
    with host.worker(lease=3_600):
        listening(host)
        assert client.start(saga, 1).result(PATIENCE_S) == 1
        assert client.start(saga, 2, delay=0.05).result(PATIENCE_S) == 2
        with Session(engine) as session, session.begin():
            joined = client.start(saga, 3, session=session)
        assert joined.result(PATIENCE_S) == 3

        run = client.start(saga)
        eventually(lambda: "TaskClaimed" in types(run))
        run.cancel()
        assert run.wait(PATIENCE_S).steps["<lambda>"].result is True


def test_polling_alone_does_too(make_app, monkeypatch):
    monkeypatch.setattr("orchestrator.store.postgres.connection.channel", lambda *_: "nobody_listens")
    saga = saga_of(lambda ctx: 1)
    with make_app(saga).worker(lease=3_600):
        assert make_app().start(saga).result(PATIENCE_S) == 1


def test_a_commit_notifies_once_and_only_of_what_others_can_use(app, url, postgres):
    saga, schema = recording([], chain("abc")), make_url(url).query["schema"]
    with postgres.connect(autocommit=True) as spy:
        payloads = []
        spy.add_notify_handler(lambda notice: payloads.append(notice.payload))
        spy.execute(f"LISTEN {listener.channel(schema, 'ready')}")
        app.start_many(saga, range(100))
        app.run(saga)
        spy.execute(f"NOTIFY {listener.channel(schema, 'ready')}, 'end'")

        assert [payload == "end" for payload in payloads] == [False, True]


@pytest.mark.parametrize("wrong", ["2001-01-01", "2090-01-01"])
def test_a_machine_with_a_wrong_clock_steals_nothing_and_fires_nothing_early(make_app, wrong):
    app = make_app()
    held, later = app.enqueue("task"), app.enqueue("task", delay=3_600)
    app.claim(worker="first", lease=3_600)
    with freeze_time(wrong):
        confused = make_app()
        assert confused.claim(worker="second") is None
        run = confused.start(saga_of(lambda ctx: 1), delay=0.05)
        with confused.worker(name="w"):
            assert run.result(PATIENCE_S) == 1
            assert [each.state for each in confused.workers()] == ["busy", "idle", "idle"]
        assert len(confused.runs(since=600)) == 3

    assert (types(held)[-1], types(later)[-1]) == ("TaskClaimed", "TaskEnqueued")
    assert abs(run.status().created_at - held.status().created_at).total_seconds() < PATIENCE_S


def test_an_application_returns_to_three_connections_and_close_ends_them(url, postgres, app, monkeypatch):
    monkeypatch.setattr("orchestrator.store.postgres.pool.LINGER_S", 0.2)

    def connections():
        return len(postgres.sql("SELECT FROM pg_stat_activity WHERE application_name = 'counted'"))

    together = threading.Barrier(20)
    saga = saga_of(lambda ctx: together.wait(PATIENCE_S) and len(counted.runs()))
    with closing(type(app)(f"{url}&application_name=counted")) as counted, counted.worker():
        assert {run.wait(PATIENCE_S).status for run in counted.start_many(saga, range(20))} == {"completed"}
        listening(counted)
        eventually(lambda: connections() == 3)

    eventually(lambda: connections() == 0)
