import threading
from collections import Counter
from pathlib import Path

import pytest

from sagas.swarm.stand_in import TURNS, StandIn, reply
from tests.helpers import PATIENCE_S, ROOT, eventually

GOAL = "moving to Lisbon"
APP = ROOT / "sagas" / "swarm" / "app.py"
DRAFTS, REPORTS = Path("swarm-desk/drafts"), Path("swarm-desk/reports")


class Watched(StandIn):
    """Counts its answers by topic and turn. It holds back the one named `stalls_at` until the gate opens."""

    def __init__(self):
        super().__init__(0)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.turns, self.refusals, self.is_limited = Counter(), [], True
        self.stalls_at, self.stalled, self.gate = None, threading.Event(), threading.Event()

    def answer(self, role, messages):
        text = super().answer(role, messages) if self.is_limited else reply(role, messages)
        if text is None:
            self.refusals.append(role)
        elif role == "agent":
            self.turns[turn := (messages[0], len(messages))] += 1
            if turn == self.stalls_at:
                self.stalled.set()
                self.gate.wait(PATIENCE_S)
        return text


@pytest.fixture
def model(url, monkeypatch):
    with Watched() as server:
        monkeypatch.setenv("SWARM_MODEL_URL", server.url)
        monkeypatch.setenv("ORCHESTRATOR_DB", url)
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.gate.set()
        server.shutdown()


def run_report(cli, goal=GOAL):
    return cli("run", APP, "report", "--input", f'"{goal}"', "--id", "r", "--json").json()


def test_agents_ride_out_the_rate_limit_and_a_vote_comes_before_the_approval(model, cli, app):
    assert run_report(cli)["waiting_for"] == "approval"

    assert list(model.turns.values()) == [1] * 3 * (TURNS + 1)
    deferrals = [event.data for event in app.events() if event.type == "TaskDeferred"]
    assert (
        [(each["delay"], each["scope"]) for each in deferrals] == [(1, "queue")] * len(model.refusals) != []
    )
    assert {agent.steps["investigate"].attempts for agent in app.runs(parent="r")} == {1}
    vote = app.decisions.get("r").status()
    assert (vote.choice, vote.how) == ("accept", "majority")
    assert not REPORTS.exists()

    cli("signal", "r", "approval", "--payload", '{"approved": true}')
    published = Path(run_report(cli)["steps"]["publish"]["result"])

    assert list(REPORTS.iterdir()) == [published]
    assert published.read_text().count("Finding") == 3 * TURNS


def test_a_persons_refusal_undoes_every_agent(model, cli, app):
    model.is_limited = False
    run_report(cli)
    assert len(list(DRAFTS.iterdir())) == 3

    cli("signal", "r", "approval", "--payload", '{"approved": false, "reason": "too dear"}')

    assert run_report(cli)["error"]["message"] == "the report was refused: too dear"
    assert [run.status for run in app.runs()] == ["compensated"] * 4
    assert (list(DRAFTS.iterdir()), REPORTS.exists()) == ([], False)


def test_what_the_reviewers_reject_never_reaches_a_person(model, cli, app):
    model.is_limited = False

    ended = run_report(cli, "a rumour")

    assert (ended["status"], ended["steps"]["approve"]["attempts"]) == ("compensated", 0)
    assert app.decisions.get("r").status().choice == "reject"
    assert list(DRAFTS.iterdir()) == []


@pytest.mark.parametrize("backend", ["postgres"])
def test_a_killed_agent_resumes_its_loop_from_its_checkpoints(model, cli, launch, app):
    topic = f"The risks of {GOAL}"
    model.is_limited, model.stalls_at = False, (topic, 3)
    cli("start", APP, "report", "--input", f'"{GOAL}"', "--id", "r")
    doomed = launch("orchestrator", "worker", APP, "--name", "doomed", "--lease", 3)
    assert model.stalled.wait(PATIENCE_S)

    doomed.kill()
    doomed.wait(PATIENCE_S)
    before = model.turns.copy()
    model.gate.set()
    launch("orchestrator", "worker", APP, "--name", "heir")
    eventually(lambda: app.get("r").status().waiting_for == "approval")

    assert [model.turns[topic, turn] - before[topic, turn] for turn in (1, 2, 3, 4)] == [0, 0, 1, 1]
    [agent] = [run for run in app.runs(parent="r") if run.input == topic]
    assert agent.steps["investigate"].owner == "heir"
    assert agent.steps["investigate"].result == [f"Finding {n} on {topic.lower()}." for n in (1, 2, 3)]
