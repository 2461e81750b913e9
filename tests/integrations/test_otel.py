"""The commands obey OpenTelemetry's standard variables."""

import gzip
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.helpers import write
from tests.servers.base import HOST

APP = """
    from orchestrator import Saga
    saga = Saga("saga")
    saga.step(lambda ctx: 1, name="one")
"""


@pytest.fixture
def run(cli):
    """Runs a saga with these variables and a collector's address. Gives the result and what was collected."""
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            body = gzip.decompress(body) if self.headers["content-encoding"] else body
            [spans] = ExportTraceServiceRequest.FromString(body).resource_spans
            resource = {each.key: each.value.string_value for each in spans.resource.attributes}
            received.append((self.path, self.headers, resource))
            self.send_response(200)
            self.end_headers()

    def run(**variables):
        address = f"http://{HOST}:{server.server_port}"
        variables = {"EXPORTER_OTLP_ENDPOINT": "{}"} | variables
        env = os.environ | {f"OTEL_{name}": value.format(address) for name, value in variables.items()}
        result = cli("run", write("shop.py", APP), "saga", "--json", env=env)
        assert result.json()["status"] == "completed"
        return result, received

    with ThreadingHTTPServer((HOST, 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield run
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("TRACES_EXPORTER", "none", ""),
        ("SDK_DISABLED", "TRUE", ""),
        ("TRACES_SAMPLER", "always_off", ""),
        ("TRACES_EXPORTER", "console", '"name": "step one"'),
        ("TRACES_EXPORTER", "otlp,zipkn", "'zipkn' is not installed"),
        ("EXPORTER_OTLP_PROTOCOL", "grpc", "pip install opentelemetry-exporter-otlp-proto-grpc"),
        ("EXPORTER_OTLP_TRACES_PROTOCOL", "http/json", "must be http/protobuf or grpc"),
        ("BSP_MAX_QUEUE_SIZE", "-1", "max_queue_size"),
    ],
)
def test_nothing_goes_to_the_endpoint_against_a_setting(run, name, value, said):
    result, received = run(**{name: value})

    assert (received, said in result.err, "Traceback" in result.err) == ([], True, False)


def test_by_default_spans_go_over_http_under_our_name(run):
    _, [(path, _, resource), *_] = run(TRACES_EXPORTER="", RESOURCE_ATTRIBUTES="peer.service.name=other")

    assert (path, resource["service.name"]) == ("/v1/traces", "saga-orchestrator")


def test_the_settings_for_traces_win_and_shape_the_request(run):
    result, [(path, headers, resource), *_] = run(
        TRACES_EXPORTER="otlp, console",
        EXPORTER_OTLP_PROTOCOL="grpc",
        EXPORTER_OTLP_TRACES_PROTOCOL="http/protobuf",
        EXPORTER_OTLP_TRACES_ENDPOINT="{}/own",
        EXPORTER_OTLP_HEADERS="x-team=shop",
        EXPORTER_OTLP_COMPRESSION="gzip",
        SERVICE_NAME="checkout",
        RESOURCE_ATTRIBUTES="region=north",
    )

    assert (path, headers["x-team"], headers["content-encoding"]) == ("/own", "shop", "gzip")
    assert (resource["service.name"], resource["region"]) == ("checkout", "north")
    assert '"name": "step one"' in result.err
