"""One pass of Whisper over a clip. Everything here blocks."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
from numpy.typing import NDArray

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm, to_float
from antiphon_engine.local.threads import Abandoned, threads_per_call
from antiphon_engine.local.tokenizer import Tokenizer

FULL_WINDOW_SAMPLES = 30 * LISTEN_RATE_HZ
# Whisper was trained on 30 s windows. A shorter one costs far less, but below 10 s, or with
# no silence after the speech, the decoder loops.
PADDING_SAMPLES = 2 * LISTEN_RATE_HZ
_MIN_WINDOW_SAMPLES = 10 * LISTEN_RATE_HZ

_FFT_SAMPLES = 400
_HOP_SAMPLES = 160
_MAX_POSITIONS = 448
# Three beams cost a tenth more than one for a whole pass, and make fewer errors.
_BEAMS = 3
_MAX_PROMPT_TOKENS = 160
# A language is more than a guess at this probability, or after this many seconds.
_SURE_OF_LIKELY_LANGUAGE = (0.6, 3)
_SURE_OF_OTHER_LANGUAGE = (0.98, 6)
_LIKELY_LANGUAGE_WEIGHT = 30
_MIN_REPEATED_TOKENS = 4


@dataclass(frozen=True, slots=True)
class Clip:
    samples: Pcm
    language: str | None = None
    likely_language: str = "en"
    prompt: str | None = None
    prefix: tuple[int, ...] = ()
    """Tokens that the caller has been shown, so the result must begin with them."""


@dataclass(frozen=True, slots=True)
class Hypothesis:
    tokens: tuple[int, ...]
    language: str
    doubtful: bool = False
    """It repeats itself, or its language is a guess."""


class WhisperModel:
    def __init__(self, folder: Path, tokenizer: Tokenizer, parallel_passes: int) -> None:
        self._tokenizer = tokenizer
        self._model = ctranslate2.models.Whisper(
            str(folder), inter_threads=parallel_passes, intra_threads=threads_per_call()
        )
        self._end_id = tokenizer.control_ids["<|endoftext|>"]

    def transcribe(self, clip: Clip, unwanted: threading.Event, *, final: bool) -> Hypothesis:
        window = max(_MIN_WINDOW_SAMPLES, len(clip.samples) + PADDING_SAMPLES)
        encoded = self._encode(clip.samples, min(window, FULL_WINDOW_SAMPLES), unwanted)
        language, sure = self._language(clip, encoded)
        tokens, ran_on = self._decode(encoded, clip, language)
        suspect = ran_on or len(without_repeated_tail(tokens)) < len(tokens)
        if suspect and final and window < FULL_WINDOW_SAMPLES:
            # People do repeat themselves. The window that Whisper was trained on decides.
            encoded = self._encode(clip.samples, FULL_WINDOW_SAMPLES, unwanted)
            tokens, ran_on = self._decode(encoded, clip, language)
        if ran_on:
            tokens = tokens[: max(len(clip.prefix), len(without_repeated_tail(tokens)))]
        return Hypothesis(tokens, language, doubtful=suspect or not sure)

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
        language = max(odds, key=odds.__getitem__)
        # A short clip with an accent is often taken for the speaker's first language.
        likely = odds.get(clip.likely_language, 0)
        is_likely = likely * _LIKELY_LANGUAGE_WEIGHT >= odds[language]
        if is_likely:
            language = clip.likely_language
        sure_odds, sure_s = _SURE_OF_LIKELY_LANGUAGE if is_likely else _SURE_OF_OTHER_LANGUAGE
        return language, odds[language] >= sure_odds or len(clip.samples) >= sure_s * LISTEN_RATE_HZ

    def _decode(self, encoded: Any, clip: Clip, language: str) -> tuple[tuple[int, ...], bool]:
        """The tokens, and whether they ran on past what anyone could say in the time."""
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
        )
        generated = result.sequences_ids[0]
        words = tuple(token for token in generated[len(clip.prefix) :] if token < self._end_id)
        return clip.prefix + words, len(generated) >= cap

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


def without_repeated_tail(tokens: Sequence[int]) -> Sequence[int]:
    """Cut a loop at the end back to its first round. The last round may be unfinished."""
    kept = len(tokens)
    for period in range(1, len(tokens) // 2 + 1):
        start = len(tokens)
        while start > period and tokens[start - 1] == tokens[start - 1 - period]:
            start -= 1
        if len(tokens) - start >= max(period, _MIN_REPEATED_TOKENS):
            kept = min(kept, start)
    return tokens[:kept]


def log_mel(samples: Pcm, window_samples: int, bands: int) -> NDArray[np.float32]:
    """Whisper's features, shaped (bands, frames), of the clip padded with silence."""
    frames = window_samples // (2 * _HOP_SAMPLES) * 2
    sounding = min(frames, (len(samples) + _FFT_SAMPLES) // _HOP_SAMPLES)
    wave = np.pad(np.pad(to_float(samples), (0, 2 * _FFT_SAMPLES)), _FFT_SAMPLES // 2, "reflect")
    slices = np.lib.stride_tricks.sliding_window_view(wave, _FFT_SAMPLES)[::_HOP_SAMPLES]
    taper = np.hanning(_FFT_SAMPLES + 1)[:-1].astype(np.float32)
    power = np.abs(np.fft.rfft(slices[:sounding] * taper)) ** 2
    energy = np.zeros((bands, frames), np.float32)
    # Not a matrix product: BLAS would start threads that spin against the models'.
    energy[:, :sounding] = np.einsum("bf,tf->bt", _mel_filters(bands), power)
    level = np.log10(np.maximum(energy, 1e-10))
    features: NDArray[np.float32] = (np.maximum(level, level.max() - 8) + 4) / 4
    return features


@cache
def _mel_filters(bands: int) -> NDArray[np.float32]:
    """Triangles of equal area on Slaney's scale: linear to 1 kHz (15 mel), then logarithmic."""
    log_step = np.log(6.4) / 27
    nyquist_hz = LISTEN_RATE_HZ / 2
    mels = np.linspace(0, 15 + np.log(nyquist_hz / 1000) / log_step, bands + 2)
    edges_hz = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * log_step))
    bins_hz = np.linspace(0, nyquist_hz, _FFT_SAMPLES // 2 + 1)
    triangles = [
        np.interp(bins_hz, (low, centre, high), (0, 2 / (high - low), 0))
        for low, centre, high in zip(edges_hz, edges_hz[1:], edges_hz[2:], strict=False)
    ]
    return np.array(triangles, np.float32)
