"""One turn's place in the model: its audio, its tokens, and how far each stage has come."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from antiphon_engine.voxtral.decode.stream_audio import StreamAudio


@dataclass(slots=True, eq=False)
class Stream:
    """The decoder at a position takes that position's audio and token, and gives the next token.

    The audio of a flush or a backlog is known in advance. So a pass feeds guesses for the tokens
    that it does not know, and keeps its outputs up to the first that differs from its guess. All
    that it keeps had the right inputs, as single steps would have.
    """

    stream_id: int
    audio: StreamAudio
    tokens: list[int]
    """The prompt, and then one for each step."""
    slot: int
    """Its row in the block tables and in the store of encoded audio."""
    age: int
    """Counts up as streams open."""
    is_background: bool = False
    is_trial: bool = False
    """Its flush began before its pause was certain, and will be taken back."""
    encoded: int = 0
    decoded: int = 0
    """Like `encoded`, a count of the positions whose KV is right."""
    guesses: list[int] = field(default_factory=list)
    """What followed `tokens` in a flush that was taken back. Beyond them, the guess is a pad."""

    @property
    def owed_tokens(self) -> int:
        """How many more its audio allows."""
        return self.audio.ready_tokens + 1 - len(self.tokens)

    def inputs(self, count: int, pad: int) -> list[int]:
        """The tokens of the next positions to decode, with guesses for those not yet known."""
        known = self.tokens[self.decoded : self.decoded + count]
        return (known + self.guesses + [pad] * count)[:count]

    def accept(self, outputs: Sequence[int], pad: int) -> None:
        """Keep the outputs for `inputs` up to the first wrong guess, or to a rewind since then."""
        for token in outputs[: self.encoded - self.decoded]:
            self.decoded += 1
            if self.decoded == len(self.tokens):
                self.tokens.append(token)
                if token != (self.guesses.pop(0) if self.guesses else pad):
                    self.guesses.clear()
                    return

    def take_back_flush(self) -> None:
        """Forget the positions that heard the flush's silence, as real audio now follows."""
        heard = self.audio.heard_tokens
        self.audio.flushing = self.is_trial = False
        self.encoded, self.decoded = min(self.encoded, heard), min(self.decoded, heard)
        kept = max(heard + 1, self.audio.framing.prompt_tokens)
        self.guesses[:0] = self.tokens[kept:]
        del self.tokens[kept:]


class Span(NamedTuple):
    """The positions of one stream that one stage computes in a pass."""

    stream: Stream
    start: int
    rows: int
