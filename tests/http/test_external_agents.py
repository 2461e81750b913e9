"""What an agent records under its claim over HTTP."""

from tests.conformance.test_external_agents import remote, streamed
from tests.http.conftest import both
from tests.http.servers import problem


def claimed(client, **body):
    task = client.do("/claims", **body)
    return task, f"/claims/{task['id']}"


@both
def test_an_agent_checkpoints_streams_spends_and_asks_through_any_server(serve, make_app, holder, http, app):
    other, agent = serve(make_app()), holder("agent", "work")
    run = app.start(remote(attempts=1), budget={"tokens": 100})
    _, at = claimed(agent)
    question = {"question": "How much?", "subject": 7, "schema": {"type": "integer"}, "timeout": "1h"}
    for server in (agent, other):
        assert server.do(f"{at}/stream", values=["a", "b"], offset=0)["next_offset"] == 2
        assert server.do(f"{at}/checkpoint", name="draft", value=[1]) == {"name": "draft", "value": [1]}
        server.do(f"{at}/spend", name="tokens", amount=10, id="call-1")
        server.do(f"{at}/spend", name="tokens", amount=1)
    [asked] = {server.do(f"{at}/ask", **question)["question_id"] for server in (agent, other)}
    problem(agent.send_json(f"{at}/stream", values=["c"]), 409, "lease_lost")

    problem(agent.send_json(f"/questions/{asked}/answer", value=40), 403, "forbidden")
    holder("ana", "signal").do(f"/questions/{asked}/answer", value=40, reason="fair")
    _, at = claimed(other, worker="bob")
    other.do(f"{at}/stream", values=["lost"], offset=0)
    for _ in range(2):
        other.do(f"{at}/retry-after", duration="Wed, 21 Oct 2015 07:28:00 GMT")

    task, at = claimed(agent)
    outcome = {"value": 40, "by": "ana", "reason": "fair", "timed_out": False}
    assert task["answers"] == [{"question_id": asked, "question": "How much?", "subject": 7} | outcome]
    assert (task["attempt"], task["checkpoints"], task["earlier_results"]) == (1, {"draft": [1]}, {})
    agent.do(f"{at}/complete", result="done")
    assert (run.result(), streamed(run), run.status().spent) == ("done", ["a", "b"], {"tokens": 12})
    assert [each.actor for each in run.events(type="Checkpointed")] == ["agent"]
    assert app.verify().ok


@both
def test_spending_past_a_budget_is_402_and_is_not_retried(http, app):
    run = app.start(remote(), budget={"tokens": 100})
    _, at = claimed(http)
    for _ in range(2):
        found = problem(
            http.send_json(f"{at}/spend", name="tokens", amount=120, id="a"), 402, "budget_exceeded"
        )
        assert found["current"] == {"name": "tokens", "spent": 120, "budget": 100}
    http.do(f"{at}/fail", message="402")
    problem(http.send_json(f"{at}/spend", name="tokens", amount=120, id="a"), 409, "lease_lost", "counted")

    assert http.do("/claims") is None
    assert (run.status().error.type, run.status().spent) == ("BudgetExceeded", {"tokens": 120})


@both
def test_markers_and_auctions_belong_to_the_task(holder, app):
    ann, bob, run = holder("ann", "work"), holder("bob", "work"), app.start(remote())
    first, at = claimed(ann)
    ann.do("/markers/order-7/claim", claim_id=first["id"])
    ann.do(f"{at}/fail", message="broke")

    task, at = claimed(bob)
    own = {"claim_id": task["id"]}
    assert bob.do("/markers/order-7/claim", **own)["winner"] == task["idempotency_key"]
    assert bob.do("/markers/named/claim", agent="bob", **own)["claims"][0]["held_by"] == run.id
    assert bob.do("/markers/named/release", agent="bob", **own)["winner"] is None
    bob.do("/markers/kept/claim", ttl="1h", detach=True, **own)
    bob.do("/auctions", id="carrier", timeout=600, **own)
    bob.do("/auctions", id="detached", timeout=600, detach=True, **own)
    bob.do("/votes", id="ship", voters=["ann"], default="no", timeout=600, **own)
    bob.do("/consensuses", id="plan", members=["ann"], proposal=1, timeout=600, **own)
    problem(bob.send_json("/markers/k/claim", agent="ann", **own), 403, "forbidden")
    problem(ann.send_json("/markers/k/claim", **own), 403, "forbidden", "held by 'bob'")
    problem(ann.send_json("/markers/k/claim", claim_id=first["id"]), 409, "lease_lost")
    problem(ann.send_json("/auctions", id="a", timeout=1, claim_id="x"), 404, "not_found")
    operator = holder("olga", "operate", acts_as=["bob"])
    problem(operator.send_json("/auctions", id="a", timeout=1, **own), 403, "forbidden", "'work'")
    bob.do(f"{at}/fail", message="no", permanent=True)

    assert [each.key for each in app.markers.list()] == ["kept"]
    states = {each.id: each.state for each in app.decisions.list()}
    assert states == {"carrier": "withdrawn", "detached": "open", "plan": "open", "ship": "open"}


