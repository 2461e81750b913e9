"""Facts, markers and decisions, over HTTP."""

from concurrent.futures import ThreadPoolExecutor

from pydantic import BaseModel

from tests.helpers import eventually
from tests.http.conftest import both
from tests.http.servers import Client, ok, problem, waiters


class Stock(BaseModel):
    pallets: int


def put(http, value, key="stock/A1", **headers):
    named = {name.replace("_", "-"): each for name, each in headers.items()}
    return http.put(f"/facts/{key}", json={"value": value}, headers=named)


@both
def test_a_fact_is_written_only_over_the_version_that_was_read(http, app):
    absent = http.get("/facts/stock/A1")
    assert (absent.headers["etag"], absent.json()["value"]) == ('"0"', None)
    problem(put(http, 0, if_match="*"), 412, "conflict", "never")
    first = put(http, 1, if_none_match="*")
    assert (first.status_code, first.headers["etag"]) == (200, '"1"')

    problem(put(http, 2, if_none_match="*"), 412, "conflict")
    problem(put(http, 2), 428, "version_required", "If-Match")
    ok(put(http, 2, if_match=first.headers["etag"]))
    assert problem(put(http, 3, if_match='"1"'), 412, "conflict")["current"]["value"] == 2
    ok(put(http, 2**70, if_match="*"))
    history = [(each["value"], each["by"]) for each in http.read("/fact-history/stock/A1")]
    assert history == [(1, "admin"), (2, "admin"), (2**70, "admin")]
    assert [len(page) for page in http.pages("/fact-history/stock/A1", limit=2)] == [2, 1]


def test_several_facts_are_written_all_or_none(http, app):
    http.do("/fact-batches", values={"a/1": 1, "a/2": 2, "b": 3}, expect={"a/1": 0, "a/2": 0, "b": 0})
    stale = http.send_json("/fact-batches", values={"a/1": 5, "a/2": 6}, expect={"a/1": 1, "a/2": 0})

    assert problem(stale, 409, "conflict")["current"]["a/2"]["version"] == 1
    assert [each["value"] for each in http.read("/fact-batches", key=["a/1", "a/2"]).values()] == [1, 2]
    assert [page[0]["key"] for page in http.pages("/facts", prefix="a/", limit=1)] == ["a/1", "a/2"]


def test_a_typed_fact_is_checked(serve, make_app):
    http = serve(app := make_app(facts={"stock/*": Stock}))

    problem(put(http, {"pallets": "some"}), 422, "invalid_input", "pallets")
    assert ok(put(http, {"pallets": 2}))["value"] == {"pallets": 2}
    assert app.facts.get("stock/A1").value == Stock(pallets=2)


@both
def test_a_long_poll_ends_with_a_new_version(serve, make_app):
    http, app = serve(make_app()), make_app()
    app.facts.put("k", "old", expected_version=0)
    with ThreadPoolExecutor() as pool:
        news = pool.submit(http.read, "/facts/k", after_version=1, wait=100)
        eventually(lambda: waiters(http))
        app.facts.put("k", "new", expected_version=1)
        assert news.result()["value"] == "new"


def test_markers_go_to_the_first_in_line(http):
    assert http.do("/markers/area/7/claim", agent="ann", ttl="1m")["winner"] == "ann"
    assert http.do("/markers/area/7/claim")["winner"] == "ann"
    assert http.do("/markers/area/7/release", agent="ann")["winner"] == "admin"
    assert http.read("/markers") == [http.read("/markers/area/7")]


@both
def test_a_vote_is_cast_awaited_and_overridden(http, app):
    settings = {"voters": {"ann": 2, "bob": 1}, "timeout": "1h", "default": "hold", "authorities": ["admin"]}
    seen = http.do("/votes", id="release/2", **settings)["version"]
    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(http.read, "/decisions/release/2", wait=100)
        eventually(lambda: waiters(http))
        http.do("/decisions/release/2/ballots", voter="bob", choice="hold")
        problem(http.send_json("/decisions/release/2/ballots", voter="eve", choice="ship"), 409, "refused")
        version = http.do("/decisions/release/2/ballots", voter="ann", choice="ship", reason="green")[
            "version"
        ]
        assert outcome.result()["choice"] == "ship"

    problem(
        http.send_json("/decisions/release/2/override", seen, choice="hold", reason="no"), 412, "conflict"
    )
    assert http.do("/decisions/release/2/override", version, choice="hold", reason="no")["how"] == "override"
    said = [(each["by"], each["reason"]) for each in http.read("/decisions/release/2/explanation")]
    assert ("ann", "green") in said
    assert {each.actor for each in app.events() if each.type == "BallotCast"} == {"admin"}


def test_a_vote_takes_its_choices_and_its_rule_for_a_tie(http):
    settings = {"voters": ["ann", "bob"], "timeout": "1h", "default": "escalate", "tie_choice": "hold"}
    assert http.do("/votes", id="v", choices=["ship", "hold"], **settings)["choices"] == ["hold", "ship"]
    problem(http.send_json("/decisions/v/ballots", voter="ann", choice="Hold"), 422, "invalid_input")

    assert http.do("/decisions/v/ballots", voter="ann", choice="hold")["how"] == "tie_breaker"
    problem(http.send_json("/decisions/v/ballots", voter="bob", choice="ship"), 409, "refused")


def test_an_auction_closes_at_its_deadline_with_nobody_but_a_waiter_there(http):
    http.do("/auctions", id="load", timeout="1h", require={"tons": 5}, bidders=["big", "small", "dear"])
    for bidder, cost, tons in (("big", 9, 8), ("small", 2, 1), ("dear", 20, 5)):
        closed = http.do("/decisions/load/bids", bidder=bidder, cost=cost, offers={"tons": tons})
    assert closed["choice"] == "big"
    assert http.do("/decisions/load/decline", bidder="big")["choice"] == "dear"

    http.do("/auctions", id="quiet", timeout="300ms")
    assert http.read("/decisions/quiet", wait=100)["how"] == "no_bids"
    assert [each["id"] for each in http.read("/decisions", state="escalated", kind="auction")] == ["quiet"]


def test_a_consensus_takes_rival_proposals(http):
    http.do("/consensuses", id="c", members=["ann", "bob", "cy"], proposal="left", timeout=3600)
    http.do("/decisions/c/proposals", by="bob", proposal="right")
    for voter in ("bob", "cy"):
        status = http.do("/decisions/c/ballots", voter=voter, choice=True, proposal="right")

    assert (status["state"], status["choice"]) == ("decided", "right")


def test_a_sealed_bid_cannot_be_found_by_repeating_guesses(http, app):
    http.do("/auctions", id="a", timeout="1h")
    for _ in range(2):
        http.do("/decisions/a/bids", bidder="ann", cost=17)
    with Client(http.root, app.tokens.create("rival", ["work"], acts_as=["ann"])) as rival:
        wrong, right = (rival.send_json("/decisions/a/bids", bidder="ann", cost=cost) for cost in (16, 17))
        assert problem(wrong, 409, "refused") == problem(right, 409, "refused")
        assert rival.read("/decisions/a")["bids"][0]["cost"] is None
    problem(http.send_json("/decisions/a/bids", 1, cost=1), 400, "invalid_input", "takes no If-Match")
