"""Text to speech: a session that says one text, and the audio files that it becomes."""
