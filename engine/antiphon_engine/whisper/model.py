"""One pass of Whisper over a clip. Everything here blocks."""

import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import ctranslate2
import numpy as np

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm
from antiphon_engine.contract.details import Word
from antiphon_engine.local.threads import Abandoned
from antiphon_engine.local.tokenizer import UNFINISHED_CHARACTER, Tokenizer
from antiphon_engine.whisper.doubts import has_number_or_repeat, without_repeated_tail
from antiphon_engine.whisper.features import HOP_SAMPLES, log_mel

FULL_WINDOW_SAMPLES = 30 * LISTEN_RATE_HZ
# Whisper was trained on 30 s windows. A shorter one costs far less, but below 10 s, or with
# no silence after the speech, the decoder loops.
PADDING_SAMPLES = 2 * LISTEN_RATE_HZ
_MIN_WINDOW_SAMPLES = 10 * LISTEN_RATE_HZ

_MAX_POSITIONS = 448
# Three beams cost a tenth more than one for a whole pass, and make fewer errors.
_BEAMS = 3
_MAX_PROMPT_TOKENS = 160
# A language is more than a guess at this probability, or after this many seconds.
_SURE_OF_LIKELY_LANGUAGE = (0.6, 3)
_SURE_OF_OTHER_LANGUAGE = (0.98, 6)
_LIKELY_LANGUAGE_WEIGHT = 30
_LEAST_TO_CHANGE_LANGUAGE_S = 1.5
# Whisper's own rule for noise, which a shortened window makes a little less sure of.
_NO_SPEECH_PROBABILITY = 0.5
_LOW_LOGPROB = -1.0
_ALIGNMENT_STEP_S = 2 * HOP_SAMPLES / LISTEN_RATE_HZ


@dataclass(frozen=True, slots=True)
class Clip:
    samples: Pcm
    language: str | None = None
    remembered_language: str | None = None
    prompt: str | None = None
    prefix: tuple[int, ...] = ()
    """Tokens that the caller has been shown, so the result must begin with them."""
    full_window: bool = False
    aligned: bool = False


@dataclass(frozen=True, slots=True)
class Hypothesis:
    tokens: tuple[int, ...]
    """Empty if the clip is noise."""
    language: str
    is_language_sure: bool
    avg_logprob: float
    no_speech_prob: float
    ran_on: bool
    """Past what anyone could say in the time."""
    pieces: tuple[Word, ...] = ()
    """Of an aligned clip: each token, or the few that make a character, and its time there."""

    @property
    def loops(self) -> bool:
        return self.ran_on or len(without_repeated_tail(self.tokens)) < len(self.tokens)


