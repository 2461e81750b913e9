"""Pivots, the inbox, and each cell of the table of actions."""

import json
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, Field

from orchestrator import Conflict, InvalidInput, NotFound, Permanent, Refused, Retry, RetryAfter, Saga
from tests.helpers import agrees_with_its_log, declined, drained, one_step, statuses

ANA = {"by": "ana", "reason": "checked by hand"}
TWICE = Retry(max_attempts=2, initial_delay=0)


@pytest.fixture
def world():
    """Steps a, b and c, where those in `broken` fail. Its input is c's `on_failure`."""
    world = SimpleNamespace(calls=[], keys=set(), broken=set())

    def act(name):
        def call(ctx, *result):
            world.calls.append(name)
            if name in world.broken:
                world.keys.add((name, ctx.idempotency_key))
                raise ConnectionError(f"{name} is down, try {ctx.attempt}")
            return ctx.result("b") if name == "c" else name

        return call

    def declare(**options):
        saga = Saga("saga")
        for name in "abc":
            step = saga.step(act(name), name=name, retry=TWICE, **options.get(name, {}))
            step.compensate(act(f"undo {name}"), retry=TWICE)
        return saga

    world.declare = declare
    return world


def answer(app, world, action, **more):
    [escalation] = app.escalations()
    world.calls.clear()
    escalation.resolve(action, **ANA, **more)
    app.drain()


@pytest.mark.parametrize(
    ("action", "calls", "status", "result"),
    [
        ("retry", ["b", "c"], "completed", "b"),
        ("complete", ["c"], "completed", "by hand"),
        ("skip", ["undo b", "c"], "completed", None),
        ("compensate", ["undo b", "undo a"], "compensated", None),
        ("abandon", [], "abandoned", None),
    ],
)
def test_an_action_on_a_failed_step(app, world, action, calls, status, result):
    world.broken = {"b"}
    run = drained(app, world.declare(b={"on_failure": "escalate"}))
    world.broken = set()

    answer(app, world, action, result="by hand" if action == "complete" else None)

    final = agrees_with_its_log(run)
    assert (world.calls, final.status, final.steps["c"].result, app.escalations()) == (
        calls,
        status,
        result,
        [],
    )
    assert (final.error is None) == (status == "completed")
    [event] = [event for event in run.events() if event.type == "EscalationResolved"]
    assert (event.actor, event.data["by"], event.data["reason"]) == ("ana", "ana", "checked by hand")


@pytest.mark.parametrize(
    ("action", "calls", "status"),
    [
        ("retry", ["undo b", "undo a"], "compensated"),
        ("complete", ["undo a"], "compensated"),
        ("skip", ["undo a"], "abandoned"),
        ("abandon", [], "abandoned"),
    ],
)
def test_an_action_on_a_failed_compensation(make_app, world, action, calls, status):
    world.broken, saga = {"c", "undo b"}, world.declare()
    run = drained(make_app(), saga)
    held = run.status()
    assert (held.status, "undo a" in world.calls) == ("escalated", False)
    assert ("c is down" in held.error.message, "undo b is down" in held.steps["b"].error.message) == (
        True,
        True,
    )
    world.broken = set()

    answer(make_app(saga), world, action)

    assert (world.calls, agrees_with_its_log(run).status) == (calls, status)


@pytest.mark.parametrize(
    ("broken", "options", "why"),
    [({"c", "undo b"}, {}, "is a compensation"), ({"c"}, {"b": {"pivot": True}}, "past its pivot")],
)
def test_compensate_is_refused_on_a_compensation_and_past_a_pivot(app, world, broken, options, why):
    world.broken = broken
    run = drained(app, world.declare(**options))
    [escalation], before = app.escalations(), run.events()

    with pytest.raises(Refused, match=why):
        escalation.resolve("compensate", **ANA)

    assert (run.events(), escalation.report["actions"]) == (before, ["retry", "complete", "skip", "abandon"])


def test_a_retry_is_a_fresh_set_of_attempts_with_the_same_key(app, world):
    world.broken = {"b"}
    drained(app, world.declare(b={"on_failure": "escalate"}))
    [first] = app.escalations()

    answer(app, world, "retry")

    assert (world.calls, len(world.keys)) == (["b", "b"], 1)
    with pytest.raises(Refused, match="not open"):
        first.resolve("abandon", **ANA)


def test_the_report_says_what_was_decided_tried_and_left_standing(app, world):
    world.broken = {"c", "undo b"}
    run = drained(app, world.declare(), {"order": 7})
    answer(app, world, "retry")

    [escalation] = app.escalations()
    report = json.loads(json.dumps(escalation.report))

    assert (escalation.run_id, report["failed"], report["step"]) == (run.id, "compensation", "b")
    assert [each["error"]["message"] for each in report["tried"]] == [
        f"undo b is down, try {n}" for n in (1, 2, 3, 4)
    ]
    assert [(each["step"], each["result"]) for each in report["not_undone"]] == [("a", '"a"'), ("b", '"b"')]
    assert "c is down, try 2" in report["decided"][0]["reason"]
    assert [each["reason"] for each in report["decided"] if each["by"] == "ana"] == ["checked by hand"]


