"""What interrupts a reply: its own echo, sentences, backchannels and commands.

    python -m benchmarks.interruptions LibriSpeech/test-other [--half HALF] [--only TEXT] [FLAGS]

The folder is the one that benchmarks.accuracy takes, and the flags are those of `antiphon serve`.
Each trial is a new call with one reply. It drives a real session and recogniser on the audio's
clock, so a busy machine changes nothing, and the times leave out the recogniser's own.
"""

import argparse
import asyncio
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, product
from pathlib import Path

import numpy as np

from antiphon_engine.audio.echo import EchoDetector
from antiphon_engine.audio.files import read_audio
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm
from antiphon_engine.audio.vad import FRAME_MS, FRAME_SAMPLES, VadStream, VoiceDetector
from antiphon_engine.contract import engine as contract
from antiphon_server.runtime.engine_calls import EngineCalls
from antiphon_server.runtime.observers.usage import UsageMeter
from antiphon_server.runtime.service import Service
from antiphon_server.session import events
from antiphon_server.session.commands import AppendAudio
from antiphon_server.session.context import Context
from antiphon_server.session.core import Session
from antiphon_server.session.inputs import SpeechScores
from antiphon_server.session.settings import SessionSettings
from antiphon_server.setup.judges import build_judges
from benchmarks import call_audio
from benchmarks.call_audio import (
    BACKCHANNELS,
    COMMANDS,
    HALVES,
    OTHER_WORDS,
    VOICES,
    at_speaking_level,
)
from benchmarks.turn_detection import clips
from tests.support.server import serving

ECHO_CALLS = 64
PROMPT_MS = 800
HEARD_FOR_SAMPLES = 2 * LISTEN_RATE_HZ
LEAD_IN_FRAMES = 3
INPUT = {
    "format": {"rate": LISTEN_RATE_HZ},
    "transcription": {"language": "en"},
    "turn_detection": {"type": "server_vad", "create_response": False},
}


@dataclass(frozen=True)
class Call:
    text: str
    reply: Pcm
    frames: Pcm
    """What the microphone gives from the moment that the reply is sent."""
    speech_start_ms: int


