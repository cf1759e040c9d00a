"""Sentences in other languages than English, said by Kokoro. They are model-written."""

import json
from pathlib import Path

import numpy as np

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm, resample
from antiphon_engine.kokoro import DEFAULT_MODEL, RATE_HZ
from antiphon_engine.kokoro.onnx_runner import OnnxRunner
from antiphon_engine.kokoro.phonemes import Phonemiser
from antiphon_engine.kokoro.phrase import STYLE_SIZE, Phrase, finished
from antiphon_engine.onnx_kit.store import hub_file

# Locale, voice and text. The first four were tuned on.
SENTENCES = (
    ("es", "ef_dora", "Necesito cambiar mi cita para el martes por la mañana."),
    ("es", "em_alex", "Muchas gracias por su ayuda."),
    ("fr", "ff_siwis", "Je voudrais parler au médecin cet après-midi."),
    ("it", "im_nicola", "Il treno per Roma parte tra poco."),
    ("es", "em_santa", "Mi hija tiene fiebre desde anoche y no quiere comer."),
    ("es", "ef_dora", "¿Dónde está la farmacia?"),
    ("pt-BR", "pf_dora", "Eu gostaria de saber o resultado do meu exame."),
    ("it", "if_sara", "Non ho ancora ricevuto la vostra lettera."),
    ("fr", "ff_siwis", "Nous avons déménagé le mois dernier."),
    ("es", "em_alex", "El paquete llegó roto y quiero devolverlo."),
)


def said(voices: Path, sentences: tuple[tuple[str, str, str], ...]) -> list[Pcm]:
    """`voices` is the folder of Kokoro's voice files."""
    tokenizer = json.loads(hub_file(DEFAULT_MODEL, "tokenizer.json").read_bytes())
    phonemiser = Phonemiser(tokenizer["model"]["vocab"])
    runner, clips = OnnxRunner(hub_file(DEFAULT_MODEL, "onnx/model.onnx")), []
    for locale, voice, text in sentences:
        styles = np.fromfile(voices / f"{voice}.bin", np.float32).reshape(-1, STYLE_SIZE)
        [ids] = phonemiser.phrases(text, locale, 200)
        runner.start(Phrase.of(ids, styles, 1.0))
        clips.append(resample(finished(runner.wave(), 1.0), RATE_HZ, LISTEN_RATE_HZ))
    return clips
