"""The reply's side of a session: responses and their playback."""
