"""Costs counted in round trips and in the rows that the server reads, which no machine's speed changes."""

from functools import partial

import pytest

from orchestrator import Queue
from orchestrator.rules.lanes import read_lane
from orchestrator.scheduling import worker_transactions
from orchestrator.scheduling.claim import Claimant
from orchestrator.store.postgres.pipeline import Pipeline
from orchestrator.worker.settings import for_agent
from tests.costs import READ
from tests.helpers import PATIENCE_S, flood_under_policies, saga_of

AGENT = for_agent("agent", "default", 3_600, ())


def claim(transaction):
    claimant = Claimant(AGENT.name, AGENT.lease_s, lambda lane: AGENT.serves(read_lane(lane)))
    return worker_transactions.claim_for_agent(transaction, claimant, AGENT.heartbeat("working", []))


def rows_read(transaction):
    """By one claim."""
    read = partial(transaction.connection.rows, READ, schema=transaction.connection.schema)
    [(before,)] = read()
    assert claim(transaction)
    transaction.flush()
    return read()[0][0] - before


@pytest.mark.usefixtures("no_other_transactions")
@pytest.mark.parametrize("analysed", ["never", "empty", "full"])
def test_a_claim_reads_as_few_rows_however_many_tasks_wait_or_are_done(app, sql, analysed):
    blocked, finished = saga_of(lambda ctx: 1, name="blocked", queue="other"), saga_of(lambda ctx: 1)
    costs = []
    for count, moment in ((5, "empty"), (2_000, "full")):
        app.start_many(finished, range(count))
        app.work(until_idle=True, queues=["default"])
        app.start_many(blocked, range(count), priority=9)
        app.start_many(blocked, range(count))
        for _ in range(count // 20):
            app.enqueue("later", delay=3_600, priority=9)
        if analysed == moment:
            sql("ANALYZE orchestrator_tasks, orchestrator_events, orchestrator_leases, orchestrator_runs")
        # The first search after a change marks the index entries of finished tasks as dead.
        # And now and then, one counts those that remain.
        costs.append(min(app.enqueue("task") and app._runtime.engine.commit(rows_read) for _ in range(3)))

    assert 0 < costs[1] <= costs[0] + 5


@pytest.mark.usefixtures("no_other_transactions")
@pytest.mark.parametrize("analysed", [False, True])
def test_a_claim_and_a_steal_read_as_few_rows_however_many_tasks_a_policy_holds_back(make_app, sql, analysed):
    app, costs = make_app(queues=[Queue("default", per_key=1)]), []
    app.enqueue("holder", key="full")
    app.claim(worker="other", lease=3_600)
    for flood in range(2):
        flood_under_policies(app, 1_100)
        if analysed:
            sql("ANALYZE orchestrator_tasks")
        for number in range(2):
            app.enqueue("task", key=f"free {flood} {number}")
            cost = [app._runtime.engine.commit(rows_read) for _ in "12"]
        costs.append(cost)

    assert all(late <= early + 60 for early, late in zip(*costs, strict=True)), costs
    assert app.workers()[0].steals == 4


def test_a_limit_on_another_queue_costs_a_claim_no_round_trip(make_app, monkeypatch):
    trips, costs, sync = [], [], Pipeline.sync
    monkeypatch.setattr("orchestrator.store.postgres.connection._FRESH_S", 3_600)
    monkeypatch.setattr(Pipeline, "sync", lambda *args, **options: trips.append(1) or sync(*args, **options))
    for queues in ([], [Queue("other", concurrency=1, rate="1/s")]):
        app = make_app(queues=queues)
        for _ in range(3):
            app.enqueue("task")
            trips.clear()
            app._runtime.engine.commit(claim)
        costs.append(len(trips))

    assert 0 < costs[0] == costs[1]


def test_a_task_that_comes_to_a_full_queue_after_the_survey_is_not_claimed(make_app):
    app, rival = (make_app(queues=[Queue("default", concurrency=1)]) for _ in "12")
    app.enqueue("holder")
    app.claim(worker="other", lease=3_600)

    def overtaken(transaction):
        assert not transaction.queues.snapshot.routed
        rival.enqueue("late")
        return claim(transaction)

    assert app._runtime.engine.commit(overtaken) is None


def test_a_batch_too_large_for_one_message_is_split(app, monkeypatch):
    monkeypatch.setattr("orchestrator.store.postgres.transaction_sql._BATCH_BYTES", 5_000)
    inputs = [str(number) * 1_000 for number in range(30)]
    runs = app.start_many(saga_of(lambda ctx: ctx.input), inputs)
    app.work(until_idle=True)

    assert [run.result(0) for run in runs] == inputs == [status.input for status in app.runs()][::-1]


def test_a_fan_out_with_more_values_than_a_statement_has_parameters_joins_once(app):
    """One commit enqueues them all, with 22 columns for each, and PostgreSQL takes 65,535 parameters."""
    joins, saga = [], saga_of(lambda ctx: ctx.item, each=lambda ctx: range(3_500))
    saga.step(lambda ctx: joins.append(ctx.result("<lambda>")), name="join")

    with app.worker(concurrency=128):
        app.start(saga).wait(PATIENCE_S)

    assert joins == [list(range(3_500))]
