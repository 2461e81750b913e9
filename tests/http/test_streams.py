"""Output streams as pages and as server-sent events, with a token or through a link."""

import logging
import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from orchestrator import Retry, workflow
from tests.helpers import PATIENCE_S, drained, eventually, one_step
from tests.http.conftest import both
from tests.http.servers import Client, ok, problem, served, waiters
from tests.http.test_observability import spans  # noqa: F401

OUTPUT = "/runs/r/streams/output"
SSE = {"Accept": "text/event-stream"}
FAIL, END = object(), object()


@contextmanager
def speaking(app):
    """Runs a step in run `r`, and gives a function that makes it write some chunks, FAIL or END."""
    orders = queue.SimpleQueue()

    def speak(ctx):
        while (order := orders.get(timeout=PATIENCE_S)) is not END:
            if order is FAIL:
                raise ConnectionError
            ctx.stream().write(order)

    app.start(one_step(speak, retry=Retry(initial_delay=0)), id="r")
    with app.worker():
        try:
            yield lambda *given: [orders.put(each) for each in given]
        finally:
            orders.put(END)


def spoken(app, *chunks, id="r", name="output"):
    return drained(
        app, one_step(lambda ctx: [ctx.stream(name).write(each) for each in chunks], name=id), id=id
    )


def applied(updates, held=()):
    held = list(held)
    for update in updates:
        held[len(held) - update["retracted"] :] = update["chunks"]
    return held


def link_of(http, run="r", **body):
    return http.root + http.do(f"/runs/{run}/stream-links", **body)["path"]


@both
def test_events_bring_chunks_a_retraction_at_once_and_the_end(serve, make_app):
    http, text = serve(make_app()), "two\n\nlines\r\nid: 9\u2028"
    with speaking(make_app()) as say, http.follow(OUTPUT) as frames:
        say("Yes")
        first = next(frames)
        assert first["data"] == {"retracted": 0, "chunks": ["Yes"], "cursor": first["id"], "ended": False}
        say(FAIL)
        dropped = next(frames)["data"]
        assert (dropped["retracted"], dropped["chunks"]) == (1, [])
        say(text, {"n": 1}, END)
        rest = list(frames)
    assert applied(each["data"] for each in rest) == [text, {"n": 1}]
    assert [each["data"]["ended"] for each in rest] == [False] * (len(rest) - 1) + [True]

    with http.follow(OUTPUT, {"Last-Event-ID": first["id"]}, after=dropped["cursor"]) as frames:
        assert applied((each["data"] for each in frames), ["Yes"]) == [text, {"n": 1}]
    assert http.get(OUTPUT, headers=SSE | {"Last-Event-ID": rest[-1]["id"]}).status_code == 204
    eventually(lambda: not waiters(http))


@both
def test_a_long_poll_waits_for_the_next_change(http, app):
    with speaking(app) as say, ThreadPoolExecutor() as pool:
        update = http.read(OUTPUT, wait="10ms")
        assert (update["chunks"], update["ended"]) == ([], False)
        for order, expected in (("Yes", (0, ["Yes"], False)), (FAIL, (1, [], False)), (END, (0, [], True))):
            poll = pool.submit(http.read, OUTPUT, after=update["cursor"], wait=60)
            eventually(lambda: waiters(http))
            say(order)
            update = poll.result()
            assert (update["retracted"], update["chunks"], update["ended"]) == expected


def test_a_long_stream_comes_in_bounded_updates(http, app, monkeypatch):
    monkeypatch.setattr("orchestrator.app.stream_updates.MAX_UPDATE_BYTES", 4_000)
    chunks = [*range(2_500), "x" * 5_000, "last"]
    spoken(app, *chunks, name="a/published")
    path = "/runs/r/streams/a%2Fpublished"

    updates = [http.read(path)]
    while not updates[-1]["ended"]:
        updates.append(http.read(path, after=updates[-1]["cursor"]))
    with http.follow(path) as frames:
        assert [each["data"] for each in frames] == updates
    assert (applied(updates), len(updates)) == (chunks, 5)


def test_bad_input_is_refused_before_any_event_is_sent(http, app):
    spoken(app, "a")
    for headers in ({}, SSE):
        problem(http.get("/runs/nobody/streams/output", headers=headers), 404, "not_found", "nobody")
        for query, phrase in (({"after": "7"}, "cursor"), ({"after": "99-1-0"}, "not from run")):
            problem(http.get(OUTPUT, params=query, headers=headers), 422, "invalid_input", phrase)
    problem(http.get(OUTPUT, headers=SSE | {"Last-Event-ID": "x"}), 422, "invalid_input", "cursor")
    problem(http.get(OUTPUT, params={"wait": "1d"}), 422, "invalid_input", "limit")
    problem(http.get("/runs/r/streams/"), 422, "invalid_input", "name is empty")
    problem(http.send_json("/runs/nobody/stream-links"), 404, "not_found")
    problem(http.send_json("/runs/r/stream-links", expires="2d"), 413, "limit_exceeded", "86,400")
    for body in ({"expires": "soon"}, {"expires": -1}, {"expires": 0}, {"name": ""}, {"stream": "output"}):
        problem(http.send_json("/runs/r/stream-links", **body), 422, "invalid_input")


def test_a_revoked_token_gets_no_further_chunk(app, holder):
    with speaking(app) as say, holder("ana", "read").follow(OUTPUT) as frames:
        say("one")
        next(frames)
        app.tokens.revoke("ana")
        say("two")
        assert [(each["event"], each["data"]["code"]) for each in frames] == [("problem", "unauthorized")]


