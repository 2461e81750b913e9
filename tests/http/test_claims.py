"""Agents that claim over HTTP."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from fastapi.testclient import TestClient

from orchestrator import Queue, Retry
from orchestrator.app import claim_waiters
from orchestrator.http import create_app
from tests.helpers import PATIENCE_S, eventually, types
from tests.http.conftest import both
from tests.http.servers import TOKEN, Client, for_agents, problem, waiters


@both
def test_an_agent_does_and_undoes_a_saga_through_any_server(serve, make_app):
    one, other = serve(app := make_app(saga := for_agents())), serve(make_app())
    run = app.start(saga, {"topic": "tides"})

    draft = one.do("/claims", queue="default", worker="ann")
    assert (draft["step"], draft["input"], draft["attempt"]) == ("draft", {"topic": "tides"}, 1)
    assert other.do(f"/claims/{draft['id']}/heartbeat")["cancelled"] is False
    for _ in range(2):
        other.do(f"/claims/{draft['id']}/complete", result=[1])
    check = one.do("/claims", worker="ann")
    assert check["results"] == {"draft": [1]}
    one.do(f"/claims/{check['id']}/fail", message="too short", permanent=True)
    undone = []
    while undo := other.do("/claims", worker="bob"):
        undone.append((undo["step"], undo["compensation"], undo["result"], undo["forward_key"]))
        one.do(f"/claims/{undo['id']}/complete")

    keys = check["idempotency_key"], draft["idempotency_key"]
    assert undone == [("check", True, None, keys[0]), ("draft", True, [1], keys[1])]
    assert (run.status().status, run.status().error.message) == ("compensated", "too short")
    claims = [(each.actor, each.data["worker"]) for each in run.events() if each.type == "TaskClaimed"]
    assert claims == [("admin", "ann")] * 2 + [("admin", "bob")] * 2
    assert app.verify().ok


@both
def test_a_lost_claim_is_409_and_its_result_is_kept(http, app):
    run = app.enqueue("t")
    lost = http.do("/claims", worker="slow", lease="100ms")
    # No worker is there to end the lease.
    taken = http.do("/claims", worker="quick", wait=30)

    assert (taken["attempt"], taken["idempotency_key"]) == (2, lost["idempotency_key"])
    problem(http.post(f"/claims/{lost['id']}/heartbeat"), 409, "lease_lost")
    problem(http.send_json(f"/claims/{lost['id']}/fail", message="x"), 409, "lease_lost")
    problem(http.send_json(f"/claims/{lost['id']}/complete", result="late"), 409, "lease_lost")
    http.do(f"/claims/{taken['id']}/complete", result="in time")
    assert run.result() == "in time"
    assert [each.data["result"] for each in run.events() if each.type == "LateResult"] == ["late"]


def test_a_claims_id_cannot_be_made_from_the_log(http, app, tmp_path):
    app.enqueue("t")
    place, _, secret = http.do("/claims")["id"].rpartition("-")
    app.export(tmp_path / "all.jsonl")
    [proof] = [each.data["proof"] for each in app.events() if each.type == "TaskClaimed"]

    assert len(secret) == 32 and secret not in (tmp_path / "all.jsonl").read_text()
    for guess in (f"{place}-{proof}", f"{place}-{'0' * 32}", f"1-1-{secret}", f"9-9-{secret}", place, "x"):
        problem(http.post(f"/claims/{guess}/complete"), 404, "not_found", "No claim")


def test_a_claim_is_known_after_its_run_is_compacted(http, app):
    app.enqueue("t")
    claim = http.do("/claims")
    http.do(f"/claims/{claim['id']}/complete", result=1)
    assert http.do("/compact", older_than=0)["runs"] == 1

    assert http.do(f"/claims/{claim['id']}/complete", result=1)["step"] == "t"


def test_a_heartbeat_tells_of_a_cancel_and_a_release_uses_no_attempt(http, app):
    run = app.enqueue("t")
    http.do(f"/claims/{http.do('/claims')['id']}/release")
    claim = http.do("/claims")
    run.cancel()

    assert (claim["attempt"], http.do(f"/claims/{claim['id']}/heartbeat")["cancelled"]) == (1, True)


def test_a_result_can_rest_on_facts(http, app):
    run, _ = app.enqueue("t"), app.facts.put("price", 5, expected_version=0)
    path = f"/claims/{http.do('/claims')['id']}/complete"

    stale = problem(http.send_json(path, result=4, expect={"price": 0}), 409, "conflict")
    assert stale["current"]["price"]["value"] == 5
    problem(http.send_json(path, results=5), 422, "invalid_input", "results")
    http.do(path, result=5, expect={"price": 1})
    assert run.result() == 5


@both
def test_each_task_wakes_one_agent_that_can_take_it(serve, make_app):
    http, app = serve(make_app()), make_app()
    asks = [{"worker": f"a{number}"} for number in range(8)] + [{"worker": "gpu", "tags": ["gpu"]}]
    with ThreadPoolExecutor(len(asks)) as pool:
        polls = {ask["worker"]: pool.submit(http.do, "/claims", wait=100, **ask) for ask in asks}
        eventually(lambda: waiters(http) == len(asks))
        app.enqueue("t", "heavy", requires=["gpu"])
        app.enqueue("t", "pinned", pin="a5")
        assert [polls.pop(name).result()["input"] for name in ("gpu", "a5")] == ["heavy", "pinned"]
        for number in range(7):
            app.enqueue("t", number, delay=0.05 * (number % 2))
        assert sorted(each.result()["input"] for each in polls.values()) == list(range(7))
    assert http.post("/claims", json={"wait": "20ms"}).status_code == 204


def test_a_waiting_agent_gets_what_a_limit_or_a_pause_held_back(serve, make_app):
    http = serve(app := make_app(queues=[Queue("default", concurrency=1)]))
    for number in range(2):
        app.enqueue("t", number)
    first = http.do("/claims", worker="first")
    with ThreadPoolExecutor() as pool:
        second = pool.submit(http.do, "/claims", worker="second", wait=100)
        eventually(lambda: waiters(http))
        app.pause("default")
        http.do(f"/claims/{first['id']}/complete")
        assert (http.do("/claims", wait=0.1), second.done()) == (None, False)
        app.resume("default")
        assert second.result()["input"] == 1


def test_an_agent_that_hangs_up_while_it_waits_is_given_nothing(http, app):
    body = json.dumps({"worker": "gone", "wait": 100}).encode()
    with http.raw("POST /api/v1/claims", f"Content-Length: {len(body)}") as peer:
        peer.sendall(body)
        eventually(lambda: waiters(http))
    eventually(lambda: not waiters(http))
    app.enqueue("t")

    assert http.do("/claims", worker="here")["attempt"] == 1


def test_more_waiters_than_the_limit_are_429(http, app, monkeypatch):
    monkeypatch.setattr("orchestrator.app.event_feed.MAX_WAITERS", 1)
    app.enqueue("t", id="r", queue="other")
    with http.follow("/events"):
        problem(http.send_json("/claims", wait=5), 429, "crowded", "long polls")
        problem(http.get("/runs/r", params={"wait": 5}), 429, "crowded")
        problem(http.get("/events", headers={"Accept": "text/event-stream"}), 429, "crowded")
        assert http.do("/claims", queue="other", wait=5)["run_id"] == "r"


def test_a_claim_that_is_made_after_its_agent_has_hung_up_is_handed_back(http, app):
    run, go = app.enqueue("t"), threading.Event()
    with ThreadPoolExecutor() as pool:
        pool.submit(app._runtime.engine.commit, lambda transaction: go.wait(PATIENCE_S))
        eventually(lambda: not app._runtime.engine.is_idle)
        with http.raw("POST /api/v1/claims", "Content-Length: 0") as peer:
            eventually(lambda: len(app._runtime.engine._waiting) == 1)
            peer.shutdown(socket.SHUT_WR)
            assert peer.recv(1) == b""
        eventually(lambda: len(http.service.claim_waiters.threads._threads) == 2)
        go.set()

    eventually(lambda: "TaskReleased" in types(run))


def test_a_revoked_tokens_long_poll_gets_no_task(http, app):
    with Client(http.root, app.tokens.create("bot", ["work"])) as bot, ThreadPoolExecutor() as pool:
        poll = pool.submit(bot.send_json, "/claims", wait=100)
        eventually(lambda: waiters(http))
        app.tokens.revoke("bot")
        run = app.enqueue("t")
        problem(poll.result(), 401, "unauthorized")
    assert "TaskClaimed" not in types(run)


def test_an_agents_name_is_never_the_actor(http, app):
    run = app.enqueue("t", retry=Retry(max_attempts=1))
    http.do("/claims", worker="ana", lease=0.01)
    eventually(lambda: http.do("/claims", worker="ben") or run.status().ended_at)

    assert "WorkerJoined" in {each.type for each in app.events() if each.actor == "admin"}
    assert not {"ana", "ben"} & {each.actor for each in app.events()}
    problem(http.send_json("/claims", tags=list(map(str, range(257)))), 413, "limit_exceeded", "256")


@pytest.mark.parametrize("backend", ["postgres"])
def test_reports_on_a_locked_run_hold_up_no_other_heartbeat(serve, make_app, engine, monkeypatch):
    monkeypatch.setattr("orchestrator.app.server_resources._REPORT_THREADS", 1)
    http = serve(app := make_app())
    locked, _ = app.enqueue("t"), app.enqueue("t")
    first, second = (http.do("/claims", worker=name)["id"] for name in "ab")
    with ThreadPoolExecutor() as pool:
        with engine.begin() as session:
            locked.signal("go", session=session)
            report = pool.submit(http.do, f"/claims/{first}/complete", result=1)
            eventually(lambda: http.service._report_threads._threads)
            http.do(f"/claims/{second}/heartbeat")
            assert not report.done()
        report.result()
    assert locked.result() == 1


def test_slow_pages_hold_up_no_heartbeat(http, app, monkeypatch):
    monkeypatch.setattr("orchestrator.app.authentication.TOKEN_CACHE_S", 0)
    app.enqueue("t")
    with Client(http.root, app.tokens.create("bot", ["work"])) as bot, ThreadPoolExecutor(45) as pool:
        claim = bot.do("/claims")
        with ExitStack() as all_readers:
            for reader in app._runtime.database._readers:
                all_readers.enter_context(reader.lock)
            pages = [pool.submit(http.read, "/runs") for _ in range(45)]
            eventually(lambda: sum("AnyIO" in each.name for each in threading.enumerate()) >= 40)
            bot.do(f"/claims/{claim['id']}/heartbeat")
            assert bot.read(f"{http.root}/healthz") == {"status": "ok"}
        assert all(page.result() for page in pages)


def test_waiting_outlives_a_fault_and_a_first_lifespan(app, monkeypatch, caplog):
    api, faults, look = create_app(app, token=TOKEN), [MemoryError()], claim_waiters._ready_lanes_and_timers

    def once_faulty(*arguments, **options):
        if faults:
            raise faults.pop()
        return look(*arguments, **options)

    monkeypatch.setattr(claim_waiters, "_ready_lanes_and_timers", once_faulty)
    for _ in range(2):
        with TestClient(api, "http://localhost", headers={"Authorization": f"Bearer {TOKEN}"}) as client:
            run = app.enqueue("t", delay=0.3)
            assert client.post("/api/v1/claims", json={"wait": 100, "lease": 3600}).json()["run_id"] == run.id
    assert "tried again" in caplog.text
