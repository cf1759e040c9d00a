"""Recorded calls on virtual time, whose records are written when the test says.

@on_virtual_time
async def test_something(tmp_path):
    async with recorded_call(tmp_path) as call:
        await call.speak("amber apple")
        on_disk = call.write()      # what a kill would leave now
    call.record.detail()
"""

import asyncio
import contextlib

import numpy as np

from antiphon_engine.sim import words as sim_words
from antiphon_server.records.record import Record
from antiphon_server.runtime.service import Service
from antiphon_server.setup.config import Config
from tests.support.sim_speech import silence, speech
from tests.support.virtual_time import UNSET, connect

RATE_HZ = 24_000
DIGIT_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_SPOKEN = sim_words.VOCABULARY
_CHUNK_S = 0.1


def hear_digits(monkeypatch):
    """The simulator hears its first ten words as digits, and `digit_speech` says them."""
    monkeypatch.setattr(sim_words, "VOCABULARY", DIGIT_WORDS + _SPOKEN[10:])


def digit_speech(digits):
    return " ".join(_SPOKEN[int(digit)] for digit in digits)


def is_silent(frames):
    return not np.any(frames)


class RecordedCall:
    """A caller whose microphone runs in real time, with a write of the record every second."""

    def __init__(self, service, caller):
        self.service = service
        self.caller = caller
        self.id = caller.events[0]["session"]["id"]
        self.record = Record(service.recording.store.folder / "default" / self.id)
        self.sent = []
        self.after_write = lambda: None
        self._recorder = service.recording._recorders[self.id]
        self._chunks = 0

    async def send(self, samples):
        size = round(_CHUNK_S * RATE_HZ)
        for start in range(0, len(samples), size):
            chunk = samples[start : start + size]
            await asyncio.sleep(len(chunk) / RATE_HZ)
            await self.caller.say(chunk, chunk_bytes=2 * size)
            self.sent.append(chunk)
            self._chunks += 1
            if self._chunks % 10 == 0:
                self.write()

    async def speak(self, text, then_s=1.0):
        await self.send(speech(text, RATE_HZ))
        await self.pause(then_s)

    async def pause(self, seconds):
        await self.send(silence(seconds, RATE_HZ))

    def write(self):
        self._recorder.write()
        self.after_write()
        return self.record

    def stored_text(self):
        files = (self.record.folder / name for name in ("events.jsonl", "summary.json"))
        return "".join(file.read_text() for file in files if file.exists())


@contextlib.asynccontextmanager
async def recorded_call(folder, *, sim=None, turn_detection=UNSET, extensions=False, **config):
    options = {"step_ms": 0} | (sim or {})
    service = Service(Config(engine="sim", sim_options=options, record=str(folder), **config))
    service.recording.start = lambda: None
    await service.start()
    try:
        caller = await connect(service, turn_detection=turn_detection, extensions=extensions)
        call = RecordedCall(service, caller)
        yield call
        await asyncio.sleep(0.01)
        caller.leave(on_purpose=True)
        await asyncio.sleep(0.1)
        call.write()
    finally:
        await service.aclose()
