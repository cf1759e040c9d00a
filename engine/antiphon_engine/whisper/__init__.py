"""Whisper on onnxruntime: the recogniser for any CPU."""
