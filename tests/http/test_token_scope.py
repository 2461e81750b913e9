"""Tokens that are restricted to sagas and queues."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from orchestrator import Queue, Saga
from orchestrator.mcp import create_server
from orchestrator.mcp.claim_tools import ClaimTools
from orchestrator.mcp.coordination_tools import CoordinationTools
from orchestrator.mcp.entity_tools import EntityTools
from orchestrator.mcp.run_tools import RunTools
from tests.helpers import eventually
from tests.http.conftest import both
from tests.http.servers import Client, problem, waiters

EVERY_SCOPE = "read", "work", "signal", "operate"
EITHER = pytest.mark.parametrize(
    "reach", [{"sagas": ["ours"]}, {"queues": ["near"]}], ids=["sagas", "queues"]
)


def asking(name, queue):
    """Opens a vote, and then gives an agent a step."""
    saga = Saga(name)

    @saga.step(queue=queue)
    def ask(ctx):
        ctx.decisions.vote(ctx.run_id, voters=["ana", "bo"], timeout=600, default="no", subject=ctx.input)

    saga.remote("work", queue=queue, on_failure="escalate")
    return saga


@pytest.fixture
def app(make_app):
    mixed = Saga("mixed")
    mixed.remote("first", queue="near")
    mixed.remote("second", queue="far")
    return make_app(asking("ours", "near"), asking("SECRET-saga", "NEAR"), mixed)


@pytest.fixture
def world(app):
    """Has escalated runs of both sagas. All that is another's has SECRET in it."""
    for number in range(2):
        app.start("ours", "plain", id=f"ours-{number}")
        app.start("SECRET-saga", "SECRET", id=f"theirs-{number}", labels={"a": "SECRET"})
    app.drain()
    for queue, message in [("near", "plain"), ("NEAR", "SECRET")] * 2:
        app.claim(queue, worker=message).fail(message, permanent=True)
    app.facts.put("theirs-0", "SECRET", expected_version=0)
    app.markers.claim("theirs-0", "SECRET", ttl=600)
    app.schedule("SECRET", "SECRET-saga", cron="0 0 1 1 *")


def guarded(http):
    routes = (each for each in http.api.routes if each.openapi_extra["x-scopes"])
    return {f"{method} {each.path_format}" for each in routes for method in each.methods}


def test_every_route_and_tool_has_a_rule_for_restricted_tokens(http, app):
    assert guarded(http) == {
        f"{method} {each.path_format}" for each in http.api.routes if each.check for method in each.methods
    }
    methods = vars(RunTools) | vars(ClaimTools) | vars(EntityTools) | vars(CoordinationTools)
    with_rule = {name for name, method in methods.items() if hasattr(method, "permission")}
    assert {tool.name for tool in asyncio.run(create_server(app).list_tools())} == with_rule


def test_a_route_or_tool_without_a_rule_refuses_them(holder, http, monkeypatch):
    ana = holder("ana", *EVERY_SCOPE, sagas=["ours"])
    [route] = (each for each in http.api.routes if each.name == "list_runs")
    monkeypatch.setattr(route, "check", None)
    monkeypatch.delattr(RunTools.list_sagas, "permission")
    problem(ana.get("/runs"), 403, "forbidden", "the sagas 'ours'")
    assert "restricted" in ana.tool("list_sagas")[1]


@both
@EITHER
def test_no_route_shows_or_changes_what_is_anothers(world, holder, http, app, reach):
    ana, [theirs, _] = holder("ana", *EVERY_SCOPE, **reach), app.escalations(saga="SECRET-saga")
    before = app.events()
    for route in sorted(guarded(http) - {"GET /console/static/{name}", "POST /claims"}):
        name = theirs.id if "/escalations/" in route else "NEAR" if "/queues/" in route else "theirs-0"
        name += "@q3" if "/questions/" in route else ""
        method, path = re.sub(r"\{\w+\}", name, route).split()
        answer = ana.request(method, http.root + path)
        assert "SECRET" not in answer.text and "NEAR" not in answer.text.replace(name, ""), route
        if "{" in route and "/claims/" not in route:
            assert answer.status_code == 403, route
    for path, body in {
        "/runs": {"saga": "SECRET-saga"},
        "/run-batches": {"saga": "SECRET-saga", "inputs": [1]},
        "/tasks": {"name": "t", "queue": "far"},
        "/resolutions": {"ids": [theirs.id], "action": "skip", "reason": "r"},
    }.items():
        problem(ana.post(path, json=body), 403, "forbidden", "restricted")
    taken = problem(ana.send_json("/runs", saga="ours", id="theirs-0"), 403, "forbidden")
    assert "SECRET" not in str(taken)
    assert [each for each in app.events()[len(before) :] if not each.stream.startswith("worker:")] == []


@EITHER
def test_no_tool_shows_or_changes_what_is_anothers(world, holder, app, reach):
    ana, before = holder("ana", *EVERY_SCOPE, **reach), app.events()
    run, decision = {"run_id": "theirs-0"}, {"decision_id": "theirs-0"}
    for tool, arguments in [
        ("list_sagas", {"saga": "SECRET-saga"}),
        ("start_run", {"saga": "SECRET-saga"}),
        ("start_run", {"saga": "ours", "id": "theirs-0"}),
        ("enqueue_task", {"name": "t", "queue": "far"}),
        ("signal_run", run | {"name": "go"}),
        ("read_brief", run),
        ("read_stream", run),
        ("list_questions", run),
        ("read_question", {"question_id": "theirs-0@q3"}),
        ("read_value", run | {"what": "input"}),
        ("read_decision", decision),
        ("vote", decision | {"choice": "yes"}),
        ("bid", decision | {"cost": 1}),
        ("read_fact", {"key": "theirs-0"}),
        ("write_fact", {"key": "new", "value": 1, "expected_version": 0}),
        ("list_facts", {}),
    ]:
        is_error, text = ana.tool(tool, **arguments)
        assert is_error and "restricted" in text, tool
    for tool in ("list_sagas", "list_decisions"):
        assert "ours" in (text := ana.tool(tool)[1]) and "SECRET" not in text
    assert app.events() == before


