"""One pass of Whisper over a clip. Everything here blocks."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import numpy as np

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm
from antiphon_engine.contract.details import Word
from antiphon_engine.onnx_kit.network import Network
from antiphon_engine.onnx_kit.threads import CancelToken
from antiphon_engine.onnx_kit.tokenizer import UNFINISHED_CHARACTER, Tokenizer
from antiphon_engine.onnx_kit.weights import Floats
from antiphon_engine.whisper.alignment import first_steps
from antiphon_engine.whisper.convert import DECODER, ENCODER, SETTINGS
from antiphon_engine.whisper.decoding import Beam, Decoder, log_softmax, sample, search
from antiphon_engine.whisper.features import HOP_SAMPLES, log_mel
from antiphon_engine.whisper.full_window import has_number_or_repeat, without_repeated_tail
from antiphon_engine.whisper.language import DOUBTFUL_ODDS, clip_language, stretch_language
from antiphon_engine.whisper.prompting import fit_prompt

FULL_WINDOW_SAMPLES = 30 * LISTEN_RATE_HZ
# Whisper was trained on 30 s windows. A shorter one costs far less, but below 10 s, or with
# no silence after the speech, the decoder loops.
PADDING_SAMPLES = 2 * LISTEN_RATE_HZ
_MIN_WINDOW_SAMPLES = 10 * LISTEN_RATE_HZ

_MAX_POSITIONS = 448
# As in Whisper's own code. They share each reading of the weights and the audio, so cost little.
_BEAMS = 5
# Enough silence after a stretch to judge its language by, if not to read it.
_LANGUAGE_PADDING_SAMPLES = LISTEN_RATE_HZ // 2
# Whisper's own rule for noise, which a shortened window makes a little less sure of.
_NO_SPEECH_PROBABILITY = 0.5
_LOW_LOGPROB = -1.0
# A prompt draws other words towards its own, such as "Amy" to "mm-hmm", but less surely than this.
_TRIAL_LOGPROB = -0.7
_STEP_SAMPLES = 2 * HOP_SAMPLES
_ALIGNMENT_STEP_S = _STEP_SAMPLES / LISTEN_RATE_HZ


@dataclass(frozen=True, slots=True)
class Clip:
    samples: Pcm
    language: str | None = None
    remembered_language: str | None = None
    prompt: str | None = None
    keywords: tuple[str, ...] = ()
    context: str = ""
    """The text just before the clip."""
    temperature: float = 0.0
    prefix: tuple[int, ...] = ()
    """Tokens that the caller has been shown, so the result must begin with them."""
    full_window: bool = False
    aligned: bool = False
    stretch_edges: tuple[int, ...] = ()
    """Places from the clip's start to its end, between which the language may differ."""
    trial_prompt: str = ""
    """Tried in place of `prompt`. Its reading is kept only if Whisper is sure of it."""
    may_be_noise: bool = True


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
    warnings: tuple[str, ...] = ()
    stretch_languages: tuple[str, ...] = ()
    """Given in place of any tokens, if some of the clip's stretches are in another language."""

    @property
    def loops(self) -> bool:
        return self.ran_on or len(without_repeated_tail(self.tokens)) < len(self.tokens)


