"""Large bodies, sent to a server process that has little memory and CPU time to spare."""

import json
import os
import sys
from pathlib import Path

import pytest

from orchestrator.http import requests
from tests.http.servers import MCP_ACCEPT, TOKEN, Client, command, problem

MIB = 1024 * 1024
UNKNOWN = "1-1-" + "0" * 32


def many(item, size):
    return b"[" + b",".join([item] * (size // (len(item) + 1))) + b"]"


def tool_call(arguments):
    return (
        b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"complete_task","arguments":%b}}'
        % arguments
    )


@pytest.fixture
def capped(spawn, app, url):
    """Gives a client of a server that may take 300 MiB and 10 s of CPU more than it has once it is warm."""
    if sys.platform != "linux":
        pytest.skip("only Linux can limit another process")
    import resource

    app.enqueue("t", id="r")
    environment = os.environ | {"ORCHESTRATOR_TOKEN": TOKEN, "MALLOC_ARENA_MAX": "1"}
    process, told = command(spawn, "--db", url, env=environment)
    with Client(told["url"]) as http:
        http.tool("heartbeat_task", claim_id=UNKNOWN)
        http.read("/runs")
        own = Path("/proc", str(process.pid))
        data_bytes = int((own / "statm").read_text().split()[5]) * resource.getpagesize()
        ticks = sum(map(int, (own / "stat").read_text().rpartition(")")[2].split()[11:13]))
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (data_bytes + 300 * MIB,) * 2)
        resource.prlimit(process.pid, resource.RLIMIT_CPU, (ticks // os.sysconf("SC_CLK_TCK") + 10,) * 2)
        yield http
        assert http.get(f"{http.root}/healthz").status_code == 200


def test_what_would_fill_the_memory_is_refused_and_a_large_result_is_taken(capped, app):
    body, claim = b'{"result":%b}' % many(b"[]", 20 * MIB), capped.do("/claims", lease=600)["id"]
    problem(capped.post(f"/claims/{UNKNOWN}/complete", content=body), 404, "not_found")
    problem(capped.post(f"/claims/{claim}/complete", content=body), 413, "too_large", "arrays and objects")
    answer = capped.post(f"{capped.root}/mcp", content=tool_call(body), headers=MCP_ACCEPT)
    problem(answer, 413, "too_large", "arrays and objects")

    wrong = {str(number): "x" for number in range(250_000)}
    problem(
        capped.post("/claims", content=b'{"tags":%b}' % many(b"0", 4 * MIB)), 422, "invalid_input", "tags.0"
    )
    problem(capped.post("/claims", json=wrong), 422, "invalid_input", "250,000 fields")
    refusal = problem(capped.send_json(f"/claims/{claim}/complete", expect=wrong), 422, "invalid_input")
    assert "more" not in refusal["detail"]
    assert "expect.1" not in capped.tool("complete_task", claim_id=claim, expect=wrong)[1]

    result = '[{"\\' * (4 * MIB)
    capped.do(f"/claims/{claim}/complete", result=result)
    assert app.get("r").result(0) == result


@pytest.mark.parametrize(
    "path",
    [
        *(f"claims/{UNKNOWN}/{each}" for each in ("complete", "fail")),
        *(f"runs/x/{each}" for each in ("signals", "cancel", "rerun")),
        *(f"decisions/x/{each}" for each in ("ballots", "proposals", "bids", "decline", "override")),
        "escalations/x@1/resolve",
    ],
)
def test_what_is_unknown_is_refused_before_its_body_is_sent(http, path):
    with http.raw(f"POST /api/v1/{path}", f"Content-Length: {MIB}") as peer:
        assert peer.recv(12) == b"HTTP/1.1 404"


def test_a_wrong_token_is_refused_before_its_body_is_sent(http):
    with Client(http.root, "wrong") as stranger:
        for path in ("/mcp", f"/api/v1/claims/{UNKNOWN}/complete", "/api/v1/runs"):
            with stranger.raw(f"POST {path}", f"Content-Length: {MIB}") as peer:
                assert peer.recv(12) == b"HTTP/1.1 401"


@pytest.mark.parametrize("slice_bytes", [1, 2, 3, 5, 64])
def test_only_brackets_outside_strings_count_wherever_a_slice_ends(monkeypatch, slice_bytes):
    text = json.dumps({"a": ['\\"[{', "\\", ["\\\\", '"', {"[": "{\n["}], []]}).encode()
    monkeypatch.setattr(requests, "_SMALL_BYTES", slice_bytes)
    for limit, is_over in (4, True), (5, False):
        monkeypatch.setattr(requests, "MAX_CONTAINERS", limit)
        assert requests._has_too_many_containers(text) == is_over


def test_a_parsed_result_is_held_to_the_limits_on_values(serve, make_app):
    http = serve(app := make_app(max_result_bytes=1000))
    app.enqueue("t")
    path = f"/claims/{http.do('/claims', lease=600)['id']}/complete"
    problem(http.send_json(path, result="x" * 1000), 413, "limit_exceeded", "max_result_bytes")
    problem(
        http.post(path, content=b'{"result": %b}' % (b"[" * 120 + b"]" * 120)), 413, "limit_exceeded", "deep"
    )
    assert http.post(path, content=b'{"result": 1e999}').status_code in (400, 422)
    http.do(path, result="Infinity")
