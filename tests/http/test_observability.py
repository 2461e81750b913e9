"""Spans and log records."""

import asyncio
import logging
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from orchestrator import LogContext, Permanent, Retry, Saga
from tests.helpers import declined, drained, one_step, write
from tests.http.servers import for_agents


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter.get_finished_spans


def test_a_run_is_one_trace_through_retries_children_and_undo(spans, make_app):
    saga, child = Saga("order"), one_step(lambda ctx: None, name="child")

    @saga.step(retry=Retry(initial_delay=0))
    async def reserve(ctx):
        with trace.get_tracer("user").start_as_current_span("call"):
            if ctx.attempt == 1:
                raise ConnectionError("down")

    reserve.compensate(lambda ctx, result: None)
    saga.step(lambda ctx: ctx.call("child", child, None), name="manage")
    saga.step(declined)
    app = make_app(saga, child)
    with trace.get_tracer("user").start_as_current_span("request") as request:
        run, other = app.start(saga), app.start(child)
    make_app(saga, child).drain()

    [start] = [each for each in spans() if each.name == "start order"]
    own = [each for each in spans() if each.context.trace_id == start.context.trace_id]
    assert [(each.name, each.status.is_ok) for each in own if each.name != "run child"] == [
        ("start order", True),
        ("call", False),
        ("step reserve", False),
        ("call", True),
        ("step reserve", True),
        ("step manage", True),
        ("step step", True),
        ("step manage", True),
        ("step declined", False),
        ("undo reserve", True),
        ("run order", False),
    ]
    assert own[1].parent.span_id == own[2].context.span_id
    assert [each.attributes["orchestrator.attempt"] for each in (own[2], own[4])] == [1, 2]
    assert own[2].attributes["orchestrator.run_id"] == run.id
    assert start.links[0].context.span_id == request.get_span_context().span_id
    assert other.id not in {each.attributes.get("orchestrator.run_id") for each in own}


def test_an_outside_agents_attempt_joins_the_trace(spans, serve, make_app):
    http = serve(make_app(for_agents("draft")))
    http.do("/runs", saga="review")
    claim = http.do("/claims", worker="ann")
    for _ in range(2):
        http.do(f"/claims/{claim['id']}/complete")

    own = [each for each in spans() if f"{each.context.trace_id:032x}" in claim["traceparent"]]
    assert sorted(each.name for each in own) == ["run review", "start review", "step draft"]
    assert claim["id"] not in str([dict(each.attributes) for each in spans()])


def test_workers_in_other_processes_send_one_trace_to_a_collector(cli, url):
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            received.extend(
                s for each in sent.resource_spans for scope in each.scope_spans for s in scope.spans
            )
            self.send_response(200)
            self.end_headers()

    source = """
        from orchestrator import Saga

        saga = Saga("saga")
        saga.step(lambda ctx: 1, name="one", queue="a")
        saga.step(lambda ctx: 2, name="two", queue="b")
    """
    # Begun by a process without tracing.
    cli("start", write("flow.py", source), "saga", "--db", url)
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        env = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        for queue, more in (("a", []), ("b", ["--processes", 2])):
            done = cli("worker", "flow.py", "--queue", queue, "--until-idle", "--db", url, *more, env=env)
            assert done.code == 0, done
        server.shutdown()

    assert sorted(each.name for each in received) == ["run saga", "step one", "step two"]
    assert len({each.trace_id for each in received}) == 1


def test_log_records_have_the_run_the_step_and_the_attempt(app, caplog):
    caplog.handler.addFilter(context := LogContext())
    caplog.set_level(logging.INFO)
    saga, own = Saga("saga"), logging.getLogger("shop")
    saga.step(lambda ctx: own.info("sync"), name="first")

    @saga.step(retry=Retry(initial_delay=0))
    async def second(ctx):
        await asyncio.to_thread(own.info, "async")
        raise OSError("again") if ctx.attempt == 1 else Permanent("no")

    try:
        drained(app, saga, id="r")
        own.info("after")
    finally:
        caplog.handler.removeFilter(context)

    records = [each for each in caplog.records if each.name == "shop" or "failed" in each.message]
    assert [(each.name, each.run_id, each.step, each.attempt) for each in records] == [
        ("shop", "r", "first", 1),
        *((name, "r", "second", attempt) for attempt in (1, 2) for name in ("shop", "orchestrator")),
        ("shop", None, None, None),
    ]
