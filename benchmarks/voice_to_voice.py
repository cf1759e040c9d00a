"""Time from the end of speech to the first reply audio, with the local engine.

    python -m benchmarks.voice_to_voice [--rounds 3]

Each question is spoken in real time to a server with server_vad. In the same run the same models
answer it in series after the VAD's wait, with the same history and no reuse of the prompt. Use a
quiet machine.
"""

import argparse
import asyncio
import time
from collections import defaultdict
from contextlib import aclosing
from statistics import median

import numpy as np

from antiphon_engine.audio.pcm import Pcm, join, resample
from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.cascade.clauses import ClauseSplitter
from antiphon_engine.contract.engine import Message, ReplyRequest, Turn
from antiphon_engine.contract.parts import Generated
from antiphon_engine.piper.voice import PiperVoice
from antiphon_engine.smollm.chat import LocalChat
from antiphon_engine.whisper.recogniser import WhisperRecogniser
from benchmarks.accuracy import RATE_HZ, say_live
from tests.support.server import COMPLETED, Caller, Server, fixture, server_process

QUESTIONS = ("capital.wav", "germany.wav", "weather.wav", "five_words.wav", "story.wav")
INSTRUCTIONS = "You are a voice assistant. Answer in one or two short sentences."
MAX_OUTPUT_TOKENS = 48
AUDIO = "response.output_audio.delta"
SILENCE = np.zeros(30 * RATE_HZ, np.int16)


def speech(name: str) -> Pcm:
    """A fixture, cut at its last audible sample."""
    samples = fixture(name)
    return samples[: np.flatnonzero(abs(samples) > 300)[-1]]


class Series:
    """Transcribe, then write the reply, then speak it."""

    def __init__(self) -> None:
        self.parts = self.whisper, self.chat, self.voice = (
            WhisperRecogniser(None, None, VoiceDetector()),
            LocalChat(None, None, cache_bytes=0),
            PiperVoice(None),
        )

    async def answer_s(self, said: Pcm, history: list[Message]) -> tuple[float, float]:
        """Speaking after the whole reply is written, and after only its first clause."""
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
        return whole_s, whole_s - (written_at - first_clause_at)


async def answer_s(caller: Caller, said: Pcm, history: list[Message]) -> tuple[float, float]:
    """The VAD's wait and the wait for audio, in one turn. Adds the turn to `history`."""
    await say_live(caller, said)
    ended = time.perf_counter()
    microphone = asyncio.create_task(say_live(caller, SILENCE))
    await caller.until("input_audio_buffer.speech_stopped")
    vad_s = time.perf_counter() - ended
    await caller.until(AUDIO)
    waited_s = time.perf_counter() - ended
    reply = (await caller.until("response.done"))["response"]
    # A caller listens to the reply before speaking again.
    duration_s = len(caller.reply_audio(reply["id"])) / 2 / RATE_HZ
    await asyncio.sleep(ended + waited_s + duration_s + 0.2 - time.perf_counter())
    microphone.cancel()
    history.append(Message("user", caller.all(COMPLETED)[-1]["transcript"]))
    history.append(Message("assistant", reply["output"][0]["content"][0]["transcript"]))
    return vad_s, waited_s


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


async def measure(server: Server, series: Series, rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = defaultdict(list)
    for _ in range(rounds):
        history: list[Message] = []
        async with server.connect(turn_detection={"type": "server_vad"}) as caller:
            await caller.update(instructions=INSTRUCTIONS, max_output_tokens=MAX_OUTPUT_TOKENS)
            for name in QUESTIONS:
                whole_s, clause_s = await series.answer_s(speech(name), history)
                vad_s, server_s = await answer_s(caller, speech(name), history)
                times["the VAD's wait"].append(vad_s)
                times["in series"].append(vad_s + whole_s)
                times["in series, first clause only"].append(vad_s + clause_s)
                times["through the server"].append(server_s)
        last_audio_s, done_s = await barge_in_s(server)
        times["speech_started to last audio"].append(last_audio_s)
        times["speech_started to response.done"].append(done_s)
    return times


async def main(rounds: int) -> None:
    series = Series()
    try:
        for part in series.parts:
            await part.start()
        with server_process("--engine", "local") as server:
            times = await measure(server, series, rounds)
    finally:
        for part in series.parts:
            await part.aclose()
    print(f"{'':<34}{'median':>9}{'worst':>9}{'count':>7}")
    for name, values in times.items():
        print(f"{name:<34}{median(values):>7.3f} s{max(values):>7.3f} s{len(values):>7}")
    for baseline in ("in series", "in series, first clause only"):
        ratio = median(times["through the server"]) / median(times[baseline])
        print(f"through the server / {baseline}: {ratio:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    asyncio.run(main(parser.parse_args().rounds))
