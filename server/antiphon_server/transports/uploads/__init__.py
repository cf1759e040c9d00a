"""Transcribing a whole file: its form, its audio, and the session that it is played into."""
