from decimal import Decimal

import pytest

from orchestrator import InvalidInput, LimitExceeded, Refused
from tests.helpers import drained, one_step


def awarded(app, **changes):
    """The van has won, and the lorry is the runner-up."""
    settings = {"timeout": 60, "bidders": ["van", "lorry"], "task": "haul", "subject": {"km": 8}} | changes
    auction = app.decisions.auction("load", **settings)
    auction.bid("lorry", 2), auction.bid("van", 1)
    return auction


def holder(auction):
    status = auction.status()
    return status.choice, status.how


def test_bids_are_sealed_until_the_lowest_that_qualifies_wins(app, clock):
    auction = app.decisions.auction(
        "load", timeout=60, require={"pallets": 10, "toxic": False, "region": "north"}
    )
    fit = {"pallets": 10, "toxic": False, "region": "north"}
    for bidder, cost, offers in [
        ("zed", Decimal("7.50"), fit),
        ("abe", 7.5, fit),
        ("small", 1, fit | {"pallets": 9}),
        ("foul", 1, fit | {"toxic": True}),
        ("far", 1, fit | {"region": "south"}),
        ("vague", 1, {}),
    ]:
        auction.bid(bidder, cost, **offers)
    auction.bid("zed", 7.5, **fit)
    with pytest.raises(Refused, match="'zed' has made another bid"):
        auction.bid("zed", 7, **fit)
    with pytest.raises(InvalidInput, match="'pallets' is not text"):
        auction.bid("typist", 1, pallets="24")
    assert {bid.cost for bid in auction.status().bids} == {None}
    assert "7.5" not in str([each.what for each in auction.explain()])

    clock.tick(60)
    assert holder(auction) == ("abe", "award")
    assert [bid.bidder for bid in auction.status().bids if bid.qualifies] == ["zed", "abe"]
    assert auction.explain()[3].what.endswith("falls short: 'pallets' is required to be 10")


def test_a_score_takes_the_place_of_the_cost(app):
    auction = app.decisions.auction(
        "load", timeout=60, score={"cost": -1, "stars": 10}, bidders=["a", "b", "c"]
    )
    auction.bid("a", 50, stars=3), auction.bid("b", 65, stars=5), auction.bid("c", 1)

    assert holder(auction) == ("b", "award")


def test_rounds_are_limited_however_late_they_are_noticed(app, clock):
    auction = app.decisions.auction("load", timeout=10, rounds=3, require={"pallets": 5})
    auction.bid("van", 1, pallets=1)
    clock.tick(10)
    auction.bid("van", 1, pallets=2)
    assert auction.status().term == 2
    clock.tick(20)

    [escalation] = app.escalations()
    assert (auction.status().term, holder(auction)) == (3, (None, "no_bids"))
    escalation.resolve("complete", by="ana", reason="I rang round", result="barge")
    assert holder(auction) == ("barge", "resolved")


def test_the_task_is_the_winners_alone_and_its_claim_ends_overrides(app):
    auction = awarded(app, authorities=["boss"])
    assert app.claim(worker="lorry") is None
    claim = app.claim(worker="van")
    with pytest.raises(Refused, match="its winner 'van'"):
        auction.override("boss", "lorry", reason="too late")
    claim.complete("delivered")
    with pytest.raises(Refused, match="has ended"):
        auction.decline("van")

    assert (claim.input, app.get(auction.status().task_id).result(0)) == ({"km": 8}, "delivered")


@pytest.mark.parametrize("mishap", ["declines", "never claims", "dies", "fails", "hands it back"])
def test_the_award_passes_to_the_runner_up(app, clock, mishap):
    auction = awarded(app)
    first = app.get(auction.status().task_id)
    claim = None if mishap in ("declines", "never claims") else app.claim(worker="van", lease=100)
    {
        "declines": lambda: [auction.decline("van", reason="a flat tyre") for _ in "12"],
        "never claims": lambda: clock.tick(30),
        "dies": lambda: clock.tick(100),
        "fails": lambda: claim.fail("a flat tyre"),
        "hands it back": lambda: claim.release(),
    }[mishap]()

    second = app.claim(worker="lorry")
    assert (second.run_id, holder(auction)) == (auction.status().task_id, ("lorry", "runner_up"))
    assert (app.claim(worker="van"), first.status().ended_at is not None) == (None, True)
    second.fail("no driver")
    assert holder(auction) == (None, "no_bids")


def test_a_slow_winner_keeps_its_award_and_a_cancel_passes_nothing_on(app, clock):
    auction = awarded(app)
    claim = app.claim(worker="van", lease=3_600)
    clock.tick(600)
    assert (app.claim(worker="lorry"), holder(auction)) == (None, ("van", "award"))
    app.get(claim.run_id).cancel("the order is off")
    claim.fail("stopped")

    assert (app.claim(worker="lorry"), auction.explain()[-1].what) == (None, "the task of 'van' is cancelled")


def test_an_override_moves_the_task(app):
    awarded(app, authorities=["boss"]).override("boss", "lorry", reason="the van is ours")

    assert (app.claim(worker="van"), app.claim(worker="lorry").step) == (None, "haul")


def test_an_override_must_name_a_bidder(app):
    auction = app.decisions.auction("load", timeout=60, task="haul", default="post", authorities=["boss"])
    auction.bid("lorry", 2)
    with pytest.raises(Refused, match=r"'lory' is not one of the bidders.*Did you mean 'lorry'"):
        auction.override("boss", "lory", reason="a slip")
    with pytest.raises(InvalidInput, match="another spelling of 'lorry'"):
        auction.override("boss", "Lorry", reason="a slip")
    assert (holder(auction), app.runs()) == ((None, None), [])

    for name in ("lorry", "post"):
        auction.override("boss", name, reason="it is ours")
        assert holder(auction) == (name, "override")
    invited = app.decisions.auction("next", timeout=60, bidders=["van"], authorities=["boss"])
    invited.override("boss", "van", reason="no time to wait")
    assert holder(invited) == ("van", "override")


def test_each_pass_of_a_step_sees_the_same_winner(app):
    seen = []
    auction = awarded(app, task=None, authorities=["boss"])
    run = drained(app, one_step(lambda ctx: [seen.append(ctx.decision("load").choice), ctx.wait_for("on")]))
    auction.decline("van")
    run.signal("on")
    app.drain()

    assert (seen, holder(auction)) == (["van", "van"], ("lorry", "runner_up"))
    with pytest.raises(Refused, match="read by"):
        auction.override("boss", "van", reason="too late")


def test_a_step_is_not_given_a_winner_who_has_declined_meanwhile(app):
    run = drained(app, one_step(lambda ctx: ctx.decision("load").choice))
    auction = awarded(app, task=None)
    auction.decline("van"), auction.decline("lorry")
    app.drain()
    app.escalations()[0].resolve("complete", by="ana", reason="I rang round", result="barge")
    app.drain()

    assert run.result(0) == "barge"


def test_a_bidder_whose_task_could_not_be_stored_is_refused_before_the_close(app):
    auction = app.decisions.auction("load", timeout=60, task="haul", queue="\N{ROCKET}" * 400)

    with pytest.raises(LimitExceeded, match="bidder"):
        auction.bid("\N{ROCKET}" * 400, 1)
