"""This package is an MCP server that lets a language model work on sagas. It needs the `mcp` extra."""

from importlib.util import find_spec

from orchestrator.errors import missing_extra

if find_spec("mcp") is None:
    raise missing_extra("The MCP server", "mcp", "mcp")

from orchestrator.mcp.server import create_server

__all__ = ["create_server"]
