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
# Piper spells out a hum unless it is given the sounds. The last is not on the list of assents.
BACKCHANNELS = (
    *("[[\u0259mh\u02c8\u0259m]].", "[[\u028ch\u02c8\u028c]].", "Yeah.", "Okay.", "Right."),
    *("Yes.", "Sure.", "I see.", "Oh, yeah.", "Great."),
)
COMMANDS = ("No.", "Stop.", "Wait.")
_SPEECH_RMS = 0.08
_NOISE_RMS = 0.0003


@dataclass(frozen=True)
class Half:
    """The halves share no reply, single word, take, room, recording or LibriSpeech speaker."""

    seed: int
    pitches: tuple[float, ...]
    """Each of Piper's voices is shifted by each of these, as by a larger or a smaller speaker."""
    digit_takes: range
    words: str
    """Names, places and answers, each of which is said alone."""
    replies: tuple[str, ...]


HALVES = {
    "tuning": Half(
        1,
        (0.9, 1.12),
        range(1),
        "Anna Mia Noah Omar Amy Hugh Ian Maya Owen Hannah Leo Priya Ahmed Emma "
        "Rome Ohio Maine Oman Hawaii Omaha Leeds Utah Tokyo Miami Lima Iowa "
        "Morning Large Cash Home Monday Never Both Later Mine None Email Me Bye Hi",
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
    "held-out": Half(
        3,
        (0.94, 1.07),
        range(3, 5),
        "Ava Eve Joe Mona Nina Ali Hana Liam Uma Ben Ruth Mei Aaron Zoe "
        "Maui Nome Reno Ghana Milan Yemen Perth Oslo Idaho Bath Hanoi Peru "
        "Noon Small Blue Hello Sunday Neither More Now Him Phone Window Half Why Help",
        (
            "The engineer can come on Wednesday between eight and one. Someone must be at home "
            "to let her in, and the water will be off for about half an hour.",
            "Your prescription is ready at the pharmacy on Mill Lane. It is open until seven, "
            "and you will need to show something with your name and address on it.",
            "That room has a view of the harbour and a small balcony. Breakfast is included, "
            "and you can cancel without charge until the day before you arrive.",
            "I have blocked the old card and ordered a new one. It will come by post early next "
            "week, and the number that you use at the machine stays the same.",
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
