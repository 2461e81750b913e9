"""How often a transaction waits for PostgreSQL, and how many connections share the work."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from orchestrator import Queue, StoreError
from orchestrator.engine.group_commit import CommitHook
from orchestrator.store.postgres.connect import Dialer
from orchestrator.store.postgres.connection import PipelinedConnection
from orchestrator.store.postgres.errors import NoAnswer
from orchestrator.store.postgres.pipeline import Pipeline
from tests.helpers import PATIENCE_S, chain, eventually, recording, saga_of

pytestmark = pytest.mark.usefixtures("no_other_transactions")


class Commit(NamedTuple):
    types: set[str]
    round_trips: int


class Commits(CommitHook, list):
    """Each group commit of an application, with the round trips of all its attempts."""

    def __init__(self, app, monkeypatch):
        self._local, sync, append = threading.local(), Pipeline.sync, PipelinedConnection.append
        app._runtime.engine.attach(self)

        def counted(pipeline, **options):
            vars(self._local)["trips"] = vars(self._local).get("trips", 0) + 1
            sync(pipeline, **options)

        def noted(connection, events):
            vars(self._local).setdefault("types", set()).update(event.type for event in events)
            return append(connection, events)

        monkeypatch.setattr(Pipeline, "sync", counted)
        monkeypatch.setattr(PipelinedConnection, "append", noted)

    def prefetch(self, transaction):
        if not vars(self._local).pop("is_retry", False):
            self._local.trips, self._local.types = 0, set()

    def after_rollback(self, transaction):
        self._local.is_retry = True

    def after_commit(self, transaction):
        self.append(Commit(self._local.types, self._local.trips))

    def share_with_one_round_trip(self, event_type):
        """A few take more: a worker's first search, and a transaction that misjudged the time."""
        trips = Counter(each.round_trips for each in self if event_type in each.types)
        assert trips.total() >= 20
        return trips[1] / trips.total()


@pytest.fixture
def watch(monkeypatch):
    return lambda app: Commits(app, monkeypatch)


@pytest.mark.parametrize(
    "start",
    [
        lambda app, saga, number: app.start(saga, labels={"number": str(number)}),
        lambda app, saga, number: app.start(saga, id=f"run-{number}"),
        lambda app, saga, number: app.start_many(saga, range(20 if number else 2_000)),
        lambda app, saga, number: app.enqueue("task", key=number),
    ],
)
def test_a_start_takes_one_round_trip(app, watch, start):
    saga, commits = saga_of(lambda ctx: 1), watch(app)
    for number in reversed(range(40)):
        start(app, saga, number)

    assert commits.share_with_one_round_trip("RunStarted") >= 0.8


def test_a_result_takes_one_round_trip_and_claims_the_next_step(app, watch):
    saga, commits = recording([], chain("abc")), watch(app)
    with app.worker(lease=3_600):
        for _ in range(20):
            app.start(saga).wait(PATIENCE_S)

    assert commits.share_with_one_round_trip("TaskCompleted") >= 0.9
    assert sum("TaskClaimed" in each.types for each in commits) <= 3 * 20 + 2


@pytest.mark.parametrize("beside", ["nothing", "tasks that limits hold back"])
def test_a_start_and_a_result_take_one_round_trip_on_a_busy_worker(make_app, watch, beside):
    saga, keyed = (
        recording([], chain("abc")),
        saga_of(lambda ctx: 1, name="keyed", key=lambda ctx: "k", queue="q"),
    )
    app = make_app(saga, keyed, queues=[Queue("q", per_key=1, concurrency=1)])
    if beside != "nothing":
        app.enqueue("holder", queue="q", key="k")
        app.claim("q", worker="agent", lease=3_600)
        app.start(keyed)
        app.drain()
    make_app().start_many(saga, range(300))
    commits = watch(app)

    with app.worker(lease=3_600, concurrency=8):
        last = [app.start(saga) for _ in range(100)][-1]
        last.wait(PATIENCE_S)

    assert commits.share_with_one_round_trip("RunStarted") >= 0.8
    assert commits.share_with_one_round_trip("TaskCompleted") >= 0.8


