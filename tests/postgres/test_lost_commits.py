"""The connection drops around `COMMIT`, so the client cannot know what became of it."""

from contextlib import ExitStack, closing, suppress

import pytest
from sqlalchemy import text

from orchestrator import Orchestrator, Retry, StoreError
from tests.helpers import chain, recording, saga_of, types
from tests.servers.hangs import frozen
from tests.servers.proxy import Proxy

either_way = pytest.mark.parametrize("how", ["done", "dropped"])
saga = saga_of(lambda ctx: None)


@pytest.fixture
def proxy(postgres):
    with closing(Proxy(postgres)) as proxy:
        yield proxy


@pytest.fixture
def app(proxy, url):
    with Orchestrator(proxy.reroute(url)) as app:
        yield app


@either_way
def test_a_start_makes_one_run_and_a_versioned_cancel_no_false_conflict(app, proxy, how):
    proxy.cut_next_commit(how)
    run = app.start(saga)
    proxy.cut_next_commit(how)
    run.cancel(expected_version=2)

    assert (proxy.cuts, [each.id for each in app.runs()]) == (2, [run.id])
    assert types(run) == ["RunStarted", "TaskEnqueued", "UndoStarted", "TaskCancelled", "RunEnded"]


@either_way
def test_a_worker_keeps_the_claim_that_came_with_a_result(app, proxy, how):
    calls = []
    run = app.start(recording(calls, chain("ab"), retry=Retry(1)))
    proxy.cut_next_commit(how, b"TaskCompleted")
    app.work(until_idle=True)

    assert (proxy.cuts, calls, run.status().status) == (1, [("do", "a"), ("do", "b")], "completed")
    assert types(run).count("TaskClaimed") == types(run).count("TaskCompleted") == 2


@either_way
def test_an_agent_gets_the_one_task_that_it_claimed(app, proxy, how):
    first, second = app.enqueue("task"), app.enqueue("task")
    proxy.cut_next_commit(how)
    claim = app.claim(worker="agent")
    proxy.cut_next_commit(how)
    claim.complete(1)

    assert (proxy.cuts, first.result(0), types(second)[-1]) == (2, 1, "TaskEnqueued")


def test_a_commit_that_is_still_on_its_way_is_ended_and_made_once(app, proxy):
    run = app.start(saga)
    proxy.cut_next_commit("held")
    run.cancel(expected_version=2)
    with suppress(OSError):
        proxy.release()

    assert (proxy.cuts, types(run).count("UndoStarted")) == (1, 1)


def test_a_doubt_that_cannot_be_settled_is_said_to_be_one(app, proxy, postgres, monkeypatch):
    """The server process is frozen with the commit in its socket, so it can be neither awaited nor ended."""
    app.runs()
    with ExitStack() as thaw:

        def freeze_first(*arguments):
            thaw.enter_context(frozen(postgres.backends("state = 'idle in transaction'")))
            cut(*arguments)

        cut = proxy._cut
        monkeypatch.setattr(proxy, "_cut", freeze_first)
        proxy.cut_next_commit("done")
        with pytest.raises(StoreError, match="may or may not have been stored"):
            app.start(saga, id="once")

    assert types(app.start(saga, id="once")) == ["RunStarted", "TaskEnqueued"]


@either_way
def test_a_checkpoint_and_a_transaction_are_each_stored_once(app, proxy, sql, url, how):
    calls, table = [], f"{url.partition('?schema=')[2]}.ledger"
    app.runs()
    sql("CREATE TABLE ledger (amount INTEGER UNIQUE)")

    def write(session):
        session.execute(text(f"INSERT INTO {table} VALUES (1)"))
        if proxy.cuts < 2:
            proxy.cut_next_commit(how, b"Checkpointed")

    def step(ctx):
        ctx.checkpoint("ask", lambda: calls.append(proxy.cut_next_commit(how, b"Checkpointed")))
        ctx.transaction("pay", write)

    run = app.run(saga_of(step, retry=Retry(1)))

    assert (run.status().status, proxy.cuts, len(calls), sql("TABLE ledger")) == ("completed", 2, 1, [(1,)])
