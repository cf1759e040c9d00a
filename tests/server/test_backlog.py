"""Appends that have queued up are applied as one."""

import asyncio
import base64
import json
from collections import deque

from antiphon_server.session.input_buffer import InputBuffer
from antiphon_server.transports.realtime.client_events import SessionResume
from antiphon_server.transports.realtime.dialect import Dialect
from antiphon_server.transports.realtime.link import LinkClosed
from tests.support.server import COMPLETED, INSTANT, serving
from tests.support.sim_speech import speech, words

CHUNK_BYTES = 960


class QueuedLink:
    """Has its messages ready. With `drops`, it promises one more and then breaks."""

    def __init__(self, events=(), drops=False):
        self._messages, self._drops = deque(map(json.dumps, events)), drops
        self.sent = asyncio.Queue()

    @property
    def has_waiting(self):
        return bool(self._messages) or self._drops

    async def receive(self):
        if self._messages:
            return self._messages.popleft()
        if self._drops:
            raise LinkClosed(on_purpose=False)
        return await asyncio.Future()

    async def send(self, text):
        self.sent.put_nowait(json.loads(text))

    async def until(self, kind):
        async with asyncio.timeout(60):
            while (event := await self.sent.get())["type"] != kind:
                pass
        return event


def appends(pcm):
    chunks = (pcm[start : start + CHUNK_BYTES] for start in range(0, len(pcm), CHUNK_BYTES))
    return [
        {"type": "input_audio_buffer.append", "audio": base64.b64encode(chunk).decode()}
        for chunk in chunks
    ]


def open_session(server):
    settings = server.service.default_settings(transcription=True)
    return server.service.open_session(settings, Dialect(extensions=True))


async def test_a_backlog_on_a_socket_is_merged_and_gives_the_same_words(monkeypatch):
    sizes, append = [], InputBuffer.append
    monkeypatch.setattr(
        InputBuffer, "append", lambda self, data: sizes.append(len(data)) or append(self, data)
    )
    said = speech(words(6), 24_000)
    async with serving(*INSTANT) as server, server.connect(turn_detection=None) as caller:
        await caller.say(said, CHUNK_BYTES)
        await caller.send("input_audio_buffer.commit")
        assert (await caller.until(COMPLETED))["transcript"] == words(6)
    assert sum(sizes) == said.nbytes
    assert max(sizes) > 10 * CHUNK_BYTES


async def test_audio_gathered_before_a_drop_is_heard_although_no_more_follows(monkeypatch):
    monkeypatch.setattr("antiphon_server.runtime.intake._SLICE_BYTES", 1 << 20)
    turn = speech(words(2), 24_000).tobytes() + bytes(48_000)
    async with serving(*INSTANT) as server:
        runner, first = open_session(server), QueuedLink(appends(turn), drops=True)
        await runner.attach(first)
        request = SessionResume(
            session_id=runner.id,
            resume_token=runner._resume_token.value,
            last_received_server_event_seq=0,
        )
        runner.resume(second := QueuedLink(), request)
        assert (await second.until("session.resumed"))["input_audio_bytes_received"] == len(turn)
        await second.until("input_audio_buffer.speech_stopped")
        assert (await second.until(COMPLETED))["transcript"] == words(2)
