"""One request's audio, and which of it each token hears."""

from antiphon_engine.audio.framing import (
    LEFT_PAD_TOKENS,
    LOOK_AHEAD_SAMPLES,
    TOKEN_SAMPLES,
    Framing,
)

MEL_HOP_SAMPLES = 160
MEL_WINDOW_SAMPLES = 400
# A token's own eight mel frames, and the three before them that its convolutions reach.
MEL_FRAMES = 11
WINDOW_SAMPLES = (MEL_FRAMES - 1) * MEL_HOP_SAMPLES + MEL_WINDOW_SAMPLES
# The last token of the left padding looks ahead into real audio. Those before it hear none.
SILENT_TOKENS = LEFT_PAD_TOKENS - 1

_SAMPLE_BYTES = 2
_WINDOW_BYTES = WINDOW_SAMPLES * _SAMPLE_BYTES
_LEAD_SAMPLES = WINDOW_SAMPLES - TOKEN_SAMPLES


class StreamAudio:
    """The audio of one request.

    Made for one request and dropped with it, so no other turn's audio can be read.
    """

    def __init__(self, framing: Framing) -> None:
        self.framing = framing
        self._prompt_tokens = framing.prompt_tokens
        self._pcm = bytearray((_LEAD_SAMPLES + LEFT_PAD_TOKENS * TOKEN_SAMPLES) * _SAMPLE_BYTES)
        self.samples = 0
        self.flushing = False

    def append(self, pcm: bytes) -> None:
        self._pcm += pcm
        self.samples += len(pcm) // _SAMPLE_BYTES

    @property
    def heard_tokens(self) -> int:
        """How many positions have all of their audio."""
        return LEFT_PAD_TOKENS + (self.samples - LOOK_AHEAD_SAMPLES) // TOKEN_SAMPLES

    @property
    def ready_tokens(self) -> int:
        """How many positions may be computed."""
        return self.heard_tokens + (self.framing.flush_tokens if self.flushing else 0)

    def window(self, position: int) -> bytearray:
        """The samples behind the token at `position`. Past the end they are the flush's zeros."""
        start = position * TOKEN_SAMPLES
        # vLLM takes the prompt's spectrogram in one piece, and each later token's from a frame
        # of its own, on a grid that lies one look-ahead earlier. The same tokens need the same.
        if position < self._prompt_tokens:
            start += LOOK_AHEAD_SAMPLES
        start *= _SAMPLE_BYTES
        return self._pcm[start : start + _WINDOW_BYTES].ljust(_WINDOW_BYTES, b"\0")