class WhisperModel:
    def __init__(
        self, folder: Path, tokenizer: Tokenizer, parallel_passes: int, threads_per_pass: int
    ) -> None:
        self._tokenizer = tokenizer
        self._model = ctranslate2.models.Whisper(
            str(folder), inter_threads=parallel_passes, intra_threads=threads_per_pass
        )
        self._end_id = tokenizer.control_ids["<|endoftext|>"]

    def transcribe(self, clip: Clip, unwanted: threading.Event, *, final: bool) -> Hypothesis:
        window = max(_MIN_WINDOW_SAMPLES, len(clip.samples) + PADDING_SAMPLES)
        window = FULL_WINDOW_SAMPLES if clip.full_window else min(window, FULL_WINDOW_SAMPLES)
        encoded = self._encode(clip.samples, window, unwanted)
        language, sure = self._language(clip, encoded)
        heard = self._decode(encoded, clip, language, sure)
        if final and window < FULL_WINDOW_SAMPLES and self._is_unsafe(heard):
            # The window that Whisper was trained on decides.
            encoded = self._encode(clip.samples, FULL_WINDOW_SAMPLES, unwanted)
            # It doubts that a lone word is speech more often, so it is not asked again.
            heard = self._decode(encoded, clip, language, sure, may_be_noise=False)
        if heard.ran_on:
            kept = max(len(clip.prefix), len(without_repeated_tail(heard.tokens)))
            heard = replace(heard, tokens=heard.tokens[:kept])
        return self._align(encoded, clip, heard) if clip.aligned and heard.tokens else heard

    def _is_unsafe(self, heard: Hypothesis) -> bool:
        """A number may also have been misheard as something else, with little confidence."""
        text = self._tokenizer.decode(heard.tokens)
        is_unsure = bool(text) and heard.avg_logprob < _LOW_LOGPROB
        return heard.loops or is_unsure or has_number_or_repeat(text)

    def _encode(self, samples: Pcm, window_samples: int, unwanted: threading.Event) -> Any:
        features = log_mel(samples, window_samples, self._model.n_mels)[np.newaxis]
        if not unwanted.is_set():
            encoded = self._model.encode(ctranslate2.StorageView.from_array(features))
            if not unwanted.is_set():
                return encoded
        raise Abandoned

    def _language(self, clip: Clip, encoded: Any) -> tuple[str, bool]:
        """The language to transcribe in, and whether it is more than a guess."""
        if not self._model.is_multilingual:
            return "en", True
        code = (clip.language or "").lower().replace("_", "-").partition("-")[0]
        if 2 <= len(code) <= 3 and f"<|{code}|>" in self._tokenizer.control_ids:
            return code, True
        odds = {token.strip("<|>"): p for token, p in self._model.detect_language(encoded)[0]}
        best, likely = max(odds, key=odds.__getitem__), clip.remembered_language or "en"
        # A short clip with an accent is often taken for the speaker's first language.
        is_likely = odds.get(likely, 0) * _LIKELY_LANGUAGE_WEIGHT >= odds[best]
        language = likely if is_likely else best
        sure_odds, sure_s = _SURE_OF_LIKELY_LANGUAGE if is_likely else _SURE_OF_OTHER_LANGUAGE
        sure = odds[language] >= sure_odds or len(clip.samples) >= sure_s * LISTEN_RATE_HZ
        # It takes more than a guess, or a word or two, to leave the session's language.
        if clip.remembered_language and not is_likely:
            sure = sure and len(clip.samples) >= _LEAST_TO_CHANGE_LANGUAGE_S * LISTEN_RATE_HZ
            return (best, True) if sure else (likely, False)
        return language, sure

    def _decode(
        self, encoded: Any, clip: Clip, language: str, sure: bool, *, may_be_noise: bool = True
    ) -> Hypothesis:
        start = self._start_tokens(clip.prompt, language)
        tokens_per_s = 8 if language == "en" else 24
        sayable = 16 + tokens_per_s * len(clip.samples) // LISTEN_RATE_HZ
        cap = min(max(sayable, len(clip.prefix) + 16), _MAX_POSITIONS - len(start))
        # CTranslate2 generates at most min(max_length / 2, max_length - start) tokens.
        [result] = self._model.generate(
            encoded,
            [[*start, *clip.prefix]],
            beam_size=_BEAMS,
            max_length=cap + max(cap, len(start) - 1),
            suppress_blank=not clip.prefix,
            return_scores=True,
            return_no_speech_prob=True,
        )
        generated = result.sequences_ids[0]
        words = tuple(token for token in generated[len(clip.prefix) :] if token < self._end_id)
        avg_logprob, no_speech_prob = result.scores[0], result.no_speech_prob
        is_noise = no_speech_prob >= _NO_SPEECH_PROBABILITY and avg_logprob < _LOW_LOGPROB
        tokens = () if is_noise and may_be_noise and not clip.prefix else clip.prefix + words
        ran_on = bool(tokens) and len(generated) >= cap
        return Hypothesis(tokens, language, sure, avg_logprob, no_speech_prob, ran_on)

    def _align(self, encoded: Any, clip: Clip, heard: Hypothesis) -> Hypothesis:
        # CTranslate2 adds the last start token itself.
        start = self._start_tokens(None, heard.language)[:-1]
        frames = len(clip.samples) // HOP_SAMPLES
        [result] = self._model.align(encoded, start, [list(heard.tokens)], frames)
        # The path gives each token its first step, and then the same for the end of the text.
        indices, steps = np.array(result.alignments).T
        edges_s = steps[np.diff(indices, prepend=-1) > 0] * _ALIGNMENT_STEP_S
        odds = result.text_token_probs
        pieces = tuple(
            Word(text, float(edges_s[first]), float(edges_s[end]), fmean(odds[first:end]))
            for text, first, end in self._characters(heard.tokens)
        )
        # Unlike the search's score, this covers the prefix too.
        avg_logprob = fmean(math.log(max(p, 1e-10)) for p in odds)
        return replace(heard, pieces=pieces, avg_logprob=avg_logprob)

    def _characters(self, tokens: tuple[int, ...]) -> Iterator[tuple[str, int, int]]:
        """The shortest runs of tokens that are whole characters: their text, start and end."""
        first = 0
        for end in range(1, len(tokens) + 1):
            text = self._tokenizer.decode(tokens[first:end])
            if not text.endswith(UNFINISHED_CHARACTER) or end == len(tokens):
                yield text, first, end
                first = end

    def _start_tokens(self, prompt: str | None, language: str) -> list[int]:
        ids = self._tokenizer.control_ids
        start = []
        if prompt and prompt.strip():
            tail = prompt.strip()[-_MAX_PROMPT_TOKENS * self._tokenizer.longest_token_chars :]
            earlier = self._tokenizer.encode(" " + self._tokenizer.as_plain_text(tail))
            start = [ids["<|startofprev|>"], *earlier[-_MAX_PROMPT_TOKENS:]]
        start.append(ids["<|startoftranscript|>"])
        if self._model.is_multilingual:
            start += [ids[f"<|{language}|>"], ids["<|transcribe|>"]]
        return [*start, ids["<|notimestamps|>"]]
