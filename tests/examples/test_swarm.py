import os
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from tests.helpers import PATIENCE_S, ROOT, eventually
from tests.servers.model_provider import API_KEY, Call, Hold, ModelProvider, Reply, rate_limited

GOAL = "moving to Lisbon"
APP = ROOT / "sagas" / "swarm" / "app.py"
NOTES, REPORTS = Path("swarm-files/notes"), Path("swarm-files/reports")


@pytest.fixture(autouse=True)
def _fresh_example(url, monkeypatch):
    """The example chooses its model when it is imported."""
    monkeypatch.setenv("ORCHESTRATOR_DB", url)
    monkeypatch.delenv("SWARM_MODEL", raising=False)
    for name in [name for name in sys.modules if "swarm" in name.split(".")]:
        monkeypatch.delitem(sys.modules, name)


def run_report(cli, *flags):
    return cli("run", APP, "report", "--input", f'"{GOAL}"', "--id", "r", "--json", *flags).json()


def test_a_vote_and_then_a_person_pass_the_report(cli, app):
    run_report(cli)
    [question], vote = app.questions(), app.decisions.get("r").status()
    assert (question.subject.count("within reach"), vote.choice, REPORTS.exists()) == (3, "accept", False)

    question.answer(True, by="ana")
    ended = run_report(cli)

    assert list(REPORTS.iterdir()) == [Path(ended["steps"]["publish"]["result"])]
    assert [chunk.value for chunk in app.get("r").stream()] == [question.subject]
    assert (ended["spent"]["requests"], len(list(NOTES.iterdir()))) == (1 + 3 * 2 + 3, 3)


def test_a_persons_refusal_undoes_every_researcher(cli, app):
    run_report(cli)
    app.questions()[0].answer(False, by="ana", reason="too dear")

    assert run_report(cli)["error"]["message"] == "ana refused the report: too dear"
    assert [run.status for run in app.runs()] == ["compensated"] * 4
    assert (list(NOTES.iterdir()), REPORTS.exists()) == ([], False)


def test_the_budget_stops_the_whole_swarm(cli):
    ended = run_report(cli, "--budget", "requests=7")

    assert (ended["error"]["type"], ended["spent"]["requests"]) == ("BudgetExceeded", 7)
    assert (ended["status"], list(NOTES.iterdir())) == ("compensated", [])


@pytest.mark.parametrize("backend", ["postgres"])
def test_with_a_real_client_the_swarm_outlasts_a_429_and_a_kill_and_its_reviewers_can_reject(spawn, cli, app):
    hold, asked = Hold(), Counter()

    def script(request):
        role = request.instructions.split()[3].rstrip(".")
        asked[turn := (role, request.prompt[-5:], len(request.results))] += 1
        if role == "planner":
            plan = Reply(calls=[Call("final_result", {"topics": ["Costs"]})])
            return plan if asked[turn] > 3 else rate_limited(0.01)
        if role == "reviewer":
            return Reply(calls=[Call("final_result", {"choice": "reject", "reason": "a rumour"})])
        if not request.results:
            return Reply(calls=[Call("save_note", {"text": "Rents are up."})])
        return Reply("Dear.", hold=hold if asked[turn] == 1 else None)

    with closing(ModelProvider()) as provider:
        provider.script = script
        model = {
            "SWARM_MODEL": "openai-chat:test",
            "OPENAI_BASE_URL": provider.url,
            "OPENAI_API_KEY": API_KEY,
        }
        worker, env = ("-m", "orchestrator", "worker", APP, "--lease", 1), os.environ | model
        cli("start", APP, "report", "--input", f'"{GOAL}"', "--id", "r")
        doomed = spawn(*worker, env=env)
        hold.wait_until_reached()
        doomed.kill()
        doomed.wait(PATIENCE_S)
        assert len(list(NOTES.iterdir())) == 1
        spawn(*worker, env=env)
        eventually(lambda: app.get("r").status().ended_at)

    assert (asked["researcher", "Costs", 0], asked["researcher", "Costs", 1]) == (1, 2)
    assert app.get("r").status().error.message == "the reviewers did not accept the report"
    assert (list(NOTES.iterdir()), app.questions()) == ([], [])
    assert "TaskDeferred" in {event.type for event in app.get("r").events()}
