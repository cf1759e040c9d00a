"""Metrics, traces and usage, which watch a session's events."""
