"""Tags, pins and typed queues."""

import pytest

from orchestrator import InvalidInput, NotFound, Queue, Saga
from tests.helpers import PATIENCE_S, declined, one_step, taken, types


def test_only_a_worker_with_all_the_tags_claims_and_the_status_says_so(app):
    saga = Saga("saga")
    train = saga.step(lambda ctx: ctx.worker, name="train", requires=["gpu", "eu"])
    undone_by = []
    train.compensate(lambda ctx, result: undone_by.append(ctx.worker))
    saga.step(declined, pin="cashier")
    run = app.start(saga)

    app.work(until_idle=True, name="half", tags=["gpu"])
    assert "with the tag 'eu' and the tag 'gpu' and code for step 'train'" in run.status().waiting_for
    app.work(until_idle=True, name="whole", tags=["eu", "gpu", "more"])
    assert run.status().waiting_for.startswith("worker 'cashier' on queue 'default'")
    app.work(until_idle=True, name="cashier")
    assert (run.status().status, undone_by) == ("compensating", [])
    app.work(until_idle=True, name="whole", tags=["eu", "gpu"])

    assert (run.status().status, undone_by) == ("compensated", ["whole"])
    assert (types(run).count("TaskClaimed"), "TaskReleased" in types(run)) == (3, False)


def test_a_pinned_task_waits_for_its_agent_even_when_that_is_dead(app, clock):
    taken(app, "vault", lease=1)
    run = app.enqueue("sign", "cheque", pin="vault")
    assert run.status().waiting_for is None
    clock.tick(3_600)

    assert (taken(app, "other"), run.status().waiting_for) == (None, "worker 'vault' on queue 'default'")
    assert taken(app, "vault") == "cheque"
    with pytest.raises(InvalidInput, match="assign or pin, not both"):
        app.enqueue("sign", pin="vault", assign="other")


def test_a_remote_step_is_prepared_here_and_claimed_by_tag(app):
    saga = Saga("saga")
    saga.remote("review", requires="legal", key=lambda ctx: ctx.input)
    app.start(saga, 17)
    app.drain()

    assert (taken(app), taken(app, tags=["legal"])) == (None, 17)


def test_run_has_the_tags_of_the_environment(app, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_TAGS", "gpu, eu")

    assert app.run(one_step(lambda ctx: 1, requires=["eu"])).result(PATIENCE_S) == 1


def test_an_unknown_queue_is_warned_of_with_the_nearest_name(make_app, caplog):
    app = make_app(one_step(lambda ctx: 1, queue="payments"))
    app.enqueue("task", queue="agents")
    app.work(until_idle=True, name="w", queues=["payments", "agents", "paymnets"])

    assert [record.getMessage() for record in caplog.records] == [
        "Worker 'w' is told to serve queue 'paymnets', which no saga, task or setting names. "
        "Did you mean 'payments'?",
    ]


def test_the_longest_names_serve_as_keys_and_workers(app):
    name = "".join(chr(0x10000 + number * 977) for number in range(512))
    for number in range(2):
        app.enqueue("task", number, queue=name, assign=name, key=name)

    assert (taken(app, name, name), taken(app, "\n", name)) == (0, 1)
    assert [each.steals for each in app.workers()] == [1, 0]


def test_a_task_that_no_agent_asks_for_says_so_after_a_while(app, clock):
    run = app.enqueue("task", queue="agnets")
    assert run.status().waiting_for is None
    clock.tick(31)
    taken(app, queue="agents")

    assert run.status().waiting_for == "an agent on queue 'agnets'"


def test_only_a_queue_that_something_names_can_be_paused(make_app):
    saga = one_step(lambda ctx: ctx.wait_for("go"))
    saga.step(lambda ctx: 1, name="later", queue="payments").compensate(
        lambda ctx, result: 1, queue="refunds"
    )
    app, operator = make_app(saga, queues=[Queue("declared")]), make_app()
    app.start(saga)
    app.claim("asked for", worker="agent")

    for name in ("payments", "refunds", "declared", "asked for"):
        operator.pause(name)
    for change in (operator.pause, operator.resume):
        with pytest.raises(NotFound, match=r"no queue named 'paymnets'.*Did you mean 'payments'"):
            change("paymnets")

    assert [each.name for each in operator.queues() if each.paused] == [
        "asked for",
        "declared",
        "payments",
        "refunds",
    ]


def test_run_and_drain_have_the_lease_of_the_environment(app, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_LEASE", "2m")
    saga = one_step(lambda ctx: 1)

    app.run(saga)
    app.start(saga)
    app.drain()

    assert [event.data["lease"] for event in app.events(type="TaskClaimed")] == [120, 120]
