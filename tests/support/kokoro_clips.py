"""Synthetic speech in Kokoro's voices."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm, resample
from antiphon_engine.kokoro import DEFAULT_MODEL, DEFAULT_REVISION, RATE_HZ
from antiphon_engine.kokoro.onnx_runner import OnnxRunner
from antiphon_engine.kokoro.phonemes import Phonemiser
from antiphon_engine.kokoro.phrase import STYLE_SIZE, Phrase, finished
from antiphon_engine.onnx_kit.store import Source


def said(voices: Path, sentences: Iterable[tuple[str, str, str]]) -> list[Pcm]:
    """A clip for each locale, voice and text. Text in `[[ ]]` is phonemes, as it is for Piper.

    `voices` is the folder of Kokoro's voice files.
    """
    source = Source(DEFAULT_MODEL, DEFAULT_REVISION)
    vocabulary = source.json("tokenizer.json")["model"]["vocab"]
    phonemiser = Phonemiser(vocabulary)
    runner, clips = OnnxRunner(source.file("onnx/model.onnx")), []
    for locale, voice, text in sentences:
        styles = np.fromfile(voices / f"{voice}.bin", np.float32).reshape(-1, STYLE_SIZE)
        if text.startswith("[["):
            ids = [vocabulary[sound] for sound in text if sound not in "[]"]
        else:
            [ids] = phonemiser.phrases(text, locale, 200)
        runner.start(Phrase.of(ids, styles, 1.0))
        clips.append(resample(finished(runner.wave(), 1.0), RATE_HZ, LISTEN_RATE_HZ))
    return clips
