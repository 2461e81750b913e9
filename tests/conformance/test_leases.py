"""Leases and timeouts at their worst moments, which a stopped clock and a hook in the engine pick."""

import logging
import threading
from datetime import timedelta

import pytest
from sqlalchemy import text

from orchestrator import Retry
from orchestrator.engine import transaction
from orchestrator.events.types import TaskClaimed
from orchestrator.queries import timers
from orchestrator.scheduling import worker_transactions
from orchestrator.scheduling import worker_transactions as poll
from orchestrator.store.statement_builders import Statement
from tests.helpers import PATIENCE_S, eventually, one_step, types

# SQLite has no connection to lose, so there the statement fails.
FAULTS = {"postgres": "SELECT pg_terminate_backend(pg_backend_pid())", "sqlite": "SELECT json('{')"}


@pytest.mark.parametrize("meanwhile", ["completed", "claimed again"])
def test_a_sweeper_that_is_overtaken_expires_nothing(make_app, clock, monkeypatch, meanwhile):
    agent, sweeper, looks = make_app(), make_app(), []
    run = agent.enqueue("task")
    claim = agent.claim(worker="slow", lease=30)
    clock.tick(30)
    stale = sweeper._runtime.database.read(lambda own: timers.due(own, own.now_us(), set()))
    assert [command.fence for _, command in stale.commands] == [claim.fence]
    if meanwhile == "completed":
        claim.complete()
    else:
        assert agent.claim(worker="fast").attempt == 2
    before = run.events()

    monkeypatch.setattr(timers, "due", lambda *_: looks.append(1) or stale._replace(silent_workers=[]))
    assert sweeper.claim(worker="sweeper") is None

    assert looks
    assert run.events() == before


@pytest.mark.parametrize("outlasts_the_lease", [False, True])
def test_a_renewal_is_tried_again_until_the_lease_ends(
    make_app, clock, monkeypatch, caplog, backend, outlasts_the_lease
):
    finish, renew, tries, mended = threading.Event(), worker_transactions.renew_leases, [], threading.Event()

    def unreliable(connection, renewals, now_us):
        if renewals:
            tries.append(mended.is_set())
            if not tries[-1]:
                connection.rows(Statement(text(FAULTS[backend]), once=True))
        renew(connection, renewals, now_us)

    monkeypatch.setattr(poll, "renew_leases", unreliable)
    app, rival = make_app(one_step(lambda ctx: finish.wait(PATIENCE_S) and ctx.attempt)), make_app()
    run = app.start("saga")
    with caplog.at_level(logging.WARNING), app.worker(lease=0.3):
        eventually(lambda: "TaskClaimed" in types(run))
        clock.tick(0.15)
        eventually(lambda: len(tries) >= 3)
        clock.tick(0.15 if outlasts_the_lease else 0.14)
        rival.claim(worker="rival")
        mended.set()
        eventually(lambda: outlasts_the_lease or tries[-1])
        finish.set()
        assert run.result(PATIENCE_S) == 1 + outlasts_the_lease

    assert ("will keep trying" if backend == "sqlite" else "Connecting to the database") in caplog.text
    assert types(run).count("LeaseExpired") == outlasts_the_lease


def test_more_hung_steps_than_slots_each_fail_at_their_timeout(app, clock):
    never = threading.Event()
    runs = app.start_many(one_step(lambda ctx: never.wait(PATIENCE_S), timeout=1, retry=Retry(1)), range(4))

    with app.worker(concurrency=2):
        for claimed in (2, 4):
            eventually(lambda claimed=claimed: len(app.events(type="TaskClaimed")) == claimed)
            clock.tick(1)
        statuses = [run.wait(PATIENCE_S) for run in runs]
        never.set()

    assert {status.error.type for status in statuses} == {"TimeoutError"}
    for run in runs:
        at = {event.type: event.at for event in run.events()}
        assert at["TaskFailed"] - at["TaskClaimed"] == timedelta(seconds=1)


def test_a_claim_won_as_the_stop_comes_goes_back_at_no_cost(make_app, monkeypatch):
    calls, new_record = [], transaction.new_record
    app = make_app(one_step(calls.append))

    def stop_at_the_claim(event, *place):
        if isinstance(event, TaskClaimed):
            worker.stop()
        return new_record(event, *place)

    monkeypatch.setattr(transaction, "new_record", stop_at_the_claim)
    with app.worker() as worker:
        run = app.start("saga")
        eventually(lambda: "TaskClaimed" in types(run))

    assert (types(run)[-2:], calls) == (["TaskClaimed", "TaskReleased"], [])
    assert run.status().steps["step"].attempts == 0
