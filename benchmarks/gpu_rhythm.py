"""Gives a Voxtral with random weights the real model's rhythm of pads, markers and words.

A flush is short because most real tokens are pads, and random weights never give one. So the model
runs as usual, and its outputs are then replaced by tokens that follow the audio's loudness. The
patterns are those of a public dump of the real model's tokens for one French clip.
"""

import json
import re
import time
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from antiphon_engine.audio.framing import LEFT_PAD_TOKENS, TOKEN_SAMPLES

# A dot is a pad, a bar is a word marker, and the rest are words, their later pieces and full stops.
RUNNING, ENDING = "|w....|wp..|ww......", "|wp!"
# Each byte says whether a token's time was loud. So much quiet ends a sentence.
_SENTENCE_END = b"\1\0\0\0\0"
_LOUD_SHARE_OF_PEAK = 0.05
_QUIETEST_PEAK = 1000
_SAMPLE_STRIDE = 16


class _Loudness:
    """Of one stream, for each token's time."""

    def __init__(self):
        self._heard, self._peak = bytearray(), _QUIETEST_PEAK

    def until(self, audio, end):
        """What a flush hears is not kept, as the flush may be taken back."""
        while len(self._heard) < min(end, audio.heard_tokens - LEFT_PAD_TOKENS):
            level = self._level(audio, len(self._heard))
            self._peak = max(self._peak, level)
            self._heard.append(level > _LOUD_SHARE_OF_PEAK * self._peak)
        if (heard := len(self._heard)) >= end:
            return self._heard
        is_loud = self._level(audio, heard) > _LOUD_SHARE_OF_PEAK * self._peak
        return (self._heard + bytes([is_loud])).ljust(end, b"\0")

    def _level(self, audio, frame):
        samples = memoryview(audio.window(LEFT_PAD_TOKENS + frame)).cast("h")
        return max(samples[-TOKEN_SAMPLES::_SAMPLE_STRIDE])


def sign_at(step, loud):
    """A marker at a step means that its words ended in that token's time."""
    first = max(0, step + 1 - len(ENDING))
    if (end := loud.find(_SENTENCE_END, first, step + len(_SENTENCE_END))) >= 0:
        return ENDING[step - end]
    is_in_speech = 1 in loud[first : step + 1] and 1 in loud[step : step + len(ENDING)]
    return RUNNING[step % len(RUNNING)] if is_in_speech else "."


@dataclass(slots=True)
class _Flush:
    samples: int
    is_trial: bool
    began_s: float
    trial_passes: int
    passes: int = 0


class Rhythm:
    """A `PassRunner` round another. It writes a line of JSON to `log` for each flush."""

    def __init__(self, runner, vocabulary, log):
        self._runner, self._log = runner, log
        self._pad, self._first_step = vocabulary.pad_token, len(vocabulary.prompt) - 1
        pieces = vocabulary.pieces[:2048]
        self._tokens = {
            ".": [self._pad],
            "|": [self._pad + 1],
            "w": [n for n, piece in enumerate(pieces) if re.fullmatch(rb" [a-z]{3,}", piece)],
            "p": [pieces.index(b"s")],
            "!": [pieces.index(b".")],
        }
        self._loudness, self._flushes = WeakKeyDictionary(), WeakKeyDictionary()

    def start(self, planned):
        """The tokens are made while the GPU works, since the real model's cost the host nothing."""
        self._started_s, self._finishing = time.monotonic(), []
        self._runner.start(planned)
        self._outputs = [token for span in planned.decode for token in self._tokens_of(*span)]

    def outputs(self):
        if self._runner.outputs() is None:
            return None
        for flush in self._finishing:
            took_ms = round(1000 * (time.monotonic() - flush.began_s), 1)
            row = {"passes": flush.passes, "trial_passes": flush.trial_passes, "ms": took_ms}
            print(json.dumps(row), file=self._log, flush=True)
        return self._outputs

    def _tokens_of(self, stream, start, rows):
        audio, first_step = stream.audio, start - self._first_step
        loudness = self._loudness.get(audio) or self._loudness.setdefault(audio, _Loudness())
        loud = loudness.until(audio, first_step + rows + len(_SENTENCE_END))
        tokens = []
        for step in range(first_step, first_step + rows):
            choices = self._tokens[sign_at(step, loud) if step >= 0 else "."]
            tokens.append(choices[step % len(choices)])
        if audio.flushing:
            self._count_pass(stream, start, tokens)
        return tokens

    def _count_pass(self, stream, start, tokens):
        audio, flush = stream.audio, self._flushes.get(stream.audio)
        if flush is None or (flush.samples, flush.is_trial) != (audio.samples, stream.is_trial):
            trial_passes = flush.passes if flush and flush.is_trial else 0
            flush = _Flush(audio.samples, stream.is_trial, self._started_s, trial_passes)
            self._flushes[audio] = flush
        flush.passes += 1
        known = max(0, len(stream.tokens) - 1 - start)
        is_right = tokens[known:-1] == stream.inputs(len(tokens), self._pad)[known + 1 :]
        if start + len(tokens) == audio.ready_tokens and is_right and not stream.is_trial:
            self._finishing.append(flush)
