"""A large event, or a flood of small ones, is taken whole and holds up no other caller."""

import asyncio
import base64
import contextlib
import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.frames import Frame, Opcode
from websockets.server import ServerProtocol

from antiphon_server.hosting import socket_protocol
from antiphon_server.session.errors import Refused
from antiphon_server.session.input.decoder import InputDecoder
from antiphon_server.session.limits import MAX_ITEM_AUDIO_S
from antiphon_server.transports.common import parsing
from tests.support.server import COMPLETED, INSTANT, serving
from tests.support.sim_speech import speech, words
from tests.support.virtual_time import come_back, connect, in_memory, on_virtual_time


@contextlib.contextmanager
def work_by_pass(monkeypatch, owner, method):
    """The length of what `method` is given in each pass of the event loop."""
    work, real, loop = Counter(), getattr(owner, method), asyncio.get_running_loop()
    passes, ticking = 0, None

    def tick():
        nonlocal passes, ticking
        passes, ticking = passes + 1, None

    def counted(self, data):
        nonlocal ticking
        ticking = ticking or loop.call_soon(tick)
        work[passes] += len(data)
        return real(self, data)

    with monkeypatch.context() as patch:
        patch.setattr(owner, method, counted)
        yield work


@on_virtual_time
async def test_the_longest_created_item_is_decoded_a_second_at_a_time(monkeypatch):
    said = speech(words(5), 24_000).tobytes().rjust(MAX_ITEM_AUDIO_S * 48_000, b"\0")
    content = [{"type": "input_audio", "audio": base64.b64encode(said).decode()}]
    async with in_memory() as service:
        caller = await connect(service)
        with work_by_pass(monkeypatch, InputDecoder, "push") as work:
            item = {"type": "message", "role": "user", "content": content}
            await caller.send("conversation.item.create", item=item)
            final = await caller.until(COMPLETED)
    assert (final["transcript"], final["usage"]["seconds"]) == (words(5), MAX_ITEM_AUDIO_S)
    assert max(work.values()) == 48_000


@pytest.mark.parametrize(
    "row", ["1,2,", '"a","b\\",', '[{"n": [1]},'], ids=["csv", "quoted", "json"]
)
@on_virtual_time
async def test_a_tool_result_is_text_however_many_commas_and_brackets_it_holds(row):
    output = (row * 220_000)[:220_000]
    async with in_memory() as service:
        caller = await connect(service)
        call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": output}
        result = {"type": "function_call_output", "call_id": "c", "output": output}
        for item in (call, result):
            await caller.send("conversation.item.create", item=item)
            done = await caller.until("conversation.item.done")
    assert done["item"]["output"] == output


TEXT = st.text('\\",[{é\n', max_size=8)


@settings(max_examples=50, deadline=None)
@given(st.lists(TEXT, min_size=1), st.integers(1, 9), st.booleans())
def test_values_are_counted_exactly_wherever_a_slice_ends(texts, slice_chars, as_bytes):
    message = json.dumps({"texts": texts})
    message = message.encode() if as_bytes else message
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsing, "_SLICE_CHARS", slice_chars)
        patch.setattr(parsing, "MAX_JSON_VALUES", len(texts) + 1)
        assert asyncio.run(parsing.parse_object(message)) == {"texts": texts}
        patch.setattr(parsing, "MAX_JSON_VALUES", len(texts))
        with pytest.raises(Refused, match="JSON values"):
            asyncio.run(parsing.parse_object(message))


@on_virtual_time
async def test_another_caller_is_answered_during_a_large_event_and_a_resume_never_splits_it():
    async with in_memory() as service:
        large = await connect(service, turn_detection=None, extensions=True)
        other = await connect(service)
        await large.say(bytes(12_000_000), 12_000_000)
        await other.sync()
        resumed = await come_back(service, large).until("session.resumed")
    # Only the update that turned detection off had been taken.
    assert (resumed["client_events_received"], resumed["input_audio_bytes_received"]) == (1, 0)


@pytest.mark.parametrize("chunk_bytes", [6, 960])
async def test_a_flood_of_appends_is_parsed_a_share_at_a_time_and_gives_the_same_words(
    monkeypatch, chunk_bytes
):
    said = speech(words(1 if chunk_bytes < 100 else 60), 24_000).tobytes()
    chunks = (said[start : start + chunk_bytes] for start in range(0, len(said), chunk_bytes))
    appends = (
        json.dumps({"type": "input_audio_buffer.append", "audio": base64.b64encode(c).decode()})
        for c in chunks
    )
    flood = b"".join(Frame(Opcode.TEXT, text.encode()).serialize(mask=True) for text in appends)
    monkeypatch.setattr(socket_protocol, "_PARSING_SHARE_S", 0)
    async with serving(*INSTANT) as server, server.connect(turn_detection=None) as caller:
        with work_by_pass(monkeypatch, ServerProtocol, "receive_data") as work:
            caller.socket.transport.write(flood)
            assert await caller.transcribe(b"") == words(1 if chunk_bytes < 100 else 60)
    assert max(work.values()) <= 2 * socket_protocol._SLICE_BYTES < len(flood) / 10
