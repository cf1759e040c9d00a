"""How well a trial flush guesses the real one, with fixtures/voxtral-digits and real speech.

    python -m benchmarks.trial_flush RECORDINGS --vllm-args '{"dtype": "float32"}'

RECORDINGS is that folder of the Free Spoken Digit Dataset. Run it where vLLM is installed. It
counts passes, so a CPU will do. Each string of digits ends in a line's hiss.
"""

import argparse
import json
import statistics
from pathlib import Path

import numpy as np

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, join
from antiphon_engine.audio.vad import FRAME_SAMPLES, VoiceDetector
from antiphon_engine.host.messages import HostKind
from antiphon_engine.voxtral.decode.environment import prepare
from antiphon_engine.voxtral.messages import SAMPLE_COUNT, VoxtralKind, VoxtralOptions
from benchmarks.gpu_flush import run
from benchmarks.gpu_rig import ROOT
from tests.support.spoken_digits import digit_strings, read_recordings

DIGITS_A_STRING = 5
HISS_LEVEL = 30
# As turn detection has them by default.
SPEECH, SILENCE, PAUSE_FRAMES = 0.5, 0.35, 6
CALLER, OTHER_CALLER = 1, 2


def split_at_hint(samples, detector):
    """The audio up to the last silence's first frame, and from there to its pause."""
    scores = np.array(detector.score_blocking(samples))
    last_speech = np.flatnonzero(scores >= SPEECH)[-1]
    silent = last_speech + np.argmax(scores[last_speech:] < SILENCE)
    hint, pause = ((silent + frames) * FRAME_SAMPLES for frames in (1, PAUSE_FRAMES))
    return samples[:hint].tobytes(), samples[hint:pause].tobytes()


def flush(decoder, speech, silence, *, with_trial):
    """The passes before the pause, those after it, and the draft."""
    decoder.apply(VoxtralKind.AUDIO, CALLER, speech)
    run(decoder)
    if with_trial:
        decoder.apply(VoxtralKind.EXPECT_PAUSE, CALLER)
    trial_passes = run(decoder)
    decoder.apply(VoxtralKind.AUDIO, CALLER, silence)
    run(decoder)
    decoder.apply(VoxtralKind.PAUSE, CALLER, SAMPLE_COUNT.pack(PAUSE_FRAMES * FRAME_SAMPLES))
    news = []
    passes = run(decoder, news)
    decoder.apply(HostKind.CLOSE, CALLER)
    return trial_passes, passes, [text for kind, _, text in news if kind == VoxtralKind.DRAFT]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("--vllm-args", type=json.loads, default={})
    args = parser.parse_args()
    prepare()
    from antiphon_engine.voxtral.decode.boot import boot

    model, detector, rng = (
        ROOT / "fixtures/voxtral-digits",
        VoiceDetector(),
        np.random.default_rng(0),
    )
    decoder = boot(VoxtralOptions(str(model), 1024, 2, args.vllm_args), model)
    decoder.apply(VoxtralKind.AUDIO, OTHER_CALLER, bytes(2))  # A lone caller has no trials.
    plain, tried = [], []
    for string in digit_strings(read_recordings(args.recordings), DIGITS_A_STRING):
        hiss = rng.normal(0, HISS_LEVEL, LISTEN_RATE_HZ).astype(np.int16)
        samples = join([string.samples, hiss])
        parts = split_at_hint(samples[: len(samples) // FRAME_SAMPLES * FRAME_SAMPLES], detector)
        plain.append(flush(decoder, *parts, with_trial=False))
        tried.append(flush(decoder, *parts, with_trial=True))
    detector.close()
    trial_passes, passes, drafts = zip(*tried, strict=True)
    _, plain_passes, plain_drafts = zip(*plain, strict=True)
    figures = {
        "turns": len(tried),
        "passes_without_trial": round(statistics.mean(plain_passes), 1),
        "trial_passes": round(statistics.mean(trial_passes), 1),
        "passes_after_trial": round(statistics.mean(passes), 1),
        "turns_in_one_pass": passes.count(1),
        "turns_made_longer": sum(map(int.__gt__, passes, plain_passes)),
        "equal_drafts": sum(a == b != [] for a, b in zip(drafts, plain_drafts, strict=True)),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
