"""Our Whisper against `transformers`, which vLLM's environment has."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from antiphon_engine.audio.files import read_audio
from antiphon_engine.audio.pcm import to_float
from antiphon_engine.onnx_kit import store
from antiphon_engine.onnx_kit.threads import CancelToken
from antiphon_engine.onnx_kit.tokenizer import Tokenizer
from antiphon_engine.whisper.convert import convert_whisper
from antiphon_engine.whisper.decoding import log_softmax
from antiphon_engine.whisper.features import log_mel
from antiphon_engine.whisper.model import FULL_WINDOW_SAMPLES, WhisperModel
from antiphon_engine.whisper.recogniser import DEFAULT_MODEL
from tests.support.paths import FIXTURES
from tests.support.voxtral_peer import DEADLINE_S, python

SPEECH = read_audio(FIXTURES / "story.wav")
TEXT = " Please tell me a long story about a dragon."
START_TOKENS = 4


@pytest.fixture(scope="module")
def model():
    folder = store.converted(DEFAULT_MODEL, "whisper", convert_whisper)
    return WhisperModel(folder, Tokenizer(folder), threads=1)


@pytest.fixture(scope="module")
def ids(model):
    return [*model._start_tokens((), "en"), *model._tokenizer.encode(TEXT)]


@pytest.fixture(scope="module")
def reference(ids, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    np.savez(folder / "in.npz", wave=to_float(SPEECH), ids=ids)
    weights = store.hub_file(DEFAULT_MODEL, "model.safetensors").parent
    script = Path(__file__).with_name("whisper_reference.py")
    command = [python(), script, weights, folder / "in.npz", folder / "out.npz"]
    subprocess.run(command, check=True, timeout=DEADLINE_S)
    return dict(np.load(folder / "out.npz"))


def test_the_features_are_the_same(reference):
    assert abs(log_mel(SPEECH, FULL_WINDOW_SAMPLES, 80) - reference["features"]).max() < 1e-3


@pytest.mark.parametrize("token_by_token", [False, True])
def test_the_logits_differ_only_by_rounding_to_8_bits(model, ids, reference, token_by_token):
    decoder = model._encode(SPEECH, FULL_WINDOW_SAMPLES, CancelToken())
    first = ids[:START_TOKENS] if token_by_token else ids
    [logits] = decoder.begin(first, range(len(first)))
    logits = np.vstack([logits, *(decoder.extend([0], [token]) for token in ids[len(first) :])])
    ours, theirs = log_softmax(logits), log_softmax(reference["logits"])
    divergences = (np.exp(theirs) * (theirs - ours)).sum(axis=1)
    correlations = [np.corrcoef(*rows)[0, 1] for rows in zip(ours, theirs, strict=True)]
    assert divergences.max() < 0.05 and min(correlations) > 0.97
