"""Time from the end of speech to the first reply audio, with the local engine on two cores.

    python -m benchmarks.voice_to_voice [--rounds 3]

Each question is spoken in real time to a server, with server_vad. The same models also answer it in
series after the VAD's wait, on both cores, with the same history and no reuse of the prompt. They
take turns, so use a quiet machine.
"""

import argparse
import asyncio
import os
import time
from collections import defaultdict
from contextlib import AsyncExitStack, aclosing
from statistics import median

import numpy as np
import psutil

from antiphon_engine.audio.pcm import Pcm, join, resample
from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.contract.engine import Message, ReplyRequest, Turn
from antiphon_engine.contract.parts import Generated
from antiphon_engine.onnx_kit.threads import threads_per_call, usable_cores
from antiphon_engine.piper.voice import PiperVoice
from antiphon_engine.smollm.chat import LocalChat
from antiphon_engine.text.clauses import ClauseSplitter
from antiphon_engine.whisper.recogniser import WhisperRecogniser
from tests.support.librispeech import RATE_HZ, say_live
from tests.support.server import COMPLETED, Caller, Server, fixture, server_process

QUESTIONS = ("capital.wav", "germany.wav", "weather.wav", "five_words.wav", "story.wav")
INSTRUCTIONS = "You are a voice assistant. Answer in one or two short sentences."
MAX_OUTPUT_TOKENS = 48
AUDIO = "response.output_audio.delta"
SILENCE = np.zeros(60 * RATE_HZ, np.int16)
OURS = "Antiphon"
SERIES = ("in series, after the first clause", "in series, after the whole reply")
STAGES = {
    "input_audio_buffer.speech_stopped": "VAD",
    COMPLETED: "transcript",
    "response.created": "1st token",
    AUDIO: "audio",
}


def speech(name: str) -> Pcm:
    """A fixture, cut at its last audible sample."""
    samples = fixture(name)
    return samples[: np.flatnonzero(abs(samples) > 300)[-1]]


