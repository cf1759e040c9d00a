"""The sounds of a call, for the interruption benchmark: replies, short words, and a room."""

import functools
import json
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import piper

from antiphon_engine.audio import pcm
from antiphon_engine.audio.pcm import G711_RATE_HZ, LISTEN_RATE_HZ, Pcm
from antiphon_engine.onnx_kit.store import hub_file

VOICES = {
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "john": "en/en_US/john/medium/en_US-john-medium.onnx",
    "cori": "en/en_GB/cori/high/en_GB-cori-high.onnx",
}
COMMANDS = ("No.", "Stop.", "Wait.")
_SPEECH_RMS = 0.08
_NOISE_RMS = 0.0003


@dataclass(frozen=True)
class Half:
    """The halves share no text, room, recording of a digit or LibriSpeech speaker."""

    seed: int
    pitches: tuple[float, ...]
    """Each of Piper's voices is shifted by each of these, as by a larger or a smaller speaker."""
    digit_takes: range
    backchannels: tuple[str, ...]
    """Piper spells out a hum unless it is given the sounds."""
    words: str
    """Names, places and answers, each of which is said alone."""
    replies: tuple[str, ...]


HALVES = {
    "tuning": Half(
        1,
        (1.0,),
        range(5, 6),
        (
            "[[\u0259mh\u02c8\u0259m]].",
            "[[\u028ch\u02c8\u028c]].",
            *("Yeah.", "Okay.", "Right."),
        ),
        "Emma Home Miami Me Huh Bye Pardon Where Friday Small",
        (
            "Your order left our warehouse on Monday, and it should reach you by the end of the "
            "week. The driver will call you an hour before he arrives.",
            "Sure, I can help with that. First unplug the router, then count to ten, and plug it "
            "in again. The green light should come on within a minute.",
            "The museum opens at nine in the morning and closes at six. Children go free, and "
            "there is a small cafe on the second floor, next to the shop.",
        ),
    ),
    "held-out": Half(
        2,
        (0.9, 1.12),
        range(2),
        (
            "[[m\u02d0h\u02c8m\u02d0]].",
            "[[\u0259h\u02c8\u0259\u02d0]].",
            "[[h\u02c8\u0259m\u02d0]].",
            *("Yes.", "Yep.", "Sure.", "I see.", "All right.", "Got it.", "Oh, yeah.", "Great."),
        ),
        "Anna Mia Noah Omar Amy Hugh Ian Maya Owen Hannah Leo Priya Ahmed Yuki "
        "Rome Ohio Maine Oman Hawaii Omaha Leeds Utah Tokyo York Lima Iowa "
        "Morning Large Cash Card Monday Never Both Later Mine None Email Here Maybe Hi",
        (
            "I have found three flights to Lisbon on that day. The first leaves early in the "
            "morning, the second around noon, and the last one shortly after dinner.",
            "No problem at all. Your appointment has been moved to Thursday afternoon, and we "
            "will send you a reminder the evening before. Please bring your card.",
            "Thanks for holding. It looks as though the payment was taken twice, so I have asked "
            "for a refund, which usually shows on your statement within five days.",
            "Heat the oil in a large pan, add the onions, and wait until they turn golden. Then "
            "stir in the rice and pour the stock over it, a little at a time.",
        ),
    ),
}


@functools.cache
def _voice(name: str) -> piper.PiperVoice:
    model, config = (hub_file("rhasspy/piper-voices", VOICES[name] + end) for end in ("", ".json"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    settings = piper.PiperConfig.from_dict(json.loads(config.read_bytes()))
    return piper.PiperVoice(onnxruntime.InferenceSession(model, options), settings)


def say(text: str, voice: str, pitch: float, cache: Path) -> Pcm:
    """Piper never says a text the same way twice, so each take is kept."""
    path = cache / f"{voice}-{pitch}-{zlib.crc32(text.encode())}.npy"
    if not path.exists():
        speaker = _voice(voice)
        chunks = speaker.synthesize(text, piper.SynthesisConfig(length_scale=pitch))
        samples = pcm.join([pcm.from_float(0.8 * chunk.audio_float_array) for chunk in chunks])
        cache.mkdir(parents=True, exist_ok=True)
        played_hz = round(speaker.config.sample_rate * pitch)
        np.save(path, pcm.resample(samples, played_hz, LISTEN_RATE_HZ))
    take: Pcm = np.load(path)
    return take


def at_speaking_level(samples: Pcm) -> Pcm:
    wave = pcm.to_float(samples)
    blocks = wave[: len(wave) // 320 * 320].reshape(-1, 320).std(axis=1)
    active_rms = np.sqrt(np.mean(blocks[blocks > blocks.max() / 10] ** 2))
    return pcm.from_float(wave * (_SPEECH_RMS / active_rms))


def echo_of(reply: Pcm, gain_db: float, delay_ms: float, rng: np.random.Generator) -> Pcm:
    """Through a loudspeaker that distorts, a clock that drifts, and a room that rings."""
    wave = pcm.to_float(reply)
    driven = np.tanh(1.5 * wave / np.abs(wave).max())
    steps = np.arange(len(wave))
    drifted = np.interp(steps * (1 + rng.uniform(-1e-4, 1e-4)), steps, driven)
    ring_samples = int(rng.uniform(0.15, 0.45) * LISTEN_RATE_HZ)
    room = rng.normal(size=ring_samples) * np.logspace(0, -3, ring_samples)
    room *= 10 ** (-rng.uniform(0, 10) / 20) / np.linalg.norm(room)
    room[0] = 1
    size = 1 << (len(wave) + ring_samples).bit_length()
    heard = np.fft.irfft(np.fft.rfft(drifted, size) * np.fft.rfft(room, size))
    heard = heard[: len(wave) + ring_samples]
    heard *= 10 ** (gain_db / 20) * np.linalg.norm(wave) / np.linalg.norm(heard)
    return pcm.from_float(np.pad(heard, (int(delay_ms * LISTEN_RATE_HZ / 1000), 0)))


def down_the_line(sounds: list[tuple[int, Pcm]], length: int, rng: np.random.Generator) -> Pcm:
    """Mixes sounds, each from its own first sample, with a little hiss, through mu-law."""
    wave = rng.normal(0, _NOISE_RMS, length)
    for start, samples in sounds:
        fitting = samples[: length - start]
        wave[start : start + len(fitting)] += pcm.to_float(fitting)
    narrow = pcm.resample(pcm.from_float(wave), LISTEN_RATE_HZ, G711_RATE_HZ)
    received = pcm.decode(pcm.encode(narrow, "audio/pcmu"), "audio/pcmu")
    return pcm.resample(received, G711_RATE_HZ, LISTEN_RATE_HZ)
