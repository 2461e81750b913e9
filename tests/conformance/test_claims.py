from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator import InvalidInput, LeaseLost, Retry, Saga
from tests.helpers import saga_of, types


def test_an_agent_completes_a_lone_task(app):
    run = app.enqueue("summarise", {"url": "a"}, queue="llm", labels={"tenant": "acme"})
    assert app.claim(worker="agent") is None
    claim = app.claim("llm", worker="agent")

    assert (claim.run_id, claim.step, claim.input, claim.attempt) == (run.id, "summarise", {"url": "a"}, 1)
    assert (claim.compensation, claim.forward_key, claim.labels) == (False, None, {"tenant": "acme"})
    assert (run.status().steps["summarise"].owner, app.queues()[0].running) == ("agent", 1)
    with pytest.raises(InvalidInput, match="'score' is NaN"):
        claim.complete({"score": float("nan")})
    claim.complete("short")
    claim.complete("short")
    assert (run.result(0), types(run).count("TaskCompleted")) == ("short", 1)


def test_agents_and_workers_leave_each_others_tasks_alone(app):
    lone, coded = app.enqueue("task"), app.start(saga_of(lambda ctx: 1))
    assert app.claim(worker="agent").run_id == lone.id
    assert app.claim(worker="agent") is None
    waiting = app.enqueue("task")
    app.work(until_idle=True)

    assert (coded.status().status, types(waiting)[-1]) == ("completed", "TaskEnqueued")


def test_racing_agents_never_share_a_task(make_app):
    apps = [make_app(), make_app()]
    ids = {apps[0].enqueue("task", number).id for number in range(100)}
    with ThreadPoolExecutor(8) as agents:
        claims = list(agents.map(lambda n: apps[n % 2].claim(worker=f"agent {n}"), range(100)))

    assert {claim.run_id for claim in claims} == ids
    assert len({claim.id for claim in claims}) == 100


def test_an_expired_claim_is_fenced_out_and_its_result_kept(app, clock):
    run = app.enqueue("task")
    slow = app.claim(worker="slow", lease=30)
    clock.tick(29)
    assert app.claim(worker="fast") is None
    clock.tick(1)
    fast = app.claim(worker="fast")

    assert (fast.attempt, fast.idempotency_key) == (2, slow.idempotency_key)
    assert fast.fence > slow.fence
    for write in (slow.heartbeat, slow.release, lambda: slow.fail("x"), *[lambda: slow.complete("slow")] * 2):
        with pytest.raises(LeaseLost):
            write()
    fast.complete("fast")
    assert (run.result(0), run.status().steps["task"].disputed) == ("fast", True)
    assert [event.data["result"] for event in run.events() if event.type == "LateResult"] == ["slow"]


def test_heartbeats_keep_a_lease_and_are_not_events(app, clock):
    run = app.enqueue("task")
    claim = app.claim(worker="agent", lease=30)
    for _ in range(5):
        clock.tick(29)
        assert app.claim(worker="rival") is None
        claim.heartbeat()

    assert types(run)[-1] == "TaskClaimed"
    clock.tick(30)
    assert app.claim(worker="rival").attempt == 2


def test_any_worker_expires_a_lease(make_app, clock):
    run = make_app().enqueue("task", retry=Retry(max_attempts=1))
    make_app().claim(worker="agent")
    clock.tick(30)
    make_app().drain()

    assert (run.status().status, run.status().error.type) == ("compensated", "LeaseExpired")


def test_fail_retries_release_is_free_and_permanent_ends(app, clock):
    run = app.enqueue("task", on_failure="escalate")
    app.claim(worker="agent").release()
    app.claim(worker="agent").fail("busy")
    assert app.claim(worker="agent") is None
    clock.tick(1)
    claim = app.claim(worker="agent")
    claim.fail("never", permanent=True)

    assert (claim.attempt, run.status().status, run.status().error.message) == (2, "escalated", "never")


def test_a_heartbeat_learns_of_a_cancel_and_does_not_outlast_the_grace(app, clock):
    run = app.enqueue("task")
    claim = app.claim(worker="agent")
    run.cancel()
    claim.heartbeat()
    assert claim.cancelled
    clock.tick(10)

    with pytest.raises(LeaseLost):
        claim.heartbeat()
    assert run.status().status == "cancelled"


def test_lone_tasks_go_by_priority_then_age_once_due(app, clock):
    for name, options in (
        ("old", {}),
        ("new", {}),
        ("later", {"priority": 9, "delay": 5}),
        ("urgent", {"priority": 1}),
    ):
        app.enqueue(name, **options)
    first = [app.claim(worker="agent").step for _ in range(2)]
    clock.tick(5)

    assert first + [app.claim(worker="agent").step for _ in range(2)] == ["urgent", "old", "later", "new"]


def test_an_agent_does_and_undoes_a_remote_step(app):
    saga = Saga("saga")
    saga.step(lambda ctx: "draft", name="write")
    saga.remote("publish", compensate=True)
    saga.step(lambda ctx: 1 / 0, name="announce", retry=Retry(1))
    run = app.run(saga)
    publish = app.claim(worker="agent")
    publish.complete("url")
    app.drain()
    undo = app.claim(worker="agent")
    undo.complete()

    assert publish.results == {"write": "draft"}
    assert (undo.compensation, undo.result, undo.forward_key) == (True, "url", publish.idempotency_key)
    assert run.status().status == "compensated"
