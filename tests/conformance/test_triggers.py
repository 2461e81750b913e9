import pytest

from orchestrator import DefinitionError, Fact, NotFound, Orchestrator, Trigger
from tests.helpers import agrees_with_its_log, one_step


def echo(ctx):
    ctx.facts.update("echo", lambda count: count + 1)


def test_each_version_of_a_fitting_fact_starts_one_run_whoever_writes_it(make_app):
    saga = one_step(lambda ctx: [ctx.input.key, ctx.input.value], saga={"input": Fact[int]})
    app, stranger = make_app(triggers=[Trigger(saga, on=["a/*", "*/[x]"])]), make_app()
    stranger.facts.put("a/before", 0, expected_version=0)
    assert [each.on for each in app.triggers()] == [["a/*", "*/[x]"]]
    for version in range(2):
        stranger.facts.put_many({"a/[x]": version, "b/x": 9}, expect={"a/[x]": version, "b/x": version})
    app.drain()

    assert {run.id: run.steps["step"].result for run in app.runs(labels={"fact": "a/[x]"})} == {
        "saga:a/[x]:1": ["a/[x]", 0],
        "saga:a/[x]:2": ["a/[x]", 1],
    }
    assert len(app.runs()) == 2


def test_a_run_starts_even_if_its_id_is_taken_or_too_long(make_app):
    app = make_app(triggers=[Trigger(one_step(lambda ctx: None), on="*")])
    app.enqueue("other", id="saga:k:1")
    app.facts.put_many({"k": 1, "k" * 512: 1}, expect={"k": 0, "k" * 512: 0})

    assert [app.get(run.id).status().status for run in app.runs(saga="saga")] == ["running"] * 2


def test_a_trigger_is_recorded_once_and_stays_until_it_is_removed(make_app):
    saga = one_step(lambda ctx: None)
    for _ in range(2):
        make_app(triggers=[Trigger(saga, on="*")]).drain()
    app = make_app()
    app.remove_trigger(saga)
    app.facts.put("k", 1, expected_version=0)

    assert [each.type for each in app.events() if "Trigger" in each.type] == ["TriggerSet", "TriggerRemoved"]
    assert (app.runs(), app.triggers()) == ([], [])
    with pytest.raises(NotFound, match="no trigger"):
        app.remove_trigger("other")


@pytest.mark.parametrize("through", ["its step", "a child"])
def test_a_loop_is_stopped_at_its_depth_and_escalated(make_app, through):
    child = one_step(echo, name="child")
    saga = one_step(echo if through == "its step" else lambda ctx: ctx.call("child", child))
    app = make_app(child, triggers=[Trigger(saga, on="echo", max_depth=3)])
    app.facts.put("echo", 0, expected_version=0)
    app.drain()
    [escalation] = app.escalations(error_type="TriggerLoop")
    assert (app.facts.get("echo").value, "max_depth is 3" in escalation.report["error"]["message"]) == (
        3,
        True,
    )
    assert agrees_with_its_log(app.get(escalation.run_id)).steps["step"].attempts == 0

    escalation.resolve("retry", by="ana", reason="one more")
    app.drain()
    app.escalations()[0].resolve("abandon", by="ana", reason="it is a loop")
    app.drain()
    assert (app.facts.get("echo").value, app.escalations()) == (4, [])


def test_the_hook_of_a_stopped_run_does_not_carry_the_loop_on(make_app):
    saga = one_step(echo)
    saga.on_escalation(lambda ctx, status: echo(ctx))
    app = make_app(triggers=[Trigger(saga, on="echo", max_depth=1)])
    app.facts.put("echo", 0, expected_version=0)
    app.drain()

    assert (app.facts.get("echo").value, len(app.escalations())) == (2, 1)


@pytest.mark.parametrize("backend", ["sqlite"])
def test_a_trigger_that_cannot_work_is_refused(backend):
    saga = one_step(echo)
    for words, declare in {
        "takes a Saga": lambda: Trigger("saga", on="*"),
        "never fire": lambda: Trigger(saga, on=[]),
        "input=Fact": lambda: Orchestrator(triggers=[Trigger(one_step(echo, saga={"input": int}), on="*")]),
        "max_depth": lambda: Trigger(saga, on="*", max_depth=0),
        "two triggers": lambda: Orchestrator(triggers=[Trigger(saga, on="a"), Trigger(saga, on="b")]),
    }.items():
        with pytest.raises(DefinitionError, match=words):
            declare()
