"""Speech over a reply: what stops the reply wrongly, and which words are lost.

    python -m benchmarks.interruptions LibriSpeech/test-other DIGITS VOICES [--only TEXT]

The first folder is the one that benchmarks.accuracy takes, DIGITS is the `recordings` folder of the
Free Spoken Digit Dataset, and VOICES has Kokoro's voice files. Other flags are those of `antiphon
serve`. Each trial is a new call with one reply. It drives a real session and recogniser on the
audio's clock, so a busy machine changes nothing, and the times leave out the recogniser's own.
"""

import argparse
import asyncio
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, product
from pathlib import Path
from typing import NamedTuple

import numpy as np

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
from antiphon_server.session.inputs import InputStalled, SessionInput, SpeechScores
from antiphon_server.session.settings import SessionSettings
from antiphon_server.setup.judges import build_judges
from benchmarks import call_audio
from benchmarks.call_audio import COMMANDS, HALVES, TEN_BACKCHANNELS, VOICES
from benchmarks.turn_detection import clips
from tests.support import kokoro_clips, line_audio, spoken_digits
from tests.support.bare_session import RecordingTools
from tests.support.line_audio import at_speaking_level
from tests.support.server import serving

ECHO_CALLS = 64
TAKES_OF_A_TEXT = 6
PROMPT_MS = 800
HEARD_FOR_SAMPLES = 2 * LISTEN_RATE_HZ
LEAD_IN_FRAMES = 3
INPUT = {
    "format": {"rate": LISTEN_RATE_HZ},
    "transcription": {"language": "en"},
    "turn_detection": {"type": "server_vad", "create_response": False},
}


class Said(NamedTuple):
    samples: Pcm
    spellings: tuple[str, ...] = ()
    """For a single word, the ways in which a right transcript may have it."""
    label: str = ""

    @property
    def name(self) -> str:
        return self.spellings[0] if self.spellings else self.label


@dataclass(frozen=True)
class Call:
    text: str
    reply: Pcm
    frames: Pcm
    """What the microphone gives from the moment that the reply is sent.

    Its echo goes on even if the reply is stopped, which is harder than a real call.
    """
    speech_start_ms: int


class Result(NamedTuple):
    stopped_at_ms: int | None
    """From the start of the caller's speech."""
    transcript: str = ""
    """Of the turns that the caller's speech falls in."""
    drafts: tuple[str, ...] = ()
    """What the recogniser wrote at each pause. With none, a stop was for the speech's length."""


