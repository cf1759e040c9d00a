"""PCM, audio files, voice detection, and audio as tokens."""
