"""The decoder over a toy model with a real paged cache, and no torch.

A token is a checksum of all that its position sees through the block tables, or often a pad. So a
wrong guess that is kept, or a block that is stale, shared or freed early, changes the tokens.
"""

import math
import zlib

from antiphon_engine.audio.framing import VOXTRAL_DEFAULT_FRAMING as FRAMING
from antiphon_engine.voxtral.decode.blocks import BlockPool, CacheGroup
from antiphon_engine.voxtral.decode.decoder import Decoder, Vocabulary
from antiphon_engine.voxtral.decode.scheduler import CHEAP_ROWS, Scheduler, longest_span
from antiphon_engine.voxtral.decode.stream_audio import StreamAudio

PAD = 0
PIECES = [b"", *(b" w%d" % number for number in range(1, 1000))]
PROMPT = [PAD] * FRAMING.prompt_tokens
ENCODER, DECODER = CacheGroup(16, 40), CacheGroup(32, 70)


def checksum(values):
    return zlib.crc32(repr(values).encode())


def token_of(seen):
    number = checksum(seen)
    return PAD if number % 3 else number % len(PIECES)


def single_steps(pcm):
    """The text of that audio, a position at a time, with no cache to go wrong."""
    audio = StreamAudio(FRAMING)
    audio.append(pcm)
    audio.flushing = True
    tokens, heard, read = list(PROMPT), [], []
    for position in range(audio.ready_tokens):
        heard.append(zlib.crc32(audio.window(position)))
        read.append((checksum(heard[-ENCODER.window_tokens :]), tokens[position]))
        if position + 1 == len(tokens):
            tokens.append(token_of(read[-DECODER.window_tokens :]))
    return b"".join(PIECES[token] for token in tokens)


class ToyVoxtral:
    """A `PassRunner` with its decoder. With a `script`, each stream's tokens are those instead."""

    def __init__(self, script=None, vocabulary=None, *, blocks=9999, slots=8, max_model_len=256):
        self.pool = BlockPool([ENCODER, DECODER], blocks, slots + 1, max_model_len)
        self.passes, self.now_s = [], 0.0
        self._script, self._blocks, self._encoded = script, {}, {}
        scheduler = Scheduler(self.pool, PROMPT, FRAMING, slots + CHEAP_ROWS)
        vocabulary = vocabulary or Vocabulary(PROMPT, PIECES, -1, PAD)
        self.decoder = Decoder(scheduler, self, vocabulary, {"slots": slots, "delay_ms": 480})
        self.passes.clear()

    def start(self, planned):
        self.passes.append(planned)
        for source, target in planned.copies:
            self._blocks[target] = dict(self._blocks[source])
        for stream, start, rows in planned.encode:
            for position in range(start, start + rows):
                seen = self._attend(0, stream, position, zlib.crc32(stream.audio.window(position)))
                self._encoded[stream.slot, position % longest_span(FRAMING)] = checksum(seen)
        self._outputs = [
            self._decode(stream, position, token)
            for stream, start, rows in planned.decode
            for position, token in enumerate(stream.inputs(rows, PAD), start)
        ]

    def outputs(self):
        return self._outputs

    def run(self):
        """Do all that is due by `now_s`, and give the messages."""
        news = self.decoder.report(self.now_s)
        while self.decoder.wait_s(self.now_s) <= 0:
            self.run_pass()
            news += self.decoder.report(self.now_s)
        return news

    def run_pass(self):
        self.decoder.step(self.now_s)
        self.decoder.step(self.now_s)

    def finish(self):
        """Likewise, as time passes, until there is nothing left to do."""
        news = self.run()
        while (wait_s := self.decoder.wait_s(self.now_s)) < math.inf:
            self.now_s += wait_s + 1e-9
            self.decoder.step(self.now_s)
            news += self.run()
        return news

    def _decode(self, stream, position, token):
        encoded = self._encoded[stream.slot, position % longest_span(FRAMING)]
        seen = self._attend(1, stream, position, (encoded, token))
        step = position + 1 - len(PROMPT)
        return self._script[step] if self._script and step >= 0 else token_of(seen)

    def _attend(self, group, stream, position, value):
        size, window = (ENCODER, DECODER)[group]
        table = self.pool.tables[group][stream.slot].tolist()
        self._blocks.setdefault(table[position // size], {})[position % size] = value
        first = max(0, position + 1 - window)
        return [self._blocks[table[at // size]][at % size] for at in range(first, position + 1)]
