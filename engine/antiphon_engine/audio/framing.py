"""How audio maps to tokens of listening context: Voxtral's geometry.

Imports nothing heavy, so that the command line can check `--max-model-len` at once.
"""

from dataclasses import dataclass

TOKEN_MS = 80
TOKEN_SAMPLES = 1280
LOOK_BACK_SAMPLES = 840
LOOK_AHEAD_SAMPLES = 40
LEFT_PAD_TOKENS = 32
# The flush goes on this far past the delay, to spell out the last word.
LONGEST_WORD_TOKENS = 10
_MIN_SPEECH_TOKENS = 15
# What passes for silence may be a soft ending, so most of the last word's room always stays.
_MOST_QUIET_TOKENS = 2


@dataclass(frozen=True, slots=True)
class Framing:
    """What depends on the delay by which the model's words trail the audio."""

    delay_tokens: int
    quiet_tokens: int = 0
    """Known silence at the audio's end, which has already served as the start of the flush."""

    @classmethod
    def with_delay(cls, delay_ms: float) -> "Framing":
        return cls(int(delay_ms) // TOKEN_MS)

    def after_silence(self, samples: int) -> "Framing":
        return Framing(self.delay_tokens, min(samples // TOKEN_SAMPLES, _MOST_QUIET_TOKENS))

    @property
    def delay_ms(self) -> int:
        return self.delay_tokens * TOKEN_MS

    @property
    def prompt_tokens(self) -> int:
        return 1 + LEFT_PAD_TOKENS + self.delay_tokens

    @property
    def flush_tokens(self) -> int:
        return self.delay_tokens + 1 + LONGEST_WORD_TOKENS - self.quiet_tokens

    @property
    def overhead_tokens(self) -> int:
        """Context that holds no speech: the leading silence and the flush."""
        return LEFT_PAD_TOKENS + self.flush_tokens

    @property
    def min_model_len(self) -> int:
        return self.overhead_tokens + _MIN_SPEECH_TOKENS

    def max_segment_samples(self, max_model_len: int) -> int:
        """The most audio that one request holds with room left for its flush."""
        return (max_model_len - self.overhead_tokens) * TOKEN_SAMPLES

    def model_len_for(self, segment_samples: int) -> int:
        return self.overhead_tokens + segment_samples // TOKEN_SAMPLES

    def steps_ready(self, samples: int) -> int:
        """Decode steps that can run on this much audio, before any flush."""
        return max(0, (samples - LOOK_AHEAD_SAMPLES) // TOKEN_SAMPLES - self.delay_tokens)

    def total_steps(self, samples: int) -> int:
        """Decode steps in a whole request, flush included."""
        return self.steps_ready(samples + self.flush_tokens * TOKEN_SAMPLES) if samples else 0

    def samples_heard(self, steps: int) -> int:
        return (steps + self.delay_tokens) * TOKEN_SAMPLES + LOOK_AHEAD_SAMPLES


VOXTRAL_DEFAULT_FRAMING = Framing.with_delay(480)
MIN_MODEL_LEN = VOXTRAL_DEFAULT_FRAMING.min_model_len
