"""The log as pages and as server-sent events."""

from itertools import islice

from tests.helpers import chain, drained, eventually, recording
from tests.http.conftest import both
from tests.http.servers import Client, waiters


def ids(frames, count):
    return [int(frame["id"]) for frame in islice(frames, count)]


@both
def test_pages_have_every_event_once(http, app):
    run = drained(app, recording([], chain("abc"), fail="c"), id="r")
    everything = [each.position for each in app.events()]

    assert [each["position"] for page in http.pages("/events", limit=4) for each in page] == everything
    assert [each["position"] for each in http.read("/events", after=everything[-2])] == everything[-1:]
    assert [each["data"]["step"] for each in http.read("/events", type="TaskFailed")] == ["c"]
    own = [each["type"] for page in http.pages("/runs/r/events", limit=5) for each in page]
    assert own == [each.type for each in run.events()]


@both
def test_a_stream_goes_on_and_resumes_where_it_broke_off(serve, make_app):
    http, app = serve(make_app()), make_app()
    text = "two\n\nlines\r\nid: 9\u2028"
    app.enqueue("t", text)
    with http.follow("/events", type="RunStarted") as frames:
        assert next(frames)["data"]["data"]["input"] == text
        app.enqueue("t", "live")
        last = next(frames)
        assert last["data"]["data"]["input"] == "live"
    for number in range(150):
        app.enqueue("t", number)
    missed = [each.position for each in app.events(after=int(last["id"]))]

    with http.follow("/events", {"Last-Event-ID": last["id"]}, after=0) as frames:
        assert ids(frames, len(missed)) == missed
    eventually(lambda: not waiters(http))


@both
def test_a_runs_stream_counts_by_version(http, app):
    app.enqueue("other", queue="other")
    app.enqueue("t", id="r")
    with http.follow("/runs/r/events", {"Last-Event-ID": "1"}) as frames:
        assert ids(frames, 1) == [2]
        app.claim(worker="agent").complete()
        assert ids(frames, 3) == [3, 4, 5]


def test_a_stream_that_resumes_after_a_compaction_skips_nothing(http, app):
    drained(app, recording([], chain("ab")))
    before = [each.position for each in app.events()]
    assert app.compact(older_than=0).runs == 1

    with http.follow("/events") as frames:
        assert ids(frames, len(before)) == before


def test_a_stream_ends_when_its_token_is_revoked(http, app, monkeypatch):
    monkeypatch.setattr("orchestrator.http.server_sent_events.KEEP_ALIVE_S", 0.05)
    with Client(http.root, app.tokens.create("watcher", ["read"])) as own, own.follow("/events") as frames:
        app.tokens.revoke("watcher")
        *_, last = frames

    assert (last["event"], last["data"]["code"]) == ("problem", "unauthorized")


def test_a_reader_that_takes_nothing_is_dropped_and_holds_up_nobody(serve, app, monkeypatch):
    monkeypatch.setattr("orchestrator.http.server_sent_events.STALL_S", 0.4)
    http = serve(app)
    with http.raw("GET /api/v1/events", "Accept: text/event-stream", receive_buffer=4096) as slow:
        eventually(lambda: waiters(http))
        for _ in range(12):
            app.enqueue("t", "x" * 1_000_000)
        assert len(http.read("/events", type="TaskEnqueued")) == 12
        eventually(lambda: not waiters(http))
        received = 0
        try:
            while chunk := slow.recv(1 << 20):
                received += len(chunk)
        except ConnectionResetError:
            pass
    assert received < 12_000_000


@both
def test_a_runs_large_events_are_read_a_few_at_a_time(http, app, monkeypatch):
    monkeypatch.setattr("orchestrator.store.log_scans.MAX_BYTES", 150_000)
    run = app.enqueue("t", id="r")
    for _ in range(6):
        run.signal("large", "x" * 100_000)
    run.cancel()
    versions = [each.version for each in run.events()]

    for _ in ("live", "archived"):
        assert [each.version for each in app._runtime.log_reader.page("run:r", 2, 200)] == [3, 4]
        assert [each["version"] for each in http.read("/runs/r/events")][: len(versions)] == versions
        app.compact(older_than=0, archive="cold")
