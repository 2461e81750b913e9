import logging
import signal
import subprocess
import threading
import time
from pathlib import Path

import dramatiq
import pytest
from sqlalchemy.orm import Session

from orchestrator import (
    DefinitionError,
    Entity,
    InvalidInput,
    Orchestrator,
    Queue,
    Retry,
    Saga,
    step,
    workflow,
)
from tests.helpers import PATIENCE_S, chain, eventually, one_step, recording, saga_of, write
from tests.servers.base import free_port
from tests.servers.postgres import PASSWORD

QUEUE = "orchestrator.default"
SHOP = """
    import os, time
    from pathlib import Path
    import dramatiq
    from orchestrator import Orchestrator, Saga

    saga = Saga("saga")

    @saga.step
    def slow(ctx):
        Path("began").touch()
        while ctx.input == "wait" and not Path("go").exists():
            time.sleep(0.01)
        return os.getpid()

    app = Orchestrator(sagas=[saga], broker=os.environ["BROKER"])
    broker = app.broker

    @dramatiq.actor(broker=broker)
    def touch(name):
        Path(name).touch()
"""


def wake(queue=QUEUE, actor="orchestrator.wake", args=(), **kwargs):
    return dramatiq.Message(queue_name=queue, actor_name=actor, args=args, kwargs=kwargs, options={})


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_plain_dramatiq_runs_steps_beside_its_actors_and_lets_them_finish(server, spawn, app, monkeypatch):
    monkeypatch.setenv("BROKER", server.url())
    write("shop.py", SHOP)
    fleet = spawn("-m", "dramatiq", "shop:broker", "--processes", 1, "--threads", 3, stderr=subprocess.PIPE)
    saga = Saga("saga")
    saga.step(lambda ctx: None, name="slow")
    unaware = app.start(saga, "wait")
    eventually(Path("began").exists)
    server.inject(
        "default", wake("default", "touch", ["touched"]).copy(options={"redis_message_id": "1"}).encode()
    )
    eventually(Path("touched").exists)
    [worker] = app.workers()
    fleet.send_signal(signal.SIGTERM)
    eventually(lambda: app.workers()[0].state == "draining")
    Path("go").touch()

    assert (fleet.wait(PATIENCE_S), unaware.result(0), worker.concurrency) == (0, worker.pid, 3)
    assert (app.workers()[0].state, PASSWORD.encode() in fleet.stderr.read()) == ("stopped", False)


def test_retries_timers_and_undo_stay_in_the_log(server, make_app, hosted):
    calls = []
    saga = recording(calls, chain("ab"), fail="b")
    flaky = saga_of(lambda ctx: 1 / (ctx.attempt - 1), name="flaky", retry=Retry(initial_delay=0.05))
    own = make_app(broker=server.url()).broker
    app = make_app(saga, flaky, broker=own)
    with hosted(own):
        undone, retried = app.start(saga, delay=0.05), app.start(flaky)

        assert (undone.wait(PATIENCE_S).status, retried.result(PATIENCE_S)) == ("compensated", 1)
    assert calls == [("do", "a"), ("do", "b"), ("undo", "b"), ("undo", "a")]
    assert (app.broker, server.depth(f"{QUEUE}.DQ")) == (own, 0)


def test_a_workflow_calls_a_step_on_another_queue_and_an_entity(server, make_app, hosted):
    train, counter = step(lambda ctx: "gpu", name="train", queue="gpu"), Entity("counter", state=list)
    count = counter.handler(lambda ctx, state: len(state), name="count")
    flow = workflow(lambda ctx: [train(ctx), ctx.entity(counter, "a").call(count)], name="flow")
    app = make_app(flow, entities=[counter], broker=server.url())

    with hosted(app.broker):
        assert app.start(flow).result(PATIENCE_S) == ["gpu", 0]


