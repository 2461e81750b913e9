"""What a ballot may say, who breaks a tie, and what becomes of one that is late."""

from enum import StrEnum
from typing import Any

import pytest

from orchestrator import Conflict, InvalidInput, Refused, Retry
from orchestrator.events.types import Payload
from tests.conformance.test_decisions import THREE, consensus, outcome, vote
from tests.helpers import agrees_with_its_log, drained, one_step

TWO = ["x", "y"]


class Verdict(StrEnum):
    APPROVE = "approve"
    REJECT = "reject"


class VoteOpened(Payload):
    """As format 1 stored it."""

    timeout: float = 0
    voters: dict[str, float]
    default: Any
    tie_breaker: Any = None


def stored_by_format_1(app, tie_breaker, voters=TWO):
    event = VoteOpened(timeout=60, voters=dict.fromkeys(voters, 1), default="none", tie_breaker=tie_breaker)
    app._runtime.engine.commit(
        lambda transaction: transaction.registers.append_unprojected("decision:v", event, "old")
    )
    app.rebuild()
    return app.decisions.get("v")


def test_a_tie_breaker_is_no_choice(app):
    decision = vote(app, voters=TWO, choices=["eva", "ben"], tie_breaker="ana")
    decision.cast("x", "eva"), decision.cast("y", "ben")
    assert outcome(decision) == ("open", None, None)
    decision.cast("ana", "ben")

    assert outcome(decision) == ("decided", "ben", "tie_breaker")
    assert decision.status().why.endswith("the ballot of 'ana' breaks ties.")


def test_a_tie_choice_is_no_voter(app):
    decision = vote(app, voters=TWO, default="escalate", tie_choice="hold")
    with pytest.raises(Refused, match="'hold' is not one of the voters"):
        decision.cast("hold", "ship")
    decision.cast("x", "ship"), decision.cast("y", "hold")

    assert outcome(decision) == ("decided", "hold", "tie_breaker")


@pytest.mark.parametrize(
    ("tie_breaker", "ballots", "ends"),
    [
        ("y", {"x": "a", "y": "b"}, ("b", "tie_breaker")),
        ("y", {"x": "y"}, ("none", "default")),
        ("ana", {"x": "ana"}, ("ana", "tie_breaker")),
        ("hold", {"hold": "ship", "x": "ship"}, ("ship", "tie_breaker")),
        ("hold", {"hold": "else", "x": "ship", "y": "hold"}, ("none", "default")),
        ([7], {"x": 1, "y": [7]}, ([7], "tie_breaker")),
        (None, {"x": "a", "y": "A"}, ("none", "default")),
    ],
)
def test_a_vote_of_format_1_ends_as_it_would_have(app, clock, tie_breaker, ballots, ends):
    decision = stored_by_format_1(app, tie_breaker)
    for voter, choice in ballots.items():
        decision.cast(voter, choice)
    clock.tick(60)

    assert (outcome(decision), app.verify().faults) == (("decided", *ends), [])


def test_upgraded_code_opens_its_vote_of_format_1_again(app):
    stored_by_format_1(app, "hold")
    same = {"voters": TWO, "default": "none", "choices": ["ship", "hold"]}
    assert vote(app, **same, tie_choice="hold").status().version == 1
    for tie in ({"tie_choice": "ship"}, {"tie_breaker": "x"}, {}):
        with pytest.raises(Conflict, match="differs in tie_"):
            vote(app, **same, **tie)


@pytest.mark.parametrize("choices", [["reject", "approve"], Verdict])
def test_a_ballot_must_be_among_the_choices(app, choices):
    decision = vote(app, choices=choices)
    for choice in ("Reject", "reject."):
        with pytest.raises(
            InvalidInput, match=r"not one of the choices: 'approve', 'reject'. Did you mean 'reject'"
        ):
            decision.cast("ana", choice)
    with pytest.raises(InvalidInput, match="ballot of 'ana' is 'hold'"):
        decision.cast("ana", "hold")
    decision.cast("ana", Verdict.REJECT), vote(app, choices={"approve", "reject"}).cast("ben", "reject")

    assert (outcome(decision), decision.status().choices) == (
        ("decided", "reject", "majority"),
        list(Verdict),
    )


