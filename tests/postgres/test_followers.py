"""A reader that follows positions skips nothing, in whatever order transactions commit."""

import json
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers import PATIENCE_S, saga_of

pytestmark = pytest.mark.parametrize("backend", ["postgres", "pgbouncer"])
saga = saga_of(lambda ctx: None)


def started(events):
    return [event.stream for event in events if event.type == "RunStarted"]


@pytest.mark.parametrize("end", ["commit", "rollback"])
def test_a_follower_stops_before_an_open_transaction_and_nobody_else_does(make_app, engine, end):
    app = make_app()
    with engine.connect() as rolled_back:
        app.start(saga, id="an old gap", session=rolled_back)
    app.start(saga, id="before")
    with engine.connect() as slow:
        app.start(saga, id="slow", session=slow)
        assert make_app().run(saga, id="quick").status().status == "completed"
        time.sleep(0.5)
        # A process that has never read before knows as much.
        seen = make_app().events()
        assert (started(seen), app.events(after=seen[-1].position)) == (["run:before"], [])
        getattr(slow, end)()

    rest = app.events(after=seen[-1].position)
    assert started(rest) == (["run:slow", "run:quick"] if end == "commit" else ["run:quick"])


def test_any_writer_holds_followers_back_until_its_savepoint_is_undone(app, engine):
    raw = "INSERT INTO orchestrator_events VALUES (DEFAULT, 'raw', 1, 'Raw', 1, 0, 'x', NULL, '{}', '')"
    app.start(saga, id="first")
    with engine.begin() as connection:
        for number in range(2):
            savepoint = connection.begin_nested()
            connection.exec_driver_sql(raw)
            app.start(saga, id=str(number))
            assert len(started(app.events())) == number + 1
            savepoint.rollback()
            assert len(started(app.events())) == number + 2


def test_other_schemas_and_a_users_own_locks_hold_nobody_back(app, url, engine):
    with type(app)(f"{url}_other") as neighbour, engine.connect() as connection:
        neighbour.start(saga, session=connection)
        connection.exec_driver_sql("SELECT pg_advisory_xact_lock_shared(1), pg_advisory_xact_lock_shared(-1)")
        app.start(saga, id="one")

        assert started(app.events()) == ["run:one"]


def test_followers_miss_nothing_of_four_writers_who_commit_out_of_order(make_app, engine, spawn, sql):
    app, followed = make_app(saga), []
    app.start(saga)
    command = spawn("-m", "orchestrator", "events", "--follow", "--json", stdout=subprocess.PIPE)

    def write(seed):
        chance, own = random.Random(seed), make_app()
        with engine.connect() as connection:
            for _ in range(25):
                own.start(saga, session=connection)
                time.sleep(chance.random() * 0.02)
                connection.commit() if chance.random() < 0.8 else connection.rollback()

    def follow():
        page = app.events(after=followed[-1] if followed else 0, limit=50)
        followed.extend(event.position for event in page)
        return page

    with make_app(saga).worker(), ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(write, seed) for seed in range(4)]
        while not all(writer.done() for writer in writers):
            follow()
        assert [writer.result(PATIENCE_S) for writer in writers] == [None] * 4
    while follow():
        pass
    stored = [position for (position,) in sql("SELECT position FROM orchestrator_events ORDER BY 1")]

    assert followed == stored
    assert len(stored) < stored[-1], "rollbacks have left gaps"
    assert [json.loads(command.stdout.readline())["position"] for _ in stored] == stored