@pytest.mark.parametrize("backend", ["pgbouncer"])
def test_a_message_alone_wakes_a_host(server, make_app, hosted, no_polling, monkeypatch, engine):
    monkeypatch.setenv("ORCHESTRATOR_LEASE", "1h")
    monkeypatch.setattr("orchestrator.worker.dramatiq.middleware.REFILL_S", 3_600)
    saga = saga_of(lambda ctx: done.release())
    done, client, host = (
        threading.Semaphore(0),
        make_app(broker=server.url()),
        make_app(saga, broker=server.url()),
    )
    with hosted(host.broker):
        eventually(host.workers)
        make_app().start(saga)
        assert not done.acquire(timeout=0.3)
        client.start(saga)
        assert done.acquire(timeout=PATIENCE_S) and done.acquire(timeout=PATIENCE_S)
        with Session(engine) as session, session.begin():
            client.start(saga, session=session)

        assert done.acquire(timeout=PATIENCE_S)


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_a_wiped_broker_is_refilled_from_the_log_once(server, make_app, hosted, monkeypatch):
    monkeypatch.setattr("orchestrator.worker.dramatiq.middleware.REFILL_S", 0.1)
    saga = saga_of(lambda ctx: "cpu")
    saga.step(lambda ctx: "gpu", name="train", queue="gpu")
    # It knows no broker, which is also how a sender looks that died between its commit and its message.
    run = make_app().start(saga)
    with hosted(make_app(saga, broker=server.url()).broker, queues={"default"}):
        for _ in range(2):
            eventually(lambda: server.depth("orchestrator.gpu"))
            server.wipe("orchestrator.gpu", QUEUE)
        time.sleep(0.6)
        assert (server.depth("orchestrator.gpu"), run.status().steps["train"].status) == (1, "ready")

    with hosted(make_app(saga, broker=server.url()).broker, queues={"gpu"}):
        assert run.result(PATIENCE_S) == "gpu"
        eventually(lambda: not server.depth("orchestrator.gpu"))


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_doubled_foreign_and_malformed_messages_harm_nothing(server, make_app, hosted):
    calls = []
    saga = recording(calls, chain("ab"))
    app = make_app(saga, broker=server.url())
    with hosted(app.broker) as worker:
        run = app.start(saga, delay=0.2)
        for message in (
            wake(),
            wake(),
            wake(),
            wake(args=[run.id, {"x": None}], result=1),
            wake(actor="other"),
        ):
            app.broker.enqueue(message)
        for body in (b"", b"\xff\x00", b"[]", b'{"actor_name": "orchestrator.wake"}'):
            server.inject(QUEUE, body)
        eventually(lambda: not server.depth(QUEUE))

        assert run.result(PATIENCE_S) == app.start(saga).result(PATIENCE_S) == "b"
        assert all(thread.is_alive() for thread in worker.workers)
    assert calls == [("do", "a"), ("do", "b")] * 2


def test_a_step_outlasts_rabbitmqs_acknowledgement_timeout(rabbitmq, make_app, hosted):
    saga = saga_of(lambda ctx: time.sleep(rabbitmq.ACK_TIMEOUT_S * 2.5), retry=Retry(1))
    app, before = make_app(saga, broker=rabbitmq.url()), rabbitmq.log().count("timed out")
    run = make_app(broker=rabbitmq.url()).start(saga)
    with hosted(app.broker, worker_threads=1):
        assert run.wait(PATIENCE_S).status == "completed"
    assert rabbitmq.log().count("timed out") == before

    # An actor that is as slow does meet the timeout.
    other, timed_out = make_app(broker=rabbitmq.url()).broker, threading.Event()
    dramatiq.actor(lambda: timed_out.wait(PATIENCE_S) and None, broker=other).send()
    with hosted(other):
        eventually(lambda: rabbitmq.log().count("timed out") > before)
        timed_out.set()


def test_work_goes_on_while_the_broker_is_down_and_messages_resume(server, make_app, hosted, caplog):
    saga = saga_of(lambda ctx: 1)
    client, stray = make_app(broker=server.url()), saga_of(lambda ctx: 1, name="stray", queue="gpu")
    with hosted(make_app(saga, broker=server.url()).broker), caplog.at_level(logging.WARNING):
        assert client.start(saga).result(PATIENCE_S) == 1
        server.stop(signal.SIGKILL)
        try:
            assert client.start(saga).result(PATIENCE_S) == 1
            eventually(lambda: "No work is lost" in caplog.text)
        finally:
            server.start()
        client.start(stray)

        eventually(lambda: server.depth("orchestrator.gpu"))
        assert client.start(saga).result(PATIENCE_S) == 1
        eventually(lambda: not server.depth(QUEUE))
    assert PASSWORD not in caplog.text


def test_a_host_that_boots_before_its_database_keeps_trying(redis, postgres, hosted, caplog, monkeypatch):
    monkeypatch.setattr("orchestrator.worker.dramatiq.middleware._RETRY_S", 0.05)
    name = f"late_{free_port()}"
    saga = saga_of(lambda ctx: 1)
    with Orchestrator(postgres.url(name), sagas=[saga], broker=redis.url()) as app, hosted(app.broker):
        eventually(lambda: "createdb" in caplog.text)
        postgres.sql(f"CREATE DATABASE {name}")
        # A start would share the error of a try at connecting that is still under way.
        eventually(lambda: postgres.sql(f"SELECT FROM pg_stat_activity WHERE datname = '{name}'"))

        assert app.start(saga).result(PATIENCE_S) == 1