class Series:
    """Transcribe, then write the reply, then speak it."""

    def __init__(self) -> None:
        self.parts = self.whisper, self.chat, self.voice = (
            WhisperRecogniser(None, VoiceDetector()),
            LocalChat(None, None, cache_bytes=0),
            PiperVoice(None),
        )

    async def answer_s(self, said: Pcm, history: list[Message]) -> tuple[float, float]:
        """Speaking after the reply's first clause is written, and after all of it."""
        clip = resample(join([said, SILENCE[: RATE_HZ // 5]]), RATE_HZ, 16_000)
        began = time.perf_counter()
        async with self.whisper.open_segment(Turn("series")) as segment:
            segment.feed(clip)
            segment.end()
            heard = "".join([output.text async for output in segment])
        asked = (*history, Message("user", heard))
        request = ReplyRequest(INSTRUCTIONS, asked, max_output_tokens=MAX_OUTPUT_TOKENS)
        splitter, clauses, first_clause_at = ClauseSplitter(), [], 0.0
        async for output in self.chat.generate(request):
            is_text = isinstance(output, Generated)
            clauses += splitter.push(output.text) if is_text else splitter.flush()
            if clauses and not first_clause_at:
                first_clause_at = time.perf_counter()
        written_at = time.perf_counter()
        async with aclosing(self.voice.speak(clauses[0], "alloy", 1.0)) as audio:
            await anext(audio)
        whole_s = time.perf_counter() - began
        return whole_s - (written_at - first_clause_at), whole_s


class Conversation:
    def __init__(self, server: Server, caller: Caller) -> None:
        self.history: list[Message] = []
        self._caller = caller
        self._process = psutil.Process(server.process.pid)
        self._played_at = 0.0

    async def turn(self, said: Pcm) -> dict[str, float]:
        """Seconds from the end of speech to each stage, and the CPU seconds until the audio."""
        caller = self._caller
        await asyncio.sleep(self._played_at + 0.2 - time.perf_counter())
        await say_live(caller, said)
        ended, cpu_before_s = time.perf_counter(), self._cpu_s()
        microphone = asyncio.create_task(say_live(caller, SILENCE))
        times: dict[str, float] = {}
        while "audio" not in times:
            event = await caller.until(*STAGES)
            times[STAGES[event["type"]]] = time.perf_counter() - ended
        times["CPU"] = self._cpu_s() - cpu_before_s
        reply, times["stalled"] = await self._play()
        microphone.cancel()
        self.history.append(Message("user", caller.all(COMPLETED)[-1]["transcript"]))
        self.history.append(Message("assistant", reply["output"][0]["content"][0]["transcript"]))
        await self._until_idle()
        return times

    async def _play(self) -> tuple[dict, float]:
        """The finished reply, and how long its player ran dry."""
        event, stalled_s, self._played_at = self._caller.events[-1], 0.0, time.perf_counter()
        while event["type"] == AUDIO:
            late_s = max(0, time.perf_counter() - self._played_at)
            stalled_s += late_s
            self._played_at += late_s + len(event["delta"]) * 3 / 8 / RATE_HZ
            event = await self._caller.until(AUDIO, "response.done")
        return event["response"], stalled_s

    async def _until_idle(self) -> None:
        """A server reads the history while its reply plays, which must not slow the other."""
        while True:
            before_s = self._cpu_s()
            await asyncio.sleep(0.15)
            if self._cpu_s() - before_s < 0.015:
                return

    def _cpu_s(self) -> float:
        return sum(self._process.cpu_times()[:2])


async def barge_in_s(server: Server) -> tuple[float, float]:
    """From speech_started to the last audio of the reply (0 if none follows), and to its end."""
    async with server.connect() as caller:
        await caller.type("Please tell me a long story about a dragon.")
        await caller.send("response.create")
        await caller.until(AUDIO)
        speaking = asyncio.create_task(say_live(caller, speech("interrupt.wav")))
        await caller.until("input_audio_buffer.speech_started")
        started = last_audio = time.perf_counter()
        while (await caller.until(AUDIO, "response.done"))["type"] == AUDIO:
            last_audio = time.perf_counter()
        speaking.cancel()
        return last_audio - started, time.perf_counter() - started


async def converse(server: Server, series: Series, times: dict) -> None:
    """One conversation, whose figures are added to `times`."""
    async with server.connect(turn_detection={"type": "server_vad"}) as caller:
        await caller.update(instructions=INSTRUCTIONS, max_output_tokens=MAX_OUTPUT_TOKENS)
        call = Conversation(server, caller)
        for said in map(speech, QUESTIONS):
            answers_s = await series.answer_s(said, call.history)
            for stage, seconds in (await call.turn(said)).items():
                times[OURS][stage].append(seconds)
            for name, seconds in zip(SERIES, answers_s, strict=True):
                times[name]["audio"].append(times[OURS]["VAD"][-1] + seconds)


def show(times: dict) -> None:
    columns = (*STAGES.values(), "CPU")
    print("Median seconds from the end of speech to each stage, and CPU seconds until the audio.")
    print(" " * 34, *(f"{column:>10}" for column in (*columns, "worst", "stalled", "our share")))
    for name, stages in times.items():
        cells = [f"{median(stages[column]):.2f}" if column in stages else "" for column in columns]
        cells.append(f"{max(stages['audio']):.2f}")
        stalls = [seconds > 0.1 for seconds in stages.get("stalled", ())]
        cells.append(f"{sum(stalls)} of {len(stalls)}" if stalls else "")
        cells.append(f"{median(times[OURS]['audio']) / median(stages['audio']):.2f}")
        print(f"{name:<34}", *(f"{cell:>10}" for cell in cells))


async def main(args: argparse.Namespace) -> None:
    series = Series()
    times: dict = defaultdict(lambda: defaultdict(list))
    async with AsyncExitStack() as parts:
        for part in series.parts:
            parts.push_async_callback(part.aclose)
            await part.start()
        with server_process("--engine=local") as server:
            for _ in range(args.rounds):
                await converse(server, series, times)
            last_audio_s, done_s = await barge_in_s(server)
    show(times)
    print(f"At a barge-in, audio ended after {last_audio_s:.3f} s, the reply after {done_s:.3f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="conversations of five turns")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    assert threads_per_call() == usable_cores(), "the series must have every core"
    asyncio.run(main(parser.parse_args()))
