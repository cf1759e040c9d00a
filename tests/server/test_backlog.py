"""Appends that have queued up are applied as one."""

from antiphon_server.session.input.buffer import InputBuffer
from tests.support.server import COMPLETED, INSTANT, serving
from tests.support.sim_speech import speech, words
from tests.support.virtual_time import come_back, connect, in_memory, on_virtual_time

CHUNK_BYTES = 960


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


@on_virtual_time
async def test_audio_gathered_before_a_drop_is_heard_although_no_more_follows(monkeypatch):
    monkeypatch.setattr("antiphon_server.runtime.intake._SLICE_BYTES", 1 << 20)
    turn = speech(words(2), 24_000).tobytes() + bytes(48_000)
    async with in_memory() as service:
        first = await connect(service, extensions=True)
        await first.say(turn, CHUNK_BYTES)
        first.leave(on_purpose=False)
        await first.closed
        second = come_back(service, first)
        assert (await second.until("session.resumed"))["input_audio_bytes_received"] == len(turn)
        await second.until("input_audio_buffer.speech_stopped")
        assert (await second.until(COMPLETED))["transcript"] == words(2)