class Calls:
    def __init__(self, half: str, cache: Path) -> None:
        self._half, self._cache = HALVES[half], cache
        voices = cycle(("ljspeech", "john"))
        self._replies = [
            (text, at_speaking_level(call_audio.say(text, voice, 1.0, cache)))
            for text, voice in zip(self._half.replies, voices, strict=False)
        ]

    def words(self, texts: tuple[str, ...]) -> list[Pcm]:
        takes = product(texts, VOICES, self._half.paces)
        return [call_audio.say(text, voice, pace, self._cache) for text, voice, pace in takes]

    def over_replies(self, sounds: list[Pcm | None], *, has_echo: bool) -> Iterator[Call]:
        rng = np.random.default_rng(self._half.seed)
        for sound, (text, reply) in zip(sounds, cycle(self._replies), strict=False):
            start, length, mix = 0, len(reply) + LISTEN_RATE_HZ, []
            if sound is not None:
                start = int(rng.uniform(0.5, 4) * LISTEN_RATE_HZ)
                length = start + HEARD_FOR_SAMPLES
                mix.append((start - LEAD_IN_FRAMES * FRAME_SAMPLES, sound))
            if has_echo:
                gain_db, delay_ms = rng.uniform(-35, -10), rng.uniform(100, 600)
                mix.append((0, call_audio.echo_of(reply, gain_db, delay_ms, rng)))
            line = call_audio.down_the_line(mix, length - length % FRAME_SAMPLES, rng)
            yield Call(text, reply, line.reshape(-1, FRAME_SAMPLES), start * 1000 // LISTEN_RATE_HZ)


async def from_first_word(samples: Pcm, detector: VoiceDetector) -> Pcm:
    lead_in = np.zeros(LEAD_IN_FRAMES * FRAME_SAMPLES, np.int16)
    samples = np.concatenate((lead_in, at_speaking_level(samples)[: 2 * HEARD_FOR_SAMPLES]))
    voiced = np.array(await detector.score(VadStream(), samples)) >= 0.5
    first = int(np.argmax(voiced[:-2] & voiced[1:-1] & voiced[2:]))
    return samples[max(0, first - LEAD_IN_FRAMES) * FRAME_SAMPLES :]


async def interrupted_at_ms(
    call: Call, scores: list[float], service: Service, *, screens: bool
) -> int | None:
    told: list[events.SessionEvent] = []
    engine, progressed, now_s = service.engine, asyncio.Event(), 0.0
    meter = UsageMeter(service.metrics, "benchmark", LISTEN_RATE_HZ)

    async def on_engine_event(event: contract.EngineEvent) -> None:
        assert not isinstance(event, contract.Failed), event
        port.note(event)
        session.receive(event, now_s)
        progressed.set()

    async with engine.open_session(on_engine_event) as listener, asyncio.TaskGroup() as tasks:
        port = EngineCalls(listener, tasks, on_engine_event, meter)
        settings = SessionSettings.model_validate({"audio": {"input": INPUT}})
        info = replace(engine.info, output_rate_hz=LISTEN_RATE_HZ)
        judges = build_judges(info, "intent" if screens else "speech")
        session = Session(Context("sess_1", settings, info, port, told.append, judges))
        session.receive(contract.ReplyStarted("resp_1"), now_s)
        session.receive(contract.ReplyText("resp_1", call.text), now_s)
        session.receive(contract.ReplyAudio("resp_1", call.reply), now_s)
        session.receive(contract.ReplyEnded("resp_1"), now_s)
        try:
            for count, (frame, score) in enumerate(zip(call.frames, scores, strict=True), 1):
                now_s = count * FRAME_MS / 1000
                session.receive(AppendAudio(frame.tobytes()), now_s)
                session.receive(SpeechScores([score]), now_s)
                while not session.takes_input:
                    progressed.clear()
                    await progressed.wait()
                if any(isinstance(event, events.SpeechStarted) for event in told):
                    return count * FRAME_MS - call.speech_start_ms
            return None
        finally:
            port.stop()


def added_cpu_ms_per_s(calls: list[Call], scores: list[list[float]], *, plays: bool) -> float:
    began_s = time.thread_time()
    for call, call_scores in zip(calls, scores, strict=True):
        echo = EchoDetector(LISTEN_RATE_HZ)
        for chunk in np.array_split(call.reply, len(call.reply) * 5 // LISTEN_RATE_HZ):
            if plays:
                echo.play(chunk)
        for frame, score in zip(call.frames, call_scores, strict=True):
            echo.hears_echo(frame, is_speech=score >= 0.35)
    audio_s = sum(call.frames.size for call in calls) / LISTEN_RATE_HZ
    return (time.thread_time() - began_s) * 1000 / audio_s


def summary(name: str, calls: list[Call], times_ms: list[int | None]) -> str:
    stops_ms = [time_ms for time_ms in times_ms if time_ms is not None]
    share = f"{len(stops_ms)} of {len(calls)}"
    if name == "Echo alone":
        minutes = sum(len(call.reply) for call in calls) / LISTEN_RATE_HZ / 60
        return f"{share}: {len(stops_ms) / minutes:.2f} a minute of {minutes:.1f}"
    if name.startswith("Sentences"):
        share += f", {sum(0 <= ms <= PROMPT_MS for ms in stops_ms)} within {PROMPT_MS} ms"
    return f"{share}; median {np.median(stops_ms):.0f} ms" if stops_ms else share


async def measure(folder: Path, half: str, only: str, cache: Path, flags: list[str]) -> None:
    recordings = map(read_audio, clips(folder, half))
    detector, source = VoiceDetector(), Calls(half, cache)
    sentences, backchannels, commands, other_words = [
        await asyncio.gather(*(from_first_word(sound, detector) for sound in sounds))
        for sounds in (recordings, *map(source.words, (BACKCHANNELS, COMMANDS, OTHER_WORDS)))
    ]
    rows = {
        "Echo alone": ([None] * ECHO_CALLS, True),
        "Sentences": (sentences * 3, False),
        "Sentences, with echo": (sentences * 3, True),
        "Backchannels": (backchannels, False),
        "Backchannels, with echo": (backchannels, True),
        "No, stop, wait": (commands, False),
        "No, stop, wait, with echo": (commands, True),
        "Other single words": (other_words, False),
    }
    print("| Replies interrupted by | `--interrupt-on speech` | `intent` |\n|---|---|---|")
    async with serving("--engine", "local", "--transcribe-only", *flags) as server:
        for name, (sounds, has_echo) in rows.items():
            if only not in name:
                continue
            calls = list(source.over_replies(sounds, has_echo=has_echo))
            scoring = (detector.score(VadStream(), call.frames.ravel()) for call in calls)
            scores, cells = await asyncio.gather(*scoring), []
            for screens in (False, True):
                times_ms = [
                    await interrupted_at_ms(*trial, server.service, screens=screens)
                    for trial in zip(calls, scores, strict=True)
                ]
                cells.append(summary(name, calls, times_ms))
            print(f"| {' | '.join([name, *cells])} |", flush=True)
            if name == "Echo alone":
                busy, idle = (added_cpu_ms_per_s(calls, scores, plays=on) for on in (True, False))
                print(f"| Added CPU a second | | {busy:.1f} ms; {idle:.2f} ms with no reply |")
    detector.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--half", choices=HALVES, default="held-out")
    parser.add_argument("--only", default="", help="the rows whose name holds this text")
    takes = Path(tempfile.gettempdir(), "antiphon-takes")
    parser.add_argument("--cache", type=Path, default=takes, help="where Piper's takes are kept")
    options, flags = parser.parse_known_args()
    asyncio.run(measure(options.folder, options.half, options.only, options.cache, flags))


if __name__ == "__main__":
    main()
