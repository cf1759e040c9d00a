"""How audio maps to tokens of listening context: Voxtral's geometry, shared by `local` and `sim`.

Imports nothing, so that the command line can check `--max-model-len` at once.
"""

TOKEN_SAMPLES = 1280
LOOK_BACK_SAMPLES = 840
LOOK_AHEAD_SAMPLES = 40
LEFT_PAD_TOKENS = 32
DELAY_TOKENS = 6
PROMPT_TOKENS = 1 + LEFT_PAD_TOKENS + DELAY_TOKENS
FLUSH_TOKENS = DELAY_TOKENS + 1 + 10

# Context that holds no speech: the leading silence and the flush.
OVERHEAD_TOKENS = LEFT_PAD_TOKENS + FLUSH_TOKENS
# Leaves 1.2 s of speech for each request.
MIN_MODEL_LEN = 64


def max_segment_samples(max_model_len: int) -> int:
    """The most audio that one request holds with room left for its flush."""
    return (max_model_len - OVERHEAD_TOKENS) * TOKEN_SAMPLES


def steps_ready(samples: int) -> int:
    """Decode steps that can run on this much audio, before any flush."""
    return max(0, (samples - LOOK_AHEAD_SAMPLES) // TOKEN_SAMPLES - DELAY_TOKENS)


def total_steps(samples: int) -> int:
    """Decode steps in a whole request, flush included."""
    return steps_ready(samples + FLUSH_TOKENS * TOKEN_SAMPLES) if samples else 0