@both
@EITHER
def test_it_sees_and_steers_its_own(world, holder, http, app, reach):
    ana, ids = holder("ana", *EVERY_SCOPE, **reach), ["ours-0", "ours-1"]

    def listed(path, field, **query):
        return sorted(each[field] for page in ana.pages(path, limit=1, **query) for each in page)

    assert listed("/runs", "id") == listed("/runs", "id", status="escalated", since="1h") == ids
    assert listed("/runs", "id", saga="SECRET-saga") == listed("/runs", "id", label="a=SECRET") == []
    assert listed("/escalations", "run_id") == listed("/decisions", "id") == ids
    assert listed("/queues", "name") == reach.get("queues", [])
    own = [each.position for each in app.events() if each.stream.startswith("run:ours")]
    assert listed("/events", "position") == own
    with http.follow("/events") as whole, ana.follow("/events") as frames:
        next(whole)
        assert [each["data"]["position"] for each in islice(frames, len(own))] == own
    metrics = ana.get(f"{http.root}/metrics").text
    assert (
        'orchestrator_runs{status="escalated"} 2.0' in metrics and "orchestrator_escalations 2.0" in metrics
    )

    ana.do("/decisions/ours-0/ballots", choice="yes")
    ana.do("/runs/ours-0/signals", name="go")
    assert ana.do("/resolutions", ids=[app.escalations(saga="ours")[0].id], action="retry", reason="r")[
        "resolved"
    ]
    claim = ana.do("/claims", queue="near")["id"]
    problem(ana.send_json(f"/claims/{claim}/complete", expect={"theirs-0": 0}), 403, "forbidden", "facts")
    ana.do(f"/claims/{claim}/complete")
    assert ana.do("/runs/ours-0/rerun")["saga"] == ana.do("/runs", saga="ours")["saga"] == "ours"


def test_a_parameter_in_the_mounts_path_is_not_taken_for_the_run(serve, app):
    app.enqueue("ours", id="own")
    app.enqueue("other", id="foreign")
    root = serve(app, mount="/{site}").root.replace("{site}", "own")
    with Client(root, app.tokens.create("ana", ["read"], sagas=["ours"])) as ana:
        assert ana.read("/runs/own")["id"] == "own"
        problem(ana.get("/runs/foreign"), 403, "forbidden")


def test_archived_events_are_restricted_too(holder, app):
    for name in ("ours", "SECRET"):
        app.enqueue(name, id=name)
        app.claim(worker="w").complete(name)
    assert app.compact(0).runs == 2
    events = holder("ana", "read", sagas=["ours"]).read("/events", archived=True)
    assert {each["stream"] for each in events} == {"run:ours"} and "TaskCompleted" in str(events)


def test_a_run_with_steps_in_other_queues_can_be_read_and_worked_on_but_not_steered(holder, app):
    ana, run = holder("ana", *EVERY_SCOPE, queues=["near"]), app.start("mixed")
    ana.do(f"/claims/{ana.do('/claims', queue='near')['id']}/complete")

    assert ana.read(f"/runs/{run.id}")["steps"]["first"]["status"] == "completed"
    assert ana.do("/queues/near/pause")["paused"]
    for path, body in (
        ("/claims", {"queue": "far"}),
        ("/runs", {"saga": "mixed"}),
        (f"/runs/{run.id}/cancel", {}),
    ):
        problem(ana.post(path, json=body), 403, "forbidden", "the queues 'near'")
    assert "restricted" in ana.tool("claim_task", queue="far")[1]
    problem(
        holder("bo", "operate", sagas=["ours"], queues=["near"]).post("/queues/near/resume"), 403, "forbidden"
    )


@both
def test_in_a_shared_queue_it_claims_only_tasks_of_its_sagas(holder, http, make_app):
    app = make_app(queues=[Queue("default", concurrency=2)])
    ana, bo = (holder(name, "work", sagas=[name], acts_as=["shared"]) for name in ("ana", "bo"))
    for _ in range(5):
        app.enqueue("other")
    with ThreadPoolExecutor() as pool:
        idle = pool.submit(bo.do, "/claims", wait=60)
        eventually(lambda: waiters(http) == 1)
        poll = pool.submit(ana.do, "/claims", wait=60, worker="shared")
        eventually(lambda: waiters(http) == 2)
        first = app.enqueue("ana")
        assert poll.result()["run_id"] == first.id
        app.enqueue("bo")
        assert idle.result()["saga"] == "bo"
    problem(bo.post(f"/claims/{poll.result()['id']}/complete"), 403, "forbidden", "restricted")
    second = app.enqueue("ana", key="k")
    assert ana.do("/claims") is None
    ana.do(f"/claims/{poll.result()['id']}/complete")
    assert json.loads(ana.tool("claim_task")[1])["run_id"] == second.id
    assert ana.do("/claims") is None
