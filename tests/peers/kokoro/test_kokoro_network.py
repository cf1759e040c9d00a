"""The torch network against onnxruntime, on the same file. It borrows vLLM's torch."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from antiphon_engine.kokoro.files import Files
from antiphon_engine.kokoro.phonemes import Phonemiser
from tests.support.voxtral_peer import DEADLINE_S, python

PHRASES = {"af_heart": ("Of course.", "en-US", 1.0), "bm_george": ("Let me check.", "en-GB", 1.3)}
# Far below the 120, 127, 54 and 98 of one CPU. The source's large angles lose digits in float32.
LEAST_DB = {"features_db": 70, "pitch_db": 70, "source_db": 35, "vocoder_db": 65}


def result_of(script, *arguments, **env):
    printed = subprocess.check_output(
        [python(), Path(__file__).with_name(script), *arguments],
        env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""} | env,
        timeout=DEADLINE_S,
    )
    return json.loads(printed)


@pytest.fixture(scope="module")
def figures(folder):
    phonemiser = Phonemiser(Files.fetch(str(folder)).vocabulary)
    phrases = {
        voice: (phonemiser.phrases(text, locale, 99)[0], speed)
        for voice, (text, locale, speed) in PHRASES.items()
    }
    return result_of("compare.py", folder, json.dumps(phrases))


@pytest.mark.parametrize("voice", PHRASES)
@pytest.mark.parametrize("form", ["unpadded", "padded"])
def test_each_stage_gives_what_onnxruntime_gives(figures, voice, form):
    found = figures[voice][form]
    assert found["extra_frames"] == 0
    assert all(found[stage] > least_db for stage, least_db in LEAST_DB.items()), found


@pytest.mark.parametrize("voice", PHRASES)
def test_the_whole_has_the_same_length_and_spectrogram(figures, voice):
    assert figures[voice]["whole"]["extra_samples"] == 0
    assert figures[voice]["whole"]["spectrogram_db"] > 12


def test_the_triton_kernels_give_the_plain_norm_whatever_the_padding_holds():
    assert result_of("compare_kernels.py", TRITON_INTERPRET="1") < 0.001