def test_a_short_lived_client_sends_its_message_and_many_starts_share_one(server, spawn, url):
    script = f"""
        from orchestrator import Orchestrator, Saga
        saga = Saga("saga")
        saga.step(lambda ctx: 1)
        app = Orchestrator(broker="{server.url()}")
        app.enqueue("for an outside agent", queue="gpu")
        for _ in range(100):
            app.start(saga)
    """

    assert spawn(write("client.py", script)).wait() == 0
    assert (eventually(lambda: server.depth(QUEUE)), server.depth("orchestrator.gpu")) == (1, 0)


def test_a_wrong_lease_stops_a_host_at_its_import(redis, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_LEASE", "30 secs")

    with pytest.raises(InvalidInput, match="ORCHESTRATOR_LEASE '30 secs' is not a duration"):
        Orchestrator(broker=redis.url())


def test_doctor_names_a_wrong_broker_password_without_showing_it(server, cli, app, monkeypatch):
    app.runs()
    monkeypatch.setenv("BROKER", server.url())
    assert cli("doctor", write("shop.py", SHOP), "--json").json()["checks"][-1]["check"] == "broker"

    monkeypatch.setenv("BROKER", server.url().replace(PASSWORD, f"{PASSWORD}-not"))
    result = cli("doctor", "shop.py")
    assert (result.code, "Check the user and password" in result.out) == (1, True)
    assert PASSWORD not in result.out + result.err


@pytest.mark.parametrize(
    "form", ["kafka://u:{}@host", "u:{}@host", "redis://:{}@host:port", "amqp://u:a/{}@host", ""]
)
def test_a_wrong_broker_url_is_refused_without_its_password(redis, form):
    with pytest.raises(InvalidInput, match="broker URL") as raised:
        Orchestrator(broker=form.format(PASSWORD))

    assert PASSWORD not in str(raised.value)
    with pytest.raises(DefinitionError, match="no broker"):
        Orchestrator().broker  # noqa: B018


@pytest.mark.parametrize("server", ["redis"], indirect=True)
def test_tags_pins_limits_and_stealing_hold_through_dramatiq(server, make_app, hosted, monkeypatch, caplog):
    go, inside, peaks = threading.Event(), [], []

    def limited(ctx):
        inside.append(ctx.run_id)
        peaks.append(len(inside))
        time.sleep(0.005)
        inside.remove(ctx.run_id)

    dealt = saga_of(lambda ctx: go.wait(PATIENCE_S) if ctx.worker == "stuck" else None, name="dealt")
    narrow = saga_of(limited, name="narrow", queue="gpu", requires=["gpu"], pin="quick")
    queues = [Queue("default", policy="round_robin"), Queue("gpu", concurrency=2)]
    stuck, quick = (make_app(dealt, narrow, broker=server.url(), queues=queues) for _ in range(2))
    monkeypatch.setenv("ORCHESTRATOR_WORKER", "stuck")
    with hosted(stuck.broker, worker_threads=1, queues={"default", "gpuu"}):
        monkeypatch.setenv("ORCHESTRATOR_WORKER", "quick")
        monkeypatch.setenv("ORCHESTRATOR_TAGS", "gpu")
        with hosted(quick.broker):
            eventually(lambda: len(quick.workers()) == 2)
            quick.start_many(dealt, range(12))
            quick.start_many(narrow, range(12))
            eventually(lambda: len(quick.runs(status="running")) == 1)
            go.set()

    assert (max(peaks), [each.steals for each in quick.workers()]) == (2, [5, 0])
    assert "--queues has 'gpuu', which no saga or actor names. Did you mean 'gpu'?" in caplog.text


def test_a_hosts_policy_file_applies_to_a_run_that_was_started_without(redis, make_app, hosted, monkeypatch):
    saga = one_step(lambda ctx: 1 / 0)
    run = make_app(saga).start(saga)
    monkeypatch.setenv("ORCHESTRATOR_POLICIES", write("p.yaml", "max_attempts: 1"))

    with hosted(make_app(saga, broker=redis.url()).broker):
        status = run.wait(PATIENCE_S)

    assert (status.status, status.steps["step"].attempts) == ("compensated", 1)