def test_a_token_stays_within_its_claims_and_restrictions(holder, app):
    ann, bob = holder("ann", "work", sagas=["review"]), holder("bob", "work")
    app.start(remote())
    task, at = claimed(ann)
    for route, body in {
        "checkpoint": {"name": "a", "value": 1},
        "stream": {"values": [1]},
        "spend": {"name": "tokens", "amount": 1},
        "ask": {"question": "Fine?"},
        "retry-after": {"duration": 1},
    }.items():
        problem(bob.post(f"{at}/{route}", json=body), 403, "forbidden", "held by 'ann'")
    problem(ann.send_json(f"{at}/retry-after", duration=60, scope="queue"), 403, "forbidden", "other sagas")
    problem(ann.send_json("/markers/k/claim", claim_id=task["id"]), 403, "forbidden", "restricted")
    problem(
        ann.send_json("/auctions", id="a", timeout=1, claim_id=task["id"]), 403, "forbidden", "restricted"
    )

    ann.do(f"{at}/checkpoint", name="a", value=1)
    ann.do(f"{at}/retry-after", duration="0s")
    assert claimed(bob)[0]["checkpoints"] == {"a": 1}


@both
def test_peers_are_those_that_the_token_may_see(holder, http, app):
    for worker, queue in ("both", "near"), ("both", "far"), ("far", "far"), ("ann/1", "other"):
        http.do("/claims", worker=worker, queue=queue, tags=["gpu", worker])

    def seen(client, **query):
        return {each["name"]: each["queues"] for page in client.pages("/peers", **query) for each in page}

    bob, cy = holder("bob", "work"), holder("cy", "work", queues=["near"])
    assert seen(bob, tag="gpu", limit=1) == {"ann/1": ["other"], "both": ["far", "near"], "far": ["far"]}
    assert (seen(bob, tag=["gpu", "far"]), [*seen(bob, queue="near")]) == ({"far": ["far"]}, ["both"])
    assert (seen(cy), seen(cy, queue="far")) == ({"both": ["near"]}, {})
    assert seen(holder("ann", "work", sagas=["review"])) == {"ann/1": ["other"]}
    assert not {"host", "pid"} & bob.read("/peers")[0].keys()
    problem(bob.get("/peers", params={"tags": "gpu"}), 422, "invalid_input", "'tag'")


def test_bad_input_is_refused_and_the_claim_is_kept(http, app):
    run = app.start(remote())
    _, at = claimed(http)
    for route, body, status, cause in [
        ("checkpoint", {"name": "a"}, 422, "value"),
        ("checkpoint", {"name": "a\0", "value": 1}, 422, "NUL"),
        ("stream", {"values": "text"}, 422, "values"),
        ("stream", {"values": ["a" * 2**21]}, 413, "Split it"),
        ("stream", {"values": [1], "offset": 2**70}, 422, "offset"),
        ("stream", {"values": [1], "offset": 1}, 409, "from offset 0 first"),
        ("ask", {"question": "Which?", "schema": {"$ref": "#/nowhere"}}, 422, "leads nowhere"),
        ("ask", {"question": "Which?", "schema": {"pattern": "("}}, 422, "not a valid JSON Schema"),
        ("ask", {"question": "Which?", "approvers": []}, 422, "nobody could answer"),
        ("ask", {"question": "Which?", "timeout": "soon"}, 422, "not a duration"),
        ("spend", {"name": "tokens", "amount": True}, 422, "amount"),
        ("spend", {"name": "tokens", "amount": 10**400}, 422, "from 0 to"),
        ("retry-after", {"duration": "soon"}, 422, "not a duration"),
        ("retry-after", {"duration": "nan"}, 422, "not a duration"),
        ("retry-after", {"duration": 1, "scope": "all"}, 422, "scope"),
    ]:
        answer = http.post(f"{at}/{route}", json=body)
        assert (answer.status_code, cause in answer.json()["detail"]) == (status, True), answer.text
    for route, text in ("checkpoint", '{"name": "a", "value": 1e999}'), ("stream", '{"values": [1e999]}'):
        problem(http.post(f"{at}/{route}", content=text), 422, "invalid_input")

    assert run.events()[-1].type == "TaskClaimed"
