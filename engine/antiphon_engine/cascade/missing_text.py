"""Recovery for a recogniser that hears speech and writes nothing, as Voxtral can for minutes.

The speech is given again to a fresh request. Places here are samples from the start of the turn.
"""

import numpy as np

from antiphon_engine.audio.framing import TOKEN_SAMPLES
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ
from antiphon_engine.audio.vad import FRAME_SAMPLES, VadStream, VoiceDetector
from antiphon_engine.cascade.cutting import quietest_place
from antiphon_engine.cascade.kept_input import KeptInput
from antiphon_engine.contract.details import Gap
from antiphon_engine.contract.errors import BackendError

# Seconds of speech with no text. A fresh request is cheap, and once one has flushed no word is
# still to come. The turn fails only if the fresh request stays blank for much longer.
_RESTART_S = 3
_RESTART_AFTER_FLUSH_S = 1
_FAILURE_S = 7
_MAX_KEPT_SAMPLES = 60 * LISTEN_RATE_HZ
# A model times a word's end to one token, and late rather than early.
_WORD_END_EARLIER_SAMPLES, _WORD_END_LATER_SAMPLES = 1920, 640

RESTART_LEAD_IN = np.zeros(TOKEN_SAMPLES // 2, np.int16)
"""Greedy decoding goes blank again on the same frames. Half a token of silence shifts them all."""

# Speech is counted in half seconds, so that the gaps between words count too.
_SLICE_SAMPLES = 16 * FRAME_SAMPLES
_SPEECH_FRAMES_PER_SLICE = 4
_SPEECH_PROBABILITY = 0.5
_INAUDIBLE_PEAK = 32


class MissingText(BackendError):
    def __init__(self) -> None:
        message = f"The recogniser, even restarted, gave no text for {_FAILURE_S} s of speech."
        super().__init__("transcription_blank", message)


class MissingTextWatch:
    """Notices when the recogniser gives no text for speech.

    With a `lag_samples` of None, the recogniser accounts for all speech and is not watched.
    """

    def __init__(self, detector: VoiceDetector, kept: KeptInput, lag_samples: int | None) -> None:
        self.has_restarted = False
        """And no text has come since."""
        self.gaps: list[Gap] = []
        """Speech that a restart did not recover, though too little to fail the turn."""
        self._kept = kept
        self._lag_s = None if lag_samples is None else lag_samples / LISTEN_RATE_HZ
        self._speech = _SpeechCounter(detector, kept)
        self._text_end_samples = 0
        self._text_end_is_exact = False

    def note_text(self, end_samples: int, *, is_exact: bool) -> None:
        self._note_gap(_RESTART_S + (self._lag_s or 0), end_samples)
        self.has_restarted = False
        self._text_end_samples, self._text_end_is_exact = end_samples, is_exact
        self._speech.count_from(end_samples)

    def note_end(self) -> None:
        self._note_gap(_RESTART_AFTER_FLUSH_S, self._kept.end_samples)

    async def check(self, until_samples: int, *, is_flushed: bool, is_cut: bool) -> None:
        """Check for speech that has had no text. Raises `MissingText`."""
        if self._lag_s is None:
            return
        limit_s: float = _RESTART_AFTER_FLUSH_S if is_flushed else _RESTART_S
        if self.has_restarted:
            limit_s = _FAILURE_S
        if not is_flushed:
            limit_s += self._lag_s
        # The count also decides what audio a rollover keeps, and what counts as a gap.
        must_count = (is_flushed and is_cut) or self.has_restarted
        is_due = must_count or self._speech.may_reach(limit_s, until_samples)
        if is_due and await self._speech.reaches(limit_s, until_samples):
            raise MissingText

    def forget_answered(self) -> None:
        """Keep only speech that has had no text, with a little of what led up to it."""
        end_samples, start = self._kept.end_samples, self._speech.speech_start
        if start is not None and end_samples - start > _MAX_KEPT_SAMPLES:
            self._speech.count_from(start := end_samples)
        self._kept.forget_before((end_samples if start is None else start) - 3 * _SLICE_SAMPLES)

    def plan_restart(self, request_start_samples: int) -> int | None:
        """Where a fresh request begins, leaving out the context that the model went blank in.

        None if the request must be replayed whole, since the end of its text is not known.
        """
        self.has_restarted = True
        text_end = self._text_end_samples
        lead_in = (self._speech.speech_start or 0) - _SLICE_SAMPLES
        if text_end > request_start_samples and not self._text_end_is_exact:
            self._speech.count_from(text_end)
            return None
        if lead_in <= text_end and self._text_end_is_exact:
            first = max(0, text_end - _WORD_END_EARLIER_SAMPLES)
            around = self._kept.between(first, text_end + _WORD_END_LATER_SAMPLES)
            return first + quietest_place(around)
        return max(lead_in, text_end)

    def count_from(self, at_samples: int) -> None:
        self._speech.count_from(at_samples)

    def _note_gap(self, least_s: float, end_samples: int) -> None:
        speech = self._speech
        if self.has_restarted and speech.speech_samples >= least_s * LISTEN_RATE_HZ:
            start_samples = max(0, speech.speech_start or 0)
            self.gaps.append(Gap(start_samples / LISTEN_RATE_HZ, end_samples / LISTEN_RATE_HZ))


class _SpeechCounter:
    """Counts the speech since the last text. It costs nothing until a stretch has no text."""

    def __init__(self, detector: VoiceDetector, kept: KeptInput) -> None:
        self._detector = detector
        self._kept = kept
        self.count_from(0)

    def count_from(self, at_samples: int) -> None:
        self.speech_samples = 0
        self.speech_start: int | None = None
        self._scored_to = at_samples
        self._stream: VadStream | None = None

    def may_reach(self, limit_s: float, until_samples: int) -> bool:
        unscored = until_samples - self._scored_to
        return self.speech_samples + unscored >= limit_s * LISTEN_RATE_HZ

    async def reaches(self, limit_s: float, until_samples: int) -> bool:
        """Whether there is that much speech up to `until_samples`."""
        self._stream = self._stream or VadStream()
        audio = self._kept.between(self._scored_to, until_samples)
        for start in range(0, len(audio) - _SLICE_SAMPLES + 1, _SLICE_SAMPLES):
            if self.speech_samples >= limit_s * LISTEN_RATE_HZ:
                break
            piece = audio[start : start + _SLICE_SAMPLES]
            if piece.max() > _INAUDIBLE_PEAK:
                scores = await self._detector.score(self._stream, piece)
                if (
                    sum(score >= _SPEECH_PROBABILITY for score in scores)
                    >= _SPEECH_FRAMES_PER_SLICE
                ):
                    if not self.speech_samples:
                        self.speech_start = self._scored_to
                    self.speech_samples += _SLICE_SAMPLES
            self._scored_to += _SLICE_SAMPLES
        return self.speech_samples >= limit_s * LISTEN_RATE_HZ
