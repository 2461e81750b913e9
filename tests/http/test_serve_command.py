"""`orchestrator serve` as a process, and the workers that the docs have."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from orchestrator import Saga
from tests.helpers import PATIENCE_S, ROOT, data_of, eventually, write
from tests.http.servers import Client, command, problem
from tests.servers.base import free_port
from tests.servers.fixtures import missing

SOURCE = """
from orchestrator import Saga

print("loading")
double = Saga("double")
double.step(lambda ctx: ctx.input * 2, name="step")
"""
MOUNTED = """
from fastapi import FastAPI
from orchestrator import Orchestrator
from orchestrator.http import create_app

api = FastAPI()
api.mount("/sagas", create_app(Orchestrator({url!r}), token={token!r}))
"""
# How each is run, and a change that makes its work slow.
WORKERS = {
    "sh": ("worker.sh", ["sh", "curl", "jq"], "  jq -e 'if", "  sleep 600; jq -e 'if"),
    "js": ("worker.mjs", ["node"], "if (compensation)", "await new Promise(() => {}); if (compensation)"),
}


@pytest.fixture
def terminal():
    """Gives a terminal for a child to write to, and what is on its screen."""
    screen, device = pytest.importorskip("pty").openpty()
    with os.fdopen(screen, encoding="utf-8") as lines, os.fdopen(device, "wb") as output:
        yield output, lines


def test_on_a_terminal_with_no_token_it_makes_one_and_stops_on_sigterm(spawn, app, url, terminal):
    app.tokens.create("narrow", ["read", "operate"], sagas=["double"])
    serve = "-m", "orchestrator", "serve", write("flow.py", SOURCE), "--work", "--port", 0, "--json"
    process = spawn(*serve, "--db", url, stdout=terminal[0])
    told = json.loads(terminal[1].readline())
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+", told["url"])
    with Client(told["url"], None) as browser, Client(told["url"], told["token"]) as http:
        problem(browser.get("/runs"), 401, "unauthorized")
        assert "<title>Sagas" in browser.get(told["sign_in"], follow_redirects=True).text
        http.do("/runs", saga="double", input=21, id="r")
        assert http.read("/runs/r/result", wait=60) == {"result": 42}
        with ThreadPoolExecutor() as pool, http.follow("/runs/r/events", after=99) as frames:
            poll = pool.submit(http.do, "/claims", worker="patient", wait=120)
            eventually(lambda: "patient" in {each.name for each in app.workers()})
            process.send_signal(signal.SIGTERM)
            assert (poll.result(), list(frames)) == (None, [])
    assert process.wait(PATIENCE_S) == 0


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_into_a_log_it_prints_no_token_but_how_to_get_one(spawn, url, flags):
    serve = "-m", "orchestrator", "serve", "--port", 0, "--db", url
    process = spawn(*serve, *flags, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    log = ""
    for line in process.stdout:
        log += line
        if "orchestrator token create" in line or "token=" in line:
            break
    process.terminate()
    log += process.stdout.read()

    assert "http://127.0.0.1:" in log and "orchestrator token create" in log
    assert not re.search(r"token=|\"token\": ?\"", log)


def test_a_sign_in_link_stays_out_of_uvicorns_access_log(spawn, url):
    write("web.py", MOUNTED.format(url=url, token="t" * 32))
    port = free_port()
    process = spawn(
        "-m",
        "uvicorn",
        "web:api",
        "--port",
        port,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert any("Uvicorn running" in line for line in process.stdout)
    with Client(f"http://127.0.0.1:{port}/sagas", None) as browser:
        assert browser.get(f"{browser.root}/sign-in?token={'t' * 32}").status_code == 303
    process.terminate()
    log = process.stdout.read()

    assert "GET /sagas/sign-in" in log and "t" * 32 not in log


def test_the_command_narrows_a_token_and_lists_that(cli, app, url):
    app.tokens.create("plain", ["read"])
    create = "token", "create", "--scope", "work,signal", "--db", url
    flags = "--acts-as", "ben", "--saga", "review", "--queue", "words", "--queue", "text", "--expires", "30d"
    assert cli(*create, "ana", *flags).code == cli(*create, "bo", "--expires", "2999-01-01T00:00Z").code == 0
    cli(*create, "cy", "--expires", "soon").refused(2, "--expires", "30d")
    ana, bo, _ = app.tokens.list()

    assert (ana.acts_as, ana.sagas, ana.queues) == (["ben"], ["review"], ["text", "words"])
    assert (round((ana.expires_at - ana.created_at).total_seconds() / 86_400), bo.expires_at.year) == (
        30,
        2999,
    )
    assert {"ben", "review", "words", "never", "all"} <= set(cli("tokens", "--db", url).out.split())


def test_tokens_are_made_and_revoked_by_commands(spawn, cli, url):
    cli("token", "create", "ana", "--scope", "read", "--db", url).refused(2, "orchestrator.db")
    cli("migrate", "--db", url)
    secret = cli("token", "create", "ana", "--scope", "read,operate", "--db", url).out.strip()
    cli("token", "create", "ana", "--scope", "read", "--db", url).refused(3, "ana")
    cli("token", "create", "bo", "--scope", "admin", "--db", url).refused(2, "operate")
    [listed] = cli("tokens", "--json", "--db", url).json()
    _, told = command(spawn, "--db", url)

    assert (listed["scopes"], told["token"]) == (["read", "operate"], None)
    with Client(told["url"], secret) as http:
        assert http.read("/runs") == []
        assert cli("token", "revoke", "ana", "--db", url).code == 0
        problem(http.get("/runs"), 401, "unauthorized")
    assert "No tokens" in cli("tokens", "--db", url).out


def test_it_says_why_it_cannot_serve(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cli("serve", "--port", taken.getsockname()[1]).refused(2, "in use", "--port")
    cli("serve", "--port", 0, "--allow-host", "https://a.example/").refused(2, "not a host")
    cli("mcp", "--work").refused(2, "needs APP")
    assert not Path("orchestrator.db").exists()


@pytest.fixture
def start_worker(http, app):
    started, page = [], (ROOT / "docs/reference/http.md").read_text(encoding="utf-8")
    token = app.tokens.create("ana", ["work"], queues=["words"])
    env = os.environ | {"ORCHESTRATOR_URL": http.root, "ORCHESTRATOR_TOKEN": token, "no_proxy": "*"}

    def start(language, lease=30, slow=False):
        name, programs, quick, slowed = WORKERS[language]
        if not all(map(shutil.which, programs)):
            missing(f"{' and '.join(programs)} must be installed")
        [source] = [each for each in re.findall(r"^```\w+\n(.*?)^```", page, re.S | re.M) if name in each]
        assert quick in source
        script = write(f"{slow}-{name}", source.replace(quick, slowed) if slow else source)
        options = {"env": env | {"LEASE": str(lease)}, "start_new_session": True}
        started.append(subprocess.Popen([programs[0], script], **options))
        return started[-1]

    yield start
    for process in started:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.parametrize("language", WORKERS)
def test_the_docs_worker_completes_fails_and_undoes(start_worker, app, language):
    saga = Saga("count")
    saga.remote("count", queue="words", compensate=True)
    good, bad = app.start(saga, {"text": 'it\'s $(x) \\n "é"\n%s'}), app.start(saga, {"text": 5})
    start_worker(language)

    assert good.result(PATIENCE_S) == {"words": 5}
    assert (bad.wait(PATIENCE_S).status, bad.status().error.message) == (
        "compensated",
        "The input has no text.",
    )
    assert data_of(app, "TaskCompleted", "compensation") == [(False,), (True,)]


@pytest.mark.parametrize(("first", "second"), [("sh", "js"), ("js", "sh")])
def test_an_agent_that_is_killed_in_mid_task_loses_it_to_another(start_worker, app, sql, first, second):
    run = app.enqueue("count", {"text": "one two"}, queue="words")
    doomed = start_worker(first, lease=3, slow=True)
    eventually(lambda: run.status().steps["count"].owner)
    heir = start_worker(second)
    # Only a heartbeat writes such a row.
    eventually(lambda: sql("SELECT * FROM orchestrator_leases"))
    doomed.kill()
    doomed.wait()

    assert run.result(PATIENCE_S) == {"words": 2}
    assert data_of(app, "TaskClaimed", "worker") == [
        (f"ana/{first}-{doomed.pid}",),
        (f"ana/{second}-{heir.pid}",),
    ]
