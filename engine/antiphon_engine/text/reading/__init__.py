"""Turns a reply's written text into what a voice should say. See docs/speaking.md."""