def test_a_bad_answer_changes_nothing(app):
    def count(ctx) -> int:
        raise Permanent("no")

    run = drained(app, one_step(count, on_failure="escalate"))
    [escalation], before = app.escalations(), run.events()

    for action, more, error, said in [
        ("retyr", {}, InvalidInput, "Did you mean 'retry'"),
        ("retry", {"by": ""}, InvalidInput, "by"),
        ("retry", {"reason": " "}, InvalidInput, "reason"),
        ("retry", {"result": 1}, InvalidInput, "'complete'"),
        ("complete", {"result": "many"}, InvalidInput, "step 'step'"),
        ("retry", {"expected_version": 1}, Conflict, "version"),
    ]:
        with pytest.raises(error, match=said):
            escalation.resolve(action, **ANA | more)
    assert run.events() == before

    escalation.resolve("complete", **ANA, result=3, expected_version=escalation.version)
    assert run.result(0) == 3


def test_a_person_can_give_the_items_of_a_failed_preparation(app):
    run = drained(app, one_step(lambda ctx: ctx.item * 2, each=declined, on_failure="escalate"))

    with pytest.raises(InvalidInput, match="list of its items"):
        app.escalations()[0].resolve("complete", **ANA, result=1)
    app.escalations()[0].resolve("complete", **ANA, result=[1, 2])
    app.drain()

    assert (run.result(0), statuses(run)) == ([2, 4], {"step": "completed"})


def test_the_inbox_has_lone_tasks_and_items_and_can_be_filtered_and_paged(app):
    lone = app.enqueue("review", on_failure="escalate", retry=Retry(max_attempts=1), labels={"team": "x"})
    app.claim(worker="agent").fail(ValueError("nul \0 inside"))
    drained(app, one_step(declined, each=lambda ctx: ["a", "b", "c"], on_failure="escalate"))

    everything = app.escalations()
    assert [each.report["item"] for each in everything] == [None, '"a"', '"b"', '"c"']
    for filters in (
        {"saga": "review"},
        {"step": "review"},
        {"labels": {"team": "x"}},
        {"error_type": "ValueError"},
    ):
        assert [each.run_id for each in app.escalations(**filters)] == [lone.id]
    assert app.escalations(error_type="Value") == app.escalations(saga="saga", step="review") == []
    everything[1].resolve("skip", **ANA)
    assert [each.id for each in app.escalations(after=everything[1].id, limit=1)] == [everything[2].id]
    with pytest.raises(NotFound):
        app.escalations(after="nothing")


def test_many_are_resolved_at_a_rate_and_a_stale_one_stops_no_other(app, world, clock):
    world.broken = {"a"}
    app.start_many(world.declare(a={"on_failure": "escalate"}), range(6))
    app.drain()
    world.broken = set()
    stale, *others = app.escalations()
    stale.resolve("abandon", **ANA)
    ids = [each.id for each in others]

    rehearsed = app.resolve_many([*ids, stale.id], "retry", **ANA, dry_run=True)
    assert len(app.escalations()) == 5
    done = app.resolve_many([*ids, stale.id], "retry", **ANA, rate="2/s")

    assert (done, done.resolved, list(done.refused)) == (rehearsed, ids, [stale.id])
    for completed in (1, 3, 5):
        app.drain()
        assert len(app.runs(status="completed")) == completed
        clock.tick(1)


def test_a_rerun_is_a_new_run_of_the_same_input_with_or_without_the_code(make_app):
    saga = one_step(lambda ctx: [ctx.input, ctx.idempotency_key])
    app = make_app()
    first = drained(app, saga, 7, labels={"a": "b"})

    again = [first.rerun(), make_app().get(first.id).rerun(id="again"), first.rerun(id="again")]
    app.drain()

    assert [(run.result(0)[0], run.status().labels) for run in again] == [(7, {"a": "b"})] * 3
    assert len({run.result(0)[1] for run in [first, *again]}) == 3
    assert again[0].events()[0].data["rerun_of"] == first.id


@pytest.mark.parametrize(
    ("executions", "status"),
    [
        (["declined"], "compensated"),
        (["later", "later", "declined"], "compensated"),
        (["timed out", "declined"], "escalated"),
        (["checkpoint"], "escalated"),
        (["wait", "declined"], "escalated"),
        (["unstorable"], "escalated"),
    ],
)
def test_a_pivot_is_lifted_only_if_every_execution_did_nothing(app, executions, status):
    script = iter(executions)

    def charge(ctx):
        match next(script):
            case "later":
                raise RetryAfter(0)
            case "timed out":
                raise TimeoutError
            case "checkpoint":
                ctx.checkpoint("intent", int)
            case "wait":
                ctx.sleep("pause", 0)
            case "unstorable":
                return object()
        raise Permanent("declined")

    assert drained(app, one_step(charge, pivot=True, retry=TWICE)).status().status == status


