from dataclasses import astuple

from orchestrator import Breaker, Queue, Retry, Saga
from tests.helpers import declined, drained, one_step
from tests.maintenance.sample_database import approval, order


def causes(run):
    return [cause.text for cause in run.explain().causes]


def remote(**after):
    saga = Saga("trip")
    for name, earlier in after.items():
        saga.remote(name, after=list(earlier), queue=name, compensate=True, retry=Retry(2, initial_delay=0))
    return saga


def test_the_chain_goes_from_the_outcome_back_to_the_worker_that_died(make_app, clock):
    app = make_app()
    run = app.start(remote(a="", b="a"), id="one")
    app.claim("a", worker="ana").complete()
    app.claim("b", worker="ben", lease=5)
    clock.tick(6)
    app.claim("b", worker="cy").fail("no seats")
    for queue in "ba":
        app.claim(queue, worker="cy").complete()

    assert causes(make_app().get("one")) == [
        "Run 'one' ended as compensated, 6s after its start.",
        "These steps were undone, in this order: 'b', 'a'.",
        "The run's undo began, because step 'b' had failed.",
        "Attempt 2 of step 'b', its last, failed on worker 'cy': Error: no seats.",
        "The lease on attempt 1 of step 'b' expired, unrenewed by worker 'ben'.",
        "Worker 'ben' stopped sending heartbeats, and was marked dead.",
        f"Run 'one' of saga 'trip' was started by {run.events()[0].actor}.",
    ]
    assert astuple(run.explain().causes[5])[1:3] == ("worker:ben", 2)
    assert run.explain().waiting == []


def test_the_critical_path_follows_the_slower_branch(app, clock):
    run = app.start(remote(a="", quick="a", slow="a", z=["quick", "slow"]))

    def work(queue, queued_s, running_s):
        clock.tick(queued_s)
        claim = app.claim(queue, worker=queue)
        clock.tick(running_s)
        claim.complete()

    for turn in (("a", 1, 2), ("quick", 0, 1), ("slow", 3, 20), ("z", 0, 5)):
        work(*turn)

    told = run.explain()
    assert [(span.step, span.kind, span.seconds) for span in told.critical_path] == [
        ("a", "queued", 1),
        ("a", "running", 2),
        ("slow", "queued", 4),
        ("slow", "running", 20),
        ("z", "running", 5),
    ]
    assert told.seconds == {"queued": 5, "running": 27}
    assert [(span.step, span.worker, span.outcome) for span in told.timeline if not span.critical] == [
        ("quick", "quick", "completed")
    ]


def test_a_childs_failure_a_breaker_a_cancel_and_a_persons_answer_are_causes(make_app):
    parent = one_step(lambda ctx: ctx.call("child", order, "declined"), name="parent")
    broken = one_step(
        lambda ctx: 1 / 0, name="broken", retry=Retry(1), breaker=Breaker("bank", failure_threshold=1)
    )
    app = make_app(parent, order, broken)
    cancelled, stuck = app.enqueue("task"), drained(app, order, "stuck")
    cancelled.cancel("changed my mind")
    app.escalations()[0].resolve("complete", by="ana", reason="I rang the depot")

    of_parent = str(drained(app, parent).explain())
    assert of_parent.index("waited for child run") < of_parent.index(
        "Attempt 1 of step 'charge' failed permanently"
    )
    drained(app, broken)
    assert causes(drained(app, broken))[-2] == "Breaker 'bank' opened, after too many failures in a row."
    assert causes(cancelled)[1].endswith("cancelled the run: changed my mind.")
    assert causes(stuck)[1] == "ana declared the compensation of step 'reserve' done: I rang the depot."


