"""Turns what a session did into files. All of it runs on the recording thread."""
