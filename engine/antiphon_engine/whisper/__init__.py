"""Whisper on CTranslate2: the recogniser for any CPU."""