def test_it_says_why_an_open_run_is_not_moving(make_app, clock):
    app, reader = make_app(order, approval, queues=[Queue("narrow", concurrency=1)]), make_app()
    retrying = one_step(lambda ctx: 1 / 0, retry=Retry(initial_delay=5, jitter=False))
    runs = [
        drained(app, approval, "signal"),
        drained(app, order, "stuck", id="stuck"),
        drained(app, retrying),
    ]
    runs += [app.start(order), *(app.enqueue("task", queue=name) for name in ("narrow", "narrow", "held"))]
    app.claim("narrow", worker="ana", lease=600)
    app.pause("held")
    clock.tick(20)

    for run, words in zip(
        runs,
        [
            "Step 'ask' has waited 20s for signal 'approved', with no timeout.",
            "for an operator to resolve escalation stuck@",
            "waits for its next attempt, until 2026-03-01T09:00:05Z. That is past, so no worker is running.",
            "has been ready for 20s, and waits for a worker on queue 'default' with code for step 'reserve'",
            "is held by worker 'ana', in attempt 1. That worker is alive.",
            "waits for a slot of queue 'narrow', which is at its limit of 1",
            "waits for queue 'held' to be resumed",
        ],
        strict=True,
    ):
        [line] = reader.get(run.id).explain().waiting
        assert words in line


def test_the_explanation_of_a_wide_run_stays_short(app):
    saga = one_step(declined, each=lambda ctx: range(220), on_failure="skip")

    told = app.run(saga).explain()

    assert (len(told.timeline) <= 10, told.spans >= 221, len(told.causes)) == (True, True, 13)
    assert told.causes[-2].text == "Beside these, 210 more tasks met a failure or a lost lease."


def test_items_that_wait_for_different_reasons_are_told_apart(make_app, clock):
    saga = Saga("saga")
    saga.remote("step", each=lambda ctx: range(4))
    app = make_app(saga, queues=[Queue("default", concurrency=50)])
    run = drained(app, saga)
    for worker, lease in (("ana", 100), ("ana", 100), ("ben", 1)):
        app.claim(worker=worker, lease=lease)
    clock.tick(2)

    alive, gone, ready = run.explain().waiting

    assert alive.endswith("That worker is alive. The same goes for 1 more of its items.")
    assert "'ben', in attempt 1. That worker is gone" in gone
    assert ready.endswith("its turn on queue 'default', with 1 worker able to take it.")


def test_the_failure_behind_a_stuck_compensation_is_its_root(app):
    saga = Saga("saga")
    saga.step(declined, on_failure="skip").compensate(lambda ctx, result: 1 / 0, retry=Retry(1))

    assert causes(drained(app, saga))[-2].endswith("so it is undone and skipped: Permanent: declined.")


def test_a_parent_tells_of_its_childrens_waits_undos_and_pivots(make_app):
    paying = one_step(lambda ctx: 1, name="paying", pivot=True)
    parent = one_step(lambda ctx: ctx.call("child", *ctx.input), name="parent")
    parent.step(declined)
    app = make_app(parent, paying, approval)
    waiting, bound = (drained(app, parent, child) for child in (["approval", "signal"], ["paying"]))

    assert waiting.explain().waiting[0].endswith("(which waits for approved), with no timeout.")
    waiting.cancel()
    app.drain()
    assert causes(waiting)[1] == f"Child run {app.runs(parent=waiting.id)[0].id!r} was undone."
    assert causes(bound)[-2].endswith("passed a pivot, so this run can no longer be undone either.")


def test_the_first_cause_is_always_how_the_run_stands(make_app):
    saga = one_step(lambda ctx: ctx.wait_for("go"))
    saga.on_end(lambda ctx, status: 1 / 0, retry=Retry(1))
    app = make_app(saga)
    run = app.start(saga, id="one")
    run.signal("go", by="maria")
    app.drain()

    assert (causes(run)[0], causes(run)[-2]) == ("Run 'one' is completed.", "maria sent signal 'go'.")


def test_the_critical_path_passes_the_step_whose_failure_undid_the_children(make_app):
    child = one_step(lambda ctx: 1, name="child")
    parent = one_step(lambda ctx: ctx.call("part", child), name="parent")
    parent.step(declined)

    run = drained(make_app(child), parent)

    assert list(dict.fromkeys(span.step for span in run.explain().critical_path)) == ["step", "declined"]


def test_a_preparation_is_not_said_to_wait_for_a_limit_that_does_not_apply_to_it(make_app):
    app = make_app(queues=[Queue("narrow", concurrency=1)])
    app.enqueue("task", queue="narrow")
    app.claim("narrow", worker="ana")

    run = app.start(one_step(lambda ctx: 1, queue="narrow", when=lambda ctx: True))

    assert "waits for a worker on queue 'narrow'" in str(run.explain())
    assert "limit" not in str(run.explain())
