"""What the HTTP and MCP servers share: waiting without a thread or a connection each, and bounded views."""
