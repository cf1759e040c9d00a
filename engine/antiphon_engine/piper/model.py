"""One Piper model. Every call blocks."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import piper

from antiphon_engine.audio.pcm import NO_SAMPLES, Pcm, from_float
from antiphon_engine.onnx_kit import store
from antiphon_engine.onnx_kit.threads import background_threads, threads_per_call

# Markdown marks would be read out by name, and Piper takes [[...]] as raw phonemes.
_UNSPOKEN = re.compile(r"[*_`#~|\[\]\x00-\x1f\ud800-\udfff]")
# Time and memory grow with the square of a sentence's length.
_MAX_PHONEMES = 300
_PEAK = 0.85
_MAX_GAIN = 4.0
# A run advances only as fast as the thread that calls it, so this makes all of it give way.
_BACKGROUND = background_threads(niceness=10)


class PiperModel:
    def __init__(self, model: Path, config: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads_per_call()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # An arena would keep the memory of the longest sentence for ever.
        options.enable_cpu_mem_arena = False
        # A run that is stopped on purpose would be logged as an error.
        options.log_severity_level = 4
        with store.loading(config):
            published = json.loads(config.read_bytes())
            settings = piper.PiperConfig.from_dict(published)
            code = published.get("language", {}).get("code") or settings.espeak_voice
            language, region, *_ = *re.split("[-_]", code), ""
        self.name = model.stem
        self.locale = f"{language}-{region.upper()}" if region else language
        self.rate_hz = settings.sample_rate
        self.speakers = tuple(settings.speaker_id_map) if settings.num_speakers > 1 else ()
        with store.loading(model):
            session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
            self._voice = piper.PiperVoice(session, settings)
            for sentence in self.sentences("Ready."):
                self.synthesise(sentence, "", 1.0, onnxruntime.RunOptions())

    def sentences(self, text: str) -> list[list[int]]:
        """The phoneme ids of each sentence. Text with nothing to say has none."""
        if not any(character.isalnum() for character in text):
            return []
        known = self._voice.config.phoneme_id_map
        return [
            self._voice.phonemes_to_ids(piece)
            for sentence in self._voice.phonemize(_UNSPOKEN.sub(" ", text))
            for piece in _bounded([phoneme for phoneme in sentence if phoneme in known])
        ]

    def synthesise(
        self,
        phoneme_ids: list[int],
        speaker: str,
        speed: float,
        run: onnxruntime.RunOptions,
        is_background: bool = False,
    ) -> Pcm:
        """The audio of one sentence.

        Runs the model itself, because Piper's own call cannot be stopped.
        """
        config = self._voice.config
        scales = [config.noise_scale, config.length_scale / speed, config.noise_w_scale]
        inputs = {
            "input": np.array([phoneme_ids], np.int64),
            "input_lengths": np.array([len(phoneme_ids)], np.int64),
            "scales": np.array(scales, np.float32),
        }
        if config.num_speakers > 1:
            inputs["sid"] = np.array([config.speaker_id_map.get(speaker, 0)], np.int64)
        call = partial(self._voice.session.run, None, inputs, run)
        wave = (_BACKGROUND.submit(call).result() if is_background else call())[0].ravel()
        if not len(wave):
            return NO_SAMPLES
        return from_float(wave * (_PEAK / max(float(np.abs(wave).max()), _PEAK / _MAX_GAIN)))


def _bounded(phonemes: list[str]) -> Iterator[list[str]]:
    """Cut an overlong sentence between words."""
    while len(phonemes) > _MAX_PHONEMES:
        gaps = [index for index in range(1, _MAX_PHONEMES) if phonemes[index] == " "]
        cut = max(gaps, default=_MAX_PHONEMES)
        yield phonemes[:cut]
        phonemes = phonemes[cut:]
    if phonemes:
        yield phonemes
