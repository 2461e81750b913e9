"""Budgets: what counts, for which runs, and what a function that runs again spends."""

from contextlib import suppress
from decimal import Decimal

import pytest

from orchestrator import BudgetExceeded, Conflict, InvalidInput, Retry, RunFailed, step, workflow
from tests.conformance.booking import drain_elsewhere
from tests.helpers import PATIENCE_S, agrees_with_its_log, drained, one_step


def test_failed_attempts_count_and_the_undo_is_never_stopped(app):
    @step(retry=Retry(max_attempts=10, initial_delay=0))
    def think(ctx):
        ctx.spend("tokens", 400)
        raise ConnectionError

    @think.compensate
    def apologise(ctx, result):
        ctx.spend("tokens", 50)

    status = agrees_with_its_log(
        app.run(workflow(lambda ctx: think(ctx), name="w"), budget={"tokens": 1_000})
    )
    assert (status.status, status.steps["think"].attempts) == ("compensated", 3)
    assert (status.spent, status.budget) == ({"tokens": 1_250}, {"tokens": 1_000})
    assert str(status.error).endswith("a budget of 1,000 tokens, and this makes 1,200 tokens.")


def test_a_budget_holds_across_a_tree_and_its_workers(make_app):
    paid = []

    @workflow
    def leaf(ctx):
        with suppress(BudgetExceeded):
            ctx.spend("tokens", 300, upfront=True)
            paid.append(ctx.run_id)

    @workflow
    def branch(ctx):
        ctx.gather([ctx.spawn(leaf, detach=index == 0) for index in range(4)])

    @workflow
    def root(ctx):
        ctx.gather([ctx.spawn(branch) for _ in range(3)])

    app, other = make_app(root, branch, leaf), make_app(root, branch, leaf)
    with app.worker(), other.worker():
        status = app.start(root, budget={"tokens": 1_000}).wait(PATIENCE_S)
    assert (status.status, status.spent, len(set(paid))) == ("completed", {"tokens": 900}, 3)
    assert sum(each.spent.get("tokens", 0) for each in app.runs(saga="branch")) == 900
    assert app.verify().ok


def test_a_child_can_have_a_smaller_budget_of_its_own(app):
    child = one_step(lambda ctx: ctx.spend("dollars", Decimal("0.6")), name="child")

    @workflow
    def parent(ctx):
        with pytest.raises(RunFailed, match=r"budget of 0\.5 dollars"):
            ctx.gather([ctx.spawn(child, budget={"dollars": 0.5})])
        ctx.spend("dollars", 0.1)
        ctx.spend("dollars", 0.2)

    status = app.run(parent, budget={"dollars": 0.9}).status()
    assert (status.status, status.spent) == ("completed", {"dollars": 0.9})


@pytest.mark.parametrize("as_workflow", [False, True])
def test_a_replay_spends_nothing_and_takes_the_same_path(make_app, as_workflow):
    def work(ctx):
        seen = []
        ctx.checkpoint("model", lambda: ctx.spend("tokens", 1))
        for _ in range(3):
            try:
                ctx.spend("tokens", 5)
            except BudgetExceeded as error:
                seen.append(error.spent)
            ctx.wait_for("go")
        return seen

    saga = workflow(work) if as_workflow else one_step(work)
    run = drained(make_app(), saga, budget={"tokens": 6})
    for _ in range(3):
        run.signal("go")
        drain_elsewhere(make_app, saga)
    assert (run.result(0), run.status().spent) == ([11, 16], {"tokens": 16})


def test_the_sums_outlast_continue_as_new_and_compaction_and_a_rerun_gets_the_budget(make_app, tmp_path):
    @workflow
    async def loop(ctx):
        await ctx.aspend("turns", 1)
        ctx.continue_as_new()

    app = make_app(archive=tmp_path / "archive")
    run = app.run(loop, budget={"turns": 3})
    app.compact(0)
    app.rebuild()
    assert (run.status().error.type, run.status().spent) == ("BudgetExceeded", {"turns": 4})
    assert (run.rerun().status().budget, app.verify().ok) == ({"turns": 3}, True)


def test_bad_budgets_and_amounts_are_refused(app):
    saga = one_step(lambda ctx: ctx.spend("tokens", -1))
    for budget in (
        1_000,
        {"tokens": -1},
        {"tokens": "5"},
        {"tokens": float("nan")},
        {"tokens": True},
        {"": 1},
    ):
        with pytest.raises(InvalidInput, match="budget"):
            app.start(saga, budget=budget)
    run = drained(app, saga, id="once", budget={"tokens": 1})
    with pytest.raises(Conflict, match="budget"):
        app.start(saga, id="once", budget={"tokens": 2})
    assert (run.status().steps["step"].attempts, run.status().spent) == (1, {})
    many = app.run(
        one_step(lambda ctx: [ctx.spend(str(name), 1) for name in range(65)], name="many")
    ).status()
    assert ("the limit is 64" in many.error.message, len(many.spent)) == (True, 64)


def test_each_try_of_a_checkpoint_counts_although_a_replay_skips_the_earlier_ones(make_app):
    def pay(ctx):
        ctx.spend("dollars", 10, upfront=True)
        raise ConnectionError

    @workflow
    def persist(ctx):
        while True:
            with suppress(ConnectionError):
                ctx.checkpoint("pay", lambda: pay(ctx))
            ctx.wait_for("again")

    run = drained(make_app(), persist, budget={"dollars": 25})
    for _ in range(2):
        run.signal("again")
        drain_elsewhere(make_app, persist)
    assert (run.status().error.type, run.status().spent) == ("BudgetExceeded", {"dollars": 20})


@pytest.mark.parametrize(
    ("name", "meant"), [("token", "tokens"), ("Tokens", "tokens"), ("request", "requests")]
)
def test_a_misspelt_name_that_agents_spend_under_is_refused(app, name, meant):
    with pytest.raises(InvalidInput, match=f"Did you mean '{meant}'"):
        app.start(one_step(lambda ctx: None), budget={name: 5})
