"""Kokoro-82M: a more natural voice than Piper, in one process that all workers share."""

DEFAULT_MODEL = "onnx-community/Kokoro-82M-v1.0-ONNX"
RATE_HZ = 24_000
