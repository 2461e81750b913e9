"""No reader learns a bid before its round has closed."""

import pytest

from orchestrator import Orchestrator, Retry
from orchestrator.worker.context.coordination import StepRequester
from tests.helpers import drained, one_step
from tests.http.conftest import both
from tests.http.servers import problem

TERMS = "987654321", "SECRET"


def first_bid(http):
    with http.follow("/events", type="BidEntered") as frames:
        return next(frames)["data"]


@both
def test_a_bid_is_sealed_everywhere_until_the_close(http, app, cli, url):
    auction = app.decisions.auction("a", timeout=600, bidders=["ana", "ben"])
    auction.bid("ben", 987654321, model="SECRET", reason="SECRET")
    paths = (
        "/events",
        "/events?archived=true",
        "/decisions",
        "/decisions/a",
        "/decisions/a/explanation",
        "/export",
    )

    seen = [http.get(path).text for path in paths]
    seen += [
        first_bid(http),
        app.events(),
        cli("events", "--db", url).out,
        http.tool("read_decision", decision_id="a"),
    ]
    seen.append(http.send_json("/auctions", id="a", timeout=1).text)
    assert not any(term in str(seen) for term in TERMS)
    sealed = first_bid(http)
    assert (sealed["data"]["bidder"], sealed["data"]["cost"], sealed["hash"]) == ("ben", None, "")
    problem(http.get("/export"), 409, "refused", "'a'", "orchestrator export")

    auction.bid("ana", 5)
    for shown in (first_bid(http), http.get("/events").text, http.get("/export").text):
        assert all(term in str(shown) for term in TERMS)
    assert all(each.hash for each in app.events())


@both
def test_only_the_open_round_is_sealed(app):
    auction = app.decisions.auction("a", timeout=600, bidders=["ana", "ben"], rounds=2, require={"gpu": True})
    for bidder, cost in ("ana", 1), ("ben", 2), ("ana", 3):
        auction.bid(bidder, cost)
    assert [each.data["cost"] for each in app.events(type="BidEntered")] == [1, 2, None]


@both
def test_a_withdrawn_round_stays_sealed_with_the_hashes_that_follow(app):
    def hire(ctx):
        ctx.decisions.auction("a", timeout=600)
        ctx.wait_for("never")

    run = drained(app, one_step(hire))
    app.decisions.get("a").bid("ben", 5)
    run.cancel()
    app.drain()
    last = [each for each in app.events() if each.stream == "decision:a"][1:]
    assert [(each.type, each.data.get("cost"), each.hash) for each in last] == [
        ("BidEntered", None, ""),
        ("DecisionWithdrawn", None, ""),
    ]


def test_a_run_that_bids_records_nothing_that_depends_on_the_bid(tmp_path):
    def stored(cost):
        with Orchestrator(tmp_path / f"{cost}.db") as app:
            app.decisions.auction("a", timeout=600)
            run = drained(app, one_step(lambda ctx: ctx.decisions.get("a").bid("ben", cost)))
            return [each.data for each in run.events(type="Checkpointed")]

    assert stored(1) == stored(2) != []


@pytest.mark.parametrize(("costs", "status"), [([1, 1], "completed"), ([1, 2], "compensated")])
def test_a_later_pass_must_repeat_its_bid(app, costs, status):
    auction = app.decisions.auction("a", timeout=600)

    def bid(ctx):
        ctx.decisions.get("a").bid("ben", costs[ctx.attempt - 1])
        if ctx.attempt == 1:
            raise OSError("after the bid")

    run = drained(app, one_step(bid, retry=Retry(max_attempts=2, initial_delay=0)))
    assert (run.status().status, len(auction.status().bids)) == (status, 1)


def test_a_step_goes_on_from_a_bid_that_is_stored_under_the_name_of_format_1(app, monkeypatch):
    auction = app.decisions.auction("a", timeout=600)

    def bid(ctx):
        ctx.decisions.get("a").bid("ben", 1)
        ctx.wait_for("go")

    with monkeypatch.context() as patch:
        patch.setattr(StepRequester, "has_made", lambda *_: True)
        run = drained(app, one_step(bid))
    run.signal("go")
    app.drain()
    assert (run.status().status, len(run.events(type="Checkpointed")), len(auction.status().bids)) == (
        "completed",
        1,
        1,
    )