def test_a_worker_ignores_the_ready_tasks_of_queues_that_it_does_not_serve(make_app, watch, no_polling):
    mine, other = saga_of(lambda ctx: 1, queue="mine"), saga_of(lambda ctx: 1, name="other")
    client, host = make_app(), make_app(mine, other)
    with host.worker(queues=["mine"], lease=3_600):
        client.start(mine).wait(PATIENCE_S)
        commits = watch(host)
        for _ in range(30):
            client.start(other)
        client.start(mine).wait(PATIENCE_S)

        assert len(commits) < 10


def test_a_second_commit_goes_ahead_while_the_first_waits(app):
    saga, database = saga_of(lambda ctx: 1), app._runtime.database
    app.start(saga)
    eventually(database.has_spare_writer)
    for _ in range(20):
        app.start(saga)
    sync, is_waiting, go = Pipeline.sync, threading.Event(), threading.Event()

    def slow(pipeline, meanwhile=None):
        def wait():
            meanwhile()
            is_waiting.set()
            go.wait(PATIENCE_S)

        sync(
            pipeline, wait if meanwhile and threading.current_thread().name.startswith("slow") else meanwhile
        )

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1, "slow") as caller:
        patch.setattr(Pipeline, "sync", slow)
        first = caller.submit(lambda: eventually(lambda: app.start(saga) and is_waiting.is_set()))
        assert is_waiting.wait(PATIENCE_S)
        second = app.start(saga)
        assert not first.done()
        go.set()

    assert first.result() and second.status().status == "running"


def test_concurrent_starts_of_one_run_leave_no_error_in_the_log_of_postgres(app, postgres):
    saga, errors_before = saga_of(lambda ctx: 1), postgres.log().count("duplicate key")
    app.start(saga)
    eventually(app._runtime.database.has_spare_writer)
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(lambda number: app.start(saga, id=f"run-{number // 4}"), range(200)))

    assert (len(app.runs(limit=100)), postgres.log().count("duplicate key")) == (51, errors_before)


@pytest.mark.parametrize("commit_s", [0.05, 1.3])
def test_a_pause_returns_only_after_a_claim_that_has_missed_it(make_app, commit_s):
    app, other, is_open = make_app(), make_app(), threading.Event()
    app.enqueue("task")

    def claim_slowly(transaction):
        transaction.stop_assuming()
        is_open.set()
        eventually(lambda: app.queues()[0].paused)
        time.sleep(commit_s)
        return time.monotonic()

    with ThreadPoolExecutor(1) as claimer:
        claimed_at = claimer.submit(other._runtime.engine.commit, claim_slowly)
        assert is_open.wait(PATIENCE_S)
        app.pause("default")

        assert time.monotonic() > claimed_at.result()


def test_a_pause_says_so_if_an_earlier_write_stays_open(make_app, monkeypatch):
    app, other, is_open, may_end = make_app(), make_app(), threading.Event(), threading.Event()
    monkeypatch.setattr("orchestrator.store.postgres.database.LOCK_WAIT_S", 0.1)

    def stay_open(transaction):
        transaction.stop_assuming()
        is_open.set()
        may_end.wait(PATIENCE_S)

    with ThreadPoolExecutor(1) as writer:
        writer.submit(other._runtime.engine.commit, stay_open)
        assert is_open.wait(PATIENCE_S)
        with pytest.raises(StoreError, match="'default' is paused, but"):
            app.pause("default")
        may_end.set()

    assert app.queues()[0].paused


def test_a_pause_does_not_wait_for_a_transaction_that_cannot_claim(make_app):
    app, other = make_app(), make_app()

    with other._runtime.database.user_transaction():
        app.pause("default")

    assert app.queues()[0].paused


def test_a_process_makes_do_when_postgres_has_no_connection_to_spare(app, monkeypatch):
    saga, refused = recording([], chain("abc")), []
    with app.worker(), ThreadPoolExecutor(8) as callers:
        app.start(saga).status()
        app.start(saga).wait(PATIENCE_S)

        def refuse(dialer):
            refused.append(dialer)
            raise NoAnswer(0)

        monkeypatch.setattr(Dialer, "dial", refuse)
        assert set(callers.map(lambda _: app.start(saga).result(PATIENCE_S), range(100))) == {"c"}

    assert 0 < len(refused) < 10
