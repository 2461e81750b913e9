"""Questions over HTTP: who sees them, who may answer, and with what."""

import pytest
from pydantic import BaseModel

from orchestrator import workflow
from orchestrator.testing import advance
from tests.http.conftest import both
from tests.http.servers import ok, problem, segment


class Refund(BaseModel):
    cents: int


@workflow
def refund(ctx, approvers: list[str] | None):
    answer = ctx.ask("How much?", subject={"order": 7}, type=Refund, approvers=approvers, timeout=600)
    return [answer.value.cents, answer.by, answer.reason]


@workflow
def other(ctx):
    return ctx.ask("SECRET?").value


@pytest.fixture
def app(make_app):
    return make_app(refund, other)


def path_of(run, app):
    [question] = app.questions(run=run)
    return f"/questions/{segment(question.id)}"


@both
def test_open_questions_are_filtered_paged_and_counted(http, app):
    for id, approvers in {"a/1": ["ana"], "b": None, "c": ["bo"]}.items():
        app.start(refund, approvers, id=id, labels={"team": id})
        app.drain()
    app.run(other, id="d")

    def listed(**query):
        runs = [each["run_id"] for page in http.pages("/questions", limit=1, **query) for each in page]
        assert http.get("/questions", params=query | {"limit": 1}).headers["x-total-count"] == str(len(runs))
        return runs

    assert listed() == ["a/1", "b", "c", "d"]
    assert listed(saga="refund", approver="ana") == ["a/1", "b"]
    assert listed(run="c") == listed(label="team=c") == ["c"]
    first = http.read("/questions")[0]
    assert first == http.read(path_of("a/1", app))
    assert (first["question"], first["subject"], first["approvers"]) == ("How much?", {"order": 7}, ["ana"])
    assert (first["state"], first["answer"], first["schema"]["required"]) == ("open", None, ["cents"])


@both
def test_only_an_approver_answers_once_and_with_the_right_type(http, app, holder):
    run = app.run(refund, ["ana"])
    path, ana, bo = path_of(run, app), holder("ana", "signal"), holder("bo", "operate")
    answer = f"{path}/answer"

    problem(bo.send_json(answer, value={"cents": 1}), 403, "forbidden", "'bo' may not answer", "'ana'")
    problem(bo.send_json(answer, value={"cents": 1}, by="ana"), 403, "forbidden", "cannot act as 'ana'")
    model = holder("model", "work", "read", acts_as=["ana"])
    problem(model.send_json(answer, value={"cents": 1}, by="ana"), 403, "forbidden", "'signal' or 'operate'")
    problem(ana.send_json(answer, value={"cents": "all"}), 422, "invalid_input", "cents: 'all'", "stays open")
    problem(ana.send_json(answer), 422, "invalid_input", "value: Field required")
    problem(ana.get(path), 403, "forbidden", "'read'")
    assert http.read(path)["state"] == "open"

    assert ana.do(answer, value={"cents": 5}, reason="half")["by"] == "ana"
    problem(ana.send_json(answer, value={"cents": 6}), 409, "refused", "already been answered by 'ana'")
    app.drain()
    assert run.result() == [5, "ana", "half"]
    for _ in ("live", "archived"):
        found = http.read(path)
        assert (found["state"], found["answer"]["value"]) == ("answered", {"cents": 5})
        assert (found["answer"]["by"], found["answer"]["reason"]) == ("ana", "half")
        app.compact(0, archive="cold")


def test_a_token_that_answers_for_a_person_is_the_events_actor(app, holder):
    run = app.run(refund, ["ana"])
    holder("chat", "signal", acts_as=["ana"]).do(f"{path_of(run, app)}/answer", value={"cents": 1}, by="ana")

    [ended] = run.events(type="WaitEnded")
    assert (ended.actor, ended.data["answer"]["by"]) == ("chat", "ana")


def test_an_agent_that_may_send_signals_cannot_approve_what_it_has_asked(app, holder):
    agent = holder("agent", "work", "signal")
    app.enqueue("t")
    claim = agent.do("/claims", worker="one")["id"]
    answer = (
        f"/questions/{segment(agent.do(f'/claims/{claim}/ask', question='May I?')['question_id'])}/answer"
    )

    problem(agent.send_json(answer, value=True), 403, "forbidden", "someone else must answer")
    problem(agent.send_json(answer, value=True, by="agent/two"), 403, "forbidden", "cannot act as")
    assert holder("ana", "signal").do(answer, value=True)["by"] == "ana"


def test_a_question_that_has_timed_out_or_was_withdrawn_says_so(http, app):
    late, cancelled = app.run(refund, None), app.run(refund, None)
    paths = {"timed_out": path_of(late, app), "withdrawn": path_of(cancelled, app)}
    cancelled.cancel()
    advance(app, 601)
    app.drain()

    for state, path in paths.items():
        assert (http.read(path)["state"], http.read(path)["answer"]) == (state, None)
        problem(http.send_json(f"{path}/answer", value={"cents": 1}), 409, "refused")
    assert http.read("/questions") == []


def test_an_id_or_a_filter_that_names_nothing_is_refused(http, app):
    app.run(other, id="r")
    for id in ("r", "r@q1", "r@q999", "r@q0", "r@q99999999999", "nobody@q3"):
        problem(http.get(f"/questions/{id}"), 404, "not_found")
        problem(http.send_json(f"/questions/{id}/answer", value=True), 404, "not_found")
        problem(http.get("/questions", params={"after": id}), 404, "not_found")
    problem(http.get("/questions", params={"run": "nobody"}), 404, "not_found")
    problem(http.get("/questions", params={"aprover": "ana"}), 422, "invalid_input", "approver")


@both
def test_a_restricted_token_sees_and_answers_only_its_own(app, holder):
    theirs, ours = app.run(other), app.run(refund, None)
    ana = holder("ana", "read", "signal", sagas=["refund"])

    listed = ana.get("/questions")
    assert ([each["run_id"] for each in ok(listed)], listed.headers["x-total-count"]) == ([ours.id], "1")
    assert ana.read("/questions", saga="other") == []
    for refused in (
        ana.get(path_of(theirs, app)),
        ana.get("/questions", params={"run": theirs.id}),
        ana.get("/questions", params={"after": app.questions()[0].id}),
        ana.send_json(f"{path_of(theirs, app)}/answer", value=True),
    ):
        problem(refused, 403, "forbidden", "restricted")
    assert "orchestrator_questions 1.0" in ana.get(f"{ana.root}/metrics").text
    assert "orchestrator_questions 2.0" in holder("bo", "read").get(f"{ana.root}/metrics").text
    ana.do(f"{path_of(ours, app)}/answer", value={"cents": 1})
    assert [each.run_id for each in app.questions()] == [theirs.id]
