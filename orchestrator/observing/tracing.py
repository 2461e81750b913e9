"""Tracing is on in a process that has set an OpenTelemetry provider. In any other it costs one look."""

import os
import sys
from typing import TYPE_CHECKING

from orchestrator.errors import missing_extra

if TYPE_CHECKING:
    from orchestrator.observing.spans import Spans

_UNSET = "ProxyTracerProvider", "NoOpTracerProvider"
_ENDPOINTS = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"


def spans() -> "Spans | None":
    # Another thread may be halfway through importing it.
    get_provider = getattr(sys.modules.get("opentelemetry.trace"), "get_tracer_provider", None)
    if get_provider is None or type(provider := get_provider()).__name__ in _UNSET:
        return None
    from orchestrator.observing.spans import spans_of

    return spans_of(provider)


def export_as_configured() -> None:
    """For our commands: send spans where the standard variables say, unless the user has a provider."""
    if spans() is not None or not any(map(os.environ.get, _ENDPOINTS)):
        return
    try:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise missing_extra("Sending spans to an OTLP endpoint", "opentelemetry-sdk", "otel") from None
    is_named = os.environ.get("OTEL_SERVICE_NAME") or "service.name" in os.environ.get(
        "OTEL_RESOURCE_ATTRIBUTES", ""
    )
    provider = TracerProvider(
        resource=Resource.create({} if is_named else {"service.name": "saga-orchestrator"})
    )
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
