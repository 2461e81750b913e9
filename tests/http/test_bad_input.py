"""Bodies that are too large, too deep or malformed."""

import json
import socket
from http.client import HTTPResponse

import pytest

from orchestrator.http.server import MAX_HEADER_BYTES
from tests.helpers import PATIENCE_S
from tests.http.servers import ok, problem


def answer_on(peer):
    answer = HTTPResponse(peer)
    answer.begin()
    return answer.status, json.loads(answer.read())


BAD = [
    (b'{"name": "t",}', 400, "malformed_body", "line 1 column"),
    (b'{"name": "t", "input": NaN}', 400, "malformed_body", "not valid JSON"),
    (b'{"name": "t", "input": 1e999}', 422, "invalid_input", "input"),
    (b'{"name": "t", "input": ' + b"9" * 10_000 + b"}", 400, "malformed_body", "out of range"),
    (b'{"name": "\xff"}', 400, "malformed_body", "unicode"),
    (b'{"name": "t", "input": "\\ud800"}', 400, "malformed_body", "not valid JSON"),
    ('{"name": "t"}'.encode("utf-16"), 400, "malformed_body", "UTF-8"),
    (b"name=t", 400, "malformed_body", "JSON object"),
    (b"[]", 400, "malformed_body", "JSON object"),
    (b'{"name": "t", "input": ' + b"[" * 150 + b"]" * 150 + b"}", 413, "limit_exceeded", "100"),
    (b'{"name": "t", "input": ' + b"[" * 100_000, 400, "too_deep", "100 levels"),
    (b"", 422, "invalid_input", "name: Field required"),
    (b'{"name": 5}', 422, "invalid_input", "name"),
    (b'{"name": "a\\u0000b"}', 422, "invalid_input", "name"),
    (b'{"name": "t", "qeue": "q"}', 422, "invalid_input", "qeue"),
    (b'{"name": "t", "delay": "soon"}', 422, "invalid_input", "delay"),
    (b'{"name": "t", "priority": 99999999999999999999}', 422, "invalid_input", "priority"),
]


def test_a_bad_body_gets_a_problem_that_names_the_cause(http, app):
    for body, *expected in BAD:
        problem(http.post("/tasks", content=body), *expected)
    problem(http.post("/tasks", content=b"x", headers={"Content-Encoding": "gzip"}), 415, "malformed_body")
    problem(http.get("/nowhere"), 404, "not_found", "openapi.json")
    problem(http.delete("/runs"), 405, "method_not_allowed")
    problem(http.get("/runs/%ff"), 422, "invalid_input")
    assert app.runs() == []


def test_a_body_is_taken_as_people_send_it(http):
    body = '\ufeff {"name": "t",\r\n "input": ["é☃\\u00e9", -1.5e3, true, null]}\r\n'.encode()
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    for content in (body, (body[index : index + 1] for index in range(len(body)))):
        assert ok(http.post("/tasks", content=content, headers=form))["input"] == ["é☃é", -1500, True, None]


@pytest.mark.parametrize(
    ("length", "start", "status", "code"),
    [
        (10**10, b"", 413, "too_large"),
        (10**6, b'{"input": ' + b"[" * 1_000, 400, "too_deep"),
        (10**6, b"<html>" * 10, 400, "malformed_body"),
        (10**6, b'{"input": oops' + b" " * 100, 400, "malformed_body"),
    ],
    ids=["large", "deep", "markup", "broken"],
)
def test_it_is_refused_before_it_has_all_come(http, length, start, status, code):
    with http.raw("POST /api/v1/tasks", f"Content-Length: {length}") as peer:
        peer.sendall(start)
        found, body = answer_on(peer)

    assert (found, body["code"]) == (status, code)


def test_a_body_of_no_stated_length_is_cut_off_at_the_limit(serve, make_app):
    http = serve(make_app(max_value_bytes=10_000))
    with http.raw("POST /api/v1/tasks", "Transfer-Encoding: chunked") as peer:
        chunk = b'{"input": "' + b"x" * 300_000
        peer.sendall(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        status, body = answer_on(peer)

    assert (status, body["code"]) == (413, "too_large")
    problem(http.send_json("/tasks", name="t", input="x" * 20_000), 413, "limit_exceeded", "max_value_bytes")


def test_a_body_that_never_comes_is_408(http, monkeypatch):
    monkeypatch.setattr("orchestrator.http.requests.BODY_TIMEOUT_S", 0.05)
    with http.raw("POST /api/v1/tasks", "Content-Length: 100") as peer:
        assert answer_on(peer)[0] == 408


def test_headers_without_end_are_cut_off(http):
    with socket.create_connection((http.base_url.host, http.base_url.port), PATIENCE_S) as peer:
        peer.sendall(b"GET /healthz HTTP/1.1\r\nX-Long: " + b"x" * MAX_HEADER_BYTES)
        assert peer.recv(1_000).startswith(b"HTTP/1.1 400")


def test_a_whole_url_may_stand_in_for_the_path(http):
    with socket.create_connection((http.base_url.host, http.base_url.port), PATIENCE_S) as peer:
        peer.sendall(b"GET http://localhost/healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert peer.recv(1_000).startswith(b"HTTP/1.1 200")


def test_an_offer_of_http_2_loses_no_body(http, caplog):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}
    for _ in range(2):
        body = b'{"name": "t",\r\n"input": "\\r\\nupgrade: x"}'
        assert ok(http.post("/tasks", content=body, headers=offer))["input"] == "\r\nupgrade: x"
    assert not caplog.records


def test_a_connection_that_asks_nothing_is_dropped(serve, app, monkeypatch):
    monkeypatch.setattr("orchestrator.http.server_sent_events.STALL_S", 0.05)
    monkeypatch.setattr("orchestrator.http.server.IDLE_TIMEOUT_S", 0.1)
    http = serve(app)
    with socket.create_connection((http.base_url.host, http.base_url.port), PATIENCE_S) as peer:
        assert http.do("/claims", wait=0.3) is None
        assert peer.recv(1) == b""


def test_a_connection_whose_second_request_never_ends_is_dropped(serve, app, monkeypatch):
    monkeypatch.setattr("orchestrator.http.server_sent_events.STALL_S", 0.05)
    monkeypatch.setattr("orchestrator.http.server.IDLE_TIMEOUT_S", 1)
    with serve(app).raw("GET /healthz") as peer:
        assert answer_on(peer)[0] == 200
        peer.sendall(b"GET /healthz HTTP/1.1\r\nX-Slow: ")
        assert peer.recv(1) == b""
