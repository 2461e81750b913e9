"""This package is the facade over the engine: `Orchestrator`, `Run`, `Claim` and their helpers.

The command line, the HTTP API, the web console and the MCP server all reach the engine through it.
"""