def test_a_failure_beside_a_pivot_escalates_and_undoes_the_run_if_that_is_lifted(app):
    saga = Saga("saga")
    saga.remote("charge", pivot=True)
    saga.step(declined, after=[])
    run = app.start(saga)
    charge = app.claim(worker="agent")

    with pytest.raises(Refused, match="pivot"):
        run.cancel()
    app.drain()
    assert run.status().status == "escalated"
    charge.release()

    assert (agrees_with_its_log(run).status, app.escalations()) == ("compensated", [])


def test_past_a_pivot_a_later_step_may_still_be_skipped(app, world):
    world.broken = {"b"}

    run = drained(app, world.declare(a={"pivot": True}, b={"on_failure": "skip"}))

    assert statuses(run) == {"a": "completed", "b": "skipped", "c": "completed"}


def test_past_a_pivot_the_timeout_escalates_and_the_run_may_still_complete(app, clock):
    saga = one_step(lambda ctx: 1, saga={"timeout": 60}, pivot=True)
    saga.step(lambda ctx: ctx.wait_for("delivered"), name="deliver")
    run = drained(app, saga)

    for _ in range(2):
        for escalation in app.escalations():
            escalation.resolve("retry", **ANA)
            assert run.status().status == "running"
        clock.tick(60)
        app.drain()
        [escalation] = app.escalations(error_type="TimeoutError")
        assert (agrees_with_its_log(run).status, escalation.report["failed"]) == ("escalated", "run")
    run.signal("delivered")
    app.drain()

    assert (agrees_with_its_log(run).status, run.status().error, app.escalations()) == ("completed", None, [])


def test_a_retry_waits_anew_for_a_signal_that_was_late_or_did_not_fit(app):
    class Approval(BaseModel):
        order_id: int = Field(alias="orderId")

    def approve(ctx):
        try:
            return ctx.wait_for("approve", timeout=0, type=Approval).order_id
        except TimeoutError:
            raise Permanent("nobody answered") from None

    run = drained(app, one_step(approve, on_failure="escalate"))
    for payload in ({"order": 7}, {"orderId": 7}):
        run.signal("approve", payload)
        app.escalations()[0].resolve("retry", **ANA)
        app.drain()

    assert run.result(0) == 7


def test_a_retry_spawns_again_only_the_children_that_are_undone(app):
    calls, broken = [], {"b"}
    part = one_step(lambda ctx: declined(ctx) if ctx.input in broken else calls.append(ctx.input), "part")

    def manage(ctx):
        a, b = (ctx.spawn(name, part, name) for name in "ab")
        return ctx.gather([a, ctx.spawn("c", part, "c", after=[b])])

    run = drained(app, one_step(manage, on_failure="escalate"))
    broken.clear()
    app.escalations()[0].resolve("retry", **ANA)
    app.drain()

    assert (agrees_with_its_log(run).status, calls) == ("completed", ["a", "b", "c"])


def test_a_declined_pivot_that_a_person_completes_is_passed(app):
    saga = one_step(declined, pivot=True, on_failure="escalate")
    saga.step(declined, name="ship")
    run = drained(app, saga)

    app.escalations()[0].resolve("complete", **ANA, result="paid by phone")
    app.drain()

    assert (run.status().status, run.status().error.step) == ("escalated", "ship")


def test_despite_progress_resolves_although_another_step_has_moved_on(app):
    saga = Saga("saga")
    saga.step(declined, name="stuck", on_failure="escalate")
    saga.step(lambda ctx: None, name="other", after=[], queue="later")
    app.pause("default")
    runs = [app.start(saga) for _ in range(2)]
    app.pause("later")
    app.resume("default")
    app.drain()
    first, second = app.escalations()
    app.resume("later")
    app.drain()
    versions = {second.id: second.version}

    with pytest.raises(Conflict):
        first.resolve("skip", **ANA, expected_version=first.version)
    assert [*app.resolve_many([second], "skip", **ANA, expected_versions=versions).refused] == [second.id]
    with pytest.raises(InvalidInput, match="not among the ids"):
        app.resolve_many([first], "skip", **ANA, expected_versions=versions)
    for wrong in ("5", None):
        with pytest.raises(InvalidInput, match="expected version"):
            app.resolve_many([first, second], "skip", **ANA, rate=10, expected_versions={second.id: wrong})
    assert len(app.escalations()) == 2
    with pytest.raises(InvalidInput, match="must map"):
        app.resolve_many([first], "skip", **ANA, expected_versions=[1])

    first.resolve("skip", **ANA, expected_version=first.version, despite_progress=True)
    app.resolve_many([second], "skip", **ANA, expected_versions=versions, despite_progress=True)
    assert [run.status().status for run in runs] == ["completed"] * 2
