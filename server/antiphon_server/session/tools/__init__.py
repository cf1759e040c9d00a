"""Tools that the server runs: those of MCP servers, and those that end or transfer a call."""
