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
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm
from antiphon_engine.kokoro.voices import PUBLISHED
from antiphon_engine.onnx_kit.store import hub_file

VOICES = {
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "john": "en/en_US/john/medium/en_US-john-medium.onnx",
    "cori": "en/en_GB/cori/high/en_GB-cori-high.onnx",
}
_KOKORO_VOICES = tuple(name for name in PUBLISHED if name.startswith(("a", "b")))
# Piper spells out a hum unless it is given the sounds.
_MM, _MM_HM = "[[m\u02d0]].", "[[\u0259mh\u02c8\u0259m]]."
_UH_HUH = "[[\u02cc\u028c\u02d0h\u02c8\u028c\u02d0]]."
# The rules were tuned on these. Piper says this "uh-huh" as one syllable, more like "huh".
TEN_BACKCHANNELS = (
    *(_MM_HM, "[[\u028ch\u02c8\u028c]].", "Yeah.", "Okay.", "Right."),
    *("Yes.", "Sure.", "I see.", "Oh, yeah.", "Great."),
)
COMMANDS = ("No.", "Stop.", "Wait.")


@dataclass(frozen=True)
class Half:
    """The halves share no reply, single word, take, room, recording, speaker or Kokoro voice."""

    seed: int
    pitches: tuple[float, ...]
    """Each of Piper's voices is shifted by each of these, as by a larger or a smaller speaker."""
    digit_takes: range
    words: str
    """Names, places and answers, each of which is said alone."""
    replies: tuple[str, ...]
    kokoro_voices: tuple[str, ...]
    """They say the backchannels and the objections. Some of Piper's babble on so short a text."""
    backchannels: tuple[str, ...]
    objections: tuple[str, ...]
    """Short speech that is meant to stop the reply."""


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
        _KOKORO_VOICES[::2],
        (
            *(_UH_HUH, "Hmm.", "Great.", "Cool.", "Wow.", "Got it.", "Gotcha.", "Perfect."),
            *("Exactly.", "Oh, okay.", "Sounds good.", "Yep.", "Alright.", "Ah.", "Oh.", "Aha."),
        ),
        ("What?", "Why?", "How?", "Who?", "Wrong.", "Sorry?"),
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
        _KOKORO_VOICES[1::2],
        # These and the objections are model-written, with no sight of the rules.
        (
            *(_MM_HM, "Yeah.", _UH_HUH, "Okay.", "Right.", "Yeah.", _MM_HM, "Oh, okay.", _UH_HUH),
            *("I see.", "Yeah, yeah.", _MM, "Okay.", "Sure.", "Yeah.", "Got it.", _MM_HM, "Yep."),
            *("Oh, wow.", "That makes sense."),
        ),
        (
            *("Wait.", "Stop.", "Hold on.", "No.", "No, no, no.", "Hang on.", "Sorry, what?"),
            *("Actually, no.", "That's wrong.", "Excuse me.", "One second.", "Go back."),
            *("Never mind.", "Cancel that.", "Yeah, but...", "Representative."),
            *("Say that again?", "Slow down.", "No, Thursday.", "Okay, stop."),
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