def test_readers_count_against_the_limit_and_end_with_the_server(app, monkeypatch):
    monkeypatch.setattr("orchestrator.app.event_feed.MAX_WAITERS", 2)
    app.enqueue("t", id="r")

    def read(url, **options):
        with Client(http.root, None) as browser:
            return browser.get(url, **options)

    with ThreadPoolExecutor() as pool:
        with served(app) as http:
            link = link_of(http)
            poll, events = pool.submit(read, link, params={"wait": 60}), pool.submit(read, link, headers=SSE)
            eventually(lambda: waiters(http) == 2)
            problem(http.get(OUTPUT, params={"wait": 1}), 429, "crowded")
            problem(http.get(link, headers=SSE), 429, "crowded")
        assert (ok(poll.result())["ended"], events.result().text) == (False, "retry: 1000\n\n")


def test_a_reader_that_takes_nothing_is_dropped_and_holds_up_nobody(serve, app, monkeypatch):
    monkeypatch.setattr("orchestrator.http.server_sent_events.STALL_S", 0.4)
    http, chunks = serve(app), ["x" * 1_000_000] * 12
    accept = "Accept: text/event-stream"
    with speaking(app) as say, http.raw(f"GET /api/v1{OUTPUT}", accept, receive_buffer=4096):
        eventually(lambda: waiters(http))
        say(*chunks)
        eventually(lambda: not waiters(http))
        monkeypatch.setattr("orchestrator.http.server_sent_events.STALL_S", PATIENCE_S)
        say(END)
        with http.follow(OUTPUT) as frames:
            assert applied(each["data"] for each in frames) == chunks


@both
def test_a_link_reads_its_one_stream_with_no_token_from_any_origin(http, app, sql):
    @workflow
    def both_streams(ctx):
        ctx.stream().write("public")
        ctx.stream("notes").write("SECRET")

    app.run(both_streams, id="r")
    link = link_of(http)
    secret = link.rpartition("/")[2]
    with Client(http.root, None) as browser:
        browser.headers["Origin"] = "https://shop.example"
        page = browser.get(link, params={"name": "notes", "id": "other"})
        assert (ok(page)["chunks"], ok(page)["ended"]) == (["public"], True)
        with browser.follow(link) as frames:
            assert [each["data"] for each in frames] == [ok(page)]
        assert browser.read(link_of(http, name="notes"))["chunks"] == ["SECRET"]
        wrong, preflight = browser.get(link[:-1]), browser.options(link)
        problem(wrong, 404, "not_found", "wrong, or has expired")
        assert "last-event-id" in preflight.headers["access-control-allow-headers"]
        assert {each.headers["access-control-allow-origin"] for each in (page, wrong, preflight)} == {"*"}
        refused = browser.get(OUTPUT, headers={"Authorization": f"Bearer {secret}"})
        assert (refused.status_code, "access-control-allow-origin" in refused.headers) == (401, False)
    assert secret not in str(sql("SELECT * FROM orchestrator_stream_links"))


def test_a_link_that_expires_ends_its_open_stream_and_its_long_poll(http, app):
    app.enqueue("t", id="r")
    link = link_of(http, expires="1500ms")
    with Client(http.root, None) as browser, ThreadPoolExecutor() as pool:
        poll = pool.submit(browser.get, link, params={"wait": 60})
        # On a slow machine, the link may have expired before the request arrives.
        assert "wrong, or has expired" in browser.get(link, headers=SSE).text
        problem(poll.result(), 404, "not_found", "expired")
        problem(browser.get(link), 404, "not_found", "expired")


def test_a_link_is_for_a_run_that_its_token_may_read_and_expires_with_the_token(app, holder):
    spoken(app, "a", id="ours")
    spoken(app, "SECRET", id="theirs")
    ana = holder("ana", "work", sagas=["ours"], expires=600)

    assert 500 < ana.do("/runs/ours/stream-links", expires="1h")["expires_in"] <= 600
    assert ana.do("/runs/ours/stream-links")["expires_in"] == 300
    assert ana.read("/runs/ours/streams/output")["chunks"] == ["a"]
    problem(ana.send_json("/runs/theirs/stream-links"), 403, "forbidden", "restricted")
    problem(ana.get("/runs/theirs/streams/output", headers=SSE), 403, "forbidden", "restricted")


@pytest.mark.parametrize("mount", [None, "/inner"])
def test_a_link_works_under_a_prefix(serve, app, behind_nginx, mount):
    root = behind_nginx(serve(app, mount=mount)).root
    with speaking(app) as say, Client(root) as http, Client(root, None) as browser:
        made = http.send_json("/runs/r/stream-links")
        link = root + ok(made)["path"]
        assert made.url.join(made.headers["location"]) == link
        assert browser.get(link).headers["access-control-allow-origin"] == "*"
        with browser.follow(link) as frames:
            say("live")
            assert next(frames)["data"]["chunks"] == ["live"]


@pytest.mark.parametrize("mount", [None, "/inner"])
def test_a_links_secret_reaches_no_access_log_metric_or_span(spans, serve, app, caplog, monkeypatch, mount):  # noqa: F811
    http = serve(app, mount=mount)
    # A user's own uvicorn has an access log, which `orchestrator serve` turns off.
    monkeypatch.setattr(logging.getLogger("uvicorn.access"), "propagate", True)
    caplog.set_level(logging.INFO)
    spoken(app, "a")
    link = link_of(http)
    for headers, query in (({}, {}), (SSE, {}), ({}, {"after": "x"})):
        http.get(link, headers=headers, params=query)

    logged = [
        each.getMessage() for each in caplog.records if each.name.startswith(("uvicorn", "orchestrator"))
    ]
    metrics, traced = http.get(f"{http.root}/metrics").text, [each.to_json() for each in spans()]
    assert all("stream-links" in str(each) for each in (logged, metrics, traced))
    assert link.rpartition("/")[2] not in str([logged, metrics, traced])
