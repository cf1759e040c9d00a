"""Runs sessions on an engine, and admits, watches and drains them."""