class WhisperModel:
    def __init__(self, folder: Path, tokenizer: Tokenizer, threads: int, niceness: int = 0) -> None:
        self._tokenizer = tokenizer
        self._settings = settings = json.loads((folder / SETTINGS).read_bytes())
        self._encoder = Network(folder / ENCODER, threads, niceness)
        self._decoder = Network(folder / DECODER, threads, niceness)
        self._end_id = tokenizer.control_ids["<|endoftext|>"]
        # Its name differs between models, and its place does not.
        self._no_speech_id = tokenizer.control_ids["<|notimestamps|>"] - 1
        self._bans = np.zeros(settings["vocabulary_size"], np.float32)
        self._bans[settings["suppressed_ids"]] = self._bans[self._end_id + 1 :] = -np.inf

    def transcribe(self, clip: Clip, cancel: CancelToken, *, final: bool) -> Hypothesis:
        window = max(_MIN_WINDOW_SAMPLES, len(clip.samples) + PADDING_SAMPLES)
        window = FULL_WINDOW_SAMPLES if clip.full_window else min(window, FULL_WINDOW_SAMPLES)
        decoder = self._encode(clip.samples, window, cancel)
        if language := self._given_language(clip):
            sure = True
        else:
            length_s = len(clip.samples) / LISTEN_RATE_HZ
            language, sure = clip_language(self._odds(decoder), length_s, clip.remembered_language)
            spoken = self._stretch_languages(clip, decoder, language, cancel)
            if set(spoken) - {language}:
                return Hypothesis((), language, False, 0, 0, False, stretch_languages=spoken)
        heard = self._first_reading(decoder, clip, language, sure)
        if final and window < FULL_WINDOW_SAMPLES and self._is_unsafe(heard):
            # The window that Whisper was trained on decides.
            decoder = self._encode(clip.samples, FULL_WINDOW_SAMPLES, cancel)
            # It doubts that a lone word is speech more often, so it is not asked again.
            heard = self._decode(decoder, replace(clip, may_be_noise=False), language, sure)
        if heard.ran_on:
            kept = max(len(clip.prefix), len(without_repeated_tail(heard.tokens)))
            heard = replace(heard, tokens=heard.tokens[:kept])
        return self._align(decoder, clip, heard) if clip.aligned and heard.tokens else heard

    def _first_reading(self, decoder: Decoder, clip: Clip, language: str, sure: bool) -> Hypothesis:
        if clip.trial_prompt:
            heard = self._decode(decoder, replace(clip, prompt=clip.trial_prompt), language, sure)
            if heard.avg_logprob >= _TRIAL_LOGPROB:
                return heard
        return self._decode(decoder, clip, language, sure)

    def _is_unsafe(self, heard: Hypothesis) -> bool:
        """Whether a quick pass should be made again with the full window.

        A number may also have been misheard as something else, with little confidence.
        """
        text = self._tokenizer.decode(heard.tokens)
        is_unsure = bool(text) and heard.avg_logprob < _LOW_LOGPROB
        return heard.loops or is_unsure or has_number_or_repeat(text)

    def _encode(self, samples: Pcm, window_samples: int, cancel: CancelToken) -> Decoder:
        features = log_mel(samples, window_samples, self._settings["bands"])[np.newaxis]
        names = [f"audio.{slot}" for slot in range(2 * self._settings["layers"])]
        audio = self._encoder.run(names, {"features": features}, cancel)
        return Decoder(self._decoder, audio, cancel)

    def _given_language(self, clip: Clip) -> str | None:
        ids = self._settings["language_ids"]
        code = (clip.language or "").lower().replace("_", "-").partition("-")[0]
        return "en" if not ids else code if code in ids else None

    def _odds(self, decoder: Decoder) -> dict[str, float]:
        ids = self._settings["language_ids"]
        [[logits]] = decoder.begin([self._tokenizer.control_ids["<|startoftranscript|>"]], [0])
        return dict(zip(ids, np.exp(log_softmax(logits[list(ids.values())])).tolist(), strict=True))

    def _stretch_languages(
        self, clip: Clip, decoder: Decoder, language: str, cancel: CancelToken
    ) -> tuple[str, ...]:
        """The language of each stretch of a window.

        A stretch's part of the encoded window costs almost nothing to ask about.

        Its neighbours colour the answer, so a doubtful stretch is then encoded alone.
        """
        likely, spoken = {"en", language, clip.remembered_language or "en"}, []
        for start, end in pairwise(clip.stretch_edges):
            odds = self._odds(decoder.of_steps(start // _STEP_SAMPLES, end // _STEP_SAMPLES + 1))
            if odds[language] >= DOUBTFUL_ODDS:
                spoken.append(language)
                continue
            window = end - start + _LANGUAGE_PADDING_SAMPLES
            odds = self._odds(self._encode(clip.samples[start:end], window, cancel))
            spoken.append(stretch_language(odds, language, likely))
        return tuple(spoken)

    def _decode(self, decoder: Decoder, clip: Clip, language: str, sure: bool) -> Hypothesis:
        # Text in another language would draw Whisper into translating.
        context = clip.context if clip.remembered_language in (None, language) else ""
        prompt = fit_prompt(self._tokenizer, clip.prompt or "", clip.keywords, context)
        start = self._start_tokens(prompt.tokens, language)
        tokens_per_s = 8 if language == "en" else 24
        sayable = 16 + tokens_per_s * len(clip.samples) // LISTEN_RATE_HZ
        # The alignment needs a position for the end of the text too.
        cap = min(max(sayable, len(clip.prefix) + 16), _MAX_POSITIONS - len(start) - 1)
        opening = start.index(self._tokenizer.control_ids["<|startoftranscript|>"])
        asked = [opening, *range(len(start) - 1, len(start) + len(clip.prefix))]
        [logits] = decoder.begin([*start, *clip.prefix], asked)
        no_speech_prob = float(np.exp(log_softmax(logits[0])[self._no_speech_id]))
        if not clip.prefix:
            logits[-1, self._settings["blank_ids"]] = -np.inf
        first = Beam(clip.prefix, sum(self._logprobs(logits[1:-1], clip.prefix)))
        if clip.temperature:
            best = sample(
                decoder, first, logits[-1:], self._bans, self._end_id, clip.temperature, cap
            )
        else:
            best = search(decoder, first, logits[-1:], self._bans, self._end_id, _BEAMS, cap)
        is_noise = no_speech_prob >= _NO_SPEECH_PROBABILITY and best.avg_logprob < _LOW_LOGPROB
        tokens = () if is_noise and clip.may_be_noise and not clip.prefix else best.tokens
        ran_on = len(tokens) >= cap
        return Hypothesis(
            tokens,
            language,
            sure,
            best.avg_logprob,
            no_speech_prob,
            ran_on,
            warnings=prompt.warnings,
        )

    def _logprobs(self, logits: Floats, tokens: tuple[int, ...]) -> list[float]:
        rows = zip(logits, tokens, strict=True)
        return [float(log_softmax(row + self._bans)[token]) for row, token in rows]

    def _align(self, decoder: Decoder, clip: Clip, heard: Hypothesis) -> Hypothesis:
        start = self._start_tokens((), heard.language)
        ids = [*start, *heard.tokens, self._end_id]
        names = [f"attention.{layer}" for layer in range(self._settings["layers"])]
        logits, *layers = decoder.begin(ids, range(len(start) - 1, len(ids) - 2), *names)
        steps = max(1, len(clip.samples) // _STEP_SAMPLES)
        heads = [
            layers[layer][head, :, :steps] for layer, head in self._settings["alignment_heads"]
        ]
        # The path gives each token its first step, and then the same for the end of the text.
        edges_s = [s * _ALIGNMENT_STEP_S for s in first_steps(np.stack(heads), len(start) - 1)]
        logprobs = self._logprobs(logits, heard.tokens)
        pieces = tuple(
            Word(text, edges_s[first], edges_s[end], fmean(np.exp(logprobs[first:end])))
            for text, first, end in self._characters(heard.tokens)
        )
        return replace(heard, pieces=pieces, avg_logprob=fmean(logprobs))

    def _characters(self, tokens: tuple[int, ...]) -> Iterator[tuple[str, int, int]]:
        """The shortest runs of tokens that are whole characters: their text, start and end."""
        first = 0
        for end in range(1, len(tokens) + 1):
            text = self._tokenizer.decode(tokens[first:end])
            if not text.endswith(UNFINISHED_CHARACTER) or end == len(tokens):
                yield text, first, end
                first = end

    def _start_tokens(self, prompt: tuple[int, ...], language: str) -> list[int]:
        ids = self._tokenizer.control_ids
        start = [ids["<|startofprev|>"], *prompt] if prompt else []
        start.append(ids["<|startoftranscript|>"])
        if self._settings["language_ids"]:
            start += [ids[f"<|{language}|>"], ids["<|transcribe|>"]]
        return [*start, ids["<|notimestamps|>"]]
