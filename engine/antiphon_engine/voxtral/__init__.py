"""Voxtral Realtime on vLLM: in a process of our own (`built_in`) or a stock server (`served`)."""

DEFAULT_MODEL = "mistralai/Voxtral-Mini-4B-Realtime-2602"
WEIGHTS_FILE = "consolidated.safetensors"
# 78 s of speech a request. Longer turns roll over, and a longer limit costs sessions.
DEFAULT_MAX_MODEL_LEN = 1024
TESTED_VLLM_VERSIONS = ("0.32.0",)
