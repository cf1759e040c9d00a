"""Cascade parts that do as a test tells them, and record what they were given."""

import asyncio
from contextlib import asynccontextmanager
from functools import cache

import numpy as np

from antiphon_engine.audio.pcm import join
from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.contract.engine import ModelInfo, Usage
from antiphon_engine.contract.parts import Finished, Generated, Progress

HANG = object()
"""In a script: give nothing more."""


@cache
def detector():
    return VoiceDetector()


class ScriptedPart:
    info = ModelInfo("scripted", "listening")
    is_closed = False

    async def start(self):
        pass

    async def aclose(self):
        self.is_closed = True


async def play(step):
    """Exceptions are raised, events are awaited, and anything else is an output."""
    if isinstance(step, Exception):
        raise step
    if step is HANG or isinstance(step, asyncio.Event):
        await (asyncio.Event() if step is HANG else step).wait()
        return []
    return [step]


class ScriptedSegment:
    def __init__(self, script):
        self.script = script
        self.chunks, self.hints_at_samples = [], []
        self.ended = asyncio.Event()

    @property
    def audio(self):
        return join(self.chunks)

    def feed(self, samples):
        assert len(samples) and not self.ended.is_set()
        self.chunks.append(samples)

    def expect_pause(self):
        self.hints_at_samples.append(len(self.audio))

    def pause(self, silent_samples=0):
        pass

    def end(self):
        self.ended.set()

    async def __aiter__(self):
        for step in self.script:
            if step is None:
                return
            for output in await play(step):
                yield output
        await self.ended.wait()
        yield Progress("", len(self.audio))


class ScriptedRecogniser(ScriptedPart):
    """Each segment plays the next script, where None stops it early, then waits for its end."""

    max_streams = 4
    max_conversations = None
    kv_capacity_tokens = None
    gives_drafts = False
    reads_windows = reads_context = False
    healthy = True
    restarts = end_tokens = text_lag_samples = 0
    strained = False

    def __init__(self, *scripts, max_segment_samples=160_000):
        self.scripts = list(scripts)
        self.max_segment_samples = max_segment_samples
        self.segments = []
        self.is_back = asyncio.Event()
        self.is_back.set()

    async def wait_healthy(self):
        await self.is_back.wait()

    @asynccontextmanager
    async def open_segment(self, turn, priority):
        self.segments.append(ScriptedSegment(self.scripts.pop(0) if self.scripts else []))
        yield self.segments[-1]


class ScriptedModel(ScriptedPart):
    """Each request plays the next script, in which a string is one token."""

    calls_tools = False

    def __init__(self, *scripts):
        self.scripts = list(scripts)
        self.requests = []
        self.tokens = 0
        self.running = 0

    async def generate(self, request, priority):
        self.requests.append(request)
        self.running += 1
        try:
            count = 0
            for step in self.scripts.pop(0):
                for output in await play(step):
                    count += 1
                    self.tokens += 1
                    yield Generated(output, Usage(7, count)) if isinstance(output, str) else output
            yield Finished(Usage(7, count), hit_limit=False)
        finally:
            self.running -= 1


class ScriptedVoice(ScriptedPart):
    """Each clause plays the next script, or else gets half a second of audio."""

    rate_hz = 22_050
    restarts = 0
    strained = False

    def __init__(self, *scripts):
        self.scripts = list(scripts)
        self.said = []
        self.priorities = []
        self.has_spoken = asyncio.Event()

    async def speak(self, text, voice, speed, priority):
        self.priorities.append(priority)
        self.said.append(text)
        self.has_spoken.set()
        for step in self.scripts.pop(0) if self.scripts else [np.ones(11_025, np.int16)]:
            for samples in await play(step):
                yield samples
