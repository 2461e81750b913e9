"""Spending: what counts, what is recognised as a repeat, and which budget it exceeds."""

import pytest

from orchestrator import LeaseLost
from orchestrator.events.types import Lineage
from orchestrator.rules import budgets
from orchestrator.rules.budgets import AddDescendantSpending, Spend
from orchestrator.rules.children import messages_for_relatives
from tests.rules.spec import Given, given_workflow, step


def spend(run, claim, amount, key="first", **fields):
    amounts = {"tokens": amount}
    overrun = budgets.find_overrun([run.state], amounts)
    return run.send(Spend(*run.held(claim), key, amounts, overrun=overrun, **fields))


def given_budget(tokens):
    return Given(step("a"), start={"budget": {"tokens": tokens}})


def test_a_retry_spends_again_unless_a_stored_call_has_followed_the_spending():
    run = Given(step("a", delay=0))
    spend(run, "a", 1, "before")
    run.checkpoint("a", "stored")
    spend(run, "a", 10, "after")
    run.fail("a")

    assert spend(run, "a", 1, "before") == []
    assert spend(run, "a", 10, "after") == ["Spent a"]
    assert run.state.spent == {"tokens": 21}


def test_a_replay_of_a_workflow_spends_again_only_inside_a_checkpoint_that_was_not_stored():
    run = given_workflow()
    spend(run, "main", 1, "own")
    spend(run, "main", 10, "inner", within="model")
    run.after(30).expire("main")

    assert spend(run, "main", 1, "own") == []
    assert spend(run, "main", 10, "inner", within="model") == ["Spent main"]


def test_work_that_is_done_counts_past_the_budget_and_work_that_is_paid_upfront_does_not():
    run = given_budget(10)
    spend(run, "a", 11, "upfront", upfront=True)
    assert run.state.spent == {}

    spend(run, "a", 11, "done")
    assert run.state.spent == {"tokens": 11}
    assert [(event.refused, event.overrun.spent) for event, _ in run.history[-2:]] == [
        (True, 11),
        (False, 11),
    ]


def test_fractions_that_add_up_to_the_budget_use_it_up_without_exceeding_it():
    run = given_budget(0.3)
    spend(run, "a", 0.1)
    assert budgets.find_used_up([run.state], ["tokens"]) is None
    assert budgets.find_overrun([run.state], {"tokens": 0.2}) is None

    spend(run, "a", 0.2, "second")
    assert budgets.find_used_up([run.state], ["tokens"]).spent == 0.3


def test_what_a_lost_claim_spends_counts_once_and_apart_from_the_retry():
    run = Given(step("a", delay=0))
    lost = run.lose("a")

    assert spend(run, lost, 5) == ["Spent a"]
    assert spend(run, lost, 5) == []
    assert spend(run, "a", 5) == ["Spent a"]


def test_spending_that_is_sent_again_after_its_claim_is_lost_counts_once():
    run = Given(step("a"))
    spend(run, claim := run.claim("a"), 5)
    run.after(30).expire(claim)

    assert spend(run, claim, 5) == []


@pytest.mark.parametrize("field", ["upfront", "is_replayed"])
def test_a_lost_claim_cannot_spend_what_the_next_pass_will(field):
    run = given_workflow()

    with pytest.raises(LeaseLost):
        spend(run, run.lose("main"), 5, **{field: True})


def test_the_sums_outlast_continuing_as_new_and_take_in_what_a_forgotten_task_spends():
    run = given_workflow()
    lost = run.lose("main")
    spend(run, "main", 1)
    assert "RunContinued" in run.complete("main", continues=True)

    assert spend(run, lost, 10, within="model") == ["DescendantSpent"]
    assert run.state.spent == {"tokens": 11}
    with pytest.raises(LeaseLost):
        spend(run, lost, 10, upfront=True)


def test_a_child_tells_its_parent_all_that_counts_and_passes_on_what_its_descendants_spend():
    lineage = Lineage(parent="parent", root="parent", depth=1)
    run = Given(step("a"), start={"budget": {"tokens": 5}, "lineage": lineage})
    spend(run, "a", 1)
    spend(run, "a", 9, "refused", upfront=True)
    run.send(command := AddDescendantSpending("grandchild", {"tokens": 2}))

    messages = messages_for_relatives(run.state, command, [event for event, _ in run.history], False)

    assert [(each.run, each.command.run, each.command.amounts["tokens"]) for each in messages] == [
        ("parent", "run", 1),
        ("parent", "grandchild", 2),
    ]


def test_a_budget_limits_a_step_and_not_its_compensation():
    run = given_budget(1)
    run.fail("a", permanent=True)

    assert budgets.is_limited(run.task("a"))
    assert not budgets.is_limited(run.task("undo:a"))
