"""A large event, or a flood of small ones, is taken whole and holds up no other caller."""

import asyncio
import base64
import contextlib
from collections import Counter

from antiphon_server.session.input_decoder import InputDecoder
from antiphon_server.session.limits import MAX_ITEM_AUDIO_S
from tests.support.server import COMPLETED
from tests.support.sim_speech import speech, words
from tests.support.virtual_time import connect, in_memory, on_virtual_time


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
