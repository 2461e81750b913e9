"""In whose name a token acts, and for how long."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import count

import pytest
from starlette.testclient import TestClient

from orchestrator import InvalidInput, LimitExceeded
from orchestrator.mcp import create_server
from tests.helpers import declined, drained, eventually, one_step
from tests.http.conftest import both
from tests.http.servers import MCP_ACCEPT, Client, ok, problem, waiters


@both
def test_a_token_cannot_act_in_anothers_name(holder, app):
    ana = holder("ana", "work", "operate")
    app.decisions.vote("v", voters=["ana", "ben"], timeout=600, default="hold", authorities=["ben"])
    app.decisions.consensus("c", members=["ana", "ben"], proposal="x", timeout=600)
    app.decisions.auction("open", timeout=600)
    app.decisions.auction("won", timeout=600, bidders=["ben"]).bid("ben", 1)
    app.markers.claim("m", "ben", ttl=600)
    drained(app, one_step(declined, on_failure="escalate"))
    [escalation], before = app.escalations(), app.events()

    for path, body in {
        "/decisions/v/ballots": {"voter": "ben", "choice": "ship"},
        "/decisions/v/override": {"by": "ben", "choice": "ship", "reason": "r"},
        "/decisions/c/proposals": {"by": "ben", "proposal": "y"},
        "/decisions/open/bids": {"bidder": "ana/second", "cost": 1},
        "/decisions/won/decline": {"bidder": "ben"},
        "/markers/m/claim": {"agent": "ben"},
        "/markers/m/release": {"agent": "ben"},
        f"/escalations/{escalation.id}/resolve": {"by": "ben", "action": "skip", "reason": "r"},
        "/resolutions": {"by": "ben", "ids": [escalation.id], "action": "skip", "reason": "r"},
    }.items():
        problem(ana.post(path, json=body), 403, "forbidden", "'ana' cannot act as")
    for is_error, text in (
        ana.tool("vote", decision_id="v", voter="ben", choice="ship"),
        ana.tool("bid", decision_id="open", bidder="ben", cost=1),
    ):
        assert is_error and "'ana' cannot act as 'ben'" in text
    assert app.events() == before
    assert ana.do("/decisions/v/ballots", voter="ana", choice="ship")["ballots"][0]["via"] is None
    assert ana.do("/markers/own/claim", agent="ana/sh-17")["winner"] == "ana/sh-17"


@both
def test_another_worker_name_is_recorded_under_the_tokens(holder, app):
    ana, ben = holder("ana", "work"), holder("ben", "work")
    pinned = app.enqueue("sign", pin="ben")
    assert ana.do("/claims", worker="ben", tags=["gpu"]) is None
    assert not json.loads(ana.tool("claim_task", worker="ben")[1])["claimed"]
    assert {each.name for each in app.workers()} == {"ana/ben"}
    for name in ("sh-17", "ana/sh-17"):
        run = app.enqueue("t")
        assert ana.do("/claims", worker=name)["worker"] == "ana/sh-17"
        assert (run.status().steps["t"].owner, run.status().steps["t"].via) == ("ana/sh-17", None)
    assert ben.do("/claims")["run_id"] == pinned.id


def test_a_token_whose_name_is_under_anothers_keeps_it(holder, app):
    holder("team/a", "work")
    team = holder("team", "work")
    app.enqueue("t", pin="team/a")
    for name in ("a", "team/a", "a/sh-1"):
        problem(team.send_json("/claims", worker=name), 403, "forbidden", "another token")
    assert team.do("/claims", worker="ab") is None


@both
def test_only_its_holder_reports_on_a_claim(holder, http, serve, make_app, app):
    ana, ben = holder("ana", "work"), holder("ben", "work")
    run = app.enqueue("t")
    claim = ben.do("/claims", worker="sh-1")["id"]
    with Client(serve(make_app()).root, ana.headers["authorization"].split()[1]) as elsewhere:
        for client in (ana, elsewhere):
            for report in ("heartbeat", "complete", "fail", "release"):
                problem(client.post(f"/claims/{claim}/{report}"), 403, "forbidden", "'ben/sh-1'")
    for tool, more in ("complete_task", {}), ("heartbeat_task", {}), ("read_task", {"field": "input"}):
        assert "cannot act as" in ana.tool(tool, claim_id=claim, **more)[1]
    ben.do(f"/claims/{claim}/complete", result=1)
    assert run.result(0) == 1


def test_a_plain_token_is_stored_as_format_1_stored_it(holder, app, sql):
    ana = holder("ana", "read")
    [(data,)] = sql("SELECT data FROM orchestrator_events WHERE type = 'TokenIssued'")
    run = app.enqueue("t")
    assert (json.loads(data).keys(), ana.read("/runs")[0]["id"]) == ({"hash", "scopes"}, run.id)


def test_a_signal_needs_its_scope_over_mcp_too(holder, app):
    run, agent, hook = app.enqueue("t"), holder("agent", "work"), holder("hook", "signal")
    assert "needs the scope 'signal'" in agent.tool("signal_run", run_id=run.id, name="approved")[1]
    assert "needs the scope 'work'" in hook.tool("claim_task")[1]
    assert not hook.tool("signal_run", run_id=run.id, name="approved")[0]
    hook.do(f"/runs/{run.id}/signals", name="approved")
    assert [each.actor for each in run.events(type="SignalReceived")] == ["hook", "hook"]


@both
def test_where_one_acts_for_another_decisions_and_markers_show_both(holder, app, cli, url):
    bot = holder("bot", "work", "operate", acts_as=["ben"])
    vote = app.decisions.vote("v", voters=["ben", "cy"], timeout=600, default="hold", authorities=["ben"])
    auction = app.decisions.auction("a", timeout=600, bidders=["ben"], default=None)
    bot.do("/decisions/v/ballots", voter="ben", choice="ship")
    overridden = bot.do("/decisions/v/override", by="ben", choice="ship", reason="now")
    assert not bot.tool("bid", decision_id="a", bidder="ben", cost=1)[0]
    bot.do("/decisions/a/decline", bidder="ben")

    assert (overridden["ballots"][0]["via"], overridden["why"]) == ("bot", "ben via bot: now")
    assert [(each.by, each.via) for each in vote.explain()[1:]] == [("ben", "bot")] * 2
    assert auction.status().bids[0].via == "bot"
    assert any("'bot' declines" in each.what for each in auction.explain())
    assert bot.do("/markers/m/claim", agent="ben", ttl=600)["claims"][0]["via"] == "bot"
    assert app.markers.get("m").claims[0].via == "bot"
    assert "ben via bot" in cli("markers", "--db", url).out
    assert app.verify().ok


@both
def test_where_one_acts_for_another_runs_show_both(holder, app, cli, url):
    bot = holder("bot", "work", "operate", acts_as=["ben"])
    run = app.enqueue("t", pin="ben", on_failure="escalate")
    claim = bot.do("/claims", worker="ben")["id"]
    for status in (run.status(), run.replay()):
        assert (status.steps["t"].owner, status.steps["t"].via) == ("ben", "bot")
    assert "running on ben via bot" in run.brief()
    assert "held by worker 'ben' via 'bot'" in str(run.explain().waiting)
    assert "ben via bot" in cli("status", run.id, "--db", url).out
    then = app.replay(datetime.now(UTC))
    assert [each.via for each in (*then.held, *then.workers, *app.workers())] == ["bot"] * 3
    assert run.explain().timeline[-1].via == "bot"
    assert "ben via bot" in cli("workers", "--db", url).out

    bot.do(f"/claims/{claim}/fail", message="no", permanent=True)
    bot.do(f"/escalations/{app.escalations()[0].id}/resolve", by="ben", action="retry", reason="again")
    own = app.claim(worker="ben")
    assert run.status().steps["t"].via is None
    assert app.workers()[0].via is None
    own.fail("no", permanent=True)
    report = app.escalations()[0].report
    assert [each["via"] for each in report["tried"]] == ["bot", None]
    assert [(each["by"], each["via"]) for each in report["decided"] if each["by"]] == [("ben", "bot")]
    assert "ben via bot gave step" in run.brief() and "ben via bot" in str(run.explain())


@both
def test_a_compacted_run_shows_who_acted_for_another(holder, make_app, tmp_path):
    bot, app = holder("bot", "work", acts_as=["ben"]), make_app(archive=tmp_path / "archive")
    run = app.enqueue("t")
    bot.do(f"/claims/{bot.do('/claims', worker='ben')['id']}/complete", result=1)

    assert app.compact(0).runs == 1

    assert run.status().steps["t"].via == "bot"
    assert app.verify().ok


def test_an_operator_may_signal_over_mcp_and_use_no_other_tool(holder, app):
    operator, run = holder("op", "operate"), app.enqueue("t")

    assert not operator.tool("signal_run", run_id=run.id, name="go")[0]
    failed, said = operator.tool("claim_task")
    assert failed and "needs the scope 'work'" in said


def test_a_repeated_start_over_mcp_does_not_show_a_run_of_another_queue(holder, app):
    app.enqueue("job", 1, queue="private", id="j1")

    failed, said = holder("n", "work", queues=["words"]).tool(
        "enqueue_task", name="job", input=1, queue="words", id="j1"
    )

    assert failed and "cannot read run 'j1'" in said


@both
def test_a_token_expires_with_its_streams_polls_and_sessions(http, app, sql):
    run = app.enqueue("t", queue="other")
    app.decisions.vote("v", voters=["a"], timeout=600, default="hold")
    paths = f"/runs/{run.id}", "/facts/f", "/decisions/v"
    # On a slow machine, the token may expire before all are waiting. It is then given longer.
    for attempt in count(1):
        secret = app.tokens.create("ana", ["read", "work"], expires=1.5 * attempt)
        with (
            Client(http.root, secret) as ana,
            Client(http.root, None) as browser,
            ThreadPoolExecutor(8) as pool,
        ):
            signed = browser.post(f"{http.root}/sign-in", data={"token": secret})
            polls = [pool.submit(ana.get, path, params={"wait": 120}) for path in paths]
            polls.append(pool.submit(ana.send_json, "/claims", wait=120))
            stream = pool.submit(ana.get, "/events", headers={"Accept": "text/event-stream"})
            eventually(lambda: waiters(http) == 5 or app.tokens.list()[0].expired)
            had_all_waiting = waiters(http) == 5
            for poll in polls:
                problem(poll.result(), 401, "unauthorized", "expired")
            assert "has expired" in stream.result().text
            if had_all_waiting and signed.status_code == 303:
                kept = {"Cookie": signed.headers["set-cookie"].partition(";")[0]}
                problem(browser.get("/runs", headers=kept), 401, "unauthorized", "expired")
                assert browser.post(f"{http.root}/sign-in", data={"token": secret}).status_code == 401
                break
    assert app.tokens.list()[0].expired
    app.tokens.create("ana", ["read"], expires=datetime.now(UTC) + timedelta(days=1))
    assert not app.tokens.list()[0].expired


def test_a_poll_gives_nothing_to_a_token_that_was_revoked_while_it_waited(holder, http, app):
    ana = holder("ana", "read")
    with ThreadPoolExecutor() as pool:
        poll = pool.submit(ana.get, "/facts/f", params={"wait": 120})
        eventually(lambda: waiters(http))
        app.tokens.revoke("ana")
        app.facts.put("f", "news", expected_version=0)
        problem(poll.result(), 401, "unauthorized", "revoked")


@pytest.mark.parametrize(
    ("options", "error", "phrase"),
    [
        ({"sagas": []}, InvalidInput, "sagas is empty"),
        ({"queues": [1]}, InvalidInput, "name in queues"),
        ({"acts_as": map(str, count())}, LimitExceeded, "more than 100"),
        ({"expires": 0}, InvalidInput, "more than 0"),
        ({"expires": "30d"}, InvalidInput, "a timedelta"),
        ({"expires": datetime(2999, 1, 1)}, InvalidInput, "no time zone"),
        ({"expires": datetime(2001, 1, 1, tzinfo=UTC)}, InvalidInput, "has passed"),
    ],
)
def test_a_token_with_bad_options_is_not_made(app, options, error, phrase):
    with pytest.raises(error, match=phrase):
        app.tokens.create("ana", ["work"], **options)
    assert app.tokens.list() == []


def test_mcp_refuses_a_page_of_another_origin(http, app):
    listing = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    for origin in ("https://other.example", "null", "http://127.0.0.1:1"):
        answer = http.post(f"{http.root}/mcp", json=listing, headers=MCP_ACCEPT | {"Origin": origin})
        problem(answer, 403, "cross_site", origin)
    assert ok(http.post(f"{http.root}/mcp", json=listing, headers=MCP_ACCEPT | {"Origin": http.root}))[
        "result"
    ]

    for host in ("127.0.0.1", "0.0.0.0"):
        alone = create_server(app).streamable_http_app(host=host, stateless_http=True, json_response=True)
        with TestClient(alone, base_url="http://localhost:8000", headers=MCP_ACCEPT) as client:
            assert client.post("/mcp", json=listing).status_code == 200
            assert (
                client.post("/mcp", json=listing, headers={"Origin": "https://other.example"}).status_code
                == 403
            )


def test_a_token_that_may_only_signal_reads_nothing_of_the_run(holder, app):
    run, hook = app.enqueue("t", {"card": "4711"}), holder("hook", "signal")
    sent = hook.do(f"/runs/{run.id}/signals", name="paid")
    stale = hook.send_json(f"/runs/{run.id}/signals", 1, name="paid")

    assert sent == {"id": run.id, "status": "running", "version": 3}
    assert (stale.status_code, stale.json()["current"]) == (412, sent)


def test_a_tokens_name_has_at_most_64_characters(app):
    app.tokens.create("a" * 64, ["read"])
    with pytest.raises(LimitExceeded, match="has 65 characters; the limit is 64"):
        app.tokens.create("b" * 65, ["read"])

    assert [token.name for token in app.tokens.list()] == ["a" * 64]