class Calls:
    def __init__(self, half: str, cache: Path) -> None:
        self.half, self._cache = HALVES[half], cache
        self._speakers = list(product(VOICES, self.half.pitches))
        self._replies = [
            (text, at_speaking_level(call_audio.say(text, voice, 1.0, cache)))
            for text, voice in zip(self.half.replies, cycle(("ljspeech", "john")), strict=False)
        ]

    def by_piper(self, texts: tuple[str, ...]) -> list[Said]:
        return [
            Said(call_audio.say(text, voice, pitch, self._cache), label=f"{voice}: {text}")
            for text, (voice, pitch) in product(texts, self._speakers)
        ]

    def by_kokoro(self, texts: tuple[str, ...], folder: Path) -> list[Said]:
        """The half's voices take turns."""
        takes = [text for text in texts for _ in range(TAKES_OF_A_TEXT)]
        orders = [
            ("en-US" if voice.startswith("a") else "en-GB", voice, text)
            for text, voice in zip(takes, cycle(self.half.kokoro_voices), strict=False)
        ]
        spoken = zip(kokoro_clips.said(folder, orders), orders, strict=True)
        return [Said(samples, label=f"{voice}: {text}") for samples, (_, voice, text) in spoken]

    def words(self) -> list[Said]:
        return [
            Said(call_audio.say(f"{word}.", *speaker, self._cache), (word.lower(),))
            for word, speaker in zip(self.half.words.split(), cycle(self._speakers), strict=False)
        ]

    def digits(self, folder: Path) -> list[Said]:
        return [
            Said(said.samples, (str(said.digit), spoken_digits.WORDS[said.digit]))
            for said in spoken_digits.read_recordings(folder, self.half.digit_takes)
        ]

    def over_replies(self, sounds: list[Pcm | None], *, has_echo: bool) -> Iterator[Call]:
        rng = np.random.default_rng(self.half.seed)
        for sound, (text, reply) in zip(sounds, cycle(self._replies), strict=False):
            start, length, mix = 0, len(reply) + LISTEN_RATE_HZ, []
            if sound is not None:
                start = int(rng.uniform(0.5, 4) * LISTEN_RATE_HZ)
                length = start + HEARD_FOR_SAMPLES
                mix.append((start - LEAD_IN_FRAMES * FRAME_SAMPLES, sound))
            if has_echo:
                gain_db, delay_ms = rng.uniform(-35, -10), rng.uniform(100, 600)
                mix.append((0, line_audio.echo_of(reply, gain_db, delay_ms, rng)))
            line = line_audio.down_the_line(mix, length - length % FRAME_SAMPLES, rng)
            yield Call(text, reply, line.reshape(-1, FRAME_SAMPLES), start * 1000 // LISTEN_RATE_HZ)


async def from_first_word(samples: Pcm, detector: VoiceDetector) -> Pcm:
    lead_in = np.zeros(LEAD_IN_FRAMES * FRAME_SAMPLES, np.int16)
    samples = np.concatenate((lead_in, at_speaking_level(samples)[: 2 * HEARD_FOR_SAMPLES]))
    voiced = np.array(await detector.score(VadStream(), samples)) >= 0.5
    first = int(np.argmax(voiced[:-2] & voiced[1:-1] & voiced[2:]))
    return samples[max(0, first - LEAD_IN_FRAMES) * FRAME_SAMPLES :]


class Trial:
    """One call, on a session of its own."""

    def __init__(self, call: Call, service: Service) -> None:
        self._call, self._service = call, service
        self._told: list[events.SessionEvent] = []
        self._drafts: list[str] = []
        self._progressed = asyncio.Event()
        self._now_ms = 0

    async def run(self, scores: list[float], *, wants_words: bool) -> Result:
        service, call = self._service, self._call
        meter = UsageMeter(service.metrics, "benchmark", LISTEN_RATE_HZ)
        settings = SessionSettings.model_validate({"audio": {"input": INPUT}})
        info = replace(service.engine.info, output_rate_hz=LISTEN_RATE_HZ)
        judges = build_judges(info, service.config.interrupt_on)
        async with service.engine.open_session(self._on_event) as engine, asyncio.TaskGroup() as g:
            self._port = port = EngineCalls(engine, g, self._on_event, meter, lambda _: None)
            context = Context("sess", settings, info, port, self._told.append, judges)
            self._session = Session(context, RecordingTools())
            self._receive(contract.ReplyStarted("resp"))
            self._receive(contract.ReplyText("resp", call.text))
            self._receive(contract.ReplyAudio("resp", call.reply))
            self._receive(contract.ReplyEnded("resp"))
            try:
                return await self._talk(scores, wants_words)
            finally:
                port.stop()

    async def _talk(self, scores: list[float], wants_words: bool) -> Result:
        stopped_at_ms = None
        for frame, score in zip(self._call.frames, scores, strict=True):
            await self._say(frame, score)
            if stopped_at_ms is None and any(
                isinstance(event, events.SpeechStarted) for event in self._told
            ):
                stopped_at_ms = self._now_ms - self._call.speech_start_ms
                if not wants_words:
                    break
        if not wants_words:
            return Result(stopped_at_ms, drafts=tuple(self._drafts))
        for _ in range(1000 // FRAME_MS):
            await self._say(np.zeros(FRAME_SAMPLES, np.int16), 0)
        self._now_ms += 1000 * len(self._call.reply) // LISTEN_RATE_HZ
        self._receive(InputStalled())
        while not self._session.at_rest:
            await self._wait()
        return Result(stopped_at_ms, self._transcript(), tuple(self._drafts))

    def _transcript(self) -> str:
        start_ms, starts, turn_ids, texts = self._call.speech_start_ms, {}, set(), []
        for event in self._told:
            match event:
                case events.SpeechStarted(turn_id, at_ms):
                    starts[turn_id] = at_ms
                case events.SpeechStopped(turn_id, at_ms):
                    if starts[turn_id] < start_ms + 300 and start_ms < at_ms:
                        turn_ids.add(turn_id)
                case events.TranscriptCompleted(turn_id, text) if turn_id in turn_ids:
                    texts.append(text)
        return " ".join(texts)

    async def _say(self, frame: Pcm, score: float) -> None:
        self._now_ms += FRAME_MS
        self._receive(AppendAudio(frame.tobytes()))
        self._receive(SpeechScores([score]))
        while not self._session.takes_input:
            await self._wait()

    async def _wait(self) -> None:
        self._progressed.clear()
        await self._progressed.wait()

    def _receive(self, received: SessionInput) -> None:
        self._session.receive(received, self._now_ms / 1000)

    async def _on_event(self, event: contract.EngineEvent) -> None:
        assert not isinstance(event, contract.Failed), event
        self._port.note(event)
        if isinstance(event, contract.Draft):
            self._drafts.append(event.text)
        self._receive(event)
        self._progressed.set()


def stops(name: str, calls: list[Call], results: list[Result]) -> str:
    stops_ms = [result.stopped_at_ms for result in results if result.stopped_at_ms is not None]
    share = f"{len(stops_ms)} of {len(calls)}"
    if name == "Echo alone":
        minutes = sum(len(call.reply) for call in calls) / LISTEN_RATE_HZ / 60
        return f"{share}: {len(stops_ms) / minutes:.2f} a minute of {minutes:.1f}"
    if name.startswith("Sentences"):
        share += f", {sum(0 <= ms <= PROMPT_MS for ms in stops_ms)} within {PROMPT_MS} ms"
    return f"{share}; median {np.median(stops_ms):.0f} ms" if stops_ms else share


def losses(said: list[Said], results: list[Result]) -> list[str]:
    """How many words left no transcript, and how many left one with other words."""
    heard = [set(re.findall(r"\w+", result.transcript.lower())) for result in results]
    pairs = list(zip(said, heard, strict=True))
    wrong = sum(bool(words) and words.isdisjoint(word.spellings) for word, words in pairs)
    return [str(heard.count(set())), str(wrong)]


async def measure(options: argparse.Namespace, flags: list[str]) -> None:
    detector, source = VoiceDetector(), Calls(options.half, options.cache)
    half = source.half
    rows: dict[str, list[Said]] = {"Echo alone": []}
    for name, said in {
        "Digits": source.digits(options.digits),
        "Names, places and answers": source.words(),
        "Ten backchannels": source.by_piper(TEN_BACKCHANNELS),
        "Backchannels": source.by_kokoro(half.backchannels, options.voices),
        "Objections": source.by_kokoro(half.objections, options.voices),
        "No, stop, wait": source.by_piper(COMMANDS),
        "Sentences": [Said(read_audio(path)) for path in clips(options.folder, options.half)],
    }.items():
        rows |= {f"{name}, no echo": said, f"{name}, with echo": said}
    print("| Over a reply | Stopped it | No transcript | Misheard |\n|---|---|---|---|")
    async with serving("--engine", "local", "--transcribe-only", *flags) as server:
        for name, said in rows.items():
            if not re.search(options.only, name):
                continue
            sounds: list[Pcm | None] = [await from_first_word(s.samples, detector) for s in said]
            has_echo, wants_words = not name.endswith("no echo"), bool(said and said[0].spellings)
            calls = list(source.over_replies(sounds or [None] * ECHO_CALLS, has_echo=has_echo))
            scoring = (detector.score(VadStream(), call.frames.ravel()) for call in calls)
            results = [
                await Trial(call, server.service).run(scores, wants_words=wants_words)
                for call, scores in zip(calls, await asyncio.gather(*scoring), strict=True)
            ]
            words = losses(said, results) if wants_words else ["", ""]
            print(f"| {' | '.join([name, stops(name, calls, results), *words])} |", flush=True)
            if options.verbose:
                for index, result in enumerate(results):
                    print(index, said[index].name if said else "", result)
    detector.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("digits", type=Path)
    parser.add_argument("voices", type=Path)
    parser.add_argument("--half", choices=HALVES, default="held-out")
    parser.add_argument("--only", default="", help="the rows whose name matches this pattern")
    parser.add_argument("--verbose", action="store_true", help="print each trial's result")
    takes = Path(tempfile.gettempdir(), "antiphon-takes")
    parser.add_argument("--cache", type=Path, default=takes, help="where Piper's takes are kept")
    asyncio.run(measure(*parser.parse_known_args()))


if __name__ == "__main__":
    main()
