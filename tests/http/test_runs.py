"""Runs and their past, over HTTP."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel
from pydantic_core import to_json

from orchestrator import DefinitionError, Orchestrator, Queue, Saga
from orchestrator.http import create_app
from tests.helpers import chain, drained, eventually, one_step, recording
from tests.http.conftest import both
from tests.http.servers import for_agents, ok, problem, segment, waiters

NAMES = [
    "a/b",
    "x/events",
    "/",
    ".",
    "..",
    "a?b#c",
    "50%",
    "%2F",
    "é ☃",
    "a\r\nSet-Cookie: x=1",
    "<b>",
    " a ",
]


class Order(BaseModel):
    pallets: int


@both
def test_a_run_is_started_once_by_its_id(serve, make_app):
    http = serve(app := make_app(one_step(lambda ctx: ctx.input.pallets * 2, saga={"input": Order})))
    body = {"saga": "saga", "input": {"pallets": 2}, "id": "order/1", "labels": {"to": "Leeds"}}
    first, again = http.post("/runs", json=body), http.post("/runs", json=body)

    assert (first.status_code, first.headers["location"]) == (201, "../../api/v1/runs/order%2F1")
    assert first.json() == ok(again) == json.loads(to_json(app.get("order/1").status()))
    other = problem(http.post("/runs", json=body | {"input": {"pallets": 3}}), 409, "conflict", "order/1")
    assert other["current"]["input"] == {"pallets": 2}
    problem(http.send_json("/runs", saga="saga", input={"pallets": "x"}), 422, "invalid_input", "pallets")
    problem(http.send_json("/runs", saga="sagga"), 404, "not_found", "'saga'")
    problem(http.get("/runs/order/1/result"), 409, "refused", "still running")
    app.drain()
    assert http.read("/runs/order/1/result") == {"result": 4}
    assert [each.id for each in app.runs()] == ["order/1"]
    assert app.get("order/1").events()[0].actor == "admin"


@both
def test_ids_and_keys_may_hold_any_text(http, app):
    for name in NAMES:
        answer = http.send_json("/tasks", name="t", id=name)
        assert ok(answer)["id"] == http.read(f"/runs/{segment(name)}")["id"] == name
        assert ok(http.get(http.base_url.join(answer.headers["location"])))["id"] == name
        assert "set-cookie" not in answer.headers
        assert http.read(f"/runs/{segment(name)}/events")[0]["stream"] == f"run:{name}"
        assert ok(http.put(f"/facts/{segment(name)}", json={"value": name}))["key"] == name
        assert app.facts.get(name).value == name
    assert [page[0]["id"] for page in http.pages("/runs", limit=1)] == NAMES[::-1]


@both
def test_lists_are_filtered_and_paged_by_cursor(serve, make_app):
    http = serve(app := make_app(saga := one_step(lambda ctx: None)))
    ids = [f"r{number}" for number in range(80)]
    assert http.do("/run-batches", saga="saga", inputs=[0] * 80, ids=ids, labels={"k": "a=b"})["ids"] == ids
    app.drain()
    app.start(saga, id="late")

    def listed(**query):
        return [[run["id"] for run in page] for page in http.pages("/runs", **query)]

    assert listed(status="completed", limit=40) == [ids[:39:-1], ids[39::-1]]
    assert listed(label="k=a=b", saga="saga", since="1h") == [ids[::-1]]
    assert listed(status=["running", "escalated"]) == [["late"]]
    assert listed(since=app.get("late").status().created_at.isoformat()) == [["late"]]
    assert listed(until="1h") == [[]]
    problem(http.get("/runs", params={"status": "done"}), 422, "invalid_input", "status")
    problem(http.get("/runs", params={"limit": 1001}), 422, "invalid_input", "limit")
    problem(http.get("/runs", params={"staus": "running"}), 422, "invalid_input", "'staus'", "'status'")


def test_a_page_of_large_runs_ends_early(http, app):
    for number in range(5):
        app.enqueue("t", "x" * 3_000_000, id=str(number))

    assert [[run["id"] for run in page] for page in http.pages("/runs")] == [["4", "3"], ["2", "1"], ["0"]]


@both
def test_a_stale_version_is_412_with_the_run_as_it_is(serve, make_app):
    http = serve(app := make_app(saga := for_agents()))
    run = app.start(saga, id="r")
    seen = http.get("/runs/r").headers["etag"]
    assert http.get("/runs/r", headers={"If-None-Match": seen}).status_code == 304
    http.do("/runs/r/signals", int(seen.strip('"')), name="go", payload=1)

    stale = http.post("/runs/r/cancel", headers={"If-Match": seen})
    version = problem(stale, 412, "conflict")["current"]["version"]
    assert (stale.headers["etag"], run.status().status) == (f'"{version}"', "running")
    problem(http.post("/runs/r/cancel", headers={"If-Match": "soon"}), 400, "invalid_input", "If-Match")
    assert http.do("/runs/r/cancel", version, reason="no")["status"] == "cancelled"
    problem(http.send_json("/runs/r/rerun", version), 412, "conflict")
    assert http.do("/runs/r/rerun", id="again")["status"] == "running"


@both
def test_despite_progress_passes_over_tasks_but_not_over_people(serve, make_app):
    http = serve(app := make_app(saga := for_agents()))
    seen = app.start(saga, id="r").status().version
    app.claim(worker="agent").complete()

    problem(http.send_json("/runs/r/signals", seen, name="go"), 412, "conflict")
    http.do("/runs/r/signals?despite_progress=true", seen, name="go")
    problem(http.send_json("/runs/r/cancel?despite_progress=true", seen), 412, "conflict")


@both
def test_a_long_poll_ends_with_the_run(serve, make_app):
    http, app = serve(make_app(artifacts="files")), make_app(artifacts="files")
    app.enqueue("t", id="r")
    assert http.read("/runs/r", wait="50ms")["status"] == "running"
    with ThreadPoolExecutor() as pool:
        result = pool.submit(http.read, "/runs/r/result", wait=100)
        eventually(lambda: waiters(http))
        app.claim(worker="agent").complete(large := "x" * 300_000)
        assert result.result() == {"result": large}
    reference = http.read("/runs/r")["steps"]["t"]["result"]
    assert http.read(f"/artifacts/{reference['$artifact']}") == large
    problem(http.get("/runs/r", params={"wait": 121}), 422, "invalid_input", "120")


def test_the_past_is_what_the_facade_gives(http, app):
    run = drained(app, recording([], chain("abc"), fail="c"), id="r")

    def plain(value):
        return json.loads(to_json(value))

    assert http.read("/runs/r/replay", at=4) == plain(run.replay(at=4))
    assert http.read("/runs/r/explanation", at=9) == plain(run.explain(at=9))
    assert http.read("/runs/r/diff", before=4, after=9) == plain(run.diff(4, 9))
    assert http.read("/runs/r/brief", max_chars=300) == {"text": run.brief(300)}
    assert http.read("/runs/r/mermaid") == {"text": run.mermaid()}
    frames = [each["event"] for page in http.pages("/runs/r/frames", limit=7) for each in page]
    assert frames == plain(run.events())
    at = run.events()[2].at
    assert http.read("/replay", at=at.isoformat()) == plain(app.replay(at))
    problem(http.get("/runs/none/replay"), 404, "not_found", "'none'")


def test_a_full_queue_is_429(serve, make_app):
    http = serve(make_app(queues=[Queue("small", max_depth=1)]))
    http.do("/tasks", name="t", queue="small")
    answer = http.send_json("/tasks", name="t", queue="small")

    problem(answer, 429, "queue_full", "small")
    assert answer.headers["retry-after"] == "1"


def test_it_mounts_in_a_users_application(serve, app):
    http = serve(app, mount="/ops/sagas")
    for name in ("a/1", "a/2"):
        answer = http.send_json("/tasks", name="t", id=name)

    assert answer.url.join(answer.headers["location"]) == f"{http.root}/api/v1/runs/a%2F2"
    assert [page[0]["id"] for page in http.pages("/runs", limit=1)] == ["a/2", "a/1"]
    assert http.do("/claims", wait=1)["run_id"] == "a/1"
    described = http.read(f"{http.root}/openapi.json")
    assert (described["servers"], "/api/v1/runs/{id}" in described["paths"]) == (
        [{"url": "."}],
        True,
    )
    assert ok(http.get(http.base_url.join("/own"))) == "mine"


def test_a_database_that_fails_is_503(serve, tmp_path):
    (tmp_path / "junk.db").write_text("not a database" * 100)
    with Orchestrator(tmp_path / "junk.db", sagas=[for_agents()]) as app:
        http = serve(app)
        assert "junk" not in problem(http.get(f"{http.root}/healthz"), 503, "store_error")["detail"]
        problem(answer := http.send_json("/runs", saga="review"), 503, "store_error", "junk.db")
        assert answer.headers["retry-after"] == "1"


@pytest.mark.parametrize("given", [None, Saga("saga")])
def test_only_an_application_can_be_served(given):
    with pytest.raises(DefinitionError, match="Expected an Orchestrator"):
        create_app(given)


def test_every_start_takes_a_budget_and_a_status_has_what_was_spent(serve, make_app):
    http = serve(app := make_app(one_step(lambda ctx: ctx.spend("tokens", 7))))
    budget = {"tokens": 10, "usd": 0.5}
    starts = {
        "/runs": {"saga": "saga"},
        "/run-batches": {"saga": "saga", "inputs": [1]},
        "/tasks": {"name": "t"},
    }
    for path, body in starts.items():
        http.do(path, **body, budget=budget)
        for wrong in ({"tokens": -1}, {"tokens": "10"}, {"tokens": True}, {"": 1}, 10):
            problem(http.send_json(path, **body, budget=wrong), 422, "invalid_input", "budget")
    app.drain()

    found = [(each["budget"], each["spent"]) for each in http.read("/runs")]
    assert found == [(budget, {}), (budget, {"tokens": 7}), (budget, {"tokens": 7})]
