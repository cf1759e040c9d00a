"""The caller's side of a session: buffered audio, turns and their transcripts."""
