"""A real MCP server on standard input and output: `python mcp_server.py EFFECTS_FILE`.

It appends a line to the file for each call of a tool.
"""

import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("weather", log_level="CRITICAL")


@server.tool()
def forecast(city: str) -> str:
    """Tells the weather in a city."""
    with Path(sys.argv[1]).open("a") as effects:
        print("forecast", city, file=effects)
    if city == "Atlantis":
        raise ToolError("there is no such city")
    return f"sunny in {city}"


if __name__ == "__main__":
    server.run()
