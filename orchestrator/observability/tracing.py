"""This module finds out whether tracing is on, and sets up span exporters for the command line.

Tracing is on in a process that has set an OpenTelemetry provider. Other processes never import OpenTelemetry.
"""

import os
import sys
from typing import TYPE_CHECKING, Any

from orchestrator.errors import InvalidInput, missing_extra

if TYPE_CHECKING:
    from orchestrator.observability.spans import Spans

_UNSET = "ProxyTracerProvider", "NoOpTracerProvider"
_ENDPOINTS = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
_PROTOCOLS = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def spans() -> "Spans | None":
    """Returns the object that creates spans, or None if tracing is off."""
    # Use `getattr`, because another thread may be halfway through importing the module.
    get_provider = getattr(sys.modules.get("opentelemetry.trace"), "get_tracer_provider", None)
    if get_provider is None or type(provider := get_provider()).__name__ in _UNSET:
        return None
    from orchestrator.observability.spans import spans_of

    return spans_of(provider)


def export_as_configured() -> None:
    """Exports spans as the standard `OTEL_` variables ask, unless the user has already set a provider.

    The SDK reads those variables itself, except for the ones that choose the exporters.
    """
    if spans() is not None or not (names := _exporter_names()):
        return
    try:
        from opentelemetry import trace
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise missing_extra("Sending spans", "opentelemetry-sdk", "otel") from None
    try:
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "saga-orchestrator"}))
        provider = TracerProvider(resource=resource)
        for exporter in list(map(_exporter, names)):
            provider.add_span_processor(BatchSpanProcessor(exporter))
    except InvalidInput:
        raise
    except Exception as error:
        raise InvalidInput(f"No spans are sent, because an OTEL_ variable is wrong: {error}") from None
    trace.set_tracer_provider(provider)


def _exporter_names() -> list[str]:
    """Returns the entry point names of the exporters that the environment asks for."""
    default = "otlp" if any(map(_setting, _ENDPOINTS)) else "none"
    names = [name.strip() for name in (_setting("OTEL_TRACES_EXPORTER") or default).split(",")]
    if "none" in names or _setting("OTEL_SDK_DISABLED") == "true":
        return []
    protocol = next(filter(None, map(_setting, _PROTOCOLS)), "http/protobuf")
    if "otlp" in names and protocol not in _OTLP:
        raise InvalidInput(
            f"No spans are sent: the OTLP protocol must be {' or '.join(_OTLP)}, not {protocol!r}."
        )
    return list(dict.fromkeys(_OTLP[protocol] if name == "otlp" else name for name in names if name))


def _exporter(name: str) -> Any:
    from importlib.metadata import entry_points

    for found in entry_points(group="opentelemetry_traces_exporter", name=name):
        # Standard output is reserved for the command's own result.
        return found.load()(out=sys.stderr) if name == "console" else found.load()()
    advice = "Check OTEL_TRACES_EXPORTER, or install the package that has it."
    if name in _OTLP.values():
        advice = f"Run: pip install opentelemetry-exporter-{name.replace('_', '-')}"
    raise InvalidInput(f"No spans are sent: the exporter {name!r} is not installed. {advice}")


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