def test_an_authority_and_a_person_give_one_of_the_choices_or_the_default(app, clock):
    overridden = vote(app, choices=Verdict, authorities=["boss"])
    vote(app, "w", choices=Verdict, default="escalate")
    agreeing = consensus(app, authorities=["boss"], timeout=600)
    clock.tick(60)
    [escalation] = app.escalations()
    for call in (
        lambda: overridden.override("boss", "block", reason="no"),
        lambda: escalation.resolve("complete", by="dee", reason="no", result="Reject"),
        lambda: escalation.resolve("complete", by="dee", reason="no", result="escalate"),
        lambda: agreeing.override("boss", "Go", reason="yes"),
    ):
        with pytest.raises(InvalidInput, match="The choice of"):
            call()
    overridden.override("boss", "hold", reason="wait")
    escalation.resolve("complete", by="dee", reason="no", result="reject")

    assert [each.choice for each in app.decisions.list()] == [None, "hold", "reject"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("reject", "Reject"),
        ("Reject", "reject."),
        ("no go", ' "No  go"\n'),
        (1, "1"),
        (True, "True"),
        (1, "HOLD"),
    ],
)
def test_without_choices_another_spelling_is_refused_and_not_counted_apart(app, first, second):
    (decision := vote(app)).cast("ana", first)
    with pytest.raises(InvalidInput, match="is another spelling of"):
        decision.cast("ben", second)
    decision.cast("ben", first)

    assert outcome(decision) == ("decided", first, "majority")


@pytest.mark.parametrize(
    ("first", "second", "choices"),
    [("C", "C++", None), (1, -1, None), ("5", ".5", None), (".", "!", None), ("mW", "MW", ["mW", "MW"])],
)
def test_choices_that_differ_in_more_than_spelling_are_counted_apart(app, first, second, choices):
    decision = vote(app, choices=choices)
    decision.cast("ana", first), decision.cast("ben", second), decision.cast("cy", second)

    assert outcome(decision) == ("decided", second, "majority")


def test_settings_that_cannot_work_are_refused(app):
    for words, settings in [
        ("choices must be a list", {"choices": "yes"}),
        ("no choices", {"choices": []}),
        ("cannot be None", {"choices": [None]}),
        ("default is 'hold', which is another spelling of 'Hold'", {"choices": ["Hold"]}),
        ("tie_choice is 'b', which is not one of the choices", {"choices": ["a"], "tie_choice": "b"}),
        ("not both", {"tie_breaker": "ana", "tie_choice": "hold"}),
        ("tie_breaker", {"tie_breaker": 7}),
        ("as tie_choice", {"tie_breaker": "hold"}),
        ("as tie_choice", {"tie_breaker": "hold", "choices": ["ship", "hold"]}),
    ]:
        with pytest.raises(InvalidInput, match=words):
            vote(app, **settings)

    assert app.decisions.list() == []


def test_the_last_of_three_steps_that_agree_does_not_undo_the_run(app):
    run = drained(app, one_step(lambda ctx: vote(ctx).cast(ctx.item, "yes"), each=lambda ctx: THREE))

    status = app.decisions.get("v").status()
    assert (agrees_with_its_log(run).status, status.choice, len(status.ballots)) == ("completed", "yes", 2)


def test_what_a_step_says_late_is_dropped_and_is_not_said_in_a_later_term(app, clock):
    def step(ctx):
        ctx.decisions.get("a").bid("van", 1)
        ctx.decisions.get("c").propose("ana", "stay")
        ctx.decisions.get("c").cast("ana", True)
        ctx.wait_for("on")

    auction, agreeing = app.decisions.auction("a", timeout=60), consensus(app)
    clock.tick(60)
    run = drained(app, one_step(step))
    for escalation in app.escalations():
        escalation.resolve("retry", by="dee", reason="again")
    run.signal("on")
    app.drain()

    assert (run.status().status, auction.status().bids) == ("completed", [])
    assert (agreeing.status().term, agreeing.status().ballots, agreeing.status().proposals) == (2, [], ["go"])


def test_a_step_votes_in_the_current_term_and_its_ballot_for_a_past_one_is_dropped(app):
    def step(ctx):
        ctx.decisions.get("c").cast("ana", True)
        ctx.decisions.get("c").cast("dee", False, term=1)

    decision = consensus(app, members=[*THREE, "dee"])
    decision.propose("ben", "stay")
    decision.cast("ana", True), decision.cast("ben", True, proposal="stay"), decision.cast("cy", False)
    run = drained(app, one_step(step))

    assert run.status().status == "completed"
    assert [(each.voter, each.term) for each in decision.status().ballots[3:]] == [("ana", 2)]


def test_a_strangers_ballot_from_a_step_is_an_error_even_when_late(app):
    vote(app, voters=["ana"]).cast("ana", "yes")
    run = drained(
        app,
        one_step(
            lambda ctx: ctx.decisions.get("v").cast("anna", "yes"), on_failure="escalate", retry=Retry(1)
        ),
    )

    assert "'anna' is not one of the voters" in app.escalations()[0].report["error"]["message"]
    assert run.status().status == "escalated"
