"""Piper on onnxruntime: the voice for any CPU."""
