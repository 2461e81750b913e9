"""A worker's life, in its status and its events."""

import threading
from contextlib import contextmanager

import pytest

from tests.helpers import PATIENCE_S, eventually, one_step, taken


def life(app, name):
    return [event.type.removeprefix("Worker") for event in app.events() if event.stream == f"worker:{name}"]


def state(app):
    return next((each.state for each in app.workers()), None)


def test_a_worker_starts_idles_works_drains_and_stops(make_app):
    loaded, finish = threading.Event(), threading.Event()

    @contextmanager
    def lifespan():
        yield loaded.wait(PATIENCE_S)

    saga = one_step(lambda ctx: finish.wait(PATIENCE_S))
    app = make_app(saga, lifespan=lifespan)
    worker = app.worker(name="w", tags=["gpu"])
    entering = threading.Thread(target=worker.__enter__)
    entering.start()
    for expected, then in (
        ("starting", loaded.set),
        ("idle", lambda: app.start(saga)),
        ("busy", worker.stop),
        ("draining", finish.set),
    ):
        eventually(lambda expected=expected: state(app) == expected)
        then()
    entering.join()
    worker.__exit__(None, None, None)

    assert (state(app), life(app, "w")) == ("stopped", ["Joined", "Draining", "Stopped"])
    assert app.events()[0].data["tags"] == ["gpu"]


def test_a_lifespan_that_fails_leaves_no_worker_starting(make_app):
    app = make_app(lifespan=lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        app.work()

    assert state(app) == "stopped"


def test_silence_is_a_death_once_and_the_next_word_a_recovery(app, make_app, clock):
    for _ in range(3):
        taken(app, "a", lease=10)
    clock.tick(10)
    assert (state(app), life(app, "a")) == ("dead", ["Joined"])
    for _ in range(2):
        make_app().drain()
    assert life(app, "a") == ["Joined", "Died"]
    taken(app, "a", lease=10)
    assert state(app) == "recovered"
    clock.tick(2)
    taken(app, "a", lease=10)
    assert state(app) == "idle"
    clock.tick(10)
    taken(app, "a", lease=10)

    assert life(app, "a") == ["Joined", "Died", "Recovered", "Died", "Recovered"]


def test_an_agents_heartbeat_keeps_it_alive(app, clock):
    app.enqueue("task")
    claim = app.claim(worker="a", lease=10)
    for _ in range(3):
        clock.tick(8)
        claim.heartbeat()

    assert (state(app), life(app, "a")) == ("busy", ["Joined"])


def test_a_second_worker_of_one_name_is_warned_of(app, make_app, caplog):
    with app.worker(name="twin"):
        eventually(app.workers)
        assert not caplog.records
        make_app().work(name="twin", until_idle=True)

    assert "A worker named 'twin' (process" in caplog.text
