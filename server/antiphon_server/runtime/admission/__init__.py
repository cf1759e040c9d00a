"""Decides whether the server has room for more work."""
