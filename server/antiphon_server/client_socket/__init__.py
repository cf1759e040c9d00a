"""The caller's end of a socket. Internal: the public client and the tools are built on it."""
