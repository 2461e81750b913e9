"""Which of a step's own settings, its starter's policy file and its worker's is followed."""

import threading

import pytest

from orchestrator import Retry, Saga
from tests.helpers import PATIENCE_S, agrees_with_its_log, declined, one_step, write

QUICK = {"initial_delay": 0}


def failing(**options):
    return one_step(lambda ctx: 1 / 0, **options)


def of_saga(**settings):
    return {"sagas": {"saga": settings}}


def of_step(**settings):
    return of_saga(steps={"step": settings})


@pytest.mark.parametrize(
    ("own", "starter", "worker", "attempts"),
    [
        (Retry(max_attempts=1), {"max_attempts": 3}, {}, 1),
        (Retry(max_attempts=1), {}, {"max_attempts": 3}, 1),
        (Retry(max_attempts=1), of_saga(max_attempts=3), of_saga(max_attempts=3), 1),
        (Retry(max_attempts=3), {"max_attempts": 5}, {"max_attempts": 5}, 3),
        (Retry(jitter=False), {}, {"max_attempts": 5}, 5),
        (Retry(max_attempts=3), {}, of_step(max_attempts=1), 1),
        (None, {"max_attempts": 5}, {"max_attempts": 2}, 2),
        (None, {"max_attempts": 5}, {}, 5),
        (None, of_saga(max_attempts=1), {"max_attempts": 5}, 1),
        (None, of_step(max_attempts=1), of_saga(max_attempts=5), 1),
        (None, of_step(max_attempts=1), of_step(max_attempts=2), 2),
    ],
)
def test_the_most_specific_setting_wins_and_the_workers_among_equals(
    make_app, own, starter, worker, attempts
):
    saga = failing(retry=own)
    run = make_app(saga, policies=starter).start(saga)

    make_app(saga, policies=QUICK | worker).drain()

    status = agrees_with_its_log(run)
    assert (status.status, status.steps["step"].attempts) == ("compensated", attempts)


def test_a_workers_file_sets_timeouts_and_undos_and_keeps_what_follows_a_failure(make_app):
    saga, over, undos = Saga("saga"), threading.Event(), []
    saga.step(lambda ctx: over.wait(PATIENCE_S), name="slow", on_failure=lambda ctx, error: error.type)
    saga.step(lambda ctx: 1, name="book").compensate(lambda ctx, result: undos.append(1) or 1 / 0)
    saga.step(declined)
    run = make_app(saga).start(saga)
    steps = {"slow": {"timeout": "50ms", "max_attempts": 1}}
    app = make_app(saga, policies={"compensation": {"max_attempts": 2, **QUICK}} | of_saga(steps=steps))

    app.work(until_idle=True)
    status = agrees_with_its_log(run)
    over.set()

    assert (status.status, status.steps["slow"].result, len(undos)) == ("escalated", "TimeoutError", 2)


def test_the_worker_command_applies_its_file_to_a_run_that_was_started_without(make_app, cli, url):
    source = """
        from orchestrator import Saga

        saga = Saga("saga")
        saga.step(lambda ctx: 1 / 0, name="step")
    """
    run = make_app().start(failing())
    policies = write("p.yaml", "max_attempts: 1")

    done = cli("worker", write("shop.py", source), "--policies", policies, "--until-idle", "--db", url)

    assert (done.code, run.status().status, run.status().steps["step"].attempts) == (0, "compensated", 1)
    assert (make_app().verify().faults, make_app().rebuild().fault_count) == ([], 0)


def attempts_by_an_agent(app):
    count = 0
    while claim := app.claim(worker="agent"):
        count += 1
        claim.fail("no")
    return count


def test_a_lone_task_keeps_its_own_retry_even_where_that_spells_out_the_default(make_app):
    app = make_app(policies={"max_attempts": 5, **QUICK})

    for retry, attempts in ((Retry(), 5), (Retry(3), 3), (Retry(1), 1), (None, 5)):
        app.enqueue("task", retry=retry)
        assert attempts_by_an_agent(app) == attempts


def test_a_remote_step_follows_the_file_of_the_application_that_it_is_claimed_through(make_app):
    saga = Saga("saga")
    saga.remote("step")
    make_app(saga).start(saga)

    assert attempts_by_an_agent(make_app(saga, policies={"max_attempts": 5, **QUICK})) == 5


def test_a_rerun_without_the_code_does_not_lose_at_most_once(make_app):
    app = make_app(saga := failing(retry=Retry(max_attempts=1)))
    first = app.run(saga)

    again = make_app(policies={"max_attempts": 3, **QUICK}).get(first.id).rerun()
    app.drain()

    assert (again.status().status, again.status().steps["step"].attempts) == ("compensated", 1)
