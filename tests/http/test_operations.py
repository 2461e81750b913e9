"""Escalations, queues, schedules and upkeep, over HTTP."""

from prometheus_client.parser import text_string_to_metric_families

from orchestrator import Orchestrator, View
from tests.helpers import declined, drained, one_step
from tests.http.conftest import both
from tests.http.servers import for_agents, ok, problem, segment

ESCALATING = one_step(declined, on_failure="escalate")


@both
def test_an_escalation_is_resolved_at_the_version_that_was_read(http, app):
    run = drained(app, ESCALATING, id="order/1")
    [found] = http.read("/escalations", step="step", error_type="Permanent")
    path = f"/escalations/{segment(found['id'])}"
    assert (http.read(path), found["report"]["error"]["message"]) == (found, "declined")
    answer = {"action": "complete", "reason": "by cheque", "result": 7, "by": "ana"}

    problem(http.send_json(f"{path}/resolve", found["version"] - 1, **answer), 412, "conflict")
    problem(http.send_json(f"{path}/resolve", action="retry", reason=" "), 422, "invalid_input", "reason")
    http.do(f"{path}/resolve", found["version"], **answer)
    problem(http.send_json(f"{path}/resolve", found["version"], action="skip", reason="x"), 412, "conflict")
    problem(http.get(path), 404, "not_found")
    [event] = [each for each in run.events() if each.type == "EscalationResolved"]
    assert (run.result(), event.actor, event.data["by"]) == (7, "admin", "ana")


@both
def test_in_bulk_a_stale_one_is_refused_and_the_rest_are_done(http, app):
    drained(app, one_step(declined, name="two", each=lambda ctx: [1, 2], on_failure="escalate"), id="two")
    moved = drained(app, ESCALATING, id="moved")
    seen = {each["id"]: each["version"] for page in http.pages("/escalations", limit=2) for each in page}
    moved.signal("news")
    bulk = {"ids": list(seen), "versions": seen, "action": "skip", "reason": "obsolete"}

    assert (len(http.do("/resolutions", dry_run=True, **bulk)["resolved"]), len(app.escalations())) == (2, 3)
    done = http.do("/resolutions", **bulk)
    assert (done["resolved"], list(done["refused"])) == (list(seen)[:2], list(seen)[2:])
    respelt = list(seen)[2].replace("@", "@0")
    assert http.do("/resolutions", **bulk | {"ids": [respelt], "versions": {respelt: 1}})["resolved"] == []
    assert [each.run_id for each in app.escalations()] == ["moved"]


@both
def test_a_queue_is_paused_at_its_version(http, app):
    app.enqueue("t", queue="a/b")
    seen = http.read("/queues/a/b")["version"]
    paused = http.do("/queues/a/b/pause", seen)

    assert (paused["paused"], paused["ready"], http.do("/claims", queue="a/b", worker="w")) == (True, 1, None)
    problem(http.send_json("/queues/a/b/resume", seen), 412, "conflict")
    http.do("/queues/a/b/resume", paused["version"])
    assert http.do("/claims", queue="a/b", worker="w")["step"] == "t"
    assert [(each["name"], each["running"]) for each in http.read("/workers")] == [("w", 1)]
    assert [(each["name"], each["running"]) for each in http.read("/queues")] == [("a/b", 1)]


def test_schedules_and_views_are_managed(serve, make_app):
    view = View("totals")
    view.on("RunEnded")(lambda event, session: None)
    view.reset(lambda session: None)
    http = serve(app := make_app(for_agents(), views=[view]))
    app.drain()

    problem(http.put("/schedules/s", json={"saga": "review", "cron": "often"}), 422, "invalid_input", "often")
    ok(http.put("/schedules/s", json={"saga": "review", "cron": "0 3 * * *"}))
    assert [each["cron"] for each in http.read("/schedules")] == ["0 3 * * *"]
    ok(http.delete("/schedules/s"))
    assert http.read("/schedules") == http.read("/triggers") == http.read("/breakers") == []
    http.do("/views/totals/rebuild")
    assert [each["name"] for each in http.read("/views")] == ["totals"]


@both
def test_upkeep(http, app, tmp_path):
    before = drained(app, one_step(lambda ctx: 1), id="r").status()

    assert http.do("/verify")["ok"] is True
    http.do("/rebuild")
    (tmp_path / "all.jsonl").write_bytes(http.get("/export").content)
    with Orchestrator(tmp_path / "copy.db") as copy:
        copy.import_(tmp_path / "all.jsonl")
        assert copy.get("r").status() == before
    with http.api.state.server.maintenance_lock:
        problem(http.post("/verify"), 409, "refused", "Ask again")


@both
def test_metrics_have_bounded_labels(http, app, monkeypatch):
    monkeypatch.setattr("orchestrator.http.metrics.MAX_NAMES", 2)
    drained(app, ESCALATING, id="secret-run")
    for queue in ('a"}\n', "b", "c", "d"):
        app.enqueue("t", queue=queue)
    http.do("/claims", queue="none", worker="secret-worker")
    http.read("/runs/secret-run")
    http.get("/secret-path")

    text = http.get(f"{http.root}/metrics").text
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]

    def series(name):
        return {tuple(each.labels.values()): each.value for each in samples if each.name == name}

    assert "secret" not in text
    assert series("orchestrator_queue_ready") == {('a"}\n',): 1, ("b",): 1, ("(others)",): 2}
    assert (series("orchestrator_runs")["escalated",], series("orchestrator_escalations")) == (1, {(): 1})
    assert series("orchestrator_alerts")["queues",] == 4
    assert series("orchestrator_http_requests_total")["GET", "/api/v1/runs/{id}", "200"] == 1
