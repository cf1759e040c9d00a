"""The size of the model's context. vLLM-Omni reports neither its growth nor its loss."""

from antiphon_engine.contract.engine import Usage
from antiphon_engine.contract.errors import ContextLengthExceeded
from antiphon_engine.minicpm.units import Unit

MIN_MODEL_LEN = 1024
UNIT_TOKENS = 13
# By the number of images. The first of a pair is cut into as many as three.
IMAGE_TOKENS = (0, 66, 264)
VOICE_SAMPLES_PER_TOKEN = 1600
_TEMPLATE_TOKENS = 56
_SPEAK_MARK_TOKENS = 2
# The window is checked before a unit is answered, and an answer takes up to 20 tokens.
_HEADROOM_TOKENS = 64


def estimate_tokens(text: str) -> int:
    """Roughly how many tokens a text has.

    Errs high: the tokenizer is upstream, and English takes about four bytes a token.
    """
    return -(-len(text.encode(errors="replace")) // 3)


class ContextWindow:
    """Follows the sliding window that vLLM-Omni is asked to keep."""

    def __init__(self, max_model_len: int, instructions: str, voice_samples: int) -> None:
        self.high_tokens = max_model_len - _HEADROOM_TOKENS
        self.low_tokens = self.high_tokens * 3 // 4
        self.tokens = (
            _TEMPLATE_TOKENS
            + estimate_tokens(instructions)
            + voice_samples // VOICE_SAMPLES_PER_TOKEN
        )
        # The window never drops this opening, so a unit must fit beside it.
        if self.tokens + UNIT_TOKENS + IMAGE_TOKENS[-1] > self.low_tokens:
            raise ContextLengthExceeded(self.tokens, max_model_len)
        self.slides = 0
        self.usage = Usage()
        """Of the latest reply."""
        self._unspoken_units = 0.0

    def add_unit(self, unit: Unit) -> None:
        self._unspoken_units += 1
        self._add(UNIT_TOKENS + IMAGE_TOKENS[len(unit.images)])

    def begin_reply(self) -> None:
        self._unspoken_units = 1
        self.usage = Usage(input_tokens=self.tokens)

    def add_speech(self, text: str, duration_s: float) -> None:
        said_tokens = _SPEAK_MARK_TOKENS + estimate_tokens(text)
        self.usage = Usage(self.usage.input_tokens, self.usage.output_tokens + said_tokens)
        # Speech beyond the units that were sent came from silent units that upstream supplied.
        supplied_units = max(0.0, duration_s - self._unspoken_units)
        self._unspoken_units += supplied_units - duration_s
        self._add(said_tokens + round(supplied_units * UNIT_TOKENS))

    def _add(self, tokens: int) -> None:
        self.tokens += tokens
        if self.tokens > self.high_tokens:
            self.tokens = self.low_tokens
            self.slides += 1
