"""This package serves the HTTP API, the console and MCP as one ASGI app. It needs the `server` extra."""

from importlib.util import find_spec

from orchestrator.errors import missing_extra

for _package in ("fastapi", "prometheus_client"):
    if find_spec(_package) is None:
        raise missing_extra("The server", _package, "server")

from orchestrator.http.application import create_app  # noqa: E402

__all__ = ["create_app"]
