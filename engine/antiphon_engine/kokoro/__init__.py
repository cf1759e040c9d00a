"""Kokoro-82M: a more natural voice than Piper, in one process that all workers share."""

DEFAULT_MODEL = "onnx-community/Kokoro-82M-v1.0-ONNX"
# The torch network finds its weights by this export's node names.
DEFAULT_REVISION = "1939ad2a8e416c0acfeecc08a694d14ef25f2231"
RATE_HZ = 24_000
