"""Watches what a running server hands to its engine, in the sessions opened from now on."""

import contextlib

import numpy as np


def record_turns(engine):
    """The list that will hold each `Turn`."""
    turns = []
    before_listening(engine, lambda turn, _: turns.append(turn))
    return turns


def record_audio(engine):
    """The list that will hold each chunk of samples, as the engine takes it."""
    chunks = []

    class Tapped:
        def __init__(self, audio):
            self._audio = audio

        def __getattr__(self, name):
            return getattr(self._audio, name)

        def __aiter__(self):
            return self

        async def __anext__(self):
            item = await anext(self._audio)
            if isinstance(item, np.ndarray):
                chunks.append(item)
            return item

    before_listening(engine, lambda _, audio: Tapped(audio))
    return chunks


def before_listening(engine, hook):
    """`hook(turn, audio)` may return a stand-in for the audio."""
    open_session = engine.open_session

    class Session:
        def __init__(self, session):
            self._session = session

        def __getattr__(self, name):
            return getattr(self._session, name)

        async def listen(self, turn, audio):
            await self._session.listen(turn, hook(turn, audio) or audio)

    @contextlib.asynccontextmanager
    async def spied(emit, priority):
        async with open_session(emit, priority) as session:
            yield Session(session)

    engine.open_session = spied
